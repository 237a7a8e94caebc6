"""Batchnorm in float64, from its definition."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from math import prod

import numpy as np

from hipfind.solvers.batchnorm.problem import BatchnormProblem
from hipfind.solvers.common.norms.reference import GradientSums, Moments, NormReference, NormValues
from hipfind.solvers.common.reference import Expected, Inputs, Selection, Values
from hipfind.solvers.common.summing import slabs


class BatchnormReference(NormReference):
    def __init__(self, problem: BatchnormProblem) -> None:
        super().__init__(problem)
        self._problem = problem

    def cost(self, name: str, counts: tuple[int, ...]) -> int:
        problem = self._problem
        if problem.statistics_given and name in ("y", "dresidual"):
            return 8 * prod(counts)
        channels = prod(counts) if len(counts) == 1 else counts[1] if problem.spatial else prod(counts[1:])
        return 8 * prod(counts) + (40 if problem.dx else 6) * channels * problem.count

    def _expected(self, name: str, selection: Selection, inputs: Inputs) -> Expected:
        first, per_channel = np.zeros(1, np.int64), len(selection) == 1
        in_x = (first, *selection, *[first] * (self._problem.x.rank - 2)) if per_channel else selection
        expected: Expected = getattr(_Channels(self._problem, in_x, inputs), name)(in_x)
        return Expected(expected.values.ravel(), np.ravel(expected.tolerance)) if per_channel else expected


class _Channels(NormValues):
    """The channels of one selection of x. Each output is a method with its operand's name."""

    def __init__(self, problem: BatchnormProblem, selection: Selection, inputs: Inputs) -> None:
        super().__init__(problem, inputs)
        self._problem, self._selection = problem, selection

    def parameter(self, name: str, selection: Selection) -> Values:
        if self._problem.spatial:
            return self._inputs.take(name, selection[1:2]).reshape(1, -1, *[1] * (len(selection) - 2))
        return self._inputs.take(name, (np.zeros(1, np.int64), *selection[1:]))

    def statistics(self, selection: Selection) -> tuple[Expected, Expected]:
        if self._problem.statistics_given and self._problem.saved:
            mean, inverse = (self.parameter(name, selection) for name in ("saved_mean", "saved_inv_variance"))
            return Expected(mean, 0.0), Expected(inverse, 0.0)
        return self._moments.mean, self.inverse_deviation(self._moments.variance)

    def weighted_sums(self, selection: Selection) -> GradientSums:
        return self.gradient_sums(self._slabs(), self._problem.reduced_axes, weighted=True)

    def saved_mean(self, selection: Selection) -> Expected:
        return self._moments.mean

    def saved_inv_variance(self, selection: Selection) -> Expected:
        return self.statistics(selection)[1]

    def running_mean(self, selection: Selection) -> Expected:
        return self._averaged("running_mean", self._moments.mean, 1.0)

    def running_variance(self, selection: Selection) -> Expected:
        count = self._problem.count
        return self._averaged("running_variance", self._moments.variance, count / max(count - 1, 1))

    def dbias(self, selection: Selection) -> Expected:
        return self.gradient_sums(self._slabs(), self._problem.reduced_axes).plain

    def dscale(self, selection: Selection) -> Expected:
        return self.gradient_sums(self._slabs(), self._problem.reduced_axes).products

    def _slabs(self) -> Iterator[Selection]:
        return slabs(self._selection, self._problem.x.lengths, self._problem.reduced_axes)

    @cached_property
    def _moments(self) -> Moments:
        problem = self._problem
        if problem.statistics_given:
            return Moments(*(Expected(self.parameter(name, self._selection), 0.0) for name in ("mean", "variance")))
        values = (self._inputs.take("x", slab) for slab in self._slabs())
        return Moments.of(values, problem.reduced_axes, problem.count, problem.accumulator)

    def _averaged(self, name: str, new: Expected, correction: float) -> Expected:
        old, factor = self.parameter(name, self._selection), self._inputs.scalars["average_factor"]
        error = factor * correction * new.tolerance + self._step * (np.abs(old) + np.abs(new.values))
        return Expected((1 - factor) * old + factor * correction * new.values, error)


REFERENCE = BatchnormReference
