"""How a config cuts a group norm into tiles, one for each block (kernels/src/norm/group/shape.h)."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import gcd

from hipfind.kernels.device import Device
from hipfind.kernels.dtypes import DType
from hipfind.kernels.formulas import least, most
from hipfind.solvers.common.shape import DYNAMIC_UNROLL, axes_fields, length_fields, power_of_two
from hipfind.solvers.norm.group.layout import GroupLayout
from hipfind.solvers.norm.launches import pipeline_lag
from hipfind.solvers.norm.problem import GroupnormProblem
from hipfind.solvers.plan import ceil_div, index_type, round_up
from hipfind.solvers.solver import Config

MOMENTS_BYTES = 12
GRADIENTS_BYTES = 8
_MERGE_BYTES = 512
_GROUP_BYTES = 16
_SPATIAL_AXES = 3


@dataclass(frozen=True)
class GroupTiles:
    problem: GroupnormProblem
    device: Device
    layout: GroupLayout
    dynamic: bool
    config: Config

    @property
    def threads(self) -> int:
        return self.config["threads"]

    @property
    def width(self) -> int:
        return self.config.get("width", 1)

    @property
    def unroll(self) -> int:
        return self.config.get("unroll", DYNAMIC_UNROLL)

    @property
    def across(self) -> int:
        return self.width // self.layout.thread_channels

    @cached_property
    def lanes(self) -> int:
        """The threads that share a channel. Where they are neighbours in memory, they read whole lines or sectors."""
        room = self.threads // self.across
        step = 1 if self.layout.channels_inner or room < 2 else 2 if room < 64 else 8
        return least(room // step * step, self.layout.items)

    @property
    def run(self) -> int:
        """How many of a thread's channels are known, when compiling, to lie in one group."""
        return 1 if self.dynamic else gcd(self.layout.thread_channels, self.problem.group_channels)

    @property
    def tile_groups(self) -> int:
        return ceil_div(self.width, self.problem.group_channels)

    @property
    def bands(self) -> int:
        return self.problem.groups // self.tile_groups

    @cached_property
    def per_slice(self) -> int:
        items, batch = self.layout.items, self.lanes * self.unroll
        if "batches" in self.config:
            return least(items, batch * self.config["batches"])
        if "blocks_per_cu" not in self.config:
            return items
        per_slice_of_all = self.problem.samples * self.problem.channels // self.width
        wanted = most(1, self.device.compute_units * self.config["blocks_per_cu"] // per_slice_of_all)
        return least(items, round_up(ceil_div(items, wanted), batch))

    @property
    def slices(self) -> int:
        return ceil_div(self.layout.items, self.per_slice)

    @property
    def shares(self) -> int:
        """The tiles that share a group."""
        return ceil_div(self.problem.group_channels, self.width) * self.slices

    @property
    def count(self) -> int:
        return self.problem.samples * self.bands * self.shares

    @property
    def batches(self) -> int:
        """How many times each thread waits for memory in one pass over its tile."""
        return ceil_div(self.per_slice, self.lanes * self.unroll)

    @property
    def parameter_parts(self) -> int:
        """The tiles that each add a part to a channel's dscale and dbias."""
        return self.problem.samples * self.slices

    @property
    def parameter_width(self) -> int:
        """The channels whose parts one block sums, at about four to a thread."""
        return most(1, self.threads // power_of_two(ceil_div(self.parameter_parts, 4)))

    @property
    def parameter_blocks(self) -> int:
        has_parts = self.problem.dx and self.parameter_parts > 1
        return ceil_div(self.problem.channels, self.parameter_width) if has_parts else 0

    def lds_bytes(self, sums: bool = True) -> int:
        """A launch that `sums` its tile needs tables of every thread's sums."""
        problem, channels = self.problem, self.layout.thread_channels
        by_run = channels // self.run * (GRADIENTS_BYTES if problem.statistics_given else MOMENTS_BYTES)
        by_channel = channels * GRADIENTS_BYTES if problem.dx else 0
        return _MERGE_BYTES + self.tile_groups * _GROUP_BYTES + sums * self.threads * (by_run + by_channel)

    @cached_property
    def index(self) -> DType:
        problem = self.problem
        spans = (tensor.span for tensor in problem.data.values())
        return index_type(*spans, 3 * problem.channels * self.parameter_parts)

    @cached_property
    def fields(self) -> tuple[int, ...]:
        """The kernels' `Shape`."""
        problem, layout, index = self.problem, self.layout, self.index
        return (
            *(problem.samples, problem.channels, problem.groups, problem.positions, layout.items, layout.ragged),
            *length_fields(problem.group_channels, index),
            *(*layout.sample_strides, *layout.channel_strides, *axes_fields(layout.spatial, _SPATIAL_AXES, 3, index)),
            *(int(layout.channels_inner), self.width, self.across, self.lanes, self.per_slice, self.slices),
            *(self.bands, self.shares, self.tile_groups, self.config.get("merge", 0)),
            *(pipeline_lag(self.device, self.config, self.count, self.shares), self.parameter_width),
        )
