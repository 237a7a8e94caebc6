"""Forward and backward data, with TMA."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from itertools import chain
from math import prod
from typing import NamedTuple

from hipfind.kernels.build import SOURCE_ROOT, BuildParams, BuildValue, Program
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
from hipfind.solvers.conv.tma import common
from hipfind.solvers.conv.tma.pixels import MOST_COLUMNS, MOST_PHASES, PhaseTaps, PixelBox, Pixels, pixels_of
from hipfind.solvers.plan import Plan, Step, Workspace, ceil_div, round_up, tensor_arg
from hipfind.solvers.solver import Config, Space, points
from hipfind.solvers.steps import ALL_STEPS
from hipfind.solvers.steps.in_boxes import MOST_POOL_TAPS, BoxAxis, StepsInBoxes
from hipfind.solvers.steps.launches import STATISTICS_FILE

_FILE = SOURCE_ROOT / "conv" / "tma_data.hip"
_MOST_PATCHES, _MOST_WEIGHT_BUFFERS = 16, 40
_MOST_SUMS_BESIDE_STEPS = 320
_LEAST_GATHERED_TILES = 3
_STEP_CYCLES, _PANEL_CYCLES = 60, 400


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
        g = problem.geometry
        if g.direction == "backward_weights":
            return "it computes forward and backward data only"
        if reason := common.why_not(problem, device):
            return reason
        if problem.y.lengths[1] % 8 or not tma.has_aligned_rows(with_spatial_axes(problem.y, 3)):
            return "it needs channels last, in multiples of 8"
        if not tma.has_aligned_rows(g.w):
            return "it needs a filter with channels last"
        if g.direction == "backward_data" and max(g.strides) > MOST_PHASES:
            return f"backward data may have strides of at most {MOST_PHASES}"
        if g.groups > 1 and (pixels_of(g).operands.channels % PANEL or pixels_of(g).operands.reduced % 16):
            return f"a group must write a multiple of {PANEL} channels, and read a multiple of 16"
        return None

    def space(self, problem: ConvProblem, device: Device) -> Space:
        return {"slabs": (1, 2), "alternate": (0, 1), "columns": range(8, MOST_COLUMNS + 1, 8)}

    def shortlist(self, problem: ConvProblem, device: Device) -> list[Config]:
        ranked = self._ranked(problem, device, points(self.space(problem, device)))
        return best_of_each(ranked, lambda each: (each["slabs"], each["alternate"], each["columns"] > 128), 4)

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        launch = self._launch(problem, device, config)
        result = Operands.of(problem.geometry).result_name
        maps = [*launch.maps.items(), *((name, launch.maps[result]) for name in problem.element_terms)]
        if launch.gate_rows:
            gate = with_spatial_axes(problem.operands["x_gate"].tensor, 3)
            maps.append(("x_gate", tensor_map(gate, (2, 3, 4, 0), (1, 1, 1, launch.gate_rows))))
        program = Program(_FILE, BuildParams(**launch.build_params))
        workspace, parts = Workspace(), launch.block_parts or launch.box.tiles * launch.pixels.phases
        last_args, after = launch.steps.args_and_launches(problem.output, parts, workspace)
        args = [*(tensor_arg(name) for name, _ in maps), *last_args]
        sizes = ((launch.blocks,), THREADS, args, launch.lds_bytes(launch.buffers))
        main = Step(program, "conv_boxes", *sizes, tensor_maps=tuple(each for _, each in maps))
        return Plan([main, *after], workspace.size_bytes)

    def _launch(self, problem: ConvProblem, device: Device, config: Config) -> TmaLaunch:
        return TmaLaunch(problem, device, config)


class _Buffers(NamedTuple):
    patches: int
    weights: int
    slots: int
    keeps_weights: bool = False


class TmaLaunch(TiledLaunch[ConvProblem]):
    may_keep_weights = True

    @cached_property
    def pixels(self) -> Pixels:
        g, steps = self.problem.geometry, self.steps
        g = replace(g, y=with_spatial_axes(self.problem.y, 3)) if steps.glu else g
        return pixels_of(g, steps.by_image, steps.pool)

    @cached_property
    def steps(self) -> StepsInBoxes:
        return StepsInBoxes(self.problem)

    @property
    def _written_panels(self) -> int:
        return 1 if self.steps.glu else self.config["slabs"]

    def misfit(self) -> str | None:
        if self.config["columns"] not in self.pixels.boxes:
            return "a narrower product needs no more boxes"
        if self.config["slabs"] * self.config["columns"] > (
            _MOST_SUMS_BESIDE_STEPS if self.steps.needs_registers else MOST_SUMS
        ):
            return "its sums do not fit the registers"
        if self.steps.glu and self.config["slabs"] != 2:
            return "a gated activation needs a slab for each half"
        written, tile = self.pixels.operands.channels, self.tile_channels
        if tile >= max(2 * written, PANEL * (2 if self.steps.glu else 1) + 1) or (
            self.problem.groups > 1 and written % tile
        ):
            return "the tile does not suit the channels"
        return None if self.buffers.slots else "its buffers do not fit LDS"

    @property
    def groups(self) -> int:
        return self.problem.groups

    @property
    def patch_rows(self) -> int:
        return self.box.patch_rows

    @property
    def box(self) -> PixelBox:
        return self.pixels.boxes[self.config["columns"]]

    @property
    def tile_channels(self) -> int:
        return (2 - self.config["alternate"]) * self.config["slabs"] * PANEL

    @cached_property
    def _channel_tiles(self) -> int:
        return ceil_div(self.pixels.operands.channels, self.tile_channels) * self.groups

    @cached_property
    def tiles(self) -> int:
        return self._channel_tiles * self.box.tiles * self.pixels.phases

    @cached_property
    def _steps(self) -> float:
        """The buffers of weights that a tile reads."""
        return ceil_div(self.pixels.operands.reduced, PANEL) * prod(each.mean_taps for each in self.pixels.axes)

    @cached_property
    def _steps_per_patch(self) -> float:
        return max(1.0, self.pixels.axes[3].mean_taps / self.box.period)

    @cached_property
    def gate_rows(self) -> int:
        return self.steps.gate_rows(self._box_axes)

    @property
    def _patch_bytes(self) -> int:
        return (round_up(self.patch_rows, 8) + round_up(self.gate_rows, 8)) * ROW_BYTES

    def lds_bytes(self, buffers: _Buffers) -> int:
        slot_rows = self.steps.boxes_per_slot * self.config["columns"]
        rows = buffers.weights * self.tile_channels + 2 * buffers.slots * slot_rows
        terms_bytes = self.steps.lds_bytes_per_channel * self.problem.x.lengths[1]
        return buffers.patches * self._patch_bytes + rows * ROW_BYTES + BARRIER_BYTES + terms_bytes

    def _fits(self, buffers: _Buffers) -> bool:
        is_counted = buffers.patches <= _MOST_PATCHES and buffers.weights <= _MOST_WEIGHT_BUFFERS
        return is_counted and self.lds_bytes(buffers) <= self.device.target.lds_bytes

    @cached_property
    def buffers(self) -> _Buffers:
        """As many as fit or can be used, in both rings for about as many steps ahead. None at all if too few fit."""
        units, panels, sharing = self.device.compute_units, self._written_panels, self._steps_per_patch
        rounds, least = ceil_div(self.tiles, units), 2 if sharing > 1 else 3
        starts = [_Buffers(least + 1, 4, panels), _Buffers(least, 3, 1)]
        if rounds > 1 and self.pixels.phases == 1 and self.may_keep_weights:
            kept_blocks = units // self._channel_tiles * self._channel_tiles
            if kept_blocks * rounds * 1.05 >= self.tiles:
                starts[:0] = (_Buffers(least, round(self._steps), slots, True) for slots in (panels, 1))
        if (buffers := next(filter(self._fits, starts), None)) is None:
            return _Buffers(0, 0, 0)
        needed = self._steps * rounds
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
        return units - units % self._channel_tiles if self.buffers.keeps_weights else min(units, self.tiles)

    @property
    def block_parts(self) -> int:
        """The parts of the statistics if each group of waves can gather all its tiles into one, and else 0."""
        is_one_image = self.steps.statistics and (self.problem.geometry.batch == 1 or not self.steps.by_image)
        if not is_one_image or self.blocks % self._channel_tiles or self.tiles < _LEAST_GATHERED_TILES * self.blocks:
            return 0
        return self.blocks // self._channel_tiles * (1 + self.config["alternate"])

    def time_us(self) -> float:
        columns, buffers, panels = self.config["columns"], self.buffers, self.config["slabs"]
        rounds, reduced = ceil_div(self.tiles, self.blocks), self.pixels.operands.reduced
        products = self._steps / ceil_div(reduced, PANEL) * ceil_div(reduced, 16) * self.tile_channels // PANEL
        multiplying = products * tma.product_cycles(columns) + self._steps * _STEP_CYCLES
        load_cycles = self.steps.load_cycles(self.patch_rows, groups=2 - self.config["alternate"])
        multiplying += self._steps / self._steps_per_patch * load_cycles
        weight_rows = self.tile_channels / (rounds if buffers.keeps_weights else 1)
        loaded = self._steps * (weight_rows + self.patch_rows / self._steps_per_patch) * ROW_BYTES
        ahead = min((buffers.patches - 1) * self._steps_per_patch, 64 if buffers.keeps_weights else buffers.weights - 1)
        busy = tma.busy_cycles(self.device, self.blocks, multiplying, loaded, (self._steps - 1) / ahead)
        writing: float = panels * (_PANEL_CYCLES + columns * self.steps.cycles_per_column)
        writing *= 1.5 if buffers.slots < self._written_panels else 1
        in_turns = (rounds - 1) * max(busy, (busy + writing) / 2) + busy + writing
        cycles = in_turns if self.config["alternate"] else rounds * (busy + 1.5 * writing)
        merging_us = roofline.LAUNCH_US * bool(self.steps.statistics)
        return tma.launch_us(self.device, tma.START_CYCLES + cycles, self.problem.moved_bytes) + merging_us

    @cached_property
    def _box_axes(self) -> list[BoxAxis]:
        g, image, result = self.pixels.geometry, self.pixels.operands.image_tensor, self.pixels.operands.result_tensor
        merged = self.problem.geometry.batch // g.batch
        per_image = {0: 1} if merged == 1 else {4: g.x.lengths[4] // merged}
        lengths = [(image.lengths[axis], result.lengths[axis], per_image.get(axis, 0)) for axis in range(5)]
        axes = zip(self.pixels.axes, self.box.sizes, strict=True)
        return [BoxAxis(size, len(it.phases), it.image_step, *lengths[it.axis], it.pooling) for it, size in axes]

    @property
    def maps(self) -> dict[str, TensorMap]:
        """The kernel's image, filter and result, by the names of their tensors."""
        g, operands, axes, sizes = self.pixels.geometry, self.pixels.operands, self.pixels.axes, self.box.sizes
        order, patch = [each.axis for each in axes], (*sizes[:3], self.box.patch_length)
        rows = PANEL if g.direction == "backward_data" or self.steps.glu else self.tile_channels
        result = with_spatial_axes(self.problem.y, 3) if self.steps.pool else operands.result_tensor
        return {
            operands.image_name: tensor_map(operands.image_tensor, order, patch, [it.image_step for it in axes]),
            g.w_name: tensor_map(g.w, [*order[:2], order[3], 0], (1, 1, 1, rows)),
            operands.result_name: tensor_map(
                result, order, [it.windows for it in self._box_axes], [len(it.phases) for it in axes]
            ),
        }

    @property
    def build_params(self) -> dict[str, BuildValue]:
        box, buffers, tables, operands = self.box, self.buffers, [], self.pixels.operands
        g = self.pixels.geometry
        for each, size in zip(self.pixels.axes, box.sizes, strict=True):
            phases = [*each.phases, *[PhaseTaps(0, 0, 0)] * MOST_PHASES][:MOST_PHASES]
            steps = (each.image_step, each.tap_step, each.filter_step)
            tables += [each.pooling.boxes(size), *steps, len(each.phases), *chain(*phases)]
        reads_padding = any(g.pads + g.end_pads) or (g.direction == "backward_data" and not g.is_pointwise)
        return dict(
            **self.steps.build_params(self._box_axes, reads_padding),
            BARRIER_BYTES=BARRIER_BYTES,
            T=self.problem.dtype,
            PANELS=self.config["slabs"],
            ALTERNATE=self.config["alternate"],
            PRODUCT_COLUMNS=self.config["columns"],
            FIRST_MN_MAJOR=g.direction == "backward_data",
            SECOND_MN_MAJOR=False,
            WRITTEN=operands.channels,
            REDUCED=operands.reduced,
            GROUPS=self.groups,
            PLANES=False,
            PLANE_COUNT=0,
            AXES=tuple(tables),
            PERIOD=box.period,
            SHIFT_ROWS=self.pixels.shift * box.inner_rows,
            PATCH_ROWS=self.patch_rows,
            PATCH_BYTES=self._patch_bytes,
            GATES_AT=round_up(self.patch_rows, 8) * ROW_BYTES,
            PARTS_BY_BLOCK=self.block_parts > 0,
            PATCHES=buffers.patches,
            WEIGHT_BUFFERS=buffers.weights,
            KEEP_WEIGHTS=buffers.keeps_weights,
            SLOTS=buffers.slots,
            TILES=self.tiles,
            BLOCKS=self.blocks,
        )
