"""A fused problem's steps through PyTorch, around the operation's own function."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from hipfind.solvers.common.baseline import Peer, narrowed
from hipfind.solvers.steps.element_wise import Bias, Scale
from hipfind.solvers.steps.problem import FusedProblem, summing_step
from hipfind.solvers.steps.step import PREFIXES, Given, StepList

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""From x, w and a bias, if there is one."""


def forward_peer(problem: FusedProblem, tensors: Mapping[str, Tensor], product: Product, as_rows: bool = False) -> Peer:
    """With `as_rows` the channels are the last axis, and the steps see the tensors as matrices."""
    inputs = {name: tensors[name] for name, operand in problem.operands.items() if operand.access == "in"}
    for name, steps in problem.step_lists.items():
        for step in steps:
            for own, filling in step.distributions(wide=False).items():
                inputs[PREFIXES[name] + own].uniform_(filling.low, filling.high)
            for own in step.terms if isinstance(step, Scale | Bias) else ():
                inputs[PREFIXES[name] + own] = narrowed(inputs[PREFIXES[name] + own], inputs["x"].dtype)

    def forward(x: Tensor, w: Tensor, **named: Tensor) -> dict[str, Tensor]:
        adds_bias = bool(problem.stores) and isinstance(problem.stores[0], Bias)
        loaded = _through(problem, problem.loads, PREFIXES["loads"], x, named, as_rows)[0]
        y = product(loaded, w, named["bias"] if adds_bias else None)
        y, sums = _through(problem, problem.stores[adds_bias:], PREFIXES["stores"], y, named, as_rows)
        return {"y": y, **sums}

    return Peer(forward, inputs)


def backward_data_peer(problem: FusedProblem, tensors: Mapping[str, Tensor], gradient: Callable[..., Tensor]) -> Peer:
    """`gradient` takes dy, w, and dx for its shape and layout alone."""

    def backward_data(dy: Tensor, w: Tensor, dx: Tensor, **named: Tensor) -> dict[str, Tensor]:
        dx, sums = _through(problem, problem.stores, PREFIXES["stores"], gradient(dy, w, dx), named, as_rows=False)
        return {"dx": dx, **sums}

    read = (name for name, operand in problem.operands.items() if operand.access == "in")
    return Peer(backward_data, {name: tensors[name] for name in (*read, "dx")})


def _through(
    problem: FusedProblem, steps: StepList, prefix: str, value: Tensor, named: Mapping[str, Tensor], as_rows: bool
) -> tuple[Tensor, dict[str, Tensor]]:
    """The result of the steps, and the other tensors that they write."""

    def seen(tensor: Tensor) -> Tensor:
        return tensor.reshape(-1, tensor.shape[-1]) if as_rows else tensor

    given: dict[str, Any] = {own: problem.scalars[prefix + own] for step in steps for own in step.scalars}
    image = [1] * (0 if as_rows else value.dim() - 2)
    for own, term in (pair for step in steps for pair in step.terms.items() if pair[1].access == "in"):
        tensor = named[prefix + own]
        given[own] = seen(tensor) if term.per == "element" else tensor.view(*tensor.shape, *image)
    value, summing = _applied(steps, seen(value), given) if steps else value, summing_step(steps)
    return value, summing.pytorch_outputs(value, given) if summing else {}


def _applied(steps: StepList, value: Tensor, given: Given) -> Tensor:
    if [type(step) for step in steps[:2]] == [Scale, Bias]:  # PyTorch has one kernel for the two
        value, steps = torch.addcmul(given["bias"], value, given["scale"]), steps[2:]
    for step in steps:
        value = step.pytorch(value, given)
    return value
