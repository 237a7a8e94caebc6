"""The finds that wait for a device or run on it. Identical ones are joined, and their number is limited."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import IntEnum

from hipfind.engine.errors import BusyError, UnavailableError
from hipfind.kernels.device import Device
from hipfind.perfdb.results.history import EFFORTS
from hipfind.perfdb.results.rows import device_key
from hipfind.perfdb.results.store import TrialCounter
from hipfind.solvers.find import Baseline, FindOptions
from hipfind.solvers.find.trial import Trial
from hipfind.solvers.problem import Problem


class Priority(IntEnum):
    """Lower goes first, and overtakes a running find between two of its trials."""

    INTERACTIVE = 0
    BATCH = 1
    JOB = 2
    BACKGROUND = 3


@dataclass(eq=False)
class Measurement:
    """One find, shared by all who ask for it while it is under way."""

    device: Device
    problem: Problem
    options: FindOptions
    priority: Priority
    counters: list[TrialCounter] = field(default_factory=list)
    """Those of the jobs that wait for it. Only the first is credited with its trials."""
    done: Future[int] = field(default_factory=Future)
    """Gives the number of trials measured, once all are stored. That is 0 if the perf db had the answer by then."""
    trials: list[Trial] = field(default_factory=list)
    """Those stored so far. It only grows."""
    baseline: Baseline | None = None
    """Set if this find measured one, even one whose failure is not worth storing."""
    askers: int = 1
    queued_at: float = field(default_factory=time.monotonic)
    _claimed: threading.Lock = field(default_factory=threading.Lock)

    def __post_init__(self) -> None:
        self.done.set_running_or_notify_cancel()  # one asker who gives up must not cancel it for the others

    def claim(self) -> bool:
        """True for the first caller only, whose answer is the one that counts as measured."""
        return self._claimed.acquire(blocking=False)


class FindQueue:
    """Any thread may submit. One thread takes the finds and ends them."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._changed = threading.Condition()
        self._finds: dict[tuple[str, str, FindOptions], Measurement] = {}
        self.is_closed = False

    def __len__(self) -> int:
        return len(self._finds)

    def submit(
        self, device: Device, problem: Problem, options: FindOptions, priority: Priority, *counters: TrialCounter
    ) -> Measurement:
        """Queues a find, or joins an identical one, which then has the better of the two priorities."""
        key = device.id, problem.network_config, options
        with self._changed:
            if self.is_closed:
                raise stopping()
            if measurement := self._finds.get(key):
                measurement.askers += 1
                measurement.counters += counters
                measurement.priority = min(measurement.priority, priority)
                return measurement
            # Background work may take half of the places, so that it never keeps a waiting caller out.
            if len(self) >= self._limit * (0.5 if priority is Priority.BACKGROUND else 1):
                raise BusyError(f"the device has its limit of {self._limit} queued finds (max_queued_finds)")
            measurement = self._finds[key] = Measurement(device, problem, options, priority, list(counters))
            self._changed.notify()
        return measurement

    def subjects(self) -> set[tuple[str, str]]:
        """The network config and the device key of each find."""
        with self._changed:
            return {(each.problem.network_config, device_key(each.device)) for each in self._finds.values()}

    def withdraw(self, measurement: Measurement) -> None:
        """Undoes one `submit`. A find that nobody wants ends after its present trial, and keeps what it measured."""
        with self._changed:
            measurement.askers -= 1

    def in_order(self, on_withdrawal: Callable[[Measurement], None] = lambda _: None) -> list[Measurement]:
        """Waits until there are finds or the queue is closed. A plain find goes before a search of its priority."""
        with self._changed:
            for measurement in [each for each in self._finds.values() if each.askers <= 0]:
                on_withdrawal(measurement)
                self.end(measurement, UnavailableError("the find was withdrawn"))
            self._changed.wait_for(lambda: self._finds or self.is_closed)
            finds = list(self._finds.values())
        return sorted(finds, key=lambda each: (each.priority, EFFORTS.index(each.options.effort), each.queued_at))

    def end(self, measurement: Measurement, outcome: int | Exception) -> None:
        with self._changed:
            del self._finds[measurement.device.id, measurement.problem.network_config, measurement.options]
        if isinstance(outcome, Exception):
            measurement.done.set_exception(outcome)
        else:
            measurement.done.set_result(outcome)

    def close(self) -> None:
        with self._changed:
            self.is_closed = True
            self._changed.notify()


def stopping() -> UnavailableError:
    return UnavailableError("the service is stopping; the trials measured so far are stored")
