"""A convolution as the direct kernels see it, and one thread's share of it. conv/direct_stencil.h has the words."""

from __future__ import annotations

from functools import cached_property, lru_cache
from math import gcd, prod
from typing import NamedTuple

from hipfind.kernels.chips import Feature
from hipfind.kernels.device import Target
from hipfind.solvers.common.box import C, D, H, W, memory_order, widest_vector
from hipfind.solvers.common.shape import power_of_two_within
from hipfind.solvers.conv.gemm_view import Operands, dimensions_of
from hipfind.solvers.conv.geometry import Geometry
from hipfind.solvers.plan import ACCESS_BYTES, ceil_div

_HELD_WEIGHTS = 80  # a thread takes further source channels at once while its weights stay under this
_STREAMED = 48
_HALO = 1.4  # a usual box of the source, over that box without its halo
_ROLLED_ABOVE = 40  # a tile of one row gains nothing from holding more weights than this


class StencilAxis(NamedTuple):
    """Target `o` and tap `t` meet source (o * stride + t * dilation - pad) / up, where that is whole."""

    sources: int
    targets: int
    taps: int = 1
    stride: int = 1
    up: int = 1
    dilation: int = 1
    pad: int = 0

    def origin(self, target: int) -> int:
        """The first source that a target can reach."""
        return ceil_div(target * self.stride - self.pad, self.up)

    def span(self, targets: int) -> int:
        """How many sources so many neighbouring targets can reach."""
        return ((targets - 1) * self.stride + (self.taps - 1) * self.dilation) // self.up + 1

    def meetings(self, tile: int) -> list[int]:
        """The source of each product in the first tile, less those that are padding in every tile."""
        last = (self.targets - 1) // tile * tile * self.stride // self.up
        scaled = (o * self.stride + t * self.dilation - self.pad for o in range(tile) for t in range(self.taps))
        return [at // self.up for at in scaled if at % self.up == 0 and -last <= at // self.up < self.sources]


class Stencil:
    """`ins` and `outs` are a group's channels in the source and the target, and a `chunk` fills the widest access."""

    def __init__(self, geometry: Geometry) -> None:
        operands = Operands.of(geometry)
        self.geometry, self.for_weights = geometry, geometry.direction == "backward_weights"
        self.source, self.ins = operands.image_tensor, operands.reduced
        self.target, self.outs = operands.result_tensor, operands.channels
        self.names = (operands.image_name, geometry.w_name, operands.result_name)
        self.channels_last = memory_order(self.source)[0] == C
        self.chunk = ACCESS_BYTES // self.source.dtype.size

        self.axes = [StencilAxis(length, length) for length in (geometry.batch, geometry.groups)]
        """By tensor axis. Those for N and C are plain."""
        first, steps = 0, list(operands.filter)
        for axis, dim in enumerate(dimensions_of(geometry), D):
            last, pad = dim.filter_length - 1, -dim.origin
            if dim.tap_distance < 0:  # the filter is read backwards, so that the source is read forwards
                first, pad = first + last * steps[axis + 1], pad + last * dim.dilation
                steps[axis + 1] *= -1
            lengths = (dim.image_length, dim.result_length, dim.filter_length)
            self.axes.append(StencilAxis(*lengths, dim.image_step, dim.phases, dim.dilation, pad))
        self.weight_strides = (first, *steps)
        """The first weight's offset, then the steps per group, target and source channel, plane, row and column."""


stencil_of = lru_cache(maxsize=256)(Stencil)


class Tile:
    """The targets that a thread holds in registers. It takes `walk` such tiles from each box, one below the other."""

    def __init__(self, stencil: Stencil, rows: int, columns: int, channels: int, walk: int) -> None:
        self.stencil, self.rows, self.columns, self.channels, self.walk = stencil, rows, columns, channels, walk
        self.size = (1, channels, 1, rows * walk, columns)
        self.counts = tuple(map(ceil_div, stencil.target.lengths, self.size))
        """Tiles in the whole target, by axis."""
        self.outs = min(channels, stencil.outs)
        self.groups, self.slots_per_group = channels // self.outs, stencil.outs // self.outs

        height, width = stencil.axes[H], stencil.axes[W]
        self.rolls_rows = rows == 1 and height.taps * width.taps * channels > _ROLLED_ABOVE
        self.unrolled = [(W, columns)] if self.rolls_rows else [(H, rows), (W, columns)]
        """The axes whose taps are unrolled, each with the tile's length."""
        taps = prod(stencil.axes[axis].taps for axis, _ in self.unrolled)
        fitting = max(1, _HELD_WEIGHTS // (taps * channels)) if stencil.channels_last else 1
        self.ins = stencil.ins if self.groups > 1 else gcd(stencil.ins, stencil.chunk, power_of_two_within(fitting))
        """Source channels per group that are read at once."""
        self.held = taps * channels * self.ins
        self.parts = stencil.ins * stencil.geometry.taps // (self.ins * taps)
        self.threads = self.parts if stencil.for_weights else 1
        """Those that share it. For a weight gradient, each has one part."""
        sources = prod(size * axis.stride / axis.up for size, axis in zip(self.size, stencil.axes, strict=True))
        self.box_bytes = _HALO * sources * stencil.ins / stencil.outs * stencil.source.dtype.size
        """Roughly a thread's share of the source's box."""
        self.sums_bytes = 4 * (self.held + 2)
        """A thread's share of the table in which a weight gradient's sums are added."""

        step = columns if self.counts[W] > 1 else 0
        self.source_vector = widest_vector(stencil.source, self.groups * self.ins, step * width.stride // width.up)
        self.target_vector = widest_vector(stencil.target, channels, step)
        self._meetings = [0] if self.rolls_rows else height.meetings(rows), width.meetings(columns)
        self.products = prod(map(len, self._meetings)) * channels * self.ins
        """Multiply-adds for one part of the weights. The kernel's loop holds each as an instruction of its own."""

    @cached_property
    def registers(self) -> int:
        """A generous count: the tile, the weights, one source row, and addresses and masks."""
        row, held = len(set(self._meetings[1])) * self.groups * self.ins, self.held
        if self.rows == 1:  # a long row and its weights are read as they are needed
            row, held = min(row, _STREAMED), held if self.stencil.for_weights else min(held, _STREAMED)
        loops = self.stencil.for_weights or self.walk > 1
        return self.rows * self.columns * self.channels + held + row + (40 if loops else 24)

    @cached_property
    def instructions(self) -> float:
        """Roughly what a thread issues for one tile, over all the parts."""
        stencil, vector = self.stencil, self.source_vector
        rows, columns = (set(each) for each in self._meetings)
        channels = self.groups * self.ins
        reads = len(rows) * len({column // vector.columns for column in columns}) * channels / vector.channels
        converts = stencil.source.dtype.size < 4
        sources = len(rows) * len(columns) * channels
        part = self.products + reads + sources * (converts + 0.4) + 12
        targets = self.rows * self.columns * self.channels
        moves = targets / prod(self.target_vector)
        parts = self.parts / stencil.axes[D].up / (stencil.axes[H].up if self.rolls_rows else 1)
        if stencil.for_weights:
            return parts * (part + moves + targets * converts)
        return parts * (part + self.held / 4) + 2 * moves + targets * (converts / 2 + (self.parts > 1))

    def thread_instructions(self, target: Target) -> float:
        """For one box. A product that a packed multiply-add cannot pair counts twice (conv/direct_products.h)."""
        for_weights, unpaired = self.stencil.for_weights, 0.0
        if target.has(Feature.PACKED_FP32) and self.channels * (self.ins if for_weights else 1) % 2:
            length = self.stencil.axes[W].taps if for_weights else self.columns
            unpaired = self.parts * self.products * (length % 2) / length
        return (self.instructions + unpaired) * self.walk / self.threads
