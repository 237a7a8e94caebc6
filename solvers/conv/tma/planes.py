"""1x1 filters with channels first, with TMA. The kernel is that of channels last, with its tensors in other roles.

Its M is the positions of one image, its groups are the images, and its pixels are the channels that it writes.
"""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from math import prod

from hipfind.kernels.device import Device
from hipfind.kernels.invoker import TensorMap
from hipfind.kernels.tensor import Tensor
from hipfind.solvers.common import tma
from hipfind.solvers.common.shape import even_sizes, even_stride
from hipfind.solvers.common.tma import PANEL, tensor_map
from hipfind.solvers.conv.gemm_view import Operands
from hipfind.solvers.conv.geometry import Geometry
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.conv.tma.data import ConvTma, TmaLaunch, why_not_in_any_layout
from hipfind.solvers.conv.tma.pixels import MOST_COLUMNS, PixelBox, Pixels, pixels_of
from hipfind.solvers.plan import ceil_div, round_up
from hipfind.solvers.solver import Config
from hipfind.solvers.steps import ELEMENT_WISE_STORES


class ConvTmaPlanes(ConvTma):
    """conv_boxes for 1x1 filters with channels first, where a tile is positions of one image by `columns` channels."""

    id = "conv_boxes_planes"
    steps = ELEMENT_WISE_STORES

    def reject(self, problem: ConvProblem, device: Device) -> str | None:
        g = problem.geometry
        if reason := why_not_in_any_layout(problem, device):
            return reason
        if not g.is_pointwise or g.groups > 1:
            return "it needs a 1x1 filter with no padding, stride or groups"
        if not (_has_whole_planes(g.x) and _has_whole_planes(g.y)):
            return "it needs channels first, with planes of a multiple of 8 positions"
        if not tma.has_aligned_rows(g.w) or g.k_per_group == 1 or g.c_per_group == 1:
            return "it needs a filter whose rows are a multiple of 8 long"
        return None

    def _pixels(self, problem: ConvProblem) -> Pixels:
        return _channels_as_pixels(problem.geometry)

    def _launch(self, problem: ConvProblem, device: Device, config: Config) -> TmaLaunch:
        return _PlanesLaunch(problem, device, config, self._pixels(problem))


def _has_whole_planes(tensor: Tensor) -> bool:
    is_contiguous = prod(tensor.lengths[2:]) > 1 and even_stride(tensor, (2, 3, 4)) == 1
    return is_contiguous and tma.has_aligned_rows(_swapped(tensor))


def _swapped(tensor: Tensor) -> Tensor:
    """With the positions as its channels, and the channels as its width."""
    (batch, channels, *places), strides = tensor.lengths, tensor.strides
    return Tensor((batch, prod(places), 1, 1, channels), (strides[0], 1, 1, 1, strides[1]), tensor.dtype)


@lru_cache(maxsize=256)
def _channels_as_pixels(g: Geometry) -> Pixels:
    """The product as backward data with channels last, in which each image is a group."""
    positions, depth, width = prod(g.x.lengths[2:]), Operands.of(g).reduced * g.batch, Operands.of(g).channels
    shapes = ((1, positions * g.batch, 1, 1, width), (depth, positions, 1, 1, 1), (1, depth, 1, 1, width))
    x, w, y = (Tensor.packed(lengths, g.x.dtype, "NDHWC") for lengths in shapes)
    # Backward data's filter is contiguous along the boxes. So their sizes are multiples of 8, and it comes in panels.
    unit = PANEL if g.direction == "backward_data" else 8
    sizes = (round_up(size, 8) for size in even_sizes(width, MOST_COLUMNS))
    boxes = {size: PixelBox((1, 1, 1, size), ceil_div(width, size), 1, 1, round_up(size, unit)) for size in sizes}
    return pixels_of(replace(g, direction="backward_data", x=x, w=w, y=y, groups=g.batch))._replace(boxes=boxes)


class _PlanesLaunch(TmaLaunch):
    is_planes = True

    def maps(self) -> dict[str, TensorMap]:
        g, columns, operands = self.problem.geometry, self.config["columns"], Operands.of(self.problem.geometry)
        rows = Tensor((1, g.c_per_group, 1, 1, g.k_per_group), (1, 1, 1, 1, g.w.strides[0]), g.w.dtype)
        boxes = (
            (g.w_name, rows, PANEL if g.direction == "backward_data" else columns),
            (operands.image_name, _swapped(operands.image_tensor), PANEL),
            (operands.result_name, _swapped(operands.result_tensor), columns),
        )
        return {name: tensor_map(tensor, (3, 2, 0, 4), (1, 1, 1, count)) for name, tensor, count in boxes}
