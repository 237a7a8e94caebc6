"""The hip back end: hiprtc builds a code object, and the HIP runtime runs it."""

from __future__ import annotations

import logging
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hipfind.kernels.backends import rocm
from hipfind.kernels.backends.gpu import GpuRuntime, compiler_or_none
from hipfind.kernels.device import Device, Target, amd_target
from hipfind.kernels.errors import CompileError, DeviceError, OutOfMemoryError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from hipfind.kernels.backends.base import Runtime

# Without the last, a float atomicAdd is a compare-and-swap loop. It is unsafe only on memory that the host shares.
OPTIONS = ("-std=c++17", "-O3", "-w", "-fno-strict-aliasing", "-munsafe-fp-atomics")
_EVENT_DISABLE_SYSTEM_FENCE = 0x20000000
"""Without this flag, recording an event writes back and empties the caches, which would be timed too."""
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_AMD_VENDOR_ID = "0x1002"


def _checked(reply: tuple[Any, ...], doing: str) -> Any:
    """Every call of the bindings gives a status and then its results. This returns the first result, if any."""
    if reply[0]:
        if reply[0].name.startswith("hipError"):
            with suppress(RuntimeError):
                rocm.runtime().hipGetLastError()  # or else PyTorch's next check would take the error for its own
        kind = OutOfMemoryError if reply[0].name == "hipErrorOutOfMemory" else DeviceError
        raise kind(f"{doing} failed: {reply[0].name}")
    return reply[1] if len(reply) > 1 else None


def _hip_version() -> str:
    version = _checked(rocm.runtime().hipRuntimeGetVersion(), "hipRuntimeGetVersion")
    return f"HIP {version // 10**7}.{version // 10**5 % 100}.{version % 10**5}"


@cache
def compiler_version() -> str:
    """hiprtc's own version number does not change between releases, so this is that of the HIP it comes with."""
    rocm.compiler()
    return f"hiprtc of {_hip_version()}"


def compile_source(source: str, target: Target) -> bytes:
    hiprtc = rocm.compiler()
    options = [option.encode() for option in (*OPTIONS, f"--offload-arch={target.arch}")]
    program = _checked(hiprtc.hiprtcCreateProgram(source.encode(), b"kernel.hip", 0, [], []), "hiprtcCreateProgram")
    try:
        (status,) = hiprtc.hiprtcCompileProgram(program, len(options), options)
        if status:
            log = bytearray(_checked(hiprtc.hiprtcGetProgramLogSize(program), "hiprtcGetProgramLogSize") + 1)
            hiprtc.hiprtcGetProgramLog(program, log)
            raise CompileError(log.rstrip(b"\0").decode(errors="replace") or status.name)
        code = bytearray(_checked(hiprtc.hiprtcGetCodeSize(program), "hiprtcGetCodeSize"))
        _checked(hiprtc.hiprtcGetCode(program, code), "hiprtcGetCode")
        return bytes(code)
    finally:
        hiprtc.hiprtcDestroyProgram(program.createRef())


def device_count() -> int:
    try:
        return int(_checked(rocm.runtime().hipGetDeviceCount(), "hipGetDeviceCount"))
    except DeviceError as error:
        if Path("/dev/kfd").exists() or len(rocm.loaded_copies()) > 1:
            logging.getLogger(__name__).warning("no AMD GPU can be used: %s", error)
        return 0


def open_device(which: str) -> Runtime:
    return HipRuntime(int(which or 0))


def _text(field: str | bytes) -> str:
    return (field.decode() if isinstance(field, bytes) else field).partition("\0")[0]


class HipRuntime(GpuRuntime):
    def __init__(self, index: int) -> None:
        super().__init__()
        self._hip = rocm.runtime()
        self.index = index
        self._properties = _checked(self._hip.hipGetDeviceProperties(index), f"opening hip:{index}")

    def _on_device(self, function: Any, *args: object) -> Any:
        previous = _checked(self._hip.hipGetDevice(), "hipGetDevice")
        if previous == self.index:
            return function(*args)
        _checked(self._hip.hipSetDevice(self.index), "hipSetDevice")
        try:
            return function(*args)
        finally:
            self._hip.hipSetDevice(previous)

    def _call(self, name: str, *args: object) -> Any:
        return _checked(self._on_device(getattr(self._hip, name), *args), name)

    @cached_property
    def target(self) -> Target:
        # The name may carry features, as in gfx942:sramecc+:xnack-. Code built without them runs under any.
        known = amd_target(_text(self._properties.gcnArchName).partition(":")[0])
        lds_bytes = min(known.lds_bytes, self._properties.sharedMemPerBlock)
        return replace(known, wave_size=self._properties.warpSize, lds_bytes=lds_bytes)

    @cached_property
    def device(self) -> Device:
        return Device(
            target=self.target,
            compute_units=self._properties.multiProcessorCount,
            model=_text(self._properties.name) or "AMD GPU",
            memory_bytes=self._properties.totalGlobalMem,
            l2_bytes=max(self._properties.l2CacheSize, _last_cache_bytes(self.target.arch)),
            driver=_hip_version(),
            compiler=compiler_or_none(compiler_version),
            chip_id=self._chip_id(),
        )

    def _chip_id(self) -> str:
        """The PCI device id. Linux tells it under any ROCm, and a recent HIP does so where /sys is hidden."""
        domain, rest = self.identity.split(":", 1)
        for function in sorted(_PCI_DEVICES.glob(f"{domain:0>4}:{rest}.*")):
            with suppress(OSError):
                if (function / "vendor").read_text().strip() == _AMD_VENDOR_ID:
                    return (function / "device").read_text().strip().removeprefix("0x")
        with suppress(AttributeError, RuntimeError, DeviceError):  # older runtimes
            attribute = self._hip.hipDeviceAttribute_t.hipDeviceAttributePciChipId
            if number := _checked(self._hip.hipDeviceGetAttribute(attribute, self.index), "hipDeviceGetAttribute"):
                return f"{number:04x}"
        return ""

    @property
    def identity(self) -> str:
        return ":".join(f"{getattr(self._properties, f'pci{part}ID'):02x}" for part in ("Domain", "Bus", "Device"))

    def allocate(self, size_bytes: int) -> int:
        reply = self._on_device(self._hip.hipMalloc, max(size_bytes, 1))
        return int(_checked(reply, f"allocating {size_bytes} bytes"))

    def free(self, address: int) -> None:
        self._call("hipFree", address)

    def allocate_on_host(self, size_bytes: int) -> int:
        reply = self._on_device(self._hip.hipHostMalloc, size_bytes, self._hip.hipHostMallocMapped)
        return int(_checked(reply, f"allocating {size_bytes} bytes on the host"))

    def free_on_host(self, address: int) -> None:
        self._call("hipHostFree", address)

    def upload(self, address: int, array: NDArray[Any]) -> None:
        self._call("hipMemcpy", address, array.ctypes.data, array.nbytes, self._hip.hipMemcpyKind.hipMemcpyHostToDevice)

    def download(self, address: int, array: NDArray[Any]) -> None:
        self._call("hipMemcpy", array.ctypes.data, address, array.nbytes, self._hip.hipMemcpyKind.hipMemcpyDeviceToHost)

    def fill(self, address: int, byte: int, size_bytes: int) -> None:
        self._call("hipMemsetAsync", address, byte, size_bytes, None)

    def synchronize(self) -> None:
        self._call("hipDeviceSynchronize")

    def _new_event(self) -> Any:
        return self._call("hipEventCreateWithFlags", _EVENT_DISABLE_SYSTEM_FENCE)

    def _record(self, event: Any) -> None:
        self._call("hipEventRecord", event, None)

    def _is_reached(self, event: Any) -> bool:
        return not self._on_device(self._hip.hipEventQuery, event)[0]

    def _elapsed_ms(self, start: Any, stop: Any) -> float:
        return float(self._call("hipEventElapsedTime", start, stop))


def _last_cache_bytes(arch: str) -> int:
    """The largest Infinity Cache of the family. HIP reports only the L2 before it, and a cold timing clears both."""
    if arch.startswith(("gfx94", "gfx95")):
        return 2**28
    return 2**27 if arch.startswith(("gfx103", "gfx11", "gfx12")) else 0
