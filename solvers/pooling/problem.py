"""The pooling problem."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import log2, prod
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from hipfind.kernels.dtypes import DType
from hipfind.kernels.formulas import least
from hipfind.kernels.tensor import Tensor
from hipfind.solvers.pooling.padding import PAD_MODES, PadMode, output_counts
from hipfind.solvers.problem import Operand, ProblemError
from hipfind.solvers.spelling.declared import INFERRED, DeclaredProblem, JsonDefault, Written
from hipfind.solvers.spelling.values import make_tensor, shown

Direction = Literal["forward", "backward"]
Mode = Literal["max", "avg", "avg_in", "avg_padded"]
IndexMode = Literal["mask", "image"]

INDEX_TYPES = (DType.UINT8, DType.UINT16, DType.UINT32, DType.UINT64)
DATA_TYPES = (DType.FP32, DType.FP16, DType.BF16)


def output_sizes(
    sizes: Sequence[int], window: Sequence[int], pads: Sequence[int], strides: Sequence[int], pad_mode: PadMode
) -> tuple[int, ...]:
    """The spatial lengths of y. Raises ProblemError where the options give none."""
    _check_rank(len(sizes) + 2)
    for name, values, lowest in (("window", window, 1), ("pads", pads, 0), ("strides", strides, 1)):
        if len(values) != len(sizes) or min(values) < lowest:
            raise ProblemError(f"{name} must be {len(sizes)} numbers of at least {lowest}, not {list(values)}")
    for size, taps, pad in zip(sizes, window, pads, strict=True):
        if taps > size + 2 * pad:
            raise ProblemError(f"a window of {taps} is larger than the padded input ({size} + 2 x {pad})")
        if pad >= taps:
            raise ProblemError(f"a pad of {pad} leaves a window of {taps} with nothing but padding")
    return output_counts(sizes, window, pads, strides, pad_mode)


def _check_rank(rank: int) -> None:
    if rank not in (4, 5):
        raise ProblemError(f"pooling takes a tensor of 4 or 5 axes, not {rank}")


@dataclass(frozen=True)
class PoolingProblem(DeclaredProblem):
    """In the backward direction, `x` and `y` describe dx and dy. The padding mode shows only in y's lengths."""

    operation: ClassVar[str] = "pooling"
    _json_only: ClassVar[Mapping[str, Any]] = {"pad_mode": PadMode}

    direction: Annotated[Direction, JsonDefault("forward")]
    mode: Annotated[Mode, JsonDefault("max")]
    x: Tensor
    y: Annotated[Tensor, INFERRED]
    window: Annotated[tuple[int, ...], Written.WHEN_SET] = ()
    pads: Annotated[tuple[int, ...], INFERRED, Written.WHEN_SET] = ()
    strides: Annotated[tuple[int, ...], INFERRED, Written.WHEN_SET] = ()
    index_type: Annotated[DType | None, Written.IN_JSON_OR_WHEN_SET] = None
    """The type of the indices that a max saves (forward) or reads (backward). None where there are none."""
    index_mode: Annotated[IndexMode | None, Written.IN_JSON_OR_WHEN_SET] = None
    """Whether an index is the row-major position in the window (mask) or in x's plane (image)."""
    adaptive: Annotated[bool, Written.WHEN_SET] = False
    """Whether the windows follow from the lengths of y, in place of `window`, `pads` and `strides`.

    Along an axis, output i takes the inputs from floor(i * inputs / outputs) to below ceil((i + 1) * inputs / outputs).
    """

    def __post_init__(self) -> None:
        if self.direction not in get_args(Direction):
            raise ProblemError(f"the direction must be forward or backward, not {shown(self.direction)}")
        if self.adaptive:
            self._check_adaptive()
        _ = self.pad_mode
        if self.x.dtype != self.y.dtype:
            raise ProblemError(f"x and y must have one type, not {self.x.dtype} and {self.y.dtype}")
        if (self.index_type is None) != (self.index_mode is None):
            raise ProblemError("index_type and index_mode go together")
        if self.index_type is None and self.mode == "max" and self.direction == "backward":
            raise ProblemError("the backward of a max needs indices: give index_type and index_mode")
        if self.index_type is not None and self.mode != "max":
            raise ProblemError("only a max has indices")
        if self.index_type not in (None, *INDEX_TYPES):
            raise ProblemError(f"the index type must be one of {', '.join(INDEX_TYPES)}, not {self.index_type}")
        if (written := self.y if self.direction == "forward" else self.x).overlaps:
            raise ProblemError(f"the output's strides {list(written.strides)} make its elements overlap")

    def _check_adaptive(self) -> None:
        _check_rank(self.x.rank)
        if self.window or self.pads or self.strides:
            raise ProblemError("an adaptive pooling has no window, pads or strides")
        if self.y.rank != self.x.rank or self.y.lengths[:2] != self.x.lengths[:2]:
            raise ProblemError(f"y must have the rank, the batch and the channels of x, not {list(self.y.lengths)}")
        if self.mode not in ("max", "avg") or self.index_mode == "mask":
            raise ProblemError("an adaptive pooling has the mode max or avg, and only image indices")

    def __hash__(self) -> int:
        """Solvers look a problem up in their caches for every config, and these are quick to hash."""
        return hash((self.x.lengths, self.x.strides, self.window, self.strides))

    @property
    def pad_mode(self) -> PadMode:
        """The first padding mode that gives y's lengths."""
        if self.adaptive:
            return "default"
        options = (self.x.lengths[2:], self.window, self.pads, self.strides)
        lengths = {mode: self.x.lengths[:2] + output_sizes(*options, mode) for mode in PAD_MODES}
        for mode in PAD_MODES:
            if lengths[mode] == self.y.lengths:
                return mode
        expected = ", ".join(f"{list(lengths[mode])} ({mode})" for mode in PAD_MODES)
        raise ProblemError(f"y has lengths {list(self.y.lengths)}, but the padding modes give {expected}")

    @property
    def largest_window(self) -> tuple[int, ...]:
        """An adaptive pooling has windows of several sizes, and none is larger than this."""
        if not self.adaptive:
            return self.window
        pairs = zip(self.x.lengths[2:], self.y.lengths[2:], strict=True)
        return tuple(least((size + 2 * outputs - 2) // outputs, size) for size, outputs in pairs)

    @cached_property
    def taps(self) -> int:
        return prod(self.largest_window)

    @property
    def indexed_positions(self) -> int:
        """How many positions an index chooses among."""
        return prod(self.x.lengths[2:]) if self.index_mode == "image" else self.taps

    @property
    def smallest_index_type(self) -> DType:
        """As in MIOpen, the type's largest value must exceed the count of positions."""
        return next((dtype for dtype in INDEX_TYPES if 256**dtype.size - 1 > self.indexed_positions), DType.UINT64)

    @cached_property
    def indices(self) -> Tensor | None:
        """One index for each element of y, packed in y's layout."""
        return Tensor.packed(self.y.lengths, self.index_type, self.y.layout) if self.index_type else None

    @cached_property
    def operands(self) -> Mapping[str, Operand]:
        forward = self.direction == "forward"
        if forward:
            operands = {"x": Operand(self.x, "in"), "y": Operand(self.y, "out")}
        else:
            operands = {"dy": Operand(self.y, "in"), "dx": Operand(self.x, "out")}
        if indices := self.indices:
            operands["indices"] = Operand(indices, "out" if forward else "in")
        return operands

    def in_layout(self, layout: str) -> Self:
        """The same problem with every tensor packed in that layout."""
        x, y = (Tensor.packed(tensor.lengths, tensor.dtype, layout) for tensor in (self.x, self.y))
        return replace(self, x=x, y=y)

    def unsupported(self) -> str | None:
        if self.dtype not in DATA_TYPES:
            return f"pooling takes {', '.join(DATA_TYPES)}, not {self.dtype}"
        if self.index_type and self.indexed_positions >= 256**self.index_type.size - 1:
            place = "plane" if self.index_mode == "image" else "window"
            return (
                f"the index type {self.index_type} is too small for a {place} of {self.indexed_positions} positions:"
                f" use {self.smallest_index_type} (-I miopenIndex{self.smallest_index_type.capitalize()})"
            )
        return None

    @cached_property
    def flops(self) -> int:
        return self.y.elements * self.taps

    def features(self) -> dict[str, float]:
        sizes = {"batch": self.x.lengths[0], "channels": self.x.lengths[1], "element_bytes": self.dtype.size}
        window = self.largest_window
        for name, values in (("size", self.x.lengths[2:]), ("window", window), ("stride", self.strides or window)):
            sizes |= {f"{name}_{axis}": value for axis, value in zip("dhw", (1, *values)[-3:], strict=True)}
        return {name: log2(size) for name, size in sizes.items()} | {
            "backward": self.direction == "backward",
            "max": self.mode == "max",
            "indices": self.index_type is not None,
            "padded": any(self.pads),
            "channels_last": self.x.is_channels_last,
        }

    @classmethod
    def _completed(cls, given: dict[str, Any]) -> dict[str, Any]:
        x, window, pad_mode = given["x"].tensor("x"), given["window"], given.pop("pad_mode")
        usual = {"pads": 0, "strides": 1}
        axes = {name: (each,) * len(window) if given[name] is None else given[name] for name, each in usual.items()}
        if given["adaptive"]:
            if pad_mode or not given["y"]:
                raise ProblemError("an adaptive pooling needs y, and has no pad_mode")
            y = given["y"].tensor("y")
        else:
            lengths = x.lengths[:2] + output_sizes(x.lengths[2:], window, **axes, pad_mode=pad_mode or "default")
            y = given["y"].tensor("y") if given["y"] else make_tensor("y", lengths, x.dtype, x.layout)
            if pad_mode and y.lengths != lengths:
                raise ProblemError(f"y has lengths {list(y.lengths)}, but pad_mode {pad_mode} gives {list(lengths)}")
        if given["index_type"] or given["index_mode"] or (given["mode"], given["direction"]) == ("max", "backward"):
            given["index_type"] = given["index_type"] or DType.UINT8
            given["index_mode"] = given["index_mode"] or ("mask" if x.rank == 4 and not given["adaptive"] else "image")
        return given | axes | {"x": x, "y": y}
