"""Reading a traced graph of PyTorch's aten operators: what a node is, what it reads, and what reads it."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

_ALIASES = ("alias", "detach", "clone")
CAST = torch.ops.prims.convert_element_type.default


def name_of(node: object) -> str:
    """The aten operator's name, without the mark of one that works in place."""
    target = getattr(node, "target", None)
    if not isinstance(target, torch._ops.OpOverload) or target.namespace != "aten":
        return ""
    return str(target.overloadpacket.__name__.removesuffix("_"))


def arguments(node: Node) -> dict[str, Any]:
    """By the names in the operator's schema, with its defaults."""
    parameters = node.target._schema.arguments
    given = {parameter.name: value for parameter, value in zip(parameters, node.args, strict=False)}
    return {parameter.name: parameter.default_value for parameter in parameters} | given | dict(node.kwargs)


def value(node: Node) -> Any:
    return node.meta.get("val")


def origin(node: Any) -> Any:
    """The node whose value this one only repeats."""
    while name_of(node) in _ALIASES:
        node = node.args[0]
    return node


def is_elementwise(target: Any) -> bool:
    return target is CAST or torch.Tag.pointwise in getattr(target, "tags", ())


def mutates(node: Node) -> bool:
    """Whether it writes to one of its arguments."""
    return isinstance(node.target, torch._ops.OpOverload) and bool(node.target._schema.is_mutable)


def unwidened(node: Node) -> Node | None:
    """The 16-bit tensor of which this one is only a copy in fp32."""
    cast = origin(node)
    is_widened = cast.target is CAST and value(cast).dtype == torch.float32
    is_from_16_bits = is_widened and value(cast.args[0]).dtype in (torch.float16, torch.bfloat16)
    return origin(cast.args[0]) if is_from_16_bits else None


def narrowed(node: Node | None, like: Node) -> Node | None:
    """The cast of this tensor to the type of `like`, if nothing else reads it."""
    cast = node and only_user(node, ())
    return cast if cast and cast.target is CAST and value(cast).dtype == value(like).dtype else None


def result(node: Node, index: int) -> Node | None:
    return next((user for user in node.users if user.target is operator.getitem and user.args[1] == index), None)


def readers(node: Node) -> Iterator[Node]:
    """Those that read its elements, directly or through an alias."""
    for user in node.users:
        if name_of(user) in _ALIASES:
            yield from readers(user)
        elif not name_of(user).startswith("sym_"):
            yield user


def is_view(node: Node) -> bool:
    """Whether it shares the memory of its first argument."""
    source = node.args[0] if node.target is operator.getitem else node
    return bool(getattr(source.target, "is_view", False)) or name_of(source) == "_unsafe_view"


def base_of(node: Node) -> Node:
    """The node that owns a view's memory."""
    return base_of(node.args[0]) if is_view(node) else node


def only_user(node: Node, taken: Collection[Node]) -> Node | None:
    """None if there are several, or if another chain has taken it."""
    users = list(readers(node))
    return users[0] if len(users) == 1 and users[0] not in taken else None


def other_operand(node: Node, operand: Node) -> Any:
    """The other operand of a plain sum or product that has the shape and the type of this one."""
    rest = [arg for arg in node.args if origin(arg) is not origin(operand)]
    is_plain = len(node.args) == 2 and node.kwargs.get("alpha", 1) == 1 and is_alike(node, operand)
    return rest[0] if is_plain and len(rest) == 1 else None


def is_identity(node: Node) -> bool:
    return (
        name_of(node) in ("mul", "div") and not node.kwargs and type(node.args[1]) in (int, float) and node.args[1] == 1
    )


def is_alike(node: Any, other: Node) -> bool:
    if not isinstance(node, Node) or not isinstance(tensor := value(node), torch.Tensor):
        return False
    like = value(other)
    is_same_kind = (tensor.dtype, tensor.device, tensor.dim()) == (like.dtype, like.device, like.dim())
    return is_same_kind and statically_known_true(sym_eq(tuple(tensor.shape), tuple(like.shape)))


def has_lengths(term: Any, x: torch.Tensor, wanted: tuple[Any, ...]) -> bool:
    """Once it is broadcast against x."""
    if not isinstance(term, Node) or not isinstance(tensor := value(term), torch.Tensor) or tensor.dim() > x.dim():
        return False
    lengths = (1,) * (x.dim() - tensor.dim()) + tuple(tensor.shape)
    return bool(tensor.device == x.device and statically_known_true(sym_eq(lengths, wanted)))


def is_per_image_and_channel(term: Any, x: torch.Tensor) -> bool:
    """Whether it has x's type and axes, and one value for each image and channel."""
    lengths = (*x.shape[:2], *[1] * (x.dim() - 2))
    return has_lengths(term, x, lengths) and (value(term).dtype, value(term).dim()) == (x.dtype, x.dim())
