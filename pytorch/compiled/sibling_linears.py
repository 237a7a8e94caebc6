"""Linear layers that read the same few rows as one product, such as a diffusion model's layers on its time embedding.

Alone, each is too brief to draw on the memory's bandwidth. The weights must be constants, so they are joined only once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from functools import partial
from itertools import groupby

import torch
from torch._inductor.inductor_prims import force_stride_order
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from hipfind.torch.compiled.chains import ACTIVATION_OPERATORS
from hipfind.torch.compiled.editing import Builder
from hipfind.torch.compiled.nodes import is_elementwise, is_view, name_of, value
from hipfind.torch.compiled.storing import final_readers

aten = torch.ops.aten
_MOST_ROWS = 64
_LEAST_SIBLINGS = 4
"""Inductor's freezing joins two or three itself."""


def merge_sibling_linears(graph: Graph, constants: Collection[Node]) -> None:
    """It leaves the graph's nodes out of order."""
    families: dict[object, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.target in (aten.mm.default, aten.addmm.default) and _can_be_merged(node, constants):
            families[node.target, _expression(node.args[-2])].append(node)
    for siblings in families.values():
        if len(siblings) >= _LEAST_SIBLINGS:
            _merge(siblings)


def _can_be_merged(product: Node, constants: Collection[Node]) -> bool:
    """With other readers than element-wise ones, such as attention, the copies could cost what the merging saves."""
    *bias, _, transposed_w = product.args
    if product.kwargs or not all(each in constants for each in (*bias, transposed_w)):
        return False
    y, has_one_type = value(product), len({value(each).dtype for each in product.args}) == 1
    has_few_rows = not has_free_symbols(y) and len(y) <= _MOST_ROWS
    is_plain = has_few_rows and has_one_type and all(value(each).shape == y.shape[1:] for each in bias)
    return is_plain and all(is_elementwise(reader.target) for reader in final_readers(product))


def _expression(node: Node) -> object:
    """Equal for the nodes that apply the same views and element-wise operators to one tensor."""
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    is_simple = is_view(node) or is_elementwise(node.target) or name_of(node) in ACTIVATION_OPERATORS
    if is_random or not is_simple or node.all_input_nodes != list(node.args[:1]):
        return node
    return node.target, _expression(node.args[0]), repr((node.args[1:], node.kwargs))


def _merge(siblings: list[Node]) -> None:
    """Where a result's reader needs it without gaps, one copy serves all the results of that width."""
    first, build, rows = siblings[0], Builder(siblings[0]), len(value(siblings[0]))
    siblings = sorted(siblings, key=_width)
    w = build(aten.cat.default, [build(aten.permute.default, each.args[-1], [1, 0]) for each in siblings])
    bias = [build(aten.cat.default, [each.args[0] for each in siblings])] if first.target is aten.addmm.default else []
    y, start = build(first.target, *bias, first.args[-2], build(aten.permute.default, w, [1, 0])), 0
    packed = partial(build, aten.clone.default, memory_format=torch.contiguous_format)
    for width, group in groupby(siblings, _width):
        alike = list(group)
        columns = build(aten.slice.Tensor, y, 1, start, start := start + width * len(alike))
        parted = build(aten.reshape.default, columns, [rows, len(alike), width])
        stacked = packed(build(aten.permute.default, parted, [1, 0, 2]))
        stacked = build(force_stride_order, stacked, value(stacked).stride())  # or Inductor copies each one by itself
        for number, each in enumerate(alike):
            each.replace_all_uses_with(packed(build(aten.select.int, stacked, 0, number)))


def _width(product: Node) -> int:
    return int(value(product).shape[1])
