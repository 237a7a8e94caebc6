"""Forward and backward data with the input's patch kept in LDS for all taps: dense, grouped and few-channel."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from operator import itemgetter, methodcaller

from hipfind.kernels.build import SOURCE_ROOT, BuildParams, Program
from hipfind.kernels.chips import Feature
from hipfind.kernels.device import Device
from hipfind.kernels.invoker import Arg
from hipfind.solvers.common.tiling import (
    best_of_each,
    flushes,
    helper_us,
    line_tiles,
    on_cores,
    overlapped_us,
    pipeline_params,
    pipeline_space,
    usual_order,
    usual_tilings,
    with_both_kinds,
    with_other_sides,
)
from hipfind.solvers.conv.epilogue import epilogue_args, epilogue_params
from hipfind.solvers.conv.gemm_view import dimensions_of, gemm_view, is_buffered
from hipfind.solvers.conv.patch.launch import PatchLaunch, layout_of
from hipfind.solvers.conv.patch.layout import merge_factor, strip_width
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.plan import Plan, Step, Workspace, ceil_div, index_type, tensor_arg
from hipfind.solvers.solver import Config, Solver, Space, points

_FILE = SOURCE_ROOT / "conv" / "patch.hip"
_PACK_THREADS = 256
_MOST_GRANULES = 128
"""Of depth in a stage, whose steps are unrolled."""
_MOST_TAPS = 512
_MOST_DEPTH_TAPS = 16
_MOST_LAYERS = 9
_MOST_POSITIONS = 2**31 - 2**24
_SWITCHES = ("walk", "stack")

# Factors on a block's time. They were fitted to trials on an H200, and only order candidates.
_WALKING_COST = {False: 0.9, True: 1.1}
"""By whether there is a residual, whose registers leave room for fewer blocks."""
_SHORT_RUN_COST = 1.05
"""Of stacked fragments, which are stored 16 pixels at a time."""


class ConvPatch(Solver[ConvProblem]):
    """Forward and backward data on the matrix cores, loading the input once for all of a filter's taps.

    In a config, `strip` and `merge` are upper bounds: on a strip's width, and on a merged group's channels. With
    `stack`, a strip has exactly that width.
    """

    id = "conv_patch"
    version = 2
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

    def stands_by(self, version: int, problem: ConvProblem, device: Device) -> bool:
        """Version 1 let fp16 gradients be flushed, and spread infinities over merged groups and folded columns."""
        if version != 1:
            return version == self.version
        g, is_gradient = problem.geometry, problem.direction != "forward"
        spread = merge_factor(g, 32) > 1 or layout_of(g, 16).fold > 1
        return not (spread or (is_gradient and flushes(device.target, problem.dtype)))

    def space(self, problem: ConvProblem, device: Device) -> Space:
        g = problem.geometry
        merges = _distinct((16, 32), lambda most: merge_factor(g, most))
        widest = layout_of(g, merges[-1])
        written = {layout_of(g, most).written for most in merges}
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
            **({"stack": (0, 1)} if widest.layers == 1 and widest.rows.halo else {}),
            **({"walk": (0, 1)} if layout_of(g, merges[0], granules=granules[-1]).stages == 1 else {}),
        }

    def prune(self, problem: ConvProblem, device: Device, config: Config) -> str | None:
        launch = PatchLaunch.of(problem, device, config)
        layout = launch.layout
        if config["stages"] > max(1 + device.target.has(Feature.ASYNC_COPY), layout.stages):
            return "the pipeline is deeper than the product"
        if (
            config["tile_n"] >= 2 * max(layout.written, 16)
            or (config["granules"] - 1) * layout.granule >= 2 * layout.reduced
        ):
            return "most of the tile would be padding"
        if launch.walks and layout.stages > 1:
            return "only a product of one stage walks over tiles"
        if layout.stacked and (reason := launch.why_not_stacked):
            return reason
        if layout.fold > 1 and config["granules"] > 1:
            return "one granule holds all the channels"
        if layout.steps * layout.step_granules > _MOST_GRANULES:
            return f"a stage has {layout.steps} steps, and the limit is {_MOST_GRANULES // layout.step_granules}"
        if max(layout.positions, launch.packed_granules) > _MOST_POSITIONS:
            return "its positions cannot be counted in 31 bits"
        return launch.tiling.misfit(launch.load_registers, launch.lds_bytes)

    def estimate_us(self, problem: ConvProblem, device: Device, config: Config) -> float:
        launch = PatchLaunch.of(problem, device, config)
        layout = launch.layout
        busy_us = launch.tiling.time_us(device, launch.tiles, launch.resident, layout.stages, config, launch.load)
        busy_us *= _WALKING_COST[problem.residual] if launch.walks else 1
        busy_us *= _SHORT_RUN_COST if layout.stacked and layout.out[0] else 1
        packing_us = helper_us(device, 4 * launch.packed_elements)
        return overlapped_us(device, busy_us, problem.moved_bytes) + packing_us

    def shortlist(self, problem: ConvProblem, device: Device) -> list[Config]:
        space = {**self.space(problem, device), **usual_order(device)}
        plain = {**space, **{name: (0,) for name in _SWITCHES if name in space}}
        usual = {**space, "stages": space["stages"][:1], "waves_n": (1,)}  # all with the switches would take too long
        switched = (config for config in points(usual) if any(map(config.get, _SWITCHES)))
        configs = [config for config in (*points(plain), *switched) if self.prune(problem, device, config) is None]
        ranked = sorted(configs, key=lambda config: self.estimate_us(problem, device, config))
        tile_of = itemgetter("tile_m", "tile_n", "waves")
        chosen = best_of_each(ranked, tile_of, 4)
        if device.target.has(Feature.ASYNC_COPY):
            alike = (config for config in ranked if tile_of(config) == tile_of(chosen[0]))
            chosen += best_of_each(alike, itemgetter("strip"), 2)[1:]
        else:
            chosen = with_other_sides(ranked, chosen[:3], lambda each: PatchLaunch.of(problem, device, each).resident)
        return with_both_kinds(ranked, chosen, (methodcaller("get", name) for name in _SWITCHES))

    def favourites(self, problem: ConvProblem, device: Device) -> list[Config]:
        space = self.space(problem, device)
        usual = {
            "granules": [count for count in space["granules"] if count <= 2][-1:],
            "strip": space["strip"][:1] if problem.x.is_channels_last else space["strip"][-3:],
            "merge": space["merge"][:1],
            "stages": space["stages"][:1],
            **{name: (0,) for name in _SWITCHES if name in space},
            **usual_order(device),
        }
        parts = usual_tilings({**space, **usual}, layout_of(problem.geometry, 16).written, (128, 256))
        return self._best_in_each(problem, device, parts)

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        g, workspace = problem.geometry, Workspace()
        launch = PatchLaunch.of(problem, device, config)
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
            WALKERS=launch.walkers,
            EARLY_RESIDUAL=bool(launch.residual_registers),
            BUFFER_ELEMENTS=launch.buffer_elements,
        )
        program, operands = Program(_FILE, params), launch.layout.operands
        packed_bytes = launch.packed_elements * problem.dtype.size
        packed = workspace.take(packed_bytes)
        packers = ceil_div(launch.packed_granules, _PACK_THREADS)
        args: list[Arg] = [tensor_arg(operands.image_name), packed, tensor_arg(operands.result_name)]
        args += [tensor_arg(g.w_name), *epilogue_args(problem)]
        pack = Step(program, "pack_weights", (packers,), _PACK_THREADS, [tensor_arg(g.w_name), packed])
        main = Step(program, "patch", (launch.blocks,), launch.tiling.threads, args, launch.lds_bytes)
        return Plan([pack.preparing(packed, packed_bytes), main], workspace.size_bytes)


def _distinct(values: Iterable[int], effect: Callable[[int], int]) -> list[int]:
    """The first value with each effect."""
    firsts: dict[int, int] = {}
    for value in values:
        firsts.setdefault(effect(value), value)
    return list(firsts.values())
