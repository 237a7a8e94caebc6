"""Forward and backward data, with TMA."""

from __future__ import annotations

from functools import cached_property
from itertools import chain
from math import prod
from typing import NamedTuple

from hipfind.kernels.build import SOURCE_ROOT, BuildParams, BuildValue, Program
from hipfind.kernels.device import Device
from hipfind.kernels.invoker import TensorMap
from hipfind.solvers.common.pipeline import TiledLaunch, TiledSolver
from hipfind.solvers.common.tiling import best_of_each
from hipfind.solvers.conv.gemm_view import Operands
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.conv.tma import common
from hipfind.solvers.conv.tma.common import BARRIER_BYTES, MOST_SUMS, PANEL, ROW_BYTES, THREADS, tensor_map
from hipfind.solvers.conv.tma.pixels import MOST_COLUMNS, MOST_PHASES, PhaseTaps, PixelBox, Pixels, pixels_of
from hipfind.solvers.plan import Plan, Step, ceil_div, round_up, tensor_arg
from hipfind.solvers.solver import Config, Space, points
from hipfind.solvers.steps import ELEMENT_WISE_STORES, PADDING
from hipfind.solvers.steps.arguments import epilogue_args, epilogue_params

_FILE = SOURCE_ROOT / "conv" / "tma_data.hip"
_MOST_PATCHES, _MOST_WEIGHT_BUFFERS = 16, 40
_STEP_CYCLES, _PANEL_CYCLES = 60, 400
_SIMPLE_ACTIVATIONS = ("none", "relu", "relu6", "leaky_relu")


class ConvTma(TiledSolver[ConvProblem]):
    """Persistent blocks that load with TMA, for 16-bit tensors with channels last.

    A tile is `slabs` x 64 channels for each of a block's two groups of waves, by a box of up to `columns` pixels. With
    `alternate`, the groups take tiles in turns instead of sharing one.
    """

    id = "conv_boxes"
    operation = "conv"
    files = (_FILE,)
    takes_fused = True
    steps = ELEMENT_WISE_STORES | PADDING

    def reject(self, problem: ConvProblem, device: Device) -> str | None:
        g = problem.geometry
        if g.direction == "backward_weights":
            return "it computes forward and backward data only"
        if reason := common.why_not(problem, device):
            return reason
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
        args = [*(tensor_arg(name) for name, _ in maps), *epilogue_args(problem)]
        sizes = ((launch.blocks,), THREADS, args, launch.lds_bytes(launch.buffers))
        return Plan([Step(program, "conv_boxes", *sizes, tensor_maps=tuple(each for _, each in maps))])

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
        return pixels_of(self.problem.geometry)

    def misfit(self) -> str | None:
        if self.config["columns"] not in self.pixels.boxes:
            return "a narrower product needs no more boxes"
        if self.config["slabs"] * self.config["columns"] > MOST_SUMS:
            return "its sums do not fit the registers"
        written, tile = self.pixels.operands.channels, self.tile_channels
        if tile >= max(2 * written, PANEL + 1) or (self.problem.groups > 1 and written % tile):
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
        return buffers.patches * self._patch_bytes + rows * ROW_BYTES + BARRIER_BYTES

    def _fits(self, buffers: _Buffers) -> bool:
        is_counted = buffers.patches <= _MOST_PATCHES and buffers.weights <= _MOST_WEIGHT_BUFFERS
        return is_counted and self.lds_bytes(buffers) <= self.device.target.lds_bytes

    @cached_property
    def buffers(self) -> _Buffers:
        """As many as fit or can be used, in both rings for about as many steps ahead. None at all if too few fit."""
        units, panels, sharing = self.device.compute_units, self.config["slabs"], self._steps_per_patch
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
        weight_rows = self.tile_channels / (rounds if buffers.keeps_weights else 1)
        loaded = self._steps * (weight_rows + self.patch_rows / self._steps_per_patch) * ROW_BYTES
        ahead = min((buffers.patches - 1) * self._steps_per_patch, 64 if buffers.keeps_weights else buffers.weights - 1)
        busy = common.busy_cycles(self.device, self.blocks, multiplying, loaded, (self._steps - 1) / ahead)
        per_column = 2 + self.problem.residual + 4 * (self.problem.activation not in _SIMPLE_ACTIVATIONS)
        writing = panels * (_PANEL_CYCLES + columns * per_column) * (1.5 if buffers.slots < panels else 1)
        in_turns = (rounds - 1) * max(busy, (busy + writing) / 2) + busy + writing
        cycles = in_turns if self.config["alternate"] else rounds * (busy + 1.5 * writing)
        return common.launch_us(self.device, common.START_CYCLES + cycles, self.problem.moved_bytes)

    @property
    def maps(self) -> dict[str, TensorMap]:
        """The kernel's image, filter and result, by the names of their tensors."""
        g, operands, axes, sizes = self.pixels.geometry, self.pixels.operands, self.pixels.axes, self.box.sizes
        order, patch = [each.axis for each in axes], (*sizes[:3], self.box.patch_length)
        rows = PANEL if g.direction == "backward_data" else self.tile_channels
        return {
            operands.image_name: tensor_map(operands.image_tensor, order, patch, [it.image_step for it in axes]),
            g.w_name: tensor_map(g.w, [*order[:2], order[3], 0], (1, 1, 1, rows)),
            operands.result_name: tensor_map(operands.result_tensor, order, sizes, [len(it.phases) for it in axes]),
        }

    @property
    def build_params(self) -> dict[str, BuildValue]:
        box, buffers, tables = self.box, self.buffers, []
        for each, size in zip(self.pixels.axes, box.sizes, strict=True):
            phases = [*each.phases, *[PhaseTaps(0, 0, 0)] * MOST_PHASES][:MOST_PHASES]
            steps = (each.image_step, each.tap_step, each.filter_step)
            tables += [size, ceil_div(each.pixels, size), *steps, len(each.phases), *chain(*phases)]
        return dict(
            **epilogue_params(self.problem),
            T=self.problem.dtype,
            WITH_RESIDUAL=self.problem.residual,
            PANELS=self.config["slabs"],
            ALTERNATE=self.config["alternate"],
            PRODUCT_COLUMNS=self.config["columns"],
            FIRST_MN_MAJOR=self.pixels.geometry.direction == "backward_data",
            SECOND_MN_MAJOR=False,
            WRITTEN=self.pixels.operands.channels,
            REDUCED=self.pixels.operands.reduced,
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
