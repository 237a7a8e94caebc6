"""Convolution through PyTorch, which calls cuDNN or MIOpen."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from hipfind.solvers.common.baseline import Peer
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.steps.baseline import forward_peer


def peer(problem: ConvProblem, tensors: Mapping[str, Tensor]) -> Peer:
    torch.backends.cudnn.allow_tf32 = problem.math == "tf32"
    options = (
        problem.strides,
        problem.pads,
        problem.dilations,
        problem.transposed,
        problem.output_pads,
        problem.groups,
    )

    # Each backward also takes the tensor whose gradient it makes, for its shape and layout alone.
    def backward_data(dy: Tensor, dx: Tensor, w: Tensor, residual: Tensor | None = None) -> dict[str, Tensor]:
        dx = torch.ops.aten.convolution_backward(dy, dx, w, None, *options, (True, False, False))[0]
        return {"dx": dx if residual is None else dx + residual}

    def backward_weights(dy: Tensor, x: Tensor, dw: Tensor) -> dict[str, Tensor]:
        return {"dw": torch.ops.aten.convolution_backward(dy, x, dw, None, *options, (False, True, False))[1]}

    if problem.direction == "forward":
        return forward_peer(problem, tensors, lambda x, w, bias: torch.ops.aten.convolution(x, w, bias, *options))
    return Peer(backward_data if problem.direction == "backward_data" else backward_weights, tensors)
