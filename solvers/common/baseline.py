"""Each operation as PyTorch computes it. An operation's `baseline` module has a function `peer(problem, tensors)`.

`tensors` holds every operand on the device, with its real strides. Inputs are uniform in [-1, 1) and integer ones are
zero. Where an input must be something else (a positive variance, the indices of a forward pass), `peer` overwrites it
in place, and hipfind's winner then reads the same values.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from hipfind.solvers.common.activation import Activation


@dataclass(frozen=True)
class Peer:
    run: Callable[..., Mapping[str, Tensor]]
    """What is timed and compiled. It takes `inputs` as keywords and returns the outputs by operand name, in any shape
    with the right element order. It may update an in-and-out operand in place. It must not wait for the device."""
    inputs: Mapping[str, Tensor]
    as_hipfind: Mapping[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    """For an output that PyTorch encodes differently, the untimed conversion to hipfind's form."""


def activate(activation: Activation, x: Tensor, slope: float = 0.0) -> Tensor:
    """PyTorch's own form of an activation."""
    from torch.nn import functional

    if activation == "none":
        return x
    if activation == "leaky_relu":
        return functional.leaky_relu(x, slope)
    if activation == "gelu_tanh":
        return functional.gelu(x, approximate="tanh")
    return getattr(functional, activation)(x)


def activation_gradient(activation: Activation, dy: Tensor, x: Tensor, slope: float = 0.0) -> Tensor:
    """What PyTorch's autograd runs for an activation whose input was x."""
    import torch

    aten = torch.ops.aten
    gradients: dict[str, Callable[[], Tensor]] = {
        "none": lambda: dy,
        "relu": lambda: aten.threshold_backward(dy, x, 0),
        "relu6": lambda: aten.hardtanh_backward(dy, x, 0, 6),
        "leaky_relu": lambda: aten.leaky_relu_backward(dy, x, slope, False),
        "silu": lambda: aten.silu_backward(dy, x),
        "gelu": lambda: aten.gelu_backward(dy, x),
        "gelu_tanh": lambda: aten.gelu_backward(dy, x, approximate="tanh"),
        "hardswish": lambda: aten.hardswish_backward(dy, x),
        "sigmoid": lambda: aten.sigmoid_backward(dy, x.sigmoid()),
    }
    return gradients[activation]()


def narrowed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy in the type in which a PyTorch model would hold it. The tensor itself is rounded to the same values."""
    copy = tensor.to(dtype)
    tensor.copy_(copy)
    return copy
