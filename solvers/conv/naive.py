"""The solver that takes every valid convolution: any direction, any strides, no workspace."""

from __future__ import annotations

from math import prod

from hipfind.kernels.build import SOURCE_ROOT, BuildParams, Program
from hipfind.kernels.device import Device
from hipfind.kernels.dtypes import DType
from hipfind.kernels.formulas import least, most
from hipfind.kernels.invoker import Arg
from hipfind.solvers import roofline
from hipfind.solvers.common.shape import closed_strides, power_of_two_within
from hipfind.solvers.conv.geometry import Geometry, with_spatial_axes
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.plan import Plan, Step, ceil_div, index_type, integers, tensor_arg
from hipfind.solvers.solver import Config, Solver
from hipfind.solvers.steps import ALL_STEPS
from hipfind.solvers.steps.arguments import epilogue_args, epilogue_params, prologue_args, prologue_params
from hipfind.solvers.steps.launches import STATISTICS_FILE, Stored, statistics_steps
from hipfind.solvers.steps.problem import combining_step, summing_step

_FILE = SOURCE_ROOT / "conv" / "naive.hip"
_THREADS = 256
_MOST_BLOCKS = 2**16
"""Blocks loop over the outputs. One stride of that loop then fits the room that `index_type` leaves."""
_LEAST_TERMS_PER_THREAD = 128


class ConvNaive(Solver[ConvProblem]):
    """Takes every valid convolution, with no workspace."""

    id = "conv_naive"
    operation = "conv"
    dynamic = True
    last_resort = True
    files = (_FILE, STATISTICS_FILE)
    takes_fused = True
    steps = ALL_STEPS

    def estimate_us(self, problem: ConvProblem, device: Device, config: Config) -> float:
        g = problem.geometry
        outputs = problem.output.elements
        # Two loads feed each multiply-add, and they cost far more where neighbouring threads' loads lie apart.
        instructions = (12 if _loads_coalesce(g) else 64) * g.macs + 200 * outputs
        longest_loop_us = roofline.cycles_us(device, 8 * g.macs / (outputs * prod(_team(g))))
        busy_us = max(roofline.vector_us(device, instructions), roofline.memory_us(device, problem.moved_bytes))
        return roofline.LAUNCH_US + max(busy_us, longest_loop_us)

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        g = problem.geometry
        output, team = with_spatial_axes(problem.output, 3), _team(g)
        shape = (*g.fields, *closed_strides(output), *output.lengths, *output.strides, output.elements)
        padded = map(sum, zip(g.x.lengths[2:], g.pads, g.end_pads, strict=True))
        index = index_type(*shape, *padded, *(most(each.span, each.elements) for each in (g.x, g.w, g.y, output)))
        args: list[Arg] = [*map(tensor_arg, (g.x_name, g.w_name, g.y_name)), integers(index, *shape)]
        if g.direction == "backward_weights":
            args += [integers(DType.INT32, lanes) for lanes in team]
        args += [*prologue_args(problem), *epilogue_args(problem)]
        combining, statistics = combining_step(problem.stores), summing_step(problem.stores)
        fused = prologue_params(problem) | epilogue_params(problem) | (combining.build_params if combining else {})
        program = Program(_FILE, BuildParams(T=g.x.dtype, INDEX=index, THREADS=_THREADS, **fused))
        blocks = least(ceil_div(output.elements * prod(team), _THREADS), _MOST_BLOCKS)
        launches = [Step(program, f"conv_naive_{g.direction}", (blocks,), _THREADS, args)]
        if statistics:
            stored = Stored(problem.output, tensor_arg(problem.output_name), "none")
            launches += statistics_steps(statistics, stored, device, None)
        return Plan(launches, alignment_bytes=1)


def _team(g: Geometry) -> tuple[int, int]:
    """How many threads share one output: across the rows of y, and along a row. Both are powers of two."""
    if g.direction != "backward_weights":
        return 1, 1
    terms, width = g.y.elements // g.y.lengths[1], g.y.lengths[4]
    size = power_of_two_within(least(terms // _LEAST_TERMS_PER_THREAD, _THREADS))
    columns = power_of_two_within(least(size, width))
    return size // columns, columns


def _loads_coalesce(g: Geometry) -> bool:
    if g.direction == "backward_weights":
        return g.x.is_channels_first == (prod(_team(g)) > 1)
    return g.x.is_channels_first or g.direction == "backward_data" or g.c_per_group * g.taps < 16
