"""How the direct kernels gather tiles into blocks, what a block keeps in LDS, and roughly what that costs."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from functools import cached_property, lru_cache
from math import hypot, lcm, prod

from hipfind.kernels.device import Device
from hipfind.solvers import roofline
from hipfind.solvers.common.box import AXES, C, D, H, N, W, box_of, few_waves_cost, memory_order
from hipfind.solvers.common.shape import even_share, even_shares
from hipfind.solvers.common.tiling import resident_blocks
from hipfind.solvers.conv.direct.stencil import Tile
from hipfind.solvers.plan import ACCESS_BYTES, ceil_div, round_up
from hipfind.solvers.steps import Statistics
from hipfind.solvers.steps.launches import table_bytes

_SECTOR_BYTES = 32
_LOOP_REGISTERS = 16  # for what a loop over boxes keeps from one to the next
_CACHED_BYTE_COST = 0.3  # of a byte that a neighbouring block has brought into L2, against one from memory


class Block:
    """It has `counts` tiles by axis. `stages` are its buffers in LDS, through which a `staged` target goes out."""

    def __init__(self, tile: Tile, counts: tuple[int, ...], device: Device, stages: int, staged: int) -> None:
        self.tile, self.counts, self.device, self.stages, self.staged = tile, counts, device, stages, staged
        stencil, gpu = tile.stencil, device.target
        self.is_persistent = stencil.for_weights or stages > 1
        self.grid = tuple(map(ceil_div, tile.counts, counts))
        self.threads = round_up(prod(counts) * tile.threads, gpu.wave_size)

        sizes = [count * size for count, size in zip(counts, tile.size, strict=True)]
        steps = [size if blocks > 1 else 0 for size, blocks in zip(sizes, self.grid, strict=True)]
        self.target = box_of(stencil.target, sizes, steps, [0] * len(AXES))
        sizes[C], steps[C] = (each[C] // stencil.outs * stencil.ins for each in (sizes, steps))
        spans = [axis.span(size) for axis, size in zip(stencil.axes, sizes, strict=True)]
        steps = [1 if step % it.up else step * it.stride // it.up for it, step in zip(stencil.axes, steps, strict=True)]
        self.source = box_of(stencil.source, spans, steps, [axis.origin(0) for axis in stencil.axes])

        size, (before, after) = stencil.source.dtype.size, self._margins()
        self.slot_pitch = 4 * (tile.parts * ceil_div(tile.held, 4) | 1)
        """Floats between two slots' weights in LDS: an odd number of chunks, against bank conflicts."""
        self.source_at = max(before, 0 if stencil.for_weights else counts[C] * self.slot_pitch * 4 // size)
        """Where the source's box starts in LDS. The weights, which come first, double as its margin."""
        if stencil.for_weights:
            self.stage_pitch, last_bytes = self.source.size + self.target.size, self.threads * tile.sums_bytes
            overhang = (tile.rows - 1) * self.target.pitches[H] + tile.columns * self.target.pitches[W]
            after = max(after - self.target.size, overhang)
        else:  # a persistent block's buffer also takes its box's table of statistics
            table = self.is_persistent * table_bytes(Statistics(), self.threads, tile.channels) // size
            self.stage_pitch, last_bytes = max(self.source.size, table), staged * size * self.target.size
        self.lds_bytes = max(size * (self.source_at + stages * self.stage_pitch + after), last_bytes)
        registers = tile.registers + _LOOP_REGISTERS * (stages > 1 and not stencil.for_weights)
        self.resident = resident_blocks(gpu, self.threads, registers, self.lds_bytes, gpu.chip.waves_per_cu)

    def _margins(self) -> tuple[int, int]:
        """How many elements before and after the source's box a thread may read, to mask them as padding."""
        tile, box = self.tile, self.source
        before = after = tile.stencil.chunk
        for index, size in tile.unrolled:
            axis = tile.stencil.axes[index]
            if box.whole[index]:
                end = axis.origin((axis.targets - 1) // size * size) + axis.span(size)
                before += max(0, -axis.origin(0)) * box.pitches[index]
                after += max(0, end - axis.sources) * box.pitches[index]
        return round_up(before, tile.stencil.chunk), round_up(after, tile.stencil.chunk)

    @cached_property
    def estimate_us(self) -> float:
        tile, stencil, device = self.tile, self.tile.stencil, self.device
        boxes = (self.source, self.target)
        issued = self.threads * (tile.thread_instructions(device.target) + 120)
        issued += 0 if stencil.for_weights else 6 * self.counts[C] * tile.parts * tile.held
        issued += sum(box.chunks * (8 if box.even else 14) for box in boxes[: 1 + (self.staged or stencil.for_weights)])
        blocks = prod(self.grid)
        compute_us = roofline.vector_us(device, issued * round_up(blocks, device.compute_units))

        needed = (stencil.source.elements + stencil.target.elements) * stencil.source.dtype.size
        # A pixel's other channels go to neighbouring blocks at the same time, which other planes' runs do not.
        overhead = _SECTOR_BYTES if stencil.channels_last else 4 * _SECTOR_BYTES
        copied = blocks * sum(box.chunks * ACCESS_BYTES + box.runs * overhead for box in boxes)
        memory_us = roofline.memory_us(device, needed + _CACHED_BYTE_COST * max(0, copied - needed))
        # Copying and computing overlap only between the blocks of a compute unit.
        together = min(self.resident, ceil_div(blocks, device.compute_units))
        idle = few_waves_cost(device.target, self.resident * self.threads)
        overlapped_us, exposed_us = hypot(compute_us, memory_us) * 0.8, min(compute_us, memory_us) / (2 * together)
        return roofline.LAUNCH_US + overlapped_us * idle + exposed_us

    @cached_property
    def thread_order(self) -> tuple[int, ...]:
        """The axes from fastest to slowest among the threads: the order with the fewest bank conflicts."""
        stencil = self.tile.stencil
        if stencil.channels_last:
            return min([(C, W, H, D, N), (C, H, W, D, N)], key=self.conflicts)
        if not (self.staged or stencil.for_weights):
            return memory_order(stencil.target)  # so that neighbouring threads store to neighbouring addresses
        return min([(W, H, D, C, N), (H, W, D, C, N), (W, C, H, D, N), (C, W, H, D, N)], key=self.conflicts)

    def conflicts(self, order: tuple[int, ...]) -> float:
        """LDS cycles for the first threads to read the corners of their windows, over those with no conflict."""
        tile, stencil = self.tile, self.tile.stencil
        size, banks = stencil.source.dtype.size, self.device.target.chip.lds_banks
        lanes = banks * 4 // max(4, prod(tile.source_vector) * size)
        words = []
        for place in itertools.islice(itertools.product(*(range(self.counts[axis]) for axis in order[::-1])), 64):
            start = {axis: index * tile.size[axis] for axis, index in zip(order[::-1], place, strict=True)}
            start[C] = start[C] // stencil.outs * stencil.ins
            offset = sum(stencil.axes[axis].origin(start[axis]) * self.source.pitches[axis] for axis in AXES)
            words.append(offset * size // 4)
        together = [set(words[first : first + lanes]) for first in range(0, len(words), lanes)]
        return sum(max(Counter(word % banks for word in each).values()) for each in together) / len(together)


@lru_cache(maxsize=8192)
def best_block(tile: Tile, device: Device, stages: int, staged: int, threads: int = 0, run_bytes: int = 0) -> Block:
    """The block of up to so many threads with the lowest estimate, or the smallest one if none fits.

    With channels last, it takes about `run_bytes` of each pixel.
    """
    tiles = threads // tile.threads
    while tiles >= tile.slots_per_group:
        blocks = (Block(tile, counts, device, stages, staged) for counts in _shapes(tile, tiles, run_bytes))
        if fitting := [block for block in blocks if block.lds_bytes <= device.target.lds_bytes]:
            return min(fitting, key=lambda block: block.estimate_us)
        tiles //= 2
    return Block(tile, (1, tile.slots_per_group, 1, 1, 1), device, stages, staged)


def _shapes(tile: Tile, tiles: int, run_bytes: int) -> Iterator[tuple[int, ...]]:
    """Ways to fill a block with at most so many tiles: even shares of the inner axes, and the rest from the outer."""
    counts, unit = tile.counts, tile.slots_per_group
    if tile.stencil.channels_last:
        slot_bytes = tile.channels * tile.stencil.target.dtype.size
        most = max(unit, min(tiles, run_bytes // slot_bytes))
        sectors = lcm(unit, max(1, _SECTOR_BYTES // slot_bytes))
        slots = min(counts[C], even_share(counts[C], most, sectors if sectors <= most else unit))
    else:
        slots = unit
    for columns in even_shares(counts[W], tiles // slots):
        for rows in even_shares(counts[H], tiles // (slots * columns)):
            for planes in even_shares(counts[D], tiles // (slots * columns * rows)):
                room = tiles // (columns * rows * planes)
                if tile.stencil.channels_last:
                    yield (even_share(counts[N], room // slots), slots, planes, rows, columns)
                    continue
                # Images share their weights, while channels make longer runs.
                for images in even_shares(counts[N], room // unit) if room >= 2 * unit else [1]:
                    yield (images, even_share(counts[C], room // images, unit), planes, rows, columns)
