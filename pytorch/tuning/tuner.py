"""The tuner's work: answering a job's lookups, and running the finds that its agenda or the job calls for."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from hipfind.kernels import runtime
from hipfind.kernels.errors import HipfindError
from hipfind.solvers import roofline
from hipfind.solvers.families import Family, sizes_of
from hipfind.solvers.find import refusal
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.problem import Problem
from hipfind.torch.tuning import messages
from hipfind.torch.tuning.agenda import Agenda, Cost
from hipfind.torch.tuning.answers import FINDS_AT_ONCE, Answers, TuningTask
from hipfind.torch.tuning.messages import Sizes, Terms, Want, size_class
from hipfind.torch.tuning.slices import Slices

_IDLE_S = 3.0
"""After this long without a find, the runner ends and so gives back its memory."""
_MOST_CPU_FLOPS = 10**8
"""The cpu device imitates a GPU, so on anything larger it cannot beat PyTorch and would take long to show it."""

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _RouteFacts:
    family: Family
    terms: Terms


class _NotHereError(HipfindError):
    """The problem is not one to tune on this device."""


class Tuner:
    """`handle` takes the job's messages in order. Nothing in here raises: the job is told of each failure."""

    def __init__(self, start: messages.Start, tell: Callable[[object], None], slices: Slices) -> None:
        self._settings, self._selector, self._tell, self._slices = start.settings, start.selector, tell, slices
        self._routes: dict[int, _RouteFacts] = {}
        self._done: set[Hashable] = set()
        cost_at = lru_cache(maxsize=4096)(self._cost_at)
        self._agenda = Agenda(lambda want: cost_at(want.route, want.sizes), self._left_over_s)
        self._left_over: dict[Hashable, tuple[str, float]] = {}
        """What earlier jobs left undone: its key in the perf db, and its weight."""
        self._finds, self._last_find_s, self._counting = 0, math.inf, threading.Lock()
        for work in [self._release_when_idle] + [self._work] * FINDS_AT_ONCE:
            threading.Thread(target=work, daemon=True).start()

    @cached_property
    def _answers(self) -> Answers:
        runtime.library()  # a source tree builds it now, and not in the job
        return Answers(self._settings, self._selector, self._slices)

    def handle(self, message: Any) -> None:
        match message:
            case messages.Meet():
                self._meet(message)
            case messages.LookUp(route, sizes):
                self._look_up(route, sizes)
            case messages.JobState():
                self._agenda.update(message._replace(wants=self._known(message.wants)))
            case messages.Hurry(ticket, wants):
                threading.Thread(target=self._hurry, args=(ticket, self._known(wants)), daemon=True).start()
            case messages.OwnBaseline(route, sizes, time_us) if route in self._routes:
                with self._guarded():
                    self._answers.keep_baseline(self._problem(route, sizes), self._routes[route].terms, time_us)
            case messages.VariantBaseline(route, variant, pytorch_us):
                with self._guarded():
                    self._answers.keep_variant_baseline(self._routes[route].family, variant, pytorch_us)

    def remember_undone(self) -> None:
        """For the next run, or for `hipfind tune --pending`."""
        with suppress(HipfindError):
            undone = [(want, weight) for want, weight in self._agenda.undone() if want.key not in self._done]
            if undone and self._settings.mode != "fast":
                older = [self._left_over[key][0] for want, _ in undone if (key := self._key(want)) in self._left_over]
                self._answers.remember([self._task(want).as_pending(weight) for want, weight in undone], older)

    def _known(self, wants: Sequence[Want]) -> list[Want]:
        return [want for want in wants if want.route in self._routes]

    def _meet(self, meet: messages.Meet) -> None:
        try:
            problem = parse_problem(meet.problem)
            if reason := problem.unsupported() or _misfit(problem, meet.operands):
                raise HipfindError(reason)
            if (family := Family.of(problem)) is None:
                raise HipfindError("its tensors have gaps")
        except HipfindError as error:
            self._tell(messages.Met(meet.route, refusal=str(error)))
            return
        self._routes[meet.route] = _RouteFacts(family, meet.terms)
        stored: list[Sizes] = []
        us_per_byte = 0.0
        with self._guarded():
            us_per_byte = roofline.memory_us(self._answers.device, 1.0)
            # What a perf db holds depends on what has been timed, and a bundle never changes.
            is_fixed = meet.terms.deterministic and not self._answers.is_read_only
            if variants := self._answers.variants(family, is_fixed):
                self._tell(messages.Variants(meet.route, variants))
            if not is_fixed:
                stored = list(map(sizes_of, self._answers.stored_members(family)))
            if sizes_of(problem) in stored:
                self._look_up(meet.route, sizes_of(problem))
            if len(self._routes) == 1:
                self._read_left_over()
        self._tell(messages.Met(meet.route, None, stored, us_per_byte))
        _log.debug("met %s", family.key)

    def _look_up(self, route: int, sizes: Sizes) -> None:
        result = messages.Result(route, sizes, None)
        with self._guarded(), suppress(HipfindError):  # it has trials, but none that may run under these terms
            result = self._answers.look_up(route, self._problem(route, sizes), self._routes[route].terms)
        self._tell(result)

    def _hurry(self, ticket: int, wants: Sequence[Want]) -> None:
        with self._slices.hurried(), ThreadPoolExecutor(FINDS_AT_ONCE) as pool:
            pool.map(self._find, wants)
        self._tell(messages.Done(ticket))

    def _work(self) -> None:
        while True:
            self._find(self._agenda.take())

    def _find(self, want: Want) -> None:
        with self._counting:
            self._finds += 1
        began_s, failure = time.monotonic(), None
        try:
            self._tell(self._found(want, began_s))
        except Exception as error:
            _log.info("a find failed", exc_info=True)
            failure = error
        retry_in_s = self._agenda.put_back(want)
        if failure:
            reason = (str(failure) or repr(failure)).splitlines()[0]
            self._tell(messages.Failed(want, reason, math.inf if isinstance(failure, _NotHereError) else retry_in_s))
        key, took_s = self._routes[want.route].family.key, time.monotonic() - began_s
        _log.info("took %.2f s, with %.2f s of the budget spent: %s of %s", took_s, self._slices.spent_s, want, key)
        with self._counting:
            self._finds, self._last_find_s = self._finds - 1, time.monotonic()

    def _found(self, want: Want, began_s: float) -> messages.Result | messages.Variants:
        task, answers = self._task(want), self._answers
        if reason := self._obstacle(task.problem, task.terms):
            raise _NotHereError(reason)
        found: messages.Result | messages.Variants
        if want.is_family:
            variant = answers.find_variant(task.problem, fixed=task.terms.deterministic)
            found = messages.Variants(want.route, [variant], time.monotonic() - began_s)
        elif self._settings.mode == "fast":  # another process may have measured it meanwhile
            is_stored = task.problem in answers.stored_members(self._routes[want.route].family)
            unknown = messages.Result(want.route, want.sizes, None)
            return answers.look_up(want.route, task.problem, task.terms) if is_stored else unknown
        else:
            found = answers.find(want.route, task.problem, task.terms, want.needs_baseline)
        if isinstance(found, messages.Variants) or found.is_complete:
            self._done.add(want.key)
            if left_over := self._left_over.pop(self._key(want), None):
                answers.remember(done=[left_over[0]])
        return found

    def _obstacle(self, problem: Problem, terms: Terms) -> str | None:
        device = self._answers.device
        if not device.is_gpu and terms.compares and self._settings.mode != "hybrid" and problem.flops > _MOST_CPU_FLOPS:
            return "the cpu device is for tests, and too slow for a problem of this size"
        return refusal(problem, device)

    def _release_when_idle(self) -> None:
        while True:
            time.sleep(_IDLE_S / 4)
            if not self._finds and time.monotonic() - self._last_find_s > _IDLE_S:
                self._last_find_s = math.inf
                with self._guarded():
                    self._answers.release()

    def _problem(self, route: int, sizes: Sizes) -> Problem:
        return self._routes[route].family.at(sizes)

    def _task(self, want: Want) -> TuningTask:
        problem, terms = self._problem(want.route, want.sizes), self._routes[want.route].terms
        return TuningTask(problem, terms, want.is_family, want.first_call_us)

    def _cost_at(self, route: int, sizes: Sizes) -> Cost | None:
        with suppress(HipfindError):
            problem = self._problem(route, sizes)
            if not self._obstacle(problem, self._routes[route].terms):
                return Cost.of(problem, self._answers.device)
        return None

    def _key(self, want: Want) -> Hashable:
        """As the want's own key, but the same in every job."""
        return self._routes[want.route].family.key, want.key[1]

    def _left_over_s(self, want: Want) -> float:
        return self._left_over.get(self._key(want), ("", 0.0))[1]

    def _read_left_over(self) -> None:
        for item in self._answers.pending():
            with suppress(HipfindError):
                task = TuningTask.from_pending(item)
                sizes = sizes_of(task.problem)
                if family := Family.of(task.problem):
                    self._left_over[family.key, size_class(sizes) if task.is_family else sizes] = item.key, item.weight

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            _log.info("the source failed", exc_info=True)
            source = "the service" if self._settings.url else "the perf db"
            self._tell(messages.Trouble(f"cannot use {source}: {str(error) or repr(error)}"))


def _misfit(problem: Problem, given: Mapping[str, Mapping[str, Any]]) -> str | None:
    """Why the tensors that the job would pass are not the problem's. Axes of length 1 do not count."""

    def long_axes(lengths: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
        return [axis for axis in zip(lengths, strides, strict=True) if axis[0] != 1]

    for name, (tensor, _) in problem.operands.items():
        form = given.get(name)
        if form is None or form["dtype"] != tensor.dtype:
            return f"{name} is missing, or has the wrong type"
        if long_axes(form["lengths"], form["strides"]) != long_axes(tensor.lengths, tensor.strides):
            return f"{name} has the wrong shape or layout"
    return None
