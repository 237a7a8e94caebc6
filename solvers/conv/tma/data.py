"""Forward and backward data, with TMA."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from itertools import chain
from math import prod
from typing import NamedTuple

from hipfind.kernels.build import SOURCE_ROOT, BuildParams, Program
from hipfind.kernels.device import Device
from hipfind.kernels.invoker import TensorMap
from hipfind.solvers import roofline
from hipfind.solvers.common import tma
from hipfind.solvers.common.pipeline import TiledLaunch, TiledSolver
from hipfind.solvers.common.tiling import best_of_each
from hipfind.solvers.common.tma import BARRIER_BYTES, MOST_SUMS, PANEL, ROW_BYTES, THREADS, tensor_map
from hipfind.solvers.conv.gemm_view import Operands
from hipfind.solvers.conv.geometry import with_spatial_axes
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.conv.tma.pixels import MOST_COLUMNS, MOST_PHASES, PhaseTaps, Pixels, pixels_of
from hipfind.solvers.plan import Plan, Step, Workspace, ceil_div, round_up, tensor_arg
from hipfind.solvers.solver import Config, Space, points
from hipfind.solvers.steps import ALL_STEPS
from hipfind.solvers.steps.in_boxes import MOST_POOL_TAPS, BoxAxis, StepsInBoxes
from hipfind.solvers.steps.launches import STATISTICS_FILE

_FILE = SOURCE_ROOT / "conv" / "tma_data.hip"
_MOST_PATCHES, _MOST_WEIGHT_BUFFERS = 16, 40
_MOST_SUMS_BESIDE_STEPS = 320
_LEAST_GATHERED_TILES = 3
_STAGE_CYCLES, _PANEL_CYCLES = 60, 400


def why_not_in_any_layout(problem: ConvProblem, device: Device) -> str | None:
    g = problem.geometry
    if g.direction == "backward_weights":
        return "it computes forward and backward data only"
    if not device.uses_tma:
        return "it needs the TMA of an NVIDIA Hopper GPU"
    if problem.dtype.size != 2:
        return "it needs a 16-bit type"
    if max(g.x.elements, g.y.elements) // tma.ALIGNED >= 2**30 or max(*g.pads, *g.end_pads, *g.dilations) > 2**16:
        return "its places cannot be counted in 31 bits"
    return None


class ConvTma(TiledSolver[ConvProblem]):
    """Persistent blocks that load with TMA, for 16-bit tensors with channels last.

    A tile is `slabs` x 64 channels for each of a block's two groups of waves, by a box of up to `columns` pixels. With
    `alternate`, the groups take tiles in turns instead of sharing one.
    """

    id = "conv_boxes"
    operation = "conv"
    files = (_FILE, STATISTICS_FILE)
    takes_fused = True
    steps = ALL_STEPS

    def computes(self, problem: ConvProblem) -> bool:
        steps = StepsInBoxes(problem)
        has_halves_apart = steps.glu and (problem.groups > 1 or problem.transposed)
        has_wide_window = steps.pool and prod(steps.pool.window) > MOST_POOL_TAPS
        return super().computes(problem) and not (has_halves_apart or has_wide_window)

    def reject(self, problem: ConvProblem, device: Device) -> str | None:
        g, operands = problem.geometry, Operands.of(problem.geometry)
        if reason := why_not_in_any_layout(problem, device):
            return reason
        channels = (g.c_per_group, g.k_per_group, problem.y.lengths[1])
        images = (g.x, g.y, with_spatial_axes(problem.y, 3))
        if any(count % tma.ALIGNED for count in channels) or not all(map(tma.has_aligned_rows, images)):
            return f"it needs channels last, in multiples of {tma.ALIGNED}"
        if max(g.strides) > tma.MOST_STEP:
            return f"its strides are at most {tma.MOST_STEP}"
        if not tma.has_aligned_rows(g.w):
            return "it needs a filter with channels last"
        if g.direction == "backward_data" and max(g.strides) > MOST_PHASES:
            return f"backward data may have strides of at most {MOST_PHASES}"
        if g.groups > 1 and (operands.channels % PANEL or operands.reduced % 16):
            return f"a group must write a multiple of {PANEL} channels, and read a multiple of 16"
        return None

    def space(self, problem: ConvProblem, device: Device) -> Space:
        return {"slabs": (1, 2), "alternate": (0, 1), "columns": range(8, MOST_COLUMNS + 1, 8)}

    def prune(self, problem: ConvProblem, device: Device, config: Config) -> str | None:
        if config["columns"] not in self._pixels(problem).boxes:
            return "a narrower product needs no more boxes"
        return super().prune(problem, device, config)

    def shortlist(self, problem: ConvProblem, device: Device) -> list[Config]:
        useful = {**self.space(problem, device), "columns": list(self._pixels(problem).boxes)}
        ranked = self._ranked(problem, device, points(useful))
        return best_of_each(ranked, lambda each: (each["slabs"], each["alternate"], each["columns"] > 128), 4)

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        launch = self._launch(problem, device, config)
        maps = launch.maps()
        maps |= dict.fromkeys(problem.element_terms, maps[problem.output_name])
        if launch.gate_rows:
            gate = with_spatial_axes(problem.operands["x_gate"].tensor, 3)
            maps["x_gate"] = tensor_map(gate, (2, 3, 4, 0), (1, 1, 1, launch.gate_rows))
        workspace, parts = Workspace(), launch.block_parts or launch.boxes
        last_args, after = launch.steps.args_and_launches(problem.output, parts, workspace)
        sizes = ((launch.blocks,), THREADS, [*map(tensor_arg, maps), *last_args], launch.lds_bytes(launch.buffers))
        main = Step(launch.program(), "conv_boxes", *sizes, tensor_maps=tuple(maps.values()))
        return Plan([main, *after], workspace.size_bytes)

    def _pixels(self, problem: ConvProblem) -> Pixels:
        g, steps = problem.geometry, StepsInBoxes(problem)
        return pixels_of(replace(g, y=with_spatial_axes(problem.y, 3)) if steps.glu else g, steps.by_image, steps.pool)

    def _launch(self, problem: ConvProblem, device: Device, config: Config) -> TmaLaunch:
        return TmaLaunch(problem, device, config, self._pixels(problem))


class _Buffers(NamedTuple):
    patches: int
    weights: int
    slots: int
    keeps_weights: bool = False


class TmaLaunch(TiledLaunch[ConvProblem]):
    """The launch of `kernels/src/conv/tma_data.hip` under one config."""

    is_planes = False

    def __init__(self, problem: ConvProblem, device: Device, config: Config, pixels: Pixels) -> None:
        super().__init__(problem, device, config)
        self.geometry, self.axes, self.box = pixels.geometry, pixels.axes, pixels.boxes[config["columns"]]
        self.steps, self.operands = StepsInBoxes(problem), Operands.of(self.geometry)
        self.written_panels = 1 if self.steps.glu else config["slabs"]
        self.tile_channels = (2 - config["alternate"]) * config["slabs"] * PANEL
        self.channel_tiles = ceil_div(self.operands.channels, self.tile_channels) * self.geometry.groups
        self.phases = prod(len(each.phases) for each in self.axes)
        self.boxes = self.box.tiles * self.phases
        self.tiles = self.channel_tiles * self.boxes
        self.stages = ceil_div(self.operands.reduced, PANEL) * prod(each.mean_taps for each in self.axes)
        """The buffers of weights that a tile reads."""
        self.stages_per_patch = max(1.0, self.axes[3].mean_taps / self.box.period)
        self.box_axes = self._box_axes()
        self.gate_rows = self.steps.gate_rows(self.box_axes)
        self.gates_at = round_up(self.box.patch_rows, 8) * ROW_BYTES
        self.patch_bytes = self.gates_at + round_up(self.gate_rows, 8) * ROW_BYTES

    def misfit(self) -> str | None:
        most_sums = _MOST_SUMS_BESIDE_STEPS if self.steps.needs_registers else MOST_SUMS
        if self.config["slabs"] * self.config["columns"] > most_sums:
            return "its sums do not fit the registers"
        if self.steps.glu and self.config["slabs"] != 2:
            return "a gated activation needs a slab for each half"
        written, tile = self.operands.channels, self.tile_channels
        is_wide = tile >= 2 * written and tile > PANEL * (2 if self.steps.glu else 1)
        if is_wide or (self.problem.groups > 1 and written % tile):
            return "the tile does not suit the channels"
        return None if self.buffers.slots else "its buffers do not fit LDS"

    def lds_bytes(self, buffers: _Buffers) -> int:
        slot_rows = self.steps.boxes_per_slot * self.config["columns"]
        rows = buffers.weights * self.tile_channels + 2 * buffers.slots * slot_rows
        terms_bytes = self.steps.lds_bytes_per_channel * self.problem.x.lengths[1]
        return buffers.patches * self.patch_bytes + rows * ROW_BYTES + BARRIER_BYTES + terms_bytes

    def _fits(self, buffers: _Buffers) -> bool:
        is_counted = buffers.patches <= _MOST_PATCHES and buffers.weights <= _MOST_WEIGHT_BUFFERS
        return is_counted and self.lds_bytes(buffers) <= self.device.target.lds_bytes

    @cached_property
    def buffers(self) -> _Buffers:
        """As many as fit or can be used, in both rings for about as many stages ahead. None at all if too few fit."""
        units, panels, sharing = self.device.compute_units, self.written_panels, self.stages_per_patch
        rounds, least = ceil_div(self.tiles, units), 2 if sharing > 1 else 3
        starts = [_Buffers(least + 1, 4, panels), _Buffers(least, 3, 1)]
        if rounds > 1 and self.phases == 1 and not self.is_planes:
            kept_blocks = units // self.channel_tiles * self.channel_tiles
            if kept_blocks * rounds * 1.05 >= self.tiles:
                starts[:0] = (_Buffers(least, round(self.stages), slots, True) for slots in (panels, 1))
        if (buffers := next(filter(self._fits, starts), None)) is None:
            return _Buffers(0, 0, 0)
        needed = self.stages * rounds
        while True:
            patches = buffers._replace(patches=buffers.patches + 1)
            weights = buffers._replace(weights=buffers.weights + 1)
            depths = [((buffers.patches - 1) * sharing, patches), (buffers.weights - 1.0, weights)]
            depths = sorted(depths[: 2 - buffers.keeps_weights], key=lambda pair: pair[0])
            if not (more := next((each for depth, each in depths if depth < needed - 1 and self._fits(each)), None)):
                return buffers
            buffers = more

    @property
    def blocks(self) -> int:
        units = self.device.compute_units
        return units - units % self.channel_tiles if self.buffers.keeps_weights else min(units, self.tiles)

    @property
    def block_parts(self) -> int:
        """The parts of the statistics if each group of waves can gather all its tiles into one, and else 0."""
        is_one_image = self.steps.statistics and (self.problem.geometry.batch == 1 or not self.steps.by_image)
        if not is_one_image or self.blocks % self.channel_tiles or self.tiles < _LEAST_GATHERED_TILES * self.blocks:
            return 0
        return self.blocks // self.channel_tiles * (1 + self.config["alternate"])

    def time_us(self) -> float:
        columns, buffers, panels = self.config["columns"], self.buffers, self.config["slabs"]
        rounds, reduced = ceil_div(self.tiles, self.blocks), self.operands.reduced
        products = self.stages / ceil_div(reduced, PANEL) * ceil_div(reduced, 16) * self.tile_channels // PANEL
        multiplying = products * tma.product_cycles(columns) + self.stages * _STAGE_CYCLES
        load_cycles = self.steps.load_cycles(self.box.patch_rows, groups=2 - self.config["alternate"])
        multiplying += self.stages / self.stages_per_patch * load_cycles
        weight_rows = self.tile_channels / (rounds if buffers.keeps_weights else 1)
        loaded = self.stages * (weight_rows + self.box.patch_rows / self.stages_per_patch) * ROW_BYTES
        ahead = min((buffers.patches - 1) * self.stages_per_patch, 64 if buffers.keeps_weights else buffers.weights - 1)
        busy = tma.busy_cycles(self.device, self.blocks, multiplying, loaded, (self.stages - 1) / ahead)
        writing: float = panels * (_PANEL_CYCLES + columns * self.steps.cycles_per_column)
        writing *= 1.5 if buffers.slots < self.written_panels else 1
        in_turns = (rounds - 1) * max(busy, (busy + writing) / 2) + busy + writing
        cycles = in_turns if self.config["alternate"] else rounds * (busy + 1.5 * writing)
        merging_us = roofline.LAUNCH_US * bool(self.steps.statistics)
        return tma.launch_us(self.device, tma.START_CYCLES + cycles, self.problem.moved_bytes) + merging_us

    def _box_axes(self) -> list[BoxAxis]:
        g, image, result = self.geometry, self.operands.image_tensor, self.operands.result_tensor
        merged = self.problem.geometry.batch // g.batch
        per_image = {0: 1} if merged == 1 else {4: g.x.lengths[4] // merged}
        lengths = [(image.lengths[axis], result.lengths[axis], per_image.get(axis, 0)) for axis in range(5)]
        axes = zip(self.axes, self.box.sizes, strict=True)
        return [BoxAxis(size, len(it.phases), it.image_step, *lengths[it.axis], it.pooling) for it, size in axes]

    def maps(self) -> dict[str, TensorMap]:
        """The kernel's image, filter and result, by the names of their tensors."""
        g, operands, axes, inner = self.geometry, self.operands, self.axes, self.box.sizes[:3]
        order, patch = [each.axis for each in axes], (*inner, self.box.patch_rows // prod(inner))
        rows = PANEL if g.direction == "backward_data" or self.steps.glu else self.tile_channels
        result = with_spatial_axes(self.problem.y, 3) if self.steps.pool else operands.result_tensor
        stored, phases = [each.windows for each in self.box_axes], [len(each.phases) for each in axes]
        return {
            operands.image_name: tensor_map(operands.image_tensor, order, patch, [it.image_step for it in axes]),
            g.w_name: tensor_map(g.w, [*order[:2], order[3], 0], (1, 1, 1, rows)),
            operands.result_name: tensor_map(result, order, stored, phases),
        }

    def program(self) -> Program:
        g, box, buffers, tables = self.geometry, self.box, self.buffers, []
        for each, size in zip(self.axes, box.sizes, strict=True):
            phases = [*each.phases, *[PhaseTaps(0, 0, 0)] * MOST_PHASES][:MOST_PHASES]
            steps = (each.image_step, each.tap_step, each.filter_step)
            tables += [each.pooling.boxes(size), *steps, len(each.phases), *chain(*phases)]
        reads_padding = any(g.pads + g.end_pads) or (g.direction == "backward_data" and not g.is_pointwise)
        params = BuildParams(
            **self.steps.build_params(self.box_axes, reads_padding),
            BARRIER_BYTES=BARRIER_BYTES,
            T=self.problem.dtype,
            PANELS=self.config["slabs"],
            ALTERNATE=self.config["alternate"],
            PRODUCT_COLUMNS=self.config["columns"],
            FIRST_MN_MAJOR=g.direction == "backward_data",
            SECOND_MN_MAJOR=self.is_planes and self.problem.geometry.direction == "backward_data",
            WRITTEN=self.operands.channels,
            REDUCED=self.operands.reduced,
            GROUPS=g.groups,
            PLANES=self.is_planes,
            PLANE_COUNT=g.x.lengths[4] if self.is_planes else 0,
            AXES=tuple(tables),
            PERIOD=box.period,
            SHIFT_ROWS=box.shift_rows,
            PATCH_ROWS=box.patch_rows,
            PATCH_BYTES=self.patch_bytes,
            GATES_AT=self.gates_at,
            PARTS_BY_BLOCK=self.block_parts > 0,
            PATCHES=buffers.patches,
            WEIGHT_BUFFERS=buffers.weights,
            KEEP_WEIGHTS=buffers.keeps_weights,
            SLOTS=buffers.slots,
            TILES=self.tiles,
            BLOCKS=self.blocks,
        )
        return Program(_FILE, params)
