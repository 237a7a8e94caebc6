"""Writing the parts of concatenations into their shared buffers.

Inductor's passes need a graph in which nothing is written twice. So the operator `in_buffer` only says where a tensor
is to live, and after those passes `write_in_place` turns it into a slice.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from hipfind.torch.compiled import ops
from hipfind.torch.compiled.editing import Builder
from hipfind.torch.compiled.nodes import arguments, base_of, value
from hipfind.torch.operations.forms import packed_strides

aten = torch.ops.aten


def _empty(parts: Sequence[Tensor], axis: int, _start: int, lengths: Sequence[int], *rest: int) -> Tensor:
    channels_last, _buffer = rest
    own = [*lengths[:axis], sum(part.shape[axis] for part in parts), *lengths[axis + 1 :]]
    return parts[0].new_empty_strided(own, packed_strides(lengths, bool(channels_last)))


def _copied(parts: Sequence[Tensor], axis: int, *place: Any) -> Tensor:
    return _empty(parts, axis, *place).copy_(torch.cat(list(parts), axis))


_library = torch.library.Library("hipfind", "FRAGMENT")
_library.define(
    "in_buffer(Tensor[] parts, int axis, int start, int[] lengths, bool channels_last, int buffer) -> Tensor"
)
_library.impl("in_buffer", _copied, "CompositeExplicitAutograd")
torch.library.register_fake("hipfind::in_buffer", _empty, lib=_library)
in_buffer = torch.ops.hipfind.in_buffer.default
"""The concatenation of the parts, with the strides of a buffer of these lengths, in which it lies from `start` on."""


class _Memory:
    """One buffer. It is made before its first part is written."""

    def __init__(self, first: Node) -> None:
        call = arguments(first)
        self._axis, self._lengths, self._like = call["axis"], call["lengths"], value(first)
        self._strides = packed_strides(self._lengths, call["channels_last"])
        self._node: Node | None = None
        self._written: set[int] = set()
        """The places on the axis that it holds so far."""
        self.slices: list[Node] = []

    def fill(self, placed: Node) -> None:
        """Writes those of the node's parts that are not there yet."""
        start = arguments(placed)["start"]
        for part in placed.args[0]:
            length = value(part).shape[self._axis]
            if start not in self._written:
                self._written.update(range(start, start + length))
                self._write(part, start, length, placed)
            start += length

    def slice(self, reader: Node, start: int, length: int) -> Node:
        """Each reader gets a view of its own, so that the graph's order shows which writes it must see."""
        if self._node is None or reader < self._node:
            self._allocate(reader)
        self.slices.append(Builder(reader)(aten.slice.Tensor, self._node, self._axis, start, start + length, 1))
        return self.slices[-1]

    def length_of(self, placed: Node) -> int:
        return int(value(placed).shape[self._axis])

    def is_all(self, placed: Node) -> bool:
        return bool(self.length_of(placed) == self._lengths[self._axis])

    def _allocate(self, before: Node) -> None:
        if self._node is None:
            options = {"dtype": self._like.dtype, "device": self._like.device}
            self._node = Builder(before)(aten.empty_strided.default, self._lengths, list(self._strides), **options)
        before.prepend(self._node)

    def _write(self, part: Node, start: int, length: int, placed: Node) -> None:
        layer = part.args[0] if part.target is operator.getitem and part.args[1] == 0 else part
        is_its_only_result = list(part.users) == [placed] and len(layer.users) == 1 and len(placed.args[0]) == 1
        if layer.target not in ops.INTO or not is_its_only_result:
            Builder(placed)(aten.copy_.default, self.slice(placed, start, length), part)
            return
        Builder(layer)(ops.INTO[layer.target], self.slice(layer, start, length), *layer.args)


def write_in_place(graph: Graph) -> set[Node]:
    """Returns the slices that our layers read and write. Each has one user."""
    placements = graph.find_nodes(op="call_function", target=in_buffer)
    if not placements:
        return set()
    memories: dict[int, _Memory] = {}
    memory_of = {it: memories.setdefault(arguments(it)["buffer"], _Memory(it)) for it in placements}
    for placed in placements:
        memory_of[placed].fill(placed)
    _copy_shared_outputs(graph, memory_of)
    for placed in reversed(placements):
        memory = memory_of[placed]
        for user in list(placed.users):
            user.replace_input_with(placed, memory.slice(user, arguments(placed)["start"], memory.length_of(placed)))
        graph.erase_node(placed)
    graph.eliminate_dead_code()
    for node in graph.nodes:
        if node.target in ops.BINDINGS:
            node.meta["eager_input_vals"] = map_arg((node.args, node.kwargs), value)
    slices = (each for memory in memories.values() for each in memory.slices)
    return {each for each in slices if any(user.target in ops.BINDINGS for user in each.users)}


def _copy_shared_outputs(graph: Graph, memory_of: dict[Node, _Memory]) -> None:
    """The caller may get a whole buffer once. Inductor takes `in_buffer` for a new tensor, and drops copies of it."""
    given_away: set[_Memory] = set()
    for placed in dict.fromkeys(map(base_of, graph.output_node().all_input_nodes)):
        if (memory := memory_of.get(placed)) is None:
            continue
        if memory.is_all(placed) and memory not in given_away:
            given_away.add(memory)
            continue
        users = [user for user in placed.users if user.op == "output" or base_of(user) is placed]
        copy = Builder(placed.next, like=placed)(aten.clone.default, placed)
        for user in users:
            user.replace_input_with(placed, copy)
