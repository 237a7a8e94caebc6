"""Pooling in float64, from its definition."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hipfind.solvers.common.reference import Expected, HardData, Inputs, Reference, Selection, Uniform, Values

if TYPE_CHECKING:
    from hipfind.solvers.pooling.problem import PoolingProblem

Positions = NDArray[np.int64]
_FP32_EPSILON = 2.0**-24


class PoolingReference(Reference):
    def __init__(self, problem: PoolingProblem) -> None:
        self._problem = problem
        self._sizes = problem.x.lengths[2:]
        self._starts, self._ends = zip(*(_windows(problem, axis) for axis in range(len(self._sizes))), strict=True)
        """Per axis, the bounds of each output's window. `_lows` and `_highs` bound its part inside the image."""
        self._lows = [np.maximum(starts, 0) for starts in self._starts]
        self._highs = [np.minimum(ends, size) for ends, size in zip(self._ends, self._sizes, strict=True)]

    def distribution(self, name: str) -> Uniform:
        if name == "indices":
            return Uniform(0, self._problem.indexed_positions)
        # Mostly negative, so that padding taken for zero would win.
        return Uniform(-1.0, 0.125) if (name, self._problem.mode) == ("x", "max") else Uniform()

    def hard_data(self, random: np.random.Generator) -> Sequence[HardData]:
        problem, wide = self._problem, Uniform(0.5, 1, either_sign=True, doublings=10)
        name, rare = "x" if problem.direction == "forward" else "dy", 0.2 / problem.taps
        sets = [
            HardData("values of a wide range", {name: wide}),
            HardData("NaNs and infinities", {name: replace(wide, nan_share=rare, infinity_share=rare)}),
        ]
        has_ties = name == "x" and "indices" in problem.operands
        return [*sets, HardData("ties", {"x": Uniform(-3, 3, whole=True)})] if has_ties else sets

    def contents(self, name: str) -> NDArray[Any] | None:
        """Image indices that each point into their own window, as those of a forward pass do."""
        problem = self._problem
        if name != "indices" or problem.index_mode != "image" or problem.index_type is None:
            return None
        random = np.random.default_rng(0)
        batch, channels, *outputs = problem.y.lengths
        shape = (batch if problem.y.elements < 2**20 else 1, channels, *outputs)
        indices = np.zeros(shape, np.int64)
        for axis, size in enumerate(self._sizes):
            lows, highs = (self._along(bounds[axis], axis) for bounds in (self._lows, self._highs))
            indices = indices * size + random.integers(lows, highs, shape)
        return indices.astype(problem.index_type.numpy)

    def cost(self, name: str, counts: tuple[int, ...]) -> int:
        problem = self._problem
        if problem.direction == "forward":
            reach, limits = problem.largest_window, self._sizes
        else:
            limits = problem.y.lengths[2:]
            if problem.adaptive:
                reach = tuple(outputs // size + 2 for outputs, size in zip(limits, self._sizes, strict=True))
            else:
                reach = tuple(-(-taps // stride) for taps, stride in zip(problem.window, problem.strides, strict=True))
        read = prod(min(count * each, limit) for count, each, limit in zip(counts[2:], reach, limits, strict=True))
        return counts[0] * counts[1] * (read + prod(counts[2:])) * 8

    def expected(self, name: str, selection: Selection, inputs: Inputs) -> Expected:
        is_max = self._problem.mode == "max"
        if self._problem.direction == "backward":
            return self._max_gradient(selection, inputs) if is_max else self._average_gradient(selection, inputs)
        x, _, spans = self._read("x", selection, inputs, self._lows, self._highs)
        if is_max:
            return self._maximum(name, selection, x, spans)
        x, divisors = np.stack([x, np.abs(x)]), self._divisors(selection[2:])
        return self._summed(_sum_spans(x, spans) / divisors)

    def _read(
        self, name: str, selection: Selection, inputs: Inputs, lows: list[Positions], highs: list[Positions]
    ) -> tuple[Values, Selection, list[list[slice]]]:
        """The part of an input that the selected outputs depend on, where it lies, and each output's span of it."""
        needed, spans = [], []
        for chosen, low, high in zip(selection[2:], lows, highs, strict=True):
            bounds = np.stack([low[chosen], high[chosen]], axis=1)
            # Position 0 keeps the selection from being empty where strides skip every chosen element.
            positions = np.unique(np.concatenate([[0], *(np.arange(*pair) for pair in bounds)]))
            needed.append(positions)
            spans.append([slice(*pair) for pair in np.searchsorted(positions, bounds)])
        where = (*selection[:2], *needed)
        return inputs.take(name, where), where, spans

    def _maximum(self, name: str, selection: Selection, x: Values, spans: list[list[slice]]) -> Expected:
        """Axis by axis from the fastest, so that in row-major order the first maximum wins, or the last NaN."""
        problem, index, weight = self._problem, np.zeros(x.shape, np.int64), 1
        for axis in reversed(range(len(spans))):
            image = problem.index_mode == "image"
            values, indices = [], []
            for output, span in zip(selection[axis + 2], spans[axis], strict=True):
                part = (slice(None),) * (axis + 2) + (span,)
                best, nans = x[part].argmax(axis + 2, keepdims=True), np.flip(np.isnan(x[part]), axis + 2)
                last_nan = nans.shape[axis + 2] - 1 - nans.argmax(axis + 2, keepdims=True)
                best = np.where(nans.any(axis + 2, keepdims=True), last_nan, best)
                position = self._lows[axis][output] + best - (0 if image else self._starts[axis][output])
                values.append(np.take_along_axis(x[part], best, axis + 2))
                indices.append(np.take_along_axis(index[part], best, axis + 2) + position * weight)
            x, index = np.concatenate(values, axis + 2), np.concatenate(indices, axis + 2)
            weight *= self._sizes[axis] if image else problem.window[axis]
        return Expected(index.astype(np.float64) if name == "indices" else x, 0.0)

    def _read_covering(
        self, name: str, selection: Selection, inputs: Inputs
    ) -> tuple[Values, Selection, list[list[slice]]]:
        """As `_read`, for the outputs whose windows hold the selected elements of dx."""
        everywhere = [np.arange(size) for size in self._sizes]
        firsts = [np.searchsorted(highs, at, "right") for highs, at in zip(self._highs, everywhere, strict=True)]
        ends = [np.searchsorted(lows, at, "right") for lows, at in zip(self._lows, everywhere, strict=True)]
        return self._read(name, selection, inputs, firsts, ends)

    def _average_gradient(self, selection: Selection, inputs: Inputs) -> Expected:
        dy, where, spans = self._read_covering("dy", selection, inputs)
        return self._summed(_sum_spans(np.stack([dy, np.abs(dy)]) / self._divisors(where[2:]), spans))

    def _max_gradient(self, selection: Selection, inputs: Inputs) -> Expected:
        """Each dy goes where its index points. One that points outside its window or the image goes nowhere."""
        dy, where, _ = self._read_covering("dy", selection, inputs)
        image = self._problem.index_mode == "image"
        index = inputs.take("indices", where).astype(np.int64)
        lands = index < self._problem.indexed_positions
        positions = np.unravel_index(np.where(lands, index, 0), self._sizes if image else self._problem.window)
        targets = list(np.indices(dy.shape)[:2])
        for axis, (position, outputs, chosen) in enumerate(zip(positions, where[2:], selection[2:], strict=True)):
            start = self._along(self._starts[axis][outputs], axis)
            at = position if image else position + start
            target = np.searchsorted(chosen, at).clip(max=len(chosen) - 1)
            lands &= (chosen[target] == at) & (at >= start) & (at < self._along(self._ends[axis][outputs], axis))
            targets.append(target)
        sums = np.zeros((2, *map(len, selection)))
        for total, terms in zip(sums, (dy, np.abs(dy)), strict=True):
            np.add.at(total, tuple(target[lands] for target in targets), terms[lands])
        return self._summed(sums)

    def _divisors(self, outputs: Selection) -> Values:
        divisors = np.ones(())
        if self._problem.mode == "avg_in":
            return divisors * self._problem.taps
        for axis, chosen in enumerate(outputs):
            counted = self._highs[axis] - self._lows[axis]
            if self._problem.mode == "avg_padded":
                counted = (
                    np.minimum(self._ends[axis], self._sizes[axis] + self._problem.pads[axis]) - self._starts[axis]
                )
            divisors = divisors * self._along(counted[chosen], axis)
        return divisors

    def _summed(self, sums: Values) -> Expected:
        """From the sums of the terms and of their magnitudes, allowing for fp32 accumulation in any order."""
        return Expected(sums[0], sums[1] * _FP32_EPSILON * (8 + self._problem.taps**0.5))

    def _along(self, values: Positions, axis: int) -> Positions:
        """One spatial axis's values, shaped to broadcast against a tensor."""
        return values.reshape(-1, *[1] * (len(self._sizes) - 1 - axis))


def _windows(problem: PoolingProblem, axis: int) -> tuple[Positions, Positions]:
    """Where each output's window starts and ends along one spatial axis."""
    size, outputs = problem.x.lengths[2 + axis], problem.y.lengths[2 + axis]
    numbers = np.arange(outputs, dtype=np.int64)
    if problem.adaptive:
        return numbers * size // outputs, -(-(numbers + 1) * size // outputs)
    starts = numbers * problem.strides[axis] - problem.pads[axis]
    return starts, starts + problem.window[axis]


def _sum_spans(values: Values, spans: list[list[slice]]) -> Values:
    """Sums each span along each of the last axes."""
    for axis, axis_spans in enumerate(spans, values.ndim - len(spans)):
        values = np.stack([values[(slice(None),) * axis + (span,)].sum(axis) for span in axis_spans], axis)
    return values


REFERENCE = PoolingReference
