"""The problems that eager mode makes of a call of an aten operator."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from hipfind.kernels.errors import HipfindError
from hipfind.solvers.parse import parse_problem
from hipfind.torch.operations import EAGER_BINDINGS
from hipfind.torch.operations.binding import Json, TooSmallError
from hipfind.torch.operations.flags import Flags
from hipfind.torch.settings import TorchSettings

_BINDINGS = {binding.name.removeprefix("aten::"): binding for binding in EAGER_BINDINGS}
_LAYERS = re.compile(r"(?!linalg).*(conv(?!ert)|pool|_norm).*")
_FORWARDED = {"sum": "sum.dim_IntList", "mean": "mean.dim"}
"""PyTorch's kernels for these call those."""


class CallProblems(NamedTuple):
    problems: list[Json]
    left_out: list[str]
    """The reasons, for a layer or a part of one that has no problem."""


def is_of_interest(op: Any) -> bool:
    return op.namespace == "aten" and bool(_name(op) in _BINDINGS or _LAYERS.fullmatch(op.overloadpacket.__name__))


def problems_of_call(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CallProblems:
    """Nothing is launched, so fake tensors serve."""
    if (binding := _BINDINGS.get(_name(op))) is None:
        return CallProblems([], ["hipfind has no such operation"])
    operator, _, overload = binding.name.partition(".")
    rest = torch._C._get_schema(operator, overload).arguments[len(args) :]
    arguments = [*args, *(kwargs.get(each.name, each.default_value) for each in rest)]
    is_gpu, settings = args[0].device.type != "cpu", TorchSettings.current()
    try:
        call = binding.read(arguments, binding.forms(arguments), is_gpu, Flags.now().allows_tf32(settings, is_gpu))
        problems = [part.to_json() for part in call.parts]
        reasons = [parse_problem(problem).unsupported() for problem in problems]
    except TooSmallError:
        return CallProblems([], [])
    except HipfindError as error:
        return CallProblems([], [str(error)])
    taken = [problem for problem, reason in zip(problems, reasons, strict=True) if not reason]
    return CallProblems(taken, list(filter(None, reasons)))


def _name(op: Any) -> str:
    name = str(op.name().removeprefix("aten::"))
    return _FORWARDED.get(name, name)
