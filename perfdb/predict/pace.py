"""Keeping background training out of the way of requests."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

Checkpoint = Callable[[], None]
"""Training calls it often. It may pause, or raise TrainingStoppedError."""

_SLICE_S, _REST_PER_WORK, _LONGEST_REST_S = 0.02, 19, 2.0
_QUIET_S = 0.5


class TrainingStoppedError(Exception):
    """Training was given up, because the service is closing."""


class Pace:
    """Training takes the GIL and the cores from requests, so it mostly rests until they have stopped coming."""

    last_request = -_QUIET_S
    """By the monotonic clock. Like the GIL, it is one for the whole process."""

    def __init__(self) -> None:
        self.stopping = threading.Event()
        self._resumed = time.monotonic()

    @classmethod
    def note_request(cls) -> None:
        cls.last_request = time.monotonic()

    def check(self) -> None:
        if self.stopping.is_set():
            raise TrainingStoppedError

    def give_way(self) -> None:
        now = time.monotonic()
        if (worked_s := now - self._resumed) >= _SLICE_S:
            if now < self.last_request + _QUIET_S:
                self.stopping.wait(min(_REST_PER_WORK * worked_s, _LONGEST_REST_S))
            self._resumed = time.monotonic()
