"""A wrapper that lets a solver for one layout serve the others, for any operation.

The tensors that differ are copied into the workspace and back, so the copies count in its time and its workspace.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import NamedTuple

from hipfind.kernels.build import SOURCE_ROOT, BuildParams, Program
from hipfind.kernels.device import Device
from hipfind.kernels.invoker import Arg
from hipfind.kernels.tensor import Tensor
from hipfind.solvers import roofline
from hipfind.solvers.common.wrapper import Wrapper, redirected
from hipfind.solvers.plan import Plan, Step, Workspace, ceil_div, index_type, integers, tensor_arg
from hipfind.solvers.problem import Operand
from hipfind.solvers.solver import Config, P, Solver

_FILE = SOURCE_ROOT / "layout" / "transpose.hip"
_WEIGHTS = "w"
_SIDE = 64
_THREADS = 256
_MOST_AXES = 5
_MOST_BLOCKS = 2**22


class Transposing(Wrapper[P]):
    """`solver` on the problem that `relayout` gives: the same one, with its tensors in the layout that it likes."""

    def __init__(self, id: str, solver: Solver[P], relayout: Callable[[P], P], listed: int = 1) -> None:
        super().__init__(id, solver, _FILE, listed)
        self._relayout = relayout
        self.__doc__ = f"{solver.id} between copies of the tensors in the layout that it likes."

    def _inner(self, problem: P) -> P:
        return self._relayout(problem)

    def _moved(self, problem: P) -> dict[str, tuple[Operand, Tensor]]:
        """Each operand that must be copied, with the tensor that stands in for it."""
        wanted = self._relayout(problem).operands
        pairs = {name: (operand, wanted[name].tensor) for name, operand in problem.operands.items()}
        return {name: pair for name, pair in pairs.items() if pair[0].tensor != pair[1]}

    def reject(self, problem: P, device: Device) -> str | None:
        moved = self._moved(problem)
        if not moved:
            return f"the tensors already lie as {self._solver.id} wants them"
        if any(len(_axes(operand.tensor, copy)) > _MOST_AXES for operand, copy in moved.values()):
            return f"it transposes up to {_MOST_AXES} axes"
        return super().reject(problem, device)

    def estimate_us(self, problem: P, device: Device, config: Config) -> float:
        copies_us = sum(
            (roofline.LAUNCH_US + roofline.memory_us(device, 2 * copy.span_bytes)) * (1 + (operand.access == "inout"))
            for operand, copy in self._moved(problem).values()
        )
        return self._solver.estimate_us(self._relayout(problem), device, config) + copies_us

    def plan(self, problem: P, device: Device, config: Config) -> Plan:
        inner = self._solver.plan(self._relayout(problem), device, config)
        workspace = Workspace()
        workspace.take(inner.workspace_bytes)
        before, after, places = [], [], {}
        for name, ((tensor, access), copy) in self._moved(problem).items():
            place = places[name] = workspace.take(copy.span_bytes)
            if access != "out":
                step = transpose_step(tensor, tensor_arg(name), copy, place)
                before.append(step.preparing(place, copy.span_bytes) if name == _WEIGHTS else step)
            if access != "in":
                after.append(transpose_step(copy, place, tensor, tensor_arg(name)))

        steps = [*before, *redirected(inner.steps, places), *after]
        return replace(inner, steps=steps, workspace_bytes=workspace.size_bytes, alignment_bytes=16)


class _CopiedAxis(NamedTuple):
    length: int
    source: int
    target: int


def _axes(source: Tensor, target: Tensor) -> list[_CopiedAxis]:
    """The axes from the target's fastest to its slowest, with those that are neighbours in both tensors joined."""
    axes: list[_CopiedAxis] = []
    given = map(_CopiedAxis, source.lengths, source.strides, target.strides)
    for axis in sorted((axis for axis in given if axis.length > 1), key=lambda axis: axis.target):
        if axes and axis[1:] == (axes[-1].source * axes[-1].length, axes[-1].target * axes[-1].length):
            axes[-1] = axes[-1]._replace(length=axes[-1].length * axis.length)
        else:
            axes.append(axis)
    return axes


def transpose_step(source: Tensor, source_arg: Arg, target: Tensor, target_arg: Arg) -> Step:
    """A launch that copies between two tensors of one shape and type. It is dynamic, and wants 16-byte alignment."""
    across, *rest = axes = (_axes(source, target) + [_CopiedAxis(1, 0, 0)] * _MOST_AXES)[:_MOST_AXES]
    rest.sort(key=lambda axis: (axis.source == 0, axis.source))
    along, *others = rest

    def width(axis: _CopiedAxis, side: int) -> int:
        multiples = [axis.length, *(other[side] for other in axes if other is not axis)]
        counts = (count for count in (8, 4, 2) if count * source.dtype.size <= 16 and axis[side] == 1)
        return next((count for count in counts if not any(each % count for each in multiples)), 1)

    tiles = ceil_div(along.length, _SIDE) * ceil_div(across.length, _SIDE) * prod(axis.length for axis in others)
    offset = index_type(source.span, target.span, _SIDE * max(*source.strides, *target.strides))
    params = BuildParams(
        ELEMENT_BYTES=source.dtype.size,
        OFFSET=offset,
        SIDE=_SIDE,
        THREADS=_THREADS,
        READ_WIDTH=width(along, 1),
        WRITE_WIDTH=width(across, 2),
    )
    shape = integers(offset, *(number for axis in (along, across, *others) for number in axis), tiles)
    return Step(
        Program(_FILE, params), "transpose", (min(tiles, _MOST_BLOCKS),), _THREADS, [source_arg, target_arg, shape]
    )
