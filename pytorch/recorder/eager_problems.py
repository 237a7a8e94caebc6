"""The problems that eager mode makes of a call of an aten operator."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hipfind.client.problems import Json
from hipfind.solvers.parse import parse_problem
from hipfind.torch import sites
from hipfind.torch.eager.overrides import OVERRIDES

_LAYERS = re.compile(r".*(conv(?!ert)|pool|_norm).*")
_FORWARDED = {"sum": "sum.dim_IntList", "mean": "mean.dim"}
"""PyTorch's kernels for these call those."""


class CallProblems(NamedTuple):
    problems: list[Json]
    left_out: list[str]
    """The reasons, for a layer or a part of one that has no problem."""


def is_of_interest(op: Any) -> bool:
    return op.namespace == "aten" and bool(_name(op) in OVERRIDES or _LAYERS.fullmatch(op.overloadpacket.__name__))


def problems_of_call(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CallProblems:
    """Nothing is launched, so fake tensors serve."""
    read = CallProblems([], [])
    if _name(op) not in OVERRIDES:
        return CallProblems([], ["hipfind has no such operation"])

    def hear(describe: sites.Describe, options: tuple[Any, ...], tensors: dict[str, Any]) -> None:
        try:
            problem = describe(*options, **tensors).problem
            reason = parse_problem(problem).unsupported()
        except sites.NO_PROBLEM as error:
            reason = str(error)
        if reason:
            read.left_out.append(reason)
        else:
            read.problems.append(problem)

    token = sites.listener.set(hear)
    try:
        OVERRIDES[_name(op)](None, *args, **kwargs)
    finally:
        sites.listener.reset(token)
    if not any(read) and _LAYERS.fullmatch(op.overloadpacket.__name__):
        read.left_out.append("eager mode leaves this form of it to PyTorch")
    return read


def _name(op: Any) -> str:
    name = str(op.name().removeprefix("aten::"))
    return _FORWARDED.get(name, name)
