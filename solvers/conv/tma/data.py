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
from hipfind.kernels.tensor import Tensor
from hipfind.solvers import roofline
from hipfind.solvers.common.pipeline import TiledLaunch, TiledSolver
from hipfind.solvers.common.tiling import best_of_each
from hipfind.solvers.conv.gemm_view import Operands
from hipfind.solvers.conv.geometry import with_spatial_axes
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.conv.tma import common
from hipfind.solvers.conv.tma.common import BARRIER_BYTES, MOST_SUMS, PANEL, ROW_BYTES, THREADS, tensor_map
from hipfind.solvers.conv.tma.pixels import MOST_COLUMNS, MOST_PHASES, PhaseTaps, PixelBox, Pixels, pixels_of
from hipfind.solvers.plan import Plan, Step, Workspace, ceil_div, round_up, tensor_arg
from hipfind.solvers.solver import Config, Space, points
from hipfind.solvers.steps import ALL_STEPS, POOLING, Gate, Glu, Statistics, StepList
from hipfind.solvers.steps.arguments import epilogue_args, epilogue_params, prologue_args, prologue_params
from hipfind.solvers.steps.launches import STATISTICS_FILE, merging_step, statistics_params, take_partials
from hipfind.solvers.steps.problem import element_wise, step_of

_FILE = SOURCE_ROOT / "conv" / "tma_data.hip"
_MOST_PATCHES, _MOST_WEIGHT_BUFFERS = 16, 40
_MOST_SUMS_WITH_LOADS = 320
_STEP_CYCLES, _PANEL_CYCLES = 60, 400
_LOAD_STEP_CYCLES = 2
"""For each row of a patch, what the load steps add to its products. A guess."""
_SIMPLE_ACTIVATIONS = ("none", "relu", "relu6", "leaky_relu")


class ConvTma(TiledSolver[ConvProblem]):
    """Persistent blocks that load with TMA, for 16-bit tensors with channels last.

    A tile is `slabs` x 64 channels for each of a block's two groups of waves, by a box of up to `columns` pixels. With
    `alternate`, the groups take tiles in turns instead of sharing one.
    """

    id = "conv_boxes"
    operation = "conv"
    files = (_FILE, STATISTICS_FILE)
    takes_fused = True
    steps = ALL_STEPS - POOLING

    def computes(self, problem: ConvProblem) -> bool:
        has_halves_apart = step_of(Glu, problem.stores) and (problem.groups > 1 or problem.transposed)
        return super().computes(problem) and not has_halves_apart

    def reject(self, problem: ConvProblem, device: Device) -> str | None:
        g = problem.geometry
        if g.direction == "backward_weights":
            return "it computes forward and backward data only"
        if reason := common.why_not(problem, device):
            return reason
        if step_of(Glu, problem.stores) and (problem.y.lengths[1] % 8 or not common.has_aligned_rows(_y(problem))):
            return "it needs channels last, in multiples of 8"
        if not common.has_aligned_rows(g.w):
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
        maps = [*launch.maps.items(), *[("residual", launch.maps[result])] * problem.residual]
        program = Program(_FILE, BuildParams(**launch.build_params))
        args = [*(tensor_arg(name) for name, _ in maps), *prologue_args(problem), *epilogue_args(problem)]
        workspace, after = Workspace(), []
        if statistics := launch.statistics:
            parts = launch.box.tiles * launch.pixels.phases // (problem.y.lengths[0] if launch.pixels.by_image else 1)
            args.append(take_partials(workspace, statistics, problem.y, parts))
            after.append(merging_step(statistics, problem.y, args[-1], parts))
        sizes = ((launch.blocks,), THREADS, args, launch.lds_bytes(launch.buffers))
        main = Step(program, "conv_boxes", *sizes, tensor_maps=tuple(each for _, each in maps))
        return Plan([main, *after], workspace.size_bytes)

    def _launch(self, problem: ConvProblem, device: Device, config: Config) -> TmaLaunch:
        return TmaLaunch(problem, device, config)


def _y(problem: ConvProblem) -> Tensor:
    return with_spatial_axes(problem.y, 3)


class _Buffers(NamedTuple):
    patches: int
    weights: int
    slots: int
    keeps_weights: bool = False


class TmaLaunch(TiledLaunch[ConvProblem]):
    may_keep_weights = True

    @cached_property
    def pixels(self) -> Pixels:
        g = replace(self.problem.geometry, y=_y(self.problem)) if self.glu else self.problem.geometry
        return pixels_of(g, self.statistics is not None and self.statistics.per == "image")

    @cached_property
    def glu(self) -> Glu | None:
        return step_of(Glu, self.problem.stores)

    @cached_property
    def statistics(self) -> Statistics | None:
        return step_of(Statistics, self.problem.stores)

    @cached_property
    def _loads(self) -> StepList:
        return element_wise(self.problem.loads)

    @property
    def _written_panels(self) -> int:
        return 1 if self.glu else self.config["slabs"]

    def misfit(self) -> str | None:
        if self.config["columns"] not in self.pixels.boxes:
            return "a narrower product needs no more boxes"
        if self.config["slabs"] * self.config["columns"] > (_MOST_SUMS_WITH_LOADS if self._loads else MOST_SUMS):
            return "its sums do not fit the registers"
        if self.glu and self.config["slabs"] != 2:
            return "a gated activation needs a slab for each half"
        written, tile = self.pixels.operands.channels, self.tile_channels
        if tile >= max(2 * written, PANEL * (2 if self.glu else 1) + 1) or (self.problem.groups > 1 and written % tile):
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

    @property
    def _patch_bytes(self) -> int:
        return round_up(self.patch_rows * ROW_BYTES, 1024)

    def lds_bytes(self, buffers: _Buffers) -> int:
        rows = buffers.weights * self.tile_channels + 2 * buffers.slots * self.config["columns"]
        terms_bytes = 8 * self.problem.x.lengths[1] * any(step.terms and step != Gate() for step in self._loads)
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

    def time_us(self) -> float:
        columns, buffers, panels = self.config["columns"], self.buffers, self.config["slabs"]
        rounds, reduced = ceil_div(self.tiles, self.blocks), self.pixels.operands.reduced
        products = self._steps / ceil_div(reduced, PANEL) * ceil_div(reduced, 16) * self.tile_channels // PANEL
        multiplying = products * common.product_cycles(columns) + self._steps * _STEP_CYCLES
        multiplying += bool(self._loads) * self._steps / self._steps_per_patch * self.patch_rows * _LOAD_STEP_CYCLES
        weight_rows = self.tile_channels / (rounds if buffers.keeps_weights else 1)
        loaded = self._steps * (weight_rows + self.patch_rows / self._steps_per_patch) * ROW_BYTES
        ahead = min((buffers.patches - 1) * self._steps_per_patch, 64 if buffers.keeps_weights else buffers.weights - 1)
        busy = common.busy_cycles(self.device, self.blocks, multiplying, loaded, (self._steps - 1) / ahead)
        per_column = 2 + self.problem.residual + 4 * (self.problem.activation not in _SIMPLE_ACTIVATIONS)
        per_column += bool(self.glu) + (1 + self.statistics.variance if self.statistics else 0)
        writing = panels * (_PANEL_CYCLES + columns * per_column) * (1.5 if buffers.slots < self._written_panels else 1)
        in_turns = (rounds - 1) * max(busy, (busy + writing) / 2) + busy + writing
        cycles = in_turns if self.config["alternate"] else rounds * (busy + 1.5 * writing)
        merging_us = roofline.LAUNCH_US * bool(self.statistics)
        return common.launch_us(self.device, common.START_CYCLES + cycles, self.problem.moved_bytes) + merging_us

    @property
    def maps(self) -> dict[str, TensorMap]:
        """The kernel's image, filter and result, by the names of their tensors."""
        g, operands, axes, sizes = self.pixels.geometry, self.pixels.operands, self.pixels.axes, self.box.sizes
        order, patch = [each.axis for each in axes], (*sizes[:3], self.box.patch_length)
        rows = PANEL if g.direction == "backward_data" or self.glu else self.tile_channels
        return {
            operands.image_name: tensor_map(operands.image_tensor, order, patch, [it.image_step for it in axes]),
            g.w_name: tensor_map(g.w, [*order[:2], order[3], 0], (1, 1, 1, rows)),
            operands.result_name: tensor_map(operands.result_tensor, order, sizes, [len(it.phases) for it in axes]),
        }

    @property
    def build_params(self) -> dict[str, BuildValue]:
        box, buffers, tables, operands = self.box, self.buffers, [], self.pixels.operands
        g, merged = self.pixels.geometry, self.problem.geometry.batch // self.pixels.geometry.batch
        per_image = {0: 1} if merged == 1 else {4: g.x.lengths[4] // merged}
        for each, size in zip(self.pixels.axes, box.sizes, strict=True):
            phases = [*each.phases, *[PhaseTaps(0, 0, 0)] * MOST_PHASES][:MOST_PHASES]
            steps = (each.image_step, each.tap_step, each.filter_step, len(each.phases))
            lengths = (tensor.lengths[each.axis] for tensor in (operands.image_tensor, operands.result_tensor))
            tables += [size, ceil_div(each.pixels, size), *steps, *lengths, per_image.get(each.axis, 0)]
            tables += chain(*phases)
        return dict(
            **prologue_params(self.problem),
            **epilogue_params(self.problem),
            **(self.glu.build_params if self.glu else {}),
            **(statistics_params(self.statistics) if self.statistics else {}),
            READS_PADDING=any(g.pads + g.end_pads) or (g.direction == "backward_data" and not g.is_pointwise),
            BARRIER_BYTES=BARRIER_BYTES,
            T=self.problem.dtype,
            WITH_RESIDUAL=self.problem.residual,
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
            BOX_ROWS=prod(box.sizes),
            PATCHES=buffers.patches,
            WEIGHT_BUFFERS=buffers.weights,
            KEEP_WEIGHTS=buffers.keeps_weights,
            SLOTS=buffers.slots,
            TILES=self.tiles,
            BLOCKS=self.blocks,
        )
