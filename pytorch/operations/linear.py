"""A compiled graph's Linear layer. Eager mode leaves these to PyTorch, since it has nothing to fuse with them."""

from __future__ import annotations

from typing import Any, NamedTuple

from hipfind.torch.operations.binding import Call, Json, Part, require_elements
from hipfind.torch.operations.conv import bias_fields
from hipfind.torch.operations.forms import Form, NoProblemError


class LinearOptions(NamedTuple):
    """The last arguments of `linear`."""

    tf32: bool
    activation: Any
    slope: Any


def fused_linear(call: Call, x: Form, w: Form, bias: Form | None, residual: Form | None, *rest: Any) -> None:
    """x and the residual are matrices: the graph has joined their leading axes."""
    options = LinearOptions(*rest)
    if (x.rank, w.rank) != (2, 2) or x.lengths[1] != w.lengths[1] or x.dtype != w.dtype:
        raise NoProblemError("x and w do not fit each other")
    require_elements(x, w)
    y = call.new((x.lengths[0], w.lengths[0]), x.dtype)
    tensors = {"x": call.packed(x), "w": call.packed(w), "y": y}
    operands = tensors | ({"bias": call.vector(bias, y.lengths[1])} if bias else {})
    operands |= {"residual": call.laid_out_like(residual, y)} if residual else {}
    fields: Json = bias_fields(bias) | {"residual": bool(residual), "activation": options.activation}
    fields |= {"math": "tf32"} if options.tf32 else {}
    call.parts, call.results = [Part("linear", "forward", tensors, fields, operands, {"slope": options.slope})], [y]
