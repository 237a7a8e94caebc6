"""Batchnorm in PyTorch, through the calls that `torch.nn.BatchNorm2d` and its gradient make.

Those pick the vendor's library (cuDNN, MIOpen) where PyTorch would, and torch.compile replaces them with its own.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from hipfind.solvers.common.baseline import Peer, activate, activation_gradient
from hipfind.solvers.norm.problem import BatchnormProblem

aten = torch.ops.aten


def peer(problem: BatchnormProblem, tensors: Mapping[str, Tensor]) -> Peer:
    epsilon, factor = problem.scalars["epsilon"], problem.scalars.get("average_factor", 0.0)
    inputs = {name: tensors[name] for name, (_, access) in problem.operands.items() if access != "out"}
    for name in inputs.keys() & {"variance", "running_variance", "saved_inv_variance"}:
        inputs[name].uniform_(0.5, 2.0)
    if problem.direction == "inference" and problem.saved:
        inputs |= {"mean": inputs.pop("saved_mean"), "variance": inputs.pop("saved_inv_variance") ** -2 - epsilon}
    if not problem.spatial:  # every activation is a channel
        large = (*problem.data, "residual")
        inputs = {name: each.flatten(1) if name in large else each.flatten() for name, each in inputs.items()}
    outputs = {name for name, (_, access) in problem.operands.items() if access != "in"}
    slope = problem.scalars.get("slope", 0.0)

    def finish(y: Tensor, residual: Tensor | None) -> Tensor:
        return activate(problem.activation, y if residual is None else y + residual, slope)

    def infer(
        x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, residual: Tensor | None = None
    ) -> dict[str, Tensor]:
        return {
            "y": finish(torch.nn.functional.batch_norm(x, mean, variance, scale, bias, False, 0.0, epsilon), residual)
        }

    def train(
        x: Tensor,
        scale: Tensor,
        bias: Tensor,
        running_mean: Tensor | None = None,
        running_variance: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> dict[str, Tensor]:
        running = (running_mean, running_variance)
        forward = torch.native_batch_norm if torch.compiler.is_compiling() else _vendor_or_native
        y, mean, inverse = forward(x, scale, bias, *running, True, factor, epsilon)
        y = finish(y, residual)
        names = ("y", "saved_mean", "saved_inv_variance", "running_mean", "running_variance")
        return {name: each for name, each in zip(names, (y, mean, inverse, *running), strict=True) if name in outputs}

    if problem.direction != "backward":
        return Peer(infer if problem.statistics_given else train, inputs)

    scale = inputs["scale"]
    *_, reserve, library = torch._batch_norm_impl_index(inputs["x"], scale, scale, None, None, True, 0.0, epsilon, True)

    def activation_input(x: Tensor, saved: Sequence[Tensor], scale: Tensor, kept: Mapping[str, Tensor]) -> Tensor:
        mean, inverse, scale, bias = (each.view(-1, *[1] * (x.dim() - 2)) for each in (*saved, scale, kept["bias"]))
        return ((x - mean) * inverse * scale + bias + kept.get("residual", 0.0)).to(x.dtype)

    def statistics(x: Tensor, scale: Tensor, kept: Mapping[str, Tensor]) -> Sequence[Tensor]:
        if problem.saved:
            return kept["saved_mean"], kept["saved_inv_variance"]
        return tuple(torch.native_batch_norm(x, scale, None, None, None, True, 0.0, epsilon)[1:])

    if problem.activation != "none":
        inputs["before"] = activation_input(inputs["x"], statistics(inputs["x"], scale, inputs), scale, inputs)

    def backward(x: Tensor, dy: Tensor, scale: Tensor, **kept: Tensor) -> dict[str, Tensor]:
        saved = statistics(x, scale, kept)
        if "before" in kept:  # autograd has kept it, but without a residual torch.compile works it out again
            is_kept = problem.residual or not torch.compiler.is_compiling()
            before = kept["before"] if is_kept else activation_input(x, saved, scale, kept)
            dy = activation_gradient(problem.activation, dy, before, slope)
        options = (None, None, *saved, True, epsilon, [True, True, True])
        if torch.compiler.is_compiling():
            gradients = aten.native_batch_norm_backward(dy, x, scale, *options)
        else:
            gradients = aten._batch_norm_impl_index_backward(library, x, dy, scale, *options, reserve)
        return dict(zip(("dx", "dscale", "dbias"), gradients, strict=True)) | (
            {"dresidual": dy} if problem.residual else {}
        )

    return Peer(backward, inputs)


def _vendor_or_native(*args: Tensor | float | None) -> tuple[Tensor, ...]:
    return tuple(torch._batch_norm_impl_index(*args, True)[:3])
