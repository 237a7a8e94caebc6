"""What the launches of the norms share (kernels/src/norm)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import ClassVar, TypeVar

from hipfind.kernels.build import BuildValue, Program
from hipfind.kernels.device import Device
from hipfind.kernels.dtypes import DType
from hipfind.kernels.formulas import least
from hipfind.kernels.invoker import Arg, ScalarArg
from hipfind.solvers import roofline
from hipfind.solvers.common.activation import ACTIVATIONS
from hipfind.solvers.norm.description import NormProblem
from hipfind.solvers.plan import Step, Workspace, ceil_div, integers, tensor_arg
from hipfind.solvers.solver import Config, Solver, Space

Norm = TypeVar("Norm", bound=NormProblem)

DEFAULT_STREAM = 3
STREAMS = (0, 1, 3)
MOST_LDS_BYTES = 64 * 1024
_CLEAR_THREADS = 256
_SEPARATE_CACHES_COST = 1.25
"""On a device of several dies, each fence of a pipeline empties an L2, and its second pass finds little there."""


class Method(StrEnum):
    DIRECT = "direct"
    """A block has its statistics to itself, and both sums and applies them."""
    SPLIT = "split"
    """Blocks share a statistic: one launch sums slices of its data, and the next applies the result."""
    PIPELINED = "pipelined"
    """The same in one launch, applying each statistic while its data is still in L2."""


class NormSolver(Solver[Norm]):
    takes_fused = True
    version = 2

    def stands_by(self, version: int, problem: Norm, device: Device) -> bool:
        """Version 1 made a NaN of an infinite gradient where the activation is off."""
        is_gated = problem.direction == "backward" and problem.activation in ("relu", "relu6", "hardswish")
        return version == self.version or (version == 1 and not is_gated)


class MethodSolver(NormSolver[Norm]):
    """One of the methods, with the shape as an argument or compiled in."""

    purposes: ClassVar[Mapping[Method, str]]

    def __init__(self, method: Method, dynamic: bool) -> None:
        self.id = f"{self.operation}_{method}_{'dynamic' if dynamic else 'static'}"
        self.__doc__ = self.purposes[method]
        self.dynamic = dynamic
        self._method = method


def arithmetic_params(problem: NormProblem) -> dict[str, BuildValue]:
    return {
        "T": problem.x.dtype,
        "SCALE": problem.scale_type,
        "ACC": problem.accumulator,
        "BACKWARD": problem.direction == "backward",
        "MOMENTS": not problem.statistics_given,
        "ACTIVATION": ACTIVATIONS.index(problem.activation),
    }


def pointer_args(problem: NormProblem, pointers: Sequence[str]) -> list[Arg]:
    """Each pointer names operands, with spaces between, and is the first that the problem has. x stands in for none."""
    return [tensor_arg(next((name for name in each.split() if name in problem.operands), "x")) for each in pointers]


def scalar_args(problem: NormProblem, *names: str) -> list[Arg]:
    """Epsilon stands in for one that the problem lacks."""
    given = problem.scalars
    return [ScalarArg(dtype=problem.accumulator, scalar=name if name in given else "epsilon") for name in names]


def cleared_counters(program: Program, workspace: Workspace, statistics: int) -> tuple[Arg, Step]:
    """A pipeline's counters, and the launch that clears them."""
    count = 1 + statistics
    counters = workspace.take(count * DType.INT32.size)
    args: list[Arg] = [counters, integers(DType.INT32, count)]
    return counters, Step(program, "clear_counters", (ceil_div(count, _CLEAR_THREADS),), _CLEAR_THREADS, args)


def nearest_config(space: Space, wish: Mapping[str, int]) -> dict[str, int]:
    return {name: min(values, key=lambda value: abs(value - wish[name])) for name, values in space.items()}


def pipeline_lag(device: Device, config: Config, tiles: int, shares: int) -> int:
    """By how many of all the `tiles` applying trails summing, where `shares` of them make one statistic."""
    return least(tiles, shares + device.compute_units * config.get("lag", 0))


def traffic_us(
    problem: NormProblem, device: Device, method: Method, blocks: int, reread_bytes: int, share: float
) -> float:
    """The time for memory, where a `share` of the `reread_bytes` is read between an element's two reads."""
    separate = method == Method.PIPELINED and device.dies > 1
    # Up to half of L2 stays there.
    missed = max(0, reread_bytes - device.l2_bytes / 2 / (1 if separate else share))
    memory_us = roofline.memory_us(device, problem.moved_bytes + missed) * (_SEPARATE_CACHES_COST if separate else 1)
    # One compute unit can draw about three times its share of the bandwidth.
    return memory_us * max(1, device.compute_units / (3 * blocks))
