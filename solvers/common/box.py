"""The part of a 5-axis tensor that a block keeps in LDS. kernels/src/common/box.h moves it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import gcd, prod
from typing import NamedTuple

from hipfind.kernels.chips import SIMDS_PER_CU, Feature
from hipfind.kernels.device import Target
from hipfind.kernels.tensor import Tensor
from hipfind.solvers.plan import ACCESS_BYTES, ceil_div, round_up

N, C, D, H, W = AXES = range(5)
_LONGEST_SWEEP = 8  # without asynchronous copies, each chunk of a sweep waits in four registers
_SWEEP_INSTRUCTIONS, _CHUNK_INSTRUCTIONS = 30, 6
_WANTED_WAVES = 4
_MISSING_WAVE_COST = 0.25


@lru_cache(maxsize=256)
def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """The axes from fastest to slowest. None at all unless it is packed, or some channels of a packed tensor."""
    images, channels, *image = tensor.lengths
    long_axes = [axis for axis in (W, H, D) if tensor.lengths[axis] > 1]
    per_image = tensor.strides[N] // prod(image) if images > 1 else channels
    per_pixel = tensor.strides[long_axes[0]] if long_axes and channels > 1 else channels
    for layout, all_channels, order in (("NCDHW", per_image, (W, H, D, C, N)), ("NDHWC", per_pixel, (C, W, H, D, N))):
        whole = Tensor.packed((images, max(channels, all_channels), *image), tensor.dtype, layout)
        if tensor == replace(whole, lengths=tensor.lengths):
            return order
    return ()


class Vector(NamedTuple):
    """The elements that a thread moves in one access. One of the two is 1."""

    channels: int
    columns: int


def widest_vector(tensor: Tensor, channels: int, column_step: int) -> Vector:
    """For threads that take so many channels each, and lie multiples of `column_step` apart along the width."""
    along = C if tensor.strides[C] == 1 and tensor.lengths[C] > 1 else W
    others = (tensor.strides[axis] for axis in AXES if axis != along and tensor.lengths[axis] > 1)
    widest = gcd(ACCESS_BYTES // tensor.dtype.size, *others)
    if along == C:
        return Vector(gcd(channels, widest), 1)
    return Vector(1, gcd(tensor.lengths[W], column_step, widest))


@dataclass(frozen=True)
class Box:
    tensor: Tensor
    extents: tuple[int, ...]
    whole: tuple[bool, ...]
    """Whether it holds all of an axis, from 0, in every block."""
    run: int
    """The slowest axis along which it is copied as one contiguous run."""
    pitches: tuple[int, ...]
    """Strides in LDS."""
    counts: tuple[int, ...]
    """Chunks to copy along each axis. All those of a run count on the run's axis."""
    even: bool
    """Whether every run starts and ends on a chunk's boundary."""
    size: int
    """Elements of LDS, in whole chunks."""

    @property
    def chunks(self) -> int:
        return prod(self.counts)

    @property
    def runs(self) -> int:
        return self.chunks // self.counts[self.run]

    @property
    def overhang(self) -> int:
        """How far past the tensor's end it can reach."""
        return sum((self.extents[axis] - 1) * self.tensor.strides[axis] for axis in AXES if not self.whole[axis])

    def sweep(self, threads: int) -> tuple[int, int]:
        """The axis along which a thread takes several chunks, and how many it takes."""

        def instructions(choice: tuple[int, int]) -> int:
            axis, sweep = choice
            sweeps = self.chunks // self.counts[axis] * ceil_div(self.counts[axis], sweep)
            return ceil_div(sweeps, threads) * (_SWEEP_INSTRUCTIONS + sweep * _CHUNK_INSTRUCTIONS)

        # Neighbouring threads must still take neighbouring chunks.
        most = [count // 32 if axis == self.run else count for axis, count in enumerate(self.counts)]
        choices = [(axis, sweep) for axis in AXES for sweep in range(2, min(most[axis], _LONGEST_SWEEP) + 1)]
        return min([(self.run, 1), *choices], key=instructions)

    def fields(self, threads: int, vector: Vector) -> tuple[int, ...]:
        """The initialiser of the kernels' `Box`."""
        tensor = self.tensor
        per_axis = (*tensor.strides, *tensor.lengths, *self.extents, *self.pitches, *self.whole)
        copying = (*memory_order(tensor), *self.counts, self.run, self.even, *self.sweep(threads))
        return (tensor.span, *per_axis, *copying, *vector)


def box_of(tensor: Tensor, spans: Sequence[int], steps: Sequence[int], firsts: Sequence[int]) -> Box:
    """The box for blocks that need `spans` elements from `firsts` on, and lie multiples of `steps` apart.

    A step of 0 says that one block covers the axis.
    """
    lengths, strides, chunk = tensor.lengths, tensor.strides, ACCESS_BYTES // tensor.dtype.size
    whole = tuple(not steps[axis] or spans[axis] >= lengths[axis] for axis in AXES)
    extents = tuple(lengths[axis] if whole[axis] else spans[axis] for axis in AXES)
    order = memory_order(tensor)
    has_gaps = tensor.span > tensor.elements  # after each pixel's or each image's channels
    run = next((axis for axis in order if not whole[axis] or (has_gaps and axis == C)), N)
    # Threads on neighbouring planes would meet in the same banks if planes lay an even number of chunks apart.
    padded = order[0] == W and run in (C, N) and extents[C] > 1 and strides[C] % (2 * chunk) == 0
    run = D if padded else run
    outer = order[order.index(run) + 1 :]
    run_length = extents[run] * strides[run]
    clipped = () if whole[run] else (steps[run], firsts[run], lengths[run])
    apart = gcd(run_length, gcd(*clipped) * strides[run], *(strides[axis] for axis in outer if lengths[axis] > 1))
    even = apart % chunk == 0

    pitches, counts = [strides[axis] if extents[axis] > 1 else 0 for axis in AXES], [1] * len(AXES)
    counts[run] = run_length // chunk if even else ceil_div(run_length + chunk - 1, chunk)
    # Runs that start mid-chunk lie far enough apart never to share a chunk.
    size = run_length + (chunk * padded if even else chunk - 1)
    for axis in outer:
        counts[axis] = extents[axis]
        if extents[axis] > 1:
            pitches[axis] = size + (strides[axis] - size) % chunk
            size = pitches[axis] * extents[axis]
    size = round_up(size, chunk) + (0 if even else chunk)
    return Box(tensor, extents, whole, run, tuple(pitches), tuple(counts), even, size)


def few_waves_cost(target: Target, threads_per_cu: float) -> float:
    """Without asynchronous copies, only a SIMD's other waves can work while one waits for its box. A guess."""
    if target.has(Feature.ASYNC_COPY):
        return 1.0
    return 1 + _MISSING_WAVE_COST * max(0, _WANTED_WAVES - threads_per_cu / (SIMDS_PER_CU * target.wave_size))
