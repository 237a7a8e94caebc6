"""PyTorch's tensors and options as problems in JSON. Only shapes, strides and types are read, so meta tensors serve."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hipfind.kernels.dtypes import DType
from hipfind.kernels.errors import HipfindError

Json = dict[str, Any]
REDUCTIONS = {"sum": "add", "mean": "mean", "amin": "min", "amax": "max"}
"""PyTorch's names, and ours."""
_TYPES = {dtype.numpy.name: dtype.value for dtype in DType}


class NoProblemError(HipfindError):
    """A PyTorch call has no spelling as a problem. The message says why."""


def conv(direction: str, x: Tensor, w: Tensor, y: Tensor, options: Sequence[Any], tf32: bool, **fields: Any) -> Json:
    """`options` are those of aten.convolution, from stride to groups. `fields` are the epilogue's."""
    strides, pads, dilations, transposed, _, groups = options
    axes = {"pads": pads, "strides": strides, "dilations": dilations}
    return (
        {"operation": "conv", "direction": direction, "x": _tensor(x), "w": _tensor(w), "y": _tensor(y)}
        | {name: per_axis(values, x.dim() - 2) for name, values in axes.items()}
        | {"groups": groups, "transposed": transposed}
        | ({"math": "tf32"} if tf32 else {})
        | fields
    )


def channel_fields(scale: Tensor | None, bias: Tensor | None) -> Json:
    """The fields of a convolution that has that scale and bias."""
    fields: Json = {} if scale is None else {"scale": True}
    return fields if bias is None else fields | {"bias": True, "bias_type": type_name(bias)}


def conv_shape(x: Tensor, w: Tensor, options: Sequence[Any]) -> tuple[Any, ...]:
    """The lengths of y, symbolic if those of x are."""
    strides, pads, dilations, transposed, output_pads, groups = options
    axes = (per_axis(values, x.dim() - 2) for values in (strides, pads, dilations, output_pads))
    lengths = [x.shape[0], w.shape[1] * groups if transposed else w.shape[0]]
    for size, taps, stride, pad, dilation, extra in zip(x.shape[2:], w.shape[2:], *axes, strict=True):
        reach = dilation * (taps - 1) - 2 * pad
        lengths.append((size - 1) * stride + reach + extra + 1 if transposed else (size - reach - 1) // stride + 1)
    return tuple(lengths)


def allows_tf32(dtype: torch.dtype, on_gpu: bool) -> bool:
    """Whether PyTorch's settings let a convolution of that type round its products to TF32."""
    if dtype is not torch.float32:
        return False
    if not on_gpu:
        return bool(torch._C._get_fp32_precision_getter("mkldnn", "conv") == "tf32")
    operation = "conv" if torch._C._get_cudnn_enabled() else "matmul"
    return bool(torch._C._get_fp32_precision_getter("cuda", operation) == "tf32")


def norm(operation: str, direction: str, data: dict[str, Tensor], scale: Tensor | None, **fields: Any) -> Json:
    """A batchnorm or a groupnorm. `data` holds x and y, or x, dy and dx."""
    scale_type = {} if scale is None else {"scale_type": type_name(scale)}
    tensors = {name: _tensor(tensor) for name, tensor in data.items()}
    return {"operation": operation, "direction": direction, **tensors, **scale_type, **fields}


def is_expanded(tensor: Tensor) -> bool:
    """Inductor also gives the stride 0 to axes of length 1, which repeat nothing."""
    return any(stride == 0 and length > 1 for length, stride in zip(tensor.shape, tensor.stride(), strict=True))


def running_fields(running_mean: Tensor | None) -> Json:
    """The fields of a batchnorm that has those running statistics."""
    is_narrow = running_mean is not None and running_mean.element_size() < 4
    return {"running": running_mean is not None} | ({"running_type": type_name(running_mean)} if is_narrow else {})


def pooling(direction: str, axes: int, x: Tensor, y: Tensor, call: Json) -> Json:
    """`call` holds the options of PyTorch's operator by their names, from kernel_size on."""
    if max(call.get("dilation", [1])) > 1:
        raise NoProblemError("the pooling is dilated")
    if call.get("divisor_override"):
        raise NoProblemError("the pooling has a divisor_override")
    if any(2 * pad > window for window, pad, _ in zip(*_windows(axes, call), strict=True)):
        raise NoProblemError("a pad is more than half of its window")
    if y.shape != pooled_shape(axes, x, call | {"ceil_mode": False}):
        raise NoProblemError("the pooling's ceil_mode adds windows")
    problem = {
        "operation": "pooling",
        "direction": direction,
        "mode": {None: "max", True: "avg_in", False: "avg"}[call.get("count_include_pad")],
        "x": _tensor(x, axes + 2),
        "y": _tensor(y, axes + 2),
        **dict(zip(("window", "pads", "strides"), _windows(axes, call), strict=True)),
    }
    return problem | ({"index_type": "uint64", "index_mode": "image"} if problem["mode"] == "max" else {})


def pooled_shape(axes: int, x: Tensor, call: Json) -> tuple[int, ...]:
    lengths = list(x.shape[:-axes])
    for size, window, pad, stride in zip(x.shape[-axes:], *_windows(axes, call), strict=True):
        last, rest = divmod(size + 2 * pad - window, stride)
        lengths.append(last + 1 + bool(call["ceil_mode"] and rest and (last + 1) * stride < size + pad))
    return tuple(lengths)


def _windows(axes: int, call: Json) -> list[list[int]]:
    options = (call["kernel_size"], call["padding"], call["stride"] or call["kernel_size"])
    return [per_axis(values, axes) for values in options]


def reduce(name: str, x: Tensor, dims: Sequence[int] | None, dtype: torch.dtype) -> Json:
    """`name` is one of REDUCTIONS, and `dtype` is the result's."""
    if not x.is_floating_point() or dtype != x.dtype:
        raise NoProblemError("the reduction is of integers, or changes the type")
    if not x.dim():
        raise NoProblemError("the tensor has no axes")
    axes = sorted(axis + x.dim() * (axis < 0) for axis in dims or range(x.dim()))
    op = REDUCTIONS[name]
    return {"operation": "reduce", "op": op, "x": _tensor(x), "axes": axes, "propagate_nan": op in ("min", "max")}


def per_axis(values: Sequence[int], axes: int) -> list[int]:
    return list(values) * axes if len(values) == 1 else list(values)


def type_name(tensor: Tensor) -> str:
    name = str(tensor.dtype).removeprefix("torch.")
    if name not in _TYPES:
        raise NoProblemError(f"hipfind has no type {name}")
    return _TYPES[name]


def blank(lengths: Sequence[int], dtype: torch.dtype, channels_last: bool = False, device: Any = "meta") -> Tensor:
    """A tensor without gaps, with the strides that PyTorch gives to such a tensor."""
    if channels_last and len(lengths) == 3:
        return blank((*lengths[:2], 1, lengths[2]), dtype, channels_last, device).squeeze(2)
    formats = {4: torch.channels_last, 5: torch.channels_last_3d} if channels_last else {}
    memory_format = formats.get(len(lengths), torch.contiguous_format)
    return torch.empty(lengths, dtype=dtype, device=device, memory_format=memory_format)


def suggests_channels_last(tensor: Tensor) -> bool:
    """Whether PyTorch would give the result of an operation on this tensor the channels-last layout."""
    if tensor.dim() not in (4, 5) or not tensor.stride(1):
        return False
    least = 0
    for axis in (1, *range(tensor.dim() - 1, 1, -1), 0):
        # A tensor of one element per sample fits both layouts, and counts as channels first.
        if tensor.stride(axis) < least or (axis == 0 and least == tensor.stride(1)):
            return False
        least = tensor.stride(axis) * tensor.shape[axis]
    return True


def _tensor(tensor: Tensor, rank: int | None = None) -> Json:
    """`rank` adds the batch axis that a pooling's input may lack."""
    if not tensor.numel():
        raise NoProblemError("a tensor is empty")
    if is_expanded(tensor):  # the gradient of a sum or a mean, which PyTorch makes dense before it calls a library
        tensor = blank(tensor.shape, tensor.dtype)
    missing = [1] * ((rank or tensor.dim()) - tensor.dim())
    return {"lengths": [*missing, *tensor.shape], "strides": [*missing, *tensor.stride()], "dtype": type_name(tensor)}
