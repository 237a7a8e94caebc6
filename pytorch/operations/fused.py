"""The operators that hipfind's back end puts into compiled graphs. Each is one problem, in a layout that it names."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from hipfind.solvers.steps.problem import lengths_after
from hipfind.solvers.steps.reshaping import with_height
from hipfind.torch.operations.binding import Binding, Call, Number, require_elements
from hipfind.torch.operations.conv import ConvOptions, checked_lengths, conv_part, gradient_part
from hipfind.torch.operations.forms import Form, NoProblemError
from hipfind.torch.operations.linear import fused_linear
from hipfind.torch.operations.norms import backward_part, norm_part, running_fields, saved_statistics
from hipfind.torch.operations.pooling import fused_pool, fused_pool_backward, fused_pool_with_indices
from hipfind.torch.operations.row_norms import fused_row_norm, fused_row_norm_backward
from hipfind.torch.operations.steps import CallSteps


class ConvSwitches(NamedTuple):
    """The last arguments of `conv`."""

    tf32: bool
    channels_last: bool
    constant_weights: bool


class NormOptions(NamedTuple):
    """The last arguments of a norm. With no groups, it is a batchnorm in training."""

    groups: int
    epsilon: Any
    activation: Any
    slope: Any
    channels_last: bool


def conv_arguments(after_the_tensors: Sequence[Any]) -> tuple[ConvOptions, Sequence[Any]]:
    """A convolution's options, and the arguments that follow them."""
    count = len(ConvOptions._fields)
    return ConvOptions(*after_the_tensors[:count]), after_the_tensors[count:]


def _conv(call: Call, x: Form, w: Form, terms: list[Form], numbers: list[Number], text: str, *rest: Any) -> None:
    options, (tf32, channels_last, constant_weights) = conv_arguments(rest)
    steps = CallSteps.read(text)
    sums = checked_lengths(replace(x, lengths=lengths_after(steps.loads, x.lengths)), w, options)
    y = call.output(lengths_after(steps.stores, sums), x.dtype, channels_last)
    tensors = {"x": call.packed_or_sliced(x, channels_last), "w": call.packed(w, channels_last), "y": y}
    part = conv_part("forward", tensors, tensors, options, tf32)
    call.parts, call.results = [part], [y, *steps.add_to(part, call, terms, numbers, replace(y, lengths=sums))]
    part.constant_weights = constant_weights and tensors["w"] is w
    if x.rank == 3:
        part.loads, part.stores = (tuple(map(with_height, each)) for each in (part.loads, part.stores))


def _conv_with_statistics(call: Call, *arguments: Any) -> None:
    """A variance that the step does not ask for is empty."""
    _conv(call, *arguments)
    call.results = [*call.results, *[call.new((0,), torch.float32) for _ in range(3 - len(call.results))]]


def _conv_gradient(name: str, call: Call, dy: Form, x: Form, w: Form, *rest: Any) -> None:
    options, (tf32, channels_last) = conv_arguments(rest)
    part = gradient_part(call, name, call.packed(dy, channels_last), x, w, options, channels_last, tf32)
    call.parts, call.results = [part], [part.operands[name]]


def _conv_backward_data(
    call: Call, dy: Form, x: Form, w: Form, terms: list[Form], numbers: list[Number], text: str, *rest: Any
) -> None:
    _conv_gradient("dx", call, dy, x, w, *rest)
    (part,) = call.parts
    dx = part.operands["dx"]
    call.results = [dx, *CallSteps.read(text).add_to(part, call, terms, numbers, dx)]


def _norm(call: Call, *arguments: Any, running: tuple[Form, Form, Number] | None = None) -> None:
    x, scale, bias, residual, groups, epsilon, activation, slope, channels_last = arguments
    require_elements(x)
    y, saved = call.new(x.lengths, x.dtype, channels_last), saved_statistics(call, x, groups)
    operands = {"x": call.packed(x, channels_last), "y": y} | saved
    operands |= {"scale": call.vector(scale, x.lengths[1]), "bias": call.vector(bias, x.lengths[1])}
    operands |= {"residual": call.laid_out_like(residual, y)} if residual else {}
    scalars, fields = {"epsilon": epsilon, "slope": slope}, {"saved": True, "activation": activation}
    if running:
        mean, variance, scalars["average_factor"] = running
        if mean.order is None or variance.order is None:
            raise NoProblemError("a running statistic has gaps")
        operands |= {"running_mean": mean, "running_variance": variance}
    if groups:
        part = norm_part("forward", operands, scalars, groups=groups, **fields)
    else:
        fields |= running_fields(operands.get("running_mean")) | {"residual": bool(residual)}
        part = norm_part("training", operands, scalars, **fields)
    call.parts, call.results = [part], [y, *saved.values()]


def _tracking_norm(call: Call, mean: Form, variance: Form, momentum: Number, *rest: Any) -> None:
    _norm(call, *rest, running=(mean, variance, momentum))


def _shifted_norm(call: Call, x: Form, shift: Form, scale: Form, bias: Form, *options: Any) -> None:
    if shift.dtype != x.dtype or not NormOptions(*options).groups:
        raise NoProblemError("only a group norm takes a shift, and only in the type of x")
    _norm(call, x, scale, bias, None, *options)
    (part,) = call.parts
    part.operands = {**part.operands, "shift": call.laid_out_like(shift, Form.packed(x.lengths[:2], x.dtype))}
    part.fields["shifted"] = True


def _norm_backward(call: Call, dy: Form, x: Form, scale: Form, bias: Form | None, *rest: Any) -> None:
    mean, inverse, groups, _epsilon, activation, slope, channels_last = rest
    require_elements(x)
    given = {"x": x, "dy": dy, "scale": scale, "saved_mean": mean, "saved_inv_variance": inverse}
    dx = call.new(x.lengths, x.dtype, channels_last)
    part = backward_part(call, dx, given | ({"bias": bias} if bias else {}), groups, {"slope": slope}, activation)
    call.parts, call.results = [part], [part.operands[name] for name in ("dx", "dscale", "dbias")]


def writing_into(binding: Binding) -> Binding:
    """That of the operator which takes a tensor for y before the same arguments, and returns nothing."""

    def describe(call: Call, y: Form, *rest: Any) -> None:
        call.destination = y
        binding.describe(call, *rest)
        call.results = ()

    return Binding(f"{binding.name}_into", describe, weights=tuple(slot + 1 for slot in binding.weights))


FUSED_BINDINGS = {
    binding.title: binding
    for binding in (
        Binding("hipfind::conv", _conv, weights=(1,)),
        Binding("hipfind::conv_with_statistics", _conv_with_statistics, weights=(1,)),
        Binding("hipfind::conv_backward_data", _conv_backward_data, weights=(2,)),
        Binding("hipfind::conv_backward_data_with_sums", _conv_backward_data, weights=(2,)),
        Binding("hipfind::conv_backward_weights", partial(_conv_gradient, "dw"), weights=(2,)),
        Binding("hipfind::linear", fused_linear, weights=(1,)),
        Binding("hipfind::pool", fused_pool),
        Binding("hipfind::pool_with_indices", fused_pool_with_indices),
        Binding("hipfind::pool_backward", fused_pool_backward),
        Binding("hipfind::norm", _norm, weights=(1,)),
        Binding("hipfind::tracking_norm", _tracking_norm, weights=(0,)),
        Binding("hipfind::shifted_norm", _shifted_norm, weights=(2,)),
        Binding("hipfind::norm_backward", _norm_backward, weights=(2,)),
        Binding("hipfind::row_norm", fused_row_norm, weights=(1,)),
        Binding("hipfind::row_norm_backward", fused_row_norm_backward, weights=(2,)),
    )
}
