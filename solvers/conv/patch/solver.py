"""Forward and backward data with the input's patch kept in LDS for all taps: dense, grouped and few-channel."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from operator import itemgetter, methodcaller

from hipfind.kernels.build import SOURCE_ROOT, BuildParams, Program
from hipfind.kernels.device import Device
from hipfind.solvers.common.pipeline import Pipeline, PipelineSolver, narrowed, pipeline_space
from hipfind.solvers.common.tile_steps import TileSteps
from hipfind.solvers.common.tiling import best_of_each, flushes, on_cores, tile_sizes, usual_tilings
from hipfind.solvers.conv.gemm_view import dimensions_of, gemm_view, written_geometry
from hipfind.solvers.conv.patch.launch import PatchLaunch
from hipfind.solvers.conv.patch.layout import PatchShape, Side, merge_factor, strip_width
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.plan import ACCESS_BYTES, Plan, Step, Workspace, ceil_div, tensor_arg
from hipfind.solvers.solver import Config, Space, points
from hipfind.solvers.steps import ELEMENT_WISE_STORES
from hipfind.solvers.steps.launches import STATISTICS_FILE

_FILE = SOURCE_ROOT / "conv" / "patch.hip"
_PACK_THREADS = 256
_MOST_TAPS = 512
_MOST_DEPTH_TAPS = 16
_MOST_LAYERS = 9
_SWITCHES = ("walk", "stack")


class ConvPatch(PipelineSolver[ConvProblem]):
    """Forward and backward data on the matrix cores, loading the input once for all of a filter's taps.

    In a config, `strip` and `merge` are upper bounds: on a strip's width, and on a merged group's channels. With
    `stack`, a strip has exactly that width.
    """

    id = "conv_patch"
    version = 2
    operation = "conv"
    files = (_FILE, STATISTICS_FILE)

    def computes(self, problem: ConvProblem) -> bool:
        """Some steps need granules of one column's channels, or enough of those for a config with no zero weights."""
        if problem.step_kinds <= ELEMENT_WISE_STORES:
            return True
        steps, shape = TileSteps(problem), PatchShape(problem.geometry)
        has_channels = not (steps.loads and shape.fold > 1) and not (steps.needs_whole_sums and shape.reduced <= 16)
        return has_channels and steps.are_computed(shape.pixels)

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
        if max(*g.pads, *g.end_pads, *g.strides, *g.dilations) > 2**10:
            return "its pads, strides and dilations are at most 1024"
        return None

    def stands_by(self, version: int, problem: ConvProblem, device: Device) -> bool:
        """Version 1 let fp16 gradients be flushed, and spread infinities over merged groups and folded columns."""
        if version != 1:
            return version == self.version
        g, is_gradient = problem.geometry, problem.direction != "forward"
        spread = merge_factor(g, 32) > 1 or PatchShape(g).fold > 1
        return not (spread or (is_gradient and flushes(device.target, problem.dtype)))

    def space(self, problem: ConvProblem, device: Device) -> Space:
        g, halves = written_geometry(problem), TileSteps(problem).halves
        merges = _distinct((16, 32), lambda most: merge_factor(g, most))
        shapes = [PatchShape(g, most) for most in merges]
        widest, written = shapes[-1], {each.written * halves for each in shapes}
        tiles_n = {size for n in written for size in tile_sizes(n, (16, 32, 64, 96, 128, 160)[halves - 1 :])[-3:]}
        many_granules = (2, 4, 8) if g.filter[1] * g.filter[2] <= 4 else (2, 4)
        granules = _distinct((1, *many_granules), lambda count: min(count, ceil_div(widest.reduced, widest.granule)))
        return {
            "tile_m": (64, 128, 192, 256, 512),
            "tile_n": sorted(tiles_n | {min(*tiles_n, 32)} if widest.layers > 1 else tiles_n),
            "granules": granules[1:] if widest.reduced > 32 and g.filter[1] * g.filter[2] < 25 else granules,
            "strip": _distinct((16, 32, 64, 128), lambda most: strip_width(widest.across.pixels, most)),
            "merge": merges,
            **pipeline_space(device, 3, Pipeline.LOADING_WAVES),
            "waves": (4, 8),
            "waves_n": (1, 2),
            **({"stack": (0, 1)} if widest.layers == 1 and Side(widest.down).halo else {}),
            **({"walk": (0, 1)} if shapes[0].stages_of(granules[-1]) == 1 else {}),
        }

    def _launch(self, problem: ConvProblem, device: Device, config: Config) -> PatchLaunch:
        return PatchLaunch(problem, device, config)

    def shortlist(self, problem: ConvProblem, device: Device) -> list[Config]:
        space = self.space(problem, device)
        usual = narrowed(space, stages=space["stages"][0], waves_n=1)  # all with the switches would take too long
        switched = (config for config in points(usual) if any(map(config.get, _SWITCHES)))
        configs = (*points(narrowed(space, walk=0, stack=0)), *switched)
        return self._listed(problem, device, configs, *(methodcaller("get", name) for name in _SWITCHES))

    def _variants(self, ranked: list[Config]) -> list[Config]:
        tile_of = itemgetter("tile_m", "tile_n", "waves")
        return best_of_each((each for each in ranked if tile_of(each) == tile_of(ranked[0])), itemgetter("strip"), 2)

    def favourites(self, problem: ConvProblem, device: Device) -> list[Config]:
        space = self.space(problem, device)
        usual = {
            **narrowed(space, merge=space["merge"][0], stages=space["stages"][0], walk=0, stack=0),
            "granules": [count for count in space["granules"] if count <= 2][-1:],
            "strip": space["strip"][:1] if problem.x.is_channels_last else space["strip"][-3:],
        }
        parts = usual_tilings(usual, PatchShape(problem.geometry).written, (128, 256))
        return self._best_in_each(problem, device, parts)

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        g, workspace, launch = problem.geometry, Workspace(), PatchLaunch(problem, device, config)
        reach = max(gemm_view(g, False, False).reach, problem.y.span, launch.packed_granules * launch.layout.granule)
        params = BuildParams(
            **launch.layout.build_params,
            **launch.pipeline_params(launch.layout.reduced, reach),
            STATIONARY_BLOCKS=launch.stationary_blocks,
            EARLY_RESIDUAL=bool(launch.residual_registers),
            BUFFER_ELEMENTS=launch.buffer_bytes // problem.dtype.size,
        )
        program, operands = Program(_FILE, params), launch.layout.operands
        packed_bytes = launch.packed_granules * ACCESS_BYTES
        packed = workspace.take(packed_bytes)
        packers = ceil_div(launch.packed_granules, _PACK_THREADS)
        image, result, filter_ = map(tensor_arg, (operands.image_name, operands.result_name, g.w_name))
        step_args, after = launch.steps.arguments(workspace, ceil_div(launch.rows, config["tile_m"]))
        args = [image, packed, result, filter_, *step_args]
        pack = Step(program, "pack_weights", (packers,), _PACK_THREADS, [filter_, packed])
        main = Step(program, "patch", (launch.blocks,), launch.threads, args, launch.lds_bytes)
        return Plan([pack.preparing(packed, packed_bytes), main, *after], workspace.size_bytes)


def _distinct(values: Iterable[int], effect: Callable[[int], int]) -> list[int]:
    """The first value with each effect."""
    firsts: dict[int, int] = {}
    for value in values:
        firsts.setdefault(effect(value), value)
    return list(firsts.values())
