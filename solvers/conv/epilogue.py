"""What a solver passes to a kernel that includes conv/epilogue.h. For a bare problem, both parts are empty."""

from __future__ import annotations

from hipfind.kernels.build import BuildValue
from hipfind.kernels.dtypes import DType
from hipfind.kernels.invoker import Arg, ScalarArg
from hipfind.solvers.common.activation import ACTIVATIONS
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.plan import tensor_arg

_TENSORS = ("scale", "bias", "residual")


def epilogue_params(problem: ConvProblem) -> dict[str, BuildValue]:
    """The build parameters of a program that stores y."""
    if not problem.is_fused:
        return {}
    present = {f"WITH_{name.upper()}": name in problem.operands for name in _TENSORS}
    activation = {"ACTIVATION": ACTIVATIONS.index(problem.activation), "WITH_SLOPE": "slope" in problem.scalars}
    return {**present, **activation, "BIAS_T": problem.bias_type}


def epilogue_args(problem: ConvProblem) -> list[Arg]:
    """The arguments that stand for the kernel's EPILOGUE_PARAMETERS."""
    tensors = [tensor_arg(name) for name in _TENSORS if name in problem.operands]
    return [*tensors, *(ScalarArg(dtype=DType.FP32, scalar=name) for name in problem.scalars)]
