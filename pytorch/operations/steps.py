"""How an operator carries load steps and store steps: one text for both lists, and one list each for their tensors and
their numbers. Nothing here knows a step by name, but for a shortcut in PyTorch's own way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from hipfind.kernels.dtypes import DType
from hipfind.solvers.steps import Bias, Scale, StepList
from hipfind.solvers.steps.problem import summing_step
from hipfind.solvers.steps.spelling import STEP_LIST
from hipfind.solvers.steps.step import PREFIXES, ListName, Term
from hipfind.torch.operations.binding import Call, Number, Part
from hipfind.torch.operations.forms import Form, NoProblemError, type_name

PARAMETERS = "Tensor[] terms, float[] numbers, str steps"
"""In an operator's schema."""


@dataclass(frozen=True)
class CallSteps:
    loads: StepList = ()
    stores: StepList = ()

    @staticmethod
    @lru_cache(maxsize=1024)
    def read(text: str) -> CallSteps:
        return CallSteps(*(STEP_LIST.read(each) if each else () for each in text.split(";")))

    @property
    def text(self) -> str:
        return ";".join(map(STEP_LIST.as_text, (self.loads, self.stores)))

    @cached_property
    def terms(self) -> dict[str, Term]:
        """The tensors that the steps read, by their names in a problem and in the order of a call."""
        return {name: term for name, term in self._named("terms").items() if term.access == "in"}

    @cached_property
    def outputs(self) -> dict[str, Term]:
        """Those that they write, besides y."""
        return {name: term for name, term in self._named("terms").items() if term.access != "in"}

    @cached_property
    def scalars(self) -> list[str]:
        return list(self._named("scalars"))

    def named(self, terms: Sequence[Any], numbers: Sequence[Any]) -> dict[str, Any]:
        return dict(zip([*self.terms, *self.scalars], [*terms, *numbers], strict=True))

    def add_to(
        self, part: Part, call: Call, terms: Sequence[Form], numbers: Sequence[Number], sums: Form
    ) -> list[Form]:
        """Gives a product's part these steps and their operands. Returns the further outputs.

        `sums` is y, but with the lengths that the store steps are given.
        """
        if (len(terms), len(numbers)) != (len(self.terms), len(self.scalars)):
            raise NoProblemError("the steps have the wrong count of tensors or numbers")
        operands = {}
        for (name, term), form in zip(self.terms.items(), terms, strict=True):
            data = part.tensors["x"] if name.startswith(PREFIXES["loads"]) else sums
            if type_name(form.dtype) != (term.dtype or type_name(data.dtype)):
                raise NoProblemError(f"{name} has the wrong type")
            like = data if term.per == "element" else Form.packed(term_lengths(term, data.lengths), form.dtype)
            operands[name] = call.laid_out_like(form, like)
        outputs = {
            name: call.new(term_lengths(it, sums.lengths), term_type(it, sums.dtype))
            for name, it in self.outputs.items()
        }
        part.loads, part.stores = self.loads, self.stores
        part.operands = {**part.operands, **operands, **outputs}
        part.scalars = dict(zip(self.scalars, numbers, strict=True))
        return list(outputs.values())

    def in_pytorch(self, product: Any, x: Tensor, terms: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
        """y and the further outputs. `product` takes x after the load steps, and the first store step's bias."""
        named, stores = self.named(terms, numbers), self.stores
        adds_bias = bool(stores) and isinstance(stores[0], Bias) and named["bias"].dtype == x.dtype
        y = product(_through(self.loads, "loads", x, named), named["bias"] if adds_bias else None)
        return _stored(stores[adds_bias:], y, named)

    def stored_in_pytorch(self, sums: Tensor, terms: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
        """The same from the product's own result."""
        return _stored(self.stores, sums, self.named(terms, numbers))

    def _named(self, attribute: str) -> dict[str, Any]:
        lists: dict[ListName, StepList] = {"loads": self.loads, "stores": self.stores}
        steps = ((PREFIXES[name], step) for name, steps in lists.items() for step in steps)
        return {prefix + name: each for prefix, step in steps for name, each in getattr(step, attribute).items()}


def term_lengths(term: Term, data: Sequence[Any]) -> tuple[Any, ...]:
    """Of a tensor with a value for each channel, or for each image and channel."""
    return tuple(data[term.per == "channel" : 2])


def term_type(term: Term, data_type: torch.dtype) -> torch.dtype:
    return torch.float32 if term.dtype == DType.FP32 else data_type


def _stored(steps: StepList, sums: Tensor, named: dict[str, Any]) -> list[Tensor]:
    y, summing = _through(steps, "stores", sums, named), summing_step(steps)
    if not summing:
        return [y]
    return [y, *summing.pytorch_outputs(y.float(), _given_to((summing,), "stores", y, named)).values()]


def _given_to(steps: StepList, which: ListName, value: Tensor, named: dict[str, Any]) -> dict[str, Any]:
    """The steps' numbers and tensors, which broadcast against `value`."""
    prefix, image = PREFIXES[which], [1] * (value.dim() - 2)
    given = {name: named[prefix + name] for step in steps for name in step.scalars}
    for name, term in (pair for step in steps for pair in step.terms.items() if pair[1].access == "in"):
        tensor = named[prefix + name]
        given[name] = tensor if term.per == "element" else tensor.view(*tensor.shape, *image)
    return given


def _through(steps: StepList, which: ListName, value: Tensor, named: dict[str, Any]) -> Tensor:
    dtype, given = value.dtype, _given_to(steps, which, value, named)
    if [type(step) for step in steps[:2]] == [Scale, Bias]:  # one kernel, which writes no fp32 copy
        value, steps = torch.addcmul(given["bias"], value, given["scale"], out=torch.empty_like(value)), steps[2:]
    for step in steps:
        value = step.pytorch(value, given).to(dtype)
    return value
