"""What a back end provides: a compiler, and a runtime for one device."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from hipfind.kernels.device import Device, Target
from hipfind.kernels.runtime import NativeInvoker

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Runtime(ABC):
    """An open device. Addresses are plain integers, and a failure raises DeviceError.

    Copies, fills and timing use the default stream.
    """

    index = 0
    """The device's number among those of its back end."""

    @property
    @abstractmethod
    def device(self) -> Device: ...

    @property
    def target(self) -> Target:
        """The device's target. Unlike `device`, it needs no compiler."""
        return self.device.target

    @property
    def identity(self) -> str:
        """A GPU's PCI address, which is the same in every process, however it numbers its devices."""
        return ""

    @abstractmethod
    def allocate(self, size_bytes: int) -> int:
        """Device memory, aligned to 256 bytes. Raises OutOfMemoryError."""

    @abstractmethod
    def free(self, address: int) -> None: ...

    def allocate_on_host(self, size_bytes: int) -> int:
        """Host memory that kernels can use at the same address, on a GPU across the bus. Raises OutOfMemoryError."""
        return self.allocate(size_bytes)

    def free_on_host(self, address: int) -> None:
        self.free(address)

    @abstractmethod
    def upload(self, address: int, array: NDArray[Any]) -> None:
        """Copies a contiguous array to the device."""

    @abstractmethod
    def download(self, address: int, array: NDArray[Any]) -> None:
        """Fills a contiguous array from the device, once earlier work has finished."""

    @abstractmethod
    def fill(self, address: int, byte: int, size_bytes: int) -> None:
        """Queues setting every byte of a range."""

    def invoker(self, json_text: str, codes: Mapping[str, bytes]) -> NativeInvoker:
        """An invoker's JSON with its code objects, ready to launch on this device."""
        return NativeInvoker(json_text, codes, self.index)

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def time_us(self, work: Callable[[], None], before: Callable[[], None], repeats: int) -> list[float]:
        """Queues `before`, then `work` between two device events, that many times. Returns each time of `work`."""


class Backend(Protocol):
    """The functions of a back end's module. Only `open_device` and `device_count` need a device."""

    def compiler_version(self) -> str: ...

    def compile_source(self, source: str, target: Target) -> bytes:
        """Returns the code object or raises CompileError. A vendor's compiler can crash its process."""

    def device_count(self) -> int:
        """0 where the back end's libraries or devices are missing."""

    def open_device(self, which: str) -> Runtime:
        """`which` is what follows the colon in `hip:0` or `cpu:gfx1100`, and may be empty."""


def with_tma_setting(device: Device) -> Device:
    """HIPFIND_TMA=0 leaves a Hopper GPU only the kernels that other GPUs can run too."""
    return device.without_tma() if os.environ.get("HIPFIND_TMA") == "0" else device
