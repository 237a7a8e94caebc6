"""What the pooling solvers share: the geometry and the parameters of kernels/src/pooling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import pow, prod
from typing import ClassVar, NamedTuple

from hipfind.kernels.build import SOURCE_ROOT, BuildParams, BuildValue, Program
from hipfind.kernels.device import Device
from hipfind.kernels.dtypes import DType
from hipfind.kernels.formulas import gcd, least, most
from hipfind.kernels.invoker import Arg
from hipfind.solvers import roofline
from hipfind.solvers.plan import ACCESS_BYTES, ceil_div, index_type, integers, tensor_arg
from hipfind.solvers.pooling.problem import PoolingProblem
from hipfind.solvers.solver import Solver

KERNELS = SOURCE_ROOT / "pooling"
NULL = integers(DType.UINT64, 0)
FILLING_THREADS_PER_CU = 768
"""Roughly how many threads, each with several loads in flight, keep the memory busy."""


class WindowAxis(NamedTuple):
    """One spatial axis. The properties are those of `Axis` in axis.h, which explains them."""

    size: int
    outputs: int
    window: int
    pad: int
    stride: int
    backward: bool
    tile: int = 1

    @property
    def sources(self) -> int:
        return self.outputs if self.backward else self.size

    @property
    def targets(self) -> int:
        return self.size if self.backward else self.outputs

    @property
    def tiles(self) -> int:
        return ceil_div(self.targets, self.tile)

    @property
    def step(self) -> int:
        return self.tile // self.stride if self.backward else self.tile * self.stride

    @property
    def span(self) -> int:
        if self.backward:
            return (self.tile - 1 + self.pad) // self.stride + (self.window - 1 - self.pad) // self.stride + 1
        return (self.tile - 1) * self.stride + self.window

    @property
    def meetings(self) -> int:
        """The pairs of a source and a target in one tile."""
        return (self.step if self.backward else self.tile) * self.window

    @property
    def is_whole(self) -> bool:
        """Whether its one window is exactly the image."""
        return (self.outputs, self.window, self.pad) == (1, self.size, 0)

    def tiled(self, outputs: int) -> WindowAxis:
        """With tiles that stand for so many outputs."""
        return WindowAxis(*self[:6], outputs * self.stride if self.backward else outputs)


def axes_of(problem: PoolingProblem) -> tuple[WindowAxis, ...]:
    """Depth, height and width. A 2D problem has a depth of 1."""
    backward, sizes = problem.direction == "backward", problem.x.lengths[2:]
    pads, strides = problem.pads or (0,) * len(sizes), problem.strides or (1,) * len(sizes)
    given = zip(sizes, problem.y.lengths[2:], problem.largest_window, pads, strides, strict=True)
    # A stride past the padded image is never taken, so cutting it changes nothing and keeps it within the index type.
    axes = [
        WindowAxis(size, count, taps, pad, least(step, size + pad), backward) for size, count, taps, pad, step in given
    ]
    return (WindowAxis(1, 1, 1, 0, 1, backward), *axes)[-3:]


@dataclass(frozen=True)
class Images:
    """Packed tensors as `outer` images whose pixels are `inner` elements each."""

    outer: int
    inner: int
    axes: tuple[WindowAxis, ...]

    @cached_property
    def target_elements(self) -> int:
        return self.outer * self.inner * prod(axis.targets for axis in self.axes)

    def params(self) -> dict[str, BuildValue]:
        numbers = [(a.size, a.outputs, a.window, a.pad, a.stride, a.tile) for a in self.axes]
        named = zip(("AXIS_D", "AXIS_H", "AXIS_W"), numbers, strict=True)
        return {"OUTER": self.outer, "INNER": self.inner, **dict(named)}


@lru_cache(maxsize=256)
def images_of(problem: PoolingProblem) -> Images:
    batch, channels = problem.x.lengths[:2]
    if problem.x.is_channels_first and problem.y.is_channels_first:
        return Images(batch * channels, 1, axes_of(problem))
    return Images(batch, channels, axes_of(problem))


def widths(problem: PoolingProblem, *multiples: int) -> list[int]:
    """The counts of elements that one access can move, in rising order, if it must divide all of these."""
    return [1, 2, 4, 8][: gcd(ACCESS_BYTES // problem.x.dtype.size, *multiples).bit_length()]


def padded_plane(axes: Sequence[WindowAxis]) -> int:
    """A bound on the positions that a kernel computes within one plane, those in the padding included."""
    return prod(axis.size + 2 * axis.window + axis.stride for axis in axes)


def offset_type(problem: PoolingProblem) -> DType:
    tensors, axes = (problem.x, problem.y), axes_of(problem)
    products = [(axis.size + 1) * (axis.outputs + 1) for axis in axes if problem.adaptive]
    return index_type(*(most(t.span, t.elements) for t in tensors), padded_plane(axes), *products)


def tensor_args(problem: PoolingProblem) -> list[Arg]:
    """The source, the target and the indices."""
    args: list[Arg] = [tensor_arg(name) for name in problem.operands]
    return args if problem.index_type else [*args, NULL]


def operations_per_tap(problem: PoolingProblem) -> float:
    """The cost of taking one element into a result. Comparisons run at half the rate of additions."""
    if problem.mode != "max":
        return 1
    return 2 if problem.index_type is None else 4 if problem.direction == "backward" else 7


def bounded_us(problem: PoolingProblem, device: Device, instructions: float, threads: float) -> float:
    """An estimate from the lane instructions and the count of threads. Even hidden arithmetic costs a little."""
    memory, arithmetic = roofline.memory_us(device, problem.moved_bytes), roofline.vector_us(device, instructions)
    idle = max(1.0, FILLING_THREADS_PER_CU * device.compute_units / threads)
    return roofline.LAUNCH_US + (max(memory, arithmetic) + min(memory, arithmetic) / 4) * pow(idle, 0.7)


class PoolingSolver(Solver[PoolingProblem]):
    operation: ClassVar[str] = "pooling"

    def program(self, problem: PoolingProblem, **params: BuildValue) -> Program:
        shared = {
            "T": problem.dtype,
            "INDEX": problem.index_type or DType.UINT8,
            "OFFSET": offset_type(problem),
            "BACKWARD": problem.direction == "backward",
            "IS_MAX": problem.mode == "max",
            "COUNTS_PADDING": problem.mode == "avg_in",
            "COUNTS_PADS_ONLY": problem.mode == "avg_padded",
            "HAS_INDICES": problem.index_type is not None,
            "IMAGE_INDICES": problem.index_mode == "image",
        }
        return Program(self.files[0], BuildParams(**shared, **params))  # type: ignore[arg-type]


class PackedSolver(PoolingSolver):
    """A static solver built on axis.h."""

    def reject(self, problem: PoolingProblem, device: Device) -> str | None:
        x, y = problem.x, problem.y
        if problem.adaptive:
            return "its windows all have one size and one stride"
        if not ((x.is_channels_first and y.is_channels_first) or (x.is_channels_last and y.is_channels_last)):
            return "x and y must both be packed, with the channels first in both or last in both"
        images = images_of(problem)
        if index_type(images.inner * padded_plane([axis for axis in images.axes if axis.size + axis.pad > 1])) != (
            DType.INT32
        ):
            return "one image has too many elements for 32-bit offsets"
        return None
