"""Fused problems for a solver that has no epilogue of its own: its bare convolution, then one element-wise launch."""

from __future__ import annotations

from dataclasses import replace

from hipfind.kernels.build import SOURCE_ROOT, BuildParams, Program
from hipfind.kernels.device import Device
from hipfind.kernels.formulas import gcd, least
from hipfind.solvers import roofline
from hipfind.solvers.common.wrapper import Wrapper
from hipfind.solvers.conv.epilogue import epilogue_args, epilogue_params
from hipfind.solvers.conv.geometry import with_spatial_axes
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.plan import ACCESS_BYTES, Plan, Step, ceil_div, index_type, integers, tensor_arg
from hipfind.solvers.solver import Config, Solver

_FILE = SOURCE_ROOT / "conv" / "apply_epilogue.hip"
_THREADS = 256
_MOST_BLOCKS = 2**16
_CHANNEL_AXIS = 1


class ThenEpilogue(Wrapper[ConvProblem]):
    """The convolution is rounded to y's type before the epilogue reads it, so the result is rounded twice."""

    def __init__(self, solver: Solver[ConvProblem]) -> None:
        super().__init__(f"{solver.id}_then_epilogue", solver, _FILE, listed=2)
        self.takes_fused = True
        self.__doc__ = f"{solver.id}, and then the epilogue as a launch of its own."

    def _inner(self, problem: ConvProblem) -> ConvProblem:
        return problem.bare

    def reject(self, problem: ConvProblem, device: Device) -> str | None:
        return super().reject(problem, device) if problem.is_fused else "the problem has no epilogue"

    def estimate_us(self, problem: ConvProblem, device: Device, config: Config) -> float:
        epilogue_us = roofline.LAUNCH_US + roofline.memory_us(device, (2 + problem.residual) * problem.y.span_bytes)
        return self._solver.estimate_us(problem.bare, device, config) + epilogue_us

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        bare = self._solver.plan(problem.bare, device, config)
        return replace(bare, steps=[*bare.steps, _epilogue_step(problem, bare.alignment_bytes)])


def _epilogue_step(problem: ConvProblem, alignment_bytes: int) -> Step:
    y = with_spatial_axes(problem.y, 3)
    axes = sorted(range(y.rank), key=lambda axis: (y.lengths[axis] == 1, y.strides[axis]))
    lengths, strides = [y.lengths[axis] for axis in axes], [y.strides[axis] for axis in axes]
    others = [stride for length, stride in zip(lengths[1:], strides[1:], strict=True) if length > 1]
    wide = strides[0] == 1 and alignment_bytes >= ACCESS_BYTES
    width = gcd(ACCESS_BYTES // y.dtype.size, lengths[0], *others) if wide else 1
    channel_steps = [int(axis == _CHANNEL_AXIS) for axis in axes]
    lengths[0] //= width
    strides[0] *= width
    channel_steps[0] *= width
    index, runs = index_type(y.span, *strides), y.elements // width
    params = BuildParams(
        **epilogue_params(problem),
        T=y.dtype,
        INDEX=index,
        THREADS=_THREADS,
        WIDTH=width,
        ALONG_CHANNELS=axes[0] == _CHANNEL_AXIS,
    )
    args = [tensor_arg("y"), integers(index, *lengths, *strides, *channel_steps, runs), *epilogue_args(problem)]
    blocks = least(ceil_div(runs, _THREADS), _MOST_BLOCKS)
    return Step(Program(_FILE, params), "apply_epilogue", (blocks,), _THREADS, args)
