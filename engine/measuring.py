"""Measuring on an attached device: one thread takes finds in order of priority, and stores each trial as it comes."""

from __future__ import annotations

import itertools
import logging
import threading
from collections import Counter
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field
from enum import IntEnum

from hipfind.engine.standing import Standing
from hipfind.perfdb.results.neighbours import Neighbours
from hipfind.perfdb.results.records import EFFORTS, Search, limits_met, servable_code_ids
from hipfind.perfdb.results.rows import device_key
from hipfind.perfdb.results.store import Store
from hipfind.service.http.errors import ApiError, BusyError
from hipfind.solvers.find import Finder, FindOptions
from hipfind.solvers.find.trial import Trial
from hipfind.solvers.problem import Problem
from hipfind.solvers.registry import solvers_for

_log = logging.getLogger(__name__)


class Priority(IntEnum):
    """Lower goes first, and overtakes a running find between two of its trials."""

    INTERACTIVE = 0
    BATCH = 1
    JOB = 2
    BACKGROUND = 3


@dataclass(eq=False)
class Measurement:
    """One find, shared by all who ask for it while it is under way."""

    problem: Problem
    options: FindOptions
    priority: Priority
    done: Future[int] = field(default_factory=Future)
    """Gives the number of trials measured, once all are stored. That is 0 if the perf db had the answer by then."""
    trials: list[Trial] = field(default_factory=list)
    """Those stored so far. It only grows."""
    askers: int = 1
    _claimed: threading.Lock = field(default_factory=threading.Lock)

    def __post_init__(self) -> None:
        self.done.set_running_or_notify_cancel()  # one asker who gives up must not cancel it for the others

    def claim(self) -> bool:
        """True for the first caller only, whose answer is the one that counts as measured."""
        return self._claimed.acquire(blocking=False)


@dataclass
class _Task:
    measurement: Measurement
    steps: Generator[None, None, None]
    number: int

    def turn(self) -> tuple[int, int, int]:
        """A plain find also overtakes a long search of the same priority."""
        return self.measurement.priority, EFFORTS.index(self.measurement.options.effort), self.number


class Measurer:
    """Owns a finder, and closes it."""

    def __init__(self, store: Store, finder: Finder, max_queued: int, outcomes: Counter[str]) -> None:
        """`outcomes` counts the trials that are measured."""
        self.device = finder.device
        self.after_find: Callable[[Problem], object] | None = None
        """Called on the measuring thread when a find has been stored."""
        self._outcomes = outcomes
        self._store = store
        self.finder = finder
        self._max_queued = max_queued
        self._neighbours = Neighbours(store, device_key(self.device))
        self._changed = threading.Condition()
        self._tasks: dict[tuple[str, FindOptions], _Task] = {}
        self._numbers = itertools.count()
        self._closed = False
        self._thread = threading.Thread(target=self._work, name="measurer", daemon=True)
        self._thread.start()

    @property
    def queued(self) -> int:
        return len(self._tasks)

    def submit(self, problem: Problem, options: FindOptions, priority: Priority) -> Measurement:
        """Queues a find, or joins an identical one, which then has the better of the two priorities."""
        key = problem.network_config, options
        with self._changed:
            if self._closed:
                raise _stopping()
            if task := self._tasks.get(key):
                task.measurement.askers += 1
                task.measurement.priority = min(task.measurement.priority, priority)
                return task.measurement
            # Background work may take half of the places, so that it never keeps a waiting caller out.
            if len(self._tasks) >= self._max_queued * (0.5 if priority is Priority.BACKGROUND else 1):
                raise BusyError(f"the device has its limit of {self._max_queued} queued finds (max_queued_finds)")
            measurement = Measurement(problem, options, priority)
            self._tasks[key] = _Task(measurement, self._measure(measurement), next(self._numbers))
            self._changed.notify()
        return measurement

    def withdraw(self, measurement: Measurement) -> None:
        """Undoes one `submit`. A find that nobody wants ends after its present trial, and keeps what it measured."""
        with self._changed:
            measurement.askers -= 1

    def close(self) -> None:
        """Ends every find, and the trial that is running. Their futures raise."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self.finder.close()
        self._thread.join()

    def _work(self) -> None:
        while task := self._next():
            try:
                next(task.steps)
            except StopIteration:
                self._end(task)
            except Exception as error:
                self._end(task, _stopping() if self._closed else error)
        for task in list(self._tasks.values()):
            self._end(task, _stopping())

    def _next(self) -> _Task | None:
        with self._changed:
            while not self._closed:
                for task in [task for task in self._tasks.values() if task.measurement.askers <= 0]:
                    self._end(task, ApiError(409, "the find was withdrawn"))
                if self._tasks:
                    return min(self._tasks.values(), key=_Task.turn)
                self._changed.wait()
        return None

    def _end(self, task: _Task, error: Exception | None = None) -> None:
        measurement = task.measurement
        with self._changed:
            del self._tasks[measurement.problem.network_config, measurement.options]
        try:
            task.steps.close()
        except Exception:
            _log.exception("a find did not close cleanly")
        if error is None:
            measurement.done.set_result(len(measurement.trials))
        else:
            if measurement.priority is Priority.BACKGROUND and not self._closed:
                _log.warning("cannot measure %s: %s", measurement.problem.network_config, error)
            measurement.done.set_exception(error)

    def _measure(self, measurement: Measurement) -> Generator[None, None, None]:
        problem, options, device = measurement.problem, measurement.options, self.device
        record = self._store.record(problem, device_key(device))
        standing = Standing.of(record, device, options)
        if standing.coverage.answers(options):
            return
        wanted = standing.coverage.open_solvers(options)
        hints = [hint for hint in (*record.hints(), *self._neighbours.hints(problem)) if hint.solver in wanted]
        known = {trial.key: trial for trial in standing.trials}
        with closing(self.finder.find(problem, options, standing.trials, hints)) as trials:
            for trial in trials:
                if self._closed:  # the trial may have failed only because its process was ended
                    raise _stopping()
                self._store.add_trials(problem, device, [trial])
                self._outcomes[trial.outcome] += 1
                known[trial.key] = trial
                measurement.trials.append(trial)
                yield
        searches = [
            Search(each.id, each.version, each.source_hash(device), device.compiler, options.effort, limits)
            for limits in limits_met(options, known.values())
            for each in solvers_for(problem)
            if each.id in wanted
        ]
        code_ids = servable_code_ids(problem, device, list(known.values()))
        code = {code_id: data for code_id in code_ids if (data := self.finder.code(code_id)) is not None}
        self._store.finish(problem, device, searches, code)
        if self.after_find:
            self.after_find(problem)
        facts = {"network_config": problem.network_config, "effort": options.effort, "trials": len(measurement.trials)}
        _log.info("measured", extra=facts)


def _stopping() -> ApiError:
    return ApiError(503, "the service is stopping; the trials measured so far are stored")
