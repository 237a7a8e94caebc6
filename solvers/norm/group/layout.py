"""How a group norm's strides map onto the ways in which its kernels read memory."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache

from hipfind.kernels.formulas import cached_unless_traced, gcd
from hipfind.solvers.common.shape import Axis, merged, vectors_per_row
from hipfind.solvers.norm.problem import GroupnormProblem
from hipfind.solvers.plan import ACCESS_BYTES

MOST_ACROSS = 1024


class Reading(IntEnum):
    ROWS = 0
    """Channels first, in aligned vectors of one channel. A channel may start and end inside a vector."""
    COLUMNS = 1
    """Channels last, in vectors of channels."""
    STRIDED = 2
    """Anything, one element at a time."""


@dataclass(frozen=True)
class GroupLayout:
    reading: Reading
    vector: int
    sample_strides: tuple[int, ...]
    """In x, the output and dy, as are all strides here."""
    channel_strides: tuple[int, ...]
    spatial: list[Axis]
    items: int
    """The accesses that a thread would need for all the positions of its channels."""
    ragged: int = 0
    """1 if a channel may start or end inside a vector."""

    @property
    def channels_inner(self) -> bool:
        """Whether neighbouring channels lie closer together in x than neighbouring positions."""
        return not self.spatial or 0 < self.channel_strides[0] < self.spatial[0].strides[0]

    @property
    def thread_channels(self) -> int:
        return self.vector if self.reading == Reading.COLUMNS else 1


def strided_layout(problem: GroupnormProblem) -> GroupLayout:
    tensors = (problem.x, problem.dx or problem.y, problem.y)
    samples, channels, *spatial = (
        Axis(length, tuple(each.strides[axis] * (length > 1) for each in tensors))
        for axis, length in enumerate(problem.x.lengths)
    )
    return GroupLayout(Reading.STRIDED, 1, samples.strides, channels.strides, merged(spatial), problem.positions)


@cached_unless_traced
def layout_of(problem: GroupnormProblem, dynamic: bool) -> GroupLayout:
    """The fastest reading that fits. A dynamic program has only vectors of the full width."""
    strided, full = strided_layout(problem), ACCESS_BYTES // problem.x.dtype.size
    if len(strided.spatial) > 1 or any(tensor.strides != problem.x.strides for tensor in problem.data.values()):
        return strided
    strides = (strided.sample_strides, strided.channel_strides, strided.spatial)
    sample_stride, channel_stride = strided.sample_strides[0], strided.channel_strides[0]
    position_stride = strided.spatial[0].strides[0] if strided.spatial else 0
    if position_stride == 1 and problem.positions >= full:
        items, ragged = vectors_per_row(problem.positions, (sample_stride, channel_stride), full)
        return GroupLayout(Reading.ROWS, full, *strides, items, ragged)
    vector = int(gcd(full, problem.channels, sample_stride, position_stride)) if channel_stride == 1 else 0
    if vector == full or (vector > 1 and not dynamic):
        columns = GroupLayout(Reading.COLUMNS, vector, *strides, problem.positions)
        # Blocks as narrow as one vector always exist, but they must not cut a group unevenly.
        if tile_widths(problem.channels, problem.group_channels, vector):
            return columns
    return strided


@lru_cache(maxsize=256)
def tile_widths(channels: int, group_channels: int, thread_channels: int) -> tuple[int, ...]:
    """The channel counts that a block can take: whole groups or an even part of one, and an even part of them all."""
    widths = range(thread_channels, min(channels, MOST_ACROSS) + 1, thread_channels)
    return tuple(
        width for width in widths if channels % width == 0 and 0 in (width % group_channels, group_channels % width)
    )
