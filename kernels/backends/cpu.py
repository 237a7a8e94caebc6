"""The cpu back end: the system C++ compiler builds a kernel as a shared library, and fibers run its threads."""

from __future__ import annotations

import ctypes
import mmap
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hipfind.kernels.backends.base import Runtime, with_tma_setting
from hipfind.kernels.device import CPU_FORMS, Device, Target, cpu_target
from hipfind.kernels.errors import STOPPING_SIGNALS, CompileError, CompilerStoppedError, DeviceError, OutOfMemoryError

if TYPE_CHECKING:
    from numpy.typing import NDArray


# No -march=native: a client on another machine loads the same library. Kernels read memory as several types.
_FLAGS = ["-std=c++20", "-O1", "-fPIC", "-shared", "-pipe", "-s", "-w", "-fvisibility=hidden", "-fno-strict-aliasing"]
_FLAGS += ["-fno-exceptions", "-fno-math-errno", "-fno-gnu-unique", "-finline-small-functions", "-nodefaultlibs"]
_VERSION_TIMEOUT_S = 60
_MACHINE_FAILURE = re.compile(r"Killed|Terminated|No space left|out of memory|memory exhausted|Cannot allocate")


def compiler_command() -> list[str]:
    """CXX is a program, or a command line as a shell would read it."""
    named = os.environ.get("CXX", "")
    try:
        command = [named] if shutil.which(named) else shlex.split(named)
    except ValueError as error:
        raise CompilerStoppedError(f"there is no C++ compiler, since CXX cannot be read: {error}") from None
    command = command or [next(filter(shutil.which, ("g++", "clang++")), "c++")]
    if not shutil.which(command[0]):
        raise CompilerStoppedError("there is no C++ compiler: install g++ or clang++, or name one in CXX")
    return command


def _flags() -> list[str]:
    return [flag for flag in _FLAGS if flag != "-fno-gnu-unique" or "clang" not in compiler_version()]


@cache
def compiler_version() -> str:
    try:
        command = [*compiler_command(), "--version"]
        printed = subprocess.run(
            command, input="", capture_output=True, text=True, errors="replace", timeout=_VERSION_TIMEOUT_S, check=False
        ).stdout
    except (CompileError, OSError, subprocess.TimeoutExpired):
        return "none"  # running a saved invoker needs no compiler
    return printed.partition("\n")[0] + f" for {platform.machine()}"


def compile_source(source: str, target: Target) -> bytes:
    with tempfile.TemporaryDirectory(prefix="hipfind-") as folder:
        library = Path(folder) / "kernel.so"
        command = [*compiler_command(), *_flags(), "-x", "c++", "-", "-o", str(library), "-lm", "-lc", "-lgcc"]
        done = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            is_stopped = -done.returncode in STOPPING_SIGNALS or _MACHINE_FAILURE.search(done.stderr)
            raise CompilerStoppedError(done.stderr or "it was killed") if is_stopped else CompileError(done.stderr)
        return library.read_bytes()


def load_library(code: bytes) -> ctypes.CDLL:
    with tempfile.NamedTemporaryFile(prefix="hipfind-", suffix=".so") as file:
        file.write(code)
        file.flush()
        try:
            return ctypes.CDLL(file.name)
        except OSError as error:
            raise DeviceError(f"cannot load the code object: {error}") from error


def device_count() -> int:
    return 1


def open_device(which: str) -> Runtime:
    return CpuRuntime(cpu_target(which or CPU_FORMS[0]))


class CpuRuntime(Runtime):
    """Launches finish before they return, so streams and synchronising mean nothing here."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._blocks: dict[int, mmap.mmap] = {}

    @property
    def device(self) -> Device:
        return with_tma_setting(_describe(self._target))

    def allocate(self, size_bytes: int) -> int:
        try:
            block = mmap.mmap(-1, max(size_bytes, 1), access=mmap.ACCESS_COPY)
        except (OSError, OverflowError) as error:
            raise OutOfMemoryError(f"cannot allocate {size_bytes} bytes: {error}") from error
        address = ctypes.addressof(ctypes.c_char.from_buffer(block))
        self._blocks[address] = block
        return address

    def free(self, address: int) -> None:
        self._blocks.pop(address).close()

    def upload(self, address: int, array: NDArray[Any]) -> None:
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def download(self, address: int, array: NDArray[Any]) -> None:
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def fill(self, address: int, byte: int, size_bytes: int) -> None:
        ctypes.memset(address, byte, size_bytes)

    def synchronize(self) -> None:
        pass

    def time_us(self, work: Callable[[], None], before: Callable[[], None], repeats: int) -> list[float]:
        times = []
        for _ in range(repeats):
            before()
            start = time.perf_counter()
            work()
            times.append((time.perf_counter() - start) * 1e6)
        return times


@cache
def _describe(target: Target) -> Device:
    import psutil

    about = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    model = re.search(r"^model name\s*: (.+)$", about, re.MULTILINE)
    return Device(
        target=target,
        compute_units=1,
        model=model[1] if model else platform.machine(),
        memory_bytes=psutil.virtual_memory().total,
        l2_bytes=0,
        driver=platform.system(),
        compiler=compiler_version(),
    )
