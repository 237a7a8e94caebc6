"""Forward and backward data with the input's patch kept in LDS for all taps: dense, grouped and few-channel."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache

from hipfind.kernels.build import SOURCE_ROOT, BuildParams, Program
from hipfind.kernels.chips import Feature
from hipfind.kernels.device import Device, Matrix
from hipfind.kernels.invoker import Arg
from hipfind.solvers.common.tiling import (
    FRAGMENT,
    StageLoad,
    Tiling,
    best_of_each,
    helper_us,
    line_tiles,
    on_cores,
    overlapped_us,
    pipeline_params,
    pipeline_space,
    step_granules,
    usual_order,
    usual_tilings,
    with_other_sides,
)
from hipfind.solvers.conv.epilogue import epilogue_args, epilogue_params
from hipfind.solvers.conv.gemm_view import dimensions_of, gemm_view, is_buffered
from hipfind.solvers.conv.geometry import Geometry
from hipfind.solvers.conv.patch.layout import PatchLayout, merge_factor, strip_width
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.plan import ACCESS_BYTES, Plan, Step, Workspace, ceil_div, index_type, round_up, tensor_arg
from hipfind.solvers.solver import Config, Solver, Space

_FILE = SOURCE_ROOT / "conv" / "patch.hip"
_PACK_THREADS = 256
_MOST_GRANULES = 128
"""Of depth in a stage, whose steps are unrolled."""
_ROW_ADDRESSES = 5
_MOST_TAPS = 512
_MOST_DEPTH_TAPS = 16
_MOST_LAYERS = 9
_MOST_POSITIONS = 2**31 - 2**20


class ConvPatch(Solver[ConvProblem]):
    """Forward and backward data on the matrix cores, loading the input once for all of a filter's taps.

    In a config, `strip` and `merge` are upper bounds: on a strip's width, and on a merged group's channels.
    """

    id = "conv_patch"
    operation = "conv"
    files = (_FILE,)
    takes_fused = True

    def reject(self, problem: ConvProblem, device: Device) -> str | None:
        g = problem.geometry
        deep, down, across = dimensions_of(g)
        if g.direction == "backward_weights":
            return "it computes forward and backward data only"
        if not on_cores(device.target, problem.dtype, problem.math == "tf32"):
            return f"it needs matrix cores that take {problem.dtype}"
        if deep.phases > 1 or down.phases * across.phases > _MOST_LAYERS:
            return f"backward data may have no stride in depth, and strides whose product is at most {_MOST_LAYERS}"
        if g.filter[0] > _MOST_DEPTH_TAPS or g.filter[1] * g.filter[2] > _MOST_TAPS:
            return f"its filters are at most {_MOST_DEPTH_TAPS} deep, with {_MOST_TAPS} taps at each depth"
        if max(*g.pads, *g.strides, *g.dilations) > 2**10:
            return "its pads, strides and dilations are at most 1024"
        return None

    def space(self, problem: ConvProblem, device: Device) -> Space:
        g = problem.geometry
        merges = _distinct((16, 32), lambda most: merge_factor(g, most))
        widest = _layout(g, merges[-1])
        written = {_layout(g, most).written for most in merges}
        tiles_n = {size for lines in written for size in line_tiles(lines, (16, 32, 64, 96, 128, 160))[-3:]}
        many_granules = (2, 4, 8) if g.filter[1] * g.filter[2] <= 4 else (2, 4)
        granules = _distinct((1, *many_granules), lambda count: min(count, ceil_div(widest.reduced, widest.granule)))
        return {
            "tile_m": (64, 128, 192, 256, 512),
            "tile_n": sorted(tiles_n | {min(*tiles_n, 32)} if widest.layers > 1 else tiles_n),
            "granules": granules[1:] if widest.reduced > 32 and g.filter[1] * g.filter[2] < 25 else granules,
            "strip": _distinct((16, 32, 64, 128), lambda most: strip_width(widest.dimensions[2].pixels, most)),
            "merge": merges,
            **pipeline_space(device, 3),
            "waves": (4, 8),
            "waves_n": (1, 2),
        }

    def prune(self, problem: ConvProblem, device: Device, config: Config) -> str | None:
        launch = _PatchLaunch.of(problem, device, config)
        layout = launch.layout
        if config["stages"] > max(1 + device.target.has(Feature.ASYNC_COPY), layout.stages):
            return "the pipeline is deeper than the product"
        if (
            config["tile_n"] >= 2 * max(layout.written, 16)
            or (config["granules"] - 1) * layout.granule >= 2 * layout.reduced
        ):
            return "most of the tile would be padding"
        if layout.fold > 1 and config["granules"] > 1:
            return "one granule holds all the channels"
        if layout.steps * layout.step_granules > _MOST_GRANULES:
            return f"a stage has {layout.steps} steps, and the limit is {_MOST_GRANULES // layout.step_granules}"
        if max(layout.positions, launch.packed_granules) > _MOST_POSITIONS:
            return "its positions cannot be counted in 31 bits"
        return launch.tiling.misfit(launch.load_registers, launch.lds_bytes)

    def estimate_us(self, problem: ConvProblem, device: Device, config: Config) -> float:
        launch = _PatchLaunch.of(problem, device, config)
        stages = launch.layout.stages
        busy_us = launch.tiling.time_us(device, launch.blocks, launch.resident, stages, config, launch.load)
        packing_us = helper_us(device, 4 * launch.packed_elements)
        return overlapped_us(device, busy_us, problem.moved_bytes) + packing_us

    def shortlist(self, problem: ConvProblem, device: Device) -> list[Config]:
        configs = self._configs_in(problem, device, {**self.space(problem, device), **usual_order(device)})
        ranked = sorted(configs, key=lambda config: self.estimate_us(problem, device, config))
        tiles = best_of_each(ranked, lambda config: (config["tile_m"], config["tile_n"], config["waves"]), 4)
        if device.target.has(Feature.ASYNC_COPY):
            return tiles
        return with_other_sides(ranked, tiles[:3], lambda config: _PatchLaunch.of(problem, device, config).resident)

    def favourites(self, problem: ConvProblem, device: Device) -> list[Config]:
        space = self.space(problem, device)
        usual = {
            "granules": [count for count in space["granules"] if count <= 2][-1:],
            "strip": space["strip"][:1] if problem.x.is_channels_last else space["strip"][-3:],
            "merge": space["merge"][:1],
            "stages": space["stages"][:1],
            **usual_order(device),
        }
        parts = usual_tilings({**space, **usual}, _layout(problem.geometry, 16).written, (128, 256))
        return self._best_in_each(problem, device, parts)

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        g, workspace = problem.geometry, Workspace()
        launch = _PatchLaunch.of(problem, device, config)
        reach = max(gemm_view(g, False, False).reach, launch.packed_elements)
        params = BuildParams(
            **launch.layout.build_params,
            **launch.tiling.build_params,
            **epilogue_params(problem),
            T=problem.dtype,
            **pipeline_params(device, config),
            INDEX=index_type(reach),
            BUFFERED=is_buffered(device.target, reach * problem.dtype.size),
            RESIDENT=launch.resident,
            BUFFER_ELEMENTS=launch.buffer_elements,
        )
        program, operands = Program(_FILE, params), launch.layout.operands
        packed_bytes = launch.packed_elements * problem.dtype.size
        packed = workspace.take(packed_bytes)
        packers = ceil_div(launch.packed_granules, _PACK_THREADS)
        args: list[Arg] = [tensor_arg(operands.image_name), packed, tensor_arg(operands.result_name)]
        args += epilogue_args(problem)
        pack = Step(program, "pack_weights", (packers,), _PACK_THREADS, [tensor_arg(g.w_name), packed])
        main = Step(program, "patch", (launch.blocks,), launch.tiling.threads, args, launch.lds_bytes)
        return Plan([pack.preparing(packed, packed_bytes), main], workspace.size_bytes)


def _distinct(values: Iterable[int], effect: Callable[[int], int]) -> list[int]:
    """The first value with each effect."""
    firsts: dict[int, int] = {}
    for value in values:
        firsts.setdefault(effect(value), value)
    return list(firsts.values())


@dataclass(frozen=True)
class _PatchLaunch:
    """The main kernel under one config."""

    layout: PatchLayout
    tiling: Tiling
    stages: int

    @classmethod
    def of(cls, problem: ConvProblem, device: Device, config: Config) -> _PatchLaunch:
        sizes = (config["merge"], config["strip"], config["granules"], config["tile_m"])
        layout = _layout(problem.geometry, *sizes, step_granules(device.target), device.target.has(Feature.BUFFER_LOAD))
        tiling = Tiling.of(device.target, problem.dtype, config, layout.layers, tf32=problem.math == "tf32")
        return cls(layout, tiling, config["stages"])

    @property
    def _column_tiles(self) -> int:
        return self.layout.groups * ceil_div(self.layout.written, self.tiling.tile_n)

    @property
    def blocks(self) -> int:
        return ceil_div(self.layout.pixels, self.tiling.tile_m) * self._column_tiles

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
        buffers = min(self.stages, self.layout.stages) * self.buffer_elements * self.tiling.dtype.size
        return max(buffers, self.tiling.strip_bytes(self.layout.out[0], self.layout.dimensions[2].phases))

    @cached_property
    def load_registers(self) -> int:
        layout, threads = self.layout, self.tiling.threads
        waiting = 0 if self.tiling.target.has(Feature.ASYNC_COPY) else 4
        if layout.pairs:
            patch = ceil_div(layout.rows.residues * layout.granules * layout.pairs, threads) * (4 + layout.granule)
        elif layout.gathered:
            slots = ceil_div(layout.planes // layout.granules * layout.span, threads)
            patch = slots * (2 + layout.granules * layout.granule)
        else:
            patch = ceil_div(layout.planes * layout.span, threads) * (3 + waiting)
        total = patch + ceil_div(self._weight_granules, threads) * waiting
        if self.tiling.target.matrix == Matrix.MFMA:  # lanes read four granules, which differ in their shifts
            total += _ROW_ADDRESSES * self.tiling.wave_m // FRAGMENT
        # With one stage, the loads are over before there are any sums.
        return total if layout.stages > 1 else max(0, total + 28 - self.tiling.registers)

    @cached_property
    def resident(self) -> int:
        return self.tiling.resident(self.load_registers, self.lds_bytes)

    @property
    def load(self) -> StageLoad:
        layout = self.layout
        patch = round(layout.planes * layout.typical_span)
        copied, gathered = (0, patch * layout.granule) if layout.gathered else (patch * ACCESS_BYTES, 0)
        if layout.pairs:  # each load brings two
            copied, gathered = gathered, gathered // 2
        if layout.strips > 1:  # a wave's gather then touches several rows
            gathered = round(gathered * (1 + 32 / layout.strip))
        depth, copied = (
            layout.steps * layout.step_granules * layout.granule,
            copied + self._weight_granules * ACCESS_BYTES,
        )
        return StageLoad(
            depth, copied, gathered, first_conflicts=layout.read_conflicts(self.tiling.target.chip.lds_banks)
        )


@lru_cache(maxsize=1024)
def _layout(
    g: Geometry, merge: int, strip: int = 16, granules: int = 1, tile_m: int = 64, step: int = 2, pair: bool = False
) -> PatchLayout:
    width = strip_width(dimensions_of(g)[2].pixels, strip)
    return PatchLayout(g, merge_factor(g, merge), width, granules, tile_m, step, pair)
