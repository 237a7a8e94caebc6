"""aten.convolution and its backward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hipfind.client import problems
from hipfind.client.problems import NoProblemError, allows_tf32, blank
from hipfind.torch.replay.recording import this_thread
from hipfind.torch.sites import Described, run


def convolution(_: object, x: Tensor, w: Tensor, bias: Tensor | None, *options: Any) -> Tensor | None:
    tensors = {"x": x, "w": w, "bias": bias}
    if run(describe_convolution, (hashable(*options), allows_tf32(x.dtype, x.is_cuda)), None, tensors):
        return tensors["y"]
    return None


def convolution_backward(
    pytorch: Callable[..., Any], dy: Tensor, x: Tensor, w: Tensor, bias_sizes: object, *rest: Any
) -> tuple[Tensor | None, ...] | None:
    """Each gradient is a problem of its own, so PyTorch may be left with one of them."""
    *options, wanted = rest
    terms = (hashable(*options), allows_tf32(x.dtype, x.is_cuda))
    gradients: list[Tensor | None] = [None, None, None]
    for index, name in enumerate(("dx", "dw")):
        tensors = {"dy": dy, "x": x, "w": w}
        if wanted[index] and run(describe_convolution_backward, (*terms, name, None), None, tensors):
            gradients[index] = tensors[name]
    left = [is_wanted and gradient is None for is_wanted, gradient in zip(wanted, gradients, strict=True)]
    if left == wanted:
        return None
    if any(left):
        theirs = {
            index: each for index, each in enumerate(pytorch(dy, x, w, bias_sizes, *options, left)) if left[index]
        }
        gradients = [theirs.get(index, each) for index, each in enumerate(gradients)]
        if recording := this_thread.recording:
            recording.add_from_pytorch(list(theirs.values()))
    return tuple(gradients)


def hashable(
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
    transposed: bool,
    output_pads: Sequence[int],
    groups: int,
) -> tuple[Any, ...]:
    return tuple(strides), tuple(pads), tuple(dilations), transposed, tuple(output_pads), groups


def describe_convolution(options: Sequence[Any], tf32: bool, *, x: Tensor, w: Tensor, bias: Tensor | None) -> Described:
    if bias is not None and (bias.dtype != x.dtype or bias.dim() != 1):
        raise NoProblemError("the bias is not a vector in the type of x")
    y = blank(problems.conv_shape(x, w, options), x.dtype, _gives_channels_last(x, w, bias, options))
    return Described(problems.conv("forward", x, w, y, options, tf32, **problems.channel_fields(None, bias)), {"y": y})


def describe_convolution_backward(
    options: Sequence[Any], tf32: bool, name: str, channels_last: bool | None, *, dy: Tensor, x: Tensor, w: Tensor
) -> Described:
    """`name` is dx or dw. Its layout is PyTorch's choice unless `channels_last` says."""
    if channels_last is None:
        channels_last = _gives_channels_last(x, w, None, options)
    if problems.is_expanded(dy):
        dy = blank(dy.shape, dy.dtype, channels_last)
    if name == "dx":
        dx = blank(x.shape, x.dtype, channels_last)
        return Described(problems.conv("backward_data", dx, w, dy, options, tf32), {name: dx})
    dw = blank(w.shape, w.dtype, channels_last)
    return Described(problems.conv("backward_weights", x, dw, dy, options, tf32), {name: dw})


def _gives_channels_last(x: Tensor, w: Tensor, bias: Tensor | None, options: Sequence[Any]) -> bool:
    """That depends on which of its libraries PyTorch would call. Asking also makes it check the arguments."""
    if not x.numel():
        raise NoProblemError("a tensor is empty")
    backend = torch._C._select_conv_backend(x, w, bias, *options)
    if x.dim() == 3:  # PyTorch makes such an input contiguous, and then gives both tensors a height of 1
        x, w = w.new_empty(1, 1, 1, 1), w.unsqueeze(2)
    return bool(torch._C._conv_determine_backend_memory_format(x, w, backend) != torch.contiguous_format)


OVERRIDES: dict[str, Callable[..., Any]] = {"convolution": convolution, "convolution_backward": convolution_backward}
