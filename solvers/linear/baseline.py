"""A Linear layer through PyTorch, which calls cuBLAS, hipBLASLt or rocBLAS."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from hipfind.solvers.common.baseline import Peer
from hipfind.solvers.linear.problem import LinearProblem
from hipfind.solvers.steps.baseline import forward_peer


def peer(problem: LinearProblem, tensors: Mapping[str, Tensor]) -> Peer:
    torch.backends.cuda.matmul.allow_tf32 = problem.math == "tf32"
    outputs, features = problem.w.lengths

    def backward_data(dy: Tensor, w: Tensor, residual: Tensor | None = None) -> dict[str, Tensor]:
        return {"dx": dy @ w if residual is None else dy @ w + residual}

    def backward_weights(dy: Tensor, x: Tensor) -> dict[str, Tensor]:
        return {"dw": dy.reshape(-1, outputs).t() @ x.reshape(-1, features)}

    if problem.direction == "forward":
        return forward_peer(problem, tensors, functional.linear, as_rows=True)
    inputs = {name: tensors[name] for name, operand in problem.operands.items() if operand.access == "in"}
    return Peer(backward_data if problem.direction == "backward_data" else backward_weights, inputs)
