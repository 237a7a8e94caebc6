"""Steps as launches of their own. All take the shape as arguments, and tensors whose second axis is the channels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import Literal, NamedTuple

from hipfind.kernels.build import SOURCE_ROOT, BuildParams, BuildValue, Program
from hipfind.kernels.device import Device
from hipfind.kernels.dtypes import DType
from hipfind.kernels.formulas import gcd, least, most
from hipfind.kernels.invoker import Arg
from hipfind.kernels.tensor import Tensor
from hipfind.solvers.common.shape import even_stride, in_rows, power_of_two
from hipfind.solvers.plan import ACCESS_BYTES, Step, Workspace, ceil_div, index_type, integers, round_up, tensor_arg
from hipfind.solvers.steps.arguments import list_args, list_params
from hipfind.solvers.steps.element_wise import Gate
from hipfind.solvers.steps.problem import combining_step, step_of
from hipfind.solvers.steps.reshaping import MaxPool, Pad
from hipfind.solvers.steps.statistics import Statistics, SummingStep
from hipfind.solvers.steps.step import StepList

APPLY_FILE = SOURCE_ROOT / "steps" / "apply.hip"
STATISTICS_FILE = SOURCE_ROOT / "steps" / "statistics.hip"
MOMENTS_BYTES = 16
"""Of one `Moments` of steps/statistics.h in memory."""
_THREADS = 256
_MOST_BLOCKS = 2**16
_RUNS_TOGETHER = 4
_LEAST_RUNS_PER_THREAD = 8
_BLOCKS_PER_CU = 4
_MERGING_THREADS, _PARTS_PER_THREAD = 512, 4


class Stored(NamedTuple):
    """A tensor, and the argument that gives its address."""

    tensor: Tensor
    arg: Arg
    vectors: Literal["any", "along_channels", "none"] = "any"
    """The wide accesses that are allowed. They need an aligned address, and along the width they suit few sizes."""


def _in_3d(values: tuple[int, ...], filler: int) -> tuple[int, ...]:
    return (*values[:2], *(filler,) * (5 - len(values)), *values[2:])


def _steps_of(tensor: Tensor) -> tuple[int, ...]:
    """Its five strides, with 0 for an axis of length 1."""
    pairs = zip(tensor.lengths, tensor.strides, strict=True)
    return _in_3d(tuple(stride if length > 1 else 0 for length, stride in pairs), 0)


def _lies_along_channels(tensor: Tensor) -> bool:
    return tensor.lengths[1] > 1 and tensor.strides[1] == 1


def _width(stored: Stored, axis: int) -> int:
    """The most elements along one of its five axes that an aligned access can take."""
    if stored.vectors == "none" or (stored.vectors == "along_channels" and axis != 1):
        return 1
    tensor = stored.tensor
    lengths, strides = _in_3d(tensor.lengths, 1), _steps_of(tensor)
    others = (stride for other, stride in enumerate(strides) if other != axis)
    return gcd(ACCESS_BYTES // tensor.dtype.size, lengths[axis], *others) if strides[axis] == 1 else 1


def _in_long_rows(source: Stored, target: Stored, by_image: bool) -> tuple[Stored, Stored]:
    """Both with all their pixels in one row, or each image's, if those are evenly spaced."""
    axes = (0, *range(2, target.tensor.rank))[by_image:]
    if not (even_stride(source.tensor, axes) and even_stride(target.tensor, axes)):
        return source, target
    return source._replace(tensor=in_rows(source.tensor, axes)), target._replace(tensor=in_rows(target.tensor, axes))


def apply_step(steps: StepList, prefix: str, source: Stored, target: Stored) -> Step:
    """A list's steps, all but the statistics, from one tensor to another, which may be the same.

    `prefix` goes before the names of the steps' tensors.
    """
    pad, combining = step_of(Pad, steps), combining_step(steps)
    along_channels, pools = _lies_along_channels(target.tensor), isinstance(combining, MaxPool)
    if not (pad or pools):
        source, target = _in_long_rows(source, target, by_image=not along_channels or Gate() in steps)
    tensors, shifts = (source.tensor, target.tensor), not along_channels and (pools or bool(pad and pad.before[-1]))
    width = 1 if shifts else gcd(*(_width(each, 1 if along_channels else 4) for each in (source, target)))
    together, columns = 1 if pools else _RUNS_TOGETHER, _in_3d(target.tensor.lengths, 1)[4]
    gap = round_up(ceil_div(columns, together), 1 if along_channels else width)
    threads = prod(_in_3d(target.tensor.lengths, 1)[:4]) * gap // width
    shape = [number for each in tensors for number in (*_in_3d(each.lengths, 1), *_steps_of(each))]
    index = index_type(*(most(each.span, each.elements) for each in tensors))
    params = BuildParams(
        **list_params(steps),
        **(combining.build_params if combining else {}),
        T=target.tensor.dtype,
        INDEX=index,
        THREADS=_THREADS,
        WIDTH=width,
        ALONG_CHANNELS=along_channels,
        PADDED=bool(pad),
        TOGETHER=together,
    )
    before = (0, 0, 0, *(pad.before if pad else ()))[-3:]
    args = [source.arg, target.arg, integers(index, *shape, *before, gap, threads), *list_args(steps, prefix)]
    blocks = least(ceil_div(threads, _THREADS), _MOST_BLOCKS)
    return Step(Program(APPLY_FILE, params), "apply_steps", (blocks,), _THREADS, args)


def statistics_params(step: SummingStep) -> dict[str, BuildValue]:
    """The build parameters of a program that includes steps/statistics.h."""
    return {**step.build_params}


def summing_inputs(step: SummingStep) -> list[Arg]:
    """The arguments that stand for the kernel's NORM_SUMS_PARAMETERS."""
    return list(map(tensor_arg, step.names("in")))


def _outputs(step: SummingStep) -> list[Arg]:
    """The kernels take two, and write the second only if the step has one."""
    return [tensor_arg(step.names("out")[place]) for place in (0, -1)]


def _images(step: SummingStep, output: Tensor) -> int:
    return output.lengths[0] if step.by_image else 1


def take_partials(workspace: Workspace, step: SummingStep, output: Tensor, parts: int) -> Arg:
    """Room for `Moments` [image][part][channel]. Statistics per channel have one image."""
    return workspace.take(MOMENTS_BYTES * _images(step, output) * parts * output.lengths[1])


def merging_step(step: SummingStep, output: Tensor, partials: Arg, parts: int) -> Step:
    """The launch that merges the parts in a fixed order, and writes the step's tensors. Each part must be written."""
    channels, count = output.lengths[1], _images(step, output) * output.lengths[1]
    lanes = most(2, _MERGING_THREADS // power_of_two(ceil_div(parts, _PARTS_PER_THREAD)))
    program = Program(STATISTICS_FILE, BuildParams(**statistics_params(step), THREADS=_MERGING_THREADS))
    args = [partials, *_outputs(step), *(integers(DType.INT32, each) for each in (parts, channels, count, lanes))]
    return Step(program, "merge_statistics", (ceil_div(count, lanes),), _MERGING_THREADS, args)


class StatisticsOutput(NamedTuple):
    """For a kernel that ends with STATISTICS_OUTPUT_PARAMETERS."""

    params: Mapping[str, BuildValue] = {}
    args: Sequence[Arg] = ()
    after: Sequence[Step] = ()
    """The launches that must follow it."""


def statistics_output(step: SummingStep, output: Tensor, parts: int, workspace: Workspace | None) -> StatisticsOutput:
    """With no workspace there must be one part, and the kernel writes the statistics themselves."""
    params = statistics_params(step) | {"IN_PARTS": workspace is not None}
    if workspace is None:
        return StatisticsOutput(params, [integers(DType.UINT64, 0), *_outputs(step)])
    partials = take_partials(workspace, step, output, parts)
    return StatisticsOutput(params, [partials, *_outputs(step)], [merging_step(step, output, partials, parts)])


def table_bytes(step: Statistics, threads: int, channels: int) -> int:
    """At least the LDS of `write_block_moments` in steps/statistics_in_tiles.h, where a thread has so many channels."""
    return 4 * threads * (2 + (1 + step.variance) * channels)


def statistics_steps(step: SummingStep, output: Stored, device: Device, workspace: Workspace | None) -> list[Step]:
    """The launches that read the output again. With no workspace, one block takes all of a statistic's elements."""
    tensor, lengths = output.tensor, _in_3d(output.tensor.lengths, 1)
    along_channels = _lies_along_channels(tensor)
    width = _width(output, 1 if along_channels else 4)
    columns = lengths[1] // width if along_channels else lengths[1]
    lanes = min(power_of_two(columns), 32 if workspace else 8) if along_channels else 1
    runs = prod(lengths) // lengths[1] // _images(step, tensor) // (1 if along_channels else width)
    blocks = _images(step, tensor) * ceil_div(columns, lanes)
    filling = ceil_div(_BLOCKS_PER_CU * device.compute_units, blocks)
    parts = least(filling, ceil_div(runs * lanes, _THREADS * _LEAST_RUNS_PER_THREAD)) if workspace else 1
    written = statistics_output(step, tensor, parts, workspace)
    index = index_type(tensor.span, tensor.elements)
    params = BuildParams(
        **written.params,
        T=tensor.dtype,
        INDEX=index,
        THREADS=_THREADS,
        WIDTH=width,
        ALONG_CHANNELS=along_channels,
        CHANNEL_LANES=lanes,
    )
    args = [output.arg, integers(index, *lengths, *_steps_of(tensor), runs), *written.args, *summing_inputs(step)]
    return [
        Step(Program(STATISTICS_FILE, params), "gather_statistics", (blocks, parts), _THREADS, args),
        *written.after,
    ]
