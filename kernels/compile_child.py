"""A process that compiles, and the parent's handle on it. The child imports little, since a find waits for it."""

from __future__ import annotations

import os
import pickle
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

from hipfind.kernels.backends import backend, rocm
from hipfind.kernels.device import Target
from hipfind.kernels.errors import STOPPING_SIGNALS, CompileError, CompilerStoppedError, HipfindError

# Compilers free and take back much memory. With these, malloc keeps it instead of asking the kernel each time.
_MALLOC = {"MALLOC_TOP_PAD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


class CompileChild:
    """Compiles one source at a time. It has its own process group, and ends when its parent does."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=_MALLOC | dict(os.environ) | rocm.child_environment(),
            process_group=0,
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def compile(self, source: str, target: Target, timeout_s: float) -> tuple[bytes, float]:
        """The code object and the seconds it took. After a crash or a hang the child is no longer alive."""
        try:
            pickle.dump((source, target, timeout_s), self._requests)
            self._requests.flush()
            waiting = select.poll()
            waiting.register(self._replies, select.POLLIN)
            if not waiting.poll(timeout_s * 1000):
                self.close()
                raise CompilerStoppedError(f"the compiler did not finish within {timeout_s:g} s")
            reply: tuple[bytes, float] | CompileError = pickle.load(self._replies)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.close()
            status = self._process.returncode
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            if -status in STOPPING_SIGNALS:
                raise CompilerStoppedError(f"the compiler was stopped ({cause})") from None
            raise CompileError(f"the compiler crashed ({cause}) while building for {target.arch}") from None
        if isinstance(reply, CompileError):
            raise reply
        return reply

    def kill(self) -> None:
        """Any thread may call this. A `compile` that is under way then fails."""
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._process.wait()
        with suppress(OSError):
            self._requests.close()
        self._replies.close()


def _serve() -> None:
    # What a compiler prints must not get into the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while True:
        source, target, timeout_s = pickle.load(sys.stdin.buffer)
        signal.alarm(int(timeout_s) + 5)  # ends a hung compiler whose parent was killed
        start = time.perf_counter()
        try:
            reply: object = backend(target.backend).compile_source(source, target), time.perf_counter() - start
        except CompileError as error:
            reply = error
        except (HipfindError, OSError, MemoryError) as error:  # no compiler, a full disk, no memory
            reply = CompilerStoppedError(str(error) or "the compiler ran out of memory")
        signal.alarm(0)
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        _serve()
    os._exit(0)  # the parent has gone, and a vendor's compiler is slow to shut down
