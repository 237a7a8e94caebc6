"""How forward and backward data cut the result's pixels into boxes, and what each box reads (see conv/tma_data.hip)."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import gcd, prod
from typing import NamedTuple

from hipfind.solvers.common.shape import even_sizes
from hipfind.solvers.common.tma import MOST_SPAN
from hipfind.solvers.conv.gemm_view import Dimension, Operands, dimensions_of
from hipfind.solvers.conv.geometry import Geometry
from hipfind.solvers.conv.tma.common import flattened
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
    patch_length: int
    """Along that axis."""

    @property
    def inner_rows(self) -> int:
        return prod(self.sizes[:3])

    @property
    def patch_rows(self) -> int:
        return self.inner_rows * self.patch_length


@dataclass(frozen=True)
class Pixels:
    geometry: Geometry
    by_image: bool = False
    """Whether a box must lie in one image."""
    pool: MaxPool | None = None

    @cached_property
    def operands(self) -> Operands:
        return Operands.of(self.geometry)

    @cached_property
    def axes(self) -> tuple[PixelAxis, ...]:
        """Two spatial ones, the batch, and last the one with the most taps."""
        poolings = self.pool.by_axis(self.geometry.y.lengths) if self.pool else (None,) * 3
        depth, height, width = map(PixelAxis.of, (2, 3, 4), dimensions_of(self.geometry), poolings)
        last = max(
            (height, depth, width), key=lambda each: each.most_taps / each.image_step * (each.pooling.outputs > 1)
        )
        batch = PixelAxis(0, 1, 1, 1, (PhaseTaps(1, 0, 0),), AxisWindows(self.geometry.batch))
        return *(each for each in (width, height, depth) if each is not last), batch, last

    @cached_property
    def phases(self) -> int:
        return prod(len(each.phases) for each in self.axes)

    @property
    def shift(self) -> int:
        """In pixels of the last axis, between taps that share a patch."""
        last = self.axes[3]
        return last.tap_step // gcd(last.tap_step, last.image_step)

    @cached_property
    def boxes(self) -> dict[int, PixelBox]:
        """The best box for each width of product that needs fewer boxes than every narrower one."""
        last = self.axes[3]
        best: dict[int, tuple[tuple[float, int], PixelBox]] = {}
        for box in self._all_boxes():
            columns = round_up(box.inner_rows * box.sizes[3], 8)
            loaded = box.patch_rows * min(box.period, last.most_taps) / last.most_taps
            key = (box.tiles * (2 * columns + loaded + 128), -box.sizes[0])
            if columns not in best or key < best[columns][0]:
                best[columns] = (key, box)
        useful: dict[int, PixelBox] = {}
        for columns, (_, box) in sorted(best.items()):
            if all(box.tiles < other.tiles for other in useful.values()):
                useful[columns] = box
        return useful

    def _all_boxes(self) -> Iterator[PixelBox]:
        partial: list[tuple[tuple[int, ...], int, int]] = [((), 1, 1)]
        for each in self.axes:
            most = 1 if self.by_image and each.axis == 0 else MOST_SPAN // max(each.image_step, len(each.phases))
            choices = [
                each.pooling.span(count) for count in even_sizes(each.pooling.outputs, each.pooling.within(most))
            ]
            partial = [
                ((*sizes, size), rows * size, count * each.pooling.boxes(size))
                for sizes, rows, count in partial
                for size in choices
                if rows * size <= MOST_COLUMNS
            ]
        last = self.axes[3]
        period = last.image_step // gcd(last.tap_step, last.image_step)
        halo = self.shift * (ceil_div(last.most_taps, period) - 1)
        for sizes, rows, count in partial:
            length = sizes[3] + halo
            fits = length * last.image_step <= MOST_SPAN and rows // sizes[3] * length <= _MOST_PATCH_ROWS
            if fits and self.shift < sizes[3]:
                yield PixelBox(sizes, count, period, length)
            else:
                yield PixelBox(sizes, count, last.most_taps, sizes[3])


@lru_cache(maxsize=256)
def pixels_of(g: Geometry, by_image: bool = False, pool: MaxPool | None = None) -> Pixels:
    return Pixels(g if pool else flattened(g, by_image), by_image, pool)
