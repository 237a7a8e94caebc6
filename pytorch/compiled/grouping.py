"""Grouping a graph's small element-wise operators, so that Inductor makes one kernel of many.

A training step under autocast casts each weight and each weight's gradient, and updates three buffers for each
batchnorm. Alone, each of those costs a launch, which takes longer than its work.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph, Node

from hipfind.torch.compiled.editing import Builder
from hipfind.torch.compiled.nodes import CAST, is_elementwise, mutates, value

aten = torch.ops.aten
_LEAST_MEMBERS = 4
_MOST_MEMBER_ELEMENTS = 2**22
_MOST_GROUP_ELEMENTS = 2**25
"""All of a group's tensors are in memory at once."""


def group_small_operators(graph: Graph) -> None:
    """Casts of inputs are made early, and results that nothing else reads are made late."""
    small = [node for node in graph.nodes if is_elementwise(node.target) and not mutates(node) and _is_small(node)]
    casts = [node for node in small if _narrows_an_input(node)]
    results = [node for node in small if node not in casts and all(map(_only_hands_on, node.users))]
    for group in _groups(casts):
        for node in reversed(group[1:]):
            group[0].append(node)
        _compute_together(group)
    for group in _groups(results):
        _compute_together(group)
    stable_topological_sort(graph)


def _is_small(node: Node) -> bool:
    elements = value(node).numel() if isinstance(value(node), Tensor) else None
    return isinstance(elements, int) and 0 < elements <= _MOST_MEMBER_ELEMENTS


def _narrows_an_input(node: Node) -> bool:
    """One that widens, or that only element-wise operators read, is left to become part of its reader's kernel."""
    if node.target is not CAST or (given := node.args[0]).op != "placeholder" or any(map(mutates, given.users)):
        return False
    narrows = value(node).element_size() < value(given).element_size()
    return narrows and not all(is_elementwise(user.target) for user in node.users)


def _only_hands_on(user: Node) -> bool:
    """Whether it returns a tensor, or stores it as an input's new value."""
    return user.op == "output" or (user.target is aten.copy_.default and user.args[0].op == "placeholder")


def _groups(nodes: Sequence[Node]) -> Iterator[list[Node]]:
    groups: list[list[Node]] = [[]]
    for node in nodes:
        if sum(value(each).numel() for each in (*groups[-1], node)) > _MOST_GROUP_ELEMENTS:
            groups.append([])
        groups[-1].append(node)
    return (group for group in groups if len(group) >= _LEAST_MEMBERS)


def _compute_together(group: list[Node]) -> None:
    """Inductor computes an element-wise operator inside the kernel that reads it, which here is a foreach copy."""
    build = Builder(group[-1].next, like=group[-1])
    copies = build(aten._foreach_copy.default, group, group)
    for index, node in enumerate(group):
        node.replace_all_uses_with(build.item(copies, index), delete_user_cb=lambda user: user is not copies)
