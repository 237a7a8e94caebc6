"""The sum of two 1x1 convolutions as one, as at the end of a residual block whose shortcut is a projection.

`a @ u + b @ v` is `cat(a, b) @ cat(u, v)`, which saves writing one of the results and reading it again. The weights
must be constants, since each branch's batchnorm is multiplied into them. They are rounded once, as Inductor's
freezing does.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from hipfind.solvers.steps import InferenceBatchnorm
from hipfind.torch.compiled.editing import Builder
from hipfind.torch.compiled.nodes import arguments, is_alike, only_user, origin, value
from hipfind.torch.compiled.offers import OfferContext, bytes_of
from hipfind.torch.compiled.patterns import Link, Site, links_at
from hipfind.torch.compiled.step_arguments import folded_norm
from hipfind.torch.operations.conv import ConvOptions
from hipfind.torch.operations.forms import per_axis

aten = torch.ops.aten
LEAST_SHORTCUT_BYTES = 2**25
"""Of the sum. A smaller tensor stays in the GPU's cache between its write and its read."""


class _Branch(NamedTuple):
    conv: Node
    norm: Link | None

    @property
    def end(self) -> Node:
        return self.norm.end if self.norm else self.conv


def merge_shortcuts(graph: Graph, constants: Collection[Node], context: OfferContext) -> None:
    convolutions = graph.find_nodes(op="call_function", target=aten.convolution.default)
    branches = {
        it.end: it for it in (_branch(conv) for conv in convolutions if _is_projection(conv, constants, context))
    }
    for total in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        pair = [branches[each] for each in map(origin, total.args) if isinstance(each, Node) and each in branches]
        if len(set(map(id, pair))) == 2 and not total.kwargs and _pays(total, pair):
            merged = _merged(total, pair)
            if value(merged).stride() == value(total).stride():
                total.replace_all_uses_with(merged)


def _is_projection(conv: Node, constants: Collection[Node], context: OfferContext) -> bool:
    call = arguments(conv)
    if call["weight"] not in constants or not context.takes(conv) or has_free_symbols(value(call["input"])):
        return False
    tensors = [value(call[name]) for name in ("input", "weight", "bias") if call[name]]
    is_plain = call["groups"] == 1 and not (call["transposed"] or any(call["padding"]))
    return is_plain and set(tensors[1].shape[2:]) == {1} and len({each.dtype for each in tensors}) == 1


def _branch(conv: Node) -> _Branch:
    links = links_at(Site(user, conv)) if (user := only_user(conv, ())) else []
    return _Branch(conv, next((link for link in links if isinstance(link.step, InferenceBatchnorm)), None))


def _pays(total: Node, pair: list[_Branch]) -> bool:
    """Even if both inputs have to be copied into their concatenation, that moves no more than it saves."""
    if not all(only_user(branch.end, ()) is total and is_alike(branch.conv, total) for branch in pair):
        return False
    inputs = sum(value(branch.conv.args[1]).shape[1] for branch in pair)
    return bytes_of(total) >= LEAST_SHORTCUT_BYTES and inputs <= value(total).shape[1]


def _merged(total: Node, pair: list[_Branch]) -> Node:
    build, axes, dtype = Builder(total), value(total).dim() - 2, value(total).dtype
    weights, biases = zip(*(_parameters(build, branch) for branch in pair), strict=True)
    x = build(aten.cat.default, [_read_pixels(build, branch.conv) for branch in pair], 1)
    w = build.cast(build(aten.cat.default, list(weights), 1), dtype)
    bias = build(aten.add.Tensor, *biases) if all(biases) else biases[0] or biases[1]
    options = ConvOptions([1] * axes, [0] * axes, [1] * axes, False, [0] * axes, 1)
    return build(aten.convolution.default, x, w, bias and build.cast(bias, dtype), *options)


def _read_pixels(build: Builder, conv: Node) -> Node:
    x: Node = conv.args[0]
    for axis, stride in enumerate(per_axis(arguments(conv)["stride"], value(x).dim() - 2), 2):
        x = x if stride == 1 else build(aten.slice.Tensor, x, axis, None, None, stride)
    return x


def _parameters(build: Builder, branch: _Branch) -> tuple[Node, Node | None]:
    """The weights and the bias in fp32, with the norm in them."""
    w, bias = (each and build.cast(each, torch.float32) for each in branch.conv.args[1:3])
    if not branch.norm:
        return w, bias
    scale, bias = folded_norm(build, branch.norm, bias)
    by_output = build(aten.reshape.default, scale, [-1, *[1] * (value(w).dim() - 1)])
    return build(aten.mul.Tensor, w, by_output), bias
