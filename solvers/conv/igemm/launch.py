"""The main launch of `kernels/src/conv/igemm.hip` under one config."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import starmap
from math import prod

from hipfind.kernels.build import BuildValue
from hipfind.kernels.chips import SIMDS_PER_CU, Feature
from hipfind.kernels.dtypes import DType
from hipfind.kernels.formulas import gcd, least, most
from hipfind.kernels.invoker import Arg
from hipfind.solvers.common.pipeline import Delays, Pipeline, PipelineLaunch
from hipfind.solvers.common.tiling import StageLoad, Tiling, helper_us, is_buffered
from hipfind.solvers.conv.gemm_view import Access, GemmView
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.plan import ACCESS_BYTES, ceil_div, index_type, integers, round_up

_LEAST_STAGES_PER_SPLIT = 4
_DYNAMIC_ADDRESS_CYCLES = 19
_UNCACHED_SHARE = 0.4
"""Of the partial sums. The rest is still in L2 when it is added up."""
_MASK_BITS, _LINE_BYTES = 32, 128
_SHIFTED_LOADS = 3
"""A piece of the image's row, and what the taps need on each side of it."""
_TRANSPOSED_ADDRESSES = 12
"""Registers for a tile that is transposed on its way into LDS or out of it, at places no constant apart."""


@dataclass(frozen=True)
class IgemmLaunch(PipelineLaunch[ConvProblem]):
    view: GemmView
    in_parts: bool

    def misfit(self) -> str | None:
        fill = self.config["fill"]
        if not self.view.dynamic and self.config["stages"] > self.stages + self.device.target.has(Feature.ASYNC_COPY):
            return "the pipeline is deeper than the product"
        is_shallow = self.config["tile_k"] * self.problem.dtype.size < _LINE_BYTES
        if self.config["stages"] > 4 and (is_shallow or self.view.a.gathered or self.steps.loads):
            return "so many buffers pay only for the deepest stages, and for loads that bypass the registers"
        for access, count in self._operands if self.pipeline == Pipeline.DIRECT_LOADS else ():
            is_plain = access.axis == self.view.depth_axis and not (access.gathered or self.steps.loads)
            is_near = is_buffered(self.device.target, self.reach * self.problem.dtype.size)
            if count % (access.width * self.loading_threads) or not (is_plain and is_near):
                return "direct loads need K-major operands that fill whole passes of the loading waves"
        if fill and (self.splits == self._splits_at(fill - 1) or fill > self.resident):
            return "it splits the depth no further than a lower fill"
        return super().misfit()

    def time_us(self) -> float:
        summing_us = helper_us(self.device, _UNCACHED_SHARE * self.partial_bytes) if self.splits > 1 else 0
        copied = (prod(self.view.packed_lengths[role]) * self.problem.dtype.size for role in self.view.repacked)
        return self.main_us() + summing_us + sum(helper_us(self.device, size_bytes) for size_bytes in copied)

    @cached_property
    def tiling(self) -> Tiling:
        target, is_mn_major = self.device.target, self.view.b.axis != self.view.depth_axis
        return Tiling.of(target, self.problem, self.config, second_mn_major=is_mn_major, in_parts=self.in_parts)

    @property
    def queues(self) -> bool:
        """Queuing a whole stage delays the next loads, which only a third buffer makes up for."""
        is_readable = self.tiling.dtype.size == 2 or self.view.a.axis == self.view.depth_axis
        return self.tiling.grouped and is_readable and self.buffers > 2 and not self.view.a.shifted

    @property
    def delays(self) -> Delays:
        is_fitted = (self.tiling.dtype.size == 2 or self.tiling.grouped) and self.device.target.has(Feature.ASYNC_COPY)
        return Delays(start_cycles=500, writing=1.2, latency=1.5) if is_fitted else Delays()

    @property
    def _tile_rows(self) -> int:
        """Those that are used. Taps that share their loads lie in one tile."""
        return self.config["tile_m"] - self.config["tile_m"] % max(self.view.a.shifted, 1)

    @property
    def rows(self) -> int:
        return self.view.counts[self.view.first_axis]

    @property
    def row_tiles(self) -> int:
        return ceil_div(self.rows, self._tile_rows) * self.view.phases

    @cached_property
    def tiles(self) -> int:
        return self.row_tiles * ceil_div(self.view.counts["channel"], self.tile_channels) * self.problem.groups

    @cached_property
    def stages(self) -> int:
        """Of the whole depth, in an average phase."""
        return ceil_div(self.view.counts[self.view.depth_axis], self.config["tile_k"] * self.view.phases)

    def _splits_at(self, fill: int) -> int:
        return most(1, least(fill * self.device.compute_units // self.tiles, self.stages // _LEAST_STAGES_PER_SPLIT))

    @cached_property
    def splits(self) -> int:
        return self._splits_at(self.config["fill"])

    @property
    def partial_bytes(self) -> int:
        return self.tiles * self.splits * self.config["tile_m"] * self.config["tile_n"] * DType.FP32.size

    @cached_property
    def _operands(self) -> list[tuple[Access, int]]:
        """Each one's access, and its elements in a stage."""
        a, b, depth = self.view.a, self.view.b, self.config["tile_k"]
        if self.pipeline == Pipeline.DIRECT_LOADS:
            width = self.device.target.chip.direct_load_bytes // self.problem.dtype.size
            a, b = (Access(it.axis, width, it.gathered or it.width < width or it.shifted > 0) for it in (a, b))
        return [(a, self.config["tile_m"] * depth), (b, self.config["tile_n"] * depth)]

    @property
    def reach(self) -> int:
        return most(self.view.reach, self.problem.w.span)

    def _is_transposed(self, access: Access) -> bool:
        return access.axis != self.view.depth_axis and not self.tiling.reads_mn_major

    @property
    def _is_padded(self) -> bool:
        """Whether the tiles in LDS are those for AMD's vector units."""
        return not self.tiling.on_cores and self.device.target.has(Feature.BUFFER_LOAD)

    @property
    def _has_tap_masks(self) -> bool:
        view = self.view
        is_checked = not (view.dynamic or view.weight_gradient) and any(dim.checked for dim in view.dimensions)
        return is_checked and sum(view.geometry.filter) <= _MASK_BITS

    @property
    def load(self) -> StageLoad:
        # A narrow copy costs as much as a wide one, and a gather whose lanes lie apart several times a close one.
        # In a gather of taps, each element has a place and a check of its own.
        runs = sum(count // access.width for access, count in self._operands if not access.gathered)
        copied = self.buffer_bytes if self.pipeline == Pipeline.DIRECT_LOADS else runs * ACCESS_BYTES
        (a, in_a), (b, in_b) = self._operands
        taps_cost = (3 if self._has_tap_masks else 2) if self.view.channels_outer else 1
        gathered = a.gathered * in_a * taps_cost + b.gathered * in_b * (1 if self.view.weight_gradient else 8)
        if a.shifted:
            gathered += _SHIFTED_LOADS * round_up(in_a // (a.width * a.shifted), self.loading_threads)
        address_cycles = _DYNAMIC_ADDRESS_CYCLES * self.view.dynamic
        # A transposed word takes one vector instruction, and its address about another. With two buffers, the
        # buffer's start is also added to each address in every pass.
        for count in (count for access, count in self._operands if self._is_transposed(access)):
            instructions = count // self.loading_threads + (self.config["stages"] > 1) * _TRANSPOSED_ADDRESSES
            address_cycles += instructions // SIMDS_PER_CU
        return StageLoad(self.config["tile_k"], copied, gathered, in_a, address_cycles)

    @cached_property
    def load_registers(self) -> int:
        x_runs = ceil_div(self._operands[0][1], self.view.a.width * self.loading_threads)
        # Where copies are asynchronous, instructions also read the shape straight from the arguments.
        for_shape = 4 if self.device.target.has(Feature.ASYNC_COPY) else 24
        total = for_shape * self.view.dynamic + self.steps.load_registers(x_runs, self.device.target)
        for access, count in self._operands:
            runs = ceil_div(count, access.width * self.loading_threads)
            runs = round_up(runs, 1 + self._is_transposed(access))
            is_held = not self.device.target.has(Feature.ASYNC_COPY) and self.pipeline != Pipeline.DIRECT_LOADS
            if is_held and access.axis != self.view.depth_axis and self.tiling.on_cores and self.tiling.dtype.size == 2:
                total += _TRANSPOSED_ADDRESSES
            held = access.width if access.gathered else ceil_div(access.width * self.tiling.dtype.size, 4)
            total += runs * (2 + self.view.dynamic + (held if access.gathered or access.shifted or is_held else 0))
        return total

    @property
    def _used_buffers(self) -> int:
        return self.buffers if self.view.dynamic or self.view.phases > 1 else super()._used_buffers

    @cached_property
    def buffer_bytes(self) -> int:
        k_major = sum(count for access, count in self._operands if access.axis == self.view.depth_axis)
        padding = self._is_padded * k_major // self.config["tile_k"] * ACCESS_BYTES
        return sum(count for _, count in self._operands) * self.tiling.dtype.size + padding

    @property
    def strip_bytes(self) -> int:
        return self.tiling.strip_bytes(self.view.out.axis == self.view.first_axis)

    @property
    def shape_args(self) -> list[Arg]:
        parts = (DType.INT32, *self.view.sizes), (index_type(self.reach), *self.view.all_strides)
        return list(starmap(integers, parts)) if self.view.dynamic else []

    @property
    def build_params(self) -> dict[str, BuildValue]:
        view, tile_k, along_first = self.view, self.config["tile_k"], self.view.out.axis == self.view.first_axis
        # If a dynamic kernel is told that all lanes share a stage's tap, AMD's scalar unit finds it. That costs a
        # binary more, so fp32, whose products take far longer than its addresses, and 1x1 filters do without.
        gains = view.dynamic and not view.weight_gradient and self.tiling.dtype.size == 2 and view.geometry.taps > 1
        shares_taps = gains and view.operands.reduced % tile_k == 0 and self.device.target.has(Feature.BUFFER_LOAD)
        params: dict[str, BuildValue] = {
            **self.pipeline_params(view.operands.reduced, self.reach),
            "TILE_K": tile_k,
            "READS_MN_MAJOR": self.tiling.reads_mn_major,
            "QUEUED": self.queues,
            "PADDED": self._is_padded,
            "ONE_TAP_STAGES": shares_taps,
            "TAP_MASKS": self._has_tap_masks,
            "DYNAMIC": view.dynamic,
            "SPLIT": not self.steps.needs_whole_sums if view.dynamic else self.splits > 1,
            "WEIGHT_GRADIENT": view.weight_gradient,
            "PHASED": view.phases > 1,
            "CHANNELS_OUTER": view.channels_outer,
            "OUT_ALONG_FIRST": along_first,
            "OUT_WIDTH": gcd(view.out.width, self._tile_rows) if along_first else view.out.width,
            "EVEN_ROWS": bool(view.all_strides[-1]),
            "SIZES": () if view.dynamic else view.sizes,
            "STRIDES": () if view.dynamic else view.all_strides,
        }
        for name, role, (access, _) in zip("AB", ("image", view.b_role), self._operands, strict=True):
            depth_stride = 0 if view.dynamic else view.even_stride(role, view.depth_axis)
            params[f"{name}_RUNS"] = (access.axis != view.depth_axis, *access[1:], depth_stride)
        return params
