"""How a batchnorm's strides map onto one of the kernels in kernels/src/norm/batch."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from hipfind.kernels.dtypes import DType
from hipfind.kernels.formulas import cached_unless_traced, gcd, least
from hipfind.solvers.common.shape import (
    Axis,
    axes_fields,
    length_fields,
    merged,
    positions,
    vectors_per_row,
)
from hipfind.solvers.norm.problem import BatchnormProblem
from hipfind.solvers.plan import ACCESS_BYTES, ceil_div

_MOST_AXES = 4


class BatchnormKind(IntEnum):
    FLAT = 0
    """Inference on packed channels-first data."""
    PLANES = 1
    """A channel is a set of contiguous planes, of any size and alignment."""
    COLUMNS = 2
    """The channels are contiguous, in whole vectors."""
    STRIDED = 3
    """Anything, one element at a time."""


@dataclass(frozen=True)
class BatchnormLayout:
    kind: BatchnormKind
    vector: int
    kept: list[Axis]
    """In the order of the parameters. Strides are in x, the output and dy."""
    reduced: list[Axis]
    fold: int = 1
    """How many rows of columns are read as one, to make whole vectors."""

    @property
    def has_columns(self) -> bool:
        return self.kind in (BatchnormKind.COLUMNS, BatchnormKind.STRIDED)

    @property
    def channels_inner(self) -> bool:
        """Whether neighbouring channels lie closer together in x than the elements of one channel."""
        return not self.reduced or 0 < _stride(self.kept) < _stride(self.reduced)

    @property
    def columns(self) -> int:
        return positions(self.kept) * self.fold

    @property
    def column_vectors(self) -> int:
        return ceil_div(self.columns, self.vector)

    @property
    def items(self) -> int:
        """The accesses per channel, or per vector of columns."""
        if self.kind == BatchnormKind.PLANES:
            return self._plane_vectors[0] * positions(self.reduced[1:])
        return positions(self.reduced) // self.fold

    @property
    def plane_alignment(self) -> int:
        """The widest vector that no plane starts or ends inside."""
        return gcd(self.vector, self.reduced[0].length, _stride(self.kept), _stride(self.reduced[1:]))

    @property
    def _plane_vectors(self) -> tuple[int, int]:
        return vectors_per_row(self.reduced[0].length, (_stride(self.kept), _stride(self.reduced[1:])), self.vector)

    def fields(self, index: DType) -> tuple[int, ...]:
        """The kernel's shape struct."""
        channels = length_fields(positions(self.kept), index)
        match self.kind:
            case BatchnormKind.FLAT:
                plane = self.reduced[0].length
                return self.columns * self.items, least(1, plane % self.vector), *length_fields(plane, index), *channels
            case BatchnormKind.PLANES:
                vectors, ragged = self._plane_vectors
                sizes = self.columns, _stride(self.kept), _stride(self.reduced[1:]), self.reduced[0].length, self.items
                return *sizes, ragged, *length_fields(vectors, index)
            case BatchnormKind.COLUMNS:
                return self.columns, self.items, _stride(self.reduced) * self.fold, *channels
            case BatchnormKind.STRIDED:
                kept, reduced = (axes_fields(axes, _MOST_AXES, 3, index) for axes in (self.kept, self.reduced))
                return self.columns, self.items, *channels, *kept, *reduced


def _stride(axes: list[Axis]) -> int:
    return axes[0].strides[0] if axes else 0


def has_sums(problem: BatchnormProblem) -> bool:
    """Whether a channel must be summed before its outputs can be written."""
    return problem.direction == "backward" or not problem.statistics_given


def read_tensors(problem: BatchnormProblem) -> int:
    """How many tensors as large as x are read."""
    return sum(name in problem.operands for name in ("x", "dy", "residual"))


@cached_unless_traced
def layout_of(problem: BatchnormProblem, dynamic: bool, may_fold: bool) -> BatchnormLayout:
    """The fastest kernel that fits. A dynamic program has only vectors of the full width."""
    x = problem.x
    tensors = (x, problem.data[problem.output], problem.y)
    axes = [Axis(length, tuple(each.strides[axis] for each in tensors)) for axis, length in enumerate(x.lengths)]
    reduced = merged(axes[axis] for axis in problem.reduced_axes)
    in_parameters = (1,) if problem.spatial else problem.parameter(x.dtype).strides[1:]
    ordered = (Axis(axis.length, (*axis.strides, at)) for axis, at in zip(axes[1:], in_parameters, strict=False))
    kept = [Axis(axis.length, axis.strides[:3]) for axis in merged(ordered, order_by=3)]
    full = ACCESS_BYTES // x.dtype.size
    strided = BatchnormLayout(BatchnormKind.STRIDED, 1, kept, reduced)
    if len(kept) > 1 or any(tensor.strides != x.strides for tensor in tensors):
        return strided

    if _stride(kept) == 1 and len(reduced) <= 1:
        width, rows = kept[0].length, positions(reduced)
        aligned = gcd(full, width, _stride(reduced))
        fold = gcd(full // aligned, rows) if may_fold and _stride(reduced) == width else 1
        if aligned * fold == full or (aligned * fold > 1 and not dynamic):
            return BatchnormLayout(BatchnormKind.COLUMNS, aligned * fold, kept, reduced, fold)
    elif _stride(reduced) == 1 and len(reduced) <= 2 and reduced[0].length >= full:
        if has_sums(problem):
            return BatchnormLayout(BatchnormKind.PLANES, full, kept, reduced)
        if x.is_packed():
            return BatchnormLayout(BatchnormKind.FLAT, full, kept, reduced)
    return strided
