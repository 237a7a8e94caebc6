"""Sharing the GPU with the job: short slices for timing, within a budget that the savings pay for."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hipfind.solvers.find.sharing import Sharing
from hipfind.torch.tuning.messages import JobState, Paused, SliceOver, SliceWanted

FIRST_S, SHARE_OF_THE_JOB, SHARE_OF_THE_SAVINGS = 0.1, 0.06, 0.8
"""The budget: how much of the job's time tuning may take at once, as the job goes on, and as it saves time."""
_SLICE_S = 0.1
"""A slice ends with the first request that ends after this long."""
_LINGER_S = 0.01
_BUSY_QUEUE_S = 0.002
"""A job that has queued more than this keeps the GPU busy, so whatever runs beside it takes from it."""
_BESIDE_A_BUSY_JOB, _BESIDE_A_WAITING_JOB = 0.3, 0.03
"""The share of a request's time that the job is taken to lose if it is not paused."""
_PAUSE_TIMEOUT_S = 3.0
_LEAST_FREE_BYTES = 2**29

_log = logging.getLogger(__name__)


class Slices(Sharing):
    """Kernels are timed while the job is paused. Verifying needs no pause."""

    def __init__(self, tell: Callable[[object], None]) -> None:
        self.spent_s = 0.0
        self._tell = tell
        self._changed = threading.Condition()
        self._state = JobState((), 0.0, 0.0, 2**62, is_idle=False)
        self._state_s = time.monotonic()
        self._hurries = self._requests = 0
        self._rest_until_s = 0.0
        self._paused: Paused | None = None
        self._is_busy = self._is_silent = self._in_request = False
        self._slice_began_s: float | None = None

    def hear(self, message: JobState | Paused) -> None:
        with self._changed:
            if isinstance(message, JobState):
                self._state, self._state_s = message, time.monotonic()
            else:
                self._paused, self._is_busy, self._is_silent = message, message.queued_s > _BUSY_QUEUE_S, False
            self._changed.notify_all()

    @contextmanager
    def hurried(self) -> Iterator[None]:
        """While the job waits, the GPU is free and so is its time."""
        with self._changed:
            self._hurries += 1
            self._end_slice()
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._hurries -= 1

    def before_turn(self, give_back_memory: Callable[[], None]) -> None:
        while not self._hurries and self._state.free_bytes < _LEAST_FREE_BYTES:
            give_back_memory()
            with self._changed:
                self._changed.wait(1.0)
        with self._changed:
            while self._slice_began_s is None and not self._is_free and not self._may_go_on():
                self._changed.wait(0.02)

    @contextmanager
    def request(self, method: str) -> Iterator[None]:
        with self._changed:
            self._in_request = True
            if method in ("use", "open"):
                self._end_slice()
            elif method == "sample" and self._slice_began_s is None and not self._is_free:
                self._begin_slice()
        began_s = time.monotonic()
        try:
            yield
        finally:
            with self._changed:
                self._in_request, self._requests = False, self._requests + 1
                took_s, is_in_slice = time.monotonic() - began_s, self._slice_began_s is not None
                _log.debug("%s took %.1f ms%s", method, took_s * 1e3, " in a slice" if is_in_slice else "")
                self._after_request(method, took_s)

    @property
    def _is_free(self) -> bool:
        return bool(self._hurries) or self._state.is_idle

    def _may_go_on(self) -> bool:
        now_s = time.monotonic()
        elapsed_s = self._state.elapsed_s + now_s - self._state_s
        budget_s = FIRST_S + SHARE_OF_THE_JOB * elapsed_s + SHARE_OF_THE_SAVINGS * self._state.saved_s
        return self.spent_s < budget_s and now_s >= self._rest_until_s and not self._state.is_aside

    def _begin_slice(self) -> None:
        """A job that makes no call, or is suspended, cannot pause. It is then not waited for until it has answered."""
        self._paused = None
        self._tell(SliceWanted())
        timeout_s = 0.0 if self._is_silent else _PAUSE_TIMEOUT_S
        self._is_silent = not self._changed.wait_for(lambda: self._paused or self._is_free, timeout_s)
        self._slice_began_s = time.monotonic()

    def _after_request(self, method: str, took_s: float) -> None:
        if self._slice_began_s is None:
            if not self._is_free and method != "open":
                is_felt = self._is_busy and method != "use"
                self.spent_s += took_s * (_BESIDE_A_BUSY_JOB if is_felt else _BESIDE_A_WAITING_JOB)
        elif not self._is_busy or time.monotonic() - self._slice_began_s > _SLICE_S:
            self._end_slice()
        else:  # a busy job is slow to pause, so the next request had better share this slice
            timer = threading.Timer(_LINGER_S, self._end_unused_slice, (self._requests,))
            timer.daemon = True
            timer.start()

    def _end_unused_slice(self, requests: int) -> None:
        with self._changed:
            if requests == self._requests and not self._in_request:
                self._end_slice()

    def _end_slice(self) -> None:
        """The job then runs for at least as long as it was paused."""
        if self._slice_began_s is not None:
            now_s = time.monotonic()
            took_s, self._slice_began_s = now_s - self._slice_began_s, None
            self.spent_s += took_s * (_BESIDE_A_BUSY_JOB if self._is_silent else 1)
            self._rest_until_s = now_s + took_s
            self._tell(SliceOver())
