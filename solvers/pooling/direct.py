"""Pooling from its definition, for any strides: dynamic, and with the shape compiled in."""

from __future__ import annotations

from math import prod

from hipfind.kernels.device import Device
from hipfind.kernels.dtypes import DType
from hipfind.kernels.formulas import least
from hipfind.kernels.tensor import Tensor, channels_last
from hipfind.solvers.plan import Plan, Step, ceil_div, divisor, integers
from hipfind.solvers.pooling.kernel import (
    KERNELS,
    PoolingSolver,
    axes_of,
    bounded_us,
    offset_type,
    operations_per_tap,
    tensor_args,
    widths,
)
from hipfind.solvers.pooling.problem import PoolingProblem
from hipfind.solvers.solver import Config, Space

THREADS = 256
MOST_BLOCKS = 2**22
"""Within every device's grid. Past it, threads loop."""
TAP_US = 0.03
LONG_SUM_TAPS = 1024
"""From here on, one thread's plain fp32 sum of a window loses digits."""


class Direct(PoolingSolver):
    """Takes every valid problem, with no workspace."""

    id = "pool_direct"
    dynamic = True
    files = (KERNELS / "direct.hip",)

    def estimate_us(self, problem: PoolingProblem, device: Device, config: Config) -> float:
        target, vector = _target(problem), _vector(problem)
        taps = min(problem.flops / target.elements, problem.y.elements if target is problem.x else problem.taps)
        overhead = 60 if self.dynamic else 20
        per_item = overhead + taps * (8 + vector * (1 + operations_per_tap(problem)))
        items = target.elements // vector
        # A thread waits for its taps in turn, and leaves all reuse to the cache.
        waiting = 1.15 if taps > 1 else 1.0
        return waiting * bounded_us(problem, device, items * per_item, items / config.get("run", 1)) + taps * TAP_US

    def plan(self, problem: PoolingProblem, device: Device, config: Config) -> Plan:
        vector, run = _vector(problem), config.get("run", 1)
        shape = self._shape(problem, vector)
        program = self.program(
            problem,
            VECTOR=vector,
            RUN=run,
            THREADS=THREADS,
            CHANNELS_LAST=_is_channels_last(problem),
            ADAPTIVE=problem.adaptive,
            LONG_SUMS=problem.adaptive or problem.taps >= LONG_SUM_TAPS,
            **({} if self.dynamic else {"SHAPE": shape}),
        )
        args = tensor_args(problem) + ([integers(offset_type(problem), *shape)] if self.dynamic else [])
        blocks = least(ceil_div(shape[0], run * THREADS), MOST_BLOCKS)
        widest = max(tensor.dtype.size for tensor, _ in problem.operands.values()) * vector * run
        step = Step(program, "pool_direct", (blocks,), THREADS, args)
        return Plan([step], alignment_bytes=min(widest, 16) if vector * run > 1 else 1)

    def _shape(self, problem: PoolingProblem, vector: int) -> tuple[int, ...]:
        """The fields of the kernel's `Shape`."""
        narrow = offset_type(problem) == DType.INT32
        source, target = (problem.y, problem.x) if problem.direction == "backward" else (problem.x, problem.y)
        tensors = (source, target, problem.indices or problem.y)
        strides, channels = [_strides(tensor) for tensor in tensors], problem.x.lengths[1]
        if all(tensor.is_channels_first for tensor in tensors) and not _is_channels_last(problem):
            channels, strides = 1, [(prod(t.lengths[2:]), 0, *s[2:]) for t, s in zip(tensors, strides, strict=True)]

        def count(value: int) -> tuple[int, int, int]:
            return divisor(value) if narrow else (value, 0, 0)

        fields = [target.elements // vector, *count(channels // vector)]
        for axis in axes_of(problem):
            stride = axis.outputs if problem.adaptive else axis.stride
            fields += [axis.size, axis.outputs, axis.window, axis.pad, *count(stride), *count(axis.targets)]
        return (*fields, *(stride for each in strides for stride in each))


class DirectStatic(Direct):
    """For what the tiled solvers leave: any strides, and the backward of large windows."""

    id = "pool_direct_static"
    dynamic = False

    def space(self, problem: PoolingProblem, device: Device) -> Space:
        target = _target(problem)
        in_thread_order = target.is_packed(channels_last(target.rank) if _is_channels_last(problem) else None)
        return {"run": widths(problem, target.elements) if in_thread_order and _vector(problem) == 1 else [1]}

    def shortlist(self, problem: PoolingProblem, device: Device) -> list[Config]:
        runs = self.space(problem, device)["run"]
        return [{"run": runs[-1] if problem.direction == "backward" else 1}]


def _target(problem: PoolingProblem) -> Tensor:
    return problem.x if problem.direction == "backward" else problem.y


def _is_channels_last(problem: PoolingProblem) -> bool:
    """Whether channels are the target's fastest axis. A target of one pixel leaves it to x."""
    tensor = _target(problem) if prod(_target(problem).lengths[2:]) > 1 else problem.x
    return tensor.layout.endswith("C")


def _strides(tensor: Tensor) -> tuple[int, ...]:
    """Along N, C, D, H and W. Zero for an axis of length 1, so that a static kernel drops its term."""
    n, c, *spatial = (stride * (length > 1) for length, stride in zip(tensor.lengths, tensor.strides, strict=True))
    return (n, c, *(0, *spatial)[-3:])


def _vector(problem: PoolingProblem) -> int:
    """The most channels that one aligned access can move in every tensor."""
    strides = [_strides(tensor) for tensor, _ in problem.operands.values()]
    if not _is_channels_last(problem) or any(each[1] != 1 for each in strides):
        return 1
    others = [stride for each in strides for axis, stride in enumerate(each) if axis != 1]
    return widths(problem, problem.x.lengths[1], *others)[-1]
