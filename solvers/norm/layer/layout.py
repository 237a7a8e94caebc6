"""How a layer norm's strides map onto the rows and items of its kernels (kernels/src/norm/layer/shape.h)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from hipfind.kernels.formulas import cached_unless_traced, gcd
from hipfind.solvers.common.shape import Axis, merged, positions
from hipfind.solvers.norm.problem import RowNormProblem
from hipfind.solvers.plan import ACCESS_BYTES


@dataclass(frozen=True)
class RowLayout:
    rows_inner: bool
    """Whether neighbouring rows lie closer together than a row's elements, as over the channels of an NCHW image."""
    vector: int
    kept: list[Axis]
    """In the order of the statistics. The first of these, or else of `reduced`, counts whole vectors."""
    reduced: list[Axis]
    """In the order of the parameters."""
    tensors: int
    """How many strides an axis has: one for all the tensors, or one each for x, the output and dy."""

    @property
    def row_vectors(self) -> int:
        return positions(self.kept)

    @property
    def items(self) -> int:
        return positions(self.reduced)

    @property
    def item_rows(self) -> int:
        return self.vector if self.rows_inner else 1


def scalar_layout(problem: RowNormProblem) -> RowLayout:
    """One element at a time, which suits any strides."""
    x, all_three = problem.x, (problem.x, problem.dx or problem.y, problem.y)
    tensors = (x,) if all(each.strides == x.strides for each in all_three) else all_three

    def in_logical_order(axes: Sequence[int]) -> list[Axis]:
        found, inner = [], 1
        for axis in reversed(axes):
            found.append(Axis(x.lengths[axis], (inner, *(each.strides[axis] for each in tensors))))
            inner *= x.lengths[axis]
        return [Axis(length, strides[1:]) for length, strides in merged(found)]

    kept = in_logical_order([axis for axis in range(x.rank) if axis not in problem.axes])
    reduced = in_logical_order(problem.axes)
    rows_inner = bool(kept) and (not reduced or 0 < kept[0].strides[0] < reduced[0].strides[0])
    return RowLayout(rows_inner, 1, kept, reduced, len(tensors))


@cached_unless_traced
def layout_of(problem: RowNormProblem, dynamic: bool) -> RowLayout:
    """With the widest vectors that fit. A dynamic program has only those of the full width."""
    scalar, full = scalar_layout(problem), ACCESS_BYTES // problem.x.dtype.size
    along, others = (scalar.kept, scalar.reduced) if scalar.rows_inner else (scalar.reduced, scalar.kept)
    if not along or any(stride != 1 for stride in along[0].strides):
        return scalar
    widest = gcd(full, along[0].length, *(stride for axis in (*along[1:], *others) for stride in axis.strides))
    if dynamic and widest != full:
        return scalar
    vector = full if dynamic else widest
    along = [Axis(along[0].length // vector, (vector,) * scalar.tensors), *along[1:]]
    kept, reduced = (along, others) if scalar.rows_inner else (others, along)
    return RowLayout(scalar.rows_inner, vector, kept, reduced, scalar.tensors)
