"""What a solver passes to a kernel that includes conv/definition.h."""

from __future__ import annotations

from hipfind.solvers.conv.geometry import Geometry


def convolution_fields(g: Geometry) -> tuple[int, ...]:
    """Those of the header's `Definition`."""
    tensors = (value for tensor in (g.x, g.w, g.y) for value in tensor.lengths + tensor.strides)
    return *tensors, *g.pads, *g.strides, *g.dilations, g.k_per_group
