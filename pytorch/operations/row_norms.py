"""Large layer norms and RMS norms. PyTorch's operators take the last axes, and give contiguous results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from torch import Tensor

from hipfind.torch.operations.binding import Binding, Call, Number, Part
from hipfind.torch.operations.forms import Form, NoProblemError, packed_strides, type_name
from hipfind.torch.operations.norms import accumulator, parameter_type
from hipfind.torch.operations.reductions import is_small

_MOST_AXES = 6
"""Of a problem's tensors."""


class _Rows:
    """What the parts of one call share."""

    def __init__(self, call: Call, x: Form, shape: Sequence[int], parameters: Sequence[Form | None], may_mix: bool):
        self._call, self._shape = call, tuple(shape)
        if not 0 < len(shape) <= x.rank <= _MOST_AXES or x.lengths[-len(shape) :] != self._shape:
            raise NoProblemError(f"x does not end with the normalised shape, or has over {_MOST_AXES} axes")
        self.parameter_type = parameter_type(x, parameters, may_mix)
        self.output = call.new(x.lengths, x.dtype)
        self.x = call.laid_out_like(x, self.output)
        self.statistic = Form.packed((*x.lengths[: -len(shape)], *[1] * len(shape)), accumulator(x))

    def parameter(self, given: Form | None, otherwise: int) -> Form:
        if given is None:
            return self._call.constant(otherwise, prod(self._shape), self.parameter_type)
        return self._call.laid_out_like(given, Form.packed(self._shape, given.dtype))

    def new_statistic(self) -> Form:
        return self._call.new(self.statistic.lengths, self.statistic.dtype)

    def add_part(self, operation: str, operands: Mapping[str, Form], scalars: Mapping[str, Number]) -> None:
        tensors = {name: operands[name] for name in ("x", "y", "dy", "dx") if name in operands}
        axes = tuple(range(self.x.rank - len(self._shape), self.x.rank))
        fields = {"axes": axes, "scale_type": type_name(self.parameter_type), "saved": True}
        direction = "backward" if "dx" in operands else "forward"
        self._call.parts.append(Part(operation, direction, tensors, fields, operands, scalars))

    def add_backward_part(
        self,
        operation: str,
        dy: Form,
        statistics: Mapping[str, Form],
        parameters: Mapping[str, Form | None],
        wanted: Sequence[bool],
    ) -> None:
        """`wanted` is for dx, and then for the gradient of each of the parameters."""
        call = self._call
        if not wanted[0] or any(
            each is None and flag for each, flag in zip(parameters.values(), wanted[1:], strict=True)
        ):
            raise NoProblemError("the gradient of x is not wanted, or that of a missing parameter is")
        if dy.dtype != self.x.dtype:
            raise NoProblemError("dy is not in the type of x")
        if any(each.lengths != self.statistic.lengths or not each.is_contiguous for each in statistics.values()):
            raise NoProblemError("a saved statistic has the wrong shape")
        forms = {name: self.parameter(given, 1) for name, given in parameters.items()}
        gradients = {"dx": self.output} | {f"d{name}": call.new(self._shape, self.parameter_type) for name in forms}
        operands = {"x": self.x, "dy": call.laid_out_like(dy, self.output), "scale": forms["scale"]}
        operands |= {name: call.cast(each, self.statistic.dtype) for name, each in statistics.items()}
        self.add_part(operation, operands | gradients, {})
        call.results = [form if is_wanted else None for form, is_wanted in zip(gradients.values(), wanted, strict=True)]


def _layer_norm(
    call: Call, x: Form, shape: Sequence[int], scale: Form | None, bias: Form | None, epsilon: Number
) -> None:
    rows = _Rows(call, x, shape, (scale, bias), may_mix=not call.is_gpu)
    saved = {name: rows.new_statistic() for name in ("saved_mean", "saved_inv_variance")}
    operands = {"x": rows.x, "y": rows.output, "scale": rows.parameter(scale, 1), "bias": rows.parameter(bias, 0)}
    rows.add_part("layernorm", operands | saved, {"epsilon": epsilon})
    saved_type = rows.statistic.dtype if call.is_gpu else rows.parameter_type
    call.results = (rows.output, *(call.cast(each, saved_type) for each in saved.values()))


def _layer_norm_backward(
    call: Call, dy: Form, x: Form, shape: Sequence[int], mean: Form, inverse: Form, *rest: Any
) -> None:
    scale, bias, wanted = rest
    rows = _Rows(call, x, shape, (scale, bias), may_mix=not call.is_gpu)
    if scale is None and rows.parameter_type != x.dtype:
        raise NoProblemError("the bias is not in the type of x, and there is no scale")
    statistics = {"saved_mean": mean, "saved_inv_variance": inverse}
    rows.add_backward_part("layernorm", dy, statistics, {"scale": scale, "bias": bias}, wanted)


def _rms_norm(call: Call, x: Form, shape: Sequence[int], scale: Form | None, epsilon: Number | None) -> None:
    """Where the call has no epsilon, the problem's own is PyTorch's."""
    if not call.is_gpu and (x.suggests_channels_last or (1 in x.lengths and x.strides != packed_strides(x.lengths))):
        raise NoProblemError("on the cpu, the result would take its strides from those of x")
    rows = _Rows(call, x, shape, [scale], may_mix=False)
    inverse = rows.new_statistic()
    operands = {"x": rows.x, "y": rows.output, "scale": rows.parameter(scale, 1), "saved_inv_variance": inverse}
    rows.add_part("rmsnorm", operands, {} if epsilon is None else {"epsilon": epsilon})
    call.results = (rows.output, inverse)


def _rms_norm_backward(
    call: Call, dy: Form, x: Form, shape: Sequence[int], inverse: Form, scale: Form | None, wanted: Sequence[bool]
) -> None:
    rows = _Rows(call, x, shape, [scale], may_mix=False)
    rows.add_backward_part("rmsnorm", dy, {"saved_inv_variance": inverse}, {"scale": scale}, wanted)


def _rms_norm_gradients(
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
    Binding("aten::_fused_rms_norm_backward", _rms_norm_backward, is_too_small=is_small, stand_in=_rms_norm_gradients),
    Binding("aten::_fused_rms_norm", _rms_norm, is_too_small=is_small),
)
