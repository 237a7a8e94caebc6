"""The main launch of `kernels/src/conv/patch.hip` under one config: its blocks, and what each takes and loads."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache

from hipfind.kernels.chips import Feature
from hipfind.kernels.device import Device, Matrix, Target
from hipfind.solvers.common.tiling import FRAGMENT, StageLoad, Tiling, step_granules
from hipfind.solvers.conv.gemm_view import dimensions_of
from hipfind.solvers.conv.geometry import Geometry
from hipfind.solvers.conv.patch.layout import PatchLayout, merge_factor, strip_width
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.plan import ACCESS_BYTES, ceil_div, round_up
from hipfind.solvers.solver import Config

_ROW_ADDRESSES = 5
_TERM_BYTES = 8
"""Of one channel's scale and bias."""
_MOST_RESIDUAL_REGISTERS = 16


@dataclass(frozen=True)
class PatchLaunch:
    layout: PatchLayout
    tiling: Tiling
    stages: int
    walks: bool
    has_residual: bool
    compute_units: int

    @classmethod
    def of(cls, problem: ConvProblem, device: Device, config: Config) -> PatchLaunch:
        sizes = (config["merge"], config["strip"], config["granules"], config["tile_m"])
        layout = layout_of(problem.geometry, *sizes, device.target, bool(config.get("stack")))
        options = {"tf32": problem.math == "tf32", "gradient": problem.direction != "forward"}
        tiling = Tiling.of(device.target, problem.dtype, config, layout.layers, **options)
        return cls(layout, tiling, config["stages"], bool(config.get("walk")), problem.residual, device.compute_units)

    @property
    def _column_tiles(self) -> int:
        return self.layout.groups * ceil_div(self.layout.written, self.tiling.tile_n)

    @property
    def why_not_stacked(self) -> str | None:
        layout, rows = self.layout, self.tiling.wave_m // FRAGMENT
        if rows < 2 or layout.first_reads(rows) == 1:
            return "no fragment would be used twice"
        if layout.dimensions[1].pixels % rows or self.tiling.waves_m * FRAGMENT % layout.strip:
            return "the waves' stacks do not fill the strip's height and width"
        return None

    @property
    def _pixel_tiles(self) -> int:
        return ceil_div(self.layout.pixels, self.tiling.tile_m)

    @property
    def tiles(self) -> int:
        return self._pixel_tiles * self._column_tiles

    @property
    def walkers(self) -> int:
        """How many blocks share the pixels of one tile of channels. It is 0 if each takes one tile."""
        return self.walks * min(self._pixel_tiles, max(1, self.compute_units * self.resident // self._column_tiles))

    @property
    def blocks(self) -> int:
        return (self.walkers or self._pixel_tiles) * self._column_tiles

    @property
    def _weight_granules(self) -> int:
        return self.layout.step_granules * self.layout.steps * self.tiling.tile_n

    @property
    def packed_granules(self) -> int:
        return self._column_tiles * self.layout.stages * self._weight_granules

    @property
    def packed_elements(self) -> int:
        return self.packed_granules * self.layout.granule

    @property
    def buffer_elements(self) -> int:
        # A buffer starts with the weights' tile, whose swizzle repeats every 16 granules.
        return round_up(self._weight_granules + self.layout.planes * self.layout.plane_pitch, 16) * self.layout.granule

    @cached_property
    def lds_bytes(self) -> int:
        buffer = self.buffer_elements * self.tiling.dtype.size
        strips = self.tiling.strip_bytes(self.layout.out[0], self.layout.dimensions[2].phases)
        if self.walks:
            return 2 * buffer - self._weight_granules * ACCESS_BYTES + _TERM_BYTES * self.tiling.tile_n + strips
        return max(min(self.stages, self.layout.stages) * buffer, strips)

    @cached_property
    def residual_registers(self) -> int:
        """Of a thread, if it loads its residual before the product. It does if they are few, or if the block walks."""
        tiling = self.tiling
        elements = self.has_residual * tiling.layers * tiling.tile_m * tiling.tile_n // tiling.threads
        registers = ceil_div(elements, min(self.layout.out[1], 4 // tiling.dtype.size))
        return registers if self.walks or registers <= _MOST_RESIDUAL_REGISTERS else 0

    @cached_property
    def load_registers(self) -> int:
        layout, threads = self.layout, self.tiling.threads
        waiting = 0 if self.tiling.target.has(Feature.ASYNC_COPY) else 4
        if layout.pairs:
            patch = ceil_div(layout.rows.residues * layout.granules * layout.pairs, threads) * (4 + layout.granule)
        elif layout.gathered:
            slots = ceil_div(layout.planes // layout.granules * layout.span, threads)
            patch = slots * (2 + (layout.reduced if layout.folds_words else layout.granules * layout.granule))
        else:
            patch = ceil_div(layout.planes * layout.span, threads) * (3 + waiting)
        total = patch + ceil_div(self._weight_granules, threads) * waiting
        if self.tiling.target.matrix == Matrix.MFMA:  # lanes read four granules, which differ in their shifts
            total += _ROW_ADDRESSES * self.tiling.wave_m // FRAGMENT
        # With one stage, the loads are over before there are any sums.
        if layout.stages == 1 and not self.walks:
            total = max(0, total + 28 - self.tiling.registers)
        return total + self.residual_registers

    @cached_property
    def resident(self) -> int:
        return self.tiling.resident(self.load_registers, self.lds_bytes)

    @property
    def load(self) -> StageLoad:
        layout = self.layout
        patch = round(layout.planes * layout.typical_span)
        copied, gathered = (0, patch * layout.granule) if layout.gathered else (patch * ACCESS_BYTES, 0)
        if layout.pairs or layout.folds_words:  # each load brings two
            copied, gathered = gathered, gathered // 2
        if layout.strips > 1:  # a wave's gather then touches several rows
            gathered = round(gathered * (1 + 32 / layout.strip))
        if not self.walks:
            copied += self._weight_granules * ACCESS_BYTES
        reads = layout.first_reads(self.tiling.wave_m // FRAGMENT)
        conflicts = layout.read_conflicts(self.tiling.target.chip.lds_banks)
        depth = layout.steps * layout.step_granules * layout.granule
        return StageLoad(depth, copied, gathered, first_reads=reads, first_conflicts=conflicts)


@lru_cache(maxsize=1024)
def layout_of(
    g: Geometry,
    merge: int,
    strip: int = 16,
    granules: int = 1,
    tile_m: int = 64,
    target: Target | None = None,
    stack: bool = False,
) -> PatchLayout:
    """Without a target, only what holds for every target may be read from it."""
    step = step_granules(target) if target else 2
    two_planes = target is not None and target.matrix in (Matrix.MFMA, Matrix.WMMA_GFX12)
    width = strip if stack else strip_width(dimensions_of(g)[2].pixels, strip)
    return PatchLayout(g, merge_factor(g, merge), width, granules, tile_m, step, stack, two_planes)
