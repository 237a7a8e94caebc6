"""A compiled graph's Linear layer. Eager mode leaves these to PyTorch, since it has nothing to fuse with them."""

from __future__ import annotations

from dataclasses import replace

from hipfind.solvers.steps.problem import lengths_after
from hipfind.torch.operations.binding import Call, Number, Part, require_elements
from hipfind.torch.operations.forms import Form, NoProblemError
from hipfind.torch.operations.steps import CallSteps


def fused_linear(call: Call, x: Form, w: Form, terms: list[Form], numbers: list[Number], text: str, tf32: bool) -> None:
    """x and a residual are matrices: the graph has joined their leading axes."""
    if (x.rank, w.rank) != (2, 2) or x.lengths[1] != w.lengths[1] or x.dtype != w.dtype:
        raise NoProblemError("x and w do not fit each other")
    require_elements(x, w)
    steps, sums = CallSteps.read(text), (x.lengths[0], w.lengths[0])
    y = call.new(lengths_after(steps.stores, sums), x.dtype)
    tensors = {"x": call.packed(x), "w": call.packed(w), "y": y}
    part = Part("linear", "forward", tensors, {"math": "tf32"} if tf32 else {}, tensors, {})
    call.parts, call.results = [part], [y, *steps.add_to(part, call, terms, numbers, replace(y, lengths=sums))]
