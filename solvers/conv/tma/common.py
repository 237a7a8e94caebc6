"""Which convolutions the TMA solvers take, and in what form."""

from __future__ import annotations

from dataclasses import replace

from hipfind.kernels.device import Device
from hipfind.solvers.common.shape import even_stride, in_rows
from hipfind.solvers.common.tma import ALIGNED, MOST_STEP, PIXEL_AXES, has_aligned_rows
from hipfind.solvers.conv.geometry import Geometry
from hipfind.solvers.conv.problem import ConvProblem


def why_not_at_all(problem: ConvProblem, device: Device) -> str | None:
    """In any layout."""
    g = problem.geometry
    if not device.uses_tma:
        return "it needs the TMA of an NVIDIA Hopper GPU"
    if problem.dtype.size != 2:
        return "it needs a 16-bit type"
    if max(g.x.elements, g.y.elements) // ALIGNED >= 2**30 or max(*g.pads, *g.end_pads, *g.dilations) > 2**16:
        return "its places cannot be counted in 31 bits"
    return None


def why_not(problem: ConvProblem, device: Device) -> str | None:
    g = problem.geometry
    if reason := why_not_at_all(problem, device):
        return reason
    if not (has_aligned_rows(g.x) and has_aligned_rows(g.y)) or g.c_per_group % ALIGNED or g.k_per_group % ALIGNED:
        return f"it needs channels last, in multiples of {ALIGNED}"
    if max(g.strides) > MOST_STEP:
        return f"its strides are at most {MOST_STEP}"
    return None


def flattened(g: Geometry, by_image: bool = False) -> Geometry:
    """A pointwise convolution with all its pixels in one row, or each image's, if they are evenly spaced."""
    axes = PIXEL_AXES[by_image:]
    if not g.is_pointwise or not all(even_stride(tensor, axes) for tensor in (g.x, g.y)):
        return g
    return replace(g, x=in_rows(g.x, axes), y=in_rows(g.y, axes))
