"""What the references of both norms share. Each quantity carries the error that a sound kernel may have in it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hipfind.kernels.dtypes import DType
from hipfind.solvers.common.activation_reference import activated, gated
from hipfind.solvers.common.norms.launches import NormProblem
from hipfind.solvers.common.reference import Expected, HardData, Inputs, Reference, Selection, Uniform, Values
from hipfind.solvers.common.summing import ROUNDING, summing_error

# x and dy are off centre, so that a kernel that drops a term in either mean is seen to be wrong.
_DISTRIBUTIONS = {
    "x": Uniform(-1.0, 3.0),
    "dy": Uniform(-0.5, 1.0),
    **dict.fromkeys(("scale", "variance", "running_variance", "saved_inv_variance"), Uniform(0.5, 2.0)),
}
_STORED_ROUNDING = {DType.FP16: 2.0**-11, DType.BF16: 2.0**-8}


class NormReference(Reference):
    def __init__(self, problem: NormProblem) -> None:
        self._norm = problem

    def distribution(self, name: str) -> Uniform:
        return _DISTRIBUTIONS.get(name, Uniform())

    def hard_data(self, random: np.random.Generator) -> Sequence[HardData]:
        """Far from zero, a variance that is taken as a difference of squares has lost its digits."""
        norm, centre = self._norm, 64.0 if self._norm.dtype == DType.BF16 else 512.0
        wide = {"scale": Uniform(0.5, 4.0, either_sign=True), "dy": Uniform(-2.0, 3.0, doublings=3)}
        name, x = "values far from zero", Uniform(centre, centre + 4)
        if norm.statistics_given:
            name, x = "values of a wide range", Uniform(-3.0, 3.0, doublings=3)
        sets = [HardData(name, wide | {"x": x}, scalars={"slope": -0.3})]
        if norm.direction == "backward":
            # Most channels get an infinity or a NaN. The bias turns a ReLU off in most, which then stay finite.
            per_channel = norm.x.elements / norm.operands["scale"].tensor.elements
            share = min(0.1, (0.25 if norm.activation == "none" else 1.0) / per_channel)
            dy = replace(_DISTRIBUTIONS["dy"], nan_share=share, infinity_share=share)
            sets.append(HardData("NaNs and infinities in dy", {"dy": dy, "bias": Uniform(-24.0, 4.0)}))
        return sets

    def expected(self, name: str, selection: Selection, inputs: Inputs) -> Expected:
        """Where an infinite gradient is a term, the order of the sums decides between an infinity and a NaN."""
        expected = self._expected(name, selection, inputs)
        undecided = ~np.isfinite(expected.values + expected.tolerance)
        if not undecided.any():
            return expected
        others = [np.where(undecided, other, expected.values) for other in (np.nan, np.inf, -np.inf)]
        return replace(expected, also_right=others)

    @abstractmethod
    def _expected(self, name: str, selection: Selection, inputs: Inputs) -> Expected: ...


class Moments(NamedTuple):
    mean: Expected
    variance: Expected

    @classmethod
    def of(cls, slabs: Iterable[Values], axes: tuple[int, ...], count: int, accumulator: DType) -> Moments:
        """Over those axes of the slabs together. The sums are about the mean of the first slab."""
        pivot, total, squares = None, np.zeros(1), np.zeros(1)
        for x in slabs:
            pivot = x.mean(axis=axes, keepdims=True) if pivot is None else pivot
            deviations = x - pivot
            total = total + deviations.sum(axis=axes, keepdims=True)
            squares = squares + np.square(deviations).sum(axis=axes, keepdims=True)
        assert pivot is not None
        mean, variance = pivot + total / count, np.maximum(squares / count - (total / count) ** 2, 0.0)
        error = summing_error(accumulator, count) * (np.abs(mean) + np.sqrt(squares / count))
        return cls(Expected(mean, error), Expected(variance, (2 * np.sqrt(variance) + error) * error))


class GradientSums(NamedTuple):
    """Of the gradient at the norm's own output: alone, and times the normalised x."""

    plain: Expected
    products: Expected


class NormValues(ABC):
    """The steps of a norm at any selection of x. What a subclass returns broadcasts against that selection."""

    def __init__(self, problem: NormProblem, inputs: Inputs) -> None:
        self._norm, self._inputs = problem, inputs
        self._step = 4 * ROUNDING[problem.accumulator]
        self._slope = inputs.scalars.get("slope", 0.0)

    @abstractmethod
    def parameter(self, name: str, selection: Selection) -> Values: ...

    @abstractmethod
    def statistics(self, selection: Selection) -> tuple[Expected, Expected]:
        """The mean, and 1 / sqrt(variance + epsilon)."""

    @abstractmethod
    def weighted_sums(self, selection: Selection) -> GradientSums:
        """Over all the elements that share a statistic, each weighted by its scale."""

    def y(self, selection: Selection) -> Expected:
        before = self._before(selection, self._normalised(selection))
        return activated(self._norm.activation, before, self._norm.dtype, self._slope)

    def dresidual(self, selection: Selection) -> Expected:
        return self._gradient(selection, self._normalised(selection))

    def dx(self, selection: Selection) -> Expected:
        count, inverse, normalised = self._norm.count, self.statistics(selection)[1], self._normalised(selection)
        gradient, scale = self._gradient(selection, normalised), self.parameter("scale", selection)
        plain, products = self.weighted_sums(selection)
        inner = scale * gradient.values - (plain.values + normalised.values * products.values) / count
        # A kernel may read the gradient back from dresidual, where it has been rounded.
        rounding = _STORED_ROUNDING.get(self._norm.dtype, 0.0) * ("residual" in self._norm.operands) + self._step
        error = np.abs(scale) * (gradient.tolerance + rounding * np.abs(gradient.values))
        error += (
            np.abs(normalised.values) * products.tolerance + normalised.tolerance * np.abs(products.values)
        ) / count
        error += plain.tolerance / count
        return Expected(inverse.values * inner, inverse.values * error + inverse.tolerance * np.abs(inner))

    def inverse_deviation(self, variance: Expected) -> Expected:
        padded = variance.values + self._inputs.scalars["epsilon"]
        return Expected(padded**-0.5, padded**-0.5 * (variance.tolerance / (2 * padded) + self._step))

    def gradient_sums(self, slabs: Iterable[Selection], axes: tuple[int, ...], weighted: bool = False) -> GradientSums:
        """Over those axes of the slabs together."""
        sums, count = np.zeros(1), 0
        for slab in slabs:
            normalised = self._normalised(slab)
            gradient = self._gradient(slab, normalised)
            weight = self.parameter("scale", slab) if weighted else 1.0
            plain, error = weight * gradient.values, np.abs(weight) * gradient.tolerance
            product = plain * normalised.values
            product_error = error * np.abs(normalised.values) + np.abs(plain) * normalised.tolerance
            terms = (plain, plain * plain, np.broadcast_to(error, plain.shape), product, product**2, product_error)
            sums = sums + np.stack([term.sum(axis=axes, keepdims=True) for term in terms])
            count += plain.size // sums[0].size
        summing = summing_error(self._norm.accumulator, count)
        both = (sums[:3], sums[3:])
        return GradientSums(
            *(Expected(total, summing * (np.abs(total) + np.sqrt(sq)) + off) for total, sq, off in both)
        )

    def _normalised(self, selection: Selection) -> Expected:
        mean, inverse = self.statistics(selection)
        centred = self._inputs.take("x", selection) - mean.values
        error = mean.tolerance * inverse.values + np.abs(centred) * (inverse.tolerance + self._step * inverse.values)
        return Expected(centred * inverse.values, error)

    def _before(self, selection: Selection, normalised: Expected) -> Expected:
        """What the activation is given."""
        scale, bias = self.parameter("scale", selection), self.parameter("bias", selection)
        residual = self._inputs.take("residual", selection) if "residual" in self._norm.operands else 0.0
        error = np.abs(scale) * normalised.tolerance + self._step * (np.abs(bias) + np.abs(residual))
        return Expected(scale * normalised.values + bias + residual, error)

    def _gradient(self, selection: Selection, normalised: Expected) -> Expected:
        dy = self._inputs.take("dy", selection)
        if self._norm.activation == "none":
            return Expected(dy, 0.0)
        return gated(self._norm.activation, self._before(selection, normalised), dy, self._slope)
