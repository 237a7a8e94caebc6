"""The parts of an exported graph that depend on its weights alone, computed once at export.

Inductor's own freezing is not used, since it takes a buffer that the program updates for a constant.
"""

from __future__ import annotations

import operator
from functools import cache

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.utils._python_dispatch import _disable_current_modes

from hipfind.torch.compiled import ops
from hipfind.torch.compiled.constants import constant_nodes
from hipfind.torch.compiled.layouts import example
from hipfind.torch.compiled.nodes import name_of, value
from hipfind.torch.compiled.storing import source_of
from hipfind.torch.operations.forms import Form, packed_strides


def fold_operands(graph: Graph) -> None:
    """Stores the constant operands of hipfind's operations, and those of the vendor's that need computing or a copy."""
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
        operands = [each for each in node.all_input_nodes if each in constants]
        if name_of(node) in ("convolution", "mm", "addmm"):
            operands = [each for each in operands if source_of(each).op != "get_attr"]
        elif node.target not in ops.BINDINGS:
            continue
        strides = {each: value(each).stride() for each in operands}
        if name_of(node) == "convolution" and (w := node.args[1]) in constants and _is_channels_last(value(node)):
            strides[w] = packed_strides(value(w).shape, channels_last=True)
        for operand, wanted in strides.items():
            node.replace_input_with(operand, folded(operand, wanted))
    graph.eliminate_dead_code()


def _compute(node: Node) -> Tensor:
    @cache
    def compute(each: Node) -> Tensor:
        if each.op == "get_attr":
            return operator.attrgetter(each.target)(each.graph.owning_module)
        args, kwargs = map_arg((each.args, each.kwargs), compute)
        return each.target(*args, **kwargs)

    return compute(node)


def _is_channels_last(tensor: Tensor) -> bool:
    return Form.of(example(tensor)).suggests_channels_last
