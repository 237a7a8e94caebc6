"""Large sums, means, minima and maxima."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from hipfind.torch.operations.binding import Binding, Call, Part, TooSmallError, require_elements
from hipfind.torch.operations.forms import Form, NoProblemError

LEAST_ELEMENTS = 2**20
"""A smaller reduction, layer norm or adaptive pooling takes the GPU so little time that no kernel can save any."""


def is_small(elements: int) -> bool:
    return elements < LEAST_ELEMENTS


def _reduce(op: str, call: Call, x: Form, dims: Sequence[int] | None, keepdim: bool, dtype: object = None) -> None:
    if not x.dtype.is_floating_point:
        raise TooSmallError
    require_elements(x)
    if dtype not in (None, x.dtype):
        raise NoProblemError("the reduction changes the type")
    axes = tuple(sorted(axis + x.rank if axis < 0 else axis for axis in dims or range(x.rank)))
    if not axes or len(set(axes)) < len(axes) or axes[0] < 0 or axes[-1] >= x.rank or x.order is None:
        raise NoProblemError("x has gaps, or the axes are not its own")
    kept = [1 if axis in axes else length for axis, length in enumerate(x.lengths)]
    y = call.new([length for axis, length in enumerate(kept) if keepdim or axis not in axes], x.dtype)
    fields = {"op": op, "axes": axes, "propagate_nan": op in ("min", "max")}
    call.parts.append(Part("reduce", "forward", {"x": x}, fields, {"x": x, "y": y}, {}))
    call.results = (y,)


BINDINGS = tuple(
    Binding(f"aten::{name}", partial(_reduce, op), is_too_small=is_small)
    for name, op in (("sum.dim_IntList", "add"), ("mean.dim", "mean"), ("amin", "min"), ("amax", "max"))
)
