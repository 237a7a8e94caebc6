"""The main launch of `kernels/src/conv/patch.hip` under one config: its blocks, and what each takes and loads."""

from __future__ import annotations

from functools import cached_property, lru_cache

from hipfind.kernels.chips import Feature
from hipfind.kernels.device import Device, Matrix
from hipfind.solvers.common.pipeline import PipelineLaunch
from hipfind.solvers.common.tile_steps import TERM_BYTES
from hipfind.solvers.common.tiling import BASE_REGISTERS, FRAGMENT, StageLoad, Tiling, helper_us
from hipfind.solvers.conv.gemm_view import written_geometry
from hipfind.solvers.conv.patch.layout import PatchLayout
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.plan import ACCESS_BYTES, ceil_div, round_up
from hipfind.solvers.solver import Config

_ROW_ADDRESSES = 5
_MOST_RESIDUAL_REGISTERS = 16
_MOST_GRANULES = 128
"""Of depth in a stage, whose steps are unrolled."""
_MOST_POSITIONS = 2**31 - 2**24

# Factors on a block's time. They were fitted to trials on an H200, and only order candidates.
_STATIONARY_COST = {False: 0.9, True: 1.1}
"""By whether there is a residual, whose registers leave room for fewer blocks."""
_SHORT_RUN_COST = 1.05
"""Of stacked fragments, which are stored 16 pixels at a time."""

_layout_of = lru_cache(maxsize=1024)(PatchLayout)


class PatchLaunch(PipelineLaunch[ConvProblem]):
    def __init__(self, problem: ConvProblem, device: Device, config: Config) -> None:
        super().__init__(problem, device, config)
        sizes = (config["merge"], config["strip"], bool(config.get("stack")), config["granules"], config["tile_m"])
        self.layout = layout = _layout_of(written_geometry(problem), *sizes, device.target)
        self._is_stationary = bool(config.get("walk"))
        """Whether a block keeps its weights for many tiles."""
        self._column_tiles = layout.groups * ceil_div(layout.written, self.tile_channels)
        self._weight_granules = layout.step_granules * layout.steps * config["tile_n"]
        self.packed_granules = self._column_tiles * layout.stages * self._weight_granules

    @cached_property
    def tiling(self) -> Tiling:
        return Tiling.of(self.device.target, self.problem, self.config, self.layout.layers)

    @property
    def rows(self) -> int:
        return self.layout.pixels

    @property
    def stages(self) -> int:
        return self.layout.stages

    def misfit(self) -> str | None:
        layout, config = self.layout, self.config
        if config["stages"] > max(1 + self.device.target.has(Feature.ASYNC_COPY), layout.stages):
            return "the pipeline is deeper than the product"
        is_wide = self.tile_channels >= 2 * max(layout.written, 16)
        if is_wide or (config["granules"] - 1) * layout.granule >= 2 * layout.reduced:
            return "most of the tile would be padding"
        if self._is_stationary and (layout.stages > 1 or self.pipeline or self.steps.glu):
            return "only a product of one stage keeps its weights, in a loop of its own"
        if self.steps.needs_whole_sums and layout.multiplies_zero_weights:
            return "its last store step cannot be computed again where an infinity meets a zero weight"
        rows = self.tiling.wave_m // FRAGMENT
        if layout.stacked and (rows < 2 or layout.first_reads(rows) == 1):
            return "no fragment would be used twice"
        if layout.stacked and (layout.down.pixels % rows or self.tiling.waves_m * FRAGMENT % layout.strip):
            return "the waves' stacks do not fill the strip's height and width"
        if layout.fold > 1 and config["granules"] > 1:
            return "one granule holds all the channels"
        if layout.steps * layout.step_granules > _MOST_GRANULES:
            return f"a stage has {layout.steps} steps, and the limit is {_MOST_GRANULES // layout.step_granules}"
        if max(layout.positions, self.packed_granules) > _MOST_POSITIONS:
            return "its positions cannot be counted in 31 bits"
        return super().misfit()

    def time_us(self) -> float:
        cost = _STATIONARY_COST[self.problem.residual] if self._is_stationary else 1
        cost *= _SHORT_RUN_COST if self.layout.stacked and self.layout.out[0] else 1
        return self.main_us(cost) + helper_us(self.device, 4 * self.packed_granules * self.layout.granule)

    @cached_property
    def tiles(self) -> int:
        return ceil_div(self.layout.pixels, self.tiling.tile_m) * self._column_tiles

    @property
    def stationary_blocks(self) -> int:
        """How many blocks share the pixels of one tile of channels. It is 0 if each takes one tile."""
        blocks = min(self.tiles, self.device.compute_units * self.resident)
        return self._is_stationary * max(1, blocks // self._column_tiles)

    @property
    def blocks(self) -> int:
        return self.stationary_blocks * self._column_tiles or super().blocks

    @cached_property
    def buffer_bytes(self) -> int:
        # A buffer starts with the weights' tile, whose swizzle repeats every 16 granules.
        return round_up(self._weight_granules + self.layout.planes * self.layout.plane_pitch, 16) * ACCESS_BYTES

    @property
    def strip_bytes(self) -> int:
        return self.tiling.strip_bytes(self.layout.out[0], self.layout.across.phases)

    @property
    def _pipeline_bytes(self) -> int:
        if not self._is_stationary:
            return super()._pipeline_bytes
        buffers = 2 * self.buffer_bytes - self._weight_granules * ACCESS_BYTES
        return buffers + TERM_BYTES * self.tiling.tile_n + self.strip_bytes

    @cached_property
    def residual_registers(self) -> int:
        """Of a thread, if it loads its residual before the product. It does if they are few, or if the weights stay."""
        tiling = self.tiling
        elements = self.problem.residual * tiling.layers * tiling.tile_m * tiling.tile_n // tiling.threads
        registers = ceil_div(elements, min(self.layout.out[1], 4 // tiling.dtype.size))
        return registers if self._is_stationary or registers <= _MOST_RESIDUAL_REGISTERS else 0

    @property
    def held_registers(self) -> int:
        is_shifted = self.device.target.matrix == Matrix.MFMA  # lanes read four granules, which differ in their shifts
        return self.residual_registers + is_shifted * _ROW_ADDRESSES * self.tiling.wave_m // FRAGMENT

    @cached_property
    def load_registers(self) -> int:
        layout, threads = self.layout, self.loading_threads
        waiting = 0 if self.tiling.target.has(Feature.ASYNC_COPY) else 4
        if layout.pairs:
            patch = ceil_div(layout.rows.residues * layout.granules * layout.pairs, threads) * (4 + layout.granule)
        elif layout.gathered:
            slots = ceil_div(layout.planes // layout.granules * layout.span, threads)
            patch = slots * (2 + (layout.reduced if layout.folds_words else layout.granules * layout.granule))
        else:
            patch = ceil_div(layout.planes * layout.span, threads) * (3 + waiting)
        total = patch + ceil_div(self._weight_granules, threads) * waiting
        total += self.steps.load_registers(ceil_div(layout.planes * layout.span, threads), self.device.target)
        if layout.stages > 1 or self._is_stationary or self.pipeline:
            return total
        # The loads are over before there are any sums.
        return max(self.residual_registers - self.held_registers, total + BASE_REGISTERS - self.tiling.registers)

    @property
    def load(self) -> StageLoad:
        layout = self.layout
        patch = round(layout.planes * layout.typical_span)
        copied, gathered = (0, patch * layout.granule) if layout.gathered else (patch * ACCESS_BYTES, 0)
        if layout.pairs or layout.folds_words:  # each load brings two
            copied, gathered = gathered, gathered // 2
        if layout.strips > 1:  # a wave's gather then touches several rows
            gathered = round(gathered * (1 + 32 / layout.strip))
        if not self._is_stationary:
            copied += self._weight_granules * ACCESS_BYTES
        reads = layout.first_reads(self.tiling.wave_m // FRAGMENT)
        conflicts = layout.read_conflicts(self.tiling.target.chip.lds_banks)
        depth = layout.steps * layout.step_granules * layout.granule
        return StageLoad(depth, copied, gathered, patch * layout.granule, first_reads=reads, first_conflicts=conflicts)
