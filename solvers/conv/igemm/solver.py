"""Implicit GEMM: every direction and layout, on the matrix cores wherever they take the type."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from math import prod

from hipfind.kernels.build import SOURCE_ROOT, BuildParams, BuildValue, Program
from hipfind.kernels.chips import SIMDS_PER_CU, Feature
from hipfind.kernels.device import Device
from hipfind.kernels.dtypes import DType
from hipfind.kernels.formulas import least, most
from hipfind.kernels.invoker import Arg
from hipfind.solvers.common.tiling import (
    StageLoad,
    Tiling,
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
    with_other_sides,
)
from hipfind.solvers.conv.epilogue import epilogue_args, epilogue_params
from hipfind.solvers.conv.gemm_view import Access, GemmView, Role, gemm_view, is_buffered
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.plan import ACCESS_BYTES, Plan, Step, Workspace, ceil_div, integers, round_up, tensor_arg
from hipfind.solvers.solver import Config, Solver, Space

_FILE = SOURCE_ROOT / "conv" / "igemm.hip"
_REPACK_FILE = SOURCE_ROOT / "conv" / "repack.hip"
_HELPER_THREADS = 256
_MOST_LINES = 2**31 - 2**16
_LEAST_STAGES_PER_SPLIT = 4
_DYNAMIC_ADDRESS_CYCLES = 31
_TURNED_ADDRESSES = 12
"""Registers for a tile that is transposed on its way into LDS, whose addresses there differ by more than a constant."""


class ConvIgemm(Solver[ConvProblem]):
    """Pipelined implicit GEMM in every direction and layout, on the matrix cores or with fp32 multiply-adds.

    A config's `fill` splits the depth until each compute unit has that many blocks, and 0 never splits it.
    """

    id = "conv_igemm"
    version = 2
    operation = "conv"
    files = (_FILE, _REPACK_FILE)
    takes_fused = True
    _in_parts = False

    def reject(self, problem: ConvProblem, device: Device) -> str | None:
        view = self._view(problem, repacked=False)
        reach = (dim.image_length + 2 * abs(dim.origin) + dim.image_step + dim.dilation for dim in view.dimensions)
        if (lines := most(*view.counts.values(), *reach, view.phases, problem.geometry.groups)) > _MOST_LINES:
            return f"a side of its matrix product has {lines} lines, and the limit is {_MOST_LINES}"
        return None

    def stands_by(self, version: int, problem: ConvProblem, device: Device) -> bool:
        """Version 1 let fp16 gradients be flushed."""
        is_gradient = problem.direction != "forward"
        return version == self.version or (version == 1 and not (is_gradient and flushes(device.target, problem.dtype)))

    def space(self, problem: ConvProblem, device: Device) -> Space:
        view = self._view(problem, repacked=False)
        cores, lines = self._in_parts or _on_cores(problem, device), view.counts[view.first_axis]
        tiles_m = (64, 128, 256) if self.dynamic else line_tiles(lines, (64, 128, 192, 256))
        tiles_n = line_tiles(view.counts["channel"], (16, 32, 64, 96, 128, 160, 256) if cores else (16, 32, 64, 128))
        few_tiles = self.dynamic or lines * view.counts["channel"] < 2**15 * device.compute_units
        return {
            "tile_m": tiles_m,
            "tile_n": tiles_n[-4:],
            "tile_k": (32, 64) if problem.dtype.size == 2 else (16, 32),
            **pipeline_space(device, 4),
            "waves": (4, 8),
            "waves_n": (1, 2),
            "fill": (0, 1, 2, 3, 4) if few_tiles else (0,),
            "repack": (0, 1) if self._repacking_helps(problem, device) else (0,),
        }

    def prune(self, problem: ConvProblem, device: Device, config: Config) -> str | None:
        launch = self._launch(problem, device, config)
        if reason := launch.tiling.misfit(launch.load_registers, launch.lds_bytes):
            return reason
        if config["fill"] and (
            config["fill"] > launch.resident or launch.splits == launch.splits_at(config["fill"] - 1)
        ):
            return "it splits the depth no further than a lower fill"
        if not self.dynamic and config["stages"] > launch.stages + device.target.has(Feature.ASYNC_COPY):
            return "the pipeline is deeper than the product"
        return None

    def estimate_us(self, problem: ConvProblem, device: Device, config: Config) -> float:
        launch = self._launch(problem, device, config)
        blocks, stages = launch.tiles * launch.splits, launch.stages / launch.splits
        busy_us = launch.tiling.time_us(device, blocks, launch.resident, stages, config, launch.load)
        total_us = overlapped_us(device, busy_us, problem.moved_bytes)
        if launch.splits > 1:
            total_us += helper_us(device, launch.partial_bytes)
        if config["repack"]:
            total_us += helper_us(device, 4 * launch.view.repacked_elements)
        return total_us

    def shortlist(self, problem: ConvProblem, device: Device) -> list[Config]:
        configs = self._configs_in(problem, device, {**self.space(problem, device), **usual_order(device)})
        ranked = sorted(configs, key=lambda config: self.estimate_us(problem, device, config))
        tiles = best_of_each(ranked, lambda config: (config["tile_m"], config["tile_n"], config["waves"]), 4)
        if not device.target.has(Feature.ASYNC_COPY):
            return with_other_sides(ranked, tiles[:3], lambda config: self._launch(problem, device, config).resident)
        depths = best_of_each(ranked, lambda config: config["stages"] > 2, 2)
        return tiles + [config for config in depths if config not in tiles]

    def favourites(self, problem: ConvProblem, device: Device) -> list[Config]:
        view, space = self._view(problem, repacked=False), self.space(problem, device)
        stages = ceil_div(view.counts[view.depth_axis], space["tile_k"][-1] * view.phases)
        usual = {
            "tile_k": (space["tile_k"][stages >= 3],),
            "stages": (3 if stages >= 2 and 3 in space["stages"] else space["stages"][0],),
            **usual_order(device),
            "fill": space["fill"][:4],
            "repack": space["repack"][-1:],
        }
        parts = usual_tilings({**space, **usual}, view.counts["channel"], (128, 64))
        return self._best_in_each(problem, device, parts)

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

        strides = tuple(chain(*view.strides.values()))
        shape = [integers(DType.INT32, *view.sizes), integers(view.index, *strides)] if self.dynamic else []
        static: dict[str, BuildValue] = {} if self.dynamic else {"SIZES": view.sizes, "STRIDES": strides}
        program = Program(_FILE, BuildParams(**launch.build_params, **static, **epilogue_params(problem)))
        # A dynamic config has the same launches at every size. With one split, the second does nothing.
        may_split = config["fill"] > 0 if self.dynamic else launch.splits > 1
        is_split = least(1, launch.splits - 1)
        sums = workspace.take(most(ACCESS_BYTES, is_split * launch.partial_bytes)) if may_split else out
        targets = [out, sums] if self.dynamic else [sums]
        args = [tensor_arg(view.operands.image_name), b, *targets, *shape, *epilogue_args(problem)]
        steps.append(
            Step(program, "igemm", (launch.tiles, launch.splits), launch.tiling.threads, args, launch.lds_bytes)
        )
        if may_split:
            teams = least(32, 1 << (ceil_div(launch.splits, 8) - 1).bit_length())
            parts = ceil_div(config["tile_m"] * config["tile_n"] // 4 * teams, _HELPER_THREADS)
            counts = (integers(DType.INT32, launch.splits), integers(DType.INT32, teams))
            args = [sums, out, *counts, *shape, *epilogue_args(problem)]
            blocks = (most(1, is_split * launch.tiles), most(1, is_split * parts))
            steps.append(Step(program, "sum_splits", blocks, _HELPER_THREADS, args))
        return Plan(steps, workspace.size_bytes)

    def _view(self, problem: ConvProblem, repacked: bool) -> GemmView:
        return gemm_view(problem.geometry, self.dynamic, repacked)

    def _launch(self, problem: ConvProblem, device: Device, config: Config) -> _IgemmLaunch:
        view, tf32 = self._view(problem, bool(config["repack"])), problem.math == "tf32" or self._in_parts
        return _IgemmLaunch(view, device, config, tf32, self._in_parts, problem.direction != "forward")

    def _repacking_helps(self, problem: ConvProblem, device: Device) -> bool:
        view = self._view(problem, repacked=False)
        if view.weight_gradient:
            return False
        # A filter that is contiguous along its lines costs nothing extra only where a fragment's read transposes.
        reads_either = device.target.has(Feature.TRANSPOSING_READ) and problem.math != "tf32" and not self._in_parts
        transposes = view.b.axis == "channel" and not reads_either
        return view.b.gathered or transposes or view.b.width < self._view(problem, repacked=True).b.width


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
        channels = self._view(problem, repacked=False).counts["channel"]
        return (
            [(128, 128), (64, 64)]
            if channels > 64
            else [(128, 64), (64, 64)]
            if channels > 32
            else [(128, 32), (64, 64)]
        )

    def favourites(self, problem: ConvProblem, device: Device) -> list[Config]:
        return self.shortlist(problem, device)

    def can_run(self, problem: ConvProblem, device: Device, config: Config) -> bool:
        """Any `fill` is right, even where it splits no further than a lower one."""
        return self.accepts(problem, device, {**config, "fill": 0})

    def shortlist(self, problem: ConvProblem, device: Device) -> list[Config]:
        """A large tile and a small one. Only `fill`, which needs no compile, depends on the image's size."""
        space, cores = self.space(problem, device), _on_cores(problem, device)
        view = self._view(problem, repacked=bool(space["repack"][-1]))
        # Deep stages pay where loads bypass the registers, and the product has enough of them.
        deep = cores and device.target.has(Feature.ASYNC_COPY) and not (view.a.gathered or view.b.gathered)
        deep &= view.weight_gradient or view.counts[view.depth_axis] >= 3 * space["tile_k"][-1]
        stages = 3 if 3 in space["stages"] else space["stages"][0]
        fixed = {"tile_k": space["tile_k"][deep], "stages": stages, "repack": space["repack"][-1]}
        fixed |= {name: values[0] for name, values in usual_order(device).items()}
        chosen: list[Config] = []
        for tile_m, tile_n in self._shared_tiles(problem):
            # The counts of waves to try: in all, and along tile_n.
            first = (8, 2) if not cores else (8, 1) if deep and tile_m > 64 else (4, 1)
            tiles = (
                {**fixed, "tile_m": tile_m, "tile_n": tile_n, "waves": waves, "waves_n": waves_n, "fill": 0}
                for waves, waves_n in (first, (8, 2), (8, 1), (4, 1))
            )
            if tile := next((each for each in tiles if self.prune(problem, device, each) is None), None):
                fills = [{**tile, "fill": fill} for fill in space["fill"]]
                fills = [each for each in fills if self.prune(problem, device, each) is None]
                chosen.append(min(fills, key=lambda each: self.estimate_us(problem, device, each)))
        return chosen


@dataclass(frozen=True)
class _IgemmLaunch:
    """The main kernel under one config."""

    view: GemmView
    device: Device
    config: Config
    tf32: bool
    in_parts: bool
    gradient: bool

    @cached_property
    def tiling(self) -> Tiling:
        view, target = self.view, self.device.target
        options = {"tf32": self.tf32, "in_parts": self.in_parts, "second_line_major": view.b.axis != view.depth_axis}
        return Tiling.of(target, view.geometry.x.dtype, self.config, 1, gradient=self.gradient, **options)

    @cached_property
    def tiles(self) -> int:
        view = self.view
        across = ceil_div(view.counts["channel"], self.config["tile_n"])
        return (
            ceil_div(view.counts[view.first_axis], self.config["tile_m"]) * across * view.geometry.groups * view.phases
        )

    @property
    def stages(self) -> int:
        """Of the whole depth, in an average phase."""
        return ceil_div(self.view.counts[self.view.depth_axis], self.config["tile_k"] * self.view.phases)

    def splits_at(self, fill: int) -> int:
        return most(1, least(fill * self.device.compute_units // self.tiles, self.stages // _LEAST_STAGES_PER_SPLIT))

    @cached_property
    def splits(self) -> int:
        return self.splits_at(self.config["fill"])

    @property
    def partial_bytes(self) -> int:
        return self.tiles * self.splits * self.config["tile_m"] * self.config["tile_n"] * DType.FP32.size

    @property
    def _operands(self) -> tuple[tuple[Access, int], ...]:
        """Each one's access, and its elements in a stage."""
        depth = self.config["tile_k"]
        return (self.view.a, self.config["tile_m"] * depth), (self.view.b, self.config["tile_n"] * depth)

    def _is_turned(self, access: Access) -> bool:
        """Whether the operand is transposed in registers on its way into LDS."""
        reads_either = self.device.target.has(Feature.TRANSPOSING_READ) or self.tiling.dtype.size > 2
        return access.axis != self.view.depth_axis and self.tiling.on_cores and not reads_either

    @property
    def _is_padded(self) -> bool:
        """Whether the tiles in LDS are those for AMD's vector units."""
        return not self.tiling.on_cores and self.device.target.has(Feature.BUFFER_LOAD)

    @property
    def _has_one_tap_stages(self) -> bool:
        """Whether a dynamic kernel is told that all lanes share a stage's tap, which AMD's scalar unit then finds.

        It costs a binary more, so fp32, whose products take far longer than its addresses, and 1x1 filters do without.
        """
        view = self.view
        gains = view.dynamic and not view.weight_gradient and self.tiling.dtype.size == 2 and view.geometry.taps > 1
        is_whole = view.operands.reduced % self.config["tile_k"] == 0
        return gains and is_whole and self.device.target.has(Feature.BUFFER_LOAD)

    @property
    def load(self) -> StageLoad:
        # A narrow copy costs as much as a wide one, and a gather whose lanes lie apart several times a close one.
        copied = sum(count // access.width * ACCESS_BYTES for access, count in self._operands if not access.gathered)
        costs = (1, 1 if self.view.weight_gradient else 8)
        gathered = (
            count * cost for (access, count), cost in zip(self._operands, costs, strict=True) if access.gathered
        )
        address_cycles = _DYNAMIC_ADDRESS_CYCLES * self.view.dynamic
        if self.config["stages"] > 1:  # the buffer's start is added to each address in every pass
            turned = sum(self._is_turned(access) for access, _ in self._operands)
            address_cycles += turned * _TURNED_ADDRESSES // SIMDS_PER_CU
        return StageLoad(self.config["tile_k"], copied, sum(gathered), address_cycles)

    @cached_property
    def load_registers(self) -> int:
        total = 24 if self.view.dynamic else 0
        for access, count in self._operands:
            runs = ceil_div(count, access.width * self.tiling.threads)
            if self._is_turned(access):
                runs = round_up(runs, 2)
                total += _TURNED_ADDRESSES
            waits_in_registers = not self.device.target.has(Feature.ASYNC_COPY)
            held = access.width if access.gathered else ceil_div(access.width * self.tiling.dtype.size, 4)
            total += runs * (2 + self.view.dynamic + (held if access.gathered or waits_in_registers else 0))
        return total

    @cached_property
    def lds_bytes(self) -> int:
        buffers = (
            self.config["stages"]
            if self.view.dynamic or self.view.phases > 1
            else min(self.config["stages"], self.stages)
        )
        lines = sum(count for access, count in self._operands if access.axis == self.view.depth_axis)
        padding = self._is_padded * lines // self.config["tile_k"] * ACCESS_BYTES
        tiles = buffers * (sum(count for _, count in self._operands) * self.tiling.dtype.size + padding)
        return max(tiles, self.tiling.strip_bytes(self.view.out.axis == self.view.first_axis))

    @cached_property
    def resident(self) -> int:
        return self.tiling.resident(self.load_registers, self.lds_bytes)

    @property
    def build_params(self) -> dict[str, BuildValue]:
        view = self.view
        params: dict[str, BuildValue] = {
            **self.tiling.build_params,
            "T": self.tiling.dtype,
            "INDEX": view.index,
            "TILE_K": self.config["tile_k"],
            **pipeline_params(self.device, self.config),
            "BUFFERED": is_buffered(self.device.target, view.reach * self.tiling.dtype.size),
            "PADDED": self._is_padded,
            "ONE_TAP_STAGES": self._has_one_tap_stages,
            "RESIDENT": self.resident,
            "DYNAMIC": view.dynamic,
            "SPLIT": view.dynamic or self.splits > 1,
            "WEIGHT_GRADIENT": view.weight_gradient,
            "PHASED": view.phases > 1,
            "CHANNELS_OUTER": view.channels_outer,
            "OUT_ALONG_FIRST": view.out.axis == view.first_axis,
            "OUT_WIDTH": view.out.width,
        }
        operands: tuple[tuple[str, Role, Access], ...] = (("A", "image", view.a), ("B", view.b_role, view.b))
        for name, role, access in operands:
            params[f"{name}_ALONG_LINES"] = access.axis != view.depth_axis
            params[f"{name}_DEPTH_STRIDE"] = view.depth_stride(role)
            params[f"{name}_WIDTH"] = access.width
            params[f"{name}_GATHERED"] = access.gathered
        return params


def _on_cores(problem: ConvProblem, device: Device) -> bool:
    return on_cores(device.target, problem.dtype, problem.math == "tf32")


def _repack(view: GemmView, packed: Arg) -> Step:
    g, operands = view.geometry, view.operands
    lengths = integers(DType.INT32, operands.channels, operands.reduced, view.radix, *g.filter)
    args = [tensor_arg(g.w_name), packed, lengths, integers(DType.INT64, *operands.filter)]
    blocks = prod((g.groups, ceil_div(operands.channels, 16), ceil_div(view.radix, 16)))
    return Step(Program(_REPACK_FILE, BuildParams(T=g.x.dtype)), "repack", (blocks,), _HELPER_THREADS, args)
