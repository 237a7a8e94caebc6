"""Answering a find in each mode: from memory, from the perf db, by a guess, or by measuring."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import anyio

from hipfind.engine.answers import Answers
from hipfind.engine.devices import Devices
from hipfind.engine.guesses import Guesses
from hipfind.engine.measuring import Measurement, Priority
from hipfind.engine.memory import MAX_REQUEST_BYTES
from hipfind.engine.models import Answer, FindTerms
from hipfind.engine.standing import Coverage
from hipfind.engine.stored import Found, StoredAnswers
from hipfind.kernels.device import Device
from hipfind.kernels.errors import HipfindError
from hipfind.perfdb.db.tables import OWN_LIBRARY
from hipfind.perfdb.results.demand import Demand
from hipfind.perfdb.results.rows import device_key
from hipfind.service.http.errors import ApiError, BusyError, error_details
from hipfind.service.http.metrics import Metrics
from hipfind.solvers.find import RefusedError, refusal
from hipfind.solvers.parse import Spelling, parse_problem
from hipfind.solvers.problem import Problem

T = TypeVar("T")

Library = Callable[[Spelling, FindTerms], Answer]
"""Answers for another library's solvers. It runs in a thread, and never measures."""

_LOOKUP_THREADS = 4
"""Looking up is mostly Python. With more threads, a crowd that asks for one problem would each build the answer."""


@dataclass(frozen=True)
class Ask:
    """One problem of one request."""

    spelling: Spelling
    terms: FindTerms
    may_measure: bool
    priority: Priority = Priority.INTERACTIVE
    key: Hashable | None = None
    """What a repeat of the request can be recognised by."""

    @cached_property
    def problem(self) -> Problem:
        return parse_problem(self.spelling)


@dataclass(frozen=True)
class Pending:
    """A find that waits for its measurement."""

    ask: Ask
    device: Device
    measurement: Measurement
    joined: bool
    """Whether another request started it."""


class Finds:
    """Every answer is JSON, ready to send. The coroutines never block the event loop."""

    def __init__(
        self,
        stored: StoredAnswers,
        guesses: Guesses,
        devices: Devices,
        answers: Answers,
        demand: Demand,
        metrics: Metrics,
    ) -> None:
        self.libraries: dict[str, Library] = {}
        self._stored = stored
        self._guesses = guesses
        self._devices = devices
        self._answers = answers
        self._demand = demand
        self._metrics = metrics
        self._limiter = anyio.CapacityLimiter(_LOOKUP_THREADS)

    def recall(self, key: Hashable) -> bytes | None:
        """The stored answer to a request that has been seen before, if it still holds."""
        held = self._stored.memory.recall(key)
        if held is None or (body := held.body) is None:
            return None
        self._demand.count(held.problem, held.subject, hit=True)
        self._metrics.answers["stored"] += 1
        return body

    async def begin(self, ask: Ask) -> bytes | Pending:
        return await self._in_thread(self._begin, ask)

    async def finish(self, begun: bytes | Pending) -> bytes:
        if isinstance(begun, bytes):
            return begun
        await asyncio.wrap_future(begun.measurement.done)
        return await self._in_thread(self._conclude, begun)

    async def batch(self, spellings: Sequence[Spelling], terms: FindTerms, may_measure: bool) -> list[bytes]:
        """An answer or an error's details for each problem. All misses are queued before the first is waited for."""
        terms_key = terms.model_dump_json()
        keys = [(terms_key, each if isinstance(each, str) else json.dumps(each)) for each in spellings]
        recalled = [self.recall(key) for key in keys]

        if all(recalled):
            return list(filter(None, recalled))
        asks = [
            body or Ask(spelling, terms, may_measure, Priority.BATCH, key if len(key[1]) <= MAX_REQUEST_BYTES else None)
            for spelling, key, body in zip(spellings, keys, recalled, strict=True)
        ]
        bodies = []
        for begun in await anyio.to_thread.run_sync(self._begin_all, asks, terms):
            try:
                bodies.append(await self.finish(begun))
            except HipfindError as error:
                bodies.append(_failure(error))
        return bodies

    async def _in_thread(self, function: Callable[[Any], T], argument: object) -> T:
        return await anyio.to_thread.run_sync(function, argument, limiter=self._limiter)

    def _begin_all(self, asks: list[bytes | Ask], terms: FindTerms) -> list[bytes | Pending]:
        if terms.library == OWN_LIBRARY:
            problems = []
            for ask in asks:
                with suppress(HipfindError):  # it is raised again below
                    problems += [ask.problem] if isinstance(ask, Ask) else []
            self._stored.load(problems, self._devices.resolve(terms.device))
        begun: list[bytes | Pending] = []
        for ask in asks:
            try:
                begun.append(self._begin(ask) if isinstance(ask, Ask) else ask)
            except HipfindError as error:
                begun.append(_failure(error))
        return begun

    def _begin(self, ask: Ask) -> bytes | Pending:
        terms = ask.terms
        if terms.library != OWN_LIBRARY:
            answer = self.libraries[terms.library](ask.spelling, terms)
            self._metrics.answers[answer.source] += 1
            return answer.body()
        problem = ask.problem
        if reason := problem.unsupported():
            raise RefusedError(reason)
        device = self._devices.resolve(terms.device)
        found = self._look_up(problem, device, terms)
        if found.held and not _suffices(found.coverage, terms):
            self._stored.memory.follow()  # another process may just have measured the rest
            found = self._look_up(problem, device, terms)
        if found.body and _suffices(found.coverage, terms):
            self._count(problem, device, "stored")
            self._remember(ask, found)
            return found.body
        if terms.mode == "fast":
            return self._guess(ask, found)
        if obstacle := self._obstacle(ask, problem, device):
            if not found.body or terms.mode == "normal":
                self._count(problem, device, None)
                raise obstacle
            self._count(problem, device, "stored")
            note = f"some solvers have not been measured to this effort: {obstacle}"
            return Answer.model_validate_json(found.body).model_copy(update={"note": note}).body()
        measurement = self._devices.submit(device, problem, terms.measuring(), ask.priority)
        return Pending(ask, device, measurement, joined=not measurement.claim())

    def _conclude(self, pending: Pending) -> bytes:
        problem, terms = pending.measurement.problem, pending.ask.terms
        self._stored.memory.follow()
        found = self._look_up(problem, pending.device, terms)
        # With no winner, this raises the error that gives each solver's reason.
        body = found.body or self._answers.stored(problem, found.device, terms.ranking(), found.trials).body()
        if _suffices(found.coverage, terms):
            self._remember(pending.ask, found)
        if pending.measurement.done.result() and (not pending.joined or terms.mode == "normal"):
            self._count(problem, pending.device, "measured")
            return body.replace(b'"stored"', b'"measured"', 1)  # `source` is an answer's first field
        self._count(problem, pending.device, "stored")
        return body

    def _look_up(self, problem: Problem, device: Device, terms: FindTerms) -> Found:
        if terms.trials:
            return self._stored.make(problem, device, terms.ranking(), with_trials=True)
        return self._stored.look_up(problem, device, terms.ranking())

    def _guess(self, ask: Ask, found: Found) -> bytes:
        problem, device, terms = found.problem, found.device, ask.terms
        answer = self._guesses.answer(problem, device, terms.ranking(), found.trials)
        if terms.queue_miss and not self._obstacle(ask, problem, device):
            with suppress(BusyError):
                self._devices.submit(device, problem, terms.measuring(), Priority.BACKGROUND)
        self._count(problem, device, answer.source)
        return answer.body()

    def _obstacle(self, ask: Ask, problem: Problem, device: Device) -> HipfindError | None:
        """Why the problem cannot be measured for this request, or None."""
        if not self._devices.is_attached(device):
            return RefusedError(
                f"the answer needs measuring, and neither the service nor a worker has a {device.name}:"
                " use mode fast for a prediction, or start `hipfind worker` on a machine that has one"
            )
        if reason := refusal(problem, device):
            return RefusedError(reason)
        if not ask.may_measure:
            return ApiError(403, "the answer needs measuring, and the token is read-only: use mode fast")
        return None

    def _remember(self, ask: Ask, found: Found) -> None:
        if ask.key is not None and found.held:
            self._stored.memory.remember(ask.key, found.held)

    def _count(self, problem: Problem, device: Device, source: str | None) -> None:
        """`source` is None for a find that was refused."""
        if source:
            self._metrics.answers[source] += 1
        if self._devices.is_known(device):  # a mistyped name must not become a device
            subject = problem.network_config, device_key(device), OWN_LIBRARY
            self._demand.count(problem, subject, hit=source == "stored")


def _suffices(coverage: Coverage, terms: FindTerms) -> bool:
    return coverage.has_winner if terms.mode == "fast" else coverage.answers(terms.measuring())


def _failure(error: HipfindError) -> bytes:
    return error_details(error).model_dump_json().encode()
