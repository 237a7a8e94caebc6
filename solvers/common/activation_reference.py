"""The activations and their derivatives in float64, for the references of fused problems."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from hipfind.kernels.dtypes import DType
from hipfind.solvers.common.activation import Activation
from hipfind.solvers.common.reference import Expected, Values

_erfc = np.vectorize(math.erfc, otypes=[np.float64])
_TANH_LINEAR = 2 * math.sqrt(2 / math.pi)
_TANH_CUBIC = 0.044715 * _TANH_LINEAR
_PIECEWISE_LINEAR = ("relu", "relu6", "leaky_relu")
_KINKED = (*_PIECEWISE_LINEAR, "hardswish")
_IS_OFF: dict[Activation, Callable[[Values], NDArray[np.bool_]]] = {
    "relu": lambda x: x <= 0,
    "relu6": lambda x: (x <= 0) | (x >= 6),
    "hardswish": lambda x: x <= -3,
}
_STEEPEST = 1.5
"""Hardswish's slope just below 3. No other activation is as steep."""
_KERNEL_ERROR = 2.0**-20
"""What the kernels' fast exponential and reciprocal may lose, relative to the larger of the input and the output."""
_QUICK_SILU_ERROR = 2.0**-17
"""The same for a SiLU that is rounded to 16 bits. Over all floats, an H200's was at most 2^-17.9 of the input off."""


def _logistic(x: Values) -> Values:
    return np.asarray(np.exp(-np.logaddexp(0.0, -x)))


def _gate(activation: Activation, x: Values, slope: float) -> tuple[Values | float, Values | float]:
    """Most activations are x times a gate. This gives the gate and its derivative."""
    match activation:
        case "leaky_relu":
            return np.where(x > 0, 1.0, slope), 0.0
        case "silu":
            return _logistic(x), _logistic(x) * _logistic(-x)
        case "gelu":
            return _erfc(-x / math.sqrt(2)) / 2, np.exp(-x * x / 2) / math.sqrt(2 * math.pi)
        case "gelu_tanh":
            inner = x * (_TANH_LINEAR + _TANH_CUBIC * x * x)
            return _logistic(inner), _logistic(inner) * _logistic(-inner) * (_TANH_LINEAR + 3 * _TANH_CUBIC * x * x)
        case "hardswish":
            return np.clip(x / 6 + 0.5, 0.0, 1.0), (np.abs(x) < 3) / 6
    return 1.0, 0.0


def value(activation: Activation, x: Values, slope: float = 0.0) -> Values:
    if activation in ("relu", "relu6"):
        return np.clip(x, 0.0, 6.0 if activation == "relu6" else np.inf)
    return _logistic(x) if activation == "sigmoid" else x * _gate(activation, x, slope)[0]


def derivative(activation: Activation, x: Values, slope: float = 0.0) -> Values:
    if activation in ("relu", "relu6"):
        return np.where(_IS_OFF[activation](x), 0.0, 1.0)
    if activation == "sigmoid":
        return _logistic(x) * _logistic(-x)
    gate, change = _gate(activation, x, slope)
    return gate + x * change


def activated(activation: Activation, before: Expected, dtype: DType, slope: float = 0.0) -> Expected:
    """The activation of expected values, with their tolerance carried through it. They will be rounded to `dtype`."""
    if activation == "none":
        return before
    values = value(activation, before.values, slope)
    share = _QUICK_SILU_ERROR if activation == "silu" and dtype.size == 2 else _KERNEL_ERROR
    own_error = share * np.maximum(np.abs(before.values), np.abs(values))
    carried = max(_STEEPEST, abs(slope)) * before.tolerance + own_error
    # An infinity has no tolerance to carry, but a later step needs one for the bound at which it has saturated.
    return Expected(values, np.where(np.isinf(before.values) & np.isfinite(values), share * np.abs(values), carried))


def gated(activation: Activation, before: Expected, dy: Values, slope: float = 0.0) -> Expected:
    """The gradient at the activation's input. Within its tolerance of a kink, either side's derivative is right."""
    x, reach = before.values, before.tolerance
    error = _KERNEL_ERROR * (1 + np.abs(x))
    if activation in _KINKED:
        error = error + np.abs(derivative(activation, x + reach, slope) - derivative(activation, x - reach, slope))
    if activation not in _PIECEWISE_LINEAR:
        error = error + reach  # no second derivative passes 1
    if is_off := _IS_OFF.get(activation):
        # PyTorch gives 0 there whatever dy is, where a product would make a NaN of an infinity.
        surely_off = is_off(x - reach) & is_off(x + reach)
        values = np.where(is_off(x), 0.0, dy) * derivative(activation, x, slope)
        return Expected(values, np.where(surely_off, 0.0, np.abs(dy)) * error)
    return Expected(dy * derivative(activation, x, slope), np.abs(dy) * error)
