"""Group norm in PyTorch, through the calls that `torch.nn.GroupNorm` and its gradient make."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from hipfind.solvers.common.baseline import Peer, activate, activation_gradient, narrowed
from hipfind.solvers.norm.problem import GroupnormProblem

aten = torch.ops.aten


def peer(problem: GroupnormProblem, tensors: Mapping[str, Tensor]) -> Peer:
    x, epsilon, slope = tensors["x"], problem.scalars["epsilon"], problem.scalars.get("slope", 0.0)
    sizes = (problem.samples, problem.channels, problem.positions, problem.groups)
    if problem.statistics_given:
        tensors["saved_inv_variance"].uniform_(0.5, 2.0)
    # PyTorch's GPU kernels want all of these in the type of x, and their data channels first.
    given = (name for name, (_, access) in problem.operands.items() if access == "in" and name not in problem.data)
    inputs = {name: narrowed(tensors[name], x.dtype) for name in given}

    def forward(x: Tensor, scale: Tensor, bias: Tensor, shift: Tensor | None = None) -> dict[str, Tensor]:
        x = x if shift is None else x + shift.view(*shift.shape, *[1] * (x.dim() - 2))
        return {
            "y": activate(problem.activation, torch.nn.functional.group_norm(x, sizes[3], scale, bias, epsilon), slope)
        }

    if not problem.dx:
        return Peer(forward, inputs | {"x": x})

    if not problem.saved:
        statistics = aten.native_group_norm(x.contiguous(), None, None, *sizes, epsilon)[1:]
        inputs |= dict(zip(("saved_mean", "saved_inv_variance"), statistics, strict=True))

    def activation_input(x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, inverse: Tensor) -> Tensor:
        normalised = (x.reshape(*mean.shape, -1).float() - mean[..., None]) * inverse[..., None]
        per_channel = normalised.view(*sizes[:3]) * scale[:, None] + bias[:, None]
        return per_channel.view(x.shape).to(x.dtype)

    def backward(x: Tensor, dy: Tensor, scale: Tensor, **kept: Tensor) -> dict[str, Tensor]:
        statistics = kept["saved_mean"], kept["saved_inv_variance"]
        if problem.is_fused:  # eager autograd has kept the activation's input, and torch.compile works it out again
            is_kept = not torch.compiler.is_compiling()
            before = kept["before"] if is_kept else activation_input(x, scale, kept["bias"], *statistics)
            dy = activation_gradient(problem.activation, dy, before, slope)
        gradients = aten.native_group_norm_backward(dy.contiguous(), x, *statistics, scale, *sizes, [True] * 3)
        return dict(zip(("dx", "dscale", "dbias"), gradients, strict=True))

    inputs |= {"x": x.contiguous(), "dy": tensors["dy"]}
    if problem.is_fused:
        names = ("x", "scale", "bias", "saved_mean", "saved_inv_variance")
        inputs["before"] = activation_input(*(inputs[name] for name in names))
    return Peer(backward, inputs)
