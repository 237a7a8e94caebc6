"""A maximum over large, overlapping windows in two passes: along the rows, then across them."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import Any

from hipfind.kernels.device import Device
from hipfind.kernels.tensor import Tensor
from hipfind.solvers.plan import Plan, Workspace
from hipfind.solvers.pooling.kernel import PackedSolver, images_of
from hipfind.solvers.pooling.problem import PoolingProblem
from hipfind.solvers.pooling.tiled import Tiled
from hipfind.solvers.solver import Config, Space

_TILED = Tiled()
_PASSES = ("along", "across")
FEWEST_TAPS = 25
"""A smaller window's shared work fits one tile's registers."""


@lru_cache(maxsize=256)
def _passes(problem: PoolingProblem) -> tuple[PoolingProblem, PoolingProblem]:
    x, others = problem.x, len(problem.window) - 1
    layout = None if images_of(problem).inner == 1 else ("NHWC", "NDHWC")[others - 1]
    rows = Tensor.packed((*x.lengths[:-1], problem.y.lengths[-1]), x.dtype, layout)
    neutral = {"window": 1, "pads": 0, "strides": 1}
    along: dict[str, Any] = {name: (value,) * others + getattr(problem, name)[-1:] for name, value in neutral.items()}
    across: dict[str, Any] = {name: (*getattr(problem, name)[:-1], value) for name, value in neutral.items()}
    return replace(problem, y=rows, **along), replace(problem, x=rows, **across)


class Separable(PackedSolver):
    """A maximum over large, overlapping windows, in two passes.

    Each pass is `pool_tiled`. A config is the place of each pass's tile in that solver's short list.
    """

    id = "pool_separable"
    files = _TILED.files

    def reject(self, problem: PoolingProblem, device: Device) -> str | None:
        # An average would be rounded between the passes.
        if problem.mode != "max" or problem.index_type:
            return "it is for a maximum without indices"
        if problem.taps < FEWEST_TAPS or problem.flops < 4 * problem.x.elements:
            return "the windows are too small, or overlap too little, to gain from two passes"
        reasons = (_TILED.reject(each, device) for each in _passes(problem))
        return super().reject(problem, device) or next(filter(None, reasons), None)

    def space(self, problem: PoolingProblem, device: Device) -> Space:
        counts = (len(_TILED.shortlist(each, device)) for each in _passes(problem))
        return dict(zip(_PASSES, map(range, counts), strict=True))

    def shortlist(self, problem: PoolingProblem, device: Device) -> list[Config]:
        return [dict.fromkeys(_PASSES, 0)]

    def estimate_us(self, problem: PoolingProblem, device: Device, config: Config) -> float:
        return sum(_TILED.estimate_us(each, device, tile) for each, tile in _tiles(problem, device, config))

    def plan(self, problem: PoolingProblem, device: Device, config: Config) -> Plan:
        along, across = (_TILED.plan(each, device, tile).steps[0] for each, tile in _tiles(problem, device, config))
        workspace = Workspace()
        rows = workspace.take(_passes(problem)[0].y.span_bytes)
        x, y, no_indices = along.args
        steps = [replace(along, args=[x, rows, no_indices]), replace(across, args=[rows, y, no_indices])]
        return Plan(steps, workspace.size_bytes)


def _tiles(problem: PoolingProblem, device: Device, config: Config) -> list[tuple[PoolingProblem, Config]]:
    passes = zip(_PASSES, _passes(problem), strict=True)
    return [(each, _TILED.shortlist(each, device)[config[name]]) for name, each in passes]
