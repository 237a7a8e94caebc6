"""The group norm solvers: three methods, each built two ways, and a plain one that needs nothing."""

from __future__ import annotations

from collections.abc import Sequence

from hipfind.kernels.device import Device
from hipfind.solvers import roofline
from hipfind.solvers.common.shape import (
    DYNAMIC_THREADS,
    DYNAMIC_UNROLL,
    distinct,
    latency_us,
    power_of_two,
    powers_of_two,
)
from hipfind.solvers.norm.group.launches import FILE, SERIAL_FILE, serial_plan, tiled_plan
from hipfind.solvers.norm.group.layout import GroupLayout, Reading, layout_of, strided_layout, tile_widths
from hipfind.solvers.norm.group.tiles import GroupTiles
from hipfind.solvers.norm.launches import (
    DEFAULT_STREAM,
    MOST_LDS_BYTES,
    STREAMS,
    Method,
    MethodSolver,
    NormSolver,
    nearest_config,
    traffic_us,
)
from hipfind.solvers.norm.problem import GroupnormProblem
from hipfind.solvers.plan import Plan, ceil_div
from hipfind.solvers.solver import Config, Space

_UNROLLS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16)
_PARTIALS_PER_THREAD = 8
"""Past this many, a launch of its own merges the partial sums sooner than every block could."""
_MOST_DIRECT_ACROSS = 256
"""A block of this many threads has room in LDS for the sums of any group norm."""
_PURPOSES = {
    Method.DIRECT: "Group norm with a block for each group, which reads a small group only once.",
    Method.SPLIT: "Group norm with blocks sharing each group: one launch sums, and the next applies.",
    Method.PIPELINED: "Group norm of large data, applying each group while it is still in L2.",
}


class Groupnorm(MethodSolver[GroupnormProblem]):
    operation = "groupnorm"
    files = (FILE,)
    purposes = _PURPOSES

    def _tiles(self, problem: GroupnormProblem, device: Device, config: Config) -> GroupTiles:
        return GroupTiles(problem, device, layout_of(problem, self.dynamic), self.dynamic, config)

    def _widths(self, problem: GroupnormProblem) -> Sequence[int]:
        each = layout_of(problem, self.dynamic).thread_channels
        least = problem.group_channels if self._method == Method.DIRECT else 1
        widths = tile_widths(problem.channels, problem.group_channels, each)
        return [width for width in widths if least <= width <= _MOST_DIRECT_ACROSS * each]

    def reject(self, problem: GroupnormProblem, device: Device) -> str | None:
        if not self._widths(problem):
            return f"a block cannot take a whole group of {problem.group_channels} channels"
        if self._method != Method.PIPELINED:
            return None
        if problem.dx and not problem.saved:
            return "without saved statistics the backward direction takes three passes, and it has two"
        if layout_of(problem, self.dynamic).reading == Reading.STRIDED:
            return "it reads whole vectors, which needs channels first or last and equal strides throughout"
        return None

    def space(self, problem: GroupnormProblem, device: Device) -> Space:
        few_registers = layout_of(problem, self.dynamic).thread_channels == 1 or not problem.dx
        most = 1024 if few_registers and self._method == Method.DIRECT and not self.dynamic else DYNAMIC_THREADS
        space = {"threads": powers_of_two(64, most), "width": self._widths(problem)}
        if self._method == Method.SPLIT:
            space |= {"blocks_per_cu": (1, 2, 3, 4, 6, 8, 16, 32, 64), "merge": (0, 1)}
        elif self._method == Method.PIPELINED:
            space |= {"batches": (1, 2, 4), "lag": (0, 1, 2, 3, 4, 6, 8)}
        if not self.dynamic:
            space |= {"unroll": _UNROLLS if self._method == Method.DIRECT else (2, 4, 8), "stream": STREAMS}
        return space

    def prune(self, problem: GroupnormProblem, device: Device, config: Config) -> str | None:
        tiles = self._tiles(problem, device, config)
        if tiles.across > tiles.threads:
            return "the block is narrower than that"
        if tiles.lds_bytes() > min(device.target.lds_bytes, MOST_LDS_BYTES):
            return "the sums would not fit LDS"
        if not self.dynamic and tiles.unroll > _most_unroll(tiles):
            return "a thread has fewer items than that, or too few registers for them"
        return None

    def shortlist(self, problem: GroupnormProblem, device: Device) -> list[Config]:
        space, configs = self.space(problem, device), []
        for wish in self._wishes(problem, device, space["width"]):
            config = nearest_config(space, {"stream": DEFAULT_STREAM, "merge": 0} | wish)
            tiles = self._tiles(problem, device, config)
            config["threads"] = max(config["threads"], power_of_two(tiles.across))
            while tiles.lds_bytes() > min(device.target.lds_bytes, MOST_LDS_BYTES):
                config["threads"] //= 2
            if "unroll" in config:
                config["unroll"] = _fitting_unroll(tiles, space["unroll"], wish["unroll"])
            if "merge" in config:
                config["merge"] = int(tiles.tile_groups * tiles.shares > _PARTIALS_PER_THREAD * tiles.threads)
            configs.append(config)
        return distinct(configs)

    def _wishes(self, problem: GroupnormProblem, device: Device, widths: Sequence[int]) -> list[dict[str, int]]:
        """Good values by rule of thumb, which may lie outside the space."""
        layout = layout_of(problem, self.dynamic)
        deep = DYNAMIC_UNROLL if self.dynamic or problem.dx else 8

        def width(items: int, row_bytes: int) -> int:
            return _width_for(problem, layout, widths, items, row_bytes)

        if self._method == Method.DIRECT:
            wishes = []
            for row_bytes, each in (32, 4), (64, 8):
                chosen = width(128 * each, row_bytes)
                threads = power_of_two(chosen // layout.thread_channels * layout.items // each)
                wishes.append({"threads": threads, "width": chosen, "unroll": _UNROLLS[-1]})
            return wishes
        if self._method == Method.PIPELINED:
            common = {"threads": 256, "width": width(256 * deep, 128), "unroll": deep}
            return [common | {"batches": 1, "lag": 2}, common | {"batches": 2, "lag": 1}]
        return [
            {"threads": 256, "width": width(1024, 128), "unroll": 4, "blocks_per_cu": 4},
            {"threads": 256, "width": width(256 * deep, 256), "unroll": deep, "blocks_per_cu": 16},
        ]

    def estimate_us(self, problem: GroupnormProblem, device: Device, config: Config) -> float:
        tiles, direct = self._tiles(problem, device, config), self._method == Method.DIRECT
        sums = (not problem.statistics_given) + bool(problem.dx)
        reread_bytes = (sums + bool(problem.dx)) * problem.x.elements * problem.x.dtype.size
        under_way = device.compute_units + (0 if direct else tiles.shares)
        share = 1 if self._method == Method.SPLIT else min(1, under_way / tiles.count)
        memory_us = traffic_us(problem, device, self._method, tiles.count, reread_bytes, share)
        trips = (sums + 1) * tiles.batches - sums * direct
        busy_us = max(memory_us, latency_us(device, tiles.count, tiles.threads, trips))
        if self._method == Method.SPLIT:
            launches = 1 + sums * (1 + config["merge"])
        else:
            launches = 1 + (not direct) + bool(tiles.parameter_blocks)
        return roofline.LAUNCH_US * launches + busy_us * (1.02 if self.dynamic else 1)

    def plan(self, problem: GroupnormProblem, device: Device, config: Config) -> Plan:
        return tiled_plan(self._tiles(problem, device, config), self._method)


def _width_for(
    problem: GroupnormProblem, layout: GroupLayout, widths: Sequence[int], items: int, row_bytes: int
) -> int:
    """The least width that gives a block so many items and, with channels last, so many bytes at each position."""
    least = ceil_div(items, layout.items) * layout.thread_channels
    if layout.channels_inner:
        least = max(least, row_bytes // problem.x.dtype.size)
    return next((width for width in widths if width >= least), widths[-1])


def _most_unroll(tiles: GroupTiles) -> int:
    """The most loads per tensor that a thread has registers for, and at most the next listed count past its items."""
    words = 64 if tiles.threads <= 512 else 40 if tiles.layout.thread_channels == 1 else 24
    needed = ceil_div(tiles.layout.items, tiles.lanes)
    return min(words // (8 if tiles.problem.dx else 4), max(2, power_of_two(needed)))


def _fitting_unroll(tiles: GroupTiles, unrolls: Sequence[int], wish: int) -> int:
    """The least that reads a thread's items in as few batches as the most that is allowed, up to the wish."""
    needed = ceil_div(tiles.layout.items, tiles.lanes)
    allowed = [unroll for unroll in unrolls if unroll <= min(wish, _most_unroll(tiles))]
    return min(allowed, key=lambda unroll: ceil_div(needed, unroll))


class SerialGroupnorm(NormSolver[GroupnormProblem]):
    """Any group norm in one launch with no workspace, one element at a time."""

    id = "groupnorm_serial"
    operation = "groupnorm"
    files = (SERIAL_FILE,)
    dynamic = True
    last_resort = True

    def _tiles(self, problem: GroupnormProblem, device: Device) -> GroupTiles:
        threads = min(max(64, power_of_two(problem.positions // DYNAMIC_UNROLL)), DYNAMIC_THREADS)
        return GroupTiles(problem, device, strided_layout(problem), True, {"threads": threads})

    def estimate_us(self, problem: GroupnormProblem, device: Device, config: Config) -> float:
        tiles = self._tiles(problem, device)
        passes = max(3, problem.samples) if problem.dx else 2
        trips = passes * problem.group_channels * tiles.batches
        busy_us = latency_us(device, problem.samples * problem.groups, tiles.threads, trips)
        return roofline.LAUNCH_US + max(busy_us, 2 * roofline.memory_us(device, problem.moved_bytes))

    def plan(self, problem: GroupnormProblem, device: Device, config: Config) -> Plan:
        return serial_plan(self._tiles(problem, device))


SOLVERS = (*(Groupnorm(method, dynamic) for dynamic in (True, False) for method in Method), SerialGroupnorm())
