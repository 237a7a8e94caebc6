"""The float64 reference for Linear layers: the convolution's, with each row as an image of one pixel.

Rows are picked by their logical indices, so it shares nothing with the merging of axes on which the solvers rely.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np

from hipfind.solvers.common.reference import Expected, HardData, Inputs, Placed, Reference, Selection, Uniform, Values
from hipfind.solvers.conv.reference import conv_reference
from hipfind.solvers.linear.problem import LinearProblem

_WEIGHTS = ("w", "dw")
_PIXEL = (np.zeros(1, np.int64),) * 2


class LinearReference(Reference):
    def __init__(self, problem: LinearProblem) -> None:
        self._problem = problem
        self._convolution = conv_reference(problem.packed_convolution)

    def distribution(self, name: str) -> Uniform:
        return self._convolution.distribution(name)

    def hard_data(self, random: np.random.Generator) -> Sequence[HardData]:
        """The convolution's. Where it has chosen elements to compare, those are the ends of each axis here."""
        return [
            replace(
                data,
                placed={name: self._placed(name, placed) for name, placed in data.placed.items()},
                selections={name: self._ends(name) for name in data.selections},
            )
            for data in self._convolution.hard_data(random)
        ]

    def cost(self, name: str, counts: tuple[int, ...]) -> int:
        return self._convolution.cost(name, (prod(counts[:-1]), counts[-1], 1, 1))

    def expected(self, name: str, selection: Selection, inputs: Inputs) -> Expected:
        if name in _WEIGHTS:  # a sum over all the rows
            leading, first = tuple(map(np.arange, self._problem.x.lengths[:-1])), selection[0]
        else:
            leading, first = selection[:-1], np.arange(prod(map(len, selection[:-1])))
        found = self._convolution.expected(name, (first, selection[-1], *_PIXEL), _RowsAsImages(inputs, leading))

        def shaped(values: Values | float) -> Values:
            return np.broadcast_to(values, found.values.shape).reshape([len(each) for each in selection])

        return Expected(shaped(found.values), shaped(found.tolerance), [shaped(each) for each in found.also_right])

    def _placed(self, name: str, placed: Placed) -> Placed:
        """The first and the last row get the convolution's outlier and infinity, and the second row gets a NaN."""
        indices, values = placed.indices[:, :2], placed.values
        if name in _WEIGHTS:
            return Placed(indices, values)
        lengths = self._problem.operands[name].tensor.lengths
        if self._problem.rows > 2 and self._problem.direction != "backward_weights":
            indices, values = np.vstack([indices, [1, 0]]), np.append(values, np.nan)
        rows, features = indices.T
        return Placed(np.stack(np.unravel_index(rows * lengths[-1] + features, lengths), axis=1), values)

    def _ends(self, name: str) -> Selection:
        lengths = self._problem.operands[name].tensor.lengths
        return tuple(np.unique(np.array([0, 1, -1], np.int64) % length) for length in lengths)


class _RowsAsImages:
    """The inputs as the convolution's reference reads them. Its batch is the rows at these leading indices."""

    def __init__(self, inputs: Inputs, leading: Selection) -> None:
        self._inputs, self._leading, self.scalars = inputs, leading, inputs.scalars

    def take(self, name: str, selection: Selection) -> Values:
        if len(selection) == 1:  # a vector of a step
            return self._inputs.take(name, selection)
        first, features, *_ = selection
        if name in _WEIGHTS:
            return self._inputs.take(name, (first, features))[..., None, None]
        return self._inputs.take(name, (*self._leading, features)).reshape(-1, len(features), 1, 1)[first]


REFERENCE = LinearReference
