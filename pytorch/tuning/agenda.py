"""What to tune next: whatever can save the most time, if that would repay the tuning."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

from hipfind.kernels.device import Device
from hipfind.solvers import roofline
from hipfind.solvers.problem import Problem
from hipfind.torch.tuning.messages import JobState, Want

_FIXED_COST_S, _COST_IN_FLOORS = {False: 0.15, True: 0.02}, {False: 600, True: 80}
"""What a find takes of the job's time, by whether it is a family's: a fixed part, and so many runs at the floor."""
_LEAST_FUTURE_S = 120.0
"""A job is expected to go on for as long again as it has run, and for at least this long."""
_OVER_THE_FLOOR, _LEAST_GAIN = 1.5, 0.1
_FIRST_RETRY_S, _LAST_RETRY_S = 2.0, 600.0
_RUNNER_BYTES = 3 * 2**28
"""What the runner takes besides the problem's own memory: its context, and the buffers that empty the caches."""


@dataclass(frozen=True)
class Cost:
    """Of one problem."""

    floor_us: float
    tensor_bytes: int

    @classmethod
    def of(cls, problem: Problem, device: Device) -> Cost:
        compute_us = roofline.vector_us(device, problem.flops / 2)
        has_products = problem.operation in ("conv", "linear")
        if has_products and (problem.dtype.size == 2 or getattr(problem, "math", "") == "tf32"):
            rate = roofline.matrix_macs_per_cu_cycle(device) * device.compute_units * 2 / problem.dtype.size
            compute_us = roofline.cycles_us(device, problem.flops / 2 / rate) if rate else compute_us
        floor_us = roofline.LAUNCH_US + max(compute_us, roofline.memory_us(device, problem.moved_bytes))
        return cls(floor_us, problem.moved_bytes)

    def find_s(self, is_family: bool) -> float:
        return _FIXED_COST_S[is_family] + _COST_IN_FLOORS[is_family] * self.floor_us / 1e6


class Agenda:
    """Threads can share it."""

    def __init__(self, cost_of: Callable[[Want], Cost | None], left_over_s: Callable[[Want], float]) -> None:
        """`cost_of` gives None for what cannot be tuned. `left_over_s` is what earlier jobs could have saved."""
        self._cost_of, self._left_over_s = cost_of, left_over_s
        self._changed = threading.Condition()
        self._state = JobState((), 0.0, 0.0, 0, is_idle=False)
        self._taken: set[Hashable] = set()
        self._retries: dict[Hashable, tuple[float, float]] = {}
        """When each may be tried again, and how long the wait before that was."""

    def update(self, state: JobState) -> None:
        with self._changed:
            self._state = state
            self._changed.notify()

    def take(self) -> Want:
        """Waits until something is worth tuning."""
        with self._changed:
            while (best := max(self._worthwhile(), key=lambda each: each[0], default=None)) is None:
                self._changed.wait()
            self._taken.add(best[1].key)
            self._changed.notify()
            return best[1]

    def put_back(self, want: Want) -> float:
        """The job stops asking for what it has got. If it asks again, the wait that this returns comes first."""
        with self._changed:
            self._taken.discard(want.key)
            _, waited_s = self._retries.get(want.key, (0.0, _FIRST_RETRY_S / 2))
            wait_s = min(2 * waited_s, _LAST_RETRY_S)
            self._retries[want.key] = time.monotonic() + wait_s, wait_s
            return wait_s

    def undone(self) -> Iterator[tuple[Want, float]]:
        """Each with the time that it could have saved this job and earlier ones."""
        state = self._state
        for want in state.wants:
            if cost := self._cost_of(want):
                yield want, _gain_per_s(want, cost) * state.elapsed_s + self._left_over_s(want)

    def _worthwhile(self) -> Iterator[tuple[float, Want]]:
        """Each with what it may save for a second of tuning."""
        state, now_s = self._state, time.monotonic()
        for want in state.wants:
            if want.key in self._taken or self._retries.get(want.key, (0.0,))[0] > now_s:
                continue
            saving_s = self._left_over_s(want)
            if not (want.is_ripe or saving_s) or (cost := self._cost_of(want)) is None:
                continue
            if want.is_ripe:
                saving_s += _gain_per_s(want, cost) * max(state.elapsed_s, _LEAST_FUTURE_S)
            # The runner holds the tensors, a copy of the output and a workspace. Half of what is free stays free.
            if (
                saving_s > (cost_s := cost.find_s(want.is_family))
                and 2 * (3 * cost.tensor_bytes + _RUNNER_BYTES) < state.free_bytes
            ):
                yield saving_s / cost_s, want


def _gain_per_s(want: Want, cost: Cost) -> float:
    hoped_us = _OVER_THE_FLOOR * cost.floor_us
    now_us = want.time_us or hoped_us
    return max(now_us - hoped_us, _LEAST_GAIN * now_us) * want.calls_per_s / 1e6
