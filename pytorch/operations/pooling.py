"""Max and average pooling in two and three dimensions. PyTorch turns one dimension into two."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from hipfind.torch.operations.binding import Binding, Call, Json, Part, require_elements
from hipfind.torch.operations.forms import Form, NoProblemError, per_axis


class _PoolOptions(NamedTuple):
    mode: str
    window: tuple[int, ...]
    strides: tuple[int, ...]
    pads: tuple[int, ...]
    ceil_mode: bool

    @classmethod
    def of(cls, axes: int, is_max: bool, options: Sequence[Any]) -> _PoolOptions:
        """`options` are those of PyTorch's operator, from kernel_size on."""
        window, strides, pads, *rest = options
        if is_max:
            mode, (dilations, ceil_mode) = "max", rest
            if set(per_axis(dilations, axes)) != {1}:
                raise NoProblemError("the pooling is dilated")
        else:
            ceil_mode, counts_pads, divisor = rest
            mode = "avg_in" if counts_pads else "avg"
            if divisor is not None:
                raise NoProblemError("the pooling has a divisor_override")
        windows = cls(mode, per_axis(window, axes), per_axis(strides or window, axes), per_axis(pads, axes), ceil_mode)
        if min(*windows.window, *windows.strides) < 1 or min(windows.pads) < 0:
            raise NoProblemError("an option is out of range")
        if any(2 * pad > taps for taps, pad in zip(windows.window, windows.pads, strict=True)):
            raise NoProblemError("a pad is more than half of its window")
        return windows

    def output_lengths(self, x: Form) -> tuple[int, ...]:
        axes = len(self.window)
        lengths = list(x.lengths[:-axes])
        for size, taps, pad, stride in zip(x.lengths[-axes:], self.window, self.pads, self.strides, strict=True):
            last, rest = divmod(size + 2 * pad - taps, stride)
            # PyTorch's average over three axes does not count the pads towards an image's size.
            if last < 0 or (axes == 3 and self.mode != "max" and size < taps):
                raise NoProblemError("the window is larger than the image")
            if self.ceil_mode and rest and (last + 1) * stride < size + pad:
                raise NoProblemError("the pooling's ceil_mode adds windows")
            lengths.append(last + 1)
        return tuple(lengths)

    def gives_channels_last(self, x: Form) -> bool:
        axes = len(self.window)
        is_batched = x.rank == axes + 2
        if not is_batched and (x.rank != axes + 1 or not x.is_contiguous or x.suggests_channels_last):
            raise NoProblemError("x has no batch axis and is not contiguous")
        require_elements(x)
        # PyTorch's average over three axes knows only one layout.
        return is_batched and x.suggests_channels_last and (self.mode == "max" or axes == 2)

    def part(self, direction: str, x: Form, y: Form, operands: dict[str, Form]) -> Part:
        if x.rank == len(self.window) + 1:
            x, y = x.with_axis(0), y.with_axis(0)
        fields: Json = {"mode": self.mode, "window": self.window, "pads": self.pads, "strides": self.strides}
        if self.mode == "max":
            fields |= {"index_type": "uint64", "index_mode": "image"}
        return Part("pooling", direction, {"x": x, "y": y}, fields, operands, {})


def _forward(axes: int, is_max: bool, call: Call, x: Form, *options: Any) -> None:
    windows = _PoolOptions.of(axes, is_max, options)
    channels_last = windows.gives_channels_last(x)
    x, y = call.packed(x, channels_last), call.new(windows.output_lengths(x), x.dtype, channels_last)
    indices = {"indices": call.new(y.lengths, torch.int64, channels_last)} if is_max else {}
    call.parts.append(windows.part("forward", x, y, {"x": x, "y": y} | indices))
    call.results = (y, *indices.values())


def _backward(axes: int, is_max: bool, call: Call, dy: Form, x: Form, *options: Any) -> None:
    windows = _PoolOptions.of(axes, is_max, options[:-1] if is_max else options)
    channels_last = windows.gives_channels_last(x)
    if dy.dtype != x.dtype or (is_max and options[-1].dtype != torch.int64):
        raise NoProblemError("dy or the indices have the wrong type")
    dx, y = call.new(x.lengths, x.dtype, channels_last), Form.packed(windows.output_lengths(x), x.dtype, channels_last)
    operands = {"dx": dx, "dy": call.laid_out_like(dy, y)}
    operands |= {"indices": call.laid_out_like(options[-1], y)} if is_max else {}
    call.parts.append(windows.part("backward", dx, y, operands))
    call.results = (dx,)


BINDINGS = tuple(
    Binding(f"aten::{name.format(axes)}{suffix}", partial(describe, axes, is_max))
    for name, is_max in (("max_pool{}d_with_indices", True), ("avg_pool{}d", False))
    for axes in (2, 3)
    for suffix, describe in (("", _forward), ("_backward", _backward))
)
