"""Launching from Python: making a call's tensors, and handing their addresses to the launcher."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from hipfind.kernels.runtime import NativeInvoker, Prepared
from hipfind.torch.dispatch import native
from hipfind.torch.operations.binding import Call, Part, Sizes, by_slot
from hipfind.torch.operations.forms import NoProblemError
from hipfind.torch.tuning.messages import Verified

_WORKSPACE_ALIGNMENT = 256
_WRITTEN_IN_PLACE = ("running_mean", "running_variance")
_constants: dict[tuple[int, int, Any, torch.device], Tensor] = {}
_preparing = threading.Lock()


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and bool(torch.cuda.is_current_stream_capturing())


@dataclass(eq=False)
class Kernel:
    """A verified invoker: a problem's winner, or a variant of a family."""

    id: str
    solver: str
    invoker: NativeInvoker
    sizes: Sizes
    """Where it was timed."""
    time_us: float | None
    pytorch_us: float | None
    """For a variant, what a call of those sizes costs in PyTorch."""
    samples_us: list[float] = field(default_factory=list)
    """Towards `pytorch_us`."""
    prepared: Any = field(default_factory=WeakIdKeyDictionary)
    """For each tensor of constant weights."""

    @classmethod
    def of(cls, found: Verified, device: torch.device) -> Self:
        invoker = NativeInvoker(found.invoker_json, found.codes, device.index or 0)
        return cls(found.id, found.solver, invoker, found.sizes, found.time_us, found.pytorch_us)

    def fits(self, sizes: Sizes) -> bool:
        return self.invoker.workspace_bytes(sizes) is not None

    def scale(self, sizes: Sizes) -> float:
        """How many times as much work those sizes are as its own."""
        return prod(sizes) / prod(self.sizes)

    def distance(self, sizes: Sizes) -> float:
        return max(self.scale(sizes), 1 / self.scale(sizes))

    def time_at(self, sizes: Sizes) -> float | None:
        return self.time_us and self.time_us * self.scale(sizes)

    def for_table(self) -> tuple[Any, ...]:
        """As the C++ `Kernel` reads it."""
        invoker = self.invoker
        tensors, scalars = (list(map(native.name_number, names)) for names in (invoker.tensors, invoker.scalars))
        is_written = [name in _WRITTEN_IN_PLACE for name in invoker.tensors]
        return invoker.handle, invoker.prepares, tensors, is_written, scalars, list(invoker.scalars.values())


def constant(value: int, length: int, dtype: Any, device: torch.device) -> Tensor:
    """At least that long, and never freed, since recipes and captured graphs hold its address."""
    key = value, 1 << (length - 1).bit_length(), dtype, device
    if key not in _constants:
        if is_capturing(device):
            raise NoProblemError("its first call was in a graph capture")
        # The copy from the host waits until it is done, so any stream may read the result.
        _constants.setdefault(key, torch.full((key[1],), value, dtype=dtype, device="cpu").to(device))
    return _constants[key]


class Launching:
    """The tensors of one call, by slot."""

    def __init__(self, call: Call, arguments: Sequence[Any], device: torch.device) -> None:
        self._call, self._arguments, self._device = call, by_slot(arguments), device
        self._slots: list[Any] = [*self._arguments, *[None] * len(call.new_tensors)]

    def tensor(self, slot: int) -> Tensor:
        if self._slots[slot] is None:
            form, copy_of, value = self._call.new_tensors[slot - len(self._arguments)]
            if value is not None:
                return constant(value, form.lengths[0], form.dtype, self._device)
            made = torch.empty_strided(form.lengths, form.strides, dtype=form.dtype, device=self._device)
            self._slots[slot] = made if copy_of is None else made.copy_(self.tensor(copy_of))
        return self._slots[slot]

    def launch(self, part: Part, kernel: Kernel) -> bool:
        """False, with nothing launched, if a tensor is misaligned or memory is short. Raises DeviceError."""
        invoker, sizes = kernel.invoker, part.sizes
        try:
            addresses = [self._address(part, name) for name in invoker.tensors]
            block = None
            if size_bytes := invoker.workspace_bytes(sizes):
                block = torch.empty(size_bytes + _WORKSPACE_ALIGNMENT, dtype=torch.uint8, device=self._device)
        except (torch.OutOfMemoryError, NoProblemError):
            return False
        workspace = 0 if block is None else block.data_ptr() + -block.data_ptr() % _WORKSPACE_ALIGNMENT
        stream = torch._C._cuda_getCurrentRawStream(self._device.index) if self._device.type == "cuda" else 0
        scalars = [
            self._arguments[part.scalars[name].argument] if name in part.scalars else default
            for name, default in invoker.scalars.items()
        ]
        prepared = None
        if part.constant_weights and invoker.prepares:
            with _preparing:
                prepared = self._prepared(part, kernel, (addresses, workspace, stream, sizes))
        return invoker.launch(addresses, scalars, workspace, stream, sizes, prepared)

    def _address(self, part: Part, name: str) -> int:
        """`data_ptr` would end the sharing of a lazily copied tensor, which only a write must."""
        tensor = self.tensor(part.operands[name].slot)
        if name in _WRITTEN_IN_PLACE:
            return int(tensor.data_ptr())
        return int(torch._C._data_address(tensor) + tensor.storage_offset() * tensor.element_size())

    def _prepared(self, part: Part, kernel: Kernel, launch: tuple[Any, ...]) -> Prepared | None:
        """Not in PyTorch's memory: while it warms up a graph, it lets no tensor of its pool outlive the call."""
        weights, address = self.tensor(part.operands["w"].slot), self._address(part, "w")
        if weights not in kernel.prepared:
            if is_capturing(self._device) or address % 16:
                return None
            kernel.prepared[weights] = kernel.invoker.prepare(*launch)
            weakref.finalize(weights, _drop_prepared, kernel.invoker, address, kernel.prepared[weights]).atexit = False
        prepared: Prepared = kernel.prepared[weights]
        if native.library:
            native.library.set_prepared(kernel.invoker.handle, address, prepared.handle)
        return prepared


def _drop_prepared(invoker: NativeInvoker, address: int, _kept_until_now: Prepared) -> None:
    if native.library:
        native.library.set_prepared(invoker.handle, address, None)
