"""The cuda back end: NVRTC builds a cubin, and the driver works in the primary context, which PyTorch shares."""

from __future__ import annotations

import importlib
import logging
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hipfind.kernels.backends.base import with_tma_setting
from hipfind.kernels.backends.gpu import GpuRuntime, compiler_or_none
from hipfind.kernels.device import Device, Target, nvidia_target
from hipfind.kernels.errors import CompileError, DeviceError, OutOfMemoryError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from hipfind.kernels.backends.base import Runtime

# NVRTC 13.0 takes a generic lambda for host code unless device code is the default.
_OPTIONS = [b"--std=c++17", b"--minimal", b"--disable-warnings", b"-default-device"]


def _bindings(name: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise DeviceError(f"the cuda device needs hipfind's cuda extra: pip install '.[cuda]' ({error})") from error


def _checked(reply: tuple[Any, ...], doing: str) -> Any:
    """Every call of the bindings gives a status and then its results. This returns the first result, if any."""
    if reply[0]:
        kind = OutOfMemoryError if reply[0].name == "CUDA_ERROR_OUT_OF_MEMORY" else DeviceError
        raise kind(f"{doing} failed: {reply[0].name}")
    return reply[1] if len(reply) > 1 else None


@cache
def _driver() -> Any:
    driver = _bindings("driver")
    try:
        _checked(driver.cuInit(0), "starting the NVIDIA driver")
    except RuntimeError as error:
        raise DeviceError(f"the NVIDIA driver is not installed ({error})") from error
    return driver


@cache
def _nvrtc() -> Any:
    nvrtc = _bindings("nvrtc")
    try:
        nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise DeviceError(f"NVRTC is not installed: pip install '.[cuda]' ({error})") from error
    return nvrtc


@cache
def compiler_version() -> str:
    _, major, minor = _nvrtc().nvrtcVersion()
    return f"NVRTC {major}.{minor}"


def compile_source(source: str, target: Target) -> bytes:
    nvrtc = _nvrtc()
    # Hopper's warp-group instructions need the suffix. An invoker is only ever run on its exact architecture.
    arch = "sm_90a" if target.arch == "sm90" else target.arch.replace("sm", "sm_")
    options = [*_OPTIONS, f"--gpu-architecture={arch}".encode()]
    if nvrtc.nvrtcVersion()[1:] >= (12, 9):
        # The cache that it has since then would start the driver in every compiling process, one process at a time.
        options.append(b"--no-cache")
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []), "nvrtcCreateProgram")
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program), "nvrtcGetProgramLogSize"))
            _checked(nvrtc.nvrtcGetProgramLog(program, log), "nvrtcGetProgramLog")
            raise CompileError(log.rstrip(b"\0").decode(errors="replace") or status.name)
        code = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program), "nvrtcGetCUBINSize"))
        _checked(nvrtc.nvrtcGetCUBIN(program, code), "nvrtcGetCUBIN")
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def device_count() -> int:
    if not Path("/dev/nvidiactl").exists() and not Path("/dev/dxg").exists():  # the second is WSL's
        return 0
    try:
        return int(_checked(_driver().cuDeviceGetCount(), "cuDeviceGetCount"))
    except DeviceError as error:
        logging.getLogger(__name__).warning("no NVIDIA GPU can be used: %s", error)
        return 0


def open_device(which: str) -> Runtime:
    return CudaRuntime(int(which or 0))


class CudaRuntime(GpuRuntime):
    def __init__(self, index: int) -> None:
        super().__init__()
        self._cu, self.index = _driver(), index
        self._handle = _checked(self._cu.cuDeviceGet(index), f"opening cuda:{index}")

    @cached_property
    def _context(self) -> Any:
        """Made on first use, since it takes time and memory that describing the device does not need."""
        return _checked(self._cu.cuDevicePrimaryCtxRetain(self._handle), "cuDevicePrimaryCtxRetain")

    def _in_context(self, function: Any, *args: object) -> Any:
        _checked(self._cu.cuCtxPushCurrent(self._context), "cuCtxPushCurrent")
        try:
            return function(*args)
        finally:
            self._cu.cuCtxPopCurrent()

    def _call(self, name: str, *args: object) -> Any:
        return _checked(self._in_context(getattr(self._cu, name), *args), name)

    def _attribute(self, name: str) -> int:
        attribute = getattr(self._cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_checked(self._cu.cuDeviceGetAttribute(attribute, self._handle), "cuDeviceGetAttribute"))

    @cached_property
    def target(self) -> Target:
        capability = 10 * self._attribute("COMPUTE_CAPABILITY_MAJOR") + self._attribute("COMPUTE_CAPABILITY_MINOR")
        return nvidia_target(capability, self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"))

    @cached_property
    def device(self) -> Device:
        name = _checked(self._cu.cuDeviceGetName(256, self._handle), "cuDeviceGetName")
        version = _checked(self._cu.cuDriverGetVersion(), "cuDriverGetVersion")
        device = Device(
            target=self.target,
            compute_units=self._attribute("MULTIPROCESSOR_COUNT"),
            model=name.partition(b"\0")[0].decode(),
            memory_bytes=_checked(self._cu.cuDeviceTotalMem(self._handle), "cuDeviceTotalMem"),
            l2_bytes=self._attribute("L2_CACHE_SIZE"),
            driver=f"CUDA {version // 1000}.{version % 1000 // 10}",
            compiler=compiler_or_none(compiler_version),
        )
        return with_tma_setting(device)

    @property
    def identity(self) -> str:
        return ":".join(f"{self._attribute(f'PCI_{part}_ID'):02x}" for part in ("DOMAIN", "BUS", "DEVICE"))

    def allocate(self, size_bytes: int) -> int:
        reply = self._in_context(self._cu.cuMemAlloc, max(size_bytes, 1))
        return int(_checked(reply, f"allocating {size_bytes} bytes"))

    def free(self, address: int) -> None:
        self._call("cuMemFree", address)

    def allocate_on_host(self, size_bytes: int) -> int:
        reply = self._in_context(self._cu.cuMemHostAlloc, size_bytes, self._cu.CU_MEMHOSTALLOC_DEVICEMAP)
        return int(_checked(reply, f"allocating {size_bytes} bytes on the host"))

    def free_on_host(self, address: int) -> None:
        self._call("cuMemFreeHost", address)

    def upload(self, address: int, array: NDArray[Any]) -> None:
        self._call("cuMemcpyHtoD", address, array.ctypes.data, array.nbytes)

    def download(self, address: int, array: NDArray[Any]) -> None:
        self._call("cuMemcpyDtoH", array.ctypes.data, address, array.nbytes)

    def fill(self, address: int, byte: int, size_bytes: int) -> None:
        self._call("cuMemsetD8Async", address, byte, size_bytes, None)

    def synchronize(self) -> None:
        self._call("cuCtxSynchronize")

    def _new_event(self) -> Any:
        return self._call("cuEventCreate", 0)

    def _record(self, event: Any) -> None:
        self._call("cuEventRecord", event, None)

    def _is_reached(self, event: Any) -> bool:
        return not self._in_context(self._cu.cuEventQuery, event)[0]

    def _elapsed_ms(self, start: Any, stop: Any) -> float:
        return float(self._call("cuEventElapsedTime", start, stop))
