"""A convolution as the matrix product of `kernels/src/conv/igemm_view.h`, and how each tensor is best accessed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, pairwise
from math import prod
from typing import Literal, NamedTuple

from hipfind.kernels.dtypes import DType
from hipfind.kernels.formulas import cached_unless_traced, gcd, most
from hipfind.kernels.tensor import Tensor
from hipfind.solvers.common.tile_steps import TileSteps
from hipfind.solvers.conv.geometry import Geometry, with_spatial_axes
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.plan import ACCESS_BYTES, ceil_div, divisor, round_up

Role = Literal["image", "filter", "result"]
Axis = Literal["pixel", "window", "channel"]
_AXES: dict[Role, tuple[Axis, Axis]] = {
    "image": ("window", "pixel"),
    "filter": ("window", "channel"),
    "result": ("channel", "pixel"),
}
"""A tensor's axes. The first is the one along which it can be gathered."""
_MOST_SHIFTED_TAPS = 16


class Strides(NamedTuple):
    group: int
    outer: int
    channel: int
    depth: int
    height: int
    width: int

    @classmethod
    def of(cls, tensor: Tensor, grouped_axis: int, groups: int) -> Strides:
        """With the stride of every axis of length 1 set to 0, so that it rules out no vector access."""
        lengths = list(tensor.lengths)
        lengths[grouped_axis] //= groups
        group = lengths[grouped_axis] * tensor.strides[grouped_axis] if groups > 1 else 0
        return cls(group, *(stride if n > 1 else 0 for n, stride in zip(lengths, tensor.strides, strict=True)))


class Dimension(NamedTuple):
    """One spatial axis, as every solver reads it. Backward data with a stride has that many phases of the result."""

    image_length: int
    image_step: int
    tap_step: int
    origin: int
    checked: int
    phases: int
    filter_step: int
    dilation: int
    filter_length: int
    result_length: int

    @property
    def pixels(self) -> int:
        return ceil_div(self.result_length, self.phases)

    @property
    def tap_distance(self) -> int:
        """From one tap to the next, in 1 / `phases` of the image's pixels."""
        return self.dilation if self.tap_step > 0 else -self.dilation

    def read_by(self, tap: int) -> tuple[int, int]:
        """The phase of the result that a tap adds to, and how far past pixel * image_step it reads the image."""
        offset, phase = divmod(-self.origin - tap * self.tap_distance, self.phases)
        return phase, -offset


def dimensions_of(g: Geometry) -> tuple[Dimension, ...]:
    dimensions = []
    for x, y, taps, pad, end_pad, stride, dilation in zip(
        g.x.lengths[2:], g.y.lengths[2:], g.filter, g.pads, g.end_pads, g.strides, g.dilations, strict=True
    ):
        if g.direction == "backward_data":
            common, checked = gcd(stride, dilation), stride > 1 or dilation * (taps - 1) > pad
            steps = (stride, stride // common, dilation)
            dimensions.append(Dimension(y, 1, -dilation // common, pad, int(checked), *steps, taps, x))
        else:
            dimensions.append(Dimension(x, stride, dilation, -pad, int(pad + end_pad > 0), 1, 1, dilation, taps, y))
    return tuple(dimensions)


class Access(NamedTuple):
    """Runs of `width` elements along an axis."""

    axis: Axis
    width: int
    gathered: bool = False
    shifted: int = 0
    """Runs of pixels at any alignment are shifted out of aligned words, which so many taps along the width share."""


@dataclass(frozen=True)
class Operands:
    """Forward and backward data are one sum, with x and y swapped: an image and a filter give a result."""

    image_name: str
    result_name: str
    image_tensor: Tensor
    result_tensor: Tensor
    image: Strides
    filter: Strides
    result: Strides
    reduced: int
    """The image's channels per group."""
    channels: int
    """The result's channels per group."""

    @classmethod
    def of(cls, g: Geometry, merge: int = 1) -> Operands:
        """The image and the result may have each `merge` groups taken as one."""
        x, y = Strides.of(g.x, 1, g.groups // merge), Strides.of(g.y, 1, g.groups // merge)
        w = Strides.of(g.w, 0, g.groups)
        if g.direction == "backward_data":
            swapped = w._replace(outer=w.channel, channel=w.outer)
            return cls(g.y_name, g.x_name, g.y, g.x, y, swapped, x, g.k_per_group, g.c_per_group)
        return cls(g.x_name, g.y_name, g.x, g.y, x, w, y, g.c_per_group, g.k_per_group)


def access_width(dtype: DType, digits: Sequence[tuple[int, int]], multiples: Sequence[int]) -> int:
    """The widest aligned access along an axis, given as (length, stride) from the slowest digit to the fastest.

    `multiples` are the other terms of an element's offset.
    """
    if (widest := gcd(ACCESS_BYTES // dtype.size, *multiples)) == 1:
        return 1
    rest, extent = [digit for digit in digits if digit[0] > 1], 1
    while extent % widest and rest and rest[-1][1] == extent:
        extent *= rest.pop()[0]
    return int(gcd(widest, extent, *(stride for _, stride in rest)))


def written_geometry(problem: ConvProblem) -> Geometry:
    """With a gated activation, that of the filter's first half. The second half follows it."""
    g = problem.geometry
    if not TileSteps(problem).glu:
        return g
    y, axis = with_spatial_axes(problem.y, 3), int(problem.transposed)
    w = replace(g.w, lengths=(*g.w.lengths[:axis], y.lengths[1], *g.w.lengths[axis + 1 :]))
    return replace(g, x=y, w=w) if problem.transposed else replace(g, y=y, w=w)


class GemmView:
    """out[first][channel] is the sum over the depth of a[first][depth] * b[channel][depth], where a is the image."""

    def __init__(
        self, g: Geometry, dynamic: bool, stepped: bool, repacked: tuple[Role, ...], radix: int, channels_outer: bool
    ) -> None:
        """`radix` counts the window's channels, which are padded where they are gathered. See also `gemm_view`."""
        self.geometry, self.dynamic, self.stepped, self.repacked = g, dynamic, stepped, repacked
        self.radix, self.channels_outer = radix, channels_outer
        self.operands, self.dimensions = operands, dimensions = Operands.of(g), dimensions_of(g)
        self.weight_gradient = g.direction == "backward_weights"
        self.first_axis: Axis = "window" if self.weight_gradient else "pixel"
        self.depth_axis: Axis = "pixel" if self.weight_gradient else "window"
        self.b_role: Role = "result" if self.weight_gradient else "filter"
        self.out_role: Role = "filter" if self.weight_gradient else "result"
        self.phases = prod(dim.phases for dim in dimensions)
        pixels = g.batch * prod(dim.pixels for dim in dimensions)
        self.counts = {"pixel": pixels, "window": g.taps * radix, "channel": operands.channels}
        """The window's is that of all phases together."""
        self.packed_lengths = {
            "image": (g.groups, g.batch, *operands.image_tensor.lengths[2:], radix),
            "filter": (g.groups, operands.channels, *g.filter, radix),
            "result": (g.groups, g.batch, *operands.result_tensor.lengths[2:], operands.channels),
        }
        self.strides = {"image": operands.image, "filter": operands.filter, "result": operands.result}
        for role in repacked:
            lengths = self.packed_lengths[role]
            group, outer, *spatial = (prod(lengths[axis + 1 :]) if lengths[axis] > 1 else 0 for axis in range(5))
            self.strides[role] = Strides(group, outer, 1, *spatial)
        self.a, self.b, self.out = self._load("image"), self._load(self.b_role), self._contiguous(self.out_role)

    @cached_property
    def reach(self) -> int:
        """No offset in any of the tensors is larger. One is computed before it is known to lie in the padding."""
        g, copies = self.geometry, (prod(self.packed_lengths[role]) for role in self.repacked)
        sides = zip(g.pads, g.end_pads, map(most, g.x.strides[2:], self.strides["image"][3:]), strict=True)
        return most(g.x.span, g.y.span, g.w.span, *copies) + sum(2 * max(pads) * stride for *pads, stride in sides)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """The fields of the kernel's `Sizes`."""
        pixels, window = ([length for length, _ in self._digits("image", axis)[1:]] for axis in ("pixel", "window"))
        taps = (ceil_div(dim.filter_length, dim.filter_step) for dim in self.dimensions[1:])
        fastest = window[-1] if self.channels_outer else self.operands.reduced
        return (
            *(self.geometry.groups, self.operands.channels),
            *(self.counts["pixel"], *chain(*map(divisor, pixels)), pixels[-1]),
            *(self.counts["window"], *chain(*map(divisor, window)), fastest),
            *chain(*self.dimensions),
            *chain(*(divisor(max(count - fewer, 1)) for count in taps for fewer in (0, 1))),
        )

    @cached_property
    def all_strides(self) -> tuple[int, ...]:
        """The fields of the kernel's `Strides`. Even rows are only looked for where the result's runs cross them."""
        crosses = self.out.axis == "channel" and not self.weight_gradient
        return *chain(*self.strides.values()), self.even_stride("result", "pixel") if crosses else 0

    def _digits(self, role: Role, axis: Axis) -> list[tuple[int, int]]:
        strides = self.strides[role]
        if axis == "channel":
            return [(self.operands.channels, strides.outer if role == "filter" else strides.channel)]
        spatial = list(zip(self.dimensions, strides[3:], strict=True))
        if axis == "pixel":
            steps = [(d.pixels, s * (d.image_step if role == "image" else d.phases)) for d, s in spatial]
            return [(self.geometry.batch, strides.outer), *steps]
        taps = [(d.filter_length, s * (d.tap_step if role == "image" else 1)) for d, s in spatial]
        channels = (self.radix, strides.channel)
        return [channels, *taps] if self.channels_outer else [*taps, channels]

    def even_stride(self, role: Role, axis: Axis) -> int:
        """The distance in a tensor between any two neighbours on an axis, or 0 if a kernel must work out each place."""
        padded = axis == "window" and self.radix != self.operands.reduced
        if self.phases > 1 or padded or not (digits := [digit for digit in self._digits(role, axis) if digit[0] > 1]):
            return 0
        even = all(stride == length * inner for (_, stride), (length, inner) in pairwise(digits))
        return digits[-1][1] if even else 0

    def _contiguous(self, role: Role) -> Access:
        """The widest runs that are contiguous in the tensor. Of equal widths, those whose elements lie closest."""
        strides = self.strides[role]
        multiples = [strides.group]
        for dim, stride in zip(self.dimensions, strides[3:], strict=True):
            # A run cannot cross a coordinate that is checked, or whose range is not known yet.
            if self.phases > 1 or (self.dynamic and role != "filter") or (role == "image" and dim.checked):
                multiples.append(stride)
            elif role == "image":
                multiples.append(dim.origin * stride)
        if self.dynamic and role != "filter":
            multiples.append(strides.outer)
        multiples += [strides.outer] * (self.stepped and role == "image")
        padded = self.radix != self.operands.reduced and role != "result" and role not in self.repacked
        choices = []
        for axis, other in (_AXES[role], _AXES[role][::-1]):
            digits = self._digits(role, axis)
            others = [stride for length, stride in self._digits(role, other) if length > 1]
            width = 1 if padded else access_width(self.geometry.x.dtype, digits, [*multiples, *others])
            width = gcd(width, self.radix) if self.stepped and role == "image" and axis == "window" else width
            nearest = next((abs(stride) for length, stride in reversed(digits) if length > 1), 2**62)
            choices.append((width, -nearest, axis))
        width, _, axis = max(choices)
        return Access(axis, width)

    def _load(self, role: Role) -> Access:
        if (access := self._contiguous(role)).width > 1:
            return access
        size, across, image = self.geometry.x.dtype.size, self.dimensions[2], self.operands.image
        if role == "image" and self.weight_gradient and self.channels_outer and image.width == 1:
            # Shifting needs rows that start aligned, and pays unless the runs are short or use few of their words.
            width, taps = (
                gcd(ACCESS_BYTES // size, across.image_length, across.pixels, *image[:-1]),
                across.filter_length,
            )
            words = ((width - 1) * across.image_step + (taps - 1) * across.tap_step + 1) * size // 4
            if width * size >= 8 and words <= taps * width and taps <= _MOST_SHIFTED_TAPS:
                return Access("pixel", width, shifted=taps)
        whole = 0 if role == "result" else self.counts["window"] if self.channels_outer else self.radix
        return Access(_AXES[role][0], gcd(ACCESS_BYTES // size, whole), gathered=True)


@cached_unless_traced
def gemm_view(g: Geometry, dynamic: bool, stepped: bool = False, repacked: tuple[Role, ...] = ()) -> GemmView:
    """The view with the widest loads, of the image above all.

    If it is `dynamic`, they suit every image size. If it is `stepped`, the image passes through load steps, for which a
    run must lie in one image and at one tap. `repacked` tensors are first copied to their `packed_lengths`.
    """
    view_with, channels = partial(GemmView, g, dynamic, stepped, repacked), Operands.of(g).reduced
    if not (view := view_with(channels, channels_outer=False)).a.gathered:
        return view
    if not (dynamic or repacked or stepped or view.phases > 1):
        outer = view_with(channels, channels_outer=True)
        # Where the image is gathered anyway, it may as well be in the order in which the filter lies.
        spares_filter = g.direction == "forward" and view.b.gathered and outer.b.axis == "window"
        if not outer.a.gathered or (spares_filter and not outer.b.gathered):
            return outer
    width = min(4 if channels in (9, 10, 11, 12) else ACCESS_BYTES // g.x.dtype.size, 1 << (channels - 1).bit_length())
    return view_with(round_up(channels, width), channels_outer=False)
