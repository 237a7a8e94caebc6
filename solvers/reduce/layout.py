"""How a reduction's strides map onto one of the three kernels of kernels/src/reduce/reduce.hip."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from math import prod

from hipfind.kernels.dtypes import DType
from hipfind.kernels.formulas import cached_unless_traced, gcd
from hipfind.solvers.common.shape import (
    Axis,
    axes_fields,
    length_fields,
    merged,
    positions,
    power_of_two,
    vectors_per_row,
)
from hipfind.solvers.plan import ACCESS_BYTES, ceil_div
from hipfind.solvers.reduce.problem import ReduceProblem
from hipfind.solvers.spelling.values import MAX_RANK

_MOST_VECTOR_AXES = 3
"""The vectorised kernels take this many kept axes and as many reduced ones, which covers any packed tensor."""
_SECTOR_BYTES = 32


class ReduceKind(IntEnum):
    ROWS = 0
    """The contiguous axis is reduced. Rows may have any length and alignment."""
    COLUMNS = 1
    """The contiguous axis is kept, in whole vectors."""
    STRIDED = 2
    """Anything, one element at a time."""


@dataclass(frozen=True)
class ReduceLayout:
    kind: ReduceKind
    vector: int
    kept: list[Axis]
    """With strides in x and y."""
    reduced: list[Axis]
    """With strides in x and in the index."""
    fold: int = 1
    """How many rows are read as one, to make whole vectors. Only a split can: its second launch unfolds them."""

    @property
    def outputs(self) -> int:
        """The results of the first launch."""
        return positions(self.kept) * self.fold

    @property
    def owners(self) -> int:
        """The groups of threads that the first launch needs."""
        return self.outputs if self.kind == ReduceKind.ROWS else ceil_div(self.outputs, self.vector)

    @property
    def items(self) -> int:
        """The accesses that each group shares out."""
        if self.kind == ReduceKind.ROWS:
            return self._row_vectors[0] * positions(self.reduced[1:])
        return positions(self.reduced) // self.fold

    @property
    def _row_vectors(self) -> tuple[int, int]:
        row, *rows = self.reduced
        return vectors_per_row(row.length, (axis.strides[0] for axis in (*rows, *self.kept)), self.vector)

    def fields(self, index: DType) -> tuple[int, ...]:
        """The kernel's RowShape or ColumnShape."""
        kept, reduced, tail = self.kept, self.reduced, 0
        if self.kind == ReduceKind.ROWS:
            row, *rows = reduced
            vectors, ragged = self._row_vectors
            return (
                *(self.outputs, self.items, row.length, row.strides[1], ragged),
                *length_fields(vectors, index),
                *axes_fields(kept, _MOST_VECTOR_AXES, 2, index),
                *axes_fields(rows, _MOST_VECTOR_AXES - 1, 2, index),
            )
        if self.fold > 1:
            tail = reduced[0].length % self.fold * kept[0].length
            kept = [Axis(kept[0].length * self.fold, (1, 0)), *kept[1:]]
            reduced = [Axis(self.items, tuple(stride * self.fold for stride in reduced[0].strides))]
        most = _MOST_VECTOR_AXES if self.kind == ReduceKind.COLUMNS else MAX_RANK
        return self.outputs, self.items, tail, *axes_fields(kept, most, 2, index), *axes_fields(reduced, most, 2, index)

    def of_partials(self, slices: int) -> ReduceLayout:
        """The second launch of a split. It reads one row of `outputs` partial results per slice."""
        kept: list[Axis] = []
        reduced: list[Axis] = []
        stride = 1
        for axis in self.kept:
            kept.append(Axis(axis.length, (stride, axis.strides[1])))
            stride *= axis.length
            if self.fold > 1 and not reduced:
                reduced.append(Axis(self.fold, (stride, self.reduced[0].strides[1])))
                stride *= self.fold
        return ReduceLayout(ReduceKind.STRIDED, 1, kept, [*reduced, Axis(slices, (stride, 0))])


@cached_unless_traced
def layout_of(problem: ReduceProblem, dynamic: bool, split: bool) -> ReduceLayout:
    """The fastest kernel that fits. A dynamic program has only vectors of the full width."""
    x, y, axes = problem.x, problem.y, problem.axes
    index_strides = {axis: prod(x.lengths[later] for later in axes if later > axis) * problem.indices for axis in axes}
    kept = merged(Axis(y.lengths[axis], (x.strides[axis], y.strides[axis])) for axis in range(x.rank))
    reduced = merged(Axis(x.lengths[axis], (x.strides[axis], index_strides[axis])) for axis in axes)
    full = ACCESS_BYTES // x.dtype.size
    strided = ReduceLayout(ReduceKind.STRIDED, 1, kept, reduced)
    if max(len(kept), len(reduced)) > _MOST_VECTOR_AXES:
        return strided

    if reduced and reduced[0].strides[0] == 1:
        length = reduced[0].length
        if kept and len(reduced) > 1 and length * x.dtype.size < _SECTOR_BYTES:
            return strided  # one result's rows would each use a sliver of a sector, and its neighbours' the rest
        return ReduceLayout(ReduceKind.ROWS, full if dynamic else min(full, power_of_two(length)), kept, reduced)

    if kept and kept[0].strides[0] == 1:
        width = kept[0].length
        outer = gcd(full, *(axis.strides[0] for axis in kept[1:]))
        aligned = gcd(outer, width, *(axis.strides[0] for axis in reduced))
        foldable = split and outer == full and len(reduced) == 1 and reduced[0].strides[0] == width
        if aligned < full and foldable and reduced[0].length >= 4 * full:
            return ReduceLayout(ReduceKind.COLUMNS, full, kept, reduced, fold=full // aligned)
        if aligned == full or (aligned > 1 and not dynamic):
            return ReduceLayout(ReduceKind.COLUMNS, aligned, kept, reduced)
    return strided
