"""Layer norm and RMS norm in PyTorch. It takes only the last axes, so others are moved there, as models do."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from hipfind.solvers.common.baseline import Peer, activate, activation_gradient, narrowed
from hipfind.solvers.norm.problem import RowNormProblem

aten = torch.ops.aten


def peer(problem: RowNormProblem, tensors: Mapping[str, Tensor]) -> Peer:
    epsilon, slope, dtype = problem.scalars["epsilon"], problem.scalars.get("slope", 0.0), tensors["x"].dtype
    shape, last = list(tensors["scale"].shape), tuple(range(-len(problem.axes), 0))
    if problem.statistics_given:
        tensors["saved_inv_variance"].uniform_(0.5, 2.0)
    # PyTorch's GPU kernels want the parameters in the type of x.
    inputs = {
        name: narrowed(tensors[name], dtype) if name in ("scale", "bias") else tensors[name].movedim(problem.axes, last)
        for name, (_, access) in problem.operands.items()
        if access == "in"
    }

    def moved_back(tensor: Tensor) -> Tensor:
        return tensor.movedim(last, problem.axes)

    def forward(
        x: Tensor, scale: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> dict[str, Tensor]:
        if problem.centres:
            y = torch.nn.functional.layer_norm(x, shape, scale, bias, epsilon)
        elif problem.clamped:
            y = torch.nn.functional.normalize(x, dim=last, eps=(epsilon * problem.count) ** 0.5)
            y = y * problem.count**0.5 * scale
        else:
            y = torch.nn.functional.rms_norm(x, shape, scale, epsilon)
        return {"y": moved_back(activate(problem.activation, y if residual is None else y + residual, slope))}

    if not problem.dx:
        return Peer(forward, inputs)

    if not problem.saved:
        x = inputs["x"].float()
        if problem.centres:
            x = x - inputs.setdefault("saved_mean", x.mean(last, keepdim=True))
        inputs["saved_inv_variance"] = (x.square().mean(last, keepdim=True) + epsilon).rsqrt()
    for name in inputs.keys() & {"saved_mean", "saved_inv_variance"}:
        inputs[name] = inputs[name].contiguous()

    def normalised(kept: Mapping[str, Tensor]) -> Tensor:
        return (kept["x"].float() - kept.get("saved_mean", 0.0)) * kept["saved_inv_variance"]

    def activation_input(kept: Mapping[str, Tensor]) -> Tensor:
        return (normalised(kept) * kept["scale"] + kept.get("bias", 0.0) + kept.get("residual", 0.0)).to(dtype)

    def gradients(dy: Tensor, kept: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        x, scale, inverse = kept["x"], kept["scale"], kept["saved_inv_variance"]
        if problem.centres:  # the bias gives only the form of dbias. On the cpu, fp32 statistics need fp32 parameters.
            scale = scale if x.is_cuda else scale.float()
            return tuple(
                aten.native_layer_norm_backward(dy, x, shape, kept["saved_mean"], inverse, scale, scale, [True] * 3)
            )
        if x.is_cuda and hasattr(aten, "_fused_rms_norm_backward"):
            return tuple(aten._fused_rms_norm_backward(dy, x, shape, inverse, scale, [True] * 2))
        unit, weighted = normalised(kept), dy.float() * scale
        dx = inverse * (weighted - unit * (weighted * unit).mean(last, keepdim=True))
        return dx.to(dtype), (dy * unit).reshape(-1, *shape).sum(0)

    def backward(dy: Tensor, **kept: Tensor) -> dict[str, Tensor]:
        if "before" in kept:  # autograd has kept it, but without a residual torch.compile works it out again
            before = kept["before"] if problem.residual or not torch.compiler.is_compiling() else activation_input(kept)
            dy = activation_gradient(problem.activation, dy, before, slope)
        dx, *parameters = gradients(dy, kept)
        results = {"dx": moved_back(dx), **dict(zip(("dscale", "dbias"), parameters, strict=False))}
        return results | ({"dresidual": moved_back(dy)} if problem.residual else {})

    if problem.activation != "none":
        inputs["before"] = activation_input(inputs)
    return Peer(backward, inputs)
