"""The steps whose result has other lengths than their input. Their device code is in kernels/src/steps/reshaping.h."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

from hipfind.kernels.build import BuildValue
from hipfind.kernels.dtypes import DType
from hipfind.solvers.common.activation import ACTIVATIONS
from hipfind.solvers.common.baseline import activate
from hipfind.solvers.problem import ProblemError
from hipfind.solvers.spelling.values import joined, shown
from hipfind.solvers.steps.step import FP32_ROUNDING, FusedStep, Given, Lengths

if TYPE_CHECKING:
    import torch

    from hipfind.solvers.common.reference import Expected, Selection

GateActivation = Literal["gelu", "gelu_tanh", "silu", "sigmoid", "relu"]
_MOST_WINDOW = 16


def _check_per_axis(step: FusedStep, option: str, lengths: Lengths, least: int, most: int = 2**20) -> None:
    values = getattr(step, option)
    if len(values) != len(lengths) - 2 or not all(least <= each <= most for each in values):
        raise ProblemError(
            f"{option} of the step {step.name} must be {len(lengths) - 2} numbers from {least} to {most},"
            f" not {shown(list(values))}"
        )


@dataclass(frozen=True)
class Pad(FusedStep):
    """Puts so many zeros before and after the image on each axis. An operation takes it into its own geometry."""

    name, lists = "pad", ("loads",)
    before: tuple[int, ...]
    after: tuple[int, ...]

    def lengths_after(self, lengths: Lengths) -> Lengths:
        for option in ("before", "after"):
            _check_per_axis(self, option, lengths, least=0)
        return *lengths[:2], *map(sum, zip(lengths[2:], self.before, self.after, strict=True))

    def pytorch(self, value: torch.Tensor, given: Given) -> torch.Tensor:
        from torch.nn import functional

        sides = zip(reversed(self.before), reversed(self.after), strict=True)
        return functional.pad(value, [count for pair in sides for count in pair])


def with_height(step: FusedStep) -> FusedStep:
    """A step on images of one axis, as one on images that are one pixel high."""
    if isinstance(step, Pad):
        return Pad((0, *step.before), (0, *step.after))
    if isinstance(step, MaxPool):
        return MaxPool((1, *step.window), (1, *step.strides), (0, *step.pads), step.ceil_mode)
    return step


@dataclass(frozen=True)
class CombiningStep(FusedStep):
    """A store step that makes each element of its result from several of its input."""

    @property
    @abstractmethod
    def build_params(self) -> dict[str, BuildValue]: ...

    @abstractmethod
    def source_counts(self, counts: Lengths) -> Lengths:
        """The most indices on each axis that `sources` gives for so many."""

    @abstractmethod
    def sources(self, selection: Selection, lengths: Lengths) -> Selection:
        """What a selection of the result reads of an input with those lengths."""

    @abstractmethod
    def expected(self, before: Expected, selection: Selection, lengths: Lengths, dtype: DType) -> Expected:
        """Its float64 reference at a selection, from its input at that one's `sources`."""


@dataclass(frozen=True)
class Glu(CombiningStep):
    """Multiplies one half of the channels by the activation of the other, which is the `gate`: GEGLU, SwiGLU or GLU."""

    name, lists = "glu", ("stores",)
    activation: GateActivation
    gate: Literal["first", "second"] = "second"

    def lengths_after(self, lengths: Lengths) -> Lengths:
        if self.activation not in get_args(GateActivation) or self.gate not in ("first", "second"):
            raise ProblemError(f"glu takes one of {', '.join(get_args(GateActivation))} on its first or second half")
        if lengths[1] % 2:
            raise ProblemError(f"the step glu halves the channels, so it needs an even count, not {lengths[1]}")
        return lengths[0], lengths[1] // 2, *lengths[2:]

    @property
    def build_params(self) -> dict[str, BuildValue]:
        return {"GLU_ACTIVATION": ACTIVATIONS.index(self.activation), "GLU_GATE_FIRST": self.gate == "first"}

    def source_counts(self, counts: Lengths) -> Lengths:
        return counts[0], 2 * counts[1], *counts[2:]

    def sources(self, selection: Selection, lengths: Lengths) -> Selection:
        import numpy as np

        return selection[0], np.concatenate([selection[1], selection[1] + lengths[1] // 2]), *selection[2:]

    def expected(self, before: Expected, selection: Selection, lengths: Lengths, dtype: DType) -> Expected:
        import numpy as np

        from hipfind.solvers.common.activation_reference import activated

        parts = np.split(np.stack(np.broadcast_arrays(before.values, before.tolerance)), 2, axis=2)
        halves = [replace(before, values=values, tolerance=error) for values, error in parts]
        plain, gate = halves[::-1] if self.gate == "first" else halves
        gate = activated(self.activation, gate, dtype)
        product = plain.values * gate.values
        error = (abs(plain.values) + plain.tolerance) * gate.tolerance + abs(gate.values) * plain.tolerance
        # An infinity times a factor that may be zero, or of either sign, can give anything that is not finite.
        pairs = ((plain, gate), (gate, plain))
        unsure = np.any([np.isinf(one.values) & (abs(other.values) <= other.tolerance) for one, other in pairs], axis=0)
        others = [np.where(unsure, each, product) for each in (np.nan, np.inf, -np.inf)] if unsure.any() else []
        return replace(before, values=product, tolerance=error + 2 * FP32_ROUNDING * abs(product), also_right=others)

    def pytorch(self, value: torch.Tensor, given: Given) -> torch.Tensor:
        halves = value.chunk(2, dim=1)
        plain, gate = halves[::-1] if self.gate == "first" else halves
        return plain * activate(self.activation, gate)


class AxisWindows(NamedTuple):
    """A pooling along one axis, for a kernel that cuts it into boxes of whole windows."""

    outputs: int
    window: int = 1
    stride: int = 1
    pad: int = 0

    def span(self, windows: int) -> int:
        """The pixels under so many neighbouring windows."""
        return (windows - 1) * self.stride + self.window

    def within(self, pixels: int) -> int:
        return (pixels - self.window) // self.stride + 1

    def boxes(self, pixels: int) -> int:
        return -(-self.outputs // self.within(pixels))


@dataclass(frozen=True)
class MaxPool(CombiningStep):
    """PyTorch's max pooling, with no dilation and no indices."""

    name, lists = "max_pool", ("stores",)
    window: tuple[int, ...]
    strides: tuple[int, ...]
    pads: tuple[int, ...]
    ceil_mode: bool = False

    def lengths_after(self, lengths: Lengths) -> Lengths:
        for option, least in (("window", 1), ("strides", 1), ("pads", 0)):
            _check_per_axis(self, option, lengths, least, _MOST_WINDOW)
        sizes = []
        for length, taps, stride, pad in zip(lengths[2:], self.window, self.strides, self.pads, strict=True):
            if 2 * pad > taps or taps > length + 2 * pad:
                raise ProblemError(
                    f"the window {joined(self.window)} of max_pool must be at least twice its pads,"
                    f" and fit its padded input {joined(lengths[2:])}"
                )
            steps = (length + 2 * pad - taps + self.ceil_mode * (stride - 1)) // stride
            sizes.append(steps if self.ceil_mode and steps * stride >= length + pad else steps + 1)
        return *lengths[:2], *sizes

    @property
    def _in_3d(self) -> MaxPool:
        options = ((1, *self.window), (1, *self.strides), (0, *self.pads))
        window, strides, pads = (each[-3:] for each in options)
        return MaxPool(window, strides, pads, self.ceil_mode)

    @property
    def build_params(self) -> dict[str, BuildValue]:
        return {f"POOL_{name.upper()}": getattr(self._in_3d, name) for name in ("window", "strides", "pads")}

    def by_axis(self, lengths: Lengths) -> tuple[AxisWindows, ...]:
        """For the depth, the height and the width of an input with five axes."""
        pool = self._in_3d
        return tuple(map(AxisWindows, pool.lengths_after(lengths)[2:], pool.window, pool.strides, pool.pads))

    def source_counts(self, counts: Lengths) -> Lengths:
        return *counts[:2], *(count * taps for count, taps in zip(counts[2:], self.window, strict=True))

    def _windows(self, selection: Selection, lengths: Lengths) -> Selection:
        """For each axis of the image, a row of places for each window. The nearest place stands in for padding."""
        import numpy as np

        axes = zip(selection[2:], lengths[2:], self.window, self.strides, self.pads, strict=True)
        return tuple(
            np.clip(places[:, None] * stride - pad + np.arange(taps), 0, length - 1)
            for places, length, taps, stride, pad in axes
        )

    def sources(self, selection: Selection, lengths: Lengths) -> Selection:
        import numpy as np

        return *selection[:2], *map(np.unique, self._windows(selection, lengths))

    def expected(self, before: Expected, selection: Selection, lengths: Lengths, dtype: DType) -> Expected:
        import numpy as np

        values, errors = np.broadcast_arrays(before.values, before.tolerance)
        both = np.stack([values, np.where(np.isfinite(errors), errors, 0.0)])
        for axis, windows in enumerate(self._windows(selection, lengths), start=3):
            both = both.take(np.searchsorted(np.unique(windows), windows), axis).max(axis + 1)
        return replace(before, values=both[0], tolerance=both[1])

    def pytorch(self, value: torch.Tensor, given: Given) -> torch.Tensor:
        from torch.nn import functional

        pool = functional.max_pool2d if len(self.window) == 2 else functional.max_pool3d
        return pool(value, self.window, self.strides, self.pads, ceil_mode=self.ceil_mode)
