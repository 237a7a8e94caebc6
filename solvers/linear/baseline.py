"""A Linear layer through PyTorch, which calls cuBLAS, hipBLASLt or rocBLAS."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from hipfind.solvers.common.baseline import Peer, activate, narrowed
from hipfind.solvers.linear.problem import LinearProblem


def peer(problem: LinearProblem, tensors: Mapping[str, Tensor]) -> Peer:
    torch.backends.cuda.matmul.allow_tf32 = problem.math == "tf32"
    outputs, features = problem.w.lengths

    def forward(
        x: Tensor, w: Tensor, scale: Tensor | None = None, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> dict[str, Tensor]:
        y = functional.linear(x, w, bias if scale is None else None)
        if scale is not None:
            y = y * scale if bias is None else torch.addcmul(bias, y, scale)
        y = y if residual is None else y + residual
        return {"y": activate(problem.activation, y, problem.scalars.get("slope", 0.0))}

    def backward_data(dy: Tensor, w: Tensor) -> dict[str, Tensor]:
        return {"dx": dy @ w}

    def backward_weights(dy: Tensor, x: Tensor) -> dict[str, Tensor]:
        return {"dw": dy.reshape(-1, outputs).t() @ x.reshape(-1, features)}

    inputs = {name: tensors[name] for name, operand in problem.operands.items() if operand.access == "in"}
    inputs |= {name: narrowed(inputs[name], inputs["x"].dtype) for name in inputs.keys() & {"scale", "bias"}}
    if problem.direction == "forward":
        return Peer(forward, inputs)
    return Peer(backward_data if problem.direction == "backward_data" else backward_weights, inputs)
