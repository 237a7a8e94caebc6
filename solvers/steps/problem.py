"""A problem that has a list of load steps and a list of store steps."""

from __future__ import annotations

from abc import ABCMeta, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from hipfind.kernels.dtypes import DType
from hipfind.kernels.tensor import Tensor
from hipfind.solvers.common.activation import Activation
from hipfind.solvers.problem import Operand, ProblemError
from hipfind.solvers.spelling.declared import DeclaredProblem, Written
from hipfind.solvers.steps.element_wise import Activate, Bias, InferenceBatchnorm, Residual, Scale
from hipfind.solvers.steps.gradients import Mask, NormSums
from hipfind.solvers.steps.reshaping import CombiningStep
from hipfind.solvers.steps.spelling import STEP_LIST
from hipfind.solvers.steps.statistics import SummingStep
from hipfind.solvers.steps.step import PREFIXES, ElementWiseStep, FusedStep, Lengths, ListName, StepKinds, StepList

Math = Literal["exact", "tf32"]
Kind = TypeVar("Kind", bound=FusedStep)


def step_of(kind: type[Kind], steps: StepList) -> Kind | None:
    """The step of that kind. A list has at most one."""
    return next((step for step in steps if isinstance(step, kind)), None)


def element_wise(steps: StepList) -> tuple[ElementWiseStep, ...]:
    """All but a step that ends the list."""
    return tuple(step for step in steps if isinstance(step, ElementWiseStep))


def combining_step(steps: StepList) -> CombiningStep | None:
    return steps[-1] if steps and isinstance(steps[-1], CombiningStep) else None


def summing_step(steps: StepList) -> SummingStep | None:
    return steps[-1] if steps and isinstance(steps[-1], SummingStep) else None


def lengths_after(steps: StepList, lengths: Lengths) -> Lengths:
    return steps[-1].lengths_after(lengths) if steps else lengths


@dataclass(frozen=True)
class ShortEpilogue:
    """The fields that spell the store steps of activation(scale * sum + bias + residual), or some of them."""

    scale: Annotated[bool, Written.WHEN_SET] = False
    bias: Annotated[bool, Written.WHEN_SET] = False
    residual: Annotated[bool, Written.WHEN_SET] = False
    activation: Annotated[Activation, Written.WHEN_SET] = "none"
    bias_type: Annotated[DType, Written.WHEN_SET] = DType.FP32

    @classmethod
    def among(cls, steps: StepList) -> ShortEpilogue:
        """Which of its steps a list has, in whatever order."""
        scale, bias, residual = (step_of(kind, steps) is not None for kind in (Scale, Bias, Residual))
        activate, added = step_of(Activate, steps), step_of(Bias, steps) or Bias()
        return cls(scale, bias, residual, activate.activation if activate else "none", added.dtype)

    @property
    def steps(self) -> StepList:
        if self.bias_type != DType.FP32 and not self.bias:
            raise ProblemError(f"bias_type {self.bias_type} needs a bias")
        steps = [Scale()] * self.scale + [Bias(self.bias_type)] * self.bias + [Residual()] * self.residual
        return (*steps,) if self.activation == "none" else (*steps, Activate(self.activation))


_SHORT_FIELDS = tuple(each.name for each in fields(ShortEpilogue))
_BOTH_SPELLINGS = f"give the store steps either as stores or by the fields {', '.join(_SHORT_FIELDS)}, not by both"


class _TakesShortFields(ABCMeta):
    """Lets a constructor, and so `dataclasses.replace`, take the fields of `ShortEpilogue` as JSON does."""

    def __call__(cls, *args: Any, **named: Any) -> Any:
        if changes := {name: named.pop(name) for name in _SHORT_FIELDS if name in named}:
            short = ShortEpilogue.among(stores := tuple(named.get("stores", ())))
            if short.steps != stores:
                raise ProblemError(_BOTH_SPELLINGS)
            named["stores"] = replace(short, **changes).steps
        return super().__call__(*args, **named)


@dataclass(frozen=True, kw_only=True)
class FusedProblem(DeclaredProblem, metaclass=_TakesShortFields):
    """A product whose input `x` passes through the `loads`, and whose fp32 sums pass through the `stores`.

    Each list computes in fp32, and rounds its result to the type of the data.
    """

    _shorthand: ClassVar[type | None] = ShortEpilogue
    _trailing: ClassVar[tuple[str, ...]] = (*_SHORT_FIELDS, "loads", "stores", "math")
    _backward_data_steps: ClassVar[tuple[type[FusedStep], ...]] = (Residual,)
    """The store steps that backward data may have, in the order in which they must stand."""

    loads: Annotated[StepList, Written.WHEN_SET, STEP_LIST] = ()
    stores: Annotated[StepList, Written.WHEN_SET, STEP_LIST] = ()
    math: Annotated[Math, Written.WHEN_SET] = "exact"
    """With `tf32`, the operands of each product may be rounded to TF32."""

    @abstractmethod
    def with_steps(self, loads: StepList, stores: StepList) -> Self:
        """The same sums with only these of its steps. If x loses a step, or y gets other lengths, it is packed."""

    @cached_property
    def bare(self) -> Self:
        return self.with_steps((), ()) if self.is_fused else self

    @property
    def is_fused(self) -> bool:
        return bool(self.loads or self.stores)

    @property
    def step_lists(self) -> dict[ListName, StepList]:
        return {"loads": self.loads, "stores": self.stores}

    @property
    def step_kinds(self) -> StepKinds:
        return frozenset((name, type(step)) for name, steps in self.step_lists.items() for step in steps)

    @property
    def has_short_steps(self) -> bool:
        """Whether it is a forward problem whose steps the fields of `ShortEpilogue` can spell."""
        return self.direction == "forward" and not self.loads and self._short.steps == self.stores

    @cached_property
    def _short(self) -> ShortEpilogue:
        return ShortEpilogue.among(self.stores)

    @property
    def scale(self) -> bool:
        return self._short.scale

    @property
    def bias(self) -> bool:
        return self._short.bias

    @property
    def residual(self) -> bool:
        return self._short.residual

    @property
    def activation(self) -> Activation:
        return self._short.activation

    @property
    def bias_type(self) -> DType:
        return self._short.bias_type

    @property
    def scalars(self) -> Mapping[str, float]:
        steps = ((PREFIXES[name], step) for name, steps in self.step_lists.items() for step in steps)
        return {prefix + name: value for prefix, step in steps for name, value in step.scalars.items()}

    def _step_operands(self, x: Tensor, output: Tensor) -> Iterator[tuple[str, Operand]]:
        """The channels of both tensors are their second axis. `output` has the lengths of the sums."""
        for (name, steps), data in zip(self.step_lists.items(), (x, output), strict=True):
            for step in steps:
                for own_name, term in step.terms.items():
                    yield PREFIXES[name] + own_name, Operand(term.tensor(data), term.access)

    def _check_steps(self, x_type: DType, output_type: DType) -> None:
        if self.is_fused:
            self._check_direction()
        for (name, steps), dtype in zip(self.step_lists.items(), (x_type, output_type), strict=True):
            if steps:
                _check_list(name, steps, dtype)

    def _check_direction(self) -> None:
        kinds, allowed = list(map(type, self.stores)), self._backward_data_steps
        for kind in (Mask, NormSums):
            if kind in kinds and (self.direction != "backward_data" or kind not in allowed):
                raise ProblemError(f"the step {kind.name} belongs to a convolution's backward_data")
        if self.direction == "forward":
            return
        if self.loads or not set(kinds) <= set(allowed):
            raise ProblemError(f"these steps belong to forward, not to {self.direction}")
        if self.direction == "backward_weights":
            raise ProblemError("a residual belongs to forward or backward_data, not to backward_weights")
        if kinds != sorted(kinds, key=allowed.index):
            raise ProblemError(f"backward_data has its steps in the order {', '.join(it.name for it in allowed)}")

    @property
    def element_terms(self) -> list[str]:
        """The tensors that the store steps read, and that have the form of the output."""
        return [name for step in self.stores for name, term in step.terms.items() if term.per == "element"]

    def _spelt_value(self, name: str) -> Any:
        is_short = self._short.steps == self.stores
        if name in _SHORT_FIELDS:
            return getattr(self._short if is_short else ShortEpilogue(), name)
        return () if name == "stores" and is_short else getattr(self, name)

    @classmethod
    def _from_spelt(cls, given: dict[str, Any]) -> Self:
        steps = ShortEpilogue(**{name: given.pop(name) for name in _SHORT_FIELDS if name in given}).steps
        if steps and given.get("stores"):
            raise ProblemError(_BOTH_SPELLINGS)
        given["stores"] = steps or given.get("stores", ())
        return cls(**given)


def _check_list(name: ListName, steps: StepList, dtype: DType) -> None:
    if not isinstance(steps, tuple) or not all(isinstance(step, FusedStep) for step in steps):
        raise ProblemError(f"{name} must be a tuple of steps")
    kinds = [type(step) for step in steps]
    for place, step in enumerate(steps):
        if name not in step.lists:
            raise ProblemError(f"the step {step.name} belongs in {step.lists[0]}, not in {name}")
        if kinds.count(type(step)) > 1:
            raise ProblemError(f"{name} may have only one step {step.name}")
        if not isinstance(step, ElementWiseStep) and place < len(steps) - 1:
            raise ProblemError(f"the step {step.name} must be the last of {name}")
        if any(term.dtype not in (None, DType.FP32, dtype) for term in step.terms.values()):
            data = "x" if name == "loads" else "y"
            raise ProblemError(f"the {step.name}_type must be fp32 or the type of {data}, which is {dtype}")
    # A kernel holds one factor and one addend for each channel.
    has_bias_apart = Bias in kinds and (Bias, InferenceBatchnorm) not in pairwise(kinds)
    if InferenceBatchnorm in kinds and (Scale in kinds or has_bias_apart):
        raise ProblemError(f"beside a batchnorm, {name} may have no scale, and a bias only directly before it")
    if Residual in kinds and combining_step(steps):
        raise ProblemError(f"a residual has the lengths of y, so it cannot come before {steps[-1].name}")
