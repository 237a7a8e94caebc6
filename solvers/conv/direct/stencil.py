"""A convolution as the direct kernels see it, and one thread's share of it. conv/direct_stencil.h has the words."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import gcd, prod
from typing import NamedTuple

from hipfind.kernels.chips import Feature
from hipfind.kernels.device import Target
from hipfind.kernels.tensor import Tensor
from hipfind.solvers.common.box import C, D, H, Vector, W, memory_order, widest_vector
from hipfind.solvers.conv.gemm_view import Operands, dimensions_of
from hipfind.solvers.conv.geometry import Geometry
from hipfind.solvers.plan import ACCESS_BYTES, ceil_div

_HELD_WEIGHTS = 80  # a thread takes further source channels at once while its weights stay under this
_STREAMED = 48
_ROLLED_ABOVE = 40  # a tile of one row gains nothing from holding more weights than this


class StencilAxis(NamedTuple):
    """Target `o` and tap `t` meet source (o * stride + t * dilation - pad) / up, where that is whole."""

    sources: int
    targets: int
    taps: int
    stride: int
    up: int
    dilation: int
    pad: int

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


def plain_axis(length: int) -> StencilAxis:
    return StencilAxis(length, length, taps=1, stride=1, up=1, dilation=1, pad=0)


@dataclass(frozen=True, eq=False)
class Stencil:
    geometry: Geometry
    source: Tensor
    target: Tensor
    axes: tuple[StencilAxis, ...]
    """By tensor axis. Those for N and C are plain."""
    ins: int
    """Source channels per group."""
    outs: int
    weight_strides: tuple[int, ...]
    """The first weight's offset, then the steps per group, target channel, source channel, plane, row and column."""

    @property
    def for_weights(self) -> bool:
        return self.geometry.direction == "backward_weights"

    @cached_property
    def channels_last(self) -> bool:
        return memory_order(self.source)[0] == C

    @property
    def chunk(self) -> int:
        """Elements in the widest access."""
        return ACCESS_BYTES // self.source.dtype.size


@lru_cache(maxsize=256)
def stencil_of(geometry: Geometry) -> Stencil:
    operands, axes = Operands.of(geometry), [plain_axis(geometry.batch), plain_axis(geometry.groups)]
    per_k, per_c, *per_tap = geometry.w.strides
    strides = (0, per_k * geometry.k_per_group, per_k, per_c, *per_tap)
    if geometry.direction == "backward_data":  # the filter is read backwards, so that the source is read forwards
        last_tap = sum((taps - 1) * step for taps, step in zip(geometry.filter, per_tap, strict=True))
        strides = (last_tap, strides[1], per_c, per_k, *(-step for step in per_tap))
    for dim in dimensions_of(geometry):
        lengths = (dim.image_length, dim.result_length, dim.filter_length)
        pad = -dim.origin - min(0, (dim.filter_length - 1) * dim.tap_distance)
        axes.append(StencilAxis(*lengths, dim.image_step, dim.phases, dim.dilation, pad))
    tensors = (operands.image_tensor, operands.result_tensor)
    return Stencil(geometry, *tensors, tuple(axes), operands.reduced, operands.channels, strides)


@dataclass(frozen=True)
class Tile:
    """The targets that a thread holds in registers."""

    stencil: Stencil
    rows: int
    columns: int
    channels: int
    walk: int = 1
    """How many such tiles it takes from each box, one below the other."""

    @cached_property
    def size(self) -> tuple[int, ...]:
        """The targets that a thread takes from a box, by axis."""
        return (1, self.channels, 1, self.rows * self.walk, self.columns)

    @cached_property
    def counts(self) -> tuple[int, ...]:
        """Tiles in the whole target, by axis."""
        return tuple(map(ceil_div, self.stencil.target.lengths, self.size))

    @property
    def outs(self) -> int:
        return min(self.channels, self.stencil.outs)

    @property
    def groups(self) -> int:
        return self.channels // self.outs

    @property
    def slots_per_group(self) -> int:
        return self.stencil.outs // self.outs

    @cached_property
    def rolls_rows(self) -> bool:
        axes = self.stencil.axes
        return self.rows == 1 and axes[H].taps * axes[W].taps * self.channels > _ROLLED_ABOVE

    @property
    def held_taps(self) -> int:
        return self.stencil.axes[W].taps * (1 if self.rolls_rows else self.stencil.axes[H].taps)

    @cached_property
    def ins(self) -> int:
        """Source channels per group that are read at once."""
        if self.groups > 1:
            return self.stencil.ins
        fitting = max(1, _HELD_WEIGHTS // (self.held_taps * self.channels)) if self.stencil.channels_last else 1
        return gcd(self.stencil.ins, self.stencil.chunk, 1 << fitting.bit_length() - 1)

    @cached_property
    def held(self) -> int:
        return self.held_taps * self.channels * self.ins

    @cached_property
    def parts(self) -> int:
        return self.stencil.ins * self.stencil.geometry.taps // (self.ins * self.held_taps)

    @property
    def threads(self) -> int:
        """Those that share it. For a weight gradient, each has one part."""
        return self.parts if self.stencil.for_weights else 1

    @cached_property
    def source_vector(self) -> Vector:
        axis = self.stencil.axes[W]
        step = self.columns * axis.stride // axis.up if self.counts[W] > 1 else 0
        return widest_vector(self.stencil.source, self.groups * self.ins, step)

    @cached_property
    def target_vector(self) -> Vector:
        return widest_vector(self.stencil.target, self.channels, self.columns if self.counts[W] > 1 else 0)

    @cached_property
    def _meetings(self) -> tuple[list[int], list[int]]:
        axes = self.stencil.axes
        return [0] if self.rolls_rows else axes[H].meetings(self.rows), axes[W].meetings(self.columns)

    @cached_property
    def products(self) -> int:
        """Multiply-adds for one part of the weights. The kernel's loop holds each as an instruction of its own."""
        return prod(map(len, self._meetings)) * self.channels * self.ins

    @cached_property
    def registers(self) -> int:
        """A generous count: the tile, the weights, one source row, and addresses and masks."""
        row, held = len(set(self._meetings[1])) * self.groups * self.ins, self.held
        if self.rows == 1:  # a long row and its weights are read as they are needed
            row, held = min(row, _STREAMED), held if self.stencil.for_weights else min(held, _STREAMED)
        return self.rows * self.columns * self.channels + held + row + (40 if self.stencil.for_weights else 24)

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

    @property
    def source_bytes(self) -> float:
        """A thread's share of the source's box, less the halo."""
        sources = prod(size * axis.stride / axis.up for size, axis in zip(self.size, self.stencil.axes, strict=True))
        return sources * self.stencil.ins / self.stencil.outs * self.stencil.source.dtype.size

    @property
    def sums_bytes(self) -> int:
        """A thread's share of the table in which a weight gradient's sums are added."""
        return 4 * (self.held + 2)

    def fault(self) -> str | None:
        """Why the kernels cannot have such a tile, or None."""
        stencil = self.stencil
        if (
            self.outs * self.groups != self.channels
            or stencil.outs % self.outs
            or stencil.axes[C].targets % self.groups
        ):
            return "a thread's channels must divide a group, or be whole groups that divide the rest"
        if any(size % stencil.axes[axis].up for axis, size in self.unrolled if size < stencil.axes[axis].targets):
            return "backward, a tile must be a multiple of the stride"
        return None

    @property
    def unrolled(self) -> list[tuple[int, int]]:
        """The axes whose taps are unrolled, each with the tile's length."""
        return [(W, self.columns)] if self.rolls_rows else [(H, self.rows), (W, self.columns)]
