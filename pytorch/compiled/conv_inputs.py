"""Folding a zero padding or a nearest upsampling into the convolution that reads it, which saves a pass over memory.

In training these rewrites find nothing, since the backward pass reads the same tensor.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from fractions import Fraction
from functools import partial
from math import isfinite, prod
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols, statically_known_true
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from hipfind.torch.compiled.chains import CONV_OPTIONS
from hipfind.torch.compiled.editing import Builder
from hipfind.torch.compiled.layouts import example, hint
from hipfind.torch.compiled.nodes import CAST, arguments, name_of, value
from hipfind.torch.compiled.patterns import zero_padding
from hipfind.torch.operations.conv import ConvOptions
from hipfind.torch.operations.forms import Form

aten, prims = torch.ops.aten, torch.ops.prims
_TYPES = (torch.float16, torch.bfloat16, torch.float32)
_SAME_3X3 = ConvOptions((1, 1), (1, 1), (1, 1), False, (0, 0), 1)
_DOUBLING_4X4 = ConvOptions([2, 2], [1, 1], [1, 1], True, [0, 0], 1)
_LEAST_PIXELS = 2048
"""Of the batch before its upsampling. Summing the weights moves 50 bytes to save 20 multiply-adds for each pixel, so
on a GPU that does 200 of those for each byte it is repaid by 500."""
_LEAST_PIXELS_WITH_CONSTANTS = 256
"""Constant weights are summed once, but each pass still reads 14 more bytes of them. That is repaid by 140 pixels."""
_LEAST_CHANNELS = 16
"""With fewer, a layer's time is not in its products, and libraries have kernels of their own only for the plain one."""


def fold_conv_inputs(graph: Graph, constants: Collection[Node], decompositions: Mapping[Any, Any]) -> None:
    """A padding comes first, since an upsampling may lie behind it."""
    for fold in (_without_padding, partial(_without_upsampling, constants)):
        for conv in graph.find_nodes(op="call_function", target=aten.convolution.default):
            _replace(conv, partial(fold, decompositions=decompositions))
        graph.eliminate_dead_code()


def _replace(conv: Node, fold: Callable[[Node, Node, ConvOptions], Node | None]) -> None:
    call = arguments(conv)
    options = ConvOptions(*(call[name] for name in CONV_OPTIONS))
    if options.transposed or any(isinstance(each, Node) for each in tree_leaves(options)) or not _is_image(conv):
        return
    step = _only_source(call["input"])
    if step and name_of(step) and _is_image(step.args[0]):
        new = fold(conv, step, options.per_axis(value(conv).dim() - 2))
        if new and example(value(new)).stride() == example(value(conv)).stride():
            conv.replace_all_uses_with(new)


def _is_image(node: Any) -> bool:
    tensor = value(node) if isinstance(node, Node) else None
    return isinstance(tensor, Tensor) and tensor.dtype in _TYPES and all(map(hint, tensor.shape))


def _is_harmless_cast(node: Node, dtype: torch.dtype) -> bool:
    """Whether a value that ends in that type is the same without it."""
    return node.target is CAST and value(node).dtype in (dtype, torch.float32) and _is_image(node.args[0])


def _only_source(x: Node) -> Node | None:
    """What makes x, casts and copies aside. None if anything else reads it."""
    node = x
    while sum(not name_of(user).startswith("sym_") for user in node.users) == 1:
        if not (_is_harmless_cast(node, value(x).dtype) or name_of(node) in ("clone", "alias")):
            return node
        node = node.args[0]
    return None


def _convolve(
    conv: Node, step: Node, w: Node, bias: Node | None, options: ConvOptions, pad: Sequence[int] = ()
) -> Node:
    """The convolution of what the step reads, after that padding."""
    build, call, x = Builder(conv), arguments(conv), step.args[0]
    dtype = value(call["input"]).dtype
    while _is_harmless_cast(x, dtype):
        x = x.args[0]
    listed = (list(each) if isinstance(each, tuple) else each for each in options)
    x = build(aten.constant_pad_nd.default, build.cast(x, dtype), pad, 0.0) if any(pad) else build.cast(x, dtype)
    return build(aten.convolution.default, x, w, bias, *listed)


def _without_padding(conv: Node, step: Node, options: ConvOptions, decompositions: Mapping[Any, Any]) -> Node | None:
    """What only one side of an axis has stays a padding, which may become a load step."""
    if name_of(step) != "constant_pad_nd" or not (sides := zero_padding(step)):
        return None
    (before, after), axes = sides, len(options.pads)
    dead = _dead_taps(conv, options, before[0] - after[0]) if before[0] > after[0] else 0
    before[0] -= dead * options.dilations[0]
    shared = list(map(min, before, after))
    if not (dead or any(shared)) and before != after:
        return None
    pads = tuple(own + added for own, added in zip(options.pads, shared, strict=True))
    rest = [side[axis] - shared[axis] for axis in reversed(range(axes)) for side in (before, after)]
    w, bias = conv.args[1:3]
    if dead:
        w, bias = Builder(conv).inline(partial(_live_weights, dead), w, bias, decompositions=decompositions)
    return _convolve(conv, step, w, bias, options._replace(pads=pads), rest)


def _dead_taps(conv: Node, options: ConvOptions, padding: int) -> int:
    """How many taps along the first image axis see nothing but that padding, as on a causal video's first frame."""
    w, y = value(conv.args[1]), value(conv)
    if (
        has_free_symbols([w.shape, y.shape[2]])
        or options.pads[0]
        or (hint(y.numel() // y.shape[1]) or 0) < _LEAST_PIXELS
    ):
        return 0
    last_start, dilation = (y.shape[2] - 1) * options.strides[0], options.dilations[0]
    return int(max(min((padding - last_start) // dilation, w.shape[2] - 1), 0))


def _live_weights(dead: int, w: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """The weights without those taps, and a bias that is NaN where one of them times zero would have been."""
    unseen = w[:, :, :dead]
    zeros = (unseen - unseen).sum(list(range(1, w.dim())))
    return w[:, :, dead:].clone(), zeros if bias is None else bias + zeros


def _without_upsampling(
    constants: Collection[Node], conv: Node, step: Node, options: ConvOptions, decompositions: Mapping[Any, Any]
) -> Node | None:
    """Each output of the 3x3 filter sees only 2x2 of the original pixels, so it needs 4 products in place of 9.

    The summed weights are rounded once to their type. An infinity reaches the same outputs, but it may stay an infinity
    where two taps of opposite signs would have made it a NaN.
    """
    w = value(conv.args[1])
    if options != _SAME_3X3 or has_free_symbols(w.shape) or w.shape[2:] != (3, 3) or not _doubles_pixels(step):
        return None
    batch, _, *image = example(value(step.args[0])).shape
    least_pixels = _LEAST_PIXELS_WITH_CONSTANTS if conv.args[1] in constants else _LEAST_PIXELS
    if batch * prod(image) < least_pixels or min(w.shape[:2]) < _LEAST_CHANNELS:
        return None
    layout = torch.channels_last if Form.of(example(value(conv))).suggests_channels_last else torch.contiguous_format
    summed = Builder(conv).inline(partial(_summed_weights, layout), conv.args[1], decompositions=decompositions)
    return _convolve(conv, step, summed, conv.args[2], _DOUBLING_4X4)


def _summed_weights(layout: torch.memory_format, w: Tensor) -> Tensor:
    """Along each axis, the taps a, b, c become the transposed convolution's c, b + c, a + b, a."""
    taps = w.float().flip(2, 3).transpose(0, 1)
    taps = functional.pad(taps, (0, 1)) + functional.pad(taps, (1, 0))
    taps = functional.pad(taps, (0, 0, 0, 1)) + functional.pad(taps, (0, 0, 1, 0))
    return taps.to(w.dtype).contiguous(memory_format=layout)


def _doubles_pixels(step: Node) -> bool:
    """Whether it repeats each pixel 2x2 times. Tracing spells that as indexing, and the recorder sees the operator."""
    x, y = value(step.args[0]), value(step)
    if x.dim() != 4 or y.dim() != 4 or not all(statically_known_true(y.shape[at] == 2 * x.shape[at]) for at in (2, 3)):
        return False
    if name_of(step) in ("upsample_nearest2d", "_upsample_nearest_exact2d"):
        return all(scale in (None, 2) for scale in tree_leaves(step.args[2:]))
    if name_of(step) != "_unsafe_index" or len(step.args[1]) != 4:
        return False
    batch, channels, rows, columns = step.args[1]
    is_column_vector = name_of(rows) == "unsqueeze" and rows.args[1] in (1, -1)
    return batch is None and channels is None and is_column_vector and _halves(rows.args[0]) and _halves(columns)


def _halves(indices: Any) -> bool:
    """Whether they are 0, 0, 1, 1 and so on: a range that is scaled and shifted in fp32, and cut to integers."""
    if getattr(indices, "target", None) is not CAST or value(indices).dtype != torch.int64:
        return False
    node, factor, offset = indices.args[0], Fraction(1), Fraction(0)
    while node.target is not prims.iota.default:
        number = _exact(node.args[1]) if len(node.args) == 2 and not node.kwargs else None
        if number is not None and name_of(node) == "mul":
            factor *= number
        elif number is not None and name_of(node) == "add":
            offset += factor * number
        elif node.target is not CAST or value(node).dtype != torch.float32:
            return False
        if not isinstance(node := node.args[0], Node):
            return False
    return (node.kwargs["start"], node.kwargs["step"]) == (0, 1) and 2 * factor == 1 and 4 * offset in (0, 1)


def _exact(term: Any) -> Any:
    """A number as a fraction, or as a formula of symbolic lengths in which those cancel. None for anything else."""
    if not isinstance(term, Node):
        return Fraction(term) if type(term) in (int, float) and isfinite(term) else None
    if isinstance(value(term), torch.SymInt):
        return value(term).node.expr
    if name_of(term) == "scalar_tensor" or term.target is CAST:
        return _exact(term.args[0]) if value(term).dtype in (torch.float32, torch.float64) else None
    is_product = term.target in (operator.mul, aten.mul.Tensor)
    if not (is_product or term.target in (operator.truediv, aten.true_divide.Tensor)):
        return None
    left, right = map(_exact, term.args)
    if left is None or not right:
        return None
    return left * right if is_product else left / right
