"""Talking to a hipfind service."""

from __future__ import annotations

import base64
import hashlib
import os
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self
from urllib.parse import quote

import httpx
from pydantic import ValidationError

from hipfind.client.errors import ServiceError
from hipfind.client.invoker import Invoker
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
    _client: Client = field(repr=False, compare=False)

    @cached_property
    def invoker(self) -> Invoker:
        if self._plan is None:
            raise HipfindError(f"{self.solver} has no invoker: hipfind cannot launch another library's kernels")
        return self._client.invoker(self._plan)


class Found:
    """The answer to a find."""

    def __init__(self, answer: dict[str, Any], client: Client) -> None:
        self.answer = answer
        """As the service sent it."""
        self.network_config: str = answer["network_config"]
        self.device: str = answer["device"]
        self.source: str = answer["source"]
        self.rejected: list[dict[str, str]] = answer["rejected"]
        self.winner = _candidate(answer["winner"], client)
        self.candidates = [_candidate(entry, client) for entry in answer["candidates"]]

    @property
    def invoker(self) -> Invoker:
        """The winner's."""
        return self.winner.invoker

    def __repr__(self) -> str:
        return f"<Found {self.winner} for {self.network_config} on {self.device} ({self.source})>"


def _candidate(entry: Mapping[str, Any], client: Client) -> Candidate:
    figures = (entry.get("time_us"), entry.get("workspace_bytes"), entry.get("max_error"))
    return Candidate(entry["solver"], entry.get("config"), *figures, entry.get("invoker"), client)


class Client:
    """A connection to a service. Threads can share it.

    `token` defaults to HIPFIND_TOKEN. There is no `timeout_s` by default, since a tuning find can take minutes.
    """

    def __init__(
        self, url: str = "http://127.0.0.1:8642", token: str | None = None, timeout_s: float | None = None
    ) -> None:
        token = (token or os.environ.get("HIPFIND_TOKEN", "")).strip()
        self._http = httpx.Client(
            base_url=url if "://" in url else f"http://{url}",
            headers={"Authorization": f"Bearer {token}"} if token else None,
            timeout=httpx.Timeout(timeout_s, connect=timeout_s or 10.0),
        )
        self._codes: dict[str, bytes] = {}
        self._fetching = threading.Lock()

    def find(self, problem: Spelling, **options: Any) -> Found:
        """The options are those of POST /v1/find, such as `mode`, `effort` and `workspace_limit_bytes`.

        The winner's code is fetched now, so its invoker no longer needs the service.
        """
        found = Found(self._post("/v1/find", {"problem": problem, **options}), self)
        # The answer is worth having without the code, and calling the invoker raises the error again.
        with suppress(ServiceError):
            for launch in (found.winner._plan or {}).get("launches", ()):
                self._code(launch["code"])
        return found

    def find_batch(self, problems: Iterable[Spelling], **options: Any) -> list[Found | ServiceError]:
        """Many finds in one request. Each problem gets its answer or the error that refused it, in order.

        Code is fetched when an invoker is first called.
        """
        entries = self._post("/v1/find/batch", {"problems": list(problems), **options})["results"]
        return [
            Found(entry, self) if "winner" in entry else ServiceError(entry["detail"], entry["status"])
            for entry in entries
        ]

    def invoker(self, plan: Mapping[str, Any]) -> Invoker:
        """Makes the `invoker` of an answer callable."""
        try:
            return Invoker(plain.Invoker.model_validate(plan), self._code)
        except ValidationError as error:
            raise HipfindError(f"this is not an invoker that this version of the client reads: {error}") from error

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _post(self, path: str, body: Mapping[str, Any]) -> Any:
        try:
            return self._request("POST", path, body).json()
        except ValueError as error:
            raise ServiceError(f"{self._http.base_url} did not answer with JSON: is it a hipfind service?") from error

    def _code(self, code_id: str) -> bytes:
        with self._fetching:
            if code_id not in self._codes:
                response = self._request("GET", f"/v1/code/{quote(code_id, safe='')}")
                digest = f"sha-256=:{base64.b64encode(hashlib.sha256(response.content).digest()).decode()}:"
                if digest not in response.headers.get_list("Repr-Digest", split_commas=True):
                    raise ServiceError(f"the code object {code_id} does not match its digest, so it was not loaded")
                self._codes[code_id] = response.content
            return self._codes[code_id]

    def _request(self, method: str, path: str, body: Mapping[str, Any] | None = None) -> httpx.Response:
        if self._http.is_closed:
            raise ServiceError("the client is closed")
        try:
            response = self._http.request(method, path, json=body)
        except httpx.HTTPError as error:
            raise ServiceError(f"no answer from a hipfind service at {self._http.base_url}: {error}") from error
        if not response.is_success:
            is_problem = response.headers.get("Content-Type", "").startswith("application/problem+json")
            cause = response.json()["detail"] if is_problem else f"{response.url} answered {response.status_code}"
            raise ServiceError(cause, response.status_code)
        return response
