"""Which tensors Inductor writes to memory, and which it computes inside the kernel that reads them.

A step or a layer of ours saves a pass over memory only where Inductor would have made one.
"""

from __future__ import annotations

from collections.abc import Iterator

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from hipfind.torch.compiled.nodes import base_of, is_view, name_of, value

_LIBRARY_CALLS = ("convolution", "mm", "addmm", "bmm", "baddbmm")


def needs_memory(node: Node) -> bool:
    """Whether its inputs and its result are in memory, since Inductor fuses nothing into it."""
    return node.op != "call_function" or name_of(node) in _LIBRARY_CALLS or "attention" in name_of(node)


def is_free(node: Node) -> bool:
    """Whether it moves no element: a view, or what Inductor drops, such as the copy that is left of a dropout."""
    if name_of(node) == "clone":
        return bool(statically_known_true(sym_eq(value(node).stride(), value(node.args[0]).stride())))
    return not any(node.args[1]) if name_of(node) == "constant_pad_nd" else is_view(node)


def source_of(node: Node) -> Node:
    """The node that computes its elements."""
    while is_free(node := base_of(node)):
        node = node.args[0]
    return node


def final_readers(node: Node) -> Iterator[Node]:
    """Those that read its elements, through any views. A gradient's operator runs in another pass."""
    for user in node.users:
        if is_free(user):
            yield from final_readers(user)
        elif not (name_of(user).startswith("sym_") or name_of(user).endswith("backward")):
            yield user
