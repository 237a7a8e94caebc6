"""Where each tap of a convolution finds its input in the LDS patch of `kernels/src/conv/patch.hip`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import chain, product
from math import gcd
from typing import NamedTuple

from hipfind.kernels.build import BuildValue
from hipfind.solvers.conv.definition import convolution_fields
from hipfind.solvers.conv.gemm_view import Dimension, Operands, access_width, dimensions_of
from hipfind.solvers.conv.geometry import Geometry
from hipfind.solvers.plan import ACCESS_BYTES, ceil_div, round_up

_BANK_GRANULES = 8
"""How many granules of 16 bytes cover each bank of LDS once."""


class Tap(NamedTuple):
    index: int  # type: ignore[assignment]
    phase: int
    residue: int
    shift: int


@dataclass(frozen=True)
class Side:
    """Rows or columns. A tap reads the image at (pixel + shift) * step + origin + residue * residue_step."""

    dimension: Dimension
    taps: tuple[Tap, ...]
    origin: int
    residue_step: int

    @classmethod
    def of(cls, dim: Dimension, fold: int = 1, lead: int = 0) -> Side:
        """With `fold`, each tap stands for that many, in the order in which they lie in the image.

        `lead` taps that the filter lacks come before its first.
        """
        taps = ((index, *dim.read_by(index)) for index in range(-lead, dim.filter_length))
        reads = sorted((offset, index, phase) for index, phase, offset in taps)[::fold]
        origin = reads[0][0]
        unit = gcd(dim.image_step, *(offset - origin for offset, _, _ in reads))
        places = ((index, phase, *divmod(offset - origin, dim.image_step)) for offset, index, phase in reads)
        return cls(
            dim, tuple(Tap(index, phase, rest // unit, shift) for index, phase, shift, rest in places), origin, unit
        )

    @cached_property
    def halo(self) -> int:
        return max(tap.shift for tap in self.taps)

    @cached_property
    def residues(self) -> int:
        return 1 + max(tap.residue for tap in self.taps)

    def fields(self, pixels: int) -> tuple[int, ...]:
        """The kernel's `Dimension`."""
        dim = self.dimension
        reads = (dim.image_length, dim.image_step, self.origin, self.residues, self.residue_step)
        return pixels, pixels + self.halo, *reads, dim.phases, dim.result_length


def merge_factor(g: Geometry, most_channels: int) -> int:
    """How many groups can be taken as one within that many channels."""
    most = max(1, most_channels // max(g.c_per_group, g.k_per_group))
    return next(factor for factor in range(most, 0, -1) if g.groups % factor == 0)


def strip_width(pixels: int, most: int) -> int:
    """A width of at most `most` that wastes few pixels and, next to that, allows wide stores."""
    if pixels <= most:
        return pixels
    return min(range(most, most // 2, -1), key=lambda width: round_up(pixels, width) * (1 + 0.1 / gcd(width, 8)))


@dataclass(frozen=True)
class PatchLayout:
    geometry: Geometry
    merge: int
    strip: int
    """In pixels."""
    granules: int
    """Of channels, in a stage."""
    tile_m: int
    step_granules: int
    """How many granules deep one product of fragments is."""
    stacked: bool = False
    """Whether a wave's fragments lie one below the other, so that a tap can use those of the tap above it."""
    reads_two_planes: bool = False
    """Whether LDS may serve lanes that read different planes in one cycle."""

    @property
    def granule(self) -> int:
        """Elements in 16 bytes."""
        return ACCESS_BYTES // self.geometry.x.dtype.size

    @cached_property
    def operands(self) -> Operands:
        return Operands.of(self.geometry, self.merge)

    @property
    def groups(self) -> int:
        return self.geometry.groups // self.merge

    @property
    def reduced(self) -> int:
        return self.operands.reduced * self.merge

    @property
    def written(self) -> int:
        return self.operands.channels * self.merge

    @cached_property
    def dimensions(self) -> tuple[Dimension, ...]:
        return dimensions_of(self.geometry)

    @cached_property
    def fold(self) -> int:
        columns = self.dimensions[2]
        most = 1 if columns.phases > 1 else min(self.granule // self.reduced, 2 * columns.filter_length - 1)
        return 1 << max(most.bit_length() - 1, 0)

    @cached_property
    def rows(self) -> Side:
        return Side.of(self.dimensions[1])

    @cached_property
    def columns(self) -> Side:
        return Side.of(self.dimensions[2], self.fold, self.dimensions[2].origin % 2 if self.folds_words else 0)

    @cached_property
    def folds_words(self) -> bool:
        """Whether each two folded columns are whole words of the image, as in a first layer with a stride of 2."""
        image, across = self.operands.image, self.dimensions[2]
        if (self.fold, self.geometry.x.dtype.size, across.tap_step) != (2, 2, 1):
            return False
        is_dense = image.width == 1 or (image.channel, image.width) == (1, self.reduced)
        starts = (image.group, image.outer, image.depth, image.height, image.channel * (image.width == 1))
        is_aligned = gcd(across.image_length, across.image_step, *starts) % 2 == 0
        return is_dense and is_aligned and across.origin % 2 <= across.filter_length % 2

    @property
    def layers(self) -> int:
        return self.dimensions[1].phases * self.dimensions[2].phases

    @property
    def strips(self) -> int:
        return ceil_div(self.dimensions[2].pixels, self.strip)

    @property
    def slices(self) -> int:
        return self.geometry.batch * self.dimensions[0].pixels * self.strips

    @cached_property
    def pixels(self) -> int:
        return self.slices * self.dimensions[1].pixels * self.strip

    @property
    def positions(self) -> int:
        return self.slices * (self.dimensions[1].pixels + self.rows.halo) * self._pitch

    @cached_property
    def stages(self) -> int:
        return self.geometry.filter[0] * ceil_div(self.reduced, self.granules * self.granule // self.fold)

    @cached_property
    def gathered(self) -> bool:
        image = self.operands.image
        others = (image.group, image.outer, *image[3:])
        return access_width(self.geometry.x.dtype, [(self.reduced, image.channel)], others) < self.granule

    @property
    def _pitch(self) -> int:
        return self.strip + self.columns.halo

    @property
    def _reach(self) -> int:
        return self.rows.halo * self._pitch + self.columns.halo

    @cached_property
    def span(self) -> int:
        """The most positions that a tile needs."""

        def crossings(period: int) -> int:
            return min(period - gcd(period, self.tile_m) + self.tile_m - 1, self.pixels - 1) // period

        skipped = crossings(self.strip) * self.columns.halo
        skipped += crossings(self.strip * self.dimensions[1].pixels) * self.rows.halo * self._pitch
        return self.tile_m + skipped + self._reach

    @cached_property
    def pairs(self) -> int:
        """The most aligned pairs of columns that a tile's positions touch, or 0 if they are not loaded in pairs."""
        image, across, step = self.operands.image, self.dimensions[2], self.dimensions[2].image_step
        if not (self.gathered and self.geometry.x.dtype.size == 2 and self.fold == 1):
            return 0
        starts = (image.group, image.outer, image.channel, image.depth, image.height)
        strip_step = self.strip * step if self.strips > 1 else 0
        if image.width != 1 or gcd(across.image_length, strip_step, *starts) % 2 or self.columns.residues != step:
            return 0
        lead = self.columns.origin % 2
        row_pairs = ceil_div(lead + self._pitch * step, 2)

        def pair_of(position: int, residue: int) -> int:
            row, column = divmod(position, self._pitch)
            return row * row_pairs + (column * step + residue + lead) // 2

        return 1 + max(pair_of(first + self.span - 1, step - 1) - pair_of(first, 0) for first in range(self._pitch))

    @property
    def typical_span(self) -> float:
        return self.tile_m * self.positions / self.pixels + self._reach

    @property
    def planes(self) -> int:
        return self.granules * self.rows.residues * self.columns.residues

    @cached_property
    def plane_pitch(self) -> int:
        """In granules, and such that the planes which eight neighbouring threads fill start in different banks.

        Planes that are read at once must be an even distance apart.
        """
        together = self.columns.residues * (1 if self.gathered else self.granules)
        least = 2 if self.reads_two_planes else 1
        if together == 1:
            return round_up(self.span, least)
        return self.span + (max(least, _BANK_GRANULES // together) - self.span) % _BANK_GRANULES

    def read_conflicts(self, banks: int) -> float:
        """LDS cycles to read the patch, over those with no conflict. Lanes on both sides of a row's end conflict."""
        lanes = banks // 4
        if self.step_granules == 2 or self.columns.halo % lanes == 0:
            return 1.0
        return 2.0 if self.granules == 1 else 1 + min(1.0, (lanes - gcd(lanes, self.strip)) / self.strip)

    @cached_property
    def _pitches(self) -> tuple[int, int, int]:
        """From one granule of channels to the next, from one column residue to the next, and the same for rows."""
        granule, column = (self.columns.residues, 1) if self.gathered else (1, self.granules)
        row = self.granules * self.columns.residues
        return granule * self.plane_pitch, column * self.plane_pitch, row * self.plane_pitch

    @cached_property
    def _granule_taps(self) -> list[tuple[int, int, tuple[int, int, int]]]:
        """A stage's granules of depth, in whole steps: the layer, the shift in LDS, and the filter's part in it."""
        by_layer: dict[int, list[tuple[int, int, tuple[int, int, int]]]] = {}
        along_rows = list(product(self.columns.taps, range(self.granules)))
        taps = [(row, *each) for row in self.rows.taps for each in along_rows]
        if self.stacked:
            rows = sorted(self.rows.taps, key=lambda row: (row.residue, row.shift))
            steps = (
                along_rows[first : first + self.step_granules]
                for first in range(0, len(along_rows), self.step_granules)
            )
            taps = [(row, *each) for step in steps for row in rows for each in step]
        for row, column, granule in taps:
            plane = sum(map(int.__mul__, (granule, column.residue, row.residue), self._pitches))
            layer = row.phase * self.dimensions[2].phases + column.phase
            shift = plane + row.shift * self._pitch + column.shift
            by_layer.setdefault(layer, []).append((layer, shift, (row.index, column.index, granule)))
        for listed in by_layer.values():
            listed += [(*listed[-1][:2], (-1, 0, 0))] * (-len(listed) % self.step_granules)
        return list(chain(*by_layer.values()))

    def first_reads(self, rows: int) -> float:
        """The share of a wave's fragments of the patch that it reads from LDS, if it has so many rows of them."""
        if not self.stacked:
            return 1.0
        along_rows = len(self.columns.taps) * self.granules
        places = {(tap.residue, tap.shift) for tap in self.rows.taps}
        sliding = sum((residue, shift - 1) in places for residue, shift in places) / len(places)
        return 1 - sliding * (along_rows - along_rows % self.step_granules) / along_rows * (rows - 1) / rows

    @cached_property
    def steps(self) -> int:
        if self.layers == 1 or self.granules % self.step_granules == 0:
            return ceil_div(len(self.rows.taps) * len(self.columns.taps) * self.granules, self.step_granules)
        return len(self._granule_taps) // self.step_granules

    @property
    def multiplies_zero_weights(self) -> bool:
        """Whether parts of the image meet weights that the filter lacks."""
        granules = len(self.rows.taps) * len(self.columns.taps) * self.granules
        return self.merge > 1 or self.fold > 1 or self.steps * self.step_granules > granules

    @cached_property
    def out(self) -> tuple[bool, int]:
        """Whether the result is stored in runs along the pixels rather than the channels, and their width."""
        dtype, result, (deep, down, across) = self.geometry.x.dtype, self.operands.result, self.dimensions
        along_channels = access_width(
            dtype, [(self.written, result.channel)], (result.group, result.outer, *result[3:])
        )
        others = (result.group, result.channel)
        if self.strips == 1 and self.layers == 1 and not self.stacked:
            lengths = (self.geometry.batch, deep.pixels, down.pixels, across.pixels)
            along_pixels = access_width(dtype, list(zip(lengths, (result.outer, *result[3:]), strict=True)), others)
        else:
            others += (result.outer, result.depth, result.height, self.strip * across.phases)  # type: ignore[assignment]
            along_pixels = access_width(dtype, [(across.result_length, result.width)], others)
        if along_pixels == along_channels:
            return not 0 < result.channel < (result.width or result.height), along_pixels
        return along_pixels > along_channels, max(along_pixels, along_channels)

    @property
    def build_params(self) -> dict[str, BuildValue]:
        deep, down, across = self.dimensions
        depth_taps = (deep.filter_length, deep.tap_step)
        return {
            "DEPTHS": (deep.pixels, 0, deep.image_length, deep.image_step, deep.origin, *depth_taps, 1, deep.pixels),
            "ROWS": self.rows.fields(down.pixels),
            "COLUMNS": self.columns.fields(self.strip),
            "STRIPS": self.strips,
            "PIXELS": self.pixels,
            "GROUPS": self.groups,
            "CHANNELS": (self.operands.reduced, self.operands.channels),
            "MERGED_CHANNELS": (self.reduced, self.written),
            "IMAGE_STRIDES": self.operands.image,
            "FILTER_STRIDES": self.operands.filter,
            "RESULT_STRIDES": self.operands.result,
            "FILTER_WIDTH": across.filter_length,
            "FOLD": self.fold,
            "FOLD_STEP": across.dilation,
            "FOLD_DIRECTION": 1 if across.tap_step > 0 else -1,
            "GRANULES": self.granules,
            "GATHERED": self.gathered,
            "PAIRS": self.pairs,
            "FOLDED_WORDS": self.folds_words,
            "STACKED": self.stacked,
            "SPAN": self.span,
            "REACH": self._reach,
            **dict(zip(("GRANULE_PITCH", "COLUMN_RESIDUE_PITCH", "ROW_RESIDUE_PITCH"), self._pitches, strict=True)),
            "STEPS": self.steps,
            "LAYERS": tuple(layer for layer, _, _ in self._granule_taps[:: self.step_granules]),
            "SHIFTS": tuple(shift for _, shift, _ in self._granule_taps),
            "GRANULE_TAPS": tuple(chain(*(tap for _, _, tap in self._granule_taps))),
            "GUARDED": self.multiplies_zero_weights,
            "CONVOLUTION": convolution_fields(self.geometry),
            "FORWARD": self.geometry.direction == "forward",
            "OUT_ALONG_PIXELS": self.out[0],
            "OUT_WIDTH": self.out[1],
        }
