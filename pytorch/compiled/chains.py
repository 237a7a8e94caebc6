"""A norm's chain: the shift before it, the residual and the activation after it, and that activation's gradient."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from hipfind.torch.compiled.nodes import (
    CAST,
    arguments,
    is_alike,
    is_identity,
    is_per_image_and_channel,
    name_of,
    narrowed,
    only_user,
    origin,
    other_operand,
    readers,
    result,
    unwidened,
    value,
)

BATCH_NORMS = {
    "native_batch_norm",
    *(f"_native_batch_norm_legit{kind}" for kind in ("", "_functional", "_no_training")),
}
"""Tracing turns cuDNN's and MIOpen's operators into these."""
NORM_BACKWARDS = {"native_batch_norm_backward", "native_group_norm_backward"}
ROW_NORM_BACKWARDS = {"native_layer_norm_backward", "_fused_rms_norm_backward"}
CONV_OPTIONS = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")


class Activation(NamedTuple):
    name: str = "none"
    slope: float = 0.0


class _Gradient(NamedTuple):
    """The operator that autograd uses for an activation, and which of the activation's tensors it may be given."""

    operator: str
    of_input: bool = True
    of_output: bool = False


_GRADIENTS = {
    "relu": _Gradient("threshold_backward", of_output=True),
    "relu6": _Gradient("hardtanh_backward", of_output=True),
    "leaky_relu": _Gradient("leaky_relu_backward", of_output=True),
    "silu": _Gradient("silu_backward"),
    "gelu": _Gradient("gelu_backward"),
    "gelu_tanh": _Gradient("gelu_backward"),
    "hardswish": _Gradient("hardswish_backward"),
    "sigmoid": _Gradient("sigmoid_backward", of_input=False, of_output=True),
}
ACTIVATION_OPERATORS = {*_GRADIENTS, "hardtanh"}


class Shifting(NamedTuple):
    """The terms of a sum before a group norm. The shift has a value for each image and channel."""

    x: Node
    shift: Node


@dataclass
class Chain:
    """A norm, and the element-wise nodes after it that nothing else needs the inputs of."""

    first: Node
    last: Node
    """Its value is the chain's."""
    residual: Node | None = None
    activation: Activation = Activation()  # noqa: RUF009
    backward: Node | None = None
    """The norm's backward node, if the activation's gradient is fused into it."""
    gradient: Node | None = None
    """That gradient's node. Its first argument is the fused backward problem's dy."""
    shifting: Shifting | None = None


def is_training(norm: Node) -> bool:
    return name_of(norm) == "native_group_norm" or bool(arguments(norm).get("training"))


def saved_statistics(backward: Node) -> list[Node]:
    """The mean, if the norm has one, and the inverse deviation that its backward node is given."""
    call = arguments(backward)
    return [call[name] for name in ("mean", "rstd", "save_mean", "save_invstd") if name in call]


def has_constant_scalars(norm: Node) -> bool:
    return not any(isinstance(arguments(norm).get(name), Node) for name in ("eps", "momentum", "group"))


def training_norm_chain(norm: Node, taken: set[Node]) -> Chain | None:
    """For a group norm, or a batchnorm in training. `taken` gets the nodes that no other layer may then have."""
    if name_of(norm) not in (*BATCH_NORMS, "native_group_norm") or not is_training(norm) or not (y := result(norm, 0)):
        return None
    x = unwidened(norm.args[0]) if name_of(norm) == "native_group_norm" else None
    return norm_chain(norm, (x and narrowed(y, like=x)) or y, taken)


def take_shift(chain: Chain, taken: set[Node]) -> None:
    """As a diffusion model adds its time embedding. In training the backward pass reads the sum too, so it stays."""
    total = origin(chain.first.args[0])
    if name_of(chain.first) != "native_group_norm" or name_of(total) != "add" or total in taken or total.kwargs:
        return
    for x, shift in (total.args, total.args[::-1]) if only_user(total, ()) is chain.first else ():
        if is_alike(x, total) and is_per_image_and_channel(shift, value(x)) and _is_aligned_shift(value(shift)):
            chain.shifting = Shifting(x, shift)
            taken.add(total)


def _is_aligned_shift(shift: Tensor) -> bool:
    """It is often a part of a larger tensor, and kernels take only those that start on a multiple of 16 bytes."""
    return bool(statically_known_true(shift.shape[1] * shift.element_size() % 16 == 0))


def norm_chain(norm: Node, y: Node, taken: set[Node]) -> Chain:
    chain = Chain(norm, y)
    if name_of(norm) != "native_group_norm":
        take_residual(chain, taken)
    # With a residual, the gradient is better left to the sum that makes dy, since the residual's branch needs it too.
    if chain.residual is None and (backward := _backward_of(norm)):
        dy = origin(arguments(backward)["grad_out"])
        gradient = (y.target is CAST and unwidened(dy)) or dy
        others = [user for user in readers(y) if user is not gradient]
        both_ways = Chain(norm, y, backward=backward, gradient=gradient)
        take_activation(both_ways, others[0] if len(others) == 1 else None)
        is_only_for_the_norm = only_user(dy, ()) is backward and only_user(gradient, ()) in (dy, backward)
        if _is_gradient_of(gradient, both_ways, y) and is_only_for_the_norm:
            return both_ways
    take_activation(chain, only_user(chain.last, taken))
    return chain


def _backward_of(norm: Node) -> Node | None:
    """The one backward node that has this norm's input, weight, groups and statistics."""
    saved = [result(norm, index) for index in ((1,) if name_of(norm) == "_fused_rms_norm" else (1, 2))]
    users = readers(saved[0]) if saved[0] else ()
    backwards = [user for user in users if name_of(user) in NORM_BACKWARDS | ROW_NORM_BACKWARDS]
    if len(backwards) != 1:
        return None
    forward, backward = arguments(norm), arguments(backwards[0])
    is_same_norm = all(origin(forward.get(name)) == origin(backward.get(name)) for name in ("input", "weight", "group"))
    return backwards[0] if is_same_norm and list(map(origin, saved_statistics(backwards[0]))) == saved else None


def _is_gradient_of(gradient: Node, chain: Chain, before: Node) -> bool:
    """Whether it is the gradient of the chain's activation, whose input is `before`.

    A custom autograd function can call the same operator with another threshold, slope or tensor.
    """
    wanted = _GRADIENTS.get(chain.activation.name)
    if not wanted or name_of(gradient) != wanted.operator:
        return False
    dy, given = gradient.args[0], origin(gradient.args[1])
    # After a negative slope, the output's sign no longer tells the input's.
    is_output = given is chain.last and wanted.of_output and chain.activation.slope >= 0
    is_input = given is before and wanted.of_input
    kind = activation_with(name_of(chain.last), arguments(gradient))
    return (is_input or is_output) and kind == chain.activation and is_alike(dy, before)


def take_residual(chain: Chain, taken: set[Node]) -> None:
    user = only_user(chain.last, taken)
    if user and name_of(user) == "add" and is_alike(residual := other_operand(user, chain.last), chain.last):
        chain.residual, chain.last = residual, user
        taken.add(user)
        while (user := only_user(chain.last, taken)) and is_identity(user):
            chain.last = user


def take_activation(chain: Chain, node: Node | None) -> None:
    if node and (activation := activation_of(node)):
        chain.activation, chain.last = activation, node


def activation_of(node: Node) -> Activation | None:
    return activation_with(name_of(node), arguments(node)) if name_of(node) in ACTIVATION_OPERATORS else None


def activation_with(name: str, call: dict[str, Any]) -> Activation | None:
    """The activation that an operator of this name is, with these arguments of its own or of its gradient's."""
    if name == "hardtanh" and (call["min_val"], call["max_val"]) == (0, 6):
        name = "relu6"
    elif name == "gelu" and call["approximate"] != "none":
        name = f"gelu_{call['approximate']}"
    slope = call.get("negative_slope", 0.0)
    if name not in _GRADIENTS or call.get("threshold", 0) != 0 or not isinstance(slope, int | float):
        return None
    return Activation(name, float(slope)) if math.isfinite(slope) else None
