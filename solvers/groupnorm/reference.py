"""Group norm in float64, from its definition."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from math import prod
from weakref import WeakKeyDictionary, proxy

import numpy as np

from hipfind.solvers.common.norms.reference import GradientSums, Moments, NormReference, NormValues
from hipfind.solvers.common.reference import Expected, Inputs, Selection, Values
from hipfind.solvers.common.summing import slabs
from hipfind.solvers.groupnorm.problem import GroupnormProblem

_PER_GROUP = ("saved_mean", "saved_inv_variance")
_PER_CHANNEL = ("dscale", "dbias")
_CALL_COST = 50_000
"""Each group is summed by NumPy calls of its own, which take as long as so many element operations."""


class GroupnormReference(NormReference):
    def __init__(self, problem: GroupnormProblem) -> None:
        super().__init__(problem)
        self._problem = problem
        self._groups: WeakKeyDictionary[Inputs, _Groups] = WeakKeyDictionary()

    def cost(self, name: str, counts: tuple[int, ...]) -> int:
        problem = self._problem
        moments = 0 if problem.statistics_given else 6 * problem.count + _CALL_COST
        if name in _PER_CHANNEL:
            return problem.samples * (40 * counts[0] * problem.positions + min(counts[0], problem.groups) * moments)
        sums = 40 * problem.count + _CALL_COST if problem.dx else 0
        return 8 * prod(counts) + counts[0] * min(counts[1], problem.groups) * (moments + sums)

    def _expected(self, name: str, selection: Selection, inputs: Inputs) -> Expected:
        problem, first = self._problem, np.zeros(1, np.int64)
        groups = self._groups.get(inputs) or self._groups.setdefault(inputs, _Groups(problem, proxy(inputs)))
        if name in _PER_GROUP:
            return groups.statistics((selection[0], selection[1] * problem.group_channels))[_PER_GROUP.index(name)]
        if name in _PER_CHANNEL:
            axes = (0, *range(2, problem.x.rank))
            parts = slabs((first, *selection, *[first] * (problem.x.rank - 2)), problem.x.lengths, axes)
            sums = groups.gradient_sums(parts, axes)
            total = sums.products if name == "dscale" else sums.plain
            return Expected(total.values.ravel(), np.ravel(total.tolerance))
        return groups.dx(selection) if problem.dx else groups.y(selection)


class _Groups(NormValues):
    """It keeps each group's sums, since a group can have millions of elements and several outputs need it."""

    def __init__(self, problem: GroupnormProblem, inputs: Inputs) -> None:
        super().__init__(problem, inputs)
        self._problem, self._axes = problem, tuple(range(problem.x.rank))
        self._statistics_of, self._sums_of = cache(self._group_statistics), cache(self._group_sums)

    def parameter(self, name: str, selection: Selection) -> Values:
        return self._inputs.take(name, selection[1:2]).reshape(1, -1, *[1] * (len(selection) - 2))

    def statistics(self, selection: Selection) -> tuple[Expected, Expected]:
        if not self._problem.statistics_given:
            return self._spread(selection, self._statistics_of)
        groups, places = np.unique(selection[1] // self._problem.group_channels, return_inverse=True)
        shape = (len(selection[0]), len(places), *[1] * (len(selection) - 2))
        mean, inverse = (
            self._inputs.take(name, (selection[0], groups))[:, places].reshape(shape) for name in _PER_GROUP
        )
        return Expected(mean, 0.0), Expected(inverse, 0.0)

    def weighted_sums(self, selection: Selection) -> GradientSums:
        return GradientSums(*self._spread(selection, self._sums_of))

    def _spread(self, selection: Selection, of: Callable[[int, int], Sequence[Expected]]) -> tuple[Expected, Expected]:
        """Two quantities of each group, for each selected sample and channel."""
        groups, places = np.unique(selection[1] // self._problem.group_channels, return_inverse=True)
        rows = [[of(int(sample), int(group)) for group in groups] for sample in selection[0]]
        numbers = [[[(np.ravel(it.values)[0], np.ravel(it.tolerance)[0]) for it in two] for two in row] for row in rows]
        table = np.moveaxis(np.array(numbers)[:, places], (2, 3), (0, 1))
        first, second = table.reshape(*table.shape, *[1] * (len(selection) - 2))
        return Expected(*first), Expected(*second)

    def _slabs(self, sample: int, group: int) -> Iterator[Selection]:
        problem, size = self._problem, self._problem.group_channels
        chosen = (np.array([sample]), np.arange(group * size, (group + 1) * size), *[np.zeros(1, np.int64)] * 3)
        return slabs(chosen[: problem.x.rank], problem.x.lengths, self._axes[2:])

    def _group_statistics(self, sample: int, group: int) -> tuple[Expected, Expected]:
        values = (self._inputs.take("x", slab) for slab in self._slabs(sample, group))
        mean, variance = Moments.of(values, self._axes, self._problem.count, self._problem.accumulator)
        return mean, self.inverse_deviation(variance)

    def _group_sums(self, sample: int, group: int) -> GradientSums:
        return self.gradient_sums(self._slabs(sample, group), self._axes, weighted=True)


REFERENCE = GroupnormReference
