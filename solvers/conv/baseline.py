"""Convolution through PyTorch, which calls cuDNN or MIOpen."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from hipfind.solvers.common.baseline import Peer
from hipfind.solvers.conv.problem import ConvProblem


def peer(problem: ConvProblem, tensors: Mapping[str, Tensor]) -> Peer:
    options = (
        problem.strides,
        problem.pads,
        problem.dilations,
        problem.transposed,
        problem.output_pads,
        problem.groups,
    )

    def forward(x: Tensor, w: Tensor) -> dict[str, Tensor]:
        return {"y": torch.ops.aten.convolution(x, w, None, *options)}

    # Each backward also takes the tensor whose gradient it makes, for its shape and layout alone.
    def backward_data(dy: Tensor, dx: Tensor, w: Tensor) -> dict[str, Tensor]:
        return {"dx": torch.ops.aten.convolution_backward(dy, dx, w, None, *options, (True, False, False))[0]}

    def backward_weights(dy: Tensor, x: Tensor, dw: Tensor) -> dict[str, Tensor]:
        return {"dw": torch.ops.aten.convolution_backward(dy, x, dw, None, *options, (False, True, False))[1]}

    if problem.direction == "forward":
        return Peer(forward, {"x": tensors["x"], "w": tensors["w"]})
    return Peer(backward_data if problem.direction == "backward_data" else backward_weights, tensors)
