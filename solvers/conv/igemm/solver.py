"""Implicit GEMM: every direction and layout, on the matrix cores wherever they take the type."""

from __future__ import annotations

from itertools import chain
from math import prod
from operator import itemgetter

from hipfind.kernels.build import SOURCE_ROOT, BuildParams, Program
from hipfind.kernels.chips import Feature
from hipfind.kernels.device import Device
from hipfind.kernels.dtypes import DType
from hipfind.kernels.formulas import least, most
from hipfind.kernels.invoker import Arg
from hipfind.solvers.common.pipeline import Pipeline, PipelineSolver, narrowed, pipeline_space
from hipfind.solvers.common.tile_steps import TileSteps
from hipfind.solvers.common.tiling import best_of_each, flushes, on_cores, tile_sizes, usual_tilings
from hipfind.solvers.conv.gemm_view import GemmView, gemm_view, written_geometry
from hipfind.solvers.conv.igemm.launch import IgemmLaunch
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.plan import ACCESS_BYTES, Plan, Step, Workspace, ceil_div, index_type, integers, tensor_arg
from hipfind.solvers.solver import Config, Space, points
from hipfind.solvers.steps.arguments import epilogue_args
from hipfind.solvers.steps.launches import STATISTICS_FILE

_FILE = SOURCE_ROOT / "conv" / "igemm.hip"
_REPACK_FILE = SOURCE_ROOT / "conv" / "repack.hip"
_HELPER_THREADS = 256
_MOST_ROWS = 2**31 - 2**16


class ConvIgemm(PipelineSolver[ConvProblem]):
    """Pipelined implicit GEMM in every direction and layout, on the matrix cores or with fp32 multiply-adds.

    A config's `fill` splits the depth until each compute unit has that many blocks, and 0 never splits it.
    """

    id = "conv_igemm"
    version = 2
    operation = "conv"
    files = (_FILE, _REPACK_FILE, STATISTICS_FILE)
    _in_parts = False

    def computes(self, problem: ConvProblem) -> bool:
        """A dynamic kernel must suit images of any size, down to one pixel."""
        steps = TileSteps(problem)
        return steps.are_computed(steps.images if self.dynamic else self._view(problem, repacked=False).counts["pixel"])

    def reject(self, problem: ConvProblem, device: Device) -> str | None:
        view = self._view(problem, repacked=False)
        reach = (dim.image_length + 2 * abs(dim.origin) + dim.image_step + dim.dilation for dim in view.dimensions)
        if (rows := most(*view.counts.values(), *reach, view.phases, problem.geometry.groups)) > _MOST_ROWS:
            return f"a side of its matrix product has {rows} rows, and the limit is {_MOST_ROWS}"
        return None

    def stands_by(self, version: int, problem: ConvProblem, device: Device) -> bool:
        """Version 1 let fp16 gradients be flushed."""
        is_gradient = problem.direction != "forward"
        return version == self.version or (version == 1 and not (is_gradient and flushes(device.target, problem.dtype)))

    def space(self, problem: ConvProblem, device: Device) -> Space:
        view = self._view(problem, repacked=False)
        cores = on_cores(device.target, problem.dtype, problem.math == "tf32" or self._in_parts)
        steps = TileSteps(problem)
        rows, columns = view.counts[view.first_axis], view.counts["channel"] * steps.halves
        tiles_m = (64, 128, 256) if self.dynamic else tile_sizes(rows, (64, 128, 192, 256))
        tiles_n = tile_sizes(
            columns, ((16, 32, 64, 96, 128, 160, 256) if cores else (16, 32, 64, 128))[steps.halves - 1 :]
        )
        few_tiles = self.dynamic or rows * columns < 2**15 * device.compute_units
        return {
            "tile_m": tiles_m,
            "tile_n": tiles_n[-4:],
            "tile_k": (32, 64) if problem.dtype.size == 2 else (16, 32),
            **pipeline_space(device, 4, Pipeline.DIRECT_LOADS if cores and not self.dynamic else Pipeline.ONE_TILE),
            "waves": (4, 8),
            "waves_n": (1, 2),
            "fill": (0, 1, 2, 3, 4) if few_tiles and not steps.needs_whole_sums else (0,),
            "repack": (0, 1) if self._repacking_helps(problem, device) else (0,),
        }

    def shortlist(self, problem: ConvProblem, device: Device) -> list[Config]:
        """If the filter can be read as it lies by gathering the image's taps, both ways are tried."""
        trades = [itemgetter("repack")] * self._view(problem, repacked=False).channels_outer
        return self._listed(problem, device, points(narrowed(self.space(problem, device))), *trades)

    def _variants(self, ranked: list[Config]) -> list[Config]:
        return best_of_each(ranked, lambda config: config["stages"] > 2, 2)

    def favourites(self, problem: ConvProblem, device: Device) -> list[Config]:
        view, space = self._view(problem, repacked=False), self.space(problem, device)
        stages = ceil_div(view.counts[view.depth_axis], space["tile_k"][-1] * view.phases)
        depth = {"tile_k": space["tile_k"][stages >= 3], "repack": space["repack"][-1]}
        buffers = 3 if stages >= 2 and 3 in space["stages"] else space["stages"][0]
        usual = {**narrowed(space, **depth, stages=buffers), "fill": space["fill"][:4]}
        return self._best_in_each(problem, device, usual_tilings(usual, view.counts["channel"], (128, 64)))

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        launch = self._launch(problem, device, config)
        view, workspace, steps = launch.view, Workspace(), []
        filter_: Arg = tensor_arg(view.geometry.w_name)
        if view.repacked:
            size_bytes = view.repacked_elements * problem.dtype.size
            filter_ = packed = workspace.take(size_bytes)
            steps.append(_repack(view, packed).preparing(packed, size_bytes))
        result = tensor_arg(view.operands.result_name)
        b, out = (result, filter_) if view.weight_gradient else (filter_, result)

        strides = (*chain(*view.strides.values()), view.out_row_stride)
        shape = (
            [integers(DType.INT32, *view.sizes), integers(index_type(launch.reach), *strides)] if self.dynamic else []
        )
        program = Program(_FILE, BuildParams(**launch.build_params, STRIDES=() if self.dynamic else strides))
        # A dynamic config has the same launches at every size. With one split, the second does nothing.
        may_split = config["fill"] > 0 if self.dynamic else launch.splits > 1
        is_split = least(1, launch.splits - 1)
        sums = workspace.take(most(ACCESS_BYTES, is_split * launch.partial_bytes)) if may_split else out
        step_args, after = launch.steps.arguments(workspace, launch.row_tiles)
        args = [tensor_arg(view.operands.image_name), b, out, sums, *shape, *step_args]
        steps.append(Step(program, "igemm", (launch.blocks, launch.splits), launch.threads, args, launch.lds_bytes))
        if may_split:
            teams = least(32, 1 << (ceil_div(launch.splits, 8) - 1).bit_length())
            parts = ceil_div(config["tile_m"] * config["tile_n"] // 4 * teams, _HELPER_THREADS)
            counts = (integers(DType.INT32, launch.splits), integers(DType.INT32, teams))
            args = [sums, out, *counts, *shape, *epilogue_args(problem)]
            blocks = (most(1, is_split * launch.tiles), most(1, is_split * parts))
            steps.append(Step(program, "sum_splits", blocks, _HELPER_THREADS, args))
        return Plan(steps + after, workspace.size_bytes)

    def _view(self, problem: ConvProblem, repacked: bool) -> GemmView:
        return gemm_view(written_geometry(problem), self.dynamic, repacked, bool(TileSteps(problem).loads))

    def _launch(self, problem: ConvProblem, device: Device, config: Config) -> IgemmLaunch:
        return IgemmLaunch(problem, device, config, self._view(problem, bool(config["repack"])), self._in_parts)

    def _repacking_helps(self, problem: ConvProblem, device: Device) -> bool:
        view = self._view(problem, repacked=False)
        if view.weight_gradient or TileSteps(problem).glu:
            return False
        # A filter that is contiguous along N costs nothing extra only where it is copied whole, and read transposed.
        reads_either = device.target.has(Feature.ASYNC_COPY) and problem.math != "tf32" and not self._in_parts
        is_gathered = view.b.gathered or (view.channels_outer and view.a.gathered)
        transposes = view.b.axis == "channel" and not reads_either
        return is_gathered or transposes or view.b.width < self._view(problem, repacked=True).b.width


class ConvIgemm3xTf32(ConvIgemm):
    """Implicit GEMM in exact fp32 on matrix cores that have only TF32, as three products of the floats' two parts."""

    id = "conv_igemm_3xtf32"
    _in_parts = True

    def reject(self, problem: ConvProblem, device: Device) -> str | None:
        if problem.dtype != DType.FP32 or problem.math != "exact":
            return "it computes exact fp32 only"
        if not device.target.has(Feature.MATRIX_TF32) or device.target.has(Feature.MATRIX_FP32):
            return "it needs matrix cores that have TF32 and lack fp32"
        return super().reject(problem, device)


class ConvIgemmDynamic(ConvIgemm):
    """Implicit GEMM with the shape as arguments, so that a new shape compiles nothing."""

    id = "conv_igemm_dynamic"
    dynamic = True

    def space(self, problem: ConvProblem, device: Device) -> Space:
        space = super().space(problem, device)
        shared = (tile_n for _, tile_n in self._shared_tiles(problem))
        return {**space, "tile_n": tuple(sorted({*space["tile_n"], *shared}))}

    def _shared_tiles(self, problem: ConvProblem) -> list[tuple[int, int]]:
        """Three tiles serve every channel count, so that layers and models share their binaries."""
        channels = self._view(problem, repacked=False).counts["channel"] * TileSteps(problem).halves
        return [(128, 128 if channels > 64 else 64 if channels > 32 else 32), (64, 64)]

    def favourites(self, problem: ConvProblem, device: Device) -> list[Config]:
        return self.shortlist(problem, device)

    def can_run(self, problem: ConvProblem, device: Device, config: Config) -> bool:
        """Any `fill` is right, even where it splits no further than a lower one."""
        return self.accepts(problem, device, {**config, "fill": 0})

    def shortlist(self, problem: ConvProblem, device: Device) -> list[Config]:
        """A large tile and a small one. Only `fill`, which needs no compile, depends on the image's size."""
        space, cores = self.space(problem, device), on_cores(device.target, problem.dtype, problem.math == "tf32")
        view = self._view(problem, repacked=bool(space["repack"][-1]))
        # Deep stages pay where loads bypass the registers, and the product has enough of them.
        deep = cores and device.target.has(Feature.ASYNC_COPY) and not (view.a.gathered or view.b.gathered)
        deep &= view.weight_gradient or view.counts[view.depth_axis] >= 3 * space["tile_k"][-1]
        stages = 3 if 3 in space["stages"] else space["stages"][0]
        fixed = {"tile_k": space["tile_k"][deep], "stages": stages, "repack": space["repack"][-1]}
        fixed |= {"by_die": 1} if "by_die" in space else {}
        chosen: list[Config] = []
        for tile_m, tile_n in self._shared_tiles(problem):
            # The counts of waves to try: in all, and along tile_n.
            first = (8, 2) if not cores else (8, 1) if deep and tile_m > 64 else (4, 1)
            tiles = (
                {**fixed, "tile_m": tile_m, "tile_n": tile_n, "waves": waves, "waves_n": waves_n, "fill": 0}
                for waves, waves_n in (first, (8, 2), (8, 1), (4, 1))
            )
            if tile := next((each for each in tiles if self.prune(problem, device, each) is None), None):
                chosen += self._ranked(problem, device, ({**tile, "fill": fill} for fill in space["fill"]))[:1]
        return chosen


def _repack(view: GemmView, packed: Arg) -> Step:
    g, operands = view.geometry, view.operands
    lengths = integers(DType.INT32, operands.channels, operands.reduced, view.radix, *g.filter)
    args = [tensor_arg(g.w_name), packed, lengths, integers(DType.INT64, *operands.filter)]
    blocks = prod((g.groups, ceil_div(operands.channels, 16), ceil_div(view.radix, 16)))
    return Step(Program(_REPACK_FILE, BuildParams(T=g.x.dtype)), "repack", (blocks,), _HELPER_THREADS, args)
