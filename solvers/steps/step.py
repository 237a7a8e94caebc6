"""What a load step or a store step provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from hipfind.kernels.dtypes import DType
from hipfind.kernels.invoker import Access
from hipfind.kernels.tensor import Tensor

if TYPE_CHECKING:
    import torch

    from hipfind.solvers.common.reference import Expected, Uniform

ListName = Literal["loads", "stores"]
PREFIXES: Mapping[ListName, str] = {"loads": "x_", "stores": ""}
"""What a call puts before the names of a step's tensors and scalars."""
FP32_ROUNDING = 2.0**-24

Lengths = tuple[int, ...]
"""Images, channels, and then the axes of an image."""
Given = Mapping[str, Any]
"""A list's scalars and tensors, by their names in a step. The tensors broadcast against the step's input."""


class Term(NamedTuple):
    """A tensor of a step. It has a value for each channel, each image and channel, or each element."""

    per: Literal["channel", "image", "element"]
    dtype: DType | None = None
    """None for the type of the data."""
    access: Access = "in"

    def tensor(self, data: Tensor) -> Tensor:
        """Its form, in a list whose steps work on `data`."""
        if self.per == "element":
            return data
        return Tensor.packed(data.lengths[self.per == "channel" : 2], self.dtype or data.dtype)


@dataclass(frozen=True)
class FusedStep(ABC):
    """A subclass's fields are its options. Its spellings and its title follow from those and from its `name`."""

    name: ClassVar[str]
    lists: ClassVar[tuple[ListName, ...]]
    """The lists in which it may stand."""

    @property
    def spelling(self) -> tuple[str, dict[str, Any]]:
        """Its name, and the options that differ from their defaults."""
        options = {each.name: getattr(self, each.name) for each in fields(self)}
        return self.name, {each.name: options[each.name] for each in fields(self) if options[each.name] != each.default}

    @property
    def title(self) -> str:
        """For a report, such as `statistics per image`."""
        name, options = self.spelling
        said = (f"{option} {option_text(value)}" for option, value in options.items())
        return " ".join([name, *said]).replace("_", " ")

    @property
    def terms(self) -> Mapping[str, Term]:
        return {}

    @property
    def scalars(self) -> Mapping[str, float]:
        """The numbers that a call may pass, with their defaults."""
        return {}

    def lengths_after(self, lengths: Lengths) -> Lengths:
        """Those of its result. Raises ProblemError if it cannot take an input of these lengths."""
        return lengths

    def distributions(self, wide: bool) -> Mapping[str, Uniform]:
        """How verification fills the tensors that cannot take just any value. `wide` asks for hard data."""
        return {}

    @abstractmethod
    def pytorch(self, value: torch.Tensor, given: Given) -> torch.Tensor:
        """The step as a PyTorch model would compute it. The channels are the second axis."""


@dataclass(frozen=True)
class ElementWiseStep(FusedStep):
    """It turns each element into one of its result. Any other step ends its list."""

    code: ClassVar[int]
    """Its number in kernels/src/steps/element_wise.h."""

    @abstractmethod
    def expected(self, before: Expected, given: Given, dtype: DType) -> Expected:
        """Its float64 reference, with the tolerance carried through. The list's result is rounded to `dtype`."""


StepList = tuple[FusedStep, ...]
StepKinds = frozenset[tuple[ListName, type[FusedStep]]]
"""Kinds of steps, each with the list in which it stands."""


def option_text(value: object) -> str:
    """As a network config has it."""
    if isinstance(value, tuple):
        return "x".join(map(str, value))
    return str(int(value) if isinstance(value, bool) else value)
