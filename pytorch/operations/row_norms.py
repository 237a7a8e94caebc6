"""Layer norm and RMS norm. PyTorch's operators take the last axes, and give contiguous results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from torch import Tensor

from hipfind.torch.operations.binding import Binding, Call, Number, Part, require_elements
from hipfind.torch.operations.forms import Form, NoProblemError, packed_strides, type_name
from hipfind.torch.operations.norms import accumulator, parameter_type
from hipfind.torch.operations.reductions import is_small

MOST_AXES = 6
"""Of a problem's tensors."""


class RowNormOptions(NamedTuple):
    """The last arguments of a compiled graph's `row_norm` and of its backward operation."""

    axes: Sequence[int]
    clamped: bool
    epsilon: Any
    activation: Any
    slope: Any
    channels_last: bool


class _RowCall:
    """One call of a norm that has parameters of this shape and type on these axes."""

    def __init__(
        self, call: Call, x: Form, axes: Sequence[int], shape: Sequence[int], dtype: Any, channels_last: bool = False
    ) -> None:
        self._call, self._axes, self._shape, self._dtype = call, tuple(axes), tuple(shape), dtype
        if not 0 < len(shape) <= x.rank <= MOST_AXES or tuple(x.lengths[axis] for axis in axes) != self._shape:
            raise NoProblemError(f"x does not have the normalised shape, or has over {MOST_AXES} axes")
        require_elements(x)
        self._output = call.output(x.lengths, x.dtype, channels_last)
        self._x = call.laid_out_like(x, self._output)
        self._statistic_lengths = tuple(1 if axis in axes else length for axis, length in enumerate(x.lengths))

    def forward(
        self,
        parameters: Mapping[str, Form | None],
        scalars: Mapping[str, Number],
        residual: Form | None = None,
        **fields: Any,
    ) -> list[Form]:
        """y, and the saved statistics. With a bias among the parameters, even a missing one, it is a layer norm."""
        names = ["saved_mean", "saved_inv_variance"] if "bias" in parameters else ["saved_inv_variance"]
        saved = {name: self._call.new(self._statistic_lengths, accumulator(self._x)) for name in names}
        operands = {"x": self._x, "y": self._output} | self._parameters(parameters) | saved
        operands |= {"residual": self._call.laid_out_like(residual, self._output)} if residual else {}
        self._add_part("forward", operands, scalars, fields | ({"residual": True} if residual else {}))
        return [self._output, *saved.values()]

    def backward(
        self,
        dy: Form,
        parameters: Mapping[str, Form | None],
        saved: Mapping[str, Form],
        scalars: Mapping[str, Number],
        **fields: Any,
    ) -> list[Form]:
        """dx, and the gradient of each of the parameters."""
        call = self._call
        if dy.dtype != self._x.dtype:
            raise NoProblemError("dy is not in the type of x")
        if any(each.lengths != self._statistic_lengths or not each.is_contiguous for each in saved.values()):
            raise NoProblemError("a saved statistic has the wrong shape")
        gradients = {"dx": self._output} | {f"d{name}": call.new(self._shape, self._dtype) for name in parameters}
        operands = {"x": self._x, "dy": call.laid_out_like(dy, self._output)} | self._parameters(parameters) | gradients
        operands |= {name: call.cast(each, accumulator(self._x)) for name, each in saved.items()}
        self._add_part("backward", operands, scalars, fields)
        return list(gradients.values())

    def _parameters(self, given: Mapping[str, Form | None]) -> dict[str, Form]:
        """A norm without weights has a scale of 1 and a bias of 0."""
        call, packed = self._call, Form.packed(self._shape, self._dtype)
        return {
            name: call.laid_out_like(form, packed)
            if form
            else call.constant(int(name == "scale"), prod(self._shape), self._dtype)
            for name, form in given.items()
        }

    def _add_part(
        self, direction: str, operands: Mapping[str, Form], scalars: Mapping[str, Number], fields: Mapping[str, Any]
    ) -> None:
        tensors = {name: operands[name] for name in ("x", "y", "dy", "dx") if name in operands}
        fields = {
            "axes": self._axes,
            "scale_type": type_name(self._dtype),
            "saved": True,
            "activation": "none",
            **fields,
        }
        operation = "layernorm" if "bias" in operands else "rmsnorm"
        self._call.parts.append(Part(operation, direction, tensors, fields, operands, scalars))


def _over_last_axes(call: Call, x: Form, shape: Sequence[int], dtype: Any) -> _RowCall:
    return _RowCall(call, x, range(x.rank - len(shape), x.rank), shape, dtype)


def _wanted(gradients: Sequence[Form], parameters: Sequence[Form | None], wanted: Sequence[bool]) -> list[Form | None]:
    if not wanted[0] or any(is_wanted and not each for each, is_wanted in zip(parameters, wanted[1:], strict=True)):
        raise NoProblemError("the gradient of x is not wanted, or that of a missing parameter is")
    return [form if is_wanted else None for form, is_wanted in zip(gradients, wanted, strict=True)]


def _layer_norm(
    call: Call, x: Form, shape: Sequence[int], scale: Form | None, bias: Form | None, epsilon: Number
) -> None:
    dtype = parameter_type(x, (scale, bias), may_mix=not call.is_gpu)
    y, *saved = _over_last_axes(call, x, shape, dtype).forward({"scale": scale, "bias": bias}, {"epsilon": epsilon})
    call.results = (y, *(call.cast(each, accumulator(x) if call.is_gpu else dtype) for each in saved))


def _layer_norm_backward(
    call: Call, dy: Form, x: Form, shape: Sequence[int], mean: Form, inverse: Form, *rest: Any
) -> None:
    scale, bias, wanted = rest
    rows = _over_last_axes(call, x, shape, parameter_type(x, (scale, bias), may_mix=bool(scale) and not call.is_gpu))
    saved = {"saved_mean": mean, "saved_inv_variance": inverse}
    call.results = _wanted(rows.backward(dy, {"scale": scale, "bias": bias}, saved, {}), (scale, bias), wanted)


def _rms_norm(call: Call, x: Form, shape: Sequence[int], scale: Form | None, epsilon: Number | None) -> None:
    """Where the call has no epsilon, the problem's own is PyTorch's."""
    if not call.is_gpu and (x.suggests_channels_last or (1 in x.lengths and x.strides != packed_strides(x.lengths))):
        raise NoProblemError("on the cpu, the result would take its strides from those of x")
    rows = _over_last_axes(call, x, shape, parameter_type(x, [scale], may_mix=False))
    call.results = rows.forward({"scale": scale}, {} if epsilon is None else {"epsilon": epsilon})


def _rms_norm_backward(
    call: Call, dy: Form, x: Form, shape: Sequence[int], inverse: Form, scale: Form | None, wanted: Sequence[bool]
) -> None:
    rows = _over_last_axes(call, x, shape, parameter_type(x, [scale], may_mix=False))
    call.results = _wanted(rows.backward(dy, {"scale": scale}, {"saved_inv_variance": inverse}, {}), [scale], wanted)


def fused_row_norm(call: Call, x: Form, scale: Form, bias: Form | None, residual: Form | None, *rest: Any) -> None:
    axes, clamped, epsilon, activation, slope, channels_last = RowNormOptions(*rest)
    rows = _RowCall(call, x, axes, scale.lengths, scale.dtype, channels_last)
    parameters = {"scale": scale, "bias": bias} if bias else {"scale": scale}
    fields = {"activation": activation} | ({"clamped": True} if clamped else {})
    y, *saved = rows.forward(parameters, {"epsilon": epsilon, "slope": slope}, residual, **fields)
    call.results = (y, *saved) if bias else (y, call.new((0,), accumulator(x)), *saved)


def fused_row_norm_backward(call: Call, dy: Form, x: Form, scale: Form, bias: Form | None, *rest: Any) -> None:
    mean, inverse, *others = rest
    options = RowNormOptions(*others)
    rows = _RowCall(call, x, options.axes, scale.lengths, scale.dtype, options.channels_last)
    parameters = {"scale": scale, "bias": bias} if bias else {"scale": scale}
    saved = {"saved_inv_variance": inverse} | ({"saved_mean": mean} if bias else {})
    gradients = rows.backward(dy, parameters, saved, {"slope": options.slope}, activation=options.activation)
    call.results = gradients if bias else (*gradients, call.new((0,), scale.dtype))


def rms_norm_gradients(
    dy: Tensor, x: Tensor, shape: Sequence[int], inverse: Tensor, scale: Tensor | None, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None]:
    """On the cpu, PyTorch differentiates the norm's steps one by one. It stops that once the norm has a kernel."""
    normalised, gradient = x * inverse, dy.to(inverse.dtype)
    weighted = gradient if scale is None else gradient * scale
    along_x = (weighted * normalised).mean(tuple(range(-len(shape), 0)), keepdim=True)
    dx = x.new_empty(x.shape).copy_(inverse * (weighted - normalised * along_x)) if wanted[0] else None
    if scale is None or not wanted[1]:
        return dx, None
    return dx, scale.new_empty(shape).copy_((gradient * normalised).sum_to_size(shape))


BINDINGS = (
    Binding("aten::native_layer_norm", _layer_norm, is_too_small=is_small),
    Binding("aten::native_layer_norm_backward", _layer_norm_backward, is_too_small=is_small),
    Binding("aten::_fused_rms_norm_backward", _rms_norm_backward, is_too_small=is_small, stand_in=rms_norm_gradients),
    Binding("aten::_fused_rms_norm", _rms_norm, is_too_small=is_small),
)
