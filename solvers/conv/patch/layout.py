"""Where each tap of a convolution finds its input in the LDS patch of `kernels/src/conv/patch.hip`."""

from __future__ import annotations

from functools import cached_property
from itertools import chain, product
from math import gcd
from typing import NamedTuple

from hipfind.kernels.build import BuildValue
from hipfind.kernels.device import Matrix, Target
from hipfind.solvers.common.shape import power_of_two_within
from hipfind.solvers.common.tiling import step_granules
from hipfind.solvers.conv.gemm_view import Dimension, Operands, Strides, access_width, dimensions_of
from hipfind.solvers.conv.geometry import Geometry
from hipfind.solvers.plan import ACCESS_BYTES, ceil_div, round_up

_BANK_GRANULES = 8
"""How many granules of 16 bytes cover each bank of LDS once."""


class Tap(NamedTuple):
    index: int  # type: ignore[assignment]
    phase: int
    residue: int
    shift: int


class Side:
    """Rows or columns. A tap reads the image at (pixel + shift) * step + origin + residue * residue_step."""

    def __init__(self, dim: Dimension, fold: int = 1, lead: int = 0) -> None:
        """With `fold`, each tap stands for that many, in the order in which they lie in the image.

        `lead` taps that the filter lacks come before its first.
        """
        taps = ((index, *dim.read_by(index)) for index in range(-lead, dim.filter_length))
        reads = sorted((offset, index, phase) for index, phase, offset in taps)[::fold]
        self.dimension, self.origin = dim, reads[0][0]
        self.residue_step = gcd(dim.image_step, *(offset - self.origin for offset, _, _ in reads))
        places = ((index, phase, *divmod(offset - self.origin, dim.image_step)) for offset, index, phase in reads)
        self.taps = [Tap(index, phase, rest // self.residue_step, shift) for index, phase, shift, rest in places]
        self.halo = max(tap.shift for tap in self.taps)
        self.residues = 1 + max(tap.residue for tap in self.taps)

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


class PatchShape:
    """The product with its groups merged and its pixels in strips, whatever the tile and the target."""

    def __init__(self, g: Geometry, most_channels: int = 16, strip: int = 16, stacked: bool = False) -> None:
        """With `stacked`, a wave's fragments lie one below the other, so a tap can use those of the tap above it."""
        self.geometry, self.stacked, self.merge = g, stacked, merge_factor(g, most_channels)
        self.operands, self.groups = Operands.of(g, self.merge), g.groups // self.merge
        self.reduced, self.written = self.operands.reduced * self.merge, self.operands.channels * self.merge
        self.granule = ACCESS_BYTES // g.x.dtype.size
        """Elements in 16 bytes."""
        self.deep, self.down, self.across = deep, down, across = dimensions_of(g)
        self.layers = down.phases * across.phases
        foldable = min(self.granule // self.reduced, 2 * across.filter_length - 1)
        self.fold = 1 if across.phases > 1 else power_of_two_within(foldable)
        self.strip = strip if stacked else strip_width(across.pixels, strip)
        self.strips = ceil_div(across.pixels, self.strip)
        self.slices = g.batch * deep.pixels * self.strips
        self.pixels = self.slices * down.pixels * self.strip

    def stages_of(self, granules: int) -> int:
        return self.deep.filter_length * ceil_div(self.reduced, granules * self.granule // self.fold)

    @cached_property
    def folds_words(self) -> bool:
        """Whether each two folded columns are whole words of the image, as in a first layer with a stride of 2."""
        image, across = self.operands.image, self.across
        if (self.fold, self.geometry.x.dtype.size, across.tap_step) != (2, 2, 1):
            return False
        is_dense = image.width == 1 or (image.channel, image.width) == (1, self.reduced)
        starts = (image.group, image.outer, image.depth, image.height, image.channel * (image.width == 1))
        is_aligned = gcd(across.image_length, across.image_step, *starts) % 2 == 0
        return is_dense and is_aligned and across.origin % 2 <= across.filter_length % 2

    def _width_along_channels(self, channels: int, strides: Strides) -> int:
        others = (strides.group, strides.outer, *strides[3:])
        return access_width(self.geometry.x.dtype, [(channels, strides.channel)], others)

    @cached_property
    def out(self) -> tuple[bool, int]:
        """Whether the result is stored in runs along the pixels rather than the channels, and their width."""
        result, across = self.operands.result, self.across
        others = [result.group, result.channel]
        if self.strips == 1 and self.layers == 1 and not self.stacked:
            lengths = (self.geometry.batch, self.deep.pixels, self.down.pixels, across.pixels)
            digits = list(zip(lengths, (result.outer, *result[3:]), strict=True))
        else:
            others += [result.outer, result.depth, result.height, self.strip * across.phases]
            digits = [(across.result_length, result.width)]
        along_pixels = access_width(self.geometry.x.dtype, digits, others)
        along_channels = self._width_along_channels(self.written, result)
        if along_pixels == along_channels:
            return not 0 < result.channel < (result.width or result.height), along_pixels
        return along_pixels > along_channels, max(along_pixels, along_channels)


class PatchLayout(PatchShape):
    """The patch of a tile of `tile_m` pixels, with so many `granules` of channels in a stage."""

    def __init__(
        self, g: Geometry, most_channels: int, strip: int, stacked: bool, granules: int, tile_m: int, target: Target
    ) -> None:
        super().__init__(g, most_channels, strip, stacked)
        self.granules, self.step_granules, self.stages = granules, step_granules(target), self.stages_of(granules)
        self.gathered = self._width_along_channels(self.reduced, self.operands.image) < self.granule
        self.rows = rows = Side(self.down)
        self.columns = columns = Side(self.across, self.fold, self.across.origin % 2 if self.folds_words else 0)
        self._tap_granules = len(rows.taps) * len(columns.taps) * granules
        self._pitch = self.strip + columns.halo
        self._reach = rows.halo * self._pitch + columns.halo
        self.positions = self.slices * (self.down.pixels + rows.halo) * self._pitch

        def crossings(period: int) -> int:
            return min(period - gcd(period, tile_m) + tile_m - 1, self.pixels - 1) // period

        skipped = crossings(self.strip) * columns.halo
        skipped += crossings(self.strip * self.down.pixels) * rows.halo * self._pitch
        self.span = tile_m + skipped + self._reach
        """The most positions that a tile needs."""
        self.typical_span = tile_m * self.positions / self.pixels + self._reach

        self.planes = granules * rows.residues * columns.residues
        self.plane_pitch = self._plane_pitch(target)
        apart = (columns.residues, 1) if self.gathered else (1, granules)
        self._pitches = [planes * self.plane_pitch for planes in (*apart, granules * columns.residues)]
        """From one granule of channels to the next, from one column residue to the next, and the same for rows."""

    @cached_property
    def pairs(self) -> int:
        """The most aligned pairs of columns that a tile's positions touch, or 0 if they are not loaded in pairs."""
        image, across, step = self.operands.image, self.across, self.across.image_step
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

    def _plane_pitch(self, target: Target) -> int:
        """In granules, and such that the planes which eight neighbouring threads fill start in different banks.

        Where LDS serves lanes that read different planes in one cycle, those must be an even distance apart.
        """
        together = self.columns.residues * (1 if self.gathered else self.granules)
        least = 2 if target.matrix in (Matrix.MFMA, Matrix.WMMA_GFX12) else 1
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
    def _granule_taps(self) -> list[tuple[int, int, tuple[int, int, int]]]:
        """A stage's granules of depth, in whole steps: the layer, the shift in LDS, and the filter's part in it."""
        by_layer: dict[int, list[tuple[int, int, tuple[int, int, int]]]] = {}
        along_rows, step = list(product(self.columns.taps, range(self.granules))), self.step_granules
        taps = [(row, *each) for row in self.rows.taps for each in along_rows]
        if self.stacked:
            rows = sorted(self.rows.taps, key=lambda row: (row.residue, row.shift))
            firsts = range(0, len(along_rows), step)
            taps = [(row, *each) for first in firsts for row in rows for each in along_rows[first : first + step]]
        for row, column, granule in taps:
            plane = sum(map(int.__mul__, (granule, column.residue, row.residue), self._pitches))
            layer = row.phase * self.across.phases + column.phase
            shift = plane + row.shift * self._pitch + column.shift
            by_layer.setdefault(layer, []).append((layer, shift, (row.index, column.index, granule)))
        for listed in by_layer.values():
            listed += [(*listed[-1][:2], (-1, 0, 0))] * (-len(listed) % step)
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
            return ceil_div(self._tap_granules, self.step_granules)
        return len(self._granule_taps) // self.step_granules

    @property
    def multiplies_zero_weights(self) -> bool:
        """Whether parts of the image meet weights that the filter lacks."""
        return self.merge > 1 or self.fold > 1 or self.steps * self.step_granules > self._tap_granules

    @property
    def build_params(self) -> dict[str, BuildValue]:
        deep, down, across = self.deep, self.down, self.across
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
            "CONVOLUTION": self.geometry.fields,
            "FORWARD": self.geometry.direction == "forward",
            "OUT_ALONG_PIXELS": self.out[0],
            "OUT_WIDTH": self.out[1],
        }
