"""A family's invoker: an invoker's JSON of format 3, in which any integer may be a formula of the sizes."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from hipfind.kernels.device import Device
from hipfind.kernels.formulas import Formulas, Trace, Traced
from hipfind.kernels.invoker import InvokerPlan
from hipfind.solvers.plan import Plan
from hipfind.solvers.problem import Problem

FORMAT = 3


class FamilyInvoker:
    def __init__(self, text: str) -> None:
        self.text = text
        self._fields = json.loads(text)
        self.formulas = Formulas(**self._fields.pop("formulas"))

    @classmethod
    def of(cls, trace: Trace, plan: Plan, problem: Problem, device: Device) -> FamilyInvoker:
        """From a problem whose sizes are the trace's inputs, and its plan."""
        fields = _fields(plan, problem, device)
        numbers: list[Any] = []
        _mapped(fields, numbers.append)
        formulas, places = trace.formulas(numbers)

        def written(place: int) -> Any:
            name, value, _ = formulas.steps[place - formulas.inputs] if place >= formulas.inputs else ("input", 0, 0)
            return value if name == "const" else {"at": place}

        results = map(written, places)
        fields = _mapped(fields, lambda _: next(results)) | {"formulas": formulas._asdict()}
        return cls(json.dumps(fields, separators=(",", ":")))

    @property
    def code_ids(self) -> list[str]:
        return list(dict.fromkeys(launch["code"] for launch in self._fields["launches"]))

    def fits(self, sizes: Sequence[int]) -> bool:
        return self.formulas.evaluate(sizes) is not None

    def grid_sides(self, sizes: Sequence[int]) -> list[int]:
        """The three of each launch in turn, at sizes that fit."""
        values = self.formulas.evaluate(sizes)
        assert values
        sides = (side for launch in self._fields["launches"] for side in launch["grid"])
        return [side if isinstance(side, int) else values[side["at"]] for side in sides]

    def at(self, sizes: Sequence[int]) -> InvokerPlan | None:
        """The invoker for one size, or None if that does not meet the conditions."""
        if (values := self.formulas.evaluate(sizes)) is None:
            return None
        fields = json.loads(self.text, object_hook=lambda each: values[each["at"]] if "at" in each else each)
        del fields["formulas"]
        return InvokerPlan.model_validate(fields | {"format": 1})


def _fields(plan: Plan, problem: Problem, device: Device) -> dict[str, Any]:
    """What `Plan.invoker` gives. That validates its integers, which traced ones cannot pass."""
    tensors = {
        name: {
            "lengths": tensor.lengths,
            "strides": tensor.strides,
            "dtype": tensor.dtype,
            "access": access,
            "alignment_bytes": max(int(plan.alignment_bytes), tensor.dtype.size),
        }
        for name, (tensor, access) in problem.operands.items()
    }
    launches = [
        {
            "code": step.program.code_id(device),
            "kernel": step.kernel,
            "grid": step.grid_xyz,
            "block": (step.threads, 1, 1),
            "lds_bytes": step.lds_bytes,
            "args": step.args,
            "prepares": step.prepares,
            "tensor_maps": step.tensor_maps,
        }
        for step in plan.steps
    ]
    return {
        "format": FORMAT,
        "backend": device.target.backend,
        "arch": device.target.arch,
        "tensors": tensors,
        "scalars": plan.scalars(problem),
        "workspace_bytes": plan.workspace_bytes,
        "launches": launches,
    }


def _mapped(value: Any, change: Callable[[Traced], Any]) -> Any:
    """The value as plain lists and dicts, with each traced integer changed."""
    if isinstance(value, Traced):
        return change(value)
    if isinstance(value, BaseModel | Mapping):
        return {name: _mapped(each, change) for name, each in dict(value).items()}
    if isinstance(value, tuple | list):
        return [_mapped(each, change) for each in value]
    return value
