"""Joining a graph's calls of hipfind's operations into sequences. From Python, a call costs more than a small layer."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from hipfind.torch.compiled import ops
from hipfind.torch.compiled.editing import Builder
from hipfind.torch.compiled.layouts import hint
from hipfind.torch.compiled.nodes import value
from hipfind.torch.compiled.sequences import MOST_RESULTS, Kind, OperatorCall, as_text, sequence, writing_sequence

aten = torch.ops.aten
MOST_HELD_BYTES = 2**27
"""A sequence holds its inputs from its start to its end. This limits those that could otherwise be free meanwhile."""
_KINDS = {"BoolType": Kind.BOOL, "IntType": Kind.INTEGER, "SymIntType": Kind.INTEGER, "FloatType": Kind.REAL}
_KINDS |= {"StringType": Kind.TEXT}
_LIST_KINDS = {"TensorType": Kind.SLOTS, "FloatType": Kind.REALS}
_VIEWS = (aten.permute.default, aten.reshape.default, aten.squeeze.dims, aten.unsqueeze.default)


def is_layer(node: Node) -> bool:
    """Whether it can be in a sequence: it writes at most to a slice of a buffer, and its options are constants."""
    is_ours = node.op == "call_function" and node.target in ops.BINDINGS and node.target is not ops.tracking_norm
    return is_ours and not node.kwargs and all(isinstance(value(each), Tensor) for each in node.all_input_nodes)


def join_layers(graph: Graph, slices: Collection[Node]) -> None:
    """Each of `slices` has one user. If that is a layer, the slice goes into its sequence."""
    slices = {each for each in slices if all(map(is_layer, each.users))} | _own_views(graph)
    group = _Group(slices)
    for node in list(graph.nodes):
        if node in slices or (node.target is operator.getitem and node.args[0] in group.calls):
            continue
        if not group.admits(node):
            group.join()
            group = _Group(slices)
        if is_layer(node):
            group.add(node)


def _own_views(graph: Graph) -> set[Node]:
    """Gives each layer views of its own of other layers' results, and returns those.

    They can then be inside a sequence and never among its results, which Inductor takes to share no memory.
    """
    views: set[Node] = set()

    def is_of_a_layer(node: Node) -> bool:
        if node.target in _VIEWS and len(node.all_input_nodes) == 1:
            return is_of_a_layer(node.args[0])
        return is_layer(node.args[0] if node.target is operator.getitem else node)

    def own(node: Node, layer: Node) -> Node:
        if node.target not in _VIEWS:
            return node
        views.add(view := Builder(layer)(node.target, own(node.args[0], layer), *node.args[1:]))
        return view

    for layer in list(filter(is_layer, graph.nodes)):
        for given in [each for each in layer.all_input_nodes if each.target in _VIEWS and is_of_a_layer(each)]:
            layer.replace_input_with(given, own(given, layer))
    graph.eliminate_dead_code()
    return views


def _join(calls: Sequence[Node]) -> None:
    """Puts one sequence in the place of these nodes. Nothing else may read a result before the last of them."""
    graph = calls[-1].graph
    items = {item for call in calls for item in call.users if isinstance(value(call), tuple)}
    inside = {*calls, *items}
    inputs = list(dict.fromkeys(each for call in calls for each in call.all_input_nodes if each not in inside))
    written = list(dict.fromkeys(filter(None, map(_written_by, calls))))
    inputs = [*written, *(each for each in inputs if each not in written)]
    slots = {node: slot for slot, node in enumerate(inputs)}
    last_use: dict[int, int] = {}
    first_result = len(inputs)
    for number, call in enumerate(calls):
        last_use |= {slots[each]: number for each in call.all_input_nodes}
        if is_tuple := isinstance(value(call), tuple):
            slots |= {item: first_result + item.args[1] for item in call.users}
        else:
            slots[call] = first_result
        count = len(value(call)) if is_tuple else int(value(call) is not None)
        last_use |= dict.fromkeys(range(first_result, first_result + count), number)
        first_result += count
    results = [node for node in slots if node in inside and not inside.issuperset(node.users)]
    outputs = list(dict.fromkeys(slots[node] for node in results))
    if written and len(outputs) > MOST_RESULTS:
        ends = [number + 1 for number, call in enumerate(calls) if is_layer(call)]
        middle = ends[len(ends) // 2 - 1]
        _join(calls[:middle])
        _join(calls[middle:])
        return
    last_uses: list[list[int]] = [[] for _ in calls]
    for slot in sorted(last_use.keys() - outputs):
        last_uses[last_use[slot]].append(slot)
    described = [
        OperatorCall(call.target.name(), _arguments(call, slots), used)
        for call, used in zip(calls, last_uses, strict=True)
    ]

    build = Builder(calls[-1])
    text = as_text(described, outputs)
    joined = (
        build(writing_sequence, written, inputs[len(written) :], text) if written else build(sequence, inputs, text)
    )
    joined.meta["eager_input_vals"] = map_arg((joined.args, {}), value)
    for node in results:
        item = build.item(joined, outputs.index(slots[node]))
        node.replace_all_uses_with(item, delete_user_cb=lambda user: user not in inside)
    for node in sorted(inside, reverse=True):
        graph.erase_node(node)


class _Group:
    """Layers that can all wait until the last of them is due."""

    def __init__(self, slices: Collection[Node]) -> None:
        self.calls: dict[Node, None] = {}
        self._slices = slices
        self._held: set[Node] = set()
        self._written: set[Node | None] = set()

    def admits(self, node: Node) -> bool:
        """Whether the group can go on past this node, or take it in."""
        if not self.calls:
            return True
        if not is_layer(node):
            must_wait = (self._gives(each) or each in self._written for each in node.all_input_nodes)
            return not (node.is_impure() or any(must_wait))
        held_bytes = sum(map(_passing_bytes, self._held | self._inputs_of(node)))
        return _place(node) == _place(next(reversed(self.calls))) and held_bytes <= MOST_HELD_BYTES

    def add(self, layer: Node) -> None:
        self._held |= self._inputs_of(layer)
        self._written.add(_written_by(layer))
        self.calls |= dict.fromkeys(self._with_views(layer))

    def join(self) -> None:
        if len(self.calls) > 1:
            _join(list(self.calls))

    def _with_views(self, node: Node) -> list[Node]:
        views = (each for each in node.all_input_nodes if each in self._slices)
        return [*(each for view in views for each in self._with_views(view)), node]

    def _gives(self, node: Node) -> bool:
        return (node.args[0] if node.target is operator.getitem else node) in self.calls

    def _inputs_of(self, layer: Node) -> set[Node]:
        inputs = (each for call in self._with_views(layer) for each in call.all_input_nodes)
        return {each for each in inputs if not (each in self._slices or self._gives(each))}


def _written_by(call: Node) -> Node | None:
    """The buffer into a slice of which it writes."""
    return call.args[0].args[0] if call.target in ops.INTO.values() else None


def _place(layer: Node) -> object:
    """Its device, and the annotations that can put it on another stream."""
    return value(layer.all_input_nodes[0]).device, layer.meta.get("custom")


def _passing_bytes(node: Node) -> int:
    """0 for what outlives the graph anyway: its constants, and the inputs of its forward pass."""
    if node.op == "get_attr" or (node.op == "placeholder" and node.name.startswith(("arg", "primals"))):
        return 0
    tensor = value(node)
    return int(prod(hint(length) or MOST_HELD_BYTES for length in tensor.shape) * tensor.element_size())


def _arguments(call: Node, slots: dict[Node, int]) -> list[tuple[Kind, Any]]:
    def described(parameter: Any, given: Any) -> tuple[Kind, Any]:
        if given is None:
            return Kind.NONE, None
        if isinstance(given, Node):
            return Kind.SLOT, [slots[given]]
        declared = _without_optional(parameter.type)
        if isinstance(declared, torch.ListType):
            kind = _LIST_KINDS.get(declared.getElementType().kind(), Kind.INTEGERS)
            return kind, [slots[each] for each in given] if kind is Kind.SLOTS else given
        kind = _KINDS[declared.kind()]
        return kind, float(given) if kind is Kind.REAL else given

    return [described(*pair) for pair in zip(call.target._schema.arguments, call.args, strict=True)]


def _without_optional(declared: Any) -> Any:
    return declared.getElementType() if isinstance(declared, torch.OptionalType) else declared
