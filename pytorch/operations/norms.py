"""Batchnorm, as PyTorch's own kernels, cuDNN and MIOpen spell it, and group norm."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hipfind.torch.operations.binding import Binding, Call, Json, Number, Part, require_elements
from hipfind.torch.operations.forms import PYTORCH_RELEASE, Form, NoProblemError, packed_strides, type_name

_NARROW = (torch.float16, torch.bfloat16)


def accumulator(x: Form) -> Any:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def norm_part(direction: str, operands: Mapping[str, Form], scalars: Mapping[str, Number], **fields: Any) -> Part:
    """With `groups` among the fields it is a group norm."""
    tensors = {name: operands[name] for name in ("x", "y", "dy", "dx") if name in operands}
    fields["scale_type"] = type_name(operands["scale"].dtype)
    return Part("groupnorm" if "groups" in fields else "batchnorm", direction, tensors, fields, operands, scalars)


def running_fields(running_mean: Form | None) -> Json:
    if running_mean is None or running_mean.dtype not in _NARROW:
        return {"running": running_mean is not None}
    return {"running": True, "running_type": type_name(running_mean.dtype)}


def saved_statistics(call: Call, x: Form, groups: int) -> dict[str, Form]:
    """With no groups, a batchnorm's."""
    lengths = (x.lengths[0], groups) if groups else (x.lengths[1],)
    return {name: call.new(lengths, accumulator(x)) for name in ("saved_mean", "saved_inv_variance")}


def backward_part(
    call: Call,
    dx: Form,
    given: Mapping[str, Form],
    groups: int,
    scalars: Mapping[str, Number],
    activation: str = "none",
) -> Part:
    """`given` has the inputs by operand name. A dy in another layout than dx is copied, as PyTorch would."""
    x, channels = given["x"], dx.lengths[1]
    if given["dy"].dtype != x.dtype:
        raise NoProblemError("dy is not in the type of x")
    operands = {"x": call.packed(x, not dx.is_contiguous), "dy": call.laid_out_like(given["dy"], dx), "dx": dx}
    operands |= {name: call.vector(given[name], channels) for name in ("scale", "bias") if name in given}
    operands |= {name: call.new((channels,), given["scale"].dtype) for name in ("dscale", "dbias")}
    for name in ("saved_mean", "saved_inv_variance"):
        if given[name].lengths != ((x.lengths[0], groups) if groups else (channels,)) or not given[name].is_contiguous:
            raise NoProblemError("a saved statistic has the wrong shape")
        operands[name] = call.cast(given[name], accumulator(x))
    fields = {"saved": True, "activation": activation} | ({"groups": groups} if groups else {})
    return norm_part("backward", operands, scalars, **fields)


def _vector_type(x: Form, vectors: Sequence[Form | None], may_mix: bool = True) -> Any:
    if not 2 <= x.rank <= 5:
        raise NoProblemError("a norm takes 2 to 5 axes")
    return parameter_type(x, vectors, may_mix)


def parameter_type(x: Form, vectors: Sequence[Form | None], may_mix: bool) -> Any:
    """The one type of a norm's vectors: that of x or, where PyTorch allows it, fp32 beside 16 bits."""
    require_elements(x)
    types = {vector.dtype for vector in vectors if vector is not None} or {x.dtype}
    if types != {x.dtype} and not (may_mix and types == {torch.float32} and x.dtype in _NARROW):
        raise NoProblemError("the types of a norm's tensors do not fit each other")
    return types.pop()


def _weight(call: Call, given: Form | None, otherwise: int, x: Form, dtype: Any) -> Form:
    """A norm without weights has a scale of 1 and a bias of 0."""
    return call.constant(otherwise, x.lengths[1], dtype) if given is None else call.vector(given, x.lengths[1])


def _batch_norm_output(call: Call, maker: str, x: Form) -> Form:
    if maker != "native":
        return call.new(x.lengths, x.dtype, x.suggests_channels_last)
    if call.is_gpu:
        if x.order is None:
            raise NoProblemError("x has gaps")
        return call.new_strided(x.lengths, x.strides, x.dtype)
    is_last = x.rank > 3 and not x.is_contiguous and (x.is_channels_last or x.suggests_channels_last)
    return call.new(x.lengths, x.dtype, is_last)


def _batch_norm(
    maker: str,
    call: Call,
    x: Form,
    scale: Form | None,
    bias: Form | None,
    mean: Form | None,
    variance: Form | None,
    training: bool,
    momentum: Number,
    epsilon: Number,
) -> None:
    dtype = _vector_type(x, (scale, bias, mean, variance))
    if (mean is None) != (variance is None) or (mean is None and not training):
        raise NoProblemError("a running statistic is missing")
    if training and x.elements <= x.lengths[1]:
        raise NoProblemError("there is at most one value for each channel")
    y = _batch_norm_output(call, maker, x)
    operands = {"x": call.packed(x, not y.is_contiguous), "y": y}
    operands |= {"scale": _weight(call, scale, 1, x, dtype), "bias": _weight(call, bias, 0, x, dtype)}
    names = ("running_mean", "running_variance") if training else ("mean", "variance")
    for name, given in zip(names, (mean, variance), strict=True):
        if given is not None:
            operands[name] = call.vector(given, x.lengths[1])
            if training and operands[name] is not given:
                raise NoProblemError("a running statistic has gaps")
    saved_type = accumulator(x) if call.is_gpu else dtype
    if training:
        saved = saved_statistics(call, x, 0)
        scalars = {"epsilon": epsilon, "average_factor": momentum}
        call.parts.append(norm_part("training", operands | saved, scalars, **running_fields(mean)))
        statistics = [call.cast(each, saved_type) for each in saved.values()]
    else:
        call.parts.append(norm_part("inference", operands, {"epsilon": epsilon}, **running_fields(mean)))
        statistics = [call.new((0,), saved_type) for _ in range(2)]
    call.results = (y, *statistics, *([call.new((0,), torch.uint8)] if maker == "cudnn" else []))


def _native_batch_norm_backward(
    call: Call,
    dy: Form,
    x: Form,
    scale: Form | None,
    _running_mean: object,
    _running_variance: object,
    mean: Form | None,
    inverse: Form | None,
    training: bool,
    _epsilon: object,
    wanted: Sequence[bool],
) -> None:
    if not training:
        raise NoProblemError("with frozen statistics, the backward pass is only a scaling")
    _vector_type(x, [scale])
    channels_last = x.suggests_channels_last
    is_packed = all(each.is_contiguous or (each.rank > 3 and each.is_channels_last) for each in (x, dy))
    if not call.is_gpu and is_packed and dy.suggests_channels_last == channels_last:
        channels_last = not x.is_contiguous
    _backward(call, dy, x, scale, mean, inverse, 0, wanted, packed_strides(x.lengths, channels_last))


def _library_batch_norm_backward(call: Call, x: Form, dy: Form, scale: Form, *rest: Any) -> None:
    """cuDNN's and MIOpen's."""
    _running_mean, _running_variance, mean, inverse = rest[:4]
    _vector_type(x, [scale])
    strides = packed_strides(x.lengths, x.suggests_channels_last)
    _backward(call, dy, x, scale, mean, inverse, 0, (True, True, True), strides)


def _backward_without_reserve(cudnn: Callable[..., Any], x: Tensor, dy: Tensor, scale: Tensor, *rest: Any) -> Any:
    """With channels last, cuDNN's backward pass needs a reserve that only its own forward pass fills."""
    _running_mean, _running_variance, mean, inverse, _epsilon, reserve = rest
    if reserve.numel() or mean is None or inverse is None or not Form.of(x).suggests_channels_last:
        return cudnn(x, dy, scale, *rest)
    reduced = torch.batch_norm_backward_reduce(dy, x, mean, inverse, scale, True, True, True)
    count = mean.new_full((1,), x.numel() // x.shape[1], dtype=torch.int32)
    return torch.batch_norm_backward_elemt(dy, x, mean, inverse, scale, *reduced[:2], count), *reduced[2:]


def _group_input(call: Call, x: Form, samples: int, channels: int, positions: int, groups: int) -> tuple[Form, bool]:
    """What the kernel reads, and whether the output is channels last."""
    if x.rank < 3 or x.lengths[:2] != (samples, channels) or x.elements != samples * channels * positions or groups < 1:
        raise NoProblemError("a group norm takes an image with the sizes that the call states")
    channels_last = x.suggests_channels_last and not call.is_gpu
    if x.is_channels_last if channels_last else x.is_contiguous:
        return x, channels_last
    # Before 2.14, PyTorch makes this copy above the operator. Later releases may keep a GPU's channels last.
    if PYTORCH_RELEASE == (2, 14) and call.is_gpu:
        return call.laid_out_like(x, Form.packed(x.lengths, x.dtype)), False
    raise NoProblemError("x is not packed")


def _group_norm(call: Call, x: Form, scale: Form | None, bias: Form | None, *rest: Any) -> None:
    samples, channels, positions, groups, epsilon = rest
    dtype = _vector_type(x, (scale, bias), may_mix=not call.is_gpu)
    x, channels_last = _group_input(call, x, samples, channels, positions, groups)
    y = call.new(x.lengths, x.dtype, channels_last)
    saved = saved_statistics(call, x, groups)
    operands = {"x": x, "y": y, "scale": _weight(call, scale, 1, x, dtype), "bias": _weight(call, bias, 0, x, dtype)}
    call.parts.append(norm_part("forward", operands | saved, {"epsilon": epsilon}, groups=groups, saved=True))
    call.results = (y, *(call.cast(each, dtype) for each in saved.values()))


def _group_norm_backward(
    call: Call, dy: Form, x: Form, mean: Form, inverse: Form, scale: Form | None, *rest: Any
) -> None:
    samples, channels, positions, groups, wanted = rest
    _vector_type(x, (scale, mean, inverse), may_mix=not call.is_gpu)
    x, channels_last = _group_input(call, x, samples, channels, positions, groups)
    strides = x.strides if PYTORCH_RELEASE >= (2, 14) else packed_strides(x.lengths, channels_last)
    _backward(call, dy, x, scale, mean, inverse, groups, wanted, strides)


def _backward(
    call: Call,
    dy: Form,
    x: Form,
    scale: Form | None,
    mean: Form | None,
    inverse: Form | None,
    groups: int,
    wanted: Sequence[bool],
    dx_strides: Sequence[int],
) -> None:
    if not wanted[0] or mean is None or inverse is None:
        raise NoProblemError("the gradient of x is not wanted, or no statistics were saved")
    if scale is None and any(wanted[1:]):
        raise NoProblemError("the norm has a bias and no scale")
    given = {"x": x, "dy": dy, "saved_mean": mean, "saved_inv_variance": inverse}
    given["scale"] = _weight(call, scale, 1, x, mean.dtype)
    call.parts.append(part := backward_part(call, call.new_strided(x.lengths, dx_strides, x.dtype), given, groups, {}))
    names = ("dx", "dscale", "dbias")
    call.results = [part.operands[name] if is_wanted else None for name, is_wanted in zip(names, wanted, strict=True)]


BINDINGS = (
    *(
        Binding(f"aten::{maker}_batch_norm", partial(_batch_norm, maker), weights=(1, 3))
        for maker in ("native", "cudnn", "miopen")
    ),
    Binding("aten::native_batch_norm_backward", _native_batch_norm_backward, weights=(2,)),
    Binding("aten::miopen_batch_norm_backward", _library_batch_norm_backward, weights=(2,)),
    Binding(
        "aten::cudnn_batch_norm_backward", _library_batch_norm_backward, weights=(2,), pytorch=_backward_without_reserve
    ),
    Binding("aten::native_group_norm", _group_norm, open_integers=(3, 5)),
    Binding("aten::native_group_norm_backward", _group_norm_backward, open_integers=(5, 7)),
)
