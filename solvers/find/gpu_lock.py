"""The lock that gives one hipfind process on a machine a GPU to itself while it measures."""

from __future__ import annotations

import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hipfind.kernels.errors import DeviceError
from hipfind.kernels.locks import try_lock

LOCK_LIMIT_S = 900.0
"""Longer than the longest turn, which is a baseline's first call."""
_POLL_S = 0.001


@contextmanager
def exclusive(identity: str, limit_s: float = LOCK_LIMIT_S, check: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Holds the GPU with this identity. One that dies or is suspended lets go. The cpu has none, and no lock.

    Whoever is next waits inside a gate, which keeps the holder from taking two turns in a row. Raises DeviceError if
    the GPU is not free within `limit_s`. `check` is called while waiting, and may raise to end the wait.
    """
    if not identity:
        yield
        return
    stem = Path(tempfile.gettempdir()) / f"hipfind-gpu-{re.sub(r'[^0-9A-Za-z]+', '-', identity)}"
    lock, deadline = stem.with_suffix(".lock"), time.monotonic() + limit_s

    def wait() -> None:
        check()
        if time.monotonic() > deadline:
            raise DeviceError(f"another hipfind process has kept the GPU for over {limit_s:g} s: see who holds {lock}")
        time.sleep(_POLL_S)

    with ExitStack() as held:
        with _locked(stem.with_suffix(".gate"), wait):
            held.enter_context(_locked(lock, wait))
        yield


@contextmanager
def _locked(path: Path, wait: Callable[[], None]) -> Iterator[None]:
    while not (lock := try_lock(path)):
        wait()
    try:
        yield
    finally:
        lock.release()
