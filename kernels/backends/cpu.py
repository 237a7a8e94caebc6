"""The cpu back end: the system C++ compiler builds a kernel as a shared library, and fibers run its threads."""

from __future__ import annotations

import _ctypes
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
import threading
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hipfind.kernels.backends.base import Launcher, Runtime
from hipfind.kernels.device import CPU_FORMS, Device, Target, cpu_target
from hipfind.kernels.errors import STOPPING_SIGNALS, CompileError, CompilerStoppedError, DeviceError, OutOfMemoryError
from hipfind.kernels.forks import at_fork

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from hipfind.kernels.invoker import Launch, TensorMap

# No -march=native: a client on another machine loads the same library. Kernels read memory as several types.
_FLAGS = ["-std=c++20", "-O1", "-fPIC", "-shared", "-pipe", "-s", "-w", "-fvisibility=hidden", "-fno-strict-aliasing"]
_FLAGS += ["-fno-exceptions", "-fno-math-errno", "-fno-gnu-unique", "-finline-small-functions", "-nodefaultlibs"]
_STACK_BYTES = 128 * 1024 + 320  # not a power of two, so that the fibers' stack tops fall in different cache sets
_VERSION_TIMEOUT_S = 60
_LAUNCH_LOCK = threading.Lock()  # a library keeps the running thread's indices in static variables
at_fork(before=_LAUNCH_LOCK.acquire, after_in_parent=_LAUNCH_LOCK.release, after_in_child=_LAUNCH_LOCK.release)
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


class _LaunchRecord(ctypes.Structure):
    """HfLaunch of platform/fibers.h."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("lds_bytes", ctypes.c_uint),
        ("stack_bytes", ctypes.c_uint),
        ("params", ctypes.c_void_p),
        ("lds", ctypes.c_void_p),
        ("stacks", ctypes.c_void_p),
        ("fault", ctypes.c_char_p),
    )


class CpuRuntime(Runtime):
    """Launches finish before they return, so streams and synchronising mean nothing here."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._blocks: dict[int, mmap.mmap] = {}
        self._stacks = self.allocate(_STACK_BYTES * target.max_block)
        self._lds = self.allocate(2 * target.lds_bytes)

    @property
    def device(self) -> Device:
        return _describe(self._target)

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

    def load(self, code: bytes) -> object:
        return load_library(code)

    def unload(self, module: Any) -> None:
        _ctypes.dlclose(module._handle)

    def launcher(self, module: Any, launch: Launch, params_address: int) -> Launcher:
        if fault := self._target.launch_fault(launch.grid, launch.block, launch.lds_bytes):
            raise DeviceError(fault)
        try:
            kernel = module[launch.kernel]
        except AttributeError as error:
            raise DeviceError(f"the code object has no kernel {launch.kernel}") from error
        record = _LaunchRecord(
            launch.grid, launch.block, launch.lds_bytes, _STACK_BYTES, params_address, self._lds, self._stacks
        )

        def run(stream: int, _owner_of_the_stacks: object = self) -> None:
            with _LAUNCH_LOCK:
                kernel(ctypes.byref(record))
            if record.fault:
                raise DeviceError(f"{launch.kernel}: {record.fault.decode()}")

        return run

    def map_cell(self, tensor_map: TensorMap) -> tuple[Any, Callable[[int], None]]:
        fields = (0, *tensor_map.lengths, *tensor_map.strides, *tensor_map.box, *tensor_map.steps)
        cell = (ctypes.c_int64 * len(fields))(*fields)
        return cell, lambda address: cell.__setitem__(0, address)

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
