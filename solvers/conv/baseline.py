"""Convolution through PyTorch, which calls cuDNN or MIOpen."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from hipfind.solvers.common.baseline import Peer, activate, narrowed
from hipfind.solvers.conv.problem import ConvProblem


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

    def forward(
        x: Tensor, w: Tensor, scale: Tensor | None = None, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> dict[str, Tensor]:
        y = torch.ops.aten.convolution(x, w, bias if scale is None else None, *options)
        if scale is not None:
            y = y * scale if bias is None else torch.addcmul(bias, y, scale)
        y = y if residual is None else y + residual
        return {"y": activate(problem.activation, y, problem.scalars.get("slope", 0.0))}

    # Each backward also takes the tensor whose gradient it makes, for its shape and layout alone.
    def backward_data(dy: Tensor, dx: Tensor, w: Tensor) -> dict[str, Tensor]:
        return {"dx": torch.ops.aten.convolution_backward(dy, dx, w, None, *options, (True, False, False))[0]}

    def backward_weights(dy: Tensor, x: Tensor, dw: Tensor) -> dict[str, Tensor]:
        return {"dw": torch.ops.aten.convolution_backward(dy, x, dw, None, *options, (False, True, False))[1]}

    if problem.direction == "forward":
        inputs = {name: tensor for name, tensor in tensors.items() if name != "y"}
        for name in inputs.keys() & {"scale", "bias"}:
            term = narrowed(tensors[name], tensors["x"].dtype)
            inputs[name] = term.view(-1, *[1] * (problem.x.rank - 2)) if problem.scale else term
        return Peer(forward, inputs)
    return Peer(backward_data if problem.direction == "backward_data" else backward_weights, tensors)
