"""Looking up and finding kernels for the tuner, in a perf db, in a bundle or through a service."""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from hipfind.client import Client, Found, ServiceError
from hipfind.client.base import BaseClient
from hipfind.client.loading import open_runtime
from hipfind.engine import LocalClient
from hipfind.kernels.errors import HipfindError
from hipfind.perfdb.db.location import default_perf_db
from hipfind.perfdb.results.pending import Pending, PendingItem
from hipfind.perfdb.results.rows import device_key
from hipfind.solvers.families import Family, Variant, sizes_of
from hipfind.solvers.find.baseline import Baseline, baseline_settings, torch_version
from hipfind.solvers.find.sharing import Sharing
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.problem import Problem
from hipfind.torch.settings import TorchSettings
from hipfind.torch.tuning.messages import IN_A_JOB, Result, StoredBaseline, Terms, Verified

FINDS_AT_ONCE = 5
"""One is measured while the others compile."""
_LOOKUP_TIMEOUT_S, _MEASURING_TIMEOUT_S = 5.0, 120.0 * FINDS_AT_ONCE
_LIST_LIFE_S, _RETRY_S = 5.0, 60.0
"""For how long the list of measured problems is trusted, and how long a source that failed to give it is left alone."""


@dataclass(frozen=True)
class TuningTask:
    """One find."""

    problem: Problem
    terms: Terms
    is_family: bool
    first_call_us: float | None = None
    """As in a Want. With it, a later job can say what the variant saves without timing PyTorch."""

    def as_pending(self, weight: float) -> PendingItem:
        options = {"family": self.is_family, "constant weights": self.terms.constant_weights}
        key = " ".join([self.problem.network_config, *(name for name, is_set in options.items() if is_set)])
        body = {"problem": self.problem.network_config, "terms": self.terms._asdict(), "is_family": self.is_family}
        return PendingItem(key, json.dumps(body | {"first_call_us": self.first_call_us}), weight)

    @classmethod
    def from_pending(cls, item: PendingItem) -> TuningTask:
        body = json.loads(item.body)
        return cls(parse_problem(body["problem"]), Terms(**body["terms"]), body["is_family"], body.get("first_call_us"))


class Answers:
    """Threads can share it. A service knows no families, so those are then kept in this host's own perf db."""

    def __init__(self, settings: TorchSettings, selector: str, sharing: Sharing | None = None) -> None:
        self._settings, self._selector, self._sharing = settings, selector, sharing
        self.device = open_runtime(selector).device
        self._device_name = self.device.name if settings.url else None
        self._opening, self._finding_a_family = threading.RLock(), threading.Lock()
        self._local: LocalClient | None = None
        self._opened = ExitStack()
        self._measured: list[str] = []
        self._list_again_s = 0.0

    @property
    def local(self) -> LocalClient:
        with self._opening:
            if self._local is None:
                client = LocalClient(self._settings.db or default_perf_db(), self._selector, sharing=self._sharing)
                self._local = self._opened.enter_context(client)
            return self._local

    @property
    def is_read_only(self) -> bool:
        return not self._settings.url and self.local.engine.database.read_only

    def stored_members(self, family: Family) -> list[Problem]:
        if time.monotonic() > self._list_again_s:
            self._list_again_s = time.monotonic() + _RETRY_S
            self._measured = self._client.network_configs(self._device_name)
            self._list_again_s = time.monotonic() + _LIST_LIFE_S
        return family.members(self._measured)

    def look_up(self, route: int, problem: Problem, terms: Terms) -> Result:
        answer = self._find(self._client, problem, terms, "fast", terms.compares)
        return _result(route, problem, terms, answer)._replace(note="")  # a baseline that is missing may yet be had

    def find(self, route: int, problem: Problem, terms: Terms, with_baseline: bool) -> Result:
        """Measures what the perf db lacks."""
        client = self._client
        if self._settings.url:
            client.network_configs(self._device_name)  # a service that hangs then costs seconds, not the long timeout
            client = self._patient_client
        answer = self._find(client, problem, terms, "hybrid", with_baseline)
        is_whole = with_baseline or not terms.compares
        return _result(route, problem, terms, answer) if is_whole else self.look_up(route, problem, terms)

    def variants(self, family: Family, fixed: bool) -> list[Verified]:
        if self._settings.url and not default_perf_db().exists():
            return []
        return [self._found(each) for each in self.local.engine.families.stored(family) if each.fixed == fixed]

    def find_variant(self, problem: Problem, fixed: bool) -> Verified:
        """Several may compile at once, but the runner holds few problems, so they are verified one at a time."""
        families = self.local.engine.families
        families.prefetch(problem, fixed=fixed)
        with self._finding_a_family:
            return self._found(families.find(problem, fixed=fixed))

    def keep_variant_baseline(self, family: Family, variant_id: str, pytorch_us: float) -> None:
        families = self.local.engine.families
        for variant in families.stored(family):
            if variant.id == variant_id:
                families.save(family, replace(variant, pytorch_time_us=pytorch_us))

    def keep_baseline(self, problem: Problem, terms: Terms, time_us: float) -> None:
        """One that was verified, and timed with the library's own search, is not replaced."""
        if self._settings.url or self.is_read_only:
            return
        store = self.local.engine.store
        held = [each for each in store.history(problem, device_key(self.device)).baselines if each.holds_here(False)]
        if all(each.time_us is None or each.library.startswith(IN_A_JOB) for each in held):
            version, settings = torch_version() or "", baseline_settings(False)
            own = Baseline(version=version, settings=settings, library=terms.library, time_us=time_us)
            store.add_baseline(problem, self.device, own)

    def pending(self) -> list[PendingItem]:
        return [] if self._settings.url else Pending(self.local.engine.database).all(self.device)

    def remember(self, undone: Iterable[PendingItem] = (), done: Sequence[str] = ()) -> None:
        if not (self._settings.url or self.is_read_only):
            pending = Pending(self.local.engine.database)
            pending.remove(self.device, done)
            pending.add(self.device, undone)

    def release(self) -> None:
        """Gives back the device memory that measuring took."""
        if self._local:
            self._local.release()

    def close(self) -> None:
        self._opened.close()

    @cached_property
    def _client(self) -> BaseClient:
        return self._remote(_LOOKUP_TIMEOUT_S) if self._settings.url else self.local

    @cached_property
    def _patient_client(self) -> BaseClient:
        return self._remote(_MEASURING_TIMEOUT_S)

    def _remote(self, timeout_s: float) -> BaseClient:
        return self._opened.enter_context(Client(self._settings.url or "", timeout_s=timeout_s))

    def _find(self, client: BaseClient, problem: Problem, terms: Terms, mode: str, baseline: bool) -> Found:
        options: dict[str, Any] = {"deterministic": terms.deterministic, "constant_weights": terms.constant_weights}
        options |= {"mode": mode, "baseline": baseline, "device": self._device_name, "queue_miss": False}
        (answer,) = client.find_batch([problem.network_config], **options)
        if isinstance(answer, ServiceError):
            raise answer
        return answer

    def _found(self, variant: Variant) -> Verified:
        codes = self.local.engine.families.codes(variant)
        times = variant.time_us, variant.pytorch_time_us
        return Verified(variant.id, variant.solver, variant.invoker_json, codes, variant.sizes, *times)


def _result(route: int, problem: Problem, terms: Terms, answer: Found) -> Result:
    sizes = sizes_of(problem)
    if answer.winner.time_us is None:
        raise HipfindError("no kernel has been verified for it")
    plan, baseline = answer.invoker.plan, answer.baseline or {}
    codes = {code_id: answer.invoker.fetch_code(code_id) for code_id in plan.code_ids}
    prepared_us = answer.answer["winner"].get("prepared_time_us") if terms.constant_weights else None
    winner = Verified(
        "", answer.winner.solver, plan.model_dump_json(), codes, sizes, prepared_us or answer.winner.time_us
    )
    stored = None
    if "time_us" in baseline:
        stored = StoredBaseline(baseline["time_us"], baseline.get("bare_time_us"), baseline["library"])
    return Result(route, sizes, winner, stored, baseline.get("reason", ""), not answer.answer.get("note"))
