"""The batchnorm solvers: three methods, each built two ways. The kernel that they use follows from the strides."""

from __future__ import annotations

from dataclasses import replace

from hipfind.kernels.device import Device
from hipfind.kernels.formulas import least
from hipfind.solvers import roofline
from hipfind.solvers.common.shape import DYNAMIC_THREADS, distinct, latency_us, power_of_two, powers_of_two
from hipfind.solvers.norm.batch.launches import FILE, Launches
from hipfind.solvers.norm.batch.layout import BatchnormKind, BatchnormLayout, has_sums, layout_of, read_tensors
from hipfind.solvers.norm.launches import (
    DEFAULT_STREAM,
    STREAMS,
    Method,
    MethodSolver,
    nearest_config,
    traffic_us,
)
from hipfind.solvers.norm.problem import BatchnormProblem
from hipfind.solvers.plan import Plan, ceil_div
from hipfind.solvers.solver import Config, Space

_LEAST_COUNT_TO_SPLIT = 32
_PARTIALS_PER_THREAD = 16
"""Past this many, a launch of its own merges the partial sums sooner than every block could."""
_LINE_BYTES, _MERGE_INSTRUCTIONS = 128, 60
_PURPOSES = {
    Method.DIRECT: "Any batchnorm in one launch with no workspace, which suits inference and many small channels.",
    Method.SPLIT: "Batchnorm with blocks sharing each channel: one launch sums, and the next applies.",
    Method.PIPELINED: "Batchnorm of large channels-first data, applying each channel while it is still in L2.",
}


class Batchnorm(MethodSolver[BatchnormProblem]):
    operation = "batchnorm"
    files = (FILE,)
    purposes = _PURPOSES

    def _layout(self, problem: BatchnormProblem) -> BatchnormLayout:
        # Folding puts one channel in several columns, which only a split merges.
        return layout_of(problem, self.dynamic, may_fold=self._method != Method.DIRECT or not has_sums(problem))

    def _launches(self, problem: BatchnormProblem, device: Device, config: Config) -> Launches:
        layout = self._layout(problem)
        if "vector" in config:
            layout = replace(layout, vector=config["vector"])
        return Launches(problem, device, layout, self._method, self.dynamic, config)

    def reject(self, problem: BatchnormProblem, device: Device) -> str | None:
        if self._method == Method.DIRECT:
            return None
        if not has_sums(problem):
            return "inference with given statistics has no sums to share among blocks"
        if problem.count < _LEAST_COUNT_TO_SPLIT:
            return f"{problem.count} elements per channel are too few to share among blocks"
        if self._method == Method.PIPELINED and self._layout(problem).kind != BatchnormKind.PLANES:
            return "it finishes one channel after another, which needs contiguous planes and equal strides throughout"
        return None

    def space(self, problem: BatchnormProblem, device: Device) -> Space:
        layout = self._layout(problem)
        most = DYNAMIC_THREADS if self.dynamic or layout.has_columns else 1024
        space = {"threads": powers_of_two(64 if layout.kind == BatchnormKind.PLANES else 128, most)}
        if layout.has_columns:
            space["across"] = powers_of_two(1, least(power_of_two(layout.column_vectors), 256))
        if self._method == Method.SPLIT:
            space["blocks_per_cu"] = (1, 2, 3, 4, 6, 8, 16, 32)
            if layout.has_columns:
                space["merge"] = (0, 1)
        elif self._method == Method.PIPELINED:
            space |= {"batches": (1, 2, 4), "lag": (0, 1, 2, 3, 4, 6, 8)}
        elif layout.has_columns and not has_sums(problem):
            space["batches"] = (1, 2, 4, 8, 16)
        if not self.dynamic:
            space |= {"unroll": powers_of_two(1 if layout.kind == BatchnormKind.FLAT else 2, 16), "stream": STREAMS}
            if layout.kind == BatchnormKind.PLANES and layout.plane_alignment == layout.vector // 2:
                space["vector"] = (layout.plane_alignment, layout.vector)
        return space

    def prune(self, problem: BatchnormProblem, device: Device, config: Config) -> str | None:
        if config.get("across", 1) > config["threads"]:
            return "the block is narrower than that"
        launches = self._launches(problem, device, config)
        if not launches.fits_lds:
            return "the sums would not fit LDS"
        if not self.dynamic and launches.unroll > launches.most_unroll:
            return "a thread has fewer items than that, or too few registers for them"
        return None

    def shortlist(self, problem: BatchnormProblem, device: Device) -> list[Config]:
        layout, space = self._layout(problem), self.space(problem, device)
        configs = []
        for wish in self._wishes(problem, device, layout):
            wish = {"stream": DEFAULT_STREAM, "vector": layout.vector, "merge": 0} | wish
            config = nearest_config(space, wish)
            while not (launches := self._launches(problem, device, config)).fits_lds:
                config["threads"] //= 2
                if "across" in config:
                    config["across"] = min(config["across"], config["threads"])
            if "unroll" in config:
                config["unroll"] = min(config["unroll"], launches.most_unroll)
            if "merge" in config:
                partials = launches.slices * layout.fold * layout.vector
                config["merge"] = int(partials > _PARTIALS_PER_THREAD * launches.lanes)
            configs.append(config)
        return distinct(configs)

    def _wishes(self, problem: BatchnormProblem, device: Device, layout: BatchnormLayout) -> list[dict[str, int]]:
        """Good values by rule of thumb, which may lie outside the space."""
        deep = max(8 // power_of_two(read_tensors(problem)), 2) * (2 if problem.residual and not problem.dx else 1)
        if layout.kind == BatchnormKind.FLAT:
            return [{"threads": 256, "unroll": 4}, {"threads": 128, "unroll": 2}]
        if self._method == Method.PIPELINED:
            return [
                {"threads": 256, "unroll": deep, "batches": 1, "lag": 2},
                {"threads": 256, "unroll": deep, "batches": 2, "lag": 1},
            ]
        if layout.kind == BatchnormKind.PLANES and self._method == Method.SPLIT:
            return [{"threads": 256, "unroll": deep, "blocks_per_cu": count} for count in (4, 16)]
        if layout.kind == BatchnormKind.PLANES:  # a channel that fits the block's registers is read only once
            return [{"threads": power_of_two(layout.items // unroll), "unroll": unroll} for unroll in (deep, 2 * deep)]

        # Where channels are neighbours in memory, threads side by side read a cache line, or four.
        line, wide = ((8, 32) if layout.vector > 1 else (64, 128)) if layout.channels_inner else (1, 1)
        few_rows = 256 // power_of_two(ceil_div(layout.items, 4))
        if self._method == Method.SPLIT:
            return [
                {"threads": 256, "across": wide, "unroll": 4, "blocks_per_cu": 2},
                {"threads": 512, "across": line, "unroll": deep, "blocks_per_cu": 1},
            ]
        if not has_sums(problem):
            across = max(few_rows, wide)
            return [{"threads": 256, "across": across, "unroll": 4, "batches": count} for count in (1, 4)]
        filling = power_of_two(layout.column_vectors // device.compute_units)
        across = max(few_rows, min(line, max(filling, line // 4)))
        return [{"threads": threads, "across": across, "unroll": deep} for threads in (512, 256)]

    def estimate_us(self, problem: BatchnormProblem, device: Device, config: Config) -> float:
        launches = self._launches(problem, device, config)
        blocks, passes = launches.tiles * launches.slices, 1 + has_sums(problem)
        reread_bytes = (passes - 1) * (len(problem.data) - 1) * problem.x.elements * problem.x.dtype.size
        share = 1 if self._method == Method.SPLIT else min(1, device.compute_units / blocks)
        memory_us = traffic_us(problem, device, self._method, blocks, reread_bytes, share)
        busy_us = max(memory_us, latency_us(device, blocks, launches.threads, passes * launches.batches - passes + 1))
        count = 1 + (self._method != Method.DIRECT) + config.get("merge", 0)
        busy_us += _columns_us(problem, device, launches)
        return roofline.LAUNCH_US * count + busy_us * (1.02 if self.dynamic else 1)

    def plan(self, problem: BatchnormProblem, device: Device, config: Config) -> Plan:
        return self._launches(problem, device, config).plan()


def _columns_us(problem: BatchnormProblem, device: Device, launches: Launches) -> float:
    """What channels last adds: cache lines that a block reads only part of, and the merging of each block's sums."""
    layout, config = launches.layout, launches.config
    if not layout.has_columns or not layout.channels_inner:
        return 0.0
    columns = min(config["across"], layout.column_vectors) * layout.vector
    wanted_bytes = min(_LINE_BYTES, layout.column_vectors * layout.vector * problem.x.dtype.size)
    unused = max(0.0, 1 - columns * problem.x.dtype.size / wanted_bytes)
    partials = (1 if config.get("merge") else launches.slices) * columns + launches.threads * layout.vector
    merging_us = roofline.vector_us(device, launches.tiles * launches.slices * partials * _MERGE_INSTRUCTIONS)
    return unused * roofline.memory_us(device, problem.moved_bytes) + has_sums(problem) * merging_us


SOLVERS = tuple(Batchnorm(method, dynamic) for dynamic in (True, False) for method in Method)
