"""Layouts in a compiled graph: hipfind's operations get the one that they ask for, element-wise nodes follow, and
whatever can tell layouts apart, such as the graph's caller, gets the one that it had before.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._inductor import lowering
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols, statically_known_true

from hipfind.torch.compiled.editing import Builder, evaluate, operation_of
from hipfind.torch.compiled.nodes import arguments, base_of, is_elementwise, name_of, origin, value
from hipfind.torch.operations.flags import miopen_wants_channels_first
from hipfind.torch.operations.forms import Form, blank

aten = torch.ops.aten


def laid_out(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """A copy without gaps, whose axes lie in this order, the outermost first. As a node, it lasts until `propagate`."""
    return tensor.permute(order).clone(memory_format=torch.contiguous_format).permute(inverse_of(order))


def axis_order(rank: int, channels_last: bool) -> list[int]:
    return [0, *range(2, rank), 1] if channels_last else list(range(rank))


def hint(size: Any) -> int | None:
    """What a size is for the inputs that the graph was traced with. None if it depends on their data."""
    return size if isinstance(size, int) else size.node.hint


def example(tensor: Tensor) -> Tensor:
    """A meta tensor of the form that this one has for the inputs that the graph was traced with."""
    lengths, strides = ([hint(size) for size in sizes] for sizes in (tensor.shape, tensor.stride()))
    with unset_fake_temporarily():
        return torch.empty_strided(lengths, strides, dtype=tensor.dtype, device="meta")


def vendor_takes_channels_last(convolution: Node) -> bool:
    """Whether PyTorch would run this node, forward or backward, on channels-last tensors without copying them."""
    if miopen_wants_channels_first():
        return False
    like = value(arguments(convolution)["input"])
    x, axes = blank([8] * like.dim(), like.dtype, True, like.device), like.dim() - 2
    w = like.new_empty(8, 8, *[3] * axes)
    y = aten.convolution(x, w, None, [1] * axes, [0] * axes, [1] * axes, False, [0] * axes, 1)
    return Form.of(y).suggests_channels_last


def strides_of(graph: Graph) -> dict[Node, Tensor]:
    """The nodes' values as they are now, for `propagate` to compare with."""
    return {node: value(node) for node in graph.nodes if isinstance(value(node), Tensor)}


def propagate(graph: Graph, before: dict[Node, Tensor], stale: Collection[Node] = ()) -> None:
    """Turns each `laid_out` node into a copy or into nothing, and carries the new strides through the graph.

    `before` has, for each node that stands for a value of the traced graph, that value. The `stale` nodes are
    evaluated again even if their inputs are as they were.
    """
    blind = {node for node in graph.nodes if _is_blind(node)}
    pinned = {base_of(source) for node in graph.nodes if node not in blind for source in node.all_input_nodes}
    unrestored: dict[Node, Node] = {}
    changed: set[Node] = set()
    for node in list(graph.nodes):
        if node.target is laid_out:
            source, order = node.args
            # A value that the model has copied, or that was copied back to its old strides, is here in two layouts.
            versions = [unrestored.get(source, source), source, unrestored.get(origin(source), origin(source))]
            right = next((each for each in versions if _form(value(each)) == _form(value(node))), None)
            node.replace_all_uses_with(right or _copy(Builder(node), versions[0], order))
            graph.erase_node(node)
            continue
        if node in blind and (node in stale or not changed.isdisjoint(node.all_input_nodes)):
            if node.target in (aten.view.default, aten._unsafe_view.default):
                node.target = aten.reshape.default
            evaluate(node)
            changed.add(node)
        if node not in before:
            continue
        if _form(value(node)) == _form(before[node]):
            changed.discard(node)
        elif node in pinned:
            restored = _restore(node, before[node])
            unrestored[restored], before[restored] = node, before[node]
            changed.discard(node)
        else:
            changed.add(node)
    following = _following_our_layers(graph)
    for node in graph.output_node().all_input_nodes:
        if node in before:
            _restore_unit_axes(node, before[node], may_drift=node in following)


def _following_our_layers(graph: Graph) -> set[Node]:
    """The element-wise nodes that Inductor lays out like a result of ours, whatever their own fake values say."""
    ours: set[Node] = set()
    following: set[Node] = set()
    for node in graph.nodes:
        target, sources = operation_of(node)[0], node.all_input_nodes
        if getattr(target, "namespace", "") == "hipfind" or (target is operator.getitem and sources[0] in ours):
            ours.add(node)
        elif is_elementwise(target):
            following |= {node for source in sources if source in ours or source in following}
    return following


def _restore_unit_axes(output: Node, traced: Tensor, may_drift: bool) -> None:
    """The strides of axes of length 1 move no element, but the graph's caller can see them."""
    tensor, build = value(output), Builder(output.next, like=output)
    if None in map(hint, (*traced.shape, *traced.stride())) or hint(tensor.storage_offset()) != 0:
        return
    may_drift &= len(_form(tensor)) < tensor.dim()
    if _form(tensor) != _form(traced) or (example(tensor).stride() == example(traced).stride() and not may_drift):
        return

    def read(size: Any, operation: Any, axis: int) -> Any:
        return size if isinstance(size, int) else build(operation, output, axis)

    lengths = [read(length, aten.sym_size.int, axis) for axis, length in enumerate(tensor.shape)]
    strides = [read(stride, aten.sym_stride.int, axis) for axis, stride in enumerate(tensor.stride())]
    long_axes = [axis for axis, length in enumerate(tensor.shape) if not statically_known_true(length == 1)]

    def as_traced(axis: int) -> Any:
        """A symbolic stride of such an axis is that of another axis, or the span of one."""
        if not has_free_symbols(wanted := traced.stride(axis)):
            return int(wanted)
        for other in long_axes:
            if hint(wanted) == hint(tensor.stride(other)):
                return strides[other]
            if hint(wanted) == hint(tensor.stride(other) * tensor.shape[other]):
                return build(operator.mul, strides[other], lengths[other])
        return strides[axis]

    wanted = [stride if axis in long_axes else as_traced(axis) for axis, stride in enumerate(strides)]
    output.graph.output_node().replace_input_with(output, build(aten.as_strided.default, output, lengths, wanted))


def _restore(node: Node, traced: Tensor) -> Node:
    """Gives the node's users a copy whose axes lie as those of `traced` do."""
    users = list(node.users)
    order = sorted(range(traced.dim()), key=lambda axis: -(hint(traced.stride(axis)) or 0))
    restored = _copy(Builder(node.next, like=node), node, order)
    for user in users:
        user.replace_input_with(node, restored)
    return restored


def _copy(build: Builder, node: Node, order: Sequence[int]) -> Node:
    dense = build(aten.clone.default, build(aten.permute.default, node, order), memory_format=torch.contiguous_format)
    return build(aten.permute.default, dense, inverse_of(order))


def inverse_of(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _form(tensor: Tensor) -> list[str]:
    """The strides that matter, as text since they may be symbolic."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [str(stride) for length, stride in pairs if not statically_known_true(length == 1)]


def _is_blind(node: Node) -> bool:
    """Whether it gives the same values whatever its inputs' strides are, and takes channels last without a copy."""
    target, name = operation_of(node)[0], name_of(node)
    if target in (operator.getitem, laid_out) or getattr(target, "namespace", "") == "hipfind":
        return True
    if not isinstance(target, torch._ops.OpOverload) or "unbacked_bindings" in node.meta:
        return False
    if "stride" in target.name() or "storage" in name or name.startswith("view_as") or target is aten.view.dtype:
        return False
    if name in ("convolution", "convolution_backward"):
        return vendor_takes_channels_last(node)
    return "pool" in name or "sym_" in name or (target in lowering.lowerings and target not in lowering.fallbacks)
