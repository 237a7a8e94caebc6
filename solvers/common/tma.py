"""For kernels on tile/tma.h: which tensors they take, their tensor maps, and the terms of their estimates."""

from __future__ import annotations

from collections.abc import Sequence

from hipfind.kernels.device import Device
from hipfind.kernels.invoker import TensorMap
from hipfind.kernels.tensor import Tensor
from hipfind.solvers import roofline
from hipfind.solvers.common.tiling import overlapped, overlapped_us

PANEL = 64
"""The channels of one row in LDS, and the M of one matrix instruction."""
ROW_BYTES = 128
THREADS = 384
BARRIER_BYTES = 1024
MOST_SPAN = 256
"""Of a box along one axis of its tensor."""
MOST_SUMS = 400
"""Panels times columns: twice the registers of a thread's sums."""
MOST_STEP = 8
"""Between the elements of a box."""
PIXEL_AXES = (0, 2, 3, 4)
ALIGNED = 8
"""Elements in 16 bytes."""

# Cycles, and bytes per cycle of one compute unit. They were fitted to trials on an H100, and only order candidates.
START_CYCLES = 2400
_CROWDED_BYTES_PER_CYCLE, _LONE_BYTES_PER_CYCLE = 44, 56


def has_aligned_rows(tensor: Tensor) -> bool:
    strides = (tensor.strides[axis] for axis in PIXEL_AXES if tensor.lengths[axis] > 1)
    return tensor.strides[1] == 1 and all(stride > 0 and stride % ALIGNED == 0 for stride in strides)


def tensor_map(tensor: Tensor, axes: Sequence[int], box: Sequence[int], steps: Sequence[int] = (1,) * 4) -> TensorMap:
    """Rows of PANEL channels, and then these axes of the tensor."""
    lengths = tuple(tensor.lengths[axis] for axis in (1, *axes))
    strides = (2 * (tensor.strides[axis] if tensor.lengths[axis] > 1 else ALIGNED) for axis in axes)
    return TensorMap(lengths=lengths, strides=(2, *strides), box=(PANEL, *box), steps=(1, *steps))


def product_cycles(columns: int) -> float:
    """Of one panel, 16 deep. A narrow product waits for LDS."""
    return max(columns / 2, 20 + columns / 4)


def busy_cycles(device: Device, blocks: int, multiplying: float, loaded_bytes: float, trips: float) -> float:
    """Of a block that multiplies while it loads, with so many trips to memory in series. All blocks share L2."""
    rate = min(_LONE_BYTES_PER_CYCLE, _CROWDED_BYTES_PER_CYCLE * device.compute_units / blocks)
    return overlapped(multiplying, max(loaded_bytes / rate, 0.8 * device.target.chip.latency_cycles * trips), 0.2)


def launch_us(device: Device, cycles: float, moved_bytes: int) -> float:
    return overlapped_us(device, roofline.cycles_us(device, cycles), moved_bytes, 0.3)
