"""Implicit GEMM: every direction and layout, on the matrix cores wherever they take the type."""

from __future__ import annotations

from itertools import chain
from math import gcd, prod

from hipfind.kernels.build import SOURCE_ROOT, BuildParams, Program
from hipfind.kernels.chips import Feature
from hipfind.kernels.device import Device
from hipfind.kernels.dtypes import DType
from hipfind.kernels.formulas import cached_unless_traced, least, most
from hipfind.kernels.invoker import Arg
from hipfind.solvers.common.pipeline import Pipeline, PipelineSolver, narrowed, pipeline_space
from hipfind.solvers.common.tile_steps import TileSteps
from hipfind.solvers.common.tiling import flushes, has_groups, on_cores, tile_sizes, usual_tilings
from hipfind.solvers.conv.gemm_view import GemmView, Role, gemm_view, written_geometry
from hipfind.solvers.conv.igemm.launch import IgemmLaunch
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.plan import ACCESS_BYTES, Plan, Step, Workspace, ceil_div, divisor, integers, tensor_arg
from hipfind.solvers.solver import Config, Space, points
from hipfind.solvers.steps.arguments import epilogue_args
from hipfind.solvers.steps.launches import STATISTICS_FILE

_FILE = SOURCE_ROOT / "conv" / "igemm.hip"
_REPACK_FILE = SOURCE_ROOT / "conv" / "repack.hip"
_HELPER_THREADS = 256
_MOST_ROWS = 2**31 - 2**16
_FILTER, _IMAGES_TOO = 1, 2
"""The values of `repack` that copy operands, so that those can be loaded in runs of channels."""
_LEAST_READS = 3
"""Of each element, for a dynamic kernel to copy an image. A static one tries both ways."""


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
        return steps.are_computed(steps.images if self.dynamic else self._view(problem).counts["pixel"])

    def reject(self, problem: ConvProblem, device: Device) -> str | None:
        view = self._view(problem)
        reach = (dim.image_length + 2 * abs(dim.origin) + dim.image_step + dim.dilation for dim in view.dimensions)
        if (rows := most(*view.counts.values(), *reach, view.phases, problem.geometry.groups)) > _MOST_ROWS:
            return f"a side of its matrix product has {rows} rows, and the limit is {_MOST_ROWS}"
        return None

    def stands_by(self, version: int, problem: ConvProblem, device: Device) -> bool:
        """Version 1 let fp16 gradients be flushed."""
        is_gradient = problem.direction != "forward"
        return version == self.version or (version == 1 and not (is_gradient and flushes(device.target, problem.dtype)))

    def space(self, problem: ConvProblem, device: Device) -> Space:
        view = self._view(problem)
        cores = on_cores(device.target, problem.dtype, problem.math == "tf32" or self._in_parts)
        steps = TileSteps(problem)
        rows, columns = view.counts[view.first_axis], view.counts["channel"] * steps.halves
        tiles_m = (64, 128, 256) if self.dynamic else tile_sizes(rows, (64, 128, 192, 256))
        widths = (16, 32, 64, 96, 128, 160, 256) if cores else (16, 32, 64, 128)
        few_tiles = self.dynamic or rows * columns < 2**15 * device.compute_units
        is_tuned = cores and not self.dynamic
        # Only grouped products have the registers for wide tiles, and are so fast that four stages hide no latency.
        is_grouped = is_tuned and has_groups(device.target) and not self._in_parts
        exact = [size for size in (192, 224) if is_grouped and columns % size == 0 and columns % 256]
        shared = [tile_n for _, tile_n in _shared_tiles(columns) if self.dynamic]
        deepest = 6 if is_grouped else 4
        return {
            "tile_m": tiles_m,
            "tile_n": tuple(sorted({*tile_sizes(columns, widths[steps.halves - 1 :])[-4:], *exact, *shared})),
            "tile_k": (32, 64) if problem.dtype.size == 2 else (16, 32),
            **pipeline_space(device, deepest, Pipeline.DIRECT_LOADS if is_tuned else Pipeline.ONE_TILE),
            "waves": (4, 8),
            "waves_n": (1, 2),
            "fill": (0, 1, 2, 3, 4) if few_tiles and not steps.needs_whole_sums else (0,),
            "repack": tuple(self._repacked(problem, device)),
        }

    def shortlist(self, problem: ConvProblem, device: Device) -> list[Config]:
        """Where the image is not loaded as it lies, it is tried with all copies and with fewer."""
        space, a = self.space(problem, device), self._view(problem).a
        trades = [lambda config: config["repack"] == space["repack"][-1]] if a.gathered or a.shifted else []
        return self._listed(problem, device, points(narrowed(space)), *trades)

    def _variants(self, ranked: list[Config]) -> list[Config]:
        """Three or four buffers win most problems, whatever the model expects."""
        return [config for config in ranked if config["stages"] in (3, 4)][:1]

    def favourites(self, problem: ConvProblem, device: Device) -> list[Config]:
        view, space = self._view(problem), self.space(problem, device)
        stages = ceil_div(view.counts[view.depth_axis], space["tile_k"][-1] * view.phases)
        buffers = 3 if stages >= 2 and 3 in space["stages"] else space["stages"][0]
        depth = {"tile_k": space["tile_k"][stages >= 3], "repack": int(_FILTER in space["repack"])}
        usual = {**narrowed(space, **depth, stages=buffers), "fill": space["fill"][:4]}
        return self._best_in_each(problem, device, usual_tilings(usual, view.counts["channel"], (128, 64)))

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        launch = self._launch(problem, device, config)
        view, workspace, steps = launch.view, Workspace(), []
        names = {"image": view.operands.image_name, "filter": view.geometry.w_name, "result": view.operands.result_name}
        places: dict[str, Arg] = {role: tensor_arg(name) for role, name in names.items()}
        for role in view.repacked:
            packed = workspace.take(size_bytes := prod(view.packed_lengths[role]) * problem.dtype.size)
            step, places[role] = _repack(view, role, places[role], packed), packed
            steps.append(step.preparing(packed, size_bytes) if role == "filter" else step)
        out = places[view.out_role]

        program, shape = Program(_FILE, BuildParams(**launch.build_params)), launch.shape_args
        # A dynamic config has the same launches at every size. With one split, the second does nothing.
        may_split = config["fill"] > 0 if self.dynamic else launch.splits > 1
        is_split = least(1, launch.splits - 1)
        sums = workspace.take(most(ACCESS_BYTES, is_split * launch.partial_bytes)) if may_split else out
        step_args, after = launch.steps.arguments(workspace, launch.row_tiles)
        args = [places["image"], places[view.b_role], out, sums, *shape, *step_args]
        steps.append(Step(program, "igemm", (launch.blocks, launch.splits), launch.threads, args, launch.lds_bytes))
        if may_split:
            teams = least(32, 1 << (ceil_div(launch.splits, 8) - 1).bit_length())
            parts = ceil_div(config["tile_m"] * config["tile_n"] // 4 * teams, _HELPER_THREADS)
            counts = (integers(DType.INT32, launch.splits), integers(DType.INT32, teams))
            args = [sums, out, *counts, *shape, *epilogue_args(problem)]
            blocks = (most(1, is_split * launch.tiles), most(1, is_split * parts))
            steps.append(Step(program, "sum_splits", blocks, _HELPER_THREADS, args))
        return Plan(steps + after, workspace.size_bytes)

    def _view(self, problem: ConvProblem, repacked: tuple[Role, ...] = ()) -> GemmView:
        return gemm_view(written_geometry(problem), self.dynamic, bool(TileSteps(problem).loads), repacked)

    def _launch(self, problem: ConvProblem, device: Device, config: Config) -> IgemmLaunch:
        repacked = self._repacked(problem, device)[config["repack"]] if config["repack"] else ()
        return IgemmLaunch(problem, device, config, self._view(problem, repacked), self._in_parts)

    @cached_unless_traced
    def _repacked(self, problem: ConvProblem, device: Device) -> dict[int, tuple[Role, ...]]:
        """The values of `repack` that can help, each with the operands that it copies."""
        view, in_tf32 = self._view(problem), problem.math == "tf32" or self._in_parts
        choices: dict[int, tuple[Role, ...]] = {0: ()}
        if not (view.weight_gradient or TileSteps(problem).glu):
            # A filter that is contiguous along N is free only where it is copied whole, and read transposed.
            transposes = view.b.axis == "channel" and (in_tf32 or not device.target.has(Feature.ASYNC_COPY))
            is_gathered = view.b.gathered or (view.channels_outer and view.a.gathered)
            if is_gathered or transposes or view.b.width < self._view(problem, ("filter",)).b.width:
                choices[_FILTER] = ("filter",)
        images: tuple[Role, ...] = ("image",) if view.a.gathered or view.a.shifted else ()
        images += ("result",) if view.weight_gradient and view.b.gathered else ()
        copied = self._view(problem, images).a
        if images and on_cores(device.target, problem.dtype, in_tf32) and copied.width > 2 and not copied.gathered:
            choices[_IMAGES_TOO] = choices.get(_FILTER, ()) + images
        rows = {role: prod(view.packed_lengths[role][:-1]) for roles in choices.values() for role in roles}
        return {value: roles for value, roles in choices.items() if all(rows[role] <= _MOST_ROWS for role in roles)}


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

    def favourites(self, problem: ConvProblem, device: Device) -> list[Config]:
        return self.shortlist(problem, device)

    def can_run(self, problem: ConvProblem, device: Device, config: Config) -> bool:
        """Any `fill` is right, even where it splits no further than a lower one."""
        return self.accepts(problem, device, {**config, "fill": 0})

    def shortlist(self, problem: ConvProblem, device: Device) -> list[Config]:
        """A large tile and a small one. Only `fill`, which needs no compile, depends on the image's size.

        Where the small tile wins for lack of pixels, a launch more would cost most, so it then copies no image.
        """
        space, cores = self.space(problem, device), on_cores(device.target, problem.dtype, problem.math == "tf32")
        g = problem.geometry
        is_reread = g.taps >= _LEAST_READS * prod(g.strides)
        chosen: list[Config] = []
        for tile_m, tile_n in _shared_tiles(self._view(problem).counts["channel"] * TileSteps(problem).halves):
            copies = is_reread and (tile_m > 64 or g.direction == "backward_weights")
            repack = max(each for each in space["repack"] if each < _IMAGES_TOO or copies)
            view = self._view(problem, self._repacked(problem, device)[repack])
            # Deep stages pay where loads bypass the registers, and the product has enough of them.
            deep = cores and device.target.has(Feature.ASYNC_COPY) and not (view.a.gathered or view.b.gathered)
            deep &= view.weight_gradient or view.counts[view.depth_axis] >= 3 * space["tile_k"][-1]
            fixed = {"tile_m": tile_m, "tile_n": tile_n, "tile_k": space["tile_k"][deep], "repack": repack}
            fixed["stages"] = 3 if 3 in space["stages"] else space["stages"][0]
            # The counts of waves to try: in all, and along tile_n.
            first = (8, 2) if not cores else (8, 1) if deep and tile_m > 64 else (4, 1)
            counts = (first, (8, 2), (8, 1), (4, 1))
            parts = (narrowed(space, **fixed, waves=waves, waves_n=waves_n) for waves, waves_n in counts)
            chosen += self._best_in_each(problem, device, parts)[:1]
        return chosen


def _shared_tiles(columns: int) -> list[tuple[int, int]]:
    """Three dynamic tiles serve every channel count, so that layers and models share their binaries."""
    return [(128, 128 if columns > 64 else 64 if columns > 32 else 32), (64, 64)]


def _repack(view: GemmView, role: Role, source: Arg, packed: Arg) -> Step:
    lengths, strides, dtype = view.packed_lengths[role], getattr(view.operands, role), view.geometry.x.dtype
    rows, padded = prod(lengths[:-1]), lengths[-1]
    digits = sorted((step, prod(lengths[i + 1 :]), lengths[i]) for i, step in enumerate(strides[:2] + strides[3:]))
    source_strides, packed_strides, radices = zip(*digits, strict=True)
    channels = padded if role == "result" else view.operands.reduced
    sizes = integers(DType.INT32, rows, channels, padded, *chain(*map(divisor, radices)))
    args = [source, packed, sizes, integers(DType.INT64, strides.channel, *source_strides, *packed_strides)]
    width = gcd(padded, ACCESS_BYTES // dtype.size)
    runs = 4 if width * dtype.size == ACCESS_BYTES else 1  # narrow runs mostly mean few channels
    blocks = ceil_div(rows, _HELPER_THREADS // runs) * ceil_div(padded, runs * width)
    program = Program(_REPACK_FILE, BuildParams(T=dtype, WIDTH=width, RUNS=runs))
    return Step(program, "repack", (blocks,), _HELPER_THREADS, args)
