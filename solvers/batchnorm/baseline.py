"""Batchnorm in PyTorch, through the calls that `torch.nn.BatchNorm2d` and its gradient make.

Those pick the vendor's library (cuDNN, MIOpen) where PyTorch would, and torch.compile replaces them with its own.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from hipfind.solvers.batchnorm.problem import BatchnormProblem
from hipfind.solvers.common.baseline import Peer

aten = torch.ops.aten


def peer(problem: BatchnormProblem, tensors: Mapping[str, Tensor]) -> Peer:
    epsilon, factor = problem.scalars["epsilon"], problem.scalars.get("average_factor", 0.0)
    inputs = {name: tensors[name] for name, (_, access) in problem.operands.items() if access != "out"}
    for name in inputs.keys() & {"variance", "running_variance", "saved_inv_variance"}:
        inputs[name].uniform_(0.5, 2.0)
    if problem.direction == "inference" and problem.saved:
        inputs |= {"mean": inputs.pop("saved_mean"), "variance": inputs.pop("saved_inv_variance") ** -2 - epsilon}
    if not problem.spatial:  # every activation is a channel
        inputs = {name: each.flatten(1) if name in problem.data else each.flatten() for name, each in inputs.items()}
    outputs = {name for name, (_, access) in problem.operands.items() if access != "in"}

    def infer(x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> dict[str, Tensor]:
        return {"y": torch.nn.functional.batch_norm(x, mean, variance, scale, bias, False, 0.0, epsilon)}

    def train(
        x: Tensor,
        scale: Tensor,
        bias: Tensor,
        running_mean: Tensor | None = None,
        running_variance: Tensor | None = None,
    ) -> dict[str, Tensor]:
        running = (running_mean, running_variance)
        forward = torch.native_batch_norm if torch.compiler.is_compiling() else _vendor_or_native
        y, mean, inverse = forward(x, scale, bias, *running, True, factor, epsilon)
        names = ("y", "saved_mean", "saved_inv_variance", "running_mean", "running_variance")
        return {name: each for name, each in zip(names, (y, mean, inverse, *running), strict=True) if name in outputs}

    if problem.direction != "backward":
        return Peer(infer if problem.statistics_given else train, inputs)

    scale = inputs["scale"]
    *_, reserve, library = torch._batch_norm_impl_index(inputs["x"], scale, scale, None, None, True, 0.0, epsilon, True)

    def backward(
        x: Tensor, dy: Tensor, scale: Tensor, saved_mean: Tensor | None = None, saved_inv_variance: Tensor | None = None
    ) -> dict[str, Tensor]:
        saved = (saved_mean, saved_inv_variance)
        if saved_mean is None:
            saved = torch.native_batch_norm(x, scale, None, None, None, True, 0.0, epsilon)[1:]
        options = (None, None, *saved, True, epsilon, [True, True, True])
        if torch.compiler.is_compiling():
            gradients = aten.native_batch_norm_backward(dy, x, scale, *options)
        else:
            gradients = aten._batch_norm_impl_index_backward(library, x, dy, scale, *options, reserve)
        return dict(zip(("dx", "dscale", "dbias"), gradients, strict=True))

    return Peer(backward, inputs)


def _vendor_or_native(*args: Tensor | float | None) -> tuple[Tensor, ...]:
    return tuple(torch._batch_norm_impl_index(*args, True)[:3])
