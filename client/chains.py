"""Finding, in a graph of PyTorch's aten operators, the runs of nodes that make one fused problem."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from hipfind.client.problems import Json

BATCH_NORMS = {
    *(f"{maker}_batch_norm" for maker in ("native", "cudnn", "miopen")),
    *(f"_native_batch_norm_legit{kind}" for kind in ("", "_functional", "_no_training")),
}
NORM_BACKWARDS = {f"{kind}_norm_backward" for kind in ("native_batch", "cudnn_batch", "miopen_batch", "native_group")}
GRADIENTS = {
    "relu": "threshold_backward",
    "relu6": "hardtanh_backward",
    **{name: f"{name}_backward" for name in ("leaky_relu", "silu", "gelu", "hardswish", "sigmoid")},
    "gelu_tanh": "gelu_backward",
}
"""For each activation, the operator that autograd uses."""
CONV_OPTIONS = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
_ALIASES = ("alias", "detach", "clone")


@dataclass
class Chain:
    """A convolution or a norm, and the element-wise nodes after it that nothing else needs the inputs of."""

    first: Node
    last: Node
    """Its value is the chain's."""
    affine: list[tuple[str, Node]] = field(default_factory=list)
    """In order: `norm` with an inference batchnorm's node, or `mul` or `add` with a term for each channel."""
    residual: Node | None = None
    activation: str = "none"
    slope: float = 0.0
    backward: Node | None = None
    """The norm's backward node, if the activation's gradient is fused into it."""
    gradient: Node | None = None
    """That gradient's node. Its first argument is the fused backward problem's dy."""


def name_of(node: object) -> str:
    """The aten operator's name, without the mark of one that works in place."""
    target = getattr(node, "target", None)
    if not isinstance(target, torch._ops.OpOverload) or target.namespace != "aten":
        return ""
    return str(target.overloadpacket.__name__.removesuffix("_"))


def arguments(node: Node) -> Json:
    """By the names in the operator's schema, with its defaults."""
    parameters = node.target._schema.arguments
    given = {parameter.name: value for parameter, value in zip(parameters, node.args, strict=False)}
    return {parameter.name: parameter.default_value for parameter in parameters} | given | dict(node.kwargs)


def value(node: Node) -> Any:
    return node.meta.get("val")


def is_training(norm: Node) -> bool:
    return name_of(norm) == "native_group_norm" or bool(arguments(norm).get("training"))


def origin(node: Any) -> Any:
    """The node whose value this one only repeats."""
    while name_of(node) in _ALIASES:
        node = node.args[0]
    return node


def result(node: Node, index: int) -> Node | None:
    return next((user for user in node.users if user.target is operator.getitem and user.args[1] == index), None)


def find_chains(graph: Graph) -> list[Chain]:
    """One for every convolution and norm, but for the batchnorms that become part of a convolution's."""
    taken: set[Node] = set()
    chains = []
    for node in graph.nodes:
        if name_of(node) == "convolution":
            chains.append(_conv_chain(node, taken))
        elif name_of(node) in (*BATCH_NORMS, "native_group_norm") and node not in taken and (y := result(node, 0)):
            chains.append(_norm_chain(node, y, taken))
    return chains


def _conv_chain(conv: Node, taken: set[Node]) -> Chain:
    chain = Chain(conv, conv)
    while user := _only_user(chain.last, taken):
        name, source = name_of(user), origin(user.args[0]) if user.args else None
        if name in BATCH_NORMS and source is origin(chain.last) and (y := _inference_result(user)):
            chain.affine.append(("norm", user))
            chain.last = y
        elif name in ("mul", "add") and _is_per_channel(term := _other(user, chain.last), chain.last):
            chain.affine.append((name, term))
            chain.last = user
        elif _is_identity(user):
            chain.last = user
        else:
            break
        taken.add(user)
    _take_residual(chain, taken)
    _take_activation(chain, _only_user(chain.last, taken))
    return chain


def _norm_chain(norm: Node, y: Node, taken: set[Node]) -> Chain:
    chain = Chain(norm, y)
    if name_of(norm) != "native_group_norm":
        _take_residual(chain, taken)
    mean = result(norm, 1)
    backwards = [user for user in _users(mean) if name_of(user) in NORM_BACKWARDS] if mean else []
    # With a residual, the gradient is better left to the sum that makes dy, since the residual's branch needs it too.
    if len(backwards) == 1 and chain.residual is None:
        call = arguments(backwards[0])
        gradient = origin(call.get("grad_out", call.get("grad_output")))
        trial = Chain(norm, y, backward=backwards[0], gradient=gradient)
        if (
            _take_activation(trial, _only_user(y, {gradient}, ignored=True))
            and name_of(gradient) == GRADIENTS[trial.activation]
            and origin(gradient.args[1]) in (y, trial.last)
            and list(_users(gradient)) == backwards
        ):
            return trial
    _take_activation(chain, _only_user(chain.last, taken))
    return chain


def _take_residual(chain: Chain, taken: set[Node]) -> None:
    user = _only_user(chain.last, taken)
    if user and name_of(user) == "add" and _is_alike(residual := _other(user, chain.last), chain.last):
        chain.residual, chain.last = residual, user
        taken.add(user)
        while (user := _only_user(chain.last, taken)) and _is_identity(user):
            chain.last = user


def _take_activation(chain: Chain, node: Node | None) -> bool:
    if node is None or not (name := name_of(node)):
        return False
    call = arguments(node)
    if name == "hardtanh" and (call["min_val"], call["max_val"]) == (0, 6):
        name = "relu6"
    elif name == "gelu" and call["approximate"] == "tanh":
        name = "gelu_tanh"
    slope = call.get("negative_slope", 0.0)
    if name not in GRADIENTS or not isinstance(slope, int | float):
        return False
    chain.activation, chain.slope, chain.last = name, float(slope), node
    return True


def _users(node: Node) -> Iterator[Node]:
    """Those that read its elements, directly or through an alias."""
    for user in node.users:
        if name_of(user) in _ALIASES:
            yield from _users(user)
        elif not name_of(user).startswith("sym_"):
            yield user


def _only_user(node: Node, others: Collection[Node], ignored: bool = False) -> Node | None:
    """`others` are nodes that another chain has, or with `ignored`, nodes that do not count."""
    users = [user for user in _users(node) if not (ignored and user in others)]
    return users[0] if len(users) == 1 and users[0] not in others else None


def _other(node: Node, operand: Node) -> Any:
    """The other operand of a plain sum or product that has the shape and the type of this one."""
    rest = [arg for arg in node.args if origin(arg) is not origin(operand)]
    is_plain = len(node.args) == 2 and node.kwargs.get("alpha", 1) == 1 and _is_alike(node, operand)
    return rest[0] if is_plain and len(rest) == 1 else None


def _inference_result(norm: Node) -> Node | None:
    """y, if the norm uses its running statistics and no backward pass needs more of it."""
    y = result(norm, 0)
    return y if not is_training(norm) and all(user is y or not user.users for user in norm.users) else None


def _is_identity(node: Node) -> bool:
    return (
        name_of(node) in ("mul", "div") and not node.kwargs and type(node.args[1]) in (int, float) and node.args[1] == 1
    )


def _is_alike(node: Any, other: Node) -> bool:
    if not isinstance(node, Node) or not isinstance(tensor := value(node), torch.Tensor):
        return False
    like = value(other)
    is_same_kind = (tensor.dtype, tensor.device, tensor.dim()) == (like.dtype, like.device, like.dim())
    return is_same_kind and statically_known_true(sym_eq(tuple(tensor.shape), tuple(like.shape)))


def _is_per_channel(term: Any, of: Node) -> bool:
    if not isinstance(term, Node) or not isinstance(tensor := value(term), torch.Tensor):
        return False
    like = value(of)
    lengths = (1,) * (like.dim() - tensor.dim()) + tuple(tensor.shape)
    wanted = (1, like.shape[1], *[1] * (like.dim() - 2))
    return bool(tensor.device == like.device and statically_known_true(sym_eq(lengths, wanted)))
