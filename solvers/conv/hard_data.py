"""The inputs on which a subtly wrong convolution fails."""

from __future__ import annotations

from collections.abc import Callable
from math import sqrt

import numpy as np

from hipfind.kernels.dtypes import DType
from hipfind.solvers.common.reference import HardData, Placed, Selection, Uniform
from hipfind.solvers.conv.problem import ConvProblem

_OUTLIER = 1e7
"""Times the size of an ordinary sum."""
_FP16_OUTLIER = 2.0**15
_CORNERS_BUDGET = 5 * 10**6
"""In the operations that `Reference.cost` counts."""

Cost = Callable[[str, tuple[int, ...]], int]


def hard_data(problem: ConvProblem, terms: int, cost: Cost) -> list[HardData]:
    """`terms` is the length of an output's sum."""
    g, output = problem.geometry, problem.output_name
    inputs = [name for name in (g.x_name, g.w_name, g.y_name) if name != output]
    wide = dict.fromkeys(problem.operands, Uniform(-3, 3, doublings=2))
    sets = [HardData("values of a wider range", wide, scalars={"slope": -0.3})]
    if problem.dtype == DType.FP16 and problem.direction != "forward":
        # Most are subnormal, as they are without a loss scale. The other input brings the result back to a usual size.
        tiny = dict.fromkeys(inputs, Uniform(-3000, 3000, doublings=2)) | {"dy": Uniform(-3e-5, 3e-5, doublings=2)}
        sets = [HardData("tiny gradients", tiny)]

    # Away from zero, an outlier stands out in every sum that it is a term of.
    ordinary = dict.fromkeys(inputs, Uniform(0.5, 1, either_sign=True))
    outlier = _FP16_OUTLIER if problem.dtype == DType.FP16 else _OUTLIER * sqrt(terms)
    corners = _corners(problem, output, cost)
    for name in inputs:
        # Elsewhere a NaN would fill a whole channel of the output, and hide the other two.
        with_nan = name != g.w_name and g.direction != "backward_weights"
        placed = {name: _in_corners(problem.operands[name].tensor.lengths, outlier, with_nan)}
        sets.append(HardData(f"an infinity and an outlier in {name}", ordinary, placed, selections=corners))
    return sets


def _in_corners(lengths: tuple[int, ...], outlier: float, with_nan: bool) -> Placed:
    """At the edges, where a kernel's tiles overhang, and where some of the filter's taps meet nothing."""
    outer, channel, *far = (length - 1 for length in lengths)
    near = [0] * len(far)
    values = {(outer, 0, *near[:-1], far[-1]): np.nan} if with_nan else {}
    values |= {(0, channel, *near): outlier, (outer, 0, *far): np.inf}
    return Placed(np.array(list(values), np.int64), np.array(list(values.values())))


def _corners(problem: ConvProblem, output: str, cost: Cost) -> dict[str, Selection]:
    """The outputs around those that `_in_corners` reaches, in their group and the next. None if that costs too much."""
    lengths = problem.operands[output].tensor.lengths
    channels = [np.array([0, length // problem.groups % length, length - 1], np.int64) for length in lengths[:2]]
    for reach in (4, 2, 1):
        places = [np.arange(-reach, reach, dtype=np.int64) % length for length in lengths[2:]]
        selection = tuple(map(np.unique, channels + places))
        if cost(output, tuple(map(len, selection))) <= _CORNERS_BUDGET:
            return {output: selection}
    return {}
