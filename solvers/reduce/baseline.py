"""Reduction in PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from hipfind.solvers.common.baseline import Peer
from hipfind.solvers.reduce.problem import ReduceProblem
from hipfind.solvers.reduce.reference import ReduceReference

_OPS: dict[str, Callable[[Tensor, tuple[int, ...]], Tensor]] = {
    "add": torch.sum,
    "mul": lambda x, axes: _reduced_last(x, axes).prod(-1),
    "min": torch.amin,
    "max": torch.amax,
    "amax": lambda x, axes: torch.linalg.vector_norm(x, float("inf"), axes),
    "mean": torch.mean,
    "norm1": lambda x, axes: torch.linalg.vector_norm(x, 1, axes),
    "norm2": lambda x, axes: torch.linalg.vector_norm(x, 2, axes),
}


def _reduced_last(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The reduced axes as one last axis. It is a view wherever they are neighbours."""
    return x.movedim(axes, tuple(range(-len(axes), 0))).flatten(-len(axes))


def peer(problem: ReduceProblem, tensors: Mapping[str, Tensor]) -> Peer:
    op, axes, alpha, beta, indexed = problem.op, problem.axes, problem.alpha, problem.beta, problem.indices
    if op == "mul":
        spread = ReduceReference(problem).distribution("x")
        tensors["x"].uniform_(spread.low, spread.high)
    dtype = tensors["y"].dtype

    def run(x: Tensor, old: Tensor | None = None) -> dict[str, Tensor]:
        outputs = {}
        if indexed:
            rows = _reduced_last(x.abs() if op == "amax" else x, axes)
            y, outputs["indices"] = rows.min(-1) if op == "min" else rows.max(-1)
        else:
            y = _OPS[op](x, axes)
        y = y if alpha == 1 else alpha * y
        y = y if old is None else y + beta * old.view(y.shape)
        return {"y": y.to(dtype), **outputs}

    return Peer(run, {"x": tensors["x"]} | ({"old": tensors["y"].clone()} if beta else {}))
