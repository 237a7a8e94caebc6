"""The parent's handle on the runner child, and the lock that gives it a GPU to itself."""

from __future__ import annotations

import fcntl
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from hipfind.kernels.backends import rocm
from hipfind.kernels.device import Device
from hipfind.kernels.errors import DeviceError, HipfindError, OutOfMemoryError

_START_TIMEOUT_S = 120.0
# The reference's products are small: more threads would only take cores from the compilers.
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class DeadlineError(DeviceError):
    """The child did not answer in time, and was killed."""


class StoppedError(DeviceError):
    """Something outside ended the child, so the kernel that it ran may not be to blame."""


class ClosedError(HipfindError):
    """The finder was closed while it was in use."""


class Runner:
    """Calls methods of the child's `Operator`. After a fault or a missed deadline the next turn has a new child."""

    def __init__(self, selector: str) -> None:
        self._selector = selector
        self._turn = threading.RLock()
        self._closed = False
        self._process: subprocess.Popen[bytes] | None = None
        self._identity = ""
        self.device: Device = self._start()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Holds the child, and its GPU against every other hipfind process on the machine."""
        with self._turn:
            if self._closed:
                raise ClosedError("the finder is closed")
            if self._process is None or self._process.poll() is not None:
                self.stop()
                self._start()
            with exclusive(self._identity):
                yield

    def call(self, method: str, *args: object, timeout_s: float) -> Any:
        assert self._process
        try:
            self._connection.send((method, args))
            if not self._connection.poll(timeout_s):
                raise DeadlineError(f"it did not finish within {timeout_s:.3g} s")
            reply = self._connection.recv()
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            status = self._process.returncode or 0
            self.stop()
            if self._closed:
                raise ClosedError("the finder is closed") from None
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            kind = StoppedError if -status in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT) else DeviceError
            raise kind(f"the runner process died ({cause})") from None
        except BaseException:  # Ctrl-C too: a late reply must not be taken for the next one
            self.stop()
            raise
        # A GPU's error outlasts the call that caused it, and only a new process is rid of it.
        if isinstance(reply, DeviceError) and not isinstance(reply, OutOfMemoryError):
            self.stop()
        if isinstance(reply, Exception):
            raise reply
        return reply

    def tell(self, method: str, *args: object) -> None:
        """A request that matters only to a child that is still there."""
        with self._turn, suppress(HipfindError):
            if self._process and not self._closed:
                self.call(method, *args, timeout_s=_START_TIMEOUT_S)

    def rest(self) -> None:
        """Ends the child once nobody has a turn."""
        with self._turn:
            self.stop()

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None
            self._connection.close()
            os.close(self._lifeline)

    def close(self) -> None:
        """Any thread may call this. A trial that is under way raises ClosedError."""
        self._closed = True
        if process := self._process:
            process.kill()
        with self._turn:
            self.stop()

    def _start(self) -> Device:
        self._connection, theirs = Pipe()
        watched, self._lifeline = os.pipe()
        handles = theirs.fileno(), watched
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "hipfind.solvers.find.child", *map(str, handles)],
            stdin=subprocess.DEVNULL,
            stdout=2,  # what a kernel or a driver prints must not get into a command's JSON
            pass_fds=handles,
            env=os.environ | _ENVIRONMENT | rocm.child_environment(),
            process_group=0,
        )
        theirs.close()
        os.close(watched)
        with suppress(OSError):
            resource.prlimit(self._process.pid, resource.RLIMIT_CORE, (0, 0))
        try:
            self._connection.send(sys.path)
            opened: tuple[Device, str] = self.call("open", self._selector, timeout_s=_START_TIMEOUT_S)
        except BaseException:
            self.stop()
            raise
        device, self._identity = opened
        return device


@contextmanager
def exclusive(identity: str) -> Iterator[None]:
    """Holds the GPU with this identity. A process that dies lets go. The cpu has no identity, and is not locked.

    Whoever is next waits inside a gate, which keeps the holder from taking two turns in a row.
    """
    if not identity:
        yield
        return
    stem = Path(tempfile.gettempdir()) / f"hipfind-{re.sub(r'[^0-9A-Za-z]+', '-', identity)}"
    with ExitStack() as held:
        with _locked(stem.with_suffix(".gate")):
            held.enter_context(_locked(stem.with_suffix(".lock")))
        yield


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    # Linux refuses O_CREAT on another user's file in /tmp, and a lock needs no write access.
    with suppress(FileExistsError):
        path.touch(exist_ok=False)
        path.chmod(0o444)
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
