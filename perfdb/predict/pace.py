"""Keeping background training out of the way of requests."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

Checkpoint = Callable[[], None]
"""Training calls it often. It may pause, or raise StoppedError."""

_SLICE_S, _REST_PER_WORK, _LONGEST_REST_S = 0.02, 9, 2.0
_BUSY_SHARE = 0.03


class StoppedError(Exception):
    """Training was given up, because the service is closing."""


class Pace:
    """Training is largely Python, and would keep the GIL from the event loop. So it rests while that is busy."""

    def __init__(self) -> None:
        self.stopping = threading.Event()
        self._loop_clock = time.pthread_getcpuclockid(threading.main_thread().ident or 0)
        self._resumed = self._clocks()

    def check(self) -> None:
        if self.stopping.is_set():
            raise StoppedError

    def give_way(self) -> None:
        worked_s, loop_s = (now - then for now, then in zip(self._clocks(), self._resumed, strict=True))
        if worked_s >= _SLICE_S:
            if loop_s > _BUSY_SHARE * worked_s:
                self.stopping.wait(min(_REST_PER_WORK * worked_s, _LONGEST_REST_S))
            self._resumed = self._clocks()

    def _clocks(self) -> tuple[float, float]:
        return time.monotonic(), time.clock_gettime(self._loop_clock)
