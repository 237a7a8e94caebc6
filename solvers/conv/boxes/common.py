"""What the boxes solvers share: which tensors they take, their tensor maps, and the terms of their estimates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from math import prod
from typing import NamedTuple

from hipfind.kernels.device import Device
from hipfind.kernels.invoker import TensorMap
from hipfind.kernels.tensor import Tensor
from hipfind.solvers import roofline
from hipfind.solvers.conv.geometry import Geometry
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.plan import ceil_div

SLAB = 64
"""The channels of one row in LDS, and the lines of one product."""
ROW_BYTES = 128
THREADS = 384
BARRIER_BYTES = 1024
MOST_SPAN = 256
"""Of a box along one axis of its tensor."""
MOST_SUMS = 400
"""Slabs times columns, which is twice the registers that a thread's sums take."""
_MOST_STEP = 8
_ALIGNED = 8
"""Elements in 16 bytes."""

# Cycles, and bytes per cycle of one compute unit. They were fitted to trials on an H100, and only order candidates.
START_CYCLES = 2400
_CROWDED_BYTES_PER_CYCLE, _LONE_BYTES_PER_CYCLE = 44, 56


class Extent(NamedTuple):
    """One axis of a tensor."""

    length: int
    stride: int


def why_not_at_all(problem: ConvProblem, device: Device) -> str | None:
    """In any layout."""
    g = problem.geometry
    if not device.uses_tma:
        return "it needs the TMA of an NVIDIA Hopper GPU"
    if problem.dtype.size != 2:
        return "it needs a 16-bit type"
    if max(g.x.elements, g.y.elements) // _ALIGNED >= 2**30 or max(*g.pads, *g.dilations) > 2**16:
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
    others = [extent for axis, extent in enumerate(extents(tensor)) if axis != 1 and extent.length > 1]
    return tensor.strides[1] == 1 and all(stride > 0 and stride % _ALIGNED == 0 for _, stride in others)


def extents(tensor: Tensor) -> list[Extent]:
    return list(map(Extent, tensor.lengths, tensor.strides))


def flattened(g: Geometry) -> Geometry:
    """A pointwise convolution with all its pixels in one row, if they are evenly spaced in both tensors."""
    if g.taps > 1 or any(g.pads) or prod(g.strides) > 1:
        return g
    rows = []
    for tensor in (g.x, g.y):
        pixels = [extent for axis, extent in enumerate(extents(tensor)) if axis != 1 and extent.length > 1]
        if any(outer.stride != inner.length * inner.stride for outer, inner in pairwise(pixels)):
            return g
        lengths = (1, tensor.lengths[1], 1, 1, prod(length for length, _ in pixels))
        rows.append(Tensor(lengths, (1, 1, 1, 1, pixels[-1].stride if pixels else 1), tensor.dtype))
    return replace(g, x=rows[0], y=rows[1])


def tensor_map(tensor: Tensor, axes: Sequence[int], box: Sequence[int], steps: Sequence[int] = (1,) * 4) -> TensorMap:
    """Rows of SLAB channels, and then these axes of the tensor."""
    chosen = [extents(tensor)[axis] for axis in axes]
    return TensorMap(
        lengths=(tensor.lengths[1], *(length for length, _ in chosen)),
        strides=(2, *(2 * (stride if length > 1 else _ALIGNED) for length, stride in chosen)),
        box=(SLAB, *box),
        steps=(1, *steps),
    )


def even_sizes(length: int, most: int) -> list[int]:
    """The sizes up to `most` that cut a length into fewer parts than any smaller one."""
    return sorted({ceil_div(length, ceil_div(length, size)) for size in range(1, min(length, most) + 1)})


def product_cycles(columns: int) -> float:
    """Of one slab, 16 deep. A narrow product waits for LDS."""
    return max(columns / 2, 20 + columns / 4)


def load_cycles(device: Device, blocks: int, loaded_bytes: float) -> float:
    """The blocks share the L2 cache's bandwidth."""
    return loaded_bytes / min(_LONE_BYTES_PER_CYCLE, _CROWDED_BYTES_PER_CYCLE * device.compute_units / blocks)


def launch_us(device: Device, cycles: float, moved_bytes: int) -> float:
    busy_us, memory_us = roofline.cycles_us(device, cycles), roofline.memory_us(device, moved_bytes)
    return roofline.LAUNCH_US + max(busy_us, memory_us) + 0.3 * min(busy_us, memory_us)
