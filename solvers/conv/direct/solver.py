"""Direct convolution on the vector units, for depthwise problems and others with few channels per group."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import islice
from math import inf, prod

from hipfind.kernels.build import SOURCE_ROOT, BuildParams, BuildValue, Program
from hipfind.kernels.chips import SIMDS_PER_CU, Feature
from hipfind.kernels.device import Device
from hipfind.solvers import roofline
from hipfind.solvers.common.box import C, D, H, W, few_waves_cost, memory_order
from hipfind.solvers.common.shape import distinct
from hipfind.solvers.common.tiling import is_buffered
from hipfind.solvers.conv.direct.block import Block, best_block
from hipfind.solvers.conv.direct.stencil import Stencil, StencilAxis, Tile, stencil_of
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.plan import Plan, Step, Workspace, ceil_div, index_type, tensor_arg
from hipfind.solvers.solver import Config, Solver, Space, points
from hipfind.solvers.steps import ELEMENT_WISE_STORES, PADDING, STATISTICS, Statistics
from hipfind.solvers.steps.arguments import epilogue_args, epilogue_params
from hipfind.solvers.steps.launches import STATISTICS_FILE, StatisticsOutput, statistics_output, table_bytes
from hipfind.solvers.steps.problem import step_of

MOST_CHANNEL_PAIRS = 256
MOST_FILTER_WIDTH = 128
_TILE_PARAMETERS = ("rows", "columns", "channels", "walk")
_MOST_STRIDE = 8
_MOST_WINDOW = 272  # the compilers unroll a window's rows and columns, used or not
_MOST_PRODUCTS = 3200  # keeps a kernel within the instruction cache, and its compile near a second
_FEW_PRODUCTS = 800  # about 20 kB of code. On Hopper, longer code ran further behind its count of instructions.
_FEW_REGISTERS, _MOST_REGISTERS = 88, 192
_PAIRED_REGISTERS = 128  # pairs of operands can double them, and CDNA's beyond 256 serve only through moves
_SUM_THREADS = 256
_CONFLICT_COST = 0.1  # a guess for AMD, where it mostly breaks ties between shapes of a block
_MEMORY_BOUND_TAPS = 25
_UNEVEN_WAVES_EXPONENT = 0.2  # 3 or 6 waves leave some SIMDs less to do. Fitted to trials on an H100.
_WALKS = (1, 2, 4, 7)

_TileCost = Callable[[Tile, Device], float]
_cached_tile = lru_cache(maxsize=8192)(Tile)


class _DirectSolver(Solver[ConvProblem]):
    """What the two kernels' solvers share.

    `rows`, `columns` and `channels` are a thread's tile, and `threads` is the most in a block. With channels last, a
    block takes about `run_bytes` of each pixel. The block's shape follows from these. A thread takes `walk` tiles
    from a box. With 2 `stages`, a block takes several boxes, and copies one while it computes another.
    """

    operation = "conv"
    for_weights: bool

    def reject(self, problem: ConvProblem, device: Device) -> str | None:
        geometry = problem.geometry
        if (geometry.direction == "backward_weights") != self.for_weights:
            return f"it computes {'only' if self.for_weights else 'no'} weight gradients"
        if geometry.c_per_group * geometry.k_per_group > MOST_CHANNEL_PAIRS:
            return f"a group's input channels times its output channels must not pass {MOST_CHANNEL_PAIRS}"
        if geometry.filter[2] > MOST_FILTER_WIDTH:
            return f"the filter must not be wider than {MOST_FILTER_WIDTH}"
        if max(geometry.strides) > _MOST_STRIDE:
            return f"no stride may pass {_MOST_STRIDE}"
        is_w_packed = geometry.w.is_channels_first or geometry.w.is_channels_last
        if not (memory_order(geometry.x) and memory_order(geometry.y)) or (self.for_weights and not is_w_packed):
            return "tensors must be packed or some channels of a packed one, with channels first or last"
        if max(*geometry.x.lengths, *geometry.y.lengths, *geometry.pads) * max(geometry.strides) >= 2**28:
            return "an axis is too long"
        if next(self.configs(problem, device), None) is None:
            return "no tile's window fits the registers and LDS"
        return None

    def space(self, problem: ConvProblem, device: Device) -> Space:
        return _space(stencil_of(problem.geometry), device.target.wave_size)

    def prune(self, problem: ConvProblem, device: Device, config: Config) -> str | None:
        tile = _tile(problem, config)
        if reason := _misfit(tile, device, config.get("stages", 1), config.get("staged", 0)):
            return reason
        if tile.slots_per_group * tile.threads > config["threads"]:
            return "one group needs more threads"
        # CDNA's packed multiply-adds want their operands in pairs, which can nearly double the count.
        target = device.target
        if config["threads"] * tile.registers > target.registers_per_cu * 200 // target.registers_per_thread:
            return "the block needs too many registers"
        return None

    def estimate_us(self, problem: ConvProblem, device: Device, config: Config) -> float:
        block = _block(problem, device, config)
        busy_us, blocks, units = block.estimate_us, _blocks(block, config), device.compute_units
        if not (self.for_weights or device.target.has(Feature.ASYNC_COPY)):
            busy_us *= 1 + _CONFLICT_COST * (block.conflicts(block.thread_order) - 1)
        if block.tile.stencil.channels_last and not self.for_weights and problem.geometry.taps > _MEMORY_BOUND_TAPS:
            waves = block.threads // device.target.wave_size
            busy_us *= (2 ** (waves - 1).bit_length() / waves) ** _UNEVEN_WAVES_EXPONENT
        if not block.is_persistent:
            return busy_us
        busiest, turns = ceil_div(blocks, units), ceil_div(prod(block.grid), blocks)
        imbalance = busiest * turns / ceil_div(prod(block.grid), units)
        idle = max(1.0, 256 / (min(busiest, block.resident) * block.threads))
        summing_us = roofline.vector_us(device, blocks * block.threads * (4 * block.tile.held + 100))
        summing_us += roofline.LAUNCH_US * (blocks > block.grid[C])
        return busy_us * imbalance * idle + self.for_weights * summing_us

    def shortlist(self, problem: ConvProblem, device: Device) -> list[Config]:
        """The best few tiles, each in its best block. Shaping a block is slow, so only promising tiles get one."""

        def best(count: int, cost: _TileCost, **part: tuple[int, ...]) -> list[Config]:
            estimate_us = partial(self.estimate_us, problem, device)
            tiles = self._promising(problem, device, count, cost, part)
            return sorted((min(configs, key=estimate_us) for configs in tiles), key=estimate_us)

        listed, is_async = best(8, _tile_cost)[:4], device.target.has(Feature.ASYNC_COPY)
        # Only a measurement can tell whether many waves or few instructions matter more. So one tile is of the kind
        # that the estimate does not favour. With statistics, a block ends in two barriers that only others can hide.
        if not is_async or step_of(Statistics, problem.stores):
            listed += best(1, _small_tile_work if is_async else _tile_work)
        # Nor does the estimate know what a loop gains: short code, or copies that overlap a block's own products.
        if not self.for_weights and "stages" in self.space(problem, device):
            listed += best(3, partial(_short_tile_cost, stages=1), walk=_WALKS[1:])[:1]
            if is_async:
                listed += best(3, partial(_short_tile_cost, stages=2), walk=_WALKS, stages=(2,))[:1]
        return distinct(listed)

    def favourites(self, problem: ConvProblem, device: Device) -> list[Config]:
        def oddness(config: Config) -> int:
            return abs(config["threads"] - 128) + abs(config.get("run_bytes", 128) - 128)

        return [min(configs, key=oddness) for configs in self._promising(problem, device, 2, _tile_cost, {})]

    def _promising(
        self, problem: ConvProblem, device: Device, count: int, cost: _TileCost, part: Space
    ) -> list[list[Config]]:
        """The usual configs of so many of the tiles that cost least, in a part of the space."""
        part = part if self.for_weights else {"walk": (1,), "stages": (1,), **part}
        space = {name: part.get(name, values) for name, values in self.space(problem, device).items()}
        shapes = points({name: space[name] for name in space if name in _TILE_PARAMETERS})
        parts = {_tile(problem, shape): {**space, **{it: (shape[it],) for it in shape}} for shape in shapes}
        most_registers = _PAIRED_REGISTERS if device.target.has(Feature.PACKED_FP32) else inf
        ranked = sorted(parts, key=lambda tile: (tile.registers > most_registers, cost(tile, device)))

        def usual(tile: Tile) -> list[Config]:
            configs = list(self._configs_in(problem, device, parts[tile]))
            return [each for each in configs if _is_usual(tile, device, each)] or configs

        return list(islice(filter(None, map(usual, ranked)), count))


class ConvDirect(_DirectSolver):
    """Forward and backward data for depthwise filters and small groups, on the vector units.

    With `staged`, the result goes out through LDS, in whole chunks.
    """

    id = "conv_direct"
    files = (SOURCE_ROOT / "conv/direct.hip", STATISTICS_FILE)
    for_weights = False
    takes_fused = True
    steps = ELEMENT_WISE_STORES | PADDING | STATISTICS

    def accepts(self, problem: ConvProblem, device: Device, config: Config) -> bool:
        """A config that names no walk and no stages, as an earlier release stored it, has one of each."""
        filled = {"walk": 1, "stages": 1, **config}
        return super().accepts(problem, device, config) or super().accepts(problem, device, filled)

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        block = _block(problem, device, config)
        workspace, written, lds_bytes = Workspace(), StatisticsOutput(), block.lds_bytes
        if statistics := step_of(Statistics, problem.stores):
            parts = prod(block.grid[axis] for axis in statistics.axes(len(block.grid)))
            written = statistics_output(statistics, problem.y, parts, workspace if parts > 1 else None)
            lds_bytes = max(lds_bytes, table_bytes(statistics, block.threads, block.tile.channels))
        params = _params(block, blocks := _blocks(block, config)) | epilogue_params(problem) | dict(written.params)
        program = Program(self.files[0], BuildParams(**params, SLOT_PITCH=block.slot_pitch, STAGE_TARGET=block.staged))
        args = [*map(tensor_arg, block.tile.stencil.names), *epilogue_args(problem), *written.args]
        main = Step(program, "conv_direct", (blocks,), block.threads, args, lds_bytes)
        return Plan([main, *written.after], workspace.size_bytes)


class ConvDirectWeights(_DirectSolver):
    """The weight gradient for depthwise filters and small groups, on the vector units.

    The batch and the image are split into `quarter_fills` / 4 times as many blocks as the device holds at once. 0 means
    no split, and so no workspace.
    """

    id = "conv_direct_weights"
    version = 2
    files = (SOURCE_ROOT / "conv/direct_weights.hip",)
    for_weights = True

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        geometry, block = problem.geometry, _block(problem, device, config)
        blocks, weights = _blocks(block, config), geometry.w.elements
        splits = blocks // block.grid[C]
        columns = next((count for count in (128, 32) if splits * count <= 8 * _SUM_THREADS), 8)
        summing = {"SPLITS": splits, "WEIGHTS": weights, "SUM_THREADS": _SUM_THREADS, "SUM_COLUMNS": columns}
        params = BuildParams(**_params(block, blocks, splits * weights), **summing, SOURCE_SIZE=block.source.size)
        program, workspace, dw = Program(self.files[0], params), Workspace(), tensor_arg(geometry.w_name)
        sums = workspace.take(4 * splits * weights) if splits > 1 else dw
        args = [tensor_arg(geometry.x_name), tensor_arg(geometry.y_name), sums]
        steps = [Step(program, "conv_direct_weights", (blocks,), block.threads, args, block.lds_bytes)]
        if splits > 1:
            steps.append(Step(program, "conv_direct_sum", (ceil_div(weights, columns),), _SUM_THREADS, [sums, dw]))
        return Plan(steps, workspace.size_bytes)


def _tile(problem: ConvProblem, config: Config) -> Tile:
    return _cached_tile(stencil_of(problem.geometry), *(config.get(name, 1) for name in _TILE_PARAMETERS))


def _block(problem: ConvProblem, device: Device, config: Config) -> Block:
    shape = (config.get("stages", 1), config.get("staged", 0), config["threads"], config.get("run_bytes", 0))
    return best_block(_tile(problem, config), device, *shape)


def _is_usual(tile: Tile, device: Device, config: Config) -> bool:
    """Whether a config is worth a plain find's while."""
    is_async = device.target.has(Feature.ASYNC_COPY)
    if config["threads"] not in (128, 256):
        return False
    if tile.stencil.for_weights:  # only asynchronous copies go on during the products
        return config["quarter_fills"] == 4 and config["stages"] == 1 + is_async
    # Staging frees the order of the threads, which AMD's LDS needs to serve reads under 16 bytes without conflicts.
    least = max(tile.columns, 4 if is_async else tile.stencil.chunk)
    return config["staged"] == (not tile.stencil.channels_last and tile.target_vector.columns < least)


@lru_cache(maxsize=256)
def _space(stencil: Stencil, wave_size: int) -> Space:
    geometry = stencil.geometry
    powers = (1, 2, 4, 8)
    channels = {count for count in (*powers, 3) if stencil.outs % count == 0}
    if stencil.channels_last:
        channels |= {count * stencil.outs for count in powers if geometry.groups % count == 0}
    space = {
        "rows": sorted({1, *_tile_lengths(stencil.axes[H], (1, 2, 4, 7, 8))}),
        "columns": _tile_lengths(stencil.axes[W], (1, 2, 4, 7, 8, 14, 16)),
        "channels": sorted(count for count in channels if count <= powers[-1]),
        "threads": [waves * wave_size for waves in (1, 2, 4, 8, 16) if 64 <= waves * wave_size <= 512],
    }
    if stencil.channels_last:
        pixel_bytes = stencil.target.lengths[C] * stencil.target.dtype.size
        space["run_bytes"] = [32, *(run for run in (64, 128, 256, 512) if run // 2 < pixel_bytes)]
    if not stencil.for_weights:  # a staged target takes the place of the source, so nothing can follow it
        in_pixels = stencil.channels_last and stencil.target.strides[C] == 1
        return space | ({"staged": [0], "walk": [*_WALKS], "stages": [1, 2]} if in_pixels else {"staged": [0, 1]})
    walks = _tile_lengths(stencil.axes[H], (1, 2, 4, 7, 8, 14, 16) if geometry.taps > 49 else (1, 2))
    return space | {"walk": sorted({1, *walks}), "stages": [1, 2], "quarter_fills": [0, 2, 4, 8]}


def _tile_lengths(axis: StencilAxis, usual: tuple[int, ...]) -> list[int]:
    """Multiples of a backward stride, less those that would spend over a fifth of their work past the axis's end."""
    lengths = {min(axis.targets, each) for each in (*usual, 3 * axis.up, 2 * axis.up, axis.up) if each % axis.up == 0}
    lengths = {each for each in lengths if each in usual or each == axis.targets or axis.up > 1}
    return sorted(
        each for each in lengths if each == min(lengths) or ceil_div(axis.targets, each) * each <= 1.25 * axis.targets
    )


@lru_cache(maxsize=8192)
def _misfit(tile: Tile, device: Device, stages: int, staged: int) -> str | None:
    axes = tile.stencil.axes
    if any(size % axes[axis].up for axis, size in tile.unrolled if size < axes[axis].targets):
        return "backward, a tile must be a multiple of the stride"
    if any(axes[axis].span(size) > _MOST_WINDOW for axis, size in tile.unrolled):
        return "the tile's window is too large"
    if tile.products > _MOST_PRODUCTS:
        return "the tile needs too many instructions"
    if tile.registers > min(_MOST_REGISTERS, device.target.registers_per_thread):
        return "the tile needs too many registers"
    if tile.walk > 1 and tile.rows * tile.walk > axes[H].targets:
        return "a thread would walk past the image"
    if best_block(tile, device, stages, staged).lds_bytes > device.target.lds_bytes:
        return "the tile's window does not fit LDS"
    return None


def _tile_work(tile: Tile, device: Device) -> float:
    """Instructions on the busiest lane, where there may be too few tiles to fill the device."""
    per_thread = tile.thread_instructions(device.target) + 200
    return per_thread * (prod(tile.counts) * tile.threads + 384 * device.compute_units) * (1 + tile.registers / 1000)


def _small_tile_work(tile: Tile, device: Device) -> float:
    return _tile_work(tile, device) if tile.registers <= _FEW_REGISTERS else inf


def _short_tile_cost(tile: Tile, device: Device, stages: int) -> float:
    """Of a tile with short code, whose buffers leave room for three waves on each SIMD."""
    fits = stages * tile.box_bytes * 3 * SIMDS_PER_CU * device.target.wave_size <= device.target.lds_bytes_per_cu
    return _tile_cost(tile, device) if fits and tile.products <= _FEW_PRODUCTS else inf


def _tile_cost(tile: Tile, device: Device) -> float:
    """The work, and the cost of the few waves that a large tile leaves room for."""
    target, stencil, held_bytes = device.target, tile.stencil, tile.box_bytes
    if stencil.for_weights:
        boxes = (held_bytes + prod(tile.size) * stencil.target.dtype.size) / tile.parts
        held_bytes = max(boxes, tile.sums_bytes)
    threads = min(target.lds_bytes_per_cu / held_bytes, target.registers_per_cu / tile.registers)
    return _tile_work(tile, device) * few_waves_cost(target, threads)


def _blocks(block: Block, config: Config) -> int:
    """If they are persistent, the fewest that give none more boxes than the wanted number of blocks would."""
    if not block.is_persistent:
        return prod(block.grid)
    wanted = config.get("quarter_fills", 4) * block.resident * block.device.compute_units // (4 * block.grid[C])
    boxes = prod(block.grid) // block.grid[C]
    return block.grid[C] * ceil_div(boxes, ceil_div(boxes, max(1, wanted)))


def _params(block: Block, blocks: int, workspace_elements: int = 0) -> dict[str, BuildValue]:
    tile, stencil = block.tile, block.tile.stencil
    # A box may hang over its tensor's end, and the offsets of what hangs over must not wrap either.
    reach = max(stencil.geometry.w.span, *(box.tensor.span + box.overhang for box in (block.source, block.target)))
    order = sorted(memory_order(stencil.source), key=lambda axis: block.is_persistent and axis != C)
    return {
        "T": stencil.source.dtype,
        "INDEX": index_type(reach, workspace_elements),
        "BUFFERED": is_buffered(block.device.target, reach * stencil.source.dtype.size),
        "THREADS": block.threads,
        "RESIDENT_BLOCKS": block.resident,
        "BLOCK": (*block.counts, *block.thread_order),
        "GRID": (*block.grid, *order),
        "BLOCKS": blocks,
        "STAGES": block.stages,
        "STAGE_PITCH": block.stage_pitch,
        "SOURCE_BOX": block.source.fields(block.threads, tile.source_vector),
        "TARGET_BOX": block.target.fields(block.threads, tile.target_vector),
        "SOURCE_AT": block.source_at,
        "PLANES": (*stencil.axes[D], 1),
        "ROWS": (*stencil.axes[H], tile.rows),
        "COLUMNS": (*stencil.axes[W], tile.columns),
        "WALK": tile.walk,
        "ROLL_ROWS": tile.rolls_rows,
        "GROUPS": stencil.geometry.groups,
        "GROUPS_AT_ONCE": tile.groups,
        "INS_PER_GROUP": stencil.ins,
        "OUTS_PER_GROUP": stencil.outs,
        "INS": tile.ins,
        "OUTS": tile.outs,
        "WEIGHT_STRIDES": stencil.weight_strides,
    }
