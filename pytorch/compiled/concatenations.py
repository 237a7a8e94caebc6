"""Concatenations without a copy: which tensors live in slices of one buffer.

Our layers write their parts in place, and Inductor writes the others. A concatenation whose parts already lie side by
side in a buffer, as each of a DenseNet block's do, is a slice of that buffer. So are the pieces that a YOLO block cuts
from a part.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor
from torch._inductor import config
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node

from hipfind.kernels.errors import HipfindError
from hipfind.torch.compiled import ops
from hipfind.torch.compiled.buffers import in_buffer
from hipfind.torch.compiled.editing import Builder
from hipfind.torch.compiled.layouts import example, laid_out
from hipfind.torch.compiled.nodes import arguments, base_of, is_elementwise, name_of, origin, value
from hipfind.torch.compiled.offers import Offer, bytes_of, has_backward_pass
from hipfind.torch.compiled.parts import axis_of, is_plain_cat, parts_of, piece_of
from hipfind.torch.compiled.storing import final_readers, needs_memory, source_of
from hipfind.torch.operations.forms import Form, blank

_ALIGNMENT_BYTES = 16
_LAID_OUT = {*ops.CONVS, *ops.INTO}
"""The operations that name their layout."""


@dataclass(eq=False)
class _Buffer:
    axis: int
    parts: list[Node]
    channels_last: bool
    spans: dict[Node, range] = field(default_factory=dict)
    """For each concatenation in it, the numbers of its parts."""
    writers: dict[int, Offer] = field(default_factory=dict)
    """By their numbers, the parts that are written in place."""
    readers: list[Offer] = field(default_factory=list)
    """Those whose x is a slice of it with gaps."""

    @cached_property
    def starts(self) -> list[int]:
        """Of each part on the axis, and then the end of the last."""
        return [0, *accumulate(int(value(part).shape[self.axis]) for part in self.parts)]

    @property
    def lengths(self) -> list[int]:
        return [self.starts[-1] if at == self.axis else int(it) for at, it in enumerate(value(self.parts[0]).shape)]

    def slice(self, span: range) -> Tensor:
        """A meta tensor."""
        start, stop = self.starts[span.start], self.starts[span.stop]
        with unset_fake_temporarily():
            whole = blank(self.lengths, value(self.parts[0]).dtype, self.channels_last)
            return whole.narrow(self.axis, start, stop - start)

    def span_of(self, parts: list[Node]) -> range | None:
        first = self.parts.index(parts[0])
        return range(first, first + len(parts)) if self.parts[first : first + len(parts)] == parts else None

    def living(self) -> dict[Node, range]:
        """The traced nodes whose values are in it and nowhere else."""
        return {self.parts[number]: range(number, number + 1) for number in self.writers} | self.spans

    def holder_of(self, given: Node) -> Node:
        """The tensor that this one repeats, or of which it is a piece along the buffer's axis."""
        piece = piece_of(origin(given))
        return piece.whole if piece and piece.axis == self.axis else origin(given)

    def seen_by(self, given: Node, node: Node, where: Tensor) -> Tensor:
        """That of `where`, the node's slice, which a view of the node covers."""
        piece = piece_of(origin(given))
        if not piece or (piece.whole, piece.axis) != (node, self.axis):
            return where
        with unset_fake_temporarily():
            return where.narrow(self.axis, piece.start, piece.length)


class Concatenations:
    """A plan for a graph's concatenations. Making one gives each offer the slices that it then reads and writes.

    A graph with a backward pass has none, since what it saves for that pass must not be written again.
    """

    def __init__(self, traced: list[Node], offers: list[Offer], unsliced: Collection[Offer]) -> None:
        """The offers in `unsliced` take only tensors of their own."""
        self._traced, self._unsliced = set(traced), unsliced
        self._buffers: list[_Buffer] = []
        self._readers: dict[Node, list[tuple[Offer, Node]]] = {}
        """For each tensor in memory, the offers that read it, each with the view that it takes."""
        for offer in offers:
            offer.x_slice = offer.y_slice = None
        cats = [node for node in traced if is_plain_cat(node)]
        if not cats or has_backward_pass(traced):
            return
        self._writers = {end: it for it in offers if len(it.replacements) == 1 for end in it.replacements}
        self._layers = {offer.layer for offer in offers}
        for offer in offers:
            for given in map(_traced_input, offer.call.all_input_nodes):
                self._readers.setdefault(_traced_source(given), []).append((offer, given))
        for buffer in self._grouped(cats):
            self._place(buffer)
            if not self._pays(buffer):
                self._release(buffer)
            else:
                self._buffers.append(buffer)

    def holds(self, cat: Node) -> bool:
        return any(cat in buffer.spans for buffer in self._buffers)

    def share_buffers(self, offers: list[Offer], before: dict[Node, Tensor]) -> None:
        """Puts the plan into the graph, before the offers replace their layers. `before` is as for `propagate`."""
        placed: dict[Node, Node] = {}
        read = dict.fromkeys(origin(given) for readers in self._readers.values() for _, given in readers)
        pieces = [(node, piece) for node in read if (piece := piece_of(node)) and not self._escapes(piece.whole)]
        for number, buffer in enumerate(self._buffers):
            for old, span in buffer.living().items():
                parts = [placed.get(part, part) for part in buffer.parts[span.start : span.stop]]
                placed[old] = _put_in_buffer(old, parts, buffer, buffer.starts[span.start], number, before)
                for node, piece in pieces:
                    if piece.whole is old and piece.axis == buffer.axis:
                        _put_in_buffer(node, [node], buffer, buffer.starts[span.start] + piece.start, number, before)
        for offer in offers:
            if offer.x_slice is not None:
                offer.call.update_arg(0, origin(_traced_input(offer.call.args[0])))
            if residual := offer.sliced_residual:
                offer.call.replace_input_with(residual, origin(_traced_input(residual)))

    def _grouped(self, cats: list[Node]) -> Iterator[_Buffer]:
        """The last concatenation is the longest of those that grow, so it is the first to get a buffer."""
        home: dict[Node, _Buffer] = {}
        buffers = []
        for cat in reversed(cats):
            parts = list(parts_of(cat))
            buffer = home.get(parts[0])
            if buffer and buffer.axis == axis_of(cat) and (span := buffer.span_of(parts)):
                if not self._escapes(cat):
                    buffer.spans[cat] = span
                continue
            buffer = _Buffer(axis_of(cat), parts, self._is_channels_last(cat, parts), {cat: range(len(parts))})
            buffers.append(buffer)
            for part in parts:
                home.setdefault(part, buffer)
        yield from buffers

    def _is_channels_last(self, cat: Node, parts: list[Node]) -> bool:
        """As our layers round it work, or else as it was traced."""
        near = [*filter(None, map(self._writers.get, parts)), *(offer for offer, _ in self._readers.get(cat, []))]
        layouts = [arguments(offer.call).get("channels_last") for offer in near if offer.call.target in _LAID_OUT]
        return bool(layouts[0] if layouts else Form.of(example(value(cat))).suggests_channels_last)

    def _place(self, buffer: _Buffer) -> None:
        for number, part in enumerate(buffer.parts):
            writer, where = self._writers.get(part), buffer.slice(range(number, number + 1))
            if not writer or writer.y_slice is not None or self._escapes(part):
                continue
            if self._can_write(writer, buffer, where) and self._give_to_readers(part, buffer, where):
                buffer.writers[number], writer.y_slice = writer, where
        for cat, span in list(buffer.spans.items()):
            if not self._give_to_readers(cat, buffer, buffer.slice(span)):
                del buffer.spans[cat]

    def _release(self, buffer: _Buffer) -> None:
        for writer in buffer.writers.values():
            writer.y_slice = None
        for reader in buffer.readers:
            reader.x_slice = None

    def _can_write(self, offer: Offer, buffer: _Buffer, where: Tensor) -> bool:
        if offer in self._unsliced or offer.call.target not in ops.INTO or not _is_aligned(where):
            return False
        if (order := Form.of(where).order) is None:
            written = [buffer.parts[number] for number in buffer.writers]
            has_other_strides = offer.residual and buffer.holder_of(_traced_input(offer.residual)) not in written
            return not has_other_strides and _suits(offer, where, "y_slice")
        return order == Form.packed(where.shape, where.dtype, arguments(offer.call)["channels_last"]).order

    def _give_to_readers(self, node: Node, buffer: _Buffer, where: Tensor) -> bool:
        """False, with nothing changed, if one of them would need a copy of that slice."""
        readers = [(offer, given, buffer.seen_by(given, node, where)) for offer, given in self._readers.get(node, [])]
        if not all(_is_aligned(seen) for _, _, seen in readers):
            return False
        if Form.of(where).order is not None:
            return True
        if any(needs_memory(it) and it not in self._layers for it in final_readers(node) if it in self._traced):
            return False
        x_slices = {}
        for offer, given, seen in readers:
            if offer in self._unsliced or buffer.holder_of(given) is not node:
                return False
            for role in (it for it in offer.call.all_input_nodes if _traced_input(it) is given):
                if role is offer.call.args[0] and _suits(offer, seen, "x_slice"):
                    x_slices[offer] = seen
                elif role is not offer.residual or offer.replacements.keys().isdisjoint(buffer.parts):
                    return False  # a residual must have the strides of y, so y must go to the same buffer
        for offer, seen in x_slices.items():
            offer.x_slice = seen
        buffer.readers += x_slices
        return True

    def _escapes(self, node: Node) -> bool:
        """Whether anything could tell that it lies in a larger buffer, as the graph's caller can."""

        def tells(user: Node) -> bool:
            is_operator = isinstance(user.target, torch._ops.OpOverload)
            return not is_operator or "stride" in name_of(user) or "storage" in name_of(user)

        def users(of: Node) -> Iterator[Node]:
            for user in filter(self._traced.__contains__, of.users):
                is_its_view = base_of(user) is node and "stride" not in name_of(user)
                yield from users(user) if is_its_view else [user]

        return any(map(tells, users(node)))

    def _pays(self, buffer: _Buffer) -> bool:
        """Inductor copies nothing for a concatenation that it can compute inside the element-wise kernel after it."""

        def is_stored(cat: Node) -> bool:
            readers = [it for it in final_readers(cat) if it in self._traced and name_of(it) != "cat"]
            is_fused = all(is_elementwise(it.target) or "batch_norm" in name_of(it) for it in readers)
            has_many_parts = len(cat.args[0]) > config.max_pointwise_cat_inputs
            return cat in self._readers or not is_fused or has_many_parts

        used = {number for span in buffer.spans.values() for number in span}
        copied = sum(bytes_of(buffer.parts[number]) for number in used - buffer.writers.keys())
        return bool(buffer.spans) and (not copied or copied < sum(map(bytes_of, filter(is_stored, buffer.spans))))


def _put_in_buffer(
    old: Node, parts: list[Node], buffer: _Buffer, start: int, number: int, before: dict[Node, Tensor]
) -> Node:
    place = buffer.axis, start, buffer.lengths, buffer.channels_last, number
    new = Builder(old.next, like=old)(in_buffer, parts, *place)
    old.replace_all_uses_with(new, delete_user_cb=lambda user: user is not new)
    before[new] = before[old]
    return new


def _traced_input(given: Node) -> Node:
    return given.args[0] if given.target is laid_out else given


def _traced_source(given: Node) -> Node:
    """The node that computes what an offer reads, through the views and the copies that the offer has added."""
    while (source := source_of(given)).target is laid_out:
        given = source.args[0]
    return source


def _is_aligned(where: Tensor) -> bool:
    """Its start and its gaps, as the fastest kernels need them."""
    whole = Form.of(where).whole
    offsets = [where.storage_offset(), whole.lengths[1] * whole.strides[1] if whole else 0]
    return not any(offset * where.element_size() % _ALIGNMENT_BYTES for offset in offsets)


def _suits(offer: Offer, where: Tensor, role: str) -> bool:
    """Whether the offer works in the layout of this slice with gaps, and the tuner takes its problem with them."""
    from hipfind.solvers.families import Family  # most jobs leave the solvers to their tuner
    from hipfind.solvers.parse import parse_problem

    whole = Form.of(where).whole
    if not whole or offer.call.target not in (*ops.CONVS, ops.pool):
        return False
    if whole.order != Form.packed(whole.lengths, whole.dtype, arguments(offer.call)["channels_last"]).order:
        return False
    try:
        return Family.of(parse_problem(replace(offer, **{role: where}).part().to_json())) is not None
    except HipfindError:
        return False
