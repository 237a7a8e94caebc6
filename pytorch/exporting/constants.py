"""The parts of an exported graph that depend on its weights alone, computed once at export.

Inductor's own freezing is not used, since it takes a buffer that the program updates for a constant.
"""

from __future__ import annotations

import operator
from functools import cache

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.utils._python_dispatch import _disable_current_modes

from hipfind.torch.compiled import ops
from hipfind.torch.compiled.layouts import example, laid_out
from hipfind.torch.compiled.nodes import name_of, value
from hipfind.torch.operations.forms import Form, packed_strides


def constant_nodes(graph: Graph) -> set[Node]:
    """Those that have the same value in every call."""
    attributes = graph.find_nodes(op="get_attr")
    written = {node.target for node in attributes if any(map(_writes, node.users))}
    constants = {node for node in attributes if node.target not in written and isinstance(value(node), Tensor)}
    for node in graph.nodes:
        if _is_pure(node) and constants.issuperset(node.all_input_nodes):
            constants.add(node)
    return constants


def fold_operands(graph: Graph) -> None:
    """Stores the constant operands of hipfind's operations, and the vendor's weights in the layout that it will use."""
    constants = constant_nodes(graph)

    @cache
    def folded(node: Node, strides: tuple[int, ...]) -> Node:
        with _disable_current_modes(), torch.no_grad():
            computed = _compute(node)
            tensor = computed.new_empty_strided(computed.shape, strides).copy_(computed)
        with graph.inserting_before(node):
            name = f"_hipfind_{node.name}_{len(graph.nodes)}"
            graph.owning_module.register_buffer(name, tensor)
            stored = graph.get_attr(name)
        stored.meta["val"] = value(node).fake_mode.from_tensor(tensor, static_shapes=True)
        return stored

    for node in list(graph.nodes):
        if node.target in ops.BINDINGS:
            for operand in constants.intersection(node.all_input_nodes):
                node.replace_input_with(operand, folded(operand, value(operand).stride()))
        elif name_of(node) == "convolution" and (w := node.args[1]) in constants and _is_channels_last(value(node)):
            node.update_arg(1, folded(w, packed_strides(value(w).shape, channels_last=True)))
    graph.eliminate_dead_code()


def _compute(node: Node) -> Tensor:
    @cache
    def compute(each: Node) -> Tensor:
        if each.op == "get_attr":
            return operator.attrgetter(each.target)(each.graph.owning_module)
        args, kwargs = map_arg((each.args, each.kwargs), compute)
        return each.target(*args, **kwargs)

    return compute(node)


def _writes(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and bool(node.target._schema.is_mutable)


def _is_pure(node: Node) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload):
        return node.target in (operator.getitem, laid_out)
    is_random = torch.Tag.nondeterministic_seeded in node.target.tags
    has_fixed_form = isinstance(value(node), Tensor | tuple | list) and not has_free_symbols(value(node))
    return node.target.namespace in ("aten", "prims") and has_fixed_form and not (is_random or _writes(node))


def _is_channels_last(tensor: Tensor) -> bool:
    return Form.of(example(tensor)).suggests_channels_last
