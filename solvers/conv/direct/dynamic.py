"""Direct convolution with the shape as arguments: depthwise problems, and others with few channels per group."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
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
        squares = work.squares if work.for_weights else 1
        rows = round_up(height, _TAPS_TOGETHER) if work.for_weights else height
        taps = work.operands.reduced * depth * rows * round_up(width, _TAPS_TOGETHER)
        each = squares * _PIXEL_INSTRUCTIONS + taps * (_TAP_INSTRUCTIONS + _PRODUCT_INSTRUCTIONS * work.vector)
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


@dataclass(frozen=True)
class _Grouped:
    """A convolution as the kernels count it. Channels and pixels are the result's, which for weights is dy."""

    geometry: Geometry

    @cached_property
    def operands(self) -> Operands:
        return Operands.of(self.geometry)

    @property
    def for_weights(self) -> bool:
        return self.geometry.direction == "backward_weights"

    @property
    def channels(self) -> int:
        return self.geometry.groups * self.operands.channels

    @cached_property
    def pixels(self) -> int:
        return self.geometry.batch * prod(self.operands.result_tensor.lengths[2:])

    @cached_property
    def channels_faster(self) -> bool:
        """Whether neighbouring threads take neighbouring channels, and not neighbouring pixels."""
        result = self.operands.result
        return (result.group if self.operands.channels == 1 else result.channel) == 1

    @cached_property
    def vector(self) -> int:
        image, result = self.operands.image, self.operands.result
        if (self.operands.reduced, self.operands.channels, image.group, result.group) != (1, 1, 1, 1):
            return 1
        return _VECTOR if gcd(_VECTOR, self.channels, *image[1:], *result[1:]) == _VECTOR else 1

    @property
    def vectors(self) -> int:
        return self.channels // self.vector

    @property
    def lanes(self) -> int:
        """The threads that share a piece of one channel."""
        return least(_THREADS, ceil_div(self.pixels, _RUN))

    @property
    def threads(self) -> int:
        return ceil_div(self.pixels, _RUN * self.lanes) * self.lanes * self.vectors

    @property
    def squares(self) -> int:
        """The blocks that share the weights of one of the result's channels."""
        depth, height, width = self.geometry.filter
        return self.operands.reduced * depth * ceil_div(height, _TAPS_TOGETHER) * ceil_div(width, _TAPS_TOGETHER)

    @property
    def packed_filter(self) -> Strides:
        """Of the copy that `pack_weights` makes."""
        _, height, width = self.geometry.filter
        steps = (self.geometry.taps, height * width, width, 1)
        return Strides(self.operands.channels, 1, *(step * self.channels for step in steps))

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
        size_bytes = g.w.elements * g.w.dtype.size
        packed = workspace.take(size_bytes)
        args = [filter_, packed, shape, integers(DType.INT32, g.w.elements)]
        pack = Step(program, "pack_weights", (ceil_div(g.w.elements, _THREADS),), _THREADS, args)
        steps.append(pack.preparing(packed, size_bytes))
        filter_, shape = packed, work.shape(work.packed_filter)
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
    args = [partials, tensor_arg(g.w_name), shape, *(integers(DType.INT32, n) for n in (together, weights, slices))]
    return [first, Step(program, "direct_dynamic_sum", (ceil_div(weights, together),), _THREADS, args)]
