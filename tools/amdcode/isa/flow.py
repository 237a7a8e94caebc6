"""The order in which a kernel's instructions can run, and its hot loop."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from amdcode.listing import Category, Instruction

_LEAST_MULTIPLY_ADDS = 100


class Flow(NamedTuple):
    whole: list[Instruction]
    """Every reachable instruction, each after those that must run before it."""
    loop: list[Instruction]
    """The loop with the most matrix instructions, or else a loop of multiply-adds with a barrier, or none.

    A loop over tiles does not count where it holds such a loop.
    """
    loading_loop: list[Instruction]
    """The smallest loop with loads and a barrier that multiplies nothing, as that of waves that only load, or none."""


def flow(kernel: Sequence[Instruction]) -> Flow:
    order, predecessors = _reverse_postorder(kernel)

    def work(body: set[int]) -> tuple[int, int, int]:
        count = Counter(kernel[index].category for index in body)
        is_staged = count[Category.BARRIER] > 0 and count[Category.MULTIPLY_ADD] > _LEAST_MULTIPLY_ADDS
        return count[Category.MATRIX], count[Category.MULTIPLY_ADD] if is_staged else 0, len(body)

    def only_loads(body: set[int]) -> bool:
        return {Category.LOAD, Category.BARRIER} <= {kernel[index].category for index in body} and body not in working

    loops = _loops(order, predecessors)
    working = [body for body in loops if any(work(body)[:2])]
    inner = (body for body in working if not any(other < body and work(other)[0] for other in working))
    parts = order, max(inner, key=work, default=set()), min(filter(only_loads, loops), key=len, default=set())
    return Flow(*([kernel[index] for index in order if index in part] for part in map(set, parts)))


def _reverse_postorder(kernel: Sequence[Instruction]) -> tuple[list[int], dict[int, list[int]]]:
    index_at = {each.address: index for index, each in enumerate(kernel)}

    def successors(index: int) -> list[int]:
        target = kernel[index].branch_target
        falls_through = kernel[index].name not in ("s_branch", "s_endpgm") and index + 1 < len(kernel)
        return ([] if target is None else [index_at[target]]) + ([index + 1] if falls_through else [])

    finished: list[int] = []
    predecessors: dict[int, list[int]] = defaultdict(list)
    seen, stack = {0}, [(0, successors(0))]
    while stack:
        index, unvisited = stack[-1]
        if not unvisited:
            finished.append(stack.pop()[0])
            continue
        successor = unvisited.pop(0)
        predecessors[successor].append(index)
        if successor not in seen:
            seen.add(successor)
            stack.append((successor, successors(successor)))
    return finished[::-1], predecessors


def _loops(order: list[int], predecessors: dict[int, list[int]]) -> list[set[int]]:
    """A loop's body is its head and whatever leads from there to a jump back to it."""
    rank = {index: place for place, index in enumerate(order)}
    loops = []
    for head in order:
        body, pending = {head}, [index for index in predecessors[head] if rank[index] >= rank[head]]
        while pending:
            if (index := pending.pop()) not in body and rank[index] > rank[head]:
                body.add(index)
                pending += predecessors[index]
        if len(body) > 1:
            loops.append(body)
    return loops
