"""What references that add many terms share: reading them in pieces, and the error that a sum may have."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod, sqrt

import numpy as np

from hipfind.kernels.dtypes import DType
from hipfind.solvers.common.reference import Selection

SLAB_ELEMENTS = 2**22
ROUNDING = {DType.FP32: 2.0**-23, DType.FP64: 2.0**-50}
"""The relative error of one step in each accumulator type. For fp64 it covers the reference's own steps too."""


def slabs(selection: Selection, lengths: Sequence[int], axes: Sequence[int]) -> Iterator[Selection]:
    """`selection` with all of each of `axes` in turn, in row-major order and in pieces of a bounded size."""
    if not axes:
        yield selection
        return
    axis, *rest = axes
    kept = prod(len(indices) for other, indices in enumerate(selection) if other not in axes)
    step = max(1, SLAB_ELEMENTS // (kept * prod(lengths[other] for other in rest)))
    for start in range(0, lengths[axis], step):
        part = np.arange(start, min(start + step, lengths[axis]))
        yield from slabs((*selection[:axis], part, *selection[axis + 1 :]), lengths, rest)


def summing_error(accumulator: DType, count: int) -> float:
    """The error allowed in a sum, relative to its size plus the root of its terms' summed squares.

    Roundings add up like a random walk. The cap keeps the check on a long sum sharp, and so rules out a kernel that
    adds many millions of terms one after another.
    """
    return ROUNDING[accumulator] * (8 + min(sqrt(count), 512))
