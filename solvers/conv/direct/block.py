"""How the direct kernels gather tiles into blocks, what a block keeps in LDS, and roughly what that costs."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import hypot, lcm, prod

from hipfind.kernels.device import Device
from hipfind.solvers import roofline
from hipfind.solvers.common.box import AXES, Box, C, D, H, N, W, box_of, few_waves_cost, memory_order
from hipfind.solvers.common.shape import even_share, even_shares
from hipfind.solvers.common.tiling import resident_blocks
from hipfind.solvers.conv.direct.stencil import Tile
from hipfind.solvers.plan import ACCESS_BYTES, ceil_div, round_up

_SECTOR_BYTES = 32
_CACHED_BYTE_COST = 0.3  # of a byte that a neighbouring block has brought into L2, against one from memory


@dataclass(frozen=True)
class Block:
    tile: Tile
    counts: tuple[int, ...]
    """Tiles by axis."""
    device: Device
    stages: int
    """For a weight gradient, the pairs of boxes in LDS. Otherwise 1 if the target goes out through LDS, else 0."""

    @cached_property
    def grid(self) -> tuple[int, ...]:
        return tuple(map(ceil_div, self.tile.counts, self.counts))

    @cached_property
    def threads(self) -> int:
        return round_up(prod(self.counts) * self.tile.threads, self.device.target.wave_size)

    @cached_property
    def target(self) -> Box:
        spans = [count * size for count, size in zip(self.counts, self.tile.size, strict=True)]
        steps = [span if blocks > 1 else 0 for span, blocks in zip(spans, self.grid, strict=True)]
        return box_of(self.tile.stencil.target, spans, steps, [0] * len(AXES))

    @cached_property
    def source(self) -> Box:
        stencil = self.tile.stencil
        sizes = [count * size for count, size in zip(self.counts, self.tile.size, strict=True)]
        sizes[C] = sizes[C] // stencil.outs * stencil.ins
        spans = [axis.span(size) for axis, size in zip(stencil.axes, sizes, strict=True)]
        steps = [
            0 if blocks == 1 else 1 if size % axis.up else size * axis.stride // axis.up
            for axis, size, blocks in zip(stencil.axes, sizes, self.grid, strict=True)
        ]
        return box_of(stencil.source, spans, steps, [axis.origin(0) for axis in stencil.axes])

    @cached_property
    def slot_pitch(self) -> int:
        """Floats between two slots' weights in LDS: an odd number of chunks, against bank conflicts."""
        return 4 * (self.tile.parts * ceil_div(self.tile.held, 4) | 1)

    @cached_property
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
    def source_at(self) -> int:
        """Where the source's box starts in LDS. The weights, which come first, double as its margin."""
        stencil = self.tile.stencil
        weights = 0 if stencil.for_weights else self.counts[C] * self.slot_pitch * 4 // stencil.source.dtype.size
        return max(weights, self._margins[0])

    @property
    def target_at(self) -> int:
        return self.source_at + self.source.size

    @property
    def stage_pitch(self) -> int:
        return self.source.size + self.target.size

    @cached_property
    def lds_bytes(self) -> int:
        tile, size = self.tile, self.tile.stencil.source.dtype.size
        if not tile.stencil.for_weights:
            return size * max(self.target_at + self._margins[1], self.target.size if self.stages else 0)
        overhang = (tile.rows - 1) * self.target.pitches[H] + tile.columns * self.target.pitches[W]
        boxes = self.source_at + self.stages * self.stage_pitch + max(self._margins[1] - self.target.size, overhang)
        return max(size * boxes, self.threads * tile.sums_bytes)

    @cached_property
    def resident(self) -> int:
        """How many such blocks a compute unit holds."""
        target = self.device.target
        return resident_blocks(target, self.threads, self.tile.registers, self.lds_bytes, target.chip.waves_per_cu)

    @cached_property
    def estimate_us(self) -> float:
        tile, stencil, device = self.tile, self.tile.stencil, self.device
        boxes = (self.source, self.target)
        issued = self.threads * (tile.thread_instructions(device.target) + 120)
        issued += 0 if stencil.for_weights else 6 * self.counts[C] * tile.parts * tile.held
        issued += sum(box.chunks * (8 if box.even else 14) for box in boxes[: 1 + bool(self.stages)])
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
    def conflicts(self) -> float:
        return self._conflicts(self.thread_order)

    @cached_property
    def thread_order(self) -> tuple[int, ...]:
        """The axes from fastest to slowest among the threads: the order with the fewest bank conflicts."""
        stencil = self.tile.stencil
        if stencil.channels_last:
            return min([(C, W, H, D, N), (C, H, W, D, N)], key=self._conflicts)
        if not self.stages:
            return memory_order(stencil.target)  # so that neighbouring threads store to neighbouring addresses
        return min([(W, H, D, C, N), (H, W, D, C, N), (W, C, H, D, N), (C, W, H, D, N)], key=self._conflicts)

    def _conflicts(self, order: tuple[int, ...]) -> float:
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


def smallest_block(tile: Tile, device: Device, stages: int) -> Block:
    return Block(tile, (1, tile.slots_per_group, 1, 1, 1), device, stages)


@lru_cache(maxsize=8192)
def best_block(tile: Tile, device: Device, stages: int, threads: int, run_bytes: int) -> Block:
    """The block of up to so many threads with the lowest estimate. The smallest block must fit.

    With channels last, it takes about `run_bytes` of each pixel.
    """
    tiles = threads // tile.threads
    while tiles >= tile.slots_per_group:
        blocks = (Block(tile, counts, device, stages) for counts in _shapes(tile, tiles, run_bytes))
        if fitting := [block for block in blocks if block.lds_bytes <= device.target.lds_bytes]:
            return min(fitting, key=lambda block: block.estimate_us)
        tiles //= 2
    return smallest_block(tile, device, stages)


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
