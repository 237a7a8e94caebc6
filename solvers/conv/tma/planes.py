"""1x1 filters with channels first, with TMA. The kernel is that of channels last, with its tensors in other roles.

Its M is the positions of one image, its groups are the images, and its pixels are the channels that it writes.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, lru_cache
from math import prod

from hipfind.kernels.build import BuildValue
from hipfind.kernels.device import Device
from hipfind.kernels.invoker import TensorMap
from hipfind.kernels.tensor import Tensor
from hipfind.solvers.common import tma
from hipfind.solvers.common.shape import even_sizes, even_stride
from hipfind.solvers.common.tma import PANEL, tensor_map
from hipfind.solvers.conv.gemm_view import Operands
from hipfind.solvers.conv.geometry import Geometry
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.conv.tma import common
from hipfind.solvers.conv.tma.data import ConvTma, TmaLaunch
from hipfind.solvers.conv.tma.pixels import MOST_COLUMNS, PixelBox, Pixels
from hipfind.solvers.plan import ceil_div, round_up
from hipfind.solvers.solver import Config
from hipfind.solvers.steps import ELEMENT_WISE_STORES


class ConvTmaPlanes(ConvTma):
    """conv_boxes for 1x1 filters with channels first, where a tile is positions of one image by `columns` channels."""

    id = "conv_boxes_planes"
    steps = ELEMENT_WISE_STORES

    def reject(self, problem: ConvProblem, device: Device) -> str | None:
        g = problem.geometry
        if g.direction == "backward_weights":
            return "it computes forward and backward data only"
        if not g.is_pointwise or g.groups > 1:
            return "it needs a 1x1 filter with no padding, stride or groups"
        if not (_has_whole_planes(g.x) and _has_whole_planes(g.y)):
            return "it needs channels first, with planes of a multiple of 8 positions"
        if not tma.has_aligned_rows(g.w) or g.k_per_group == 1 or g.c_per_group == 1:
            return "it needs a filter whose rows are a multiple of 8 long"
        return common.why_not_at_all(problem, device)

    def _launch(self, problem: ConvProblem, device: Device, config: Config) -> TmaLaunch:
        return _PlanesLaunch(problem, device, config)


def _has_whole_planes(tensor: Tensor) -> bool:
    is_contiguous = prod(tensor.lengths[2:]) > 1 and even_stride(tensor, (2, 3, 4)) == 1
    return is_contiguous and tma.has_aligned_rows(_swapped(tensor))


def _swapped(tensor: Tensor) -> Tensor:
    """With the positions as its channels, and the channels as its width."""
    (batch, channels, *places), strides = tensor.lengths, tensor.strides
    return Tensor((batch, prod(places), 1, 1, channels), (strides[0], 1, 1, 1, strides[1]), tensor.dtype)


class _ChannelPixels(Pixels):
    @cached_property
    def boxes(self) -> dict[int, PixelBox]:
        """Their sizes are multiples of 8, since the filter may be contiguous along them."""
        channels = self.axes[3].pooling.outputs
        widths = {round_up(size, 8) for size in even_sizes(channels, MOST_COLUMNS)}
        return {width: PixelBox((1, 1, 1, width), ceil_div(channels, width), 1, width) for width in widths}


@lru_cache(maxsize=256)
def _channels_as_pixels(g: Geometry) -> Pixels:
    """One image's product, as backward data with channels last."""
    positions, depth, width = prod(g.x.lengths[2:]), Operands.of(g).reduced, Operands.of(g).channels
    shapes = ((1, positions, 1, 1, width), (depth, positions, 1, 1, 1), (1, depth, 1, 1, width))
    x, w, y = (Tensor.packed(lengths, g.x.dtype, "NDHWC") for lengths in shapes)
    return _ChannelPixels(replace(g, direction="backward_data", x=x, w=w, y=y))


class _PlanesLaunch(TmaLaunch):
    may_keep_weights = False

    @cached_property
    def pixels(self) -> Pixels:
        return _channels_as_pixels(self.problem.geometry)

    @property
    def _is_mn_major(self) -> bool:
        """Whether the filter is contiguous along the columns, and so comes in panels of them."""
        return self.problem.geometry.direction == "backward_data"

    @property
    def groups(self) -> int:
        return self.problem.geometry.batch

    @property
    def patch_rows(self) -> int:
        return round_up(self.config["columns"], PANEL) if self._is_mn_major else self.config["columns"]

    @property
    def maps(self) -> dict[str, TensorMap]:
        g, columns, operands = self.problem.geometry, self.config["columns"], Operands.of(self.problem.geometry)
        rows = Tensor((1, g.c_per_group, 1, 1, g.k_per_group), (1, 1, 1, 1, g.w.strides[0]), g.w.dtype)
        boxes = (
            (g.w_name, rows, PANEL if self._is_mn_major else columns),
            (operands.image_name, _swapped(operands.image_tensor), PANEL),
            (operands.result_name, _swapped(operands.result_tensor), columns),
        )
        return {name: tensor_map(tensor, (3, 2, 0, 4), (1, 1, 1, count)) for name, tensor, count in boxes}

    @property
    def build_params(self) -> dict[str, BuildValue]:
        planes = {"PLANES": True, "PLANE_COUNT": self.pixels.axes[3].pooling.outputs}
        return {**super().build_params, **planes, "SECOND_MN_MAJOR": self._is_mn_major}
