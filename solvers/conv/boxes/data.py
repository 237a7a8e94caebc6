"""Forward and backward data, by boxes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from math import prod
from typing import ClassVar

from hipfind.kernels.build import SOURCE_ROOT, BuildParams, BuildValue, Program
from hipfind.kernels.device import Device
from hipfind.kernels.invoker import TensorMap
from hipfind.solvers.common.tiling import best_of_each
from hipfind.solvers.conv.boxes import common
from hipfind.solvers.conv.boxes.common import BARRIER_BYTES, MOST_SUMS, ROW_BYTES, SLAB, THREADS, tensor_map
from hipfind.solvers.conv.boxes.pixels import MOST_COLUMNS, MOST_PHASES, PhaseTaps, PixelBox, Pixels, pixels_of
from hipfind.solvers.conv.epilogue import epilogue_args, epilogue_params
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.plan import Plan, Step, ceil_div, round_up, tensor_arg
from hipfind.solvers.solver import Config, Solver, Space

_FILE = SOURCE_ROOT / "conv" / "boxes.hip"
_MOST_PATCHES, _MOST_WEIGHT_BUFFERS = 16, 40
_STEP_CYCLES, _SLAB_CYCLES = 60, 400
_SIMPLE_ACTIVATIONS = ("none", "relu", "relu6", "leaky_relu")


class ConvBoxes(Solver[ConvProblem]):
    """Blocks that stay for many tiles, in which some waves only load, for 16-bit tensors with channels last.

    A tile is `slabs` x 64 channels for each of a block's two groups of waves, by a box of up to `columns` pixels. With
    `alternate`, the groups take tiles in turns instead of sharing one.
    """

    id = "conv_boxes"
    operation = "conv"
    files = (_FILE,)
    takes_fused = True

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
        reduced, written = pixels_of(g).reduced_and_written
        if g.groups > 1 and (written % SLAB or reduced % 16):
            return f"a group must write a multiple of {SLAB} channels, and read a multiple of 16"
        return None

    def space(self, problem: ConvProblem, device: Device) -> Space:
        return {"slabs": (1, 2), "alternate": (0, 1), "columns": range(8, MOST_COLUMNS + 1, 8)}

    def prune(self, problem: ConvProblem, device: Device, config: Config) -> str | None:
        launch = self._launch(problem, device, config)
        if config["columns"] not in launch.pixels.boxes:
            return "a narrower product needs no more boxes"
        if config["slabs"] * config["columns"] > MOST_SUMS:
            return "its sums do not fit the registers"
        written = launch.pixels.reduced_and_written[1]
        if launch.tile_channels >= max(2 * written, SLAB + 1) or (
            problem.groups > 1 and written % launch.tile_channels
        ):
            return "the tile does not suit the channels"
        return None if launch.buffers else "its buffers do not fit LDS"

    def estimate_us(self, problem: ConvProblem, device: Device, config: Config) -> float:
        return common.launch_us(device, self._launch(problem, device, config).cycles, problem.moved_bytes)

    def shortlist(self, problem: ConvProblem, device: Device) -> list[Config]:
        ranked = sorted(self.configs(problem, device), key=lambda config: self.estimate_us(problem, device, config))
        return best_of_each(ranked, lambda each: (each["slabs"], each["alternate"], each["columns"] > 128), 4)

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        launch = self._launch(problem, device, config)
        args = [*map(tensor_arg, launch.names), *epilogue_args(problem)]
        program, maps = Program(_FILE, BuildParams(**launch.build_params)), launch.maps[: len(launch.names)]
        return Plan([Step(program, "conv_boxes", (launch.blocks,), THREADS, args, launch.lds_bytes, tensor_maps=maps)])

    def _launch(self, problem: ConvProblem, device: Device, config: Config) -> BoxesLaunch:
        return BoxesLaunch(problem, pixels_of(problem.geometry), device, config)


@dataclass(frozen=True)
class _Buffers:
    patches: int
    weights: int
    slots: int
    keeps_weights: bool = False


@dataclass(frozen=True)
class BoxesLaunch:
    problem: ConvProblem
    pixels: Pixels
    device: Device
    config: Config
    may_keep_weights: ClassVar[bool] = True

    @property
    def names(self) -> list[str]:
        """Of the tensors that `maps` describes."""
        g = self.problem.geometry
        image, result = (g.y_name, g.x_name) if self.pixels.is_backward else (g.x_name, g.y_name)
        return [image, g.w_name, result, *["residual"] * self.problem.residual]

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
        return (2 - self.config["alternate"]) * self.config["slabs"] * SLAB

    @cached_property
    def _channel_tiles(self) -> int:
        return ceil_div(self.pixels.reduced_and_written[1], self.tile_channels) * self.groups

    @cached_property
    def tiles(self) -> int:
        return self._channel_tiles * self.box.tiles * self.pixels.phases

    @cached_property
    def _chunks(self) -> int:
        return ceil_div(self.pixels.reduced_and_written[0], SLAB)

    @cached_property
    def _steps(self) -> float:
        """The buffers of weights that a tile reads."""
        return self._chunks * prod(each.mean_taps for each in self.pixels.axes)

    @cached_property
    def _steps_per_patch(self) -> float:
        return max(1.0, self.pixels.axes[3].mean_taps / self.box.period)

    @property
    def _patch_bytes(self) -> int:
        return round_up(self.patch_rows * ROW_BYTES, 1024)

    def _bytes(self, buffers: _Buffers) -> int:
        rows = buffers.weights * self.tile_channels + 2 * buffers.slots * self.config["columns"]
        return buffers.patches * self._patch_bytes + rows * ROW_BYTES + BARRIER_BYTES

    def _fits(self, buffers: _Buffers) -> bool:
        is_counted = buffers.patches <= _MOST_PATCHES and buffers.weights <= _MOST_WEIGHT_BUFFERS
        return is_counted and self._bytes(buffers) <= self.device.target.lds_bytes

    @cached_property
    def buffers(self) -> _Buffers | None:
        """As many as fit or can be used, in both rings for about as many steps ahead."""
        units, slabs, sharing = self.device.compute_units, self.config["slabs"], self._steps_per_patch
        rounds, least = ceil_div(self.tiles, units), 2 if sharing > 1 else 3
        starts = [_Buffers(least + 1, 4, slabs), _Buffers(least, 3, 1)]
        if rounds > 1 and self.pixels.phases == 1 and self.may_keep_weights:
            kept_blocks = units // self._channel_tiles * self._channel_tiles
            if kept_blocks * rounds * 1.05 >= self.tiles:
                starts[:0] = (_Buffers(least, round(self._steps), slots, True) for slots in (slabs, 1))
        if (buffers := next(filter(self._fits, starts), None)) is None:
            return None
        needed = self._steps * rounds
        while True:
            patches = _Buffers(buffers.patches + 1, buffers.weights, buffers.slots, buffers.keeps_weights)
            weights = _Buffers(buffers.patches, buffers.weights + 1, buffers.slots)
            depths = [((buffers.patches - 1) * sharing, patches), (buffers.weights - 1.0, weights)]
            depths = sorted(depths[: 2 - buffers.keeps_weights], key=lambda pair: pair[0])
            if not (more := next((each for depth, each in depths if depth < needed - 1 and self._fits(each)), None)):
                return buffers
            buffers = more

    @property
    def _chosen(self) -> _Buffers:
        assert self.buffers
        return self.buffers

    @property
    def lds_bytes(self) -> int:
        return self._bytes(self._chosen)

    @property
    def blocks(self) -> int:
        units = self.device.compute_units
        return units - units % self._channel_tiles if self._chosen.keeps_weights else min(units, self.tiles)

    @property
    def cycles(self) -> float:
        columns, buffers, slabs = self.config["columns"], self._chosen, self.config["slabs"]
        rounds, reduced = ceil_div(self.tiles, self.blocks), self.pixels.reduced_and_written[0]
        products = self._steps / self._chunks * ceil_div(reduced, 16) * self.tile_channels // SLAB
        multiplying = products * common.product_cycles(columns) + self._steps * _STEP_CYCLES
        weight_rows = self.tile_channels / (rounds if buffers.keeps_weights else 1)
        loaded = self._steps * (weight_rows + self.patch_rows / self._steps_per_patch) * ROW_BYTES
        loading = common.load_cycles(self.device, self.blocks, loaded)
        ahead = min((buffers.patches - 1) * self._steps_per_patch, 64 if buffers.keeps_weights else buffers.weights - 1)
        loading = max(loading, 0.8 * self.device.target.chip.latency_cycles * (self._steps - 1) / ahead)
        per_column = 2 + self.problem.residual + 4 * (self.problem.activation not in _SIMPLE_ACTIVATIONS)
        writing = slabs * (_SLAB_CYCLES + columns * per_column) * (1.5 if buffers.slots < slabs else 1)
        busy = max(multiplying, loading) + 0.2 * min(multiplying, loading)
        if self.config["alternate"]:
            return common.START_CYCLES + (rounds - 1) * max(busy, (busy + writing) / 2) + busy + writing
        return common.START_CYCLES + rounds * (busy + 1.5 * writing)

    @property
    def maps(self) -> tuple[TensorMap, ...]:
        """Of the image, the filter, the result and the residual."""
        (image, result), axes, sizes = self.pixels.image_and_result, self.pixels.axes, self.box.sizes
        order, patch = [each.axis for each in axes], (*sizes[:3], self.box.patch_length)
        lines = SLAB if self.pixels.is_backward else self.tile_channels
        written = tensor_map(result, order, sizes, [len(each.phases) for each in axes])
        return (
            tensor_map(image, order, patch, [each.image_step for each in axes]),
            tensor_map(self.pixels.geometry.w, [order[0], order[1], order[3], 0], (1, 1, 1, lines)),
            written,
            written,
        )

    @property
    def build_params(self) -> dict[str, BuildValue]:
        box, buffers, tables = self.box, self._chosen, []
        for each, size in zip(self.pixels.axes, box.sizes, strict=True):
            phases = [*each.phases, *[PhaseTaps(0, 0, 0)] * MOST_PHASES][:MOST_PHASES]
            steps = (each.image_step, each.tap_step, each.filter_step)
            tables += [size, ceil_div(each.pixels, size), *steps, len(each.phases), *chain(*phases)]
        reduced, written = self.pixels.reduced_and_written
        return dict(
            **epilogue_params(self.problem),
            T=self.problem.dtype,
            SLABS=self.config["slabs"],
            ALTERNATE=self.config["alternate"],
            PRODUCT_COLUMNS=self.config["columns"],
            FIRST_LINE_MAJOR=self.pixels.is_backward,
            SECOND_LINE_MAJOR=False,
            WRITTEN=written,
            REDUCED=reduced,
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
