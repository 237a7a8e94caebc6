"""Computing the per-channel vectors of many layers at once.

Without freezing, each pass folds every batchnorm into a scale and a bias anew, with a small kernel for each layer.
Layers with the same formula share one kernel instead, which runs on their concatenated parameters.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from hipfind.torch.compiled.editing import Builder
from hipfind.torch.compiled.joining import is_layer, join
from hipfind.torch.compiled.nodes import is_elementwise, value

aten = torch.ops.aten
_ALIGNMENT_BYTES = 16


class _Formula(NamedTuple):
    """How one layer's vectors follow from the graph's inputs."""

    layer: Node
    vectors: list[Node]
    nodes: list[Node]
    """All that they are made from, with themselves, in an order in which they can be computed."""

    @property
    def length(self) -> int:
        return int(value(self.vectors[0]).shape[0])

    @property
    def spelling(self) -> str:
        """The same for layers whose formulas differ only in their parameters and lengths."""

        def spelt(node: Node) -> Any:
            made = node.op == "call_function" and (node.target, map_arg((node.args, node.kwargs), self.nodes.index))
            return made, value(node).dtype, value(node).device

        return repr([*map(spelt, self.nodes), *map(self.nodes.index, self.vectors)])


def compute_together(graph: Graph) -> set[Node]:
    """Returns the slices that the layers now read."""
    alike: dict[str, list[_Formula]] = defaultdict(list)
    for layer in filter(is_layer, graph.nodes):
        if formula := _formula_of(layer):
            alike[formula.spelling].append(formula)
    slices = {each for formulas in alike.values() if len(formulas) > 2 for each in _together(formulas)}
    graph.eliminate_dead_code()
    return slices


def _formula_of(layer: Node) -> _Formula | None:
    nodes: list[Node] = []

    def follows_from_inputs(node: Node) -> bool:
        if node in nodes:
            return True
        if not (_is_vector(node) and value(node).shape == value(vectors[0]).shape):
            return False
        if not (node.op == "placeholder" or (is_elementwise(node.target) and not node.is_impure())):
            return False
        if not all(map(follows_from_inputs, node.all_input_nodes)):
            return False
        nodes.append(node)
        return True

    vectors = [each for each in layer.all_input_nodes if each.op == "call_function" and _is_vector(each)]
    if not vectors or not all(map(follows_from_inputs, vectors)):
        return None
    is_aligned = all(value(each).numel() * value(each).element_size() % _ALIGNMENT_BYTES == 0 for each in vectors)
    return _Formula(layer, vectors, nodes) if is_aligned else None


def _is_vector(node: Node) -> bool:
    return isinstance(tensor := value(node), Tensor) and tensor.dim() == 1 and isinstance(tensor.shape[0], int)


def _together(formulas: list[_Formula]) -> list[Node]:
    first, build = formulas[0], Builder(formulas[0].layer)
    joined: dict[Node, Node] = {}
    """For each node of the first formula, the one that does its work for all."""
    for place, node in enumerate(first.nodes):
        if node.op == "placeholder":
            joined[node] = build(aten.cat.default, [formula.nodes[place] for formula in formulas], 0)
    concatenations = list(joined.values())
    for node in first.nodes:
        if node not in joined:
            args, kwargs = map_arg((node.args, node.kwargs), joined.__getitem__)
            joined[node] = build(node.target, *args, **kwargs)

    slices, start = [], 0
    for formula in formulas:
        for old, like in zip(formula.vectors, first.vectors, strict=True):
            slices.append(Builder(formula.layer)(aten.slice.Tensor, joined[like], 0, start, start + formula.length, 1))
            formula.layer.replace_input_with(old, slices[-1])
        start += formula.length
    join(concatenations)  # Inductor would copy each parameter with a kernel of its own
    return slices
