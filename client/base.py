"""What every client does, whether it asks a service or works in process: finding, and reading the answers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import ValidationError

from hipfind.client.errors import ServiceError
from hipfind.client.invoker import Invoker
from hipfind.client.saved import Provenance
from hipfind.kernels import invoker as plain
from hipfind.kernels.errors import HipfindError

Spelling = str | Mapping[str, Any]
"""An MIOpenDriver line, a network config or a JSON object."""


@dataclass(frozen=True)
class Candidate:
    """One solver and config. Only a measured or stored one has a time and an error."""

    solver: str
    config: Any
    time_us: float | None
    workspace_bytes: int | None
    max_error: float | None
    _plan: Mapping[str, Any] | None = field(repr=False)
    _network_config: str = field(repr=False)
    _client: BaseClient = field(repr=False, compare=False)

    @property
    def invoker(self) -> Invoker:
        # Not a cached_property, whose lock in Python 3.11 stays held in a process that is forked meanwhile.
        if "_invoker" not in vars(self):
            if self._plan is None:
                raise HipfindError(f"{self.solver} has no invoker: hipfind cannot launch another library's kernels")
            provenance = Provenance(network_config=self._network_config, solver=self.solver)
            vars(self)["_invoker"] = self._client.invoker(self._plan, provenance)
        invoker: Invoker = vars(self)["_invoker"]
        return invoker


class Found:
    """The answer to a find."""

    def __init__(self, answer: dict[str, Any], client: BaseClient) -> None:
        self.answer = answer
        """As the service sent it."""
        self.network_config: str = answer["network_config"]
        self.device: str = answer["device"]
        self.source: str = answer["source"]
        self.rejected: list[dict[str, str]] = answer["rejected"]
        self.baseline: dict[str, Any] | None = answer.get("baseline")
        """PyTorch's `name`, `version` and `time_us`, or the `reason` that there is no time. None unless asked for."""
        self.winner = self._candidate(answer["winner"], client)
        self.candidates = [self._candidate(entry, client) for entry in answer["candidates"]]

    @property
    def invoker(self) -> Invoker:
        """The winner's."""
        return self.winner.invoker

    def __repr__(self) -> str:
        return f"<Found {self.winner} for {self.network_config} on {self.device} ({self.source})>"

    def _candidate(self, entry: Mapping[str, Any], client: BaseClient) -> Candidate:
        figures = (entry.get("time_us"), entry.get("workspace_bytes"), entry.get("max_error"))
        source = (entry.get("invoker"), self.network_config, client)
        return Candidate(entry["solver"], entry.get("config"), *figures, *source)


class BaseClient(ABC):
    """A subclass says where answers and code objects come from."""

    def find(self, problem: Spelling, **options: Any) -> Found:
        """The options are those of POST /v1/find, such as `mode`, `effort` and `workspace_limit_bytes`.

        The winner's code is fetched now, so its invoker no longer needs the client.
        """
        found = Found(self._find({"problem": problem, **options}), self)
        # The answer is worth having without the code, and calling the invoker raises the error again.
        with suppress(ServiceError):
            for launch in (found.winner._plan or {}).get("launches", ()):
                self._code(launch["code"])
        return found

    def find_batch(self, problems: Iterable[Spelling], **options: Any) -> list[Found | ServiceError]:
        """Many finds in one request. Each problem gets its answer or the error that refused it, in order.

        Code is fetched when an invoker is first called.
        """
        return [
            Found(entry, self) if "winner" in entry else ServiceError(entry["detail"], entry["status"])
            for entry in self._find_batch({"problems": list(problems), **options})
        ]

    def invoker(self, plan: Mapping[str, Any], provenance: Provenance | None = None) -> Invoker:
        """Makes the `invoker` of an answer callable."""
        try:
            return Invoker(plain.InvokerPlan.model_validate(plan), self._code, provenance)
        except ValidationError as error:
            raise HipfindError(f"this is not an invoker that this version of the client reads: {error}") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def network_configs(self, device: str | None = None) -> list[str]:
        """Of every problem that has been measured on a device, by default the one that finds run on."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _find(self, body: dict[str, Any]) -> dict[str, Any]:
        """The answer to the body of POST /v1/find, as JSON."""

    @abstractmethod
    def _find_batch(self, body: dict[str, Any]) -> list[dict[str, Any]]:
        """For each problem of POST /v1/find/batch, an answer or an error's `detail` and `status`."""

    @abstractmethod
    def _code(self, code_id: str) -> bytes: ...
