"""What the TMA solvers share: which tensors they take, their tensor maps, and the terms of their estimates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from hipfind.kernels.device import Device
from hipfind.kernels.invoker import TensorMap
from hipfind.kernels.tensor import Tensor
from hipfind.solvers import roofline
from hipfind.solvers.common.shape import even_stride, in_rows
from hipfind.solvers.common.tiling import overlapped, overlapped_us
from hipfind.solvers.conv.geometry import Geometry
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.plan import ceil_div

PANEL = 64
"""The channels of one row in LDS, and the M of one matrix instruction."""
ROW_BYTES = 128
THREADS = 384
BARRIER_BYTES = 1024
MOST_SPAN = 256
"""Of a box along one axis of its tensor."""
MOST_SUMS = 400
"""Panels times columns: twice the registers of a thread's sums."""
_MOST_STEP = 8
_PIXEL_AXES = (0, 2, 3, 4)
_ALIGNED = 8
"""Elements in 16 bytes."""

# Cycles, and bytes per cycle of one compute unit. They were fitted to trials on an H100, and only order candidates.
START_CYCLES = 2400
_CROWDED_BYTES_PER_CYCLE, _LONE_BYTES_PER_CYCLE = 44, 56


def why_not_at_all(problem: ConvProblem, device: Device) -> str | None:
    """In any layout."""
    g = problem.geometry
    if not device.uses_tma:
        return "it needs the TMA of an NVIDIA Hopper GPU"
    if problem.dtype.size != 2:
        return "it needs a 16-bit type"
    if max(g.x.elements, g.y.elements) // _ALIGNED >= 2**30 or max(*g.pads, *g.end_pads, *g.dilations) > 2**16:
        return "its places cannot be counted in 31 bits"
    return None


def why_not(problem: ConvProblem, device: Device) -> str | None:
    g = problem.geometry
    if reason := why_not_at_all(problem, device):
        return reason
    if not (has_aligned_rows(g.x) and has_aligned_rows(g.y)) or g.c_per_group % _ALIGNED or g.k_per_group % _ALIGNED:
        return f"it needs channels last, in multiples of {_ALIGNED}"
    if max(g.strides) > _MOST_STEP:
        return f"its strides are at most {_MOST_STEP}"
    return None


def has_aligned_rows(tensor: Tensor) -> bool:
    strides = (tensor.strides[axis] for axis in _PIXEL_AXES if tensor.lengths[axis] > 1)
    return tensor.strides[1] == 1 and all(stride > 0 and stride % _ALIGNED == 0 for stride in strides)


def flattened(g: Geometry, by_image: bool = False) -> Geometry:
    """A pointwise convolution with all its pixels in one row, or each image's, if they are evenly spaced."""
    axes = _PIXEL_AXES[by_image:]
    if not g.is_pointwise or not all(even_stride(tensor, axes) for tensor in (g.x, g.y)):
        return g
    return replace(g, x=in_rows(g.x, axes), y=in_rows(g.y, axes))


def tensor_map(tensor: Tensor, axes: Sequence[int], box: Sequence[int], steps: Sequence[int] = (1,) * 4) -> TensorMap:
    """Rows of PANEL channels, and then these axes of the tensor."""
    lengths = tuple(tensor.lengths[axis] for axis in (1, *axes))
    strides = (2 * (tensor.strides[axis] if tensor.lengths[axis] > 1 else _ALIGNED) for axis in axes)
    return TensorMap(lengths=lengths, strides=(2, *strides), box=(PANEL, *box), steps=(1, *steps))


def even_sizes(length: int, most: int) -> list[int]:
    """The sizes up to `most` that cut a length into fewer parts than any smaller one."""
    return sorted({ceil_div(length, ceil_div(length, size)) for size in range(1, min(length, most) + 1)})


def product_cycles(columns: int) -> float:
    """Of one panel, 16 deep. A narrow product waits for LDS."""
    return max(columns / 2, 20 + columns / 4)


def busy_cycles(device: Device, blocks: int, multiplying: float, loaded_bytes: float, trips: float) -> float:
    """Of a block that multiplies while it loads, with so many trips to memory in series. All blocks share L2."""
    rate = min(_LONE_BYTES_PER_CYCLE, _CROWDED_BYTES_PER_CYCLE * device.compute_units / blocks)
    return overlapped(multiplying, max(loaded_bytes / rate, 0.8 * device.target.chip.latency_cycles * trips), 0.2)


def launch_us(device: Device, cycles: float, moved_bytes: int) -> float:
    return overlapped_us(device, roofline.cycles_us(device, cycles), moved_bytes, 0.3)
