"""What a worker does with a message: one turn of a job's task, or a find that a service has passed on."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import TypeAdapter

from hipfind.engine.errors import BusyError, ErrorDetails, UnavailableError
from hipfind.engine.measuring import Measurer
from hipfind.engine.queue import Measurement, Priority
from hipfind.engine.remaining import is_answered
from hipfind.engine.stored_find import StoredFind
from hipfind.kernels.errors import HipfindError
from hipfind.perfdb.db.location import StoreError
from hipfind.perfdb.jobs.progress import Progress, Turn, count_trials
from hipfind.perfdb.jobs.records import JobTerms, Task
from hipfind.perfdb.results.counting import Counted, count
from hipfind.perfdb.results.rows import device_key
from hipfind.perfdb.results.store import Store
from hipfind.solvers.find import (
    TUNE_TRIALS,
    Baseline,
    FindOptions,
    RefusedError,
    rank,
    refusal,
    rejections,
    shortlist,
    torch_version,
)
from hipfind.solvers.find.trial import trial_key
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.problem import Problem

OPTIONS = TypeAdapter(FindOptions)
BASELINE: TypeAdapter[Baseline | None] = TypeAdapter(Baseline | None)
_PLAIN = FindOptions()
_LOOK_S = 0.2
_NOTE_S = 1.0
_PREFETCHED = 3
_GAIN_RANGE = (0.05, 0.5)
"""A search is expected to gain at least and at most this share of a time, however far it is from the estimates."""

_log = logging.getLogger(__name__)


def _baseline_us(stored: Sequence[Baseline]) -> float | None:
    """That of the installed PyTorch, or else the latest."""
    preferred = sorted(stored, key=lambda each: each.version != torch_version())
    return preferred[0].time_us if preferred else None


class Work:
    def __init__(self, store: Store, measurer: Measurer, stopping: threading.Event) -> None:
        self._store = store
        self._progress = Progress(store.database)
        self._measurer = measurer
        self._device = measurer.device
        self._stopping = stopping

    def find(self, message: dict[str, Any]) -> dict[str, Any]:
        """Replies with the number of trials and any baseline, an error's details, or nothing if another should try."""
        try:
            problem, options = parse_problem(message["problem"]), OPTIONS.validate_python(message["options"])
            measurement = self._measurer.submit(problem, options, Priority(message["priority"]))
            for _ in self._watch(measurement):
                pass
            if not measurement.done.done():
                return {}
            return {
                "trials": measurement.done.result(),
                "baseline": BASELINE.dump_python(measurement.baseline, mode="json"),
            }
        except HipfindError as error:
            return {} if self._stopping.is_set() else {"error": ErrorDetails.of(error).model_dump()}

    def take_turn(self, turn: Turn) -> None:
        """A turn that is interrupted leaves its task as it was, and is sent again while the job is active."""
        if self._stopping.is_set() or not (started := self._progress.start(turn)):
            return
        try:
            self._advance(turn, *started)
        except (BusyError, UnavailableError):
            return
        except StoreError as error:
            _log.error("a job's task waits for the perf db: %s", error)
        except Exception as error:
            if not isinstance(error, HipfindError):
                _log.exception("a job's task failed")
            self._progress.note(turn, state="failed", limit_s=None, error=ErrorDetails.of(error).detail)

    def _advance(self, turn: Turn, job: JobTerms, task: Task) -> None:
        problem = parse_problem(task.network_config)
        if reason := refusal(problem, self._device):
            raise RefusedError(reason)
        if task.before_solver is None:
            task = task.model_copy(update=self._choose_before(turn, problem))

        options = FindOptions(baseline=job.baseline and torch_version() is not None)
        if turn.state == "found":
            budget_s = None if task.limit_s is None else max(task.limit_s - task.spent_s, 0.0)
            budget_trials = TUNE_TRIALS if job.effort == "tune" and job.budget_s is None else None
            options = FindOptions(effort=job.effort, budget_s=budget_s, budget_trials=budget_trials)
        elif (earlier := self._counted(problem)).trials and not earlier.servable:
            # All failed before, perhaps on a device that has since been mended.
            options = replace(options, remeasure=True)
        if not self._measure(turn, task, problem, options):
            return

        counted = self._counted(problem)
        if not (ranked := rank(counted.trials, _PLAIN)):
            reasons = rejections(problem, self._device, _PLAIN, counted.trials)
            raise HipfindError(f"no solver has a right result ({'; '.join(f'{s}: {why[:300]}' for s, why in reasons)})")
        winner, key = ranked[0], trial_key(task.before_solver or "", task.before_config or {})
        # Both times are the latest, so a rival that came close was timed together with the winner.
        before = next((trial for trial in ranked if trial.key == key), winner)
        wanted = FindOptions(effort=job.effort, budget_s=job.budget_s)
        is_tuned = turn.state == "found" or is_answered(counted, self._device, wanted)
        self._progress.note(
            turn,
            state="done" if is_tuned else "found",
            limit_s=None,
            hope_us=task.calls * self._expected_gain_us(problem, winner.time_us or 0.0),
            before_solver=before.solver,
            before_config=dict(before.config),
            before_us=before.time_us,
            solver=winner.solver,
            after_us=winner.time_us,
            baseline_us=_baseline_us(counted.history.baselines),
        )

    def _counted(self, problem: Problem) -> Counted:
        return count(self._store.history(problem, device_key(self._device)), self._device, self._device.compiler)

    def _choose_before(self, turn: Turn, problem: Problem) -> dict[str, Any]:
        """It is stored ahead of the first trial, since afterwards the job's own trials would pass for earlier ones."""
        stored, defaults = rank(self._counted(problem).trials, _PLAIN), shortlist(problem, self._device, _PLAIN)[0]
        choices = [(each.solver, each.config) for each in stored] or [
            (each.solver.id, each.config) for each in defaults
        ]
        if not choices:
            return {}
        before = {"before_solver": choices[0][0], "before_config": dict(choices[0][1])}
        self._progress.note(turn, **before)
        return before

    def _expected_gain_us(self, problem: Problem, time_us: float) -> float:
        floor_us = min((each.estimate_us for each in shortlist(problem, self._device, _PLAIN)[0]), default=0.0)
        return min(max(time_us - floor_us, _GAIN_RANGE[0] * time_us), _GAIN_RANGE[1] * time_us) or 1e-6

    def _measure(self, turn: Turn, task: Task, problem: Problem, options: FindOptions) -> bool:
        """Whether it ran to its end."""
        counter = partial(count_trials, turn)
        began = noted = time.monotonic()
        measurement = self._measurer.submit(problem, options, Priority.JOB, counter)
        # On the cpu device, compiling ahead would disturb the timings.
        should_prefetch = turn.state == "waiting" and self._device.is_gpu

        def note_effort() -> None:
            spent_s = task.spent_s + (time.monotonic() - began if measurement.trials else 0.0)
            self._progress.note(turn, spent_s=spent_s)

        for _ in self._watch(measurement):
            if not self._progress.is_wanted(turn):
                break
            if should_prefetch:
                should_prefetch = False
                self._prefetch(turn)
            if time.monotonic() - noted > _NOTE_S:
                noted = time.monotonic()
                note_effort()
        # A withdrawn find still stores the trial that is under way.
        while not (self._stopping.is_set() or wait([measurement.done], _LOOK_S).done or measurement.askers > 0):
            pass
        if measurement.askers > 0:  # the rest of its trials are for those who still wait for it
            measurement.counters.remove(counter)
        note_effort()
        if not measurement.done.done() or (measurement.done.exception() and not self._progress.is_wanted(turn)):
            return False
        measurement.done.result()
        return True

    def _prefetch(self, turn: Turn) -> None:
        """By now this turn's own compiles are queued, so those of the next problems fill the cores that are left."""
        for other, network_config in self._progress.due(turn.job_id, _PREFETCHED + 1).items():
            if other != turn:
                with suppress(HipfindError):
                    find = StoredFind(self._store, self._device, parse_problem(network_config), _PLAIN)
                    find.prefetch(self._measurer.finder)

    def _watch(self, measurement: Measurement) -> Iterator[None]:
        """Yields now and then until the measurement ends or the worker stops. Leaving early withdraws it."""
        try:
            while not wait([measurement.done], _LOOK_S).done and not self._stopping.is_set():
                yield
        finally:
            self._measurer.queue.withdraw(measurement)
