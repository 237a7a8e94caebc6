"""The nodes of a graph that depend on its weights alone, and that freezing or an export computes only once."""

from __future__ import annotations

import operator

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch._inductor import config
from torch._inductor.virtualized import V
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from hipfind.torch.compiled.layouts import laid_out
from hipfind.torch.compiled.nodes import mutates, value


def constant_nodes(graph: Graph) -> set[Node]:
    """Those that have the same value in every call."""
    attributes = graph.find_nodes(op="get_attr")
    written = {node.target for node in attributes if any(map(mutates, node.users))}
    constants = {node for node in attributes if node.target not in written and isinstance(value(node), Tensor)}
    constants |= {node for node in _parameters_to_freeze(graph) if not any(map(mutates, node.users))}
    for node in graph.nodes:
        if _is_pure(node) and constants.issuperset(node.all_input_nodes):
            constants.add(node)
    return constants


def _parameters_to_freeze(graph: Graph) -> list[Node]:
    """Until Inductor freezes them, they are the graph's first inputs. An export's are attributes from the start."""
    tracing = TracingContext.try_get() if config.freezing and V.aot_compilation is not True else None
    count = len(tracing.params_flat_unwrap_subclasses or ()) if tracing else 0
    return list(graph.find_nodes(op="placeholder")[:count])


def _is_pure(node: Node) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload):
        return node.target in (operator.getitem, laid_out)
    is_random = torch.Tag.nondeterministic_seeded in node.target.tags
    has_fixed_form = isinstance(value(node), Tensor | tuple | list) and not has_free_symbols(value(node))
    return node.target.namespace in ("aten", "prims") and has_fixed_form and not (is_random or mutates(node))
