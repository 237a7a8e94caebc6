"""Convolution through PyTorch, which calls cuDNN or MIOpen."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from hipfind.solvers.common.baseline import Peer
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.steps.baseline import backward_data_peer, forward_peer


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
    def backward_data(dy: Tensor, w: Tensor, dx: Tensor) -> Tensor:
        return torch.ops.aten.convolution_backward(dy, dx, w, None, *options, (True, False, False))[0]

    def backward_weights(dy: Tensor, x: Tensor, dw: Tensor) -> dict[str, Tensor]:
        return {"dw": torch.ops.aten.convolution_backward(dy, x, dw, None, *options, (False, True, False))[1]}

    if problem.direction == "forward":
        return forward_peer(problem, tensors, lambda x, w, bias: torch.ops.aten.convolution(x, w, bias, *options))
    if problem.direction == "backward_data":
        return backward_data_peer(problem, tensors, backward_data)
    return Peer(backward_weights, tensors)
