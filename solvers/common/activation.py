"""The activations that a fused problem may end with."""

from typing import Literal, get_args

Activation = Literal["none", "relu", "relu6", "leaky_relu", "silu", "gelu", "gelu_tanh", "hardswish", "sigmoid"]
ACTIVATIONS: tuple[Activation, ...] = get_args(Activation)
"""Kernels take an activation as its index here."""


def activation_scalars(activation: Activation) -> dict[str, float]:
    """The numbers that the activation takes with each call, with their defaults."""
    return {"slope": 0.01} if activation == "leaky_relu" else {}
