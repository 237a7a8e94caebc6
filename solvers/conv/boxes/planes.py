"""1x1 filters with channels first, by boxes. The kernel is that of channels last, with the roles of its tensors turned.

Its lines are the positions of one image, its groups are the images, and its pixels are the channels that it writes.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from math import prod

from hipfind.kernels.build import BuildValue
from hipfind.kernels.device import Device
from hipfind.kernels.invoker import TensorMap
from hipfind.kernels.tensor import Tensor
from hipfind.solvers.conv.boxes import common
from hipfind.solvers.conv.boxes.common import SLAB, extents, tensor_map
from hipfind.solvers.conv.boxes.data import BoxesLaunch, ConvBoxes
from hipfind.solvers.conv.boxes.pixels import MOST_COLUMNS, PixelBox, Pixels
from hipfind.solvers.conv.geometry import Geometry
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.plan import ceil_div, round_up
from hipfind.solvers.solver import Config


class ConvBoxesPlanes(ConvBoxes):
    """conv_boxes for 1x1 filters with channels first, where a tile is positions of one image by `columns` channels."""

    id = "conv_boxes_planes"

    def reject(self, problem: ConvProblem, device: Device) -> str | None:
        g = problem.geometry
        if g.direction == "backward_weights":
            return "it computes forward and backward data only"
        if g.taps > 1 or any(g.pads) or prod(g.strides) > 1 or g.groups > 1:
            return "it needs a 1x1 filter with no padding, stride or groups"
        if not all(_has_whole_planes(tensor) and common.has_aligned_rows(_turned(tensor)) for tensor in (g.x, g.y)):
            return "it needs channels first, with planes of a multiple of 8 positions"
        if not common.has_aligned_rows(g.w) or g.k_per_group == 1 or g.c_per_group == 1:
            return "it needs a filter whose rows are a multiple of 8 long"
        return common.why_not_at_all(problem, device)

    def _launch(self, problem: ConvProblem, device: Device, config: Config) -> BoxesLaunch:
        return _PlanesLaunch(problem, _channels_as_pixels(problem.geometry), device, config)


def _has_whole_planes(tensor: Tensor) -> bool:
    places = [extent for extent in extents(tensor)[2:] if extent.length > 1]
    is_even = all(outer.stride == inner.length * inner.stride for outer, inner in pairwise(places))
    return is_even and bool(places) and places[-1].stride == 1


def _turned(tensor: Tensor) -> Tensor:
    """With the positions as its channels, and the channels as its width."""
    (batch, channels, *places), strides = tensor.lengths, tensor.strides
    return Tensor((batch, prod(places), 1, 1, channels), (strides[0], 1, 1, 1, strides[1]), tensor.dtype)


@dataclass(frozen=True)
class _ChannelPixels(Pixels):
    @cached_property
    def boxes(self) -> dict[int, PixelBox]:
        """Their sizes are multiples of 8, since the filter may be contiguous along them."""
        channels = self.axes[3].pixels
        widths = {round_up(size, 8) for size in common.even_sizes(channels, MOST_COLUMNS)}
        return {width: PixelBox((1, 1, 1, width), ceil_div(channels, width), 1, width) for width in widths}


@lru_cache(maxsize=256)
def _channels_as_pixels(g: Geometry) -> Pixels:
    """One image's product, as backward data with channels last."""
    read, written = (g.y, g.x) if g.direction == "backward_data" else (g.x, g.y)
    positions, depth, width = prod(read.lengths[2:]), read.lengths[1], written.lengths[1]
    shapes = ((1, positions, 1, 1, width), (depth, positions, 1, 1, 1), (1, depth, 1, 1, width))
    x, w, y = (Tensor.packed(lengths, read.dtype, "NDHWC") for lengths in shapes)
    return _ChannelPixels(replace(g, direction="backward_data", x=x, w=w, y=y))


@dataclass(frozen=True)
class _PlanesLaunch(BoxesLaunch):
    may_keep_weights = False

    @property
    def _is_backward(self) -> bool:
        """The filter is then contiguous along the columns, and comes in panels of SLAB of them."""
        return self.problem.geometry.direction == "backward_data"

    @property
    def names(self) -> list[str]:
        g = self.problem.geometry
        images = (g.y_name, g.x_name) if self._is_backward else (g.x_name, g.y_name)
        return [g.w_name, *images, *["residual"] * self.problem.residual]

    @property
    def groups(self) -> int:
        return self.problem.geometry.batch

    @property
    def patch_rows(self) -> int:
        return round_up(self.config["columns"], SLAB) if self._is_backward else self.config["columns"]

    @property
    def maps(self) -> tuple[TensorMap, ...]:
        g, columns = self.problem.geometry, self.config["columns"]
        read, written = (g.y, g.x) if self._is_backward else (g.x, g.y)
        rows = Tensor((1, g.c_per_group, 1, 1, g.k_per_group), (1, 1, 1, 1, g.w.strides[0]), g.w.dtype)
        result = (_turned(written), columns)
        boxes = ((rows, SLAB if self._is_backward else columns), (_turned(read), SLAB), result, result)
        return tuple(tensor_map(tensor, (3, 2, 0, 4), (1, 1, 1, count)) for tensor, count in boxes)

    @property
    def build_params(self) -> dict[str, BuildValue]:
        planes = {"PLANES": True, "PLANE_COUNT": self.pixels.axes[3].pixels}
        return {**super().build_params, **planes, "SECOND_LINE_MAJOR": self._is_backward}
