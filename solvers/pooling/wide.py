"""The forward for global and very large windows, which many threads share."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache
from math import sqrt

from hipfind.kernels.device import Device
from hipfind.solvers import roofline
from hipfind.solvers.plan import ACCESS_BYTES, Plan, Step, Workspace, ceil_div
from hipfind.solvers.pooling.kernel import (
    KERNELS,
    NULL,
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

FEWEST_TAPS = 16
PARTIAL_BYTES = 8
MOST_THREAD_LOADS = 4096
"""One thread adds its loads up in order, in fp32."""


@dataclass(frozen=True)
class _Windows:
    images: Images
    vector: int
    lanes: int
    """Neighbouring threads that take neighbouring channels."""
    width: int
    """Elements in one load."""
    loads: int
    """Of one window."""

    @property
    def items(self) -> int:
        return self.images.target_elements // self.vector

    def threads(self, config: Config) -> int:
        return max(self.lanes * config["split"], 128)

    def thread_loads(self, config: Config) -> int:
        return ceil_div(self.loads, config["split"] * config["parts"])


def _joined(slower: WindowAxis, whole: WindowAxis) -> WindowAxis:
    """Two axes as one, where the window spans all of the faster. Positions keep their row-major numbers."""
    size = whole.size
    return WindowAxis(
        slower.size * size, slower.outputs, slower.window * size, slower.pad * size, slower.stride * size, False
    )


@lru_cache(maxsize=256)
def _windows(problem: PoolingProblem) -> _Windows:
    images = images_of(problem)
    d, h, w = images.axes
    for _ in range(2):
        if w.is_whole:
            d, h, w = WindowAxis(1, 1, 1, 0, 1, False), d, _joined(h, w)
    vector = widths(problem, images.inner)[-1]
    lanes = 1 << (min(images.inner // vector, 256 // (vector * problem.x.dtype.size), 32).bit_length() - 1)
    width = ACCESS_BYTES // problem.x.dtype.size if images.inner == 1 else vector
    row_loads = ceil_div(w.window, width) + bool(w.size % width) if images.inner == 1 else w.window
    return _Windows(replace(images, axes=(d, h, w)), vector, lanes, width, d.window * h.window * row_loads)


class Wide(PackedSolver):
    """Forward pooling over global and very large windows, which many threads share."""

    id = "pool_wide"
    files = (KERNELS / "wide.hip",)

    def reject(self, problem: PoolingProblem, device: Device) -> str | None:
        if problem.direction == "backward":
            return "it is for the forward direction"
        if problem.taps < FEWEST_TAPS:
            return f"a window of {problem.taps} elements is too small to share among threads"
        return super().reject(problem, device)

    def space(self, problem: PoolingProblem, device: Device) -> Space:
        windows = _windows(problem)
        return {
            "split": [2**power for power in range(11) if 2**power <= min(windows.loads, 1024 // windows.lanes)],
            "parts": [2**power for power in range(11) if power == 0 or 2**power * 64 <= windows.loads],
            "batch": (4, 8, 16),
            "read_once": (0, 1),
        }

    def prune(self, problem: PoolingProblem, device: Device, config: Config) -> str | None:
        windows = _windows(problem)
        threads, loads = windows.threads(config), windows.thread_loads(config)
        if config["parts"] > 1 and (threads != windows.lanes * config["split"] or loads < 2):
            return "blocks share a window only where each has enough of it"
        if loads > MOST_THREAD_LOADS:
            return "too few threads share the window"
        if config["batch"] > 4 and (config["batch"] >= 2 * loads or config["batch"] * threads > 4096):
            return "the batch is more than a thread's loads or registers"
        return None

    def estimate_us(self, problem: PoolingProblem, device: Device, config: Config) -> float:
        windows, split, parts = _windows(problem), config["split"], config["parts"]
        loads, threads = windows.thread_loads(config), windows.items * split * parts
        per_load = 12 + windows.width * (1 + operations_per_tap(problem))
        joining = (split.bit_length() - 1) * windows.vector * (4 + operations_per_tap(problem))
        time_us = bounded_us(problem, device, threads * (60 + loads * per_load + joining), threads)
        neighbours_bytes = windows.lanes * windows.width * problem.x.dtype.size * (split if windows.lanes == 1 else 1)
        # Each batch waits for memory once, and the last blocks' waits overlap with nothing.
        waits_us = 0.15 * ceil_div(loads, config["batch"])
        blocks = ceil_div(threads, windows.threads(config))
        unevenness = ceil_div(blocks, device.compute_units) * device.compute_units / blocks
        return time_us * (1 + 8 / neighbours_bytes) * sqrt(unevenness) + waits_us + roofline.LAUNCH_US * (parts > 1)

    def shortlist(self, problem: PoolingProblem, device: Device) -> list[Config]:
        return list(_best_splits(self, problem, device))

    def plan(self, problem: PoolingProblem, device: Device, config: Config) -> Plan:
        windows, split, parts, wave = _windows(problem), config["split"], config["parts"], device.target.wave_size
        threads = windows.threads(config)
        program = self.program(
            problem,
            **windows.images.params(),
            VECTOR=windows.vector,
            LANES=windows.lanes,
            SPLIT=split,
            PARTS=parts,
            THREADS=threads,
            BATCH=config["batch"],
            READ_ONCE=config["read_once"],
        )
        workspace, tensors = Workspace(), tensor_args(problem)
        partials = workspace.take(problem.y.elements * parts * PARTIAL_BYTES) if parts > 1 else NULL
        lds_bytes = threads // wave * windows.lanes * windows.vector * PARTIAL_BYTES * (windows.lanes * split > wave)
        blocks = ceil_div(windows.items, threads // split) * parts
        steps = [Step(program, "pool_wide", (blocks,), threads, [*tensors, partials], lds_bytes)]
        if parts > 1:
            steps.append(Step(program, "pool_parts", (windows.items,), wave, [*tensors[1:], partials]))
        return Plan(steps, workspace.size_bytes)


@lru_cache(maxsize=1024)
def _best_splits(solver: Wide, problem: PoolingProblem, device: Device) -> list[Config]:
    """The best estimate of each of the three best ways to share a window."""
    best: dict[tuple[int, int], Config] = {}
    usual = (config for config in solver.configs(problem, device) if config["batch"] <= 8 and not config["read_once"])
    for config in sorted(usual, key=lambda config: solver.estimate_us(problem, device, config)):
        best.setdefault((config["split"], config["parts"]), config)
    return list(best.values())[:3]
