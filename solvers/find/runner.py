"""The parent's handle on a child process that uses the device. Every wait in here has a limit."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from hipfind.kernels.backends import rocm
from hipfind.kernels.children import Child, ChildEndedError
from hipfind.kernels.device import Device
from hipfind.kernels.errors import DeviceError, HipfindError, OutOfMemoryError
from hipfind.solvers.find.gpu_lock import exclusive
from hipfind.solvers.find.serving import SET_PATH
from hipfind.solvers.find.sharing import Sharing

HOUSEKEEPING_TIMEOUT_S = 300.0
"""For a request that runs none of the code under test."""
_START_TIMEOUT_S = 120.0
_EXIT_TIMEOUT_S = 10.0
_CLOSING_GRACE_S = 2.0
# The reference's products are small: more threads would only take cores from the compilers.
# And under `hipfind run`, the baseline must still be PyTorch's own.
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "HIPFIND_RUN": ""}
# The references make many large arrays. Without these, glibc maps each anew, and page faults take half of their time.
_ENVIRONMENT |= {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}


class DeadlineError(DeviceError):
    """The child did not answer in time, and was killed."""


class StoppedError(DeviceError):
    """Something outside ended the child, so the kernel that it ran may not be to blame."""


class ClosedError(HipfindError):
    """The finder was closed while it was in use."""


class Runner:
    """Calls the methods of a child's handler. After a fault or a missed deadline the next turn has a new child."""

    device: Device
    """Known once a child has started."""

    def __init__(
        self, selector: str, module: str = "hipfind.solvers.find.child", sharing: Sharing | None = None
    ) -> None:
        self._selector, self._module, self._sharing = selector, module, sharing or Sharing()
        self._turn = threading.RLock()
        self._closed = False
        self._child: Child | None = None
        self._stuck: Child | None = None
        self._identity = ""

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Holds the child, and its GPU against every other hipfind process on the machine."""
        self._sharing.before_turn(self.stop)
        with self._turn:
            self.revive()
            with exclusive(self._identity, check=self._check_open):
                yield

    def revive(self) -> None:
        """Starts a child, unless there is one."""
        with self._turn:
            self._check_open()
            if not (self._child and self._child.is_alive):
                self.stop()
                if self._stuck and self._stuck.is_alive:
                    raise DeviceError(
                        f"the killed runner process {self._stuck.process.pid} is stuck in the driver, so nothing can be"
                        " measured until it ends: the GPU may need a reset"
                    )
                self._start()

    def call(self, method: str, *args: object, timeout_s: float) -> Any:
        self._check_open()
        assert self._child
        try:
            with self._sharing.request(method):
                reply = self._child.ask((method, args), timeout_s)
        except TimeoutError:
            self.stop()
            raise DeadlineError(f"it did not finish within {timeout_s:.3g} s") from None
        except ChildEndedError as ended:
            self.stop()
            self._check_open()
            raise (StoppedError if ended.was_stopped else DeviceError)(f"the runner process died ({ended})") from None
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
            if self._child:
                self.call(method, *args, timeout_s=_START_TIMEOUT_S)

    def stop(self) -> None:
        """Ends the child, after waiting for whoever has a turn."""
        with self._turn:
            if child := self._child:
                child.close(_EXIT_TIMEOUT_S)
                self._child, self._stuck = None, child if child.is_alive else None

    def close(self) -> None:
        """Any thread may call this. A trial that is under way raises ClosedError, but a GPU's kernel may end first."""
        self._closed = True
        if self._turn.acquire(timeout=_CLOSING_GRACE_S if self._identity else 0):
            self._turn.release()
        elif child := self._child:
            child.kill()
        self.stop()

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError("the finder is closed") from None

    def _start(self) -> None:
        self._child = Child(self._module, os.environ | _ENVIRONMENT | rocm.child_environment())
        try:
            self.call(SET_PATH, *sys.path, timeout_s=_START_TIMEOUT_S)
            self.device, self._identity = self.call("open", self._selector, timeout_s=_START_TIMEOUT_S)
        except BaseException:
            self.stop()
            raise
