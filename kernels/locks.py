"""Locks between processes, which neither a dead holder nor a suspended one can keep from the others.

They only spare work and keep timings clean. Nothing that must stay consistent may rely on them.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

from hipfind.kernels.forks import at_fork

HEARTBEAT_S = 0.5
SILENCE_LIMIT_S = 5.0
"""A holder that has shown no sign of life for this long is passed over."""
_READ_ONLY = os.O_RDONLY | getattr(os, "O_NOFOLLOW", 0)


class _Heartbeats:
    """One thread that shows signs of life for all that this process holds. It ends when nothing is held."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changing = threading.Lock()
        self._beats: set[Callable[[], None]] = set()
        self._is_running = False

    def start(self, beat: Callable[[], None]) -> None:
        with self._changing:
            self._beats.add(beat)
            if not self._is_running:
                threading.Thread(target=self._run, name="heartbeats", daemon=True).start()
                self._is_running = True

    def stop(self, beat: Callable[[], None]) -> None:
        with self._changing:
            self._beats.discard(beat)

    def _run(self) -> None:
        while True:
            time.sleep(HEARTBEAT_S)
            with self._changing:
                if not (beats := list(self._beats)):
                    self._is_running = False
                    return
            for beat in beats:
                beat()


heartbeats = _Heartbeats()
_descriptors: set[int] = set()
_opening = threading.RLock()  # a fork waits for it, so that the child knows every descriptor that it inherits
_last_signs: dict[Path, tuple[int, float]] = {}
"""For each file that another process holds: its modification time, and when that was first seen."""


class HeldLock:
    """Its holder keeps touching the file, which other processes can see whatever container they are in."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path, self._descriptor, self._holder = path, descriptor, os.getpid()
        self._beat()
        heartbeats.start(self._beat)

    def release(self) -> None:
        """In a forked child it does nothing, since the lock is the parent's."""
        from filelock import unlock_descriptor

        if self._holder == os.getpid():
            heartbeats.stop(self._beat)
            self._beat()
            try:
                unlock_descriptor(self._descriptor)
            finally:
                _close(self._descriptor)

    def _beat(self) -> None:
        with suppress(OSError):
            os.utime(self.path)


def try_lock(path: Path) -> HeldLock | None:
    """None while a process that is running holds it. The lock of a silent holder passes to a file beside it."""
    from filelock import lock_descriptor

    for number in count():
        file = Path(f"{path}.{number}") if number else path
        descriptor, is_ours = _open(file), False
        try:
            if is_ours := lock_descriptor(descriptor, blocking=False):
                _last_signs.pop(file, None)
                return HeldLock(file, descriptor)
            if not _is_silent(file, os.fstat(descriptor).st_mtime_ns):
                break
        finally:
            if not is_ours:
                _close(descriptor)
    return None


def _is_silent(file: Path, modified_ns: int) -> bool:
    if (last := _last_signs.get(file)) is None or last[0] != modified_ns:
        last = _last_signs[file] = modified_ns, time.monotonic()
    return time.monotonic() - last[1] > SILENCE_LIMIT_S


def _open(file: Path) -> int:
    """The file is empty, and every user may touch it. Linux refuses O_CREAT on another user's file in /tmp."""
    with _opening:
        while True:
            with suppress(FileNotFoundError):
                _descriptors.add(descriptor := os.open(file, _READ_ONLY))
                return descriptor
            with suppress(FileExistsError):
                file.touch(exist_ok=False)
                with suppress(OSError):  # a holder has removed it already, or the file system has no modes
                    file.chmod(0o666)


def _close(descriptor: int) -> None:
    with _opening:
        _descriptors.discard(descriptor)
        os.close(descriptor)


def _leave_to_the_parent() -> None:
    """A forked child's copy of a descriptor would keep the lock after the parent's death."""
    while _descriptors:
        os.close(_descriptors.pop())
    heartbeats.reset()
    _opening.release()


at_fork(before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_leave_to_the_parent)
