"""Layouts in a compiled graph: hipfind's operations get the one that they ask for, element-wise nodes follow, and
whatever can tell layouts apart, such as the graph's caller, gets the one that it had before.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._inductor import lowering
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from hipfind.client.chains import name_of, value
from hipfind.torch.compiled.editing import Builder, evaluate

aten = torch.ops.aten


def laid_out(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """A copy without gaps, whose axes lie in this order, the outermost first. As a node, it lasts until `propagate`."""
    return tensor.permute(order).clone(memory_format=torch.contiguous_format).permute(_inverse(order))


def axis_order(rank: int, channels_last: bool) -> list[int]:
    return [0, *range(2, rank), 1] if channels_last else list(range(rank))


def hint(size: Any) -> int | None:
    """What a size is for the inputs that the graph was traced with. None if it depends on their data."""
    return size if isinstance(size, int) else size.node.hint


def strides_of(graph: Graph) -> dict[Node, Tensor]:
    """The nodes' values as they are now, for `propagate` to compare with."""
    return {node: value(node) for node in graph.nodes if isinstance(value(node), Tensor)}


def propagate(graph: Graph, before: dict[Node, Tensor]) -> None:
    """`before` has, for each node that stands for a value of the traced graph, that value."""
    pinned = {_base(source) for node in graph.nodes if not _is_blind(node) for source in node.all_input_nodes}
    sources: dict[Node, Node] = {}
    changed: set[Node] = set()
    for node in list(graph.nodes):
        if node.target is laid_out:
            source, order = node.args
            source = sources.get(source, source)
            is_right = _form(value(source)) == _form(value(node))
            new = source if is_right else _copy(Builder(node), source, order)
            node.replace_all_uses_with(new)
            graph.erase_node(node)
            continue
        if node.op == "call_function" and not changed.isdisjoint(node.all_input_nodes) and _is_blind(node):
            if node.target in (aten.view.default, aten._unsafe_view.default):
                node.target = aten.reshape.default
            evaluate(node)
            changed.add(node)
        if node in before and _form(value(node)) == _form(before[node]):
            changed.discard(node)
        elif node in before and node in pinned:
            users = list(node.users)
            strides = before[node].stride()
            order = sorted(range(len(strides)), key=lambda axis: -(hint(strides[axis]) or 0))
            restored = _copy(Builder(node.next, like=node), node, order)
            for user in users:
                user.replace_input_with(node, restored)
            sources[restored] = node
            changed.discard(node)
        elif node in before:
            changed.add(node)


def _copy(build: Builder, node: Node, order: Sequence[int]) -> Node:
    dense = build(aten.clone.default, build(aten.permute.default, node, order), memory_format=torch.contiguous_format)
    return build(aten.permute.default, dense, _inverse(order))


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _form(tensor: Tensor) -> list[str]:
    """The strides that matter, as text since they may be symbolic."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [str(stride) for length, stride in pairs if not statically_known_true(length == 1)]


def _base(node: Node) -> Node:
    """The node that owns a view's memory. With its strides as they were, the view's are too."""
    source = node.args[0] if node.target is operator.getitem else node
    return _base(source.args[0]) if getattr(source.target, "is_view", False) else node


def _is_blind(node: Node) -> bool:
    """Whether it gives the same values whatever its inputs' strides are."""
    target, name = node.target, name_of(node)
    if target in (operator.getitem, laid_out) or getattr(target, "namespace", "") == "hipfind":
        return True
    if not isinstance(target, torch._ops.OpOverload) or "unbacked_bindings" in node.meta:
        return False
    if "stride" in target.name() or "storage" in name or name.startswith("view_as") or target is aten.view.dtype:
        return False
    is_layer = any(word in name for word in ("convolution", "pool", "sym_"))
    return is_layer or (target in lowering.lowerings and target not in lowering.fallbacks)
