"""Where one device's measured answers come from: a service, or a perf db in this process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from hipfind.client import Client, Found, ServiceError
from hipfind.client.base import BaseClient
from hipfind.torch.launching import Kernel
from hipfind.torch.settings import TorchSettings

_LOOKUP_TIMEOUT_S = 5.0
_MEASURING_TIMEOUT_S = 120.0
"""For each problem of a batch."""


class RouteTerms(NamedTuple):
    """The options of a find that follow from PyTorch's state and from the caller."""

    baseline: bool
    deterministic: bool
    constant_weights: bool


class MeasuredKernel(NamedTuple):
    kernel: Kernel
    time_us: float
    baseline: dict[str, Any]
    """Empty if it was not asked for."""
    is_complete: bool
    """Whether measuring again would add nothing."""


class AnswerSource:
    """A failure of the whole source is raised, and that of one problem is returned in its place."""

    def __init__(self, settings: TorchSettings, selector: str, device_name: str) -> None:
        self._url = settings.url
        self._device = device_name if self._url else None
        self._client = Client(self._url, timeout_s=_LOOKUP_TIMEOUT_S) if self._url else _local(settings.db, selector)
        try:
            self.known = set(self._client.network_configs(self._device))
            """The problems that had been measured when it opened. No other is worth a request."""
        except BaseException:
            self._client.close()
            raise

    def stored(self, names: Sequence[str], terms: RouteTerms) -> list[MeasuredKernel | str]:
        return self._find(self._client, names, terms, "fast")

    def measure(self, names: Sequence[str], terms: RouteTerms) -> list[MeasuredKernel | str]:
        self.known.update(names)
        if not self._url:
            return self._find(self._client, names, terms, "hybrid")
        self._client.network_configs(self._device)  # a service that hangs then costs seconds, not the long timeout
        with Client(self._url, timeout_s=_MEASURING_TIMEOUT_S * len(names)) as patient:
            return self._find(patient, names, terms, "hybrid")

    def refresh(self) -> None:
        """Learns what others have measured since."""
        self.known = set(self._client.network_configs(self._device))

    def release(self) -> None:
        """Gives back the memory that measuring took. A service looks after its own."""
        if release := getattr(self._client, "release", None):
            release()

    def close(self) -> None:
        self._client.close()

    def _find(
        self, client: BaseClient, names: Sequence[str], terms: RouteTerms, mode: str
    ) -> list[MeasuredKernel | str]:
        answers = client.find_batch(names, mode=mode, device=self._device, queue_miss=False, **terms._asdict())
        return [_read(each, terms) for each in answers]


def _local(db: str | None, selector: str) -> BaseClient:
    from hipfind.engine import LocalClient
    from hipfind.perfdb.db.location import default_perf_db

    return LocalClient(db or default_perf_db(), selector)


def _read(found: Found | ServiceError, terms: RouteTerms) -> MeasuredKernel | str:
    if isinstance(found, ServiceError):
        return str(found)
    if found.winner.time_us is None:
        return "no kernel has been verified for it"
    plan, baseline = found.invoker.plan, found.baseline or {}
    codes = {code_id: found.invoker.fetch_code(code_id) for code_id in plan.code_ids}
    prepared_us = found.answer["winner"].get("prepared_time_us") if terms.constant_weights else None
    is_complete = not found.answer.get("note") and (not terms.baseline or "time_us" in baseline)
    kernel = Kernel(found.winner.solver, plan, codes.__getitem__)
    return MeasuredKernel(kernel, prepared_us or found.winner.time_us, baseline, is_complete)
