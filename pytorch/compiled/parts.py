"""Reading a traced graph's concatenations, and the slices that `chunk`, `split` or an index cut from a tensor."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from hipfind.torch.compiled.nodes import arguments, name_of, origin, value


class Piece(NamedTuple):
    """So much of a tensor along one axis, and all of it along the others."""

    whole: Node
    axis: int
    start: int
    length: int


def piece_of(node: Node) -> Piece | None:
    """None unless the node is such a view, and of fixed lengths."""
    is_split = node.target is operator.getitem and name_of(node.args[0]) in ("split", "split_with_sizes")
    if not is_split and node.target is not torch.ops.aten.slice.Tensor:
        return None
    cut = node.args[0] if is_split else node
    call = arguments(cut)
    if len(cut.all_input_nodes) > 1 or has_free_symbols(whole := value(call["self"])) or call.get("step", 1) != 1:
        return None
    axis = call["dim"] % whole.dim()
    if is_split:
        start = sum(int(earlier.shape[axis]) for earlier in value(cut)[: node.args[1]])
    else:
        start = range(whole.shape[axis])[call["start"] : call["end"]].start
    return Piece(origin(call["self"]), axis, start, int(value(node).shape[axis]))


def is_plain_cat(node: Node) -> bool:
    """Whether it joins several tensors of one type and of fixed lengths."""
    if name_of(node) != "cat" or len(node.args[0]) < 2:
        return False
    y, parts = value(node), [value(part) for part in node.args[0]]
    if any(part is None for part in parts) or has_free_symbols([y, *parts]):
        return False
    return all((it.dtype, it.device, it.dim()) == (y.dtype, y.device, y.dim()) and it.numel() for it in parts)


def axis_of(cat: Node) -> int:
    return int(arguments(cat)["dim"] % value(cat).dim())


def parts_of(cat: Node) -> Iterator[Node]:
    """A concatenation among them gives its own parts. All the pieces of a tensor, in order, give that tensor."""
    axis, given = axis_of(cat), list(map(origin, cat.args[0]))
    while given:
        part, count = _first_part(given, axis)
        yield from parts_of(part) if is_plain_cat(part) and axis_of(part) == axis else [part]
        del given[:count]


def _first_part(given: list[Node], axis: int) -> tuple[Node, int]:
    """And how many of the given tensors it stands for."""
    first, covered = piece_of(given[0]), 0
    for count, piece in enumerate(map(piece_of, given), 1):
        if not (first and piece) or (piece.whole, piece.axis, piece.start) != (first.whole, axis, covered):
            break
        covered += piece.length
        if covered == value(piece.whole).shape[axis]:
            return piece.whole, count
    return given[0], 1
