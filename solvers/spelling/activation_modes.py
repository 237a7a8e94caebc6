"""MIOpen's numbered activation modes, as the fused driver lines give them."""

from __future__ import annotations

from hipfind.solvers.common.activation import Activation
from hipfind.solvers.problem import ProblemError

_NAMES = (
    *("pass-through", "logistic", "tanh", "ReLU", "soft ReLU", "abs", "power"),
    *("clipped ReLU", "leaky ReLU", "ELU", "clamp"),
)
_MODES: dict[Activation, int] = {"none": 0, "sigmoid": 1, "relu": 3, "relu6": 7, "leaky_relu": 8}
_CLIPPED, _CLAMP, _CEILING = 7, 10, 6


def read_activation(mode: int, alpha: float, beta: float) -> Activation:
    """A leaky ReLU's slope is a scalar of the call, and so no part of the problem."""
    if not 0 <= mode < len(_NAMES):
        raise ProblemError(f"the activation mode must be from 0 to {len(_NAMES) - 1}, not {mode}")
    if mode in (_CLIPPED, _CLAMP):
        low, high = (0, alpha) if mode == _CLIPPED else (alpha, beta)
        if (low, high) != (0, _CEILING):
            raise ProblemError(f"the activation {_NAMES[mode]} is supported from 0 to 6 only, not {low:g} to {high:g}")
        return "relu6"
    for activation, its_mode in _MODES.items():
        if its_mode == mode:
            return activation
    supported = ", ".join(f"{number} ({_NAMES[number]})" for number in (*_MODES.values(), _CLAMP))
    raise ProblemError(f"the activation mode {mode} ({_NAMES[mode]}) is unsupported: those supported are {supported}")


def write_activation(activation: Activation) -> tuple[int | None, int | None]:
    """The mode, and the alpha that it needs, if any. The mode is None where MIOpen lacks the activation."""
    return _MODES.get(activation), _CEILING if activation == "relu6" else None
