"""Max and average pooling, plain or adaptive, in two and three dimensions. PyTorch turns one dimension into two."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from operator import index
from typing import Any, NamedTuple

import torch

from hipfind.solvers.pooling.padding import PAD_MODES, output_counts
from hipfind.torch.operations.binding import Binding, Call, Json, Part, TooSmallError, require_elements
from hipfind.torch.operations.forms import Form, NoProblemError, per_axis
from hipfind.torch.operations.reductions import is_small

MOST_INDEXED_TAPS = 254
"""Of a window in which one byte names a position."""
_INDEX_FIELDS = {
    torch.int64: {"index_type": "uint64", "index_mode": "image"},
    torch.uint8: {"index_type": "uint8", "index_mode": "mask"},
}
"""PyTorch's indices are positions in the image. Those of a compiled graph are positions in the window."""


class PoolOptions(NamedTuple):
    """The last arguments of a compiled graph's `pool`. The lists have a number for each axis."""

    is_max: bool
    window: Sequence[int]
    strides: Sequence[int]
    pads: Sequence[int]
    ceil_mode: bool
    counts_pads: bool
    channels_last: bool

    @property
    def for_pytorch(self) -> tuple[Any, ...]:
        """The arguments of PyTorch's operator, from kernel_size on."""
        rest = ([1], self.ceil_mode) if self.is_max else (self.ceil_mode, self.counts_pads, None)
        return self.window, self.strides, self.pads, *rest


class _Pooling(NamedTuple):
    """What the options of a call come to for its x."""

    fields: Json
    outputs: tuple[int, ...]
    """The lengths of y on the pooled axes."""
    channels_last: bool

    def y_lengths(self, x: Form) -> tuple[int, ...]:
        return (*x.lengths[: -len(self.outputs)], *self.outputs)

    def part(self, direction: str, x: Form, y: Form, operands: dict[str, Form]) -> Part:
        if x.rank == len(self.outputs) + 1:
            x, y = x.with_axis(0), y.with_axis(0)
        indices = _INDEX_FIELDS[operands["indices"].dtype] if "indices" in operands else {}
        return Part("pooling", direction, {"x": x, "y": y}, self.fields | indices, operands, {})


def _is_channels_last(x: Form, axes: int) -> bool:
    is_batched = x.rank == axes + 2
    if not is_batched and (x.rank != axes + 1 or not x.is_contiguous or x.suggests_channels_last):
        raise NoProblemError("x has no batch axis and is not contiguous")
    require_elements(x)
    return is_batched and x.suggests_channels_last


def _plain(axes: int, is_max: bool, x: Form, options: Sequence[Any]) -> _Pooling:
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
    window, strides, pads = per_axis(window, axes), per_axis(strides or window, axes), per_axis(pads, axes)
    if min(*window, *strides) < 1 or min(pads) < 0:
        raise NoProblemError("an option is out of range")
    if any(2 * pad > taps for taps, pad in zip(window, pads, strict=True)):
        raise NoProblemError("a pad is more than half of its window")
    # PyTorch's average over three axes knows only one layout, and does not count the pads towards an image's size.
    is_3d_average = axes == 3 and not is_max
    channels_last, sizes = _is_channels_last(x, axes) and not is_3d_average, x.lengths[-axes:]
    if any(
        size + (0 if is_3d_average else 2 * pad) < taps for size, taps, pad in zip(sizes, window, pads, strict=True)
    ):
        raise NoProblemError("the window is larger than the image")

    outputs = output_counts(sizes, window, pads, strides, "ceil" if ceil_mode else "default")
    # A problem's family goes by the first padding mode that gives its lengths.
    pad_mode = next(each for each in PAD_MODES if output_counts(sizes, window, pads, strides, each) == outputs)
    if mode == "avg_in" and pad_mode != "default":
        mode = "avg_padded"
    fields = {"mode": mode, "window": window, "pads": pads, "strides": strides, "_pad_mode": pad_mode}
    return _Pooling(fields, outputs, channels_last)


def _adaptive(axes: int, is_max: bool, x: Form, outputs: Sequence[int]) -> _Pooling:
    """Where the outputs divide the image evenly it is a plain pooling, for which there are more solvers."""
    if is_small(x.elements):
        raise TooSmallError
    outputs, mode = tuple(map(index, outputs)), "max" if is_max else "avg"
    if len(outputs) != axes or min(outputs) < 1:
        raise NoProblemError("the output size has the wrong count of numbers, or is empty")
    # Over three axes, PyTorch knows only one layout.
    channels_last, sizes = _is_channels_last(x, axes) and axes == 2, x.lengths[-axes:]
    if any(size % count for size, count in zip(sizes, outputs, strict=True)):
        return _Pooling({"mode": mode, "adaptive": True, "_outputs": outputs}, outputs, channels_last)
    window = tuple(index(size // count) for size, count in zip(sizes, outputs, strict=True))
    fields = {"mode": mode, "window": window, "pads": (0,) * axes, "strides": window, "_pad_mode": "default"}
    return _Pooling(fields, outputs, channels_last)


def _add_forward(call: Call, pooling: _Pooling, x: Form) -> None:
    channels_last = pooling.channels_last
    x, y = call.packed(x, channels_last), call.new(pooling.y_lengths(x), x.dtype, channels_last)
    indices = {"indices": call.new(y.lengths, torch.int64, channels_last)} if pooling.fields["mode"] == "max" else {}
    call.parts.append(pooling.part("forward", x, y, {"x": x, "y": y} | indices))
    call.results = (y, *indices.values())


def _add_backward(call: Call, pooling: _Pooling, dy: Form, x: Form, indices: Form | None) -> None:
    if dy.dtype != x.dtype or (indices and indices.dtype != torch.int64):
        raise NoProblemError("dy or the indices have the wrong type")
    if dy.rank == len(pooling.outputs) + 1 and dy.suggests_channels_last:
        raise NoProblemError("dy has no batch axis, and looks channels last")
    dx = call.new(x.lengths, x.dtype, pooling.channels_last)
    y = Form.packed(pooling.y_lengths(x), x.dtype, pooling.channels_last)
    operands = {"dx": dx, "dy": call.laid_out_like(dy, y)}
    operands |= {"indices": call.laid_out_like(indices, y)} if indices else {}
    call.parts.append(pooling.part("backward", dx, y, operands))
    call.results = (dx,)


def _forward(axes: int, is_max: bool, call: Call, x: Form, *options: Any) -> None:
    _add_forward(call, _plain(axes, is_max, x, options), x)


def _backward(axes: int, is_max: bool, call: Call, dy: Form, x: Form, *rest: Any) -> None:
    options, indices = (rest[:-1], rest[-1]) if is_max else (rest, None)
    _add_backward(call, _plain(axes, is_max, x, options), dy, x, indices)


def _adaptive_forward(axes: int, is_max: bool, call: Call, x: Form, outputs: Sequence[int]) -> None:
    _add_forward(call, _adaptive(axes, is_max, x, outputs), x)


def _adaptive_backward(axes: int, is_max: bool, call: Call, dy: Form, x: Form, indices: Form | None = None) -> None:
    _add_backward(call, _adaptive(axes, is_max, x, dy.lengths[-axes:]), dy, x, indices)


def fused_pool(call: Call, x: Form, *rest: Any) -> None:
    """Unlike PyTorch's operator, a maximum keeps no indices."""
    options = PoolOptions(*rest)
    pooling = _plain(x.rank - 2, options.is_max, x, options.for_pytorch)
    y = call.output(pooling.y_lengths(x), x.dtype, options.channels_last)
    x = call.packed_or_sliced(x, options.channels_last)
    call.parts, call.results = [pooling.part("forward", x, y, {"x": x, "y": y})], [y]


def fused_pool_with_indices(call: Call, x: Form, *rest: Any) -> None:
    options = PoolOptions(*rest)
    pooling, x = _plain(x.rank - 2, True, x, options.for_pytorch), call.packed(x, options.channels_last)
    y, indices = (call.new(pooling.y_lengths(x), dtype, options.channels_last) for dtype in (x.dtype, torch.uint8))
    call.parts, call.results = [pooling.part("forward", x, y, {"x": x, "y": y, "indices": indices})], [y, indices]


def fused_pool_backward(call: Call, dy: Form, indices: Form, image: Sequence[int], *rest: Any) -> None:
    """`image` has the lengths of x after its channels. To be given x itself would make the forward pass save it."""
    options = PoolOptions(*rest)
    if indices.dtype != torch.uint8:
        raise NoProblemError("the indices have the wrong type")
    dx = call.new((*dy.lengths[:2], *image), dy.dtype, options.channels_last)
    pooling = _plain(len(image), True, dx, options.for_pytorch)
    y = Form.packed(pooling.y_lengths(dx), dy.dtype, options.channels_last)
    operands = {"dx": dx, "dy": call.laid_out_like(dy, y), "indices": call.laid_out_like(indices, y)}
    call.parts, call.results = [pooling.part("backward", dx, y, operands)], [dx]


BINDINGS = tuple(
    Binding(f"aten::{name.format(axes)}{suffix}", partial(describe, axes, is_max))
    for name, is_max, forward, backward in (
        ("max_pool{}d_with_indices", True, _forward, _backward),
        ("avg_pool{}d", False, _forward, _backward),
        ("adaptive_max_pool{}d", True, _adaptive_forward, _adaptive_backward),
        ("_adaptive_avg_pool{}d", False, _adaptive_forward, _adaptive_backward),
    )
    for axes in (2, 3)
    for suffix, describe in (("", forward), ("_backward", backward))
)
