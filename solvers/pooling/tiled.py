"""Small windows in both directions: a register tile of targets for each thread, from global memory or through LDS."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod

from hipfind.kernels.build import BuildValue
from hipfind.kernels.device import Device
from hipfind.solvers import roofline
from hipfind.solvers.plan import ACCESS_BYTES, Plan, Step, ceil_div
from hipfind.solvers.pooling.kernel import (
    KERNELS,
    Images,
    PackedSolver,
    WindowAxis,
    bounded_us,
    images_of,
    operations_per_tap,
    tensor_args,
    widths,
)
from hipfind.solvers.pooling.problem import PoolingProblem
from hipfind.solvers.solver import Config, Space

TILE_SIZES = {"tile_d": (1, 2, 4), "tile_h": (1, 2, 3, 4, 5, 7, 8), "tile_w": (1, 2, 4, 8)}
"""In outputs: a backward tile is that many strides long."""
MOST_RESULTS = 64
MOST_ROW_VALUES = 72
MOST_LOADS = 128
"""The kernel is unrolled, so this bounds its size and its compile time."""


@dataclass(frozen=True)
class PoolTiling:
    """One config's tiles, and what each costs a thread."""

    images: Images
    vector: int
    results: int
    """The registers that hold the tile's results."""
    row_values: int
    loads: int
    stores: int
    arithmetic: float

    @cached_property
    def image_tiles(self) -> int:
        return self.images.inner // self.vector * prod(axis.tiles for axis in self.images.axes)

    @property
    def tiles(self) -> int:
        return self.images.outer * self.image_tiles

    def params(self) -> dict[str, BuildValue]:
        return self.images.params() | {"VECTOR": self.vector}


def tiling_of(problem: PoolingProblem, config: Config) -> PoolTiling:
    return _tiling(problem, (config["tile_d"], config["tile_h"], config["tile_w"]), config["vector"])


@lru_cache(maxsize=4096)
def _tiling(problem: PoolingProblem, sizes: tuple[int, ...], vector: int) -> PoolTiling:
    images = images_of(problem)
    d, h, w = axes = tuple(axis.tiled(size) for axis, size in zip(images.axes, sizes, strict=True))
    reads_indices = problem.index_type is not None and w.backward
    saves_indices = problem.index_type is not None and not w.backward

    def run(*multiples: int) -> int:
        return widths(problem, *(each * vector for each in multiples))[-1] // vector if images.inner == vector else 1

    whole_loads, halo = divmod(w.span, run(w.sources, w.step))
    rows, row_pairs, targets = d.span * h.span, d.meetings * h.meetings, d.tile * h.tile * w.tile
    taps = row_pairs * w.meetings if reads_indices else rows * w.meetings + (row_pairs - rows) * w.tile
    conversions = (rows * w.span * (1 + reads_indices) + targets) * (problem.x.dtype.size == 2)
    return PoolTiling(
        images=Images(images.outer, images.inner, axes),
        vector=vector,
        results=targets * vector * (1 + saves_indices),
        row_values=w.span * vector * (1 + reads_indices),
        loads=rows * (whole_loads + min(halo, 2)) * (1 + reads_indices),
        stores=targets // run(w.targets, w.tile) * (1 + saves_indices),
        arithmetic=vector * (taps * operations_per_tap(problem) + conversions + targets),
    )


class _TileSolver(PackedSolver):
    usual: Config
    """The short list's values of the parameters that are not the tile's."""
    listed: int

    def reject(self, problem: PoolingProblem, device: Device) -> str | None:
        smallest = {**dict.fromkeys(TILE_SIZES, 1), "vector": 1, **self.usual}
        return super().reject(problem, device) or self.prune(problem, device, smallest)

    def space(self, problem: PoolingProblem, device: Device) -> Space:
        images = images_of(problem)
        return {
            name: [size for size in sizes if size == 1 or axis.tiled(size).tile < axis.targets + axis.tiled(2).tile]
            if axis.targets > 1
            else [1]
            for (name, sizes), axis in zip(TILE_SIZES.items(), images.axes, strict=True)
        } | {"vector": widths(problem, images.inner)}

    def prune(self, problem: PoolingProblem, device: Device, config: Config) -> str | None:
        tiling = tiling_of(problem, config)
        if tiling.results > MOST_RESULTS or tiling.row_values > MOST_ROW_VALUES:
            return "the window or the stride is too large for a tile in registers"
        if tiling.loads > MOST_LOADS:
            return f"a tile would take {tiling.loads} loads, and the limit is {MOST_LOADS}"
        return None

    def shortlist(self, problem: PoolingProblem, device: Device) -> list[Config]:
        return list(_best_tiles(self, problem, device))

    @staticmethod
    def _crowding(tiling: PoolTiling) -> float:
        """How much a tile's registers cost in threads that could have hidden latency."""
        return 1 + max(0, tiling.results + tiling.row_values - 56) / 400


@lru_cache(maxsize=1024)
def _best_tiles(solver: _TileSolver, problem: PoolingProblem, device: Device) -> list[Config]:
    """The best estimate, then the best among ever smaller tiles, since the estimate knows least about latency."""
    space = dict(solver.space(problem, device))
    space["vector"] = space["vector"][-2:]
    names = [*TILE_SIZES, "vector"]
    points = (dict(zip(names, values, strict=True)) for values in itertools.product(*map(space.__getitem__, names)))
    configs = [point | dict(solver.usual) for point in points]
    ranked = sorted(
        (config for config in configs if solver.prune(problem, device, config) is None),
        key=lambda config: solver.estimate_us(problem, device, config),
    )
    chosen: list[Config] = ranked[:1]  # type: ignore[assignment]
    for config in ranked:
        if tiling_of(problem, config).results * 3 <= tiling_of(problem, chosen[-1]).results * 2:
            chosen.append(config)
    return (chosen + [config for config in ranked[: solver.listed] if config not in chosen])[: solver.listed]


class Tiled(_TileSolver):
    """Vectorised over channels where they are last, and along rows where their length allows."""

    id = "pool_tiled"
    files = (KERNELS / "tiled.hip",)
    usual = {"threads": 128, "read_once": 0}  # noqa: RUF012
    listed = 3

    def space(self, problem: PoolingProblem, device: Device) -> Space:
        return {**super().space(problem, device), "threads": (128, 256), "read_once": (0, 1)}

    def estimate_us(self, problem: PoolingProblem, device: Device, config: Config) -> float:
        tiling = tiling_of(problem, config)
        d, h, w = tiling.images.axes
        size, inner = problem.x.dtype.size, tiling.images.inner

        def access_cost(pixels: int) -> float:
            """An access takes a cycle for each cache line that its wave touches: one instruction per byte and lane."""
            apart = tiling.vector * size * (pixels if inner * size < 64 else 1)
            return min(max(apart, 4), 128)

        # Stores that fill only part of a sector reach L2 one by one.
        cache = tiling.loads * access_cost(w.step) + 2 * tiling.stores * access_cost(w.tile)
        instructions = 50 + tiling.arithmetic + 3 * (tiling.loads + tiling.stores)
        halo_bytes = (d.span * h.span - d.step * h.step) * w.step * tiling.vector * size
        per_tile = max(instructions, cache) + min(instructions, cache) / 4
        time_us = bounded_us(problem, device, tiling.tiles * per_tile, tiling.tiles)
        narrow = 1 + 0.5 / (tiling.results * size / tiling.stores)
        return (time_us + roofline.memory_us(device, tiling.tiles * max(halo_bytes, 0)) / 8) * (
            self._crowding(tiling) * narrow
        )

    def plan(self, problem: PoolingProblem, device: Device, config: Config) -> Plan:
        tiling, threads = tiling_of(problem, config), config["threads"]
        program = self.program(problem, **tiling.params(), THREADS=threads, READ_ONCE=config["read_once"])
        return Plan([Step(program, "pool_tiled", (ceil_div(tiling.tiles, threads),), threads, tensor_args(problem))])


@dataclass(frozen=True)
class _Staging:
    """A block's share of the bands of staged.hip, and the 16-byte chunks that hold its two ranges."""

    in_depth: bool
    bands: int
    blocks: int
    tiles: int
    source_chunks: int
    target_chunks: int
    lds_bytes: int


def _staging(problem: PoolingProblem, config: Config) -> _Staging:
    tiling = tiling_of(problem, config)
    images = tiling.images
    in_depth = images.axes[0].size * images.axes[0].outputs * images.axes[0].window > 1
    slowest, *faster = images.axes if in_depth else images.axes[1:]
    band_tiles, all_bands = tiling.image_tiles // slowest.tiles, images.outer * slowest.tiles
    bands = min(max(config["threads"] * config["rounds"] // band_tiles, 1), all_bands)
    chunk = ACCESS_BYTES // problem.x.dtype.size

    def chunks(rows: int, lengths: list[int]) -> int:
        return ceil_div(rows * prod(lengths) * images.inner + chunk - 1, chunk)

    sources = chunks(_rows_read(slowest, bands), [axis.sources for axis in faster])
    targets = chunks(bands * min(slowest.tile, slowest.targets), [axis.targets for axis in faster])
    index_bytes = problem.index_type.size if problem.index_type else 0
    lds_bytes = (sources + targets) * ACCESS_BYTES + (sources if slowest.backward else targets) * chunk * index_bytes
    return _Staging(in_depth, bands, ceil_div(all_bands, bands), bands * band_tiles, sources, targets, lds_bytes)


def _rows_read(axis: WindowAxis, bands: int) -> int:
    """The most rows that so many neighbouring bands read, wherever they start and however many images they cross."""
    if bands % axis.tiles == 0:
        return bands // axis.tiles * axis.sources
    gap = axis.sources - axis.tiles * axis.step
    crossings = ceil_div(bands - 1, axis.tiles) if gap > 0 else (bands - 1) // axis.tiles
    return (bands - 1) * axis.step + axis.span + crossings * gap


class Staged(_TileSolver):
    """For rows and pixels whose length is no multiple of a vector: global memory still moves in aligned 16 bytes."""

    id = "pool_staged"
    files = (KERNELS / "staged.hip",)
    usual = {"threads": 128, "rounds": 2}  # noqa: RUF012
    listed = 2
    MOST_CHUNKS_PER_THREAD = 24
    """A thread holds its share of the source in registers on the way to LDS."""

    def reject(self, problem: PoolingProblem, device: Device) -> str | None:
        if (reason := super().reject(problem, device)) or images_of(
            problem
        ).inner * problem.x.dtype.size % ACCESS_BYTES:
            return reason
        return "its pixels are whole vectors, so staging them gains nothing"

    def space(self, problem: PoolingProblem, device: Device) -> Space:
        return {**super().space(problem, device), "threads": (128, 256), "rounds": (1, 2, 4, 8)}

    def prune(self, problem: PoolingProblem, device: Device, config: Config) -> str | None:
        if reason := super().prune(problem, device, config):
            return reason
        staging = _staging(problem, config)
        limit = min(device.target.lds_bytes, 96 * 1024)
        if staging.lds_bytes > limit or staging.source_chunks > self.MOST_CHUNKS_PER_THREAD * config["threads"]:
            return f"a block's rows would take {staging.lds_bytes} bytes of LDS"
        return None

    def estimate_us(self, problem: PoolingProblem, device: Device, config: Config) -> float:
        tiling, staging, threads = tiling_of(problem, config), _staging(problem, config), config["threads"]
        chunks = staging.source_chunks + staging.target_chunks
        slots = ceil_div(staging.tiles, device.target.wave_size) * device.target.wave_size
        per_block = threads * 80 + chunks * 12 + slots * (40 + tiling.arithmetic + 4 * (tiling.loads + tiling.stores))
        time_us = bounded_us(problem, device, staging.blocks * per_block, staging.blocks * threads)
        halo_us = roofline.memory_us(device, max(staging.blocks * staging.lds_bytes - problem.moved_bytes, 0)) / 4
        # Blocks take turns at loading, so several must fit a compute unit.
        waiting = 1 + staging.lds_bytes / device.target.lds_bytes_per_cu
        return (time_us + halo_us) * self._crowding(tiling) * waiting

    def plan(self, problem: PoolingProblem, device: Device, config: Config) -> Plan:
        staging, threads = _staging(problem, config), config["threads"]
        program = self.program(
            problem,
            **tiling_of(problem, config).params(),
            THREADS=threads,
            READ_ONCE=False,
            BANDS=staging.bands,
            BANDS_IN_DEPTH=staging.in_depth,
            SOURCE_CHUNKS=staging.source_chunks,
            TARGET_CHUNKS=staging.target_chunks,
        )
        return Plan([Step(program, "pool_staged", (staging.blocks,), threads, tensor_args(problem), staging.lds_bytes)])
