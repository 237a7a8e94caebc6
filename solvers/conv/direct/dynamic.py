"""Direct convolution with the shape as arguments: depthwise problems, and others with few channels per group."""

from __future__ import annotations

from math import prod

from hipfind.kernels.build import SOURCE_ROOT, BuildParams, Program
from hipfind.kernels.device import Device
from hipfind.kernels.dtypes import DType
from hipfind.kernels.formulas import gcd, least, most
from hipfind.kernels.invoker import Arg
from hipfind.solvers import roofline
from hipfind.solvers.common.shape import power_of_two
from hipfind.solvers.common.tiling import helper_us, is_buffered, overlapped_us
from hipfind.solvers.conv.gemm_view import Operands, Strides, dimensions_of
from hipfind.solvers.conv.geometry import Geometry
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.plan import (
    ACCESS_BYTES,
    Plan,
    Step,
    Workspace,
    ceil_div,
    divisor,
    index_type,
    integers,
    round_up,
    tensor_arg,
)
from hipfind.solvers.solver import Config, Solver
from hipfind.solvers.steps import ELEMENT_WISE_STORES, PADDING
from hipfind.solvers.steps.arguments import epilogue_args, epilogue_params

_FILE = SOURCE_ROOT / "conv" / "direct_dynamic.hip"
_THREADS, _RUN, _VECTOR, _TAPS_TOGETHER = 256, 4, 4, 3
_MOST_CHANNEL_PAIRS = 64
_BLOCKS_PER_CU = 8
_LEAST_TERMS, _MOST_TERMS = 16, 2048
"""Of one thread's sum for a weight. Fewer would not repay the block's own sum, and more would lose digits."""
_PIXEL_INSTRUCTIONS, _TAP_INSTRUCTIONS, _PRODUCT_INSTRUCTIONS = 40, 10, 2


class ConvDirectDynamic(Solver[ConvProblem]):
    """Depthwise and small groups in every direction, with the shape as arguments, so a new one compiles nothing."""

    id = "conv_direct_dynamic"
    operation = "conv"
    dynamic = True
    files = (_FILE,)
    takes_fused = True
    steps = ELEMENT_WISE_STORES | PADDING

    def reject(self, problem: ConvProblem, device: Device) -> str | None:
        g = problem.geometry
        if g.groups == 1 or g.c_per_group * g.k_per_group > _MOST_CHANNEL_PAIRS:
            return f"it needs groups whose input channels times output channels are at most {_MOST_CHANNEL_PAIRS}"
        axes = zip(g.x.lengths[2:], map(max, g.pads, g.end_pads), g.strides, g.dilations, strict=True)
        reaches = (
            2 * (length + 2 * pad + stride + _TAPS_TOGETHER * dilation) for length, pad, stride, dilation in axes
        )
        sizes = (size for tensor in (g.x, g.w, g.y) for size in (tensor.span, tensor.elements))
        if index_type(*sizes, *reaches, _Grouped(g).threads) != DType.INT32:
            return "its tensors are too large for 32-bit offsets"
        return None

    def estimate_us(self, problem: ConvProblem, device: Device, config: Config) -> float:
        work, g = _Grouped(problem.geometry), problem.geometry
        depth, height, width = g.filter
        rows = round_up(height, _TAPS_TOGETHER) if work.for_weights else height
        taps = work.operands.reduced * depth * rows * round_up(width, _TAPS_TOGETHER)
        each = work.squares * _PIXEL_INSTRUCTIONS + taps * (_TAP_INSTRUCTIONS + _PRODUCT_INSTRUCTIONS * work.vector)
        busy_us = roofline.vector_us(device, work.pixels * work.vectors * each)
        has_helper = work.for_weights or work.channels_faster
        return overlapped_us(device, busy_us, problem.moved_bytes) + has_helper * helper_us(device, g.w.span_bytes)

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        g, work, workspace = problem.geometry, _Grouped(problem.geometry), Workspace()
        params = BuildParams(
            T=problem.dtype,
            THREADS=_THREADS,
            RUN=_RUN,
            VECTOR=work.vector,
            BUFFERED=is_buffered(device.target, most(g.x.span_bytes, g.w.span_bytes, g.y.span_bytes)),
            **epilogue_params(problem),
        )
        program = Program(_FILE, params)
        if work.for_weights:
            steps = _weight_steps(work, device, program, workspace)
        else:
            steps = _data_steps(work, program, workspace, epilogue_args(problem))
        return Plan(steps, workspace.size_bytes, alignment_bytes=ACCESS_BYTES if work.vector > 1 else 1)


class _Grouped:
    """A convolution as the kernels count it. Channels and pixels are the result's, which for weights is dy."""

    def __init__(self, geometry: Geometry) -> None:
        self.geometry, self.for_weights = geometry, geometry.direction == "backward_weights"
        self.operands = operands = Operands.of(geometry)
        image, result = operands.image, operands.result
        self.channels = geometry.groups * operands.channels
        self.pixels = geometry.batch * prod(operands.result_tensor.lengths[2:])
        self.channels_faster = (result.group if operands.channels == 1 else result.channel) == 1
        """Whether neighbouring threads take neighbouring channels, and not neighbouring pixels."""
        in_rows = (operands.reduced, operands.channels, image.group, result.group) == (1, 1, 1, 1)
        self.vector = _VECTOR if in_rows and gcd(_VECTOR, self.channels, *image[1:], *result[1:]) == _VECTOR else 1
        self.vectors = self.channels // self.vector
        self.lanes = least(_THREADS, ceil_div(self.pixels, _RUN))
        """The threads that share a piece of one channel."""
        self.threads = ceil_div(self.pixels, _RUN * self.lanes) * self.lanes * self.vectors
        squares = prod(map(ceil_div, geometry.filter, (1, _TAPS_TOGETHER, _TAPS_TOGETHER)))
        self.squares = operands.reduced * squares if self.for_weights else 1
        """The blocks that share the weight gradient of one of the result's channels."""

    def shape(self, filter_: Strides) -> Arg:
        """The kernels' `Shape`."""
        operands, fields = self.operands, []
        for axis, dim in enumerate(dimensions_of(self.geometry), 3):
            fields += [*divisor(dim.result_length), *divisor(dim.phases), dim.image_step, dim.origin, dim.tap_distance]
            fields += [(dim.image_length - 1) * dim.phases + 1, dim.filter_length]
            fields += [operands.image[axis], filter_[axis], operands.result[axis]]
        fields += [*operands.image[:3], *filter_[:3], *operands.result[:3], *divisor(operands.channels)]
        return integers(DType.INT32, *fields, self.channels, operands.reduced, self.pixels)


def _data_steps(work: _Grouped, program: Program, workspace: Workspace, epilogue: list[Arg]) -> list[Step]:
    g, operands, steps = work.geometry, work.operands, []
    filter_: Arg = tensor_arg(g.w_name)
    shape = work.shape(operands.filter)
    if work.channels_faster:
        size_bytes, (_, height, width) = g.w.elements * g.w.dtype.size, g.filter
        packed, blocks = workspace.take(size_bytes), ceil_div(g.w.elements, _THREADS)
        pack = Step(program, "pack_weights", (blocks,), _THREADS, [filter_, packed, shape])
        steps.append(pack.preparing(packed, size_bytes))
        strides = (step * work.channels for step in (g.taps, height * width, width, 1))
        filter_, shape = packed, work.shape(Strides(operands.channels, 1, *strides))
    faster, slower = (work.vectors, work.lanes) if work.channels_faster else (work.lanes, work.vectors)
    threads = integers(DType.INT32, *divisor(faster), *divisor(slower), int(work.channels_faster))
    kernel = "direct_dynamic_strided" if g.direction == "backward_data" and max(g.strides) > 1 else "direct_dynamic"
    args = [tensor_arg(operands.image_name), filter_, tensor_arg(operands.result_name), shape, threads, *epilogue]
    return [*steps, Step(program, kernel, (ceil_div(work.threads, _THREADS),), _THREADS, args)]


def _weight_steps(work: _Grouped, device: Device, program: Program, workspace: Workspace) -> list[Step]:
    g, weights = work.geometry, work.geometry.w.elements
    # With channels last, the widest row of threads that leaves few of them idle.
    widths = (32, 16, 8, 4) if work.channels_faster else (1,)
    across = next((each for each in widths if 8 * round_up(work.vectors, each) <= 9 * work.vectors), widths[-1])
    lanes, per_slice_blocks = _THREADS // across, work.squares * ceil_div(work.vectors, across)
    filling = ceil_div(_BLOCKS_PER_CU * device.compute_units, per_slice_blocks)
    per_slice = lanes * least(_MOST_TERMS, most(_LEAST_TERMS, ceil_div(work.pixels, lanes * filling)))
    slices = ceil_div(work.pixels, per_slice)
    partials, shape = workspace.take(slices * weights * DType.FP32.size), work.shape(work.operands.filter)
    numbers = [integers(DType.INT32, each) for each in (across, per_slice)]
    args = [tensor_arg(g.x_name), tensor_arg(g.y_name), partials, shape, *numbers]
    first = Step(program, "direct_dynamic_weights", (per_slice_blocks * slices,), _THREADS, args)
    together = _THREADS // least(32, power_of_two(ceil_div(slices, 4)))
    args = [partials, tensor_arg(g.w_name), shape, *(integers(DType.INT32, n) for n in (together, slices))]
    return [first, Step(program, "direct_dynamic_sum", (ceil_div(weights, together),), _THREADS, args)]
