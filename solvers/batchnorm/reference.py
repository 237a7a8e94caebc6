"""Batchnorm in float64, from its definition. Each quantity carries the error that a sound kernel may have in it."""

from __future__ import annotations

from functools import cached_property
from math import prod

import numpy as np

from hipfind.solvers.batchnorm.problem import BatchnormProblem
from hipfind.solvers.common.reference import Expected, Inputs, Reference, Selection, Uniform, Values
from hipfind.solvers.common.summing import ROUNDING, slabs, summing_error

# x and dy are off centre, so that a kernel that drops a term in either mean is seen to be wrong.
_DISTRIBUTIONS = {
    "x": Uniform(-1.0, 3.0),
    "dy": Uniform(-0.5, 1.0),
    **dict.fromkeys(("scale", "variance", "running_variance", "saved_inv_variance"), Uniform(0.5, 2.0)),
}


class BatchnormReference(Reference):
    def __init__(self, problem: BatchnormProblem) -> None:
        self._problem = problem

    def distribution(self, name: str) -> Uniform:
        return _DISTRIBUTIONS.get(name, Uniform())

    def cost(self, name: str, counts: tuple[int, ...]) -> int:
        problem = self._problem
        if problem.statistics_given and problem.direction == "inference":
            return 8 * prod(counts)
        channels = prod(counts) if len(counts) == 1 else counts[1] if problem.spatial else prod(counts[1:])
        return 8 * prod(counts) + (10 if problem.dx else 4) * channels * problem.count

    def expected(self, name: str, selection: Selection, inputs: Inputs) -> Expected:
        first, per_channel = np.zeros(1, np.int64), len(selection) == 1
        in_x = (first, *selection, *[first] * (self._problem.x.rank - 2)) if per_channel else selection
        expected: Expected = getattr(_Channels(self._problem, in_x, inputs), name)
        return Expected(expected.values.ravel(), np.ravel(expected.tolerance)) if per_channel else expected


class _Channels:
    """The outputs, by operand name, at one selection of x. Per-channel arrays broadcast against that selection."""

    def __init__(self, problem: BatchnormProblem, selection: Selection, inputs: Inputs) -> None:
        self._problem, self._selection, self._inputs = problem, selection, inputs
        self._step = 4 * ROUNDING[problem.accumulator]
        self._summing = summing_error(problem.accumulator, problem.count)

    def _parameter(self, name: str) -> Values:
        if self._problem.spatial:
            return self._inputs.take(name, self._selection[1:2]).reshape(1, -1, *[1] * (len(self._selection) - 2))
        return self._inputs.take(name, (np.zeros(1, np.int64), *self._selection[1:]))

    @cached_property
    def _sums(self) -> dict[str, Values]:
        """Sums over the batch. `d` is x less a pivot: the saved mean, or else the mean of the first slab."""
        problem, axes = self._problem, self._problem.reduced_axes
        sums = {"pivot": self._parameter("saved_mean")} if problem.statistics_given else {}
        for slab in slabs(self._selection, problem.x.lengths, axes):
            x = self._inputs.take("x", slab)
            if "pivot" not in sums:
                sums["pivot"] = x.mean(axis=axes, keepdims=True)
            d = x - sums["pivot"]
            terms = {"d": d, "d^2": d * d}
            if problem.dx:
                dy = self._inputs.take("dy", slab)
                terms |= {"dy": dy, "dy^2": dy * dy, "dy d": dy * d, "(dy d)^2": (dy * d) ** 2}
            for name, term in terms.items():
                sums[name] = sums.get(name, 0.0) + term.sum(axis=axes, keepdims=True)
        return sums

    @cached_property
    def saved_mean(self) -> Expected:
        if self._problem.statistics_given:
            return Expected(self._parameter("saved_mean" if self._problem.saved else "mean"), 0.0)
        mean = self._sums["pivot"] + self._sums["d"] / self._problem.count
        return Expected(mean, self._summing * (np.abs(mean) + np.sqrt(self._sums["d^2"] / self._problem.count)))

    @cached_property
    def _variance(self) -> Expected:
        if self._problem.statistics_given:
            return Expected(self._parameter("variance"), 0.0)
        count = self._problem.count
        variance = np.maximum(self._sums["d^2"] / count - (self._sums["d"] / count) ** 2, 0.0)
        mean_error = self.saved_mean.tolerance
        return Expected(variance, (2 * np.sqrt(variance) + mean_error) * mean_error)

    @cached_property
    def saved_inv_variance(self) -> Expected:
        if self._problem.statistics_given and self._problem.saved:
            return Expected(self._parameter("saved_inv_variance"), 0.0)
        padded = self._variance.values + self._inputs.scalars["epsilon"]
        return Expected(padded**-0.5, padded**-0.5 * (self._variance.tolerance / (2 * padded) + self._step))

    @property
    def running_mean(self) -> Expected:
        return self._averaged("running_mean", self.saved_mean, 1.0)

    @property
    def running_variance(self) -> Expected:
        count = self._problem.count
        return self._averaged("running_variance", self._variance, count / max(count - 1, 1))

    def _averaged(self, name: str, new: Expected, correction: float) -> Expected:
        old, factor = self._parameter(name), self._inputs.scalars["average_factor"]
        error = factor * correction * new.tolerance + self._step * (np.abs(old) + np.abs(new.values))
        return Expected((1 - factor) * old + factor * correction * new.values, error)

    @cached_property
    def _normalised(self) -> Expected:
        mean, inverse = self.saved_mean, self.saved_inv_variance
        centred = self._inputs.take("x", self._selection) - mean.values
        error = mean.tolerance * inverse.values + np.abs(centred) * (inverse.tolerance + self._step * inverse.values)
        return Expected(centred * inverse.values, error)

    @property
    def y(self) -> Expected:
        scale, bias, normalised = self._parameter("scale"), self._parameter("bias"), self._normalised
        error = np.abs(scale) * normalised.tolerance + self._step * np.abs(bias)
        return Expected(scale * normalised.values + bias, error)

    @cached_property
    def dbias(self) -> Expected:
        return Expected(self._sums["dy"], self._summing * (np.abs(self._sums["dy"]) + np.sqrt(self._sums["dy^2"])))

    @cached_property
    def dscale(self) -> Expected:
        sums, mean, inverse = self._sums, self.saved_mean, self.saved_inv_variance
        total = sums["dy d"] - (mean.values - sums["pivot"]) * sums["dy"]
        error = self._summing * (np.abs(total) + np.sqrt(sums["(dy d)^2"]))
        error = error + mean.tolerance * (np.abs(sums["dy"]) + np.sqrt(sums["dy^2"]))
        return Expected(total * inverse.values, error * inverse.values + np.abs(total) * inverse.tolerance)

    @property
    def dx(self) -> Expected:
        count, inverse, normalised = self._problem.count, self.saved_inv_variance, self._normalised
        dbias, dscale = self.dbias, self.dscale
        dy, scale = self._inputs.take("dy", self._selection), self._parameter("scale")
        inner = dy - (dbias.values + normalised.values * dscale.values) / count
        product_error = np.abs(normalised.values) * dscale.tolerance + normalised.tolerance * np.abs(dscale.values)
        inner_error = self._step * np.abs(dy) + (dbias.tolerance + product_error) / count
        error = np.abs(scale) * (inverse.values * inner_error + inverse.tolerance * np.abs(inner))
        return Expected(scale * inverse.values * inner, error)


REFERENCE = BatchnormReference
