"""What a solver passes to a kernel that includes steps/epilogue.h or steps/prologue.h. No steps need nothing."""

from __future__ import annotations

from typing import Any

from hipfind.kernels.build import BuildValue
from hipfind.kernels.dtypes import DType
from hipfind.kernels.invoker import Arg, ScalarArg
from hipfind.solvers.common.activation import ACTIVATIONS
from hipfind.solvers.plan import tensor_arg
from hipfind.solvers.steps.element_wise import Activate, Bias, InferenceBatchnorm, Scale
from hipfind.solvers.steps.gradients import Mask
from hipfind.solvers.steps.problem import FusedProblem, element_wise, step_of
from hipfind.solvers.steps.step import PREFIXES, StepList

_TENSORS = ("scale", "bias", "norm_scale", "norm_bias", "norm_mean", "norm_variance", "residual", "gate", "activated")
_SCALARS = ("epsilon", "factor", "slope")
"""Both in the order of STEP_PARAMETERS in steps/element_wise.h."""
_FLAGS = ("scale", "bias", "norm_scale", "residual", "gate", "activated", "factor", "slope")


def _names(steps: StepList) -> set[str]:
    return {name for step in element_wise(steps) for name in (*step.terms, *step.scalars)}


def list_params(steps: StepList, macro: str = "STORE") -> dict[str, BuildValue]:
    """The build parameters for a list's element-wise steps."""
    if not (own := element_wise(steps)):
        return {}
    vectors = (step_of(Scale, own), step_of(Bias, own), step_of(InferenceBatchnorm, own))
    activate, names = step_of(Activate, own) or step_of(Mask, own), _names(own)
    activation = ACTIVATIONS.index(activate.activation if activate else "none")
    types: list[Any] = [step.dtype if step else DType.FP32 for step in vectors]
    return {
        f"{macro}_STEPS": (*types, activation, *(step.code for step in own)),
        f"{macro}_FLAGS": tuple(name in names for name in _FLAGS),
    }


def list_args(steps: StepList, prefix: str = "") -> list[Arg]:
    """The arguments for a list's element-wise steps."""
    names = _names(steps)
    tensors = [tensor_arg(prefix + name) for name in _TENSORS if name in names]
    return [*tensors, *(ScalarArg(dtype=DType.FP32, scalar=prefix + name) for name in _SCALARS if name in names)]


def epilogue_params(problem: FusedProblem) -> dict[str, BuildValue]:
    """The build parameters of a program that stores the output through `Epilogue`."""
    return list_params(problem.stores)


def epilogue_args(problem: FusedProblem) -> list[Arg]:
    """The arguments that stand for the kernel's EPILOGUE_PARAMETERS."""
    return list_args(problem.stores)


def prologue_params(problem: FusedProblem) -> dict[str, BuildValue]:
    """The build parameters of a program that reads x through `Prologue`."""
    return list_params(problem.loads, "LOAD")


def prologue_args(problem: FusedProblem) -> list[Arg]:
    """The arguments that stand for the kernel's PROLOGUE_PARAMETERS."""
    return list_args(problem.loads, PREFIXES["loads"])
