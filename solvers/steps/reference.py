"""The float64 reference of a fused problem: that of its sums, between those of its steps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from hipfind.kernels.dtypes import DType
from hipfind.solvers.common.reference import Expected, HardData, Inputs, Reference, Selection, Uniform, Values
from hipfind.solvers.steps.problem import combining_step, element_wise, summing_step
from hipfind.solvers.steps.reshaping import Glu
from hipfind.solvers.steps.statistics import Statistics
from hipfind.solvers.steps.step import PREFIXES, ListName

_HALF_ROUNDING = {DType.FP16: 2.0**-11, DType.BF16: 2.0**-8}
_FP16_LEAST = 2.0**-24
_READING_COST = 16
"""Of an element that is read back after every run, in the operations that `Reference.cost` counts."""


class FusedReference(Reference):
    """`sums` is the reference of the problem without its steps, but for a padding. Its inputs are `x` and `w`."""

    def __init__(self, problem: Any, sums: Reference) -> None:
        self._problem, self._sums, self._dtype = problem, sums, problem.dtype
        self._output = "y" if problem.direction == "forward" else "dx"
        self._lengths = problem.operands[self._output].tensor.lengths
        self._combining = combining_step(problem.stores)
        self._statistics = summing_step(problem.stores)

    def _distributions(self, wide: bool) -> dict[str, Uniform]:
        """In hard data the load steps keep their usual ranges, since x is wide already."""
        filled = dict.fromkeys(self._names("stores"), Uniform(-3, 3, doublings=2)) if wide else {}
        for name, steps in self._problem.step_lists.items():
            for step in steps:
                filled |= {PREFIXES[name] + own: each for own, each in step.distributions(wide).items()}
        return filled

    def _names(self, name: ListName) -> Iterator[str]:
        return (PREFIXES[name] + own for step in element_wise(self._problem.step_lists[name]) for own in step.terms)

    def distribution(self, name: str) -> Uniform:
        return self._distributions(wide=False).get(name) or self._sums.distribution(name)

    def hard_data(self, random: np.random.Generator) -> Sequence[HardData]:
        wide, *others = self._sums.hard_data(random)
        scalars = {**wide.scalars, "slope": -0.3, "x_slope": -0.4}
        sets = [replace(wide, distributions={**wide.distributions, **self._distributions(True)}, scalars=scalars)]
        sets += [replace(data, selections={}) if self._combining else data for data in others]
        if isinstance(self._statistics, Statistics) and self._statistics.variance:
            size = (self._problem.w.elements / self._problem.sum_lengths[1]) ** -0.5
            far = {"x": Uniform(0.96, 1), "w": Uniform(0.5, 1), "residual": Uniform(100, 101)}
            if shifts := {"bias", "norm_bias"} & set(self._names("stores")):
                far = {"x": Uniform(-size, size)} | dict.fromkeys(shifts, Uniform(100, 200))
            sets.append(HardData("a mean far from zero", far))
        return sets

    def follows_outputs(self, name: str) -> bool:
        return name != self._output

    def cost(self, name: str, counts: tuple[int, ...]) -> int:
        if self._statistics and name != self._output:
            return _READING_COST * prod(counts) * self._statistics.count(self._lengths)
        cost = self._sums.cost(name, self._combining.source_counts(counts) if self._combining else counts)
        return 4 * cost if element_wise(self._problem.loads) else cost

    @np.errstate(all="ignore")
    def expected(self, name: str, selection: Selection, inputs: Inputs) -> Expected:
        if self._statistics and name != self._output:
            return self._statistics.expected(name, selection, inputs, self._output, self._lengths)
        lengths = self._problem.sum_lengths
        sources = self._combining.sources(selection, lengths) if self._combining else selection

        def stored(sums: Expected) -> Expected:
            result = self._through("stores", self._rounded(sums), sources, inputs)
            if isinstance(self._combining, Glu):
                result = self._rounded(result)
            return self._combining.expected(result, selection, lengths, self._dtype) if self._combining else result

        sums = self._summed(name, sources, inputs)
        result = stored(replace(sums, also_right=()))
        others = [stored(Expected(each, 0.0)).values for each in sums.also_right]
        if self._dtype == DType.FP16:  # a value within its tolerance of the largest may overflow
            farthest = (result.values + np.sign(result.values) * result.tolerance).astype(np.float16)
            if (overflows := np.isinf(farthest) & np.isfinite(result.values) & np.isfinite(result.tolerance)).any():
                others.append(np.where(overflows, farthest, result.values))
        return replace(result, also_right=[*result.also_right, *others])

    def _rounded(self, before: Expected) -> Expected:
        """A launch of its own reads values that have been rounded to the output's type."""
        error = _HALF_ROUNDING.get(self._dtype, 0.0) * np.abs(before.values) + _FP16_LEAST * (self._dtype == DType.FP16)
        return replace(before, tolerance=before.tolerance + error)

    def _through(self, name: ListName, values: Expected, selection: Selection, inputs: Inputs) -> Expected:
        """The list's element-wise steps."""
        steps, prefix = element_wise(self._problem.step_lists[name]), PREFIXES[name]
        given: dict[str, Any] = {own: inputs.scalars[prefix + own] for step in steps for own in step.scalars}
        for own, term in (pair for step in steps for pair in step.terms.items()):
            picked = selection if term.per == "element" else selection[term.per == "channel" : 2]
            image = [1] * (len(selection) - 2) * (term.per != "element")
            given[own] = inputs.take(prefix + own, picked).reshape(*map(len, picked), *image)
        for step in steps:
            values = step.expected(values, given, self._dtype)
        return values

    def _summed(self, name: str, selection: Selection, inputs: Inputs) -> Expected:
        if not element_wise(self._problem.loads):
            return self._sums.expected(name, selection, inputs)
        errors = []

        def loaded(tensor: str, part: Selection) -> Values:
            if tensor != "x":
                return inputs.take(tensor, part)
            x = self._through("loads", Expected(inputs.take("x", part), 0.0), part, inputs)
            low, middle, high = (
                (x.values + side * _finite(x.tolerance)).astype(self._dtype.numpy).astype(np.float64)
                for side in (-1, 0, 1)
            )
            errors.append(_finite(np.maximum(high - middle, middle - low)))
            return middle

        def error_terms(tensor: str, part: Selection) -> Values:
            return errors.pop(0) if tensor == "x" else _finite(np.abs(inputs.take(tensor, part)))

        # Near the middle between two numbers of its type, an element may be rounded to either. At worst those add up.
        sums = self._sums.expected(name, selection, _Changed(inputs, loaded))
        worst = self._sums.expected(name, selection, _Changed(inputs, error_terms)).values
        return replace(sums, tolerance=sums.tolerance + worst)


def _finite(values: Values | float) -> Values:
    return np.where(np.isfinite(values), values, 0.0)


class _Changed:
    """Inputs whose tensors another function gives."""

    def __init__(self, inputs: Inputs, take: Any) -> None:
        self.scalars, self.take = inputs.scalars, take
