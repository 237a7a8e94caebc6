"""aten.convolution and its backward."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import index
from typing import Any, NamedTuple

import torch

from hipfind.torch.operations.binding import Binding, Call, Json, Part, require_elements
from hipfind.torch.operations.flags import miopen_wants_channels_first
from hipfind.torch.operations.forms import Form, NoProblemError, per_axis, type_name

_LIBRARY_ELEMENTS = 2**31 - 1
"""Past this, PyTorch may turn from the vendor's library to kernels with other layouts."""


class ConvOptions(NamedTuple):
    """In the order of aten.convolution's arguments."""

    strides: Sequence[int]
    pads: Sequence[int]
    dilations: Sequence[int]
    transposed: bool
    output_pads: Sequence[int]
    groups: int

    def per_axis(self, axes: int) -> ConvOptions:
        lists = (self.strides, self.pads, self.dilations, self.output_pads)
        strides, pads, dilations, output_pads = (per_axis(values, axes) for values in lists)
        return ConvOptions(strides, pads, dilations, self.transposed, output_pads, self.groups)


def output_lengths(x: Sequence[Any], w: Sequence[Any], options: ConvOptions) -> tuple[Any, ...]:
    """From the lengths of x and w, which may be symbolic."""
    strides, pads, dilations, transposed, output_pads, groups = options.per_axis(len(x) - 2)
    lengths = [x[0], w[1] * groups if transposed else w[0]]
    for size, taps, stride, pad, dilation, extra in zip(
        x[2:], w[2:], strides, pads, dilations, output_pads, strict=True
    ):
        reach = dilation * (taps - 1) - 2 * pad
        lengths.append((size - 1) * stride + reach + extra + 1 if transposed else (size - reach - 1) // stride + 1)
    return tuple(lengths)


def checked_lengths(x: Form, w: Form, options: ConvOptions) -> tuple[int, ...]:
    """The lengths of y, for a call that PyTorch would not refuse."""
    if not 3 <= x.rank <= 5 or w.rank != x.rank or w.dtype != x.dtype:
        raise NoProblemError("x and w do not fit each other")
    require_elements(x, w)
    if min(*options.strides, *options.dilations, options.groups) < 1 or min(*options.pads, *options.output_pads) < 0:
        raise NoProblemError("an option is out of range")
    lengths = output_lengths(x.lengths, w.lengths, options)
    if any(length < 1 for length in lengths):
        raise NoProblemError("the filter is larger than the image")
    return lengths


def conv_part(
    direction: str,
    tensors: Mapping[str, Form],
    operands: Mapping[str, Form],
    options: ConvOptions,
    tf32: bool,
    bias: Form | None = None,
) -> Part:
    """`tensors` has the x, w and y of the forward operation. One axis becomes two, with a height of 1."""
    axes = tensors["x"].rank - 2
    options = options.per_axis(axes)
    if axes == 1:
        tensors = {name: form.with_axis(2) for name, form in tensors.items()}
    fields: Json = {
        "pads": (0, *options.pads) if axes == 1 else options.pads,
        "strides": (1, *options.strides) if axes == 1 else options.strides,
        "dilations": (1, *options.dilations) if axes == 1 else options.dilations,
        "groups": options.groups,
        "transposed": options.transposed,
        "_output_pads": options.output_pads,
    }
    if tf32 and tensors["x"].dtype == torch.float32:
        fields["math"] = "tf32"
    if bias is not None:
        fields |= {"bias": True, "bias_type": type_name(bias.dtype)}
    return Part("conv", direction, tensors, fields, operands, {})


def _forward(call: Call, x: Form, w: Form, bias: Form | None, *rest: Any) -> None:
    options = ConvOptions(*rest)
    lengths = checked_lengths(x, w, options)
    if bias is not None and bias.dtype != x.dtype:
        raise NoProblemError("the bias is not in the type of x")
    channels_last = _gives_channels_last(call, x, w, lengths, options)
    y = call.new(lengths, x.dtype, channels_last)
    tensors = {"x": call.packed(x, channels_last), "w": call.packed(w, channels_last), "y": y}
    operands = tensors if bias is None else tensors | {"bias": call.vector(bias, lengths[1])}
    call.parts.append(conv_part("forward", tensors, operands, options, call.tf32, bias))
    call.results = (y,)


def _backward(call: Call, dy: Form, x: Form, w: Form, _bias_sizes: object, *rest: Any) -> None:
    """Each gradient is a problem of its own. That of the bias is a sum, which PyTorch is left with."""
    options, wanted = ConvOptions(*rest[:-1]), rest[-1]
    channels_last = _gives_channels_last(call, x, w, checked_lengths(x, w, options), options)
    if not (wanted[0] or wanted[1]):
        raise NoProblemError("only the gradient of the bias is wanted")
    is_usual = options.groups == 1 and not options.transposed and dy.suggests_channels_last
    if wanted[1] and channels_last and not is_usual and Form.packed(w.lengths, w.dtype, True).is_contiguous:
        _require_gpu(call)
    dy, results = call.packed(dy, channels_last), list[Form | None]([None] * 3)
    for number, name in enumerate(("dx", "dw")):
        if wanted[number]:
            part = gradient_part(call, name, dy, x, w, options, channels_last, call.tf32)
            part.results, results[number] = (number,), part.operands[name]
            call.parts.append(part)
    call.results = results


def gradient_part(
    call: Call, name: str, dy: Form, x: Form, w: Form, options: ConvOptions, channels_last: bool, tf32: bool
) -> Part:
    """`name` is dx or dw."""
    if dy.lengths != checked_lengths(x, w, options) or dy.dtype != x.dtype:
        raise NoProblemError("dy has the wrong shape or type")
    if name == "dx":
        x, w = call.new(x.lengths, x.dtype, channels_last), call.packed(w, channels_last)
        return conv_part("backward_data", {"x": x, "w": w, "y": dy}, {"dx": x, "w": w, "dy": dy}, options, tf32)
    x, w = call.packed(x, channels_last), call.new(w.lengths, w.dtype, channels_last)
    return conv_part("backward_weights", {"x": x, "w": w, "y": dy}, {"x": x, "dw": w, "dy": dy}, options, tf32)


def _require_gpu(call: Call) -> None:
    """For a result that fits both layouts. The cpu's kernels differ in the strides that they then give it."""
    if not call.is_gpu:
        raise NoProblemError("both layouts fit its result, whose strides on the cpu then depend on PyTorch's kernel")


def _gives_channels_last(call: Call, x: Form, w: Form, y_lengths: Sequence[int], options: ConvOptions) -> bool:
    """That depends on which of its libraries PyTorch would call, so PyTorch is asked."""
    given_x, given_w = call.arguments[x.slot], call.arguments[w.slot]
    if x.rank == 3:  # PyTorch makes such an input contiguous, and then gives both tensors a height of 1
        x = x if x.is_contiguous else Form.packed(x.lengths, x.dtype)
        x, w = x.with_axis(2), w.with_axis(2)
    if not (x.suggests_channels_last or w.suggests_channels_last):
        return False
    y = Form.packed(y_lengths, x.dtype, True)
    if y.is_contiguous or Form.packed(x.lengths, x.dtype, True).is_contiguous:
        _require_gpu(call)
    if (x.rank == 5 and not call.is_gpu) or x.elements > _LIBRARY_ELEMENTS or y.elements > _LIBRARY_ELEMENTS:
        for length in x.lengths:
            index(length)  # the answer then holds for these lengths alone
    if given_x.is_meta:
        return not miopen_wants_channels_first()
    backend = torch._C._select_conv_backend(given_x, given_w, None, *options)
    layout = torch.channels_last if x.rank == 4 else torch.channels_last_3d
    probe = torch.empty((2,) * x.rank, dtype=x.dtype, device=given_x.device, memory_format=layout)
    return bool(torch._C._conv_determine_backend_memory_format(probe, probe, backend) == layout)


BINDINGS = (
    Binding("aten::convolution", _forward, weights=(1,)),
    Binding("aten::convolution_backward", _backward, weights=(2,), has_mask=True),
)
