"""Reduction in float64, from its definition."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod, sqrt

import numpy as np

from hipfind.solvers.common.reference import Expected, HardData, Inputs, Placed, Reference, Selection, Uniform, Values
from hipfind.solvers.common.summing import ROUNDING, slabs, summing_error
from hipfind.solvers.reduce.problem import SELECTING_OPS, ReduceProblem

_MOST_PLACED = 4096


class ReduceReference(Reference):
    def __init__(self, problem: ReduceProblem) -> None:
        self._problem = problem

    def distribution(self, name: str) -> Uniform:
        if name == "x" and self._problem.op == "mul":  # near 1, so that a long product neither vanishes nor overflows
            reach = min(0.5, 2 / sqrt(self._problem.count))
            return Uniform(1 - reach, 1 + reach)
        return Uniform()

    def hard_data(self, random: np.random.Generator) -> Sequence[HardData]:
        problem, rare = self._problem, 0.3 / self._problem.count
        if problem.op == "mul":
            wide, extreme = replace(self.distribution("x"), either_sign=True), 3.0
        else:
            wide, extreme = Uniform(0.5, 1, either_sign=True, doublings=10), -2048.0 if problem.op == "min" else 2048.0
        special = replace(wide, nan_share=rare, infinity_share=rare)
        sets = [
            HardData("values of a wide range", {"x": wide}),
            HardData("a lone extreme in each row", {"x": wide}, {"x": self._one_in_each_row(extreme, 1, random)}),
            HardData("NaNs and infinities", {"x": special}, {"x": self._one_in_each_row(np.nan, 3, random)}),
        ]
        if problem.indices:
            sets.append(HardData("ties", {"x": Uniform(-3, 3, whole=True)}))
        sets = [replace(each, scalars=problem.scalars) for each in sets]
        sets.append(HardData("another alpha", scalars={"beta": problem.beta}, needs="alpha"))
        if problem.beta:  # y is no input otherwise
            sets.append(HardData("another beta", scalars={"alpha": problem.alpha}, needs="beta"))
        return sets

    def _one_in_each_row(self, value: float, every: int, random: np.random.Generator) -> Placed:
        """In every `every`th of the last rows: at the row's end, at its start, beside those, and then anywhere."""
        x, y, count = self._problem.x, self._problem.y, self._problem.count
        rows = np.arange(y.elements - 1, -1, -every)[:_MOST_PLACED]
        places = np.concatenate([np.array([-1, 0, -2, 1]) % count, random.integers(count, size=len(rows))])
        reduced = [whole // kept for whole, kept in zip(x.lengths, y.lengths, strict=True)]
        indices = np.add(np.unravel_index(rows, y.lengths), np.unravel_index(places[: len(rows)], reduced))
        return Placed(indices.T, np.full(len(rows), value))

    def cost(self, name: str, counts: tuple[int, ...]) -> int:
        return 4 * prod(counts) * self._problem.count

    def expected(self, name: str, selection: Selection, inputs: Inputs) -> Expected:
        problem = self._problem
        shape = tuple(map(len, selection))
        rows = self._rows(selection, inputs)
        error: Values | float = 0.0
        if name == "indices":
            return Expected(self._first_indices(rows).reshape(shape), 0.0)
        if problem.op in SELECTING_OPS:
            result = self._extreme(np.stack([self._extreme(part) for part in rows], axis=1))
        elif problem.op == "mul":
            result = np.prod([part.prod(axis=1) for part in rows], axis=0)
            error = np.abs(result) * ROUNDING[problem.accumulator] * (8 + 4 * sqrt(problem.count))
        else:
            result, error = self._sum(rows)

        alpha, beta = inputs.scalars["alpha"], inputs.scalars["beta"]
        old = beta * inputs.take("y", selection).ravel() if beta else 0.0
        tolerance = abs(alpha) * error + ROUNDING[problem.accumulator] * (np.abs(alpha * result) + np.abs(old))
        return Expected((alpha * result + old).reshape(shape), tolerance.reshape(shape))

    def _rows(self, selection: Selection, inputs: Inputs) -> Iterator[Values]:
        """Matrices with one row per selected result. Side by side, they hold its elements in index order."""
        axes = self._problem.axes
        for slab in slabs(selection, self._problem.x.lengths, axes):
            reduced_last = np.moveaxis(inputs.take("x", slab), axes, range(-len(axes), 0))
            rows = reduced_last.reshape(prod(map(len, selection)), -1)
            yield np.abs(rows) if self._problem.op in ("amax", "norm1") else rows

    def _sum(self, rows: Iterator[Values]) -> tuple[Values, Values]:
        problem = self._problem
        total = squares = np.zeros(1)
        for part in rows:
            terms = part * part if problem.op == "norm2" else part
            total = total + terms.sum(axis=1)
            squares = squares + np.einsum("ij,ij->i", terms, terms)
        error = summing_error(problem.accumulator, problem.count) * (np.abs(total) + np.sqrt(squares))
        if problem.op == "mean":
            return total / problem.count, error / problem.count
        if problem.op == "norm2":
            return np.sqrt(total), np.sqrt(total + error) - np.sqrt(total)
        return total, error

    def _extreme(self, rows: Values) -> Values:
        smaller, larger = (np.minimum, np.maximum) if self._problem.propagate_nan else (np.fmin, np.fmax)
        return np.asarray((smaller if self._problem.op == "min" else larger).reduce(rows, axis=1))

    def _first_indices(self, rows: Iterator[Values]) -> Values:
        """Where each result first occurs. In a row of nothing but NaNs, that is its start."""

        def first(part: Values) -> tuple[Values, Values]:
            extreme = self._extreme(part)[:, None]
            found = (part == extreme) | (np.isnan(part) & np.isnan(extreme))
            return extreme, found.argmax(axis=1, keepdims=True).astype(np.float64)

        extremes, indices, start = [], [], 0
        for part in rows:
            extreme, at = first(part)
            extremes.append(extreme)
            indices.append(start + at)
            start += part.shape[1]
        _, winning_part = first(np.hstack(extremes))
        return np.take_along_axis(np.hstack(indices), winning_part.astype(np.intp), axis=1)


REFERENCE = ReduceReference
