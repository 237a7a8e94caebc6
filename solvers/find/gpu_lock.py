"""The lock that gives one hipfind process on a machine a GPU to itself while it measures."""

from __future__ import annotations

import fcntl
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from hipfind.kernels.errors import DeviceError

LOCK_LIMIT_S = 600.0
_POLL_S = 0.001


@contextmanager
def exclusive(identity: str, limit_s: float = LOCK_LIMIT_S, check: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Holds the GPU with this identity. A process that dies lets go. The cpu has no identity, and is not locked.

    Whoever is next waits inside a gate, which keeps the holder from taking two turns in a row. Raises DeviceError if
    the GPU is not free within `limit_s`. `check` is called while waiting, and may raise to end the wait.
    """
    if not identity:
        yield
        return
    stem = Path(tempfile.gettempdir()) / f"hipfind-{re.sub(r'[^0-9A-Za-z]+', '-', identity)}"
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
    # Linux refuses O_CREAT on another user's file in /tmp, and a lock needs no write access.
    with suppress(FileExistsError):
        path.touch(exist_ok=False)
        path.chmod(0o444)
    with path.open("rb") as file:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            wait()
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough once a forked child has a copy of the file
