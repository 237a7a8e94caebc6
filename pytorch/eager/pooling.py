"""Max and average pooling in two and three dimensions. PyTorch turns one dimension into two."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hipfind.client import problems
from hipfind.client.problems import NoProblemError, blank, suggests_channels_last
from hipfind.torch.sites import Described, run

_MAX_DEFAULTS = {"kernel_size": (), "stride": (), "padding": (0,), "dilation": (1,), "ceil_mode": False}
_AVG_DEFAULTS = {
    "kernel_size": (),
    "stride": (),
    "padding": (0,),
    "ceil_mode": False,
    "count_include_pad": True,
    "divisor_override": None,
}


def pool(axes: int, is_max: bool, _: object, x: Tensor, *options: Any) -> Tensor | tuple[Tensor, Tensor] | None:
    tensors = {"x": x}
    if not run(describe_pooling, (axes, is_max, _hashable(options)), None, tensors):
        return None
    return (tensors["y"], tensors["indices"]) if is_max else tensors["y"]


def pool_backward(axes: int, is_max: bool, _: object, dy: Tensor, x: Tensor, *options: Any) -> Tensor | None:
    tensors = {"x": x, "dy": dy, "indices": options[-1] if is_max else None}
    terms = (axes, is_max, _hashable(options[:-1] if is_max else options))
    return tensors["dx"] if run(describe_pooling, terms, None, tensors) else None


def describe_pooling(
    axes: int, is_max: bool, options: tuple[Any, ...], *, x: Tensor, dy: Tensor | None = None, **_: Tensor | None
) -> Described:
    defaults = _MAX_DEFAULTS if is_max else _AVG_DEFAULTS
    call: dict[str, Any] = defaults | dict(zip(defaults, options, strict=False))
    is_batched = x.dim() == axes + 2
    if not is_batched and (x.dim() != axes + 1 or not x.is_contiguous()):
        raise NoProblemError("x has no batch axis and is not contiguous")
    if call.get("divisor_override") == 0 or min(call.get("dilation", [1])) < 1:
        raise NoProblemError("an option is out of range")
    # PyTorch's average over three axes knows only one layout.
    channels_last = is_batched and suggests_channels_last(x) and (is_max or axes == 2)
    y = blank(problems.pooled_shape(axes, x, call), x.dtype, channels_last)
    if dy is not None:
        dx = blank(x.shape, x.dtype, channels_last)
        return Described(problems.pooling("backward", axes, dx, y, call), {"dx": dx})
    indices = {"indices": blank(y.shape, torch.int64, channels_last)} if is_max else {}
    return Described(problems.pooling("forward", axes, x, y, call), {"y": y} | indices)


def _hashable(options: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([tuple(each) if isinstance(each, list) else each for each in options])


OVERRIDES: dict[str, Callable[..., Any]] = {
    name.format(axes) + suffix: partial(function, axes, is_max)
    for name, is_max in (("max_pool{}d_with_indices", True), ("avg_pool{}d", False))
    for axes in (2, 3)
    for suffix, function in (("", pool), ("_backward", pool_backward))
}
