"""Pooling through PyTorch. It keeps a maximum's indices as 64-bit image positions, and is timed with those."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from hipfind.solvers.common.baseline import Peer
from hipfind.solvers.pooling.problem import PoolingProblem, output_sizes


def peer(problem: PoolingProblem, tensors: Mapping[str, Tensor]) -> Peer:
    if problem.adaptive:
        return _adaptive(problem, tensors)
    if _ceil_mode(problem):
        lengths = output_sizes(problem.x.lengths[2:], problem.window, problem.pads, problem.strides, "ceil")
        if problem.y.lengths[2:] != lengths or problem.mode == "avg_in":
            raise NotImplementedError(f"PyTorch's pooling has no padding mode {problem.pad_mode} for {problem.mode}")
    return (_maximum if problem.mode == "max" else _average)(problem, tensors)


def _ceil_mode(problem: PoolingProblem) -> bool:
    return problem.pad_mode != "default"


def _adaptive(problem: PoolingProblem, tensors: Mapping[str, Tensor]) -> Peer:
    outputs = problem.y.lengths[2:]
    name = f"adaptive_max_pool{len(outputs)}d" if problem.mode == "max" else f"_adaptive_avg_pool{len(outputs)}d"
    pool, gradient = getattr(torch.ops.aten, name), getattr(torch.ops.aten, f"{name}_backward")

    def forward(x: Tensor) -> dict[str, Tensor]:
        results = pool(x, outputs) if problem.mode == "max" else [pool(x, outputs)]
        return {name: each for name, each in zip(("y", "indices"), results, strict=False) if name in problem.operands}

    if problem.direction == "forward":
        return Peer(forward, {"x": tensors["x"]})
    inputs = {"dy": tensors["dy"], "x": torch.empty_like(tensors["dx"]).uniform_(-1, 1)}
    if problem.mode == "max":
        inputs["indices"] = pool(inputs["x"], outputs)[1]
        tensors["indices"].copy_(inputs["indices"])
    return Peer(lambda dy, x, **indices: {"dx": gradient(dy, x, *indices.values())}, inputs)


def _maximum(problem: PoolingProblem, tensors: Mapping[str, Tensor]) -> Peer:
    axes = len(problem.window)
    options = (problem.window, problem.strides, problem.pads, (1,) * axes, _ceil_mode(problem))
    plain, indexed, gradient = (
        getattr(torch.ops.aten, f"max_pool{axes}d{suffix}")
        for suffix in ("", "_with_indices", "_with_indices_backward")
    )

    def forward(x: Tensor) -> dict[str, Tensor]:
        if problem.index_type is None:
            return {"y": plain(x, *options)}
        return dict(zip(("y", "indices"), indexed(x, *options), strict=True))

    def backward(dy: Tensor, x: Tensor, indices: Tensor) -> dict[str, Tensor]:
        return {"dx": gradient(dy, x, *options, indices)}

    if problem.direction == "forward":
        return Peer(forward, {"x": tensors["x"]}, {"indices": lambda indices: _recoded(problem, indices)})
    x = torch.empty_like(tensors["dx"]).uniform_(-1, 1)
    indices = forward(x)["indices"]
    tensors["indices"].copy_(_recoded(problem, indices))
    return Peer(backward, {"dy": tensors["dy"], "x": x, "indices": indices})


def _recoded(problem: PoolingProblem, image_indices: Tensor) -> Tensor:
    if problem.index_mode == "image":
        return image_indices
    mask = torch.zeros_like(image_indices)
    for axis, position in enumerate(torch.unravel_index(image_indices, problem.x.lengths[2:])):
        outputs = torch.arange(problem.y.lengths[2 + axis], device=mask.device)
        starts = (outputs * problem.strides[axis] - problem.pads[axis]).view(-1, *[1] * (mask.dim() - 3 - axis))
        mask = mask * problem.window[axis] + position - starts
    return mask


def _average(problem: PoolingProblem, tensors: Mapping[str, Tensor]) -> Peer:
    name = f"avg_pool{len(problem.window)}d"
    average, gradient = getattr(torch.ops.aten, name), getattr(torch.ops.aten, f"{name}_backward")
    options = (problem.window, problem.strides, problem.pads, _ceil_mode(problem), problem.mode != "avg", None)
    if problem.direction == "forward":
        return Peer(lambda x: {"y": average(x, *options)}, {"x": tensors["x"]})

    def from_contiguous(_: Tensor) -> Tensor:
        """PyTorch's channels-last GPU kernel is wrong with padding (its issue 188344), so it gives the time only."""
        return gradient(tensors["dy"].contiguous(), tensors["dx"].contiguous(), *options)

    return Peer(lambda dy, dx: {"dx": gradient(dy, dx, *options)}, tensors, {"dx": from_contiguous})
