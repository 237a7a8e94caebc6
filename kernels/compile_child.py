"""A process that compiles, and the parent's handle on it. The child imports little, since a find waits for it."""

from __future__ import annotations

import os
import pickle
import time

from hipfind.kernels.backends import backend, rocm
from hipfind.kernels.children import Child, ChildEndedError, serve
from hipfind.kernels.device import Target
from hipfind.kernels.errors import CompileError, CompilerStoppedError, HipfindError

# Compilers free and take back much memory. With these, malloc keeps it instead of asking the kernel each time.
_MALLOC = {"MALLOC_TOP_PAD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


class CompileChild(Child):
    """Compiles one source at a time."""

    def __init__(self) -> None:
        super().__init__(__name__, _MALLOC | dict(os.environ) | rocm.child_environment())

    def compile(self, source: str, target: Target, timeout_s: float) -> tuple[bytes, float]:
        """The code object and the seconds it took. After a crash or a hang the child is no longer alive."""
        try:
            reply: tuple[bytes, float] | CompileError = self.ask((source, target), timeout_s)
        except TimeoutError:
            self.close()
            raise CompilerStoppedError(f"the compiler did not finish within {timeout_s:g} s") from None
        except ChildEndedError as ended:
            self.close()
            if ended.was_stopped:
                raise CompilerStoppedError(f"the compiler was stopped ({ended})") from None
            raise CompileError(f"the compiler crashed ({ended}) while building for {target.arch}") from None
        if isinstance(reply, CompileError):
            raise reply
        return reply


def _compile(request: bytearray) -> tuple[bytes, float] | CompileError:
    source, target = pickle.loads(request)
    start = time.perf_counter()
    try:
        return backend(target.backend).compile_source(source, target), time.perf_counter() - start
    except CompileError as error:
        return error
    except (HipfindError, OSError, MemoryError) as error:  # no compiler, a full disk, no memory
        return CompilerStoppedError(str(error) or "the compiler ran out of memory")


if __name__ == "__main__":
    serve(_compile)
