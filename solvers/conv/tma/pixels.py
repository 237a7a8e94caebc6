"""How forward and backward data cut the result's pixels into boxes, and what each box reads (see conv/tma_data.hip)."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from math import gcd, prod
from typing import NamedTuple

from hipfind.solvers.common.shape import even_sizes, even_stride, in_rows
from hipfind.solvers.common.tma import MOST_SPAN, PIXEL_AXES
from hipfind.solvers.conv.gemm_view import Dimension, dimensions_of
from hipfind.solvers.conv.geometry import Geometry
from hipfind.solvers.plan import ceil_div, round_up
from hipfind.solvers.steps.reshaping import AxisWindows, MaxPool

MOST_PHASES = 4
MOST_COLUMNS = 256
_MOST_PATCH_ROWS = 400


class PhaseTaps(NamedTuple):
    taps: int
    origin: int
    first_tap: int


class PixelAxis(NamedTuple):
    axis: int
    """Of the tensors."""
    image_step: int
    tap_step: int
    filter_step: int
    phases: tuple[PhaseTaps, ...]
    pooling: AxisWindows
    """With no pooling, each pixel of a phase is a window."""

    @classmethod
    def of(cls, axis: int, dim: Dimension, pooling: AxisWindows | None) -> PixelAxis:
        """Each phase takes its taps in the order in which they read the image."""
        reads, phases = [(*dim.read_by(tap), tap) for tap in range(dim.filter_length)], []
        for phase in range(dim.phases):
            own = [(offset, tap) for reached, offset, tap in reads if reached == phase]
            phases.append(PhaseTaps(len(own), *min(own, default=((phase + dim.origin) // dim.phases, 0))))
        filter_step = dim.filter_step if dim.tap_step > 0 else -dim.filter_step
        return cls(
            axis, dim.image_step, abs(dim.tap_step), filter_step, tuple(phases), pooling or AxisWindows(dim.pixels)
        )

    @property
    def most_taps(self) -> int:
        return max(each.taps for each in self.phases)

    @property
    def mean_taps(self) -> float:
        return sum(each.taps for each in self.phases) / len(self.phases)


class PixelBox(NamedTuple):
    sizes: tuple[int, ...]
    tiles: int
    """How many cover one phase of the result."""
    period: int
    """Along the last axis, taps that are this far apart share a patch."""
    shift_rows: int
    """Between the rows of LDS at which two such taps start."""
    patch_rows: int


class Pixels(NamedTuple):
    geometry: Geometry
    """As the kernel sees it."""
    axes: tuple[PixelAxis, ...]
    """Two spatial ones, the batch, and last the one with the most taps."""
    boxes: dict[int, PixelBox]
    """The best box for each width of product that needs fewer boxes than every narrower one."""


def _flattened(g: Geometry, by_image: bool) -> Geometry:
    """A pointwise convolution with all its pixels in one row, or each image's, if they are evenly spaced."""
    axes = PIXEL_AXES[by_image:]
    if not g.is_pointwise or not all(even_stride(tensor, axes) for tensor in (g.x, g.y)):
        return g
    return replace(g, x=in_rows(g.x, axes), y=in_rows(g.y, axes))


@lru_cache(maxsize=256)
def pixels_of(g: Geometry, by_image: bool = False, pool: MaxPool | None = None) -> Pixels:
    """With `by_image`, a box must lie in one image."""
    g = g if pool else _flattened(g, by_image)
    poolings = pool.by_axis(g.y.lengths) if pool else (None,) * 3
    depth, height, width = map(PixelAxis.of, (2, 3, 4), dimensions_of(g), poolings)
    last = max((height, depth, width), key=lambda each: each.most_taps / each.image_step * (each.pooling.outputs > 1))
    batch = PixelAxis(0, 1, 1, 1, (PhaseTaps(1, 0, 0),), AxisWindows(g.batch))
    axes = (*(each for each in (width, height, depth) if each is not last), batch, last)

    def columns(box: PixelBox) -> int:
        return round_up(prod(box.sizes), 8)

    def cost(box: PixelBox) -> float:
        loaded = box.patch_rows * min(box.period, last.most_taps) / last.most_taps
        return box.tiles * (2 * columns(box) + loaded + 128)

    useful: dict[int, PixelBox] = {}
    ranked = sorted(_all_boxes(axes, by_image), key=lambda box: (columns(box), cost(box), -box.sizes[0]))
    for count, (best, *_) in groupby(ranked, columns):
        if all(best.tiles < other.tiles for other in useful.values()):
            useful[count] = best
    return Pixels(g, axes, useful)


def _all_boxes(axes: Sequence[PixelAxis], by_image: bool) -> Iterator[PixelBox]:
    partial: list[tuple[tuple[int, ...], int, int]] = [((), 1, 1)]
    for each in axes:
        most = 1 if by_image and each.axis == 0 else MOST_SPAN // max(each.image_step, len(each.phases))
        choices = [each.pooling.span(count) for count in even_sizes(each.pooling.outputs, each.pooling.within(most))]
        partial = [
            ((*sizes, size), rows * size, count * each.pooling.boxes(size))
            for sizes, rows, count in partial
            for size in choices
            if rows * size <= MOST_COLUMNS
        ]
    last = axes[3]
    shift, period = (step // gcd(last.tap_step, last.image_step) for step in (last.tap_step, last.image_step))
    halo = shift * (ceil_div(last.most_taps, period) - 1)
    for sizes, rows, count in partial:
        inner_rows, length = rows // sizes[3], sizes[3] + halo
        if length * last.image_step <= MOST_SPAN and inner_rows * length <= _MOST_PATCH_ROWS and shift < sizes[3]:
            yield PixelBox(sizes, count, period, shift * inner_rows, inner_rows * length)
        else:
            yield PixelBox(sizes, count, last.most_taps, shift * inner_rows, rows)
