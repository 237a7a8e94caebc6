"""Answering a find in each mode: from the cache, from the perf db, by a prediction, or by measuring."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import get_args

from hipfind.engine.cache import MAX_KEY_BYTES, AnswerCache, CachedAnswer
from hipfind.engine.devices import Devices
from hipfind.engine.errors import BusyError, ErrorDetails, NotPermittedError
from hipfind.engine.models import Answer, BaselineEntry, FindTerms, Source
from hipfind.engine.predictions import Predictions
from hipfind.engine.queue import Measurement, Priority
from hipfind.engine.stored import StoredResults
from hipfind.kernels.device import Device
from hipfind.kernels.errors import HipfindError
from hipfind.perfdb.db.location import BundleError
from hipfind.perfdb.db.tables import OWN_LIBRARY
from hipfind.perfdb.results.demand import Demand
from hipfind.perfdb.results.history import History
from hipfind.perfdb.results.rows import device_key
from hipfind.perfdb.results.store import Store
from hipfind.solvers.find import RefusedError, refusal
from hipfind.solvers.parse import Spelling, parse_problem
from hipfind.solvers.problem import Problem
from hipfind.solvers.registry import solvers_for

Library = Callable[[Spelling, FindTerms], Answer]
"""Answers for another library's solvers. It never measures."""
Reply = Answer | CachedAnswer
"""Both have `to_json`."""


@dataclass(frozen=True)
class FindCall:
    """One problem of one request."""

    spelling: Spelling
    terms: FindTerms
    may_measure: bool = True
    priority: Priority = Priority.INTERACTIVE
    key: Hashable | None = None
    """What a repeat of the request can be recognised by, for `Finds.recall`."""

    @cached_property
    def problem(self) -> Problem:
        return parse_problem(self.spelling)


@dataclass(frozen=True)
class AwaitedFind:
    """A find that waits for its measurement."""

    call: FindCall
    measurement: Measurement
    joined: bool
    """Whether another request started it."""
    is_miss: bool
    """Whether the perf db had no answer at all, as against one that the caller wants improved."""


class Finds:
    """Threads can share it. `begin` never waits for the device, so a server can wait in its own way and `finish`."""

    def __init__(
        self, store: Store, cache: AnswerCache, predictions: Predictions, devices: Devices, demand: Demand
    ) -> None:
        self.libraries: dict[str, Library] = {}
        self.sources: Counter[str] = Counter(dict.fromkeys(get_args(Source), 0))
        """Of the answers that it has given."""
        self._store, self._cache, self._predictions = store, cache, predictions
        self._devices, self._demand = devices, demand

    def recall(self, key: Hashable) -> CachedAnswer | None:
        """The stored answer to a request that has been seen before. Check the cache first, if that is due."""
        if cached := self._cache.get(key):
            self._demand.count(cached.problem, (cached.problem.network_config, cached.device_key, OWN_LIBRARY), True)
            self.sources["stored"] += 1
        return cached

    def begin(self, call: FindCall, history: History | None = None) -> Reply | AwaitedFind:
        terms = call.terms
        if terms.library != OWN_LIBRARY:
            answer = self.libraries[terms.library](call.spelling, terms)
            self.sources[answer.source] += 1
            return answer
        _require_valid(problem := call.problem, terms)
        if self._cache.is_due():
            self._cache.check()
        device = self._devices.resolve(terms.device)
        if cached := self._cached(problem, terms):
            self._count(problem, device, "stored", hit=True)
            return self._keep(call, cached)
        results = self._results(history or self._store.history(problem, device_key(device)), device, terms)
        if results.is_complete:
            self._count(problem, device, "stored", hit=True)
            return self._cache_answer(call, results)
        obstacle = self._obstacle(call, device)
        if terms.mode == "fast":
            if terms.queue_miss and not obstacle:
                with suppress(BusyError):
                    self._devices.submit(device, problem, terms.measuring(), Priority.BACKGROUND)
            answer = self._answer(results) if results.ranked else self._predict(problem, results)
        elif obstacle is None:
            measurement = self._devices.submit(device, problem, terms.measuring(), call.priority)
            return AwaitedFind(call, measurement, joined=not measurement.claim(), is_miss=not results.ranked)
        elif results.ranked and terms.mode != "normal":
            answer = self._answer(results)
            answer.note = f"{answer.note or 'not all that was asked for has been measured'} ({obstacle})"
        else:
            self._count(problem, device, None, hit=None if results.ranked else False)
            raise obstacle
        self._count(problem, device, answer.source, hit=answer.source == "stored")
        return answer

    def finish(self, begun: Reply | AwaitedFind) -> Reply:
        """Waits for the measurement, if there is one."""
        if not isinstance(begun, AwaitedFind):
            return begun
        measurement, terms = begun.measurement, begun.call.terms
        problem, device, has_measured = measurement.problem, measurement.device, bool(measurement.done.result())
        results = self._results(self._store.history(problem, device_key(device)), device, terms)
        try:
            answer = results.answer(self._devices.label(device), measurement.baseline)
        except HipfindError:
            self._count(problem, device, None, hit=False if begun.is_miss else None)
            raise
        if has_measured and (not begun.joined or terms.mode == "normal"):
            answer.source = "measured"
        self._count(problem, device, answer.source, hit=answer.source == "stored" if begun.is_miss else None)
        return answer

    def begin_batch(
        self, spellings: Sequence[Spelling], terms: FindTerms, may_measure: bool = True
    ) -> list[Reply | AwaitedFind | ErrorDetails]:
        """All misses are queued before the first is waited for, so that they compile side by side."""
        if self._cache.is_due():
            self._cache.check()
        entries: list[CachedAnswer | FindCall] = []
        for spelling in spellings:
            text = spelling if isinstance(spelling, str) else json.dumps(spelling)
            key = (terms, text) if len(text) <= MAX_KEY_BYTES else None
            entries.append(self.recall(key) or FindCall(spelling, terms, may_measure, Priority.BATCH, key))
        histories = self._histories([each for each in entries if isinstance(each, FindCall)], terms)
        begun: list[Reply | AwaitedFind | ErrorDetails] = []
        for entry in entries:
            try:
                if isinstance(entry, FindCall):
                    begun.append(self.begin(entry, histories.pop(id(entry), None)))
                else:
                    begun.append(entry)
            except HipfindError as error:
                begun.append(ErrorDetails.of(error))
        return begun

    def finish_entry(self, begun: Reply | AwaitedFind | ErrorDetails) -> Reply | ErrorDetails:
        """As `finish`, for one problem of a batch, whose failure must not stop the others."""
        try:
            return begun if isinstance(begun, ErrorDetails) else self.finish(begun)
        except HipfindError as error:
            return ErrorDetails.of(error)

    def _histories(self, calls: list[FindCall], terms: FindTerms) -> dict[int, History]:
        """By the calls' ids. Reading many at once takes few queries."""
        if terms.library != OWN_LIBRARY or not calls:
            return {}
        problems = {}
        for call in calls:
            with suppress(HipfindError):  # `begin` raises it again
                problems[id(call)] = call.problem
        key = device_key(self._devices.resolve(terms.device))
        return dict(zip(problems, self._store.histories(problems.values(), key), strict=True))

    def _results(self, history: History, device: Device, terms: FindTerms) -> StoredResults:
        counted = self._devices.count(history, device)
        return StoredResults(counted, device, terms, self._devices.is_local(device), self._store.database.read_only)

    def _answer(self, results: StoredResults) -> Answer:
        return results.answer(self._devices.label(results.device))

    def _predict(self, problem: Problem, results: StoredResults) -> Answer:
        answer = self._predictions.answer(problem, results.device, results.terms.ranking(), results.counted.trials)
        if results.terms.baseline:
            answer.baseline = BaselineEntry.of(results.baseline)
        return answer

    def _cached(self, problem: Problem, terms: FindTerms) -> CachedAnswer | None:
        cached = self._cache.get((problem.network_config, terms))
        # Callers often give their free memory as the limit, which differs each time and rules out nothing.
        if cached is None and (limit := terms.workspace_limit_bytes) is not None:
            unlimited = self._cache.get((problem.network_config, terms.without_workspace_limit()))
            return unlimited if unlimited and unlimited.most_workspace_bytes <= limit else None
        return cached

    def _cache_answer(self, call: FindCall, results: StoredResults) -> CachedAnswer:
        history, terms = results.counted.history, call.terms
        if (limit := terms.workspace_limit_bytes) is not None and not terms.trials:
            unlimited = self._results(history, results.device, terms.without_workspace_limit())
            if all(each.trial.workspace_bytes <= limit for each, _ in unlimited.ranked) and unlimited.is_complete:
                results = unlimited
        most_bytes = max(stored.trial.workspace_bytes for stored, _ in results.ranked)
        key = device_key(results.device)
        cached = CachedAnswer(history.problem, key, history.tick, self._answer(results).to_json(), most_bytes)
        self._cache.put((history.problem.network_config, results.terms), cached)
        return self._keep(call, cached)

    def _keep(self, call: FindCall, cached: CachedAnswer) -> CachedAnswer:
        if call.key is not None:
            self._cache.put(call.key, cached)
        return cached

    def _obstacle(self, call: FindCall, device: Device) -> HipfindError | None:
        """Why the problem cannot be measured for this request, or None."""
        if self._store.database.read_only:
            return BundleError(f"the answer needs measuring, and {self._store.database.name} is a read-only bundle")
        if not self._devices.is_attached(device):
            return RefusedError(
                f"the answer needs measuring, and neither the service nor a worker has a {device.name}:"
                " use mode fast for a prediction, or start `hipfind worker` on a machine that has one"
            )
        if self._devices.is_local(device) and device.compiler == "none":
            return RefusedError(f"the answer needs measuring, and this machine has no compiler for {device.name}")
        if reason := refusal(call.problem, device):
            return RefusedError(reason)
        if not call.may_measure:
            return NotPermittedError("the answer needs measuring, and the token is read-only: use mode fast")
        return None

    def _count(self, problem: Problem, device: Device, source: str | None, hit: bool | None) -> None:
        """`source` is None for a find that was refused, and `hit` for one that asked to improve a stored answer."""
        if source:
            self.sources[source] += 1
        if hit is not None and self._devices.is_known(device):  # a mistyped name must not become a device
            self._demand.count(problem, (problem.network_config, device_key(device), OWN_LIBRARY), hit)


def _require_valid(problem: Problem, terms: FindTerms) -> None:
    if reason := problem.unsupported():
        raise RefusedError(reason)
    if terms.solvers:
        known = [solver.id for solver in solvers_for(problem)]
        if unknown := [name for name in terms.solvers if name not in known]:
            raise RefusedError(f"there is no {problem.operation} solver {unknown[0]!r}: choose from {', '.join(known)}")
