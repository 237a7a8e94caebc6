"""The caller's tensors: what each kind looks like, and whether it fits an invoker's slot."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from hipfind.client.dlpack import DEVICE_KINDS, DLTensor
from hipfind.client.errors import TensorError
from hipfind.kernels.invoker import TensorSlot


class Place(NamedTuple):
    """Where a tensor lives."""

    backend: str
    number: int

    def __str__(self) -> str:
        return "cpu" if self.backend == "cpu" else f"{self.backend}:{self.number}"


CPU = Place("cpu", 0)


class TensorView(NamedTuple):
    address: int
    lengths: tuple[int, ...]
    strides: tuple[float, ...]
    """In elements. NumPy allows a fraction of one."""
    type_name: str
    place: Place
    is_writable: bool = True
    owner: object = None
    """Keeps the address valid."""


def is_from(library: str, kind: str, tensor: object) -> bool:
    """Imports nothing: a library that is not loaded has made no tensors."""
    return library in sys.modules and isinstance(tensor, getattr(sys.modules[library], kind))


def view(name: str, tensor: Any, stream: int) -> TensorView:
    """A DLPack producer is asked to have the tensor ready on `stream`."""
    if is_from("torch", "Tensor", tensor):
        return _torch_view(name, tensor)
    if isinstance(tensor, np.ndarray):
        strides = tuple(stride / tensor.itemsize for stride in tensor.strides)
        return TensorView(tensor.ctypes.data, tensor.shape, strides, str(tensor.dtype), CPU, tensor.flags.writeable)
    if not hasattr(tensor, "__dlpack__"):
        raise TensorError(f"{name} must be a NumPy, PyTorch, CuPy or DLPack tensor, not a {type(tensor).__name__}")
    kind, number = tensor.__dlpack_device__()
    place = Place(DEVICE_KINDS.get(kind, f"DLPack device type {kind}"), number)
    # DLPack's number for the default stream is 1 on CUDA and 0 on ROCm.
    capsule = tensor.__dlpack__(stream={"cuda": stream or 1, "hip": stream}.get(place.backend))
    found = DLTensor.inside(capsule)
    lengths = tuple(found.lengths[: found.rank])
    packed = [prod(lengths[axis + 1 :]) for axis in range(found.rank)]
    strides = tuple(found.strides[: found.rank] if found.strides else packed)
    return TensorView(found.data + found.offset_bytes, lengths, strides, found.type_name, place, owner=capsule)


def _torch_view(name: str, tensor: Any) -> TensorView:
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided:
        raise TensorError(f"{name} must be a dense tensor, not {tensor.layout}")
    type_name = str(tensor.dtype).removeprefix("torch.")
    return TensorView(tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), type_name, torch_place(tensor.device))


def torch_place(device: Any) -> Place:
    """PyTorch calls an AMD GPU `cuda` too."""
    is_amd = device.type == "cuda" and sys.modules["torch"].version.hip
    return Place("hip" if is_amd else device.type, device.index or 0)


def check_fit(name: str, given: TensorView, slot: TensorSlot, backend: str) -> None:
    """Checks all but the address. Axes of length 1 may be left out or added, and their strides mean nothing."""
    if given.place.backend != backend:
        raise TensorError(f"{name} is on {given.place}, but this invoker runs on a {backend} device")
    # Only indices have 64 bits. They are never negative, and PyTorch's are signed.
    if given.type_name != slot.dtype.numpy.name and {given.type_name, slot.dtype.numpy.name} != {"int64", "uint64"}:
        raise TensorError(f"{name} must have the type {slot.dtype.numpy.name}, not {given.type_name}")
    if given.lengths != slot.lengths and (
        len(given.lengths) == len(slot.lengths)
        or _of_long_axes(given.lengths, given.lengths) != _of_long_axes(slot.lengths, slot.lengths)
    ):
        raise TensorError(f"{name} must have the shape {slot.lengths}, not {given.lengths}")
    if _of_long_axes(given.strides, given.lengths) != _of_long_axes(slot.strides, slot.lengths):
        shown = ", ".join(f"{stride:.15g}" for stride in given.strides)
        raise TensorError(f"{name} must have the strides {slot.strides}, counted in elements, not ({shown})")
    if slot.access != "in" and not given.is_writable:
        raise TensorError(f"{name} is an output, but it is read-only")


def _of_long_axes(values: Sequence[float], lengths: Sequence[int]) -> list[float]:
    return [value for value, length in zip(values, lengths, strict=True) if length != 1]
