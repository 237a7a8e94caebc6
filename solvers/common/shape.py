"""Shapes as the kernels take them (kernels/src/reduce/shape.h). The norms are reductions too, and share these."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import pairwise
from math import prod
from typing import NamedTuple

from hipfind.kernels.device import Device
from hipfind.kernels.dtypes import DType
from hipfind.kernels.formulas import gcd, least, most
from hipfind.kernels.tensor import Tensor, axis_order
from hipfind.solvers.plan import ceil_div, divisor, round_up
from hipfind.solvers.solver import Config

THREADS_PER_CU = 2048
DYNAMIC_THREADS = 512
"""The largest block of a dynamic kernel. The size that it is launched with is a run-time choice."""
DYNAMIC_UNROLL = 4
_LOAD_US = 0.4
"""A hopeful time for one round trip to memory."""
_MOST_BLOCKS_ALONG_X = 2**21
"""Times 1024 threads, this stays below the 2^32 that AMD allows in one dimension."""


class Axis(NamedTuple):
    length: int
    strides: tuple[int, ...]
    """Its stride in each of several tensors, x first."""


def merged(axes: Iterable[Axis], order_by: int = 0) -> list[Axis]:
    """The fewest axes that reach the same elements, the fastest in one of the tensors first. None has length 1."""
    result: list[Axis] = []
    for axis in sorted((axis for axis in axes if axis.length > 1), key=lambda axis: axis.strides[order_by]):
        if result and axis.strides == tuple(stride * result[-1].length for stride in result[-1].strides):
            result[-1] = Axis(result[-1].length * axis.length, result[-1].strides)
        else:
            result.append(axis)
    return result


def positions(axes: Iterable[Axis]) -> int:
    return prod(axis.length for axis in axes)


def even_stride(tensor: Tensor, axes: Sequence[int]) -> int:
    """The stride with which those axes count as one, the last fastest, or 0 if they do not."""
    long = [axis for axis in axes if tensor.lengths[axis] > 1]
    is_even = all(tensor.strides[a] == tensor.lengths[b] * tensor.strides[b] for a, b in pairwise(long))
    return is_even * tensor.strides[long[-1]] if long else 1


def in_rows(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    """As N x C x 1 x 1 x W, where W counts those axes: the image's, and perhaps N. They need an `even_stride`."""
    lengths = (1 if 0 in axes else tensor.lengths[0], tensor.lengths[1], 1, 1, prod(tensor.lengths[it] for it in axes))
    return Tensor(lengths, (*tensor.strides[:2], 1, 1, even_stride(tensor, axes)), tensor.dtype)


def lies_in(tensor: Tensor, layout: str) -> bool:
    """Whether its axes are in that layout's order, with or without gaps."""
    strides = [tensor.strides[axis] for axis in axis_order(layout, tensor.rank) if tensor.lengths[axis] > 1]
    return strides == sorted(strides, reverse=True)


def closed_strides(tensor: Tensor) -> list[int]:
    """The strides that the tensor would have with its gaps closed."""
    axes = list(zip(tensor.lengths, tensor.strides, strict=True))
    return [prod(length for length, other in axes if other < stride) for stride in tensor.strides]


def length_fields(length: int, index: DType) -> tuple[int, int, int]:
    """A `Length`. With 64-bit indices the kernels really divide."""
    return divisor(length) if index == DType.INT32 else (length, 0, 0)


def axes_fields(axes: Sequence[Axis], room: int, tensors: int, index: DType) -> tuple[int, ...]:
    """An `Axes<room, tensors>`."""
    fields = [max(len(axes), 1)]
    for axis in (*axes, *[Axis(1, (0,) * tensors)] * (room - len(axes))):
        fields += [*length_fields(axis.length, index), *axis.strides]
    return tuple(fields)


def vectors_per_row(length: int, strides: Iterable[int], vector: int) -> tuple[int, int]:
    """The most aligned vectors that a row touches when rows start at sums of `strides`, and 1 if any is partial."""
    alignment = gcd(vector, *strides)
    return ceil_div(vector - alignment + length, vector), least(1, vector - alignment + length % vector)


def grid(blocks: int, slices: int = 1) -> tuple[int, int, int]:
    """A grid for `block_number()`. It can hold a few more blocks than asked for."""
    layers = ceil_div(blocks, _MOST_BLOCKS_ALONG_X)
    return ceil_div(blocks, layers), slices, layers


def power_of_two(count: int) -> int:
    """The least one that is not below `count`."""
    return 1 << (most(count, 1) - 1).bit_length()


def power_of_two_within(limit: int) -> int:
    """The largest one that is not above `limit`, and at least 1."""
    return 1 << most(limit.bit_length() - 1, 0)


def powers_of_two(first: int, last: int) -> tuple[int, ...]:
    return tuple(1 << bits for bits in range(first.bit_length() - 1, last.bit_length()))


def even_share(count: int, most: int, unit: int = 1) -> int:
    """The least multiple of `unit` that cuts `count` into as few pieces as any up to `most` does."""
    return round_up(ceil_div(count, ceil_div(count, most // unit * unit)), unit)


def even_shares(count: int, most: int) -> list[int]:
    """Even shares of `count`, from the largest that fits down to 1, each about half the one before."""
    largest = min(count, most)
    return list(dict.fromkeys(even_share(count, ceil_div(largest, 2**i)) for i in range(largest.bit_length() + 1)))


def even_sizes(length: int, most: int) -> list[int]:
    """The sizes up to `most` that cut a length into fewer parts than any smaller one."""
    return sorted({ceil_div(length, ceil_div(length, size)) for size in range(1, min(length, most) + 1)})


def latency_us(device: Device, blocks: int, threads: int, batches: int) -> float:
    """The least time for a launch in which each thread waits for memory `batches` times in a row."""
    return max(1, blocks * threads / (THREADS_PER_CU * device.compute_units)) * batches * _LOAD_US


def distinct(configs: Iterable[Config]) -> list[Config]:
    return list({tuple(config.items()): config for config in configs}.values())
