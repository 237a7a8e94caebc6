"""What a call borrows from the library that owns its tensors: the current stream, and memory for the workspace."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from hipfind.client.loading import open_runtime
from hipfind.client.tensors import CPU, Place, is_from
from hipfind.kernels.invoker import WORKSPACE_ALIGNMENT


def current_stream(tensor: Any) -> int:
    """The current stream of PyTorch or CuPy on the tensor's device. For any other tensor, the default stream."""
    if is_from("torch", "Tensor", tensor):
        return torch_stream_getter(tensor)()
    if is_from("cupy", "ndarray", tensor):
        return int(sys.modules["cupy"].cuda.get_current_stream(tensor.device.id).ptr)
    return 0


def torch_stream_getter(tensor: Any) -> Callable[[], int]:
    if not tensor.is_cuda:
        return int
    # What PyTorch's own compiler calls. torch.cuda.current_stream() takes several microseconds.
    return partial(sys.modules["torch"]._C._cuda_getCurrentRawStream, tensor.get_device())


class TorchForm(NamedTuple):
    """Recognises PyTorch tensors that are like some that passed the checks, in all but their addresses."""

    fits: Callable[..., bool]
    address_of: Callable[[Any], int]
    stream_now: Callable[[], int]
    mark_written: Callable[[Any], None]


def torch_form(tensors: Sequence[Any]) -> TorchForm | None:
    """The guard is the one that PyTorch's compiler uses: it compares class, layout, type, device, shape and strides."""
    if not all(is_from("torch", "Tensor", tensor) for tensor in tensors):
        return None
    torch = sys.modules["torch"]
    try:
        guard = torch._C._dynamo.guards.TensorGuards(
            *tensors,
            dynamic_dims_sizes=[list(tensor.shape) for tensor in tensors],
            dynamic_dims_strides=[list(tensor.stride()) for tensor in tensors],
        )
    except (AttributeError, TypeError):  # a PyTorch without it, where every call gets the full checks
        return None
    stream_now = torch_stream_getter(tensors[0])
    return TorchForm(guard.check, torch.Tensor.data_ptr, stream_now, torch.autograd.graph.increment_version)


def mark_written(tensor: Any) -> None:
    """Tells PyTorch's autograd of a write in place, so that it refuses a gradient that needs the old values."""
    if is_from("torch", "Tensor", tensor):
        sys.modules["torch"].autograd.graph.increment_version(tensor)


def borrow_workspace(size_bytes: int, like: Any, place: Place) -> tuple[int, object] | None:
    """An address and its owner, from the pool of the tensor's library, or None if it has none.

    Such memory is safe for work queued on the library's current stream, in a captured graph too, and costs nothing
    between calls.
    """
    if place == CPU:
        block = np.empty(size_bytes + WORKSPACE_ALIGNMENT, np.uint8)
        return block.ctypes.data + -block.ctypes.data % WORKSPACE_ALIGNMENT, block
    if is_from("torch", "Tensor", like):
        tensor = like.new_empty(size_bytes, dtype=_torch_byte())
        return tensor.data_ptr(), tensor
    if is_from("cupy", "ndarray", like):
        with like.device:
            memory = sys.modules["cupy"].cuda.alloc(size_bytes)
        return memory.ptr, memory
    return None


@cache
def _torch_byte() -> object:
    return sys.modules["torch"].uint8


class OwnWorkspaces:
    """One workspace for each stream that an invoker has run on, for calls that cannot borrow one."""

    def __init__(self, place: Place, size_bytes: int) -> None:
        self._place = place
        self._size_bytes = size_bytes
        self._by_stream: dict[int, int] = {}

    def address(self, stream: int) -> int:
        if stream not in self._by_stream:
            runtime = open_runtime(str(self._place))
            self._by_stream[stream] = runtime.allocate(self._size_bytes)
            weakref.finalize(self, runtime.free, self._by_stream[stream]).atexit = False
        return self._by_stream[stream]
