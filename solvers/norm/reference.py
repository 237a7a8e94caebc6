"""Any norm in float64, from its axes. Each quantity carries the error that a sound kernel may have in it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from math import prod
from weakref import WeakKeyDictionary, proxy

import numpy as np

from hipfind.kernels.dtypes import DType
from hipfind.solvers.common.activation_reference import activated, gated
from hipfind.solvers.common.reference import Expected, HardData, Inputs, Reference, Selection, Uniform, Values
from hipfind.solvers.common.summing import ROUNDING, slabs, summing_error
from hipfind.solvers.norm.description import NormProblem

# x and dy are off centre, so that a kernel that drops a term in either mean is seen to be wrong.
_DISTRIBUTIONS = {
    "x": Uniform(-1.0, 3.0),
    "dy": Uniform(-0.5, 1.0),
    **dict.fromkeys(("scale", "variance", "running_variance", "saved_inv_variance"), Uniform(0.5, 2.0)),
}
_STORED_ROUNDING = {DType.FP16: 2.0**-11, DType.BF16: 2.0**-8}
_DATA = ("y", "dx", "dresidual")
_PARAMETERS = ("scale", "bias", "dscale", "dbias")
_FIRST = np.zeros(1, np.int64)

Pair = tuple[Expected, Expected]


class NormReference(Reference):
    def __init__(self, problem: NormProblem) -> None:
        self._problem = problem
        self._values: WeakKeyDictionary[Inputs, _NormValues] = WeakKeyDictionary()

    def distribution(self, name: str) -> Uniform:
        return _DISTRIBUTIONS.get(name, Uniform())

    def hard_data(self, random: np.random.Generator) -> Sequence[HardData]:
        """Far from zero, a variance that is taken as a difference of squares has lost its digits."""
        norm, centre = self._problem, 64.0 if self._problem.dtype == DType.BF16 else 512.0
        wide = {"scale": Uniform(0.5, 4.0, either_sign=True), "dy": Uniform(-2.0, 3.0, doublings=3)}
        name, x = "values far from zero", Uniform(centre, centre + 4)
        if norm.statistics_given:
            name, x = "values of a wide range", Uniform(-3.0, 3.0, doublings=3)
        sets = [HardData(name, wide | {"x": x}, scalars={"slope": -0.3})]
        if not (norm.centres or norm.statistics_given):  # far from zero, its epsilon would not show
            sets.append(HardData("values near zero", wide | {"x": Uniform()}))
        if norm.direction == "backward":
            # Most channels get an infinity or a NaN. The bias turns a ReLU off in most, which then stay finite.
            per_channel = max(prod(norm.parameter_extents), norm.count)
            share = min(0.1, (0.25 if norm.activation == "none" else 1.0) / per_channel)
            dy = replace(_DISTRIBUTIONS["dy"], nan_share=share, infinity_share=share)
            sets.append(HardData("NaNs and infinities in dy", {"dy": dy, "bias": Uniform(-24.0, 4.0)}))
        return sets

    def cost(self, name: str, counts: tuple[int, ...]) -> int:
        problem = self._problem
        in_x = [1] * problem.x.rank
        for own_axis, axis in _matching_axes(problem, name):
            in_x[axis] = counts[own_axis]
        if name in _PARAMETERS:
            in_x = [count * extent for count, extent in zip(in_x, problem.parameter_extents, strict=True)]
        on_axes = zip(in_x, problem.x.lengths, problem.statistic_extents, strict=True)
        summed = problem.count * prod(min(count, length // extent) for count, length, extent in on_axes)
        per_summed = 6 * (not problem.statistics_given) + 40 * (name == "dx")
        return (40 if name in _PARAMETERS else 8) * prod(in_x) + per_summed * summed

    def expected(self, name: str, selection: Selection, inputs: Inputs) -> Expected:
        """Where an infinite gradient is a term, the order of the sums decides between an infinity and a NaN."""
        problem, shape = self._problem, [len(indices) for indices in selection]
        values = self._values.get(inputs) or self._values.setdefault(inputs, _NormValues(problem, proxy(inputs)))
        in_x, extents = [_FIRST] * problem.x.rank, _extents(problem, name)
        for own_axis, axis in _matching_axes(problem, name):
            in_x[axis] = selection[own_axis] * extents[axis]
        found: Expected = getattr(values, name)(tuple(in_x))
        tolerance = np.broadcast_to(found.tolerance, found.values.shape)
        expected = Expected(found.values.reshape(shape), tolerance.reshape(shape))
        undecided = ~np.isfinite(expected.values + expected.tolerance)
        if not undecided.any():
            return expected
        others = [np.where(undecided, other, expected.values) for other in (np.nan, np.inf, -np.inf)]
        return replace(expected, also_right=others)


def _extents(problem: NormProblem, name: str) -> Sequence[int]:
    """On each axis of x, how many neighbours share one element of the operand."""
    if name in _DATA:
        return [1] * problem.x.rank
    return problem.parameter_extents if name in _PARAMETERS else problem.statistic_extents


def _matching_axes(problem: NormProblem, name: str) -> Iterator[tuple[int, int]]:
    """Each of the operand's axes that is longer than 1, with the axis of x that it runs along."""
    own = (axis for axis, length in enumerate(problem.operands[name].tensor.lengths) if length > 1)
    in_x = (axis for axis, extent in enumerate(_extents(problem, name)) if extent < problem.x.lengths[axis])
    return zip(own, in_x, strict=True)


class _Cells:
    """The cells that a selection of x touches. A cell is the elements that share one statistic, or one scale."""

    def __init__(self, lengths: Sequence[int], extents: Sequence[int], selection: Selection) -> None:
        self._lengths, self._extents = lengths, extents
        self._whole = tuple(axis for axis, length in enumerate(lengths) if extents[axis] == length)
        self._grouped = [axis for axis, length in enumerate(lengths) if 1 < extents[axis] < length]
        found = [np.unique(at // extent, return_inverse=True) for at, extent in zip(selection, extents, strict=True)]
        self.numbers, self._places = zip(*found, strict=True)

    @property
    def key(self) -> Hashable:
        return tuple(self._extents), *(numbers.tobytes() for numbers in self.numbers)

    def slabs(self) -> Iterator[Selection]:
        """All their elements. Each slab has a part of every cell."""
        members = list(self.numbers)
        for axis in self._grouped:
            members[axis] = (members[axis][:, None] * self._extents[axis] + np.arange(self._extents[axis])).ravel()
        return slabs(tuple(members), self._lengths, self._whole)

    def sums(self, terms: Values) -> Values:
        """Of a slab's terms, by cell."""
        sums: Values = terms.sum(axis=self._whole, keepdims=True)
        for axis in self._grouped:
            sums = np.add.reduceat(sums, np.arange(0, sums.shape[axis], self._extents[axis]), axis)
        return sums

    def in_slab(self, by_cell: Values) -> Values:
        for axis in self._grouped:
            by_cell = by_cell.repeat(self._extents[axis], axis)
        return by_cell

    def in_selection(self, by_cell: Values) -> Values:
        for axis in self._grouped:
            by_cell = by_cell.take(self._places[axis], axis)
        return by_cell


class _NormValues:
    """Each output is a method with its operand's name. It takes a selection of x, and its result broadcasts to that."""

    def __init__(self, problem: NormProblem, inputs: Inputs) -> None:
        self._norm, self._inputs = problem, inputs
        self._step = 4 * ROUNDING[problem.accumulator]
        self._slope = inputs.scalars.get("slope", 0.0)
        self._sums: dict[Hashable, Pair] = {}
        """They are kept, since a cell can have millions of elements and several outputs need it."""
        self._taken: dict[Hashable, Values] = {}
        """Parameters and statistics. Each reading waits for the device, which a job may be keeping busy."""

    def y(self, selection: Selection) -> Expected:
        before = self._before(selection, self._normalised(selection))
        return activated(self._norm.activation, before, self._norm.dtype, self._slope)

    def dresidual(self, selection: Selection) -> Expected:
        return self._gradient(selection, self._normalised(selection))

    def dx(self, selection: Selection) -> Expected:
        count, inverse, normalised = self._norm.count, self.saved_inv_variance(selection), self._normalised(selection)
        gradient, scale = self._gradient(selection, normalised), self._input("scale", selection)
        plain, products = self._scaled_sums(selection, scale)
        if not self._norm.centres:
            plain = Expected(np.zeros(1), 0.0)
        inner = scale * gradient.values - (plain.values + normalised.values * products.values) / count
        # A kernel may read the gradient back from dresidual, where it has been rounded.
        rounding = _STORED_ROUNDING.get(self._norm.dtype, 0.0) * ("residual" in self._norm.operands) + self._step
        error = np.abs(scale) * (gradient.tolerance + rounding * np.abs(gradient.values))
        error += (
            np.abs(normalised.values) * products.tolerance + normalised.tolerance * np.abs(products.values)
        ) / count
        error += plain.tolerance / count
        return Expected(inverse.values * inner, inverse.values * error + inverse.tolerance * np.abs(inner))

    def dbias(self, selection: Selection) -> Expected:
        return self._by_cell(self._gradient_sums, self._norm.parameter_extents, selection)[0]

    def dscale(self, selection: Selection) -> Expected:
        return self._by_cell(self._gradient_sums, self._norm.parameter_extents, selection)[1]

    def saved_mean(self, selection: Selection) -> Expected:
        if not self._norm.centres:
            return Expected(np.zeros(1), 0.0)
        if self._norm.statistics_given and self._norm.saved:
            return Expected(self._input("saved_mean", selection), 0.0)
        return self._moments(selection)[0]

    def saved_inv_variance(self, selection: Selection) -> Expected:
        if self._norm.statistics_given and self._norm.saved:
            return Expected(self._input("saved_inv_variance", selection), 0.0)
        variance = self._moments(selection)[1]
        epsilon = self._inputs.scalars["epsilon"]
        padded = np.maximum(variance.values, epsilon) if self._norm.clamped else variance.values + epsilon
        return Expected(padded**-0.5, padded**-0.5 * (variance.tolerance / (2 * padded) + self._step))

    def running_mean(self, selection: Selection) -> Expected:
        return self._averaged(self._input("running_mean", selection), self._moments(selection)[0], 1.0)

    def running_variance(self, selection: Selection) -> Expected:
        unbiasing = self._norm.count / max(self._norm.count - 1, 1)
        return self._averaged(self._input("running_variance", selection), self._moments(selection)[1], unbiasing)

    def _averaged(self, old: Values, new: Expected, correction: float) -> Expected:
        factor = self._inputs.scalars["average_factor"]
        error = factor * correction * new.tolerance + self._step * (np.abs(old) + np.abs(new.values))
        return Expected((1 - factor) * old + factor * correction * new.values, error)

    def _input(self, name: str, selection: Selection) -> Values:
        """A parameter or a statistic."""
        cells = _Cells(self._norm.x.lengths, _extents(self._norm, name), selection)
        own = [_FIRST] * self._norm.operands[name].tensor.rank
        for own_axis, axis in _matching_axes(self._norm, name):
            own[own_axis] = cells.numbers[axis]
        if (key := (name, cells.key)) not in self._taken:
            self._taken[key] = self._inputs.take(name, tuple(own)).reshape([len(each) for each in cells.numbers])
        return cells.in_selection(self._taken[key])

    def _x(self, selection: Selection) -> Values:
        x = self._inputs.take("x", selection)
        if not self._norm.shifted:
            return x
        return x + self._inputs.take("shift", selection[:2]).reshape(*x.shape[:2], *[1] * (x.ndim - 2))

    def _by_cell(self, summing: Callable[[_Cells], Pair], extents: Sequence[int], selection: Selection) -> Pair:
        cells = _Cells(self._norm.x.lengths, extents, selection)
        if (key := (summing.__name__, cells.key)) not in self._sums:
            self._sums[key] = summing(cells)
        first, second = (
            Expected(cells.in_selection(each.values), cells.in_selection(np.asarray(each.tolerance)))
            for each in self._sums[key]
        )
        return first, second

    def _moments(self, selection: Selection) -> Pair:
        """The mean and the variance."""
        if self._norm.statistics_given:
            return Expected(self._input("mean", selection), 0.0), Expected(self._input("variance", selection), 0.0)
        return self._by_cell(self._summed_moments, self._norm.statistic_extents, selection)

    def _summed_moments(self, cells: _Cells) -> Pair:
        """The sums are about the mean of the first slab."""
        count, centres = self._norm.count, self._norm.centres
        pivot, total, squares = None, np.zeros(1), np.zeros(1)
        for slab in cells.slabs():
            x = self._x(slab)
            if pivot is None:
                first = cells.sums(x)
                pivot = first * (first.size / x.size) if centres else np.zeros_like(first)
            deviations = x - cells.in_slab(pivot)
            total, squares = total + cells.sums(deviations), squares + cells.sums(np.square(deviations))
        assert pivot is not None
        shift = total / count if centres else 0.0
        mean, variance = pivot + shift, np.maximum(squares / count - shift**2, 0.0)
        error = summing_error(self._norm.accumulator, count) * (np.abs(mean) + np.sqrt(squares / count))
        return Expected(mean, error), Expected(variance, (2 * np.sqrt(variance) + error) * error)

    def _scaled_sums(self, selection: Selection, scale: Values) -> Pair:
        """The sums that dx needs. Where a statistic has one scale, they are those of dbias and dscale times it."""
        extents = self._norm.statistic_extents
        if tuple(extents) != tuple(self._norm.parameter_extents):
            return self._by_cell(self._weighted_sums, extents, selection)
        alone, times_x = (
            Expected(scale * each.values, np.abs(scale) * each.tolerance)
            for each in self._by_cell(self._gradient_sums, extents, selection)
        )
        return alone, times_x

    def _weighted_sums(self, cells: _Cells) -> Pair:
        return self._gradient_sums(cells, weighted=True)

    def _gradient_sums(self, cells: _Cells, weighted: bool = False) -> Pair:
        """Of the gradient at the norm's output, if `weighted` times its scale: alone, and times the normalised x."""
        sums, count = np.zeros(1), 0
        for slab in cells.slabs():
            normalised = self._normalised(slab)
            gradient = self._gradient(slab, normalised)
            plain, error = gradient.values, gradient.tolerance
            if weighted:
                weight = self._input("scale", slab)
                plain, error = weight * plain, np.abs(weight) * error
            product, product_error = plain * normalised.values, np.abs(plain) * normalised.tolerance
            if np.any(error):
                product_error += error * np.abs(normalised.values)
            terms = (plain, plain * plain, np.broadcast_to(error, plain.shape), product, product**2, product_error)
            sums = sums + np.stack([cells.sums(term) for term in terms])
            count += plain.size // sums[0].size
        summing = summing_error(self._norm.accumulator, count)
        alone, times_x = (
            Expected(total, summing * (np.abs(total) + np.sqrt(squares)) + carried)
            for total, squares, carried in (sums[:3], sums[3:])
        )
        return alone, times_x

    def _normalised(self, selection: Selection) -> Expected:
        mean, inverse = self.saved_mean(selection), self.saved_inv_variance(selection)
        centred = self._x(selection) - mean.values
        error = mean.tolerance * inverse.values + np.abs(centred) * (inverse.tolerance + self._step * inverse.values)
        return Expected(centred * inverse.values, error)

    def _before(self, selection: Selection, normalised: Expected) -> Expected:
        """What the activation is given."""
        scale, bias = self._input("scale", selection), self._input("bias", selection) if self._norm.centres else 0.0
        residual = self._inputs.take("residual", selection) if "residual" in self._norm.operands else 0.0
        error = np.abs(scale) * normalised.tolerance + self._step * (np.abs(bias) + np.abs(residual))
        return Expected(scale * normalised.values + bias + residual, error)

    def _gradient(self, selection: Selection, normalised: Expected) -> Expected:
        dy = self._inputs.take("dy", selection)
        if self._norm.activation == "none":
            return Expected(dy, 0.0)
        return gated(self._norm.activation, self._before(selection, normalised), dy, self._slope)


REFERENCE = NormReference
