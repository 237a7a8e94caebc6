"""The steps that turn each element into one. Their device code is in kernels/src/steps/element_wise.h.

Parsing a problem imports this module, so NumPy and PyTorch are imported only where a method needs them.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from hipfind.kernels.dtypes import DType
from hipfind.solvers.common.activation import ACTIVATIONS, Activation, activation_scalars
from hipfind.solvers.common.baseline import activate
from hipfind.solvers.problem import ProblemError
from hipfind.solvers.spelling.values import shown
from hipfind.solvers.steps.step import FP32_ROUNDING, ElementWiseStep, Given, Term

if TYPE_CHECKING:
    import torch

    from hipfind.solvers.common.reference import Expected, Uniform


def _times(before: Expected, factor: Any, roundings: int = 2) -> Expected:
    values = before.values * factor
    error = roundings * FP32_ROUNDING * abs(values)
    return replace(before, values=values, tolerance=abs(factor) * before.tolerance + error)


def _plus(before: Expected, term: Any) -> Expected:
    error = 2 * FP32_ROUNDING * (abs(before.values) + abs(term))
    return replace(before, values=before.values + term, tolerance=before.tolerance + error)


@dataclass(frozen=True)
class Scale(ElementWiseStep):
    """Multiplies each channel by its `scale`."""

    name, lists, code = "scale", ("loads", "stores"), 1
    dtype: DType = DType.FP32

    @property
    def terms(self) -> Mapping[str, Term]:
        return {"scale": Term("channel", self.dtype)}

    def expected(self, before: Expected, given: Given, dtype: DType) -> Expected:
        return _times(before, given["scale"])

    def pytorch(self, value: torch.Tensor, given: Given) -> torch.Tensor:
        return value * given["scale"]


@dataclass(frozen=True)
class Bias(ElementWiseStep):
    """Adds to each channel its `bias`."""

    name, lists, code = "bias", ("loads", "stores"), 2
    dtype: DType = DType.FP32

    @property
    def terms(self) -> Mapping[str, Term]:
        return {"bias": Term("channel", self.dtype)}

    def expected(self, before: Expected, given: Given, dtype: DType) -> Expected:
        return _plus(before, given["bias"])

    def pytorch(self, value: torch.Tensor, given: Given) -> torch.Tensor:
        return value + given["bias"]


@dataclass(frozen=True)
class InferenceBatchnorm(ElementWiseStep):
    """A batchnorm on its running statistics. The kernel folds it, and a bias before it, into a scale and a bias."""

    name, lists, code = "batchnorm", ("loads", "stores"), 3
    dtype: DType = DType.FP32

    @property
    def terms(self) -> Mapping[str, Term]:
        return dict.fromkeys(("norm_scale", "norm_bias", "norm_mean", "norm_variance"), Term("channel", self.dtype))

    @property
    def scalars(self) -> Mapping[str, float]:
        return {"epsilon": 1e-5}

    def distributions(self, wide: bool) -> Mapping[str, Uniform]:
        from hipfind.solvers.common.reference import Uniform

        return {"norm_variance": Uniform(0, 1, doublings=4) if wide else Uniform(0.5, 1.5)}

    def expected(self, before: Expected, given: Given, dtype: DType) -> Expected:
        factor = given["norm_scale"] / (given["norm_variance"] + given["epsilon"]) ** 0.5
        # Folded, the value, the mean and a bias before them are each scaled apart, so their errors do not cancel.
        sizes = abs(before.values) + abs(given["norm_mean"]) + abs(given.get("bias", 0.0))
        centred = _plus(replace(before, tolerance=before.tolerance + 4 * FP32_ROUNDING * sizes), -given["norm_mean"])
        return _plus(_times(centred, factor, roundings=8), given["norm_bias"])

    def pytorch(self, value: torch.Tensor, given: Given) -> torch.Tensor:
        from torch.nn import functional

        mean, variance, scale, bias = (given[f"norm_{it}"].flatten() for it in ("mean", "variance", "scale", "bias"))
        return functional.batch_norm(value, mean, variance, scale, bias, eps=given["epsilon"])


@dataclass(frozen=True)
class Factor(ElementWiseStep):
    """Multiplies every element by the call's number `factor`."""

    name, lists, code = "factor", ("stores",), 4

    @property
    def scalars(self) -> Mapping[str, float]:
        return {"factor": 1.0}

    def expected(self, before: Expected, given: Given, dtype: DType) -> Expected:
        return _times(before, given["factor"])

    def pytorch(self, value: torch.Tensor, given: Given) -> torch.Tensor:
        return value * given["factor"]


@dataclass(frozen=True)
class Residual(ElementWiseStep):
    """Adds `residual`, which has the lengths, the strides and the type of the output."""

    name, lists, code = "residual", ("stores",), 5

    @property
    def terms(self) -> Mapping[str, Term]:
        return {"residual": Term("element")}

    def expected(self, before: Expected, given: Given, dtype: DType) -> Expected:
        return _plus(before, given["residual"])

    def pytorch(self, value: torch.Tensor, given: Given) -> torch.Tensor:
        return value + given["residual"]


@dataclass(frozen=True)
class Gate(ElementWiseStep):
    """Multiplies each channel of each image by its `gate`, as a squeeze-and-excitation does."""

    name, lists, code = "gate", ("loads",), 6

    @property
    def terms(self) -> Mapping[str, Term]:
        return {"gate": Term("image")}

    def expected(self, before: Expected, given: Given, dtype: DType) -> Expected:
        return _times(before, given["gate"])

    def pytorch(self, value: torch.Tensor, given: Given) -> torch.Tensor:
        return value * given["gate"]


@dataclass(frozen=True)
class Activate(ElementWiseStep):
    """An activation. It is spelt by that one's name."""

    name, lists, code = "activation", ("loads", "stores"), 7
    activation: Activation

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS[1:]:
            raise ProblemError(f"an activation is one of {', '.join(ACTIVATIONS[1:])}, not {shown(self.activation)}")

    @property
    def spelling(self) -> tuple[str, dict[str, Any]]:
        return self.activation, {}

    @property
    def scalars(self) -> Mapping[str, float]:
        return activation_scalars(self.activation)

    def expected(self, before: Expected, given: Given, dtype: DType) -> Expected:
        from hipfind.solvers.common.activation_reference import activated

        return activated(self.activation, before, dtype, given.get("slope", 0.0))

    def pytorch(self, value: torch.Tensor, given: Given) -> torch.Tensor:
        return activate(self.activation, value, given.get("slope", 0.0))
