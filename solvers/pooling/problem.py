"""The pooling problem."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import log2, prod
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from hipfind.kernels.dtypes import DType
from hipfind.kernels.formulas import most
from hipfind.kernels.tensor import Tensor
from hipfind.solvers.problem import Operand, ProblemError
from hipfind.solvers.spelling.declared import INFERRED, DeclaredProblem, JsonDefault, Written
from hipfind.solvers.spelling.values import make_tensor, shown

Direction = Literal["forward", "backward"]
Mode = Literal["max", "avg", "avg_in"]
IndexMode = Literal["mask", "image"]
PadMode = Literal["default", "same", "valid"]

PAD_MODES: tuple[PadMode, ...] = ("default", "same", "valid")
INDEX_TYPES = (DType.UINT8, DType.UINT16, DType.UINT32, DType.UINT64)
DATA_TYPES = (DType.FP32, DType.FP16, DType.BF16)


def output_sizes(
    sizes: Sequence[int], window: Sequence[int], pads: Sequence[int], strides: Sequence[int], pad_mode: PadMode
) -> tuple[int, ...]:
    """The spatial lengths of y. Raises ProblemError where the options give none."""
    if len(sizes) not in (2, 3):
        raise ProblemError(f"pooling takes a tensor of 4 or 5 axes, not {len(sizes) + 2}")
    for name, values, least in (("window", window, 1), ("pads", pads, 0), ("strides", strides, 1)):
        if len(values) != len(sizes) or min(values) < least:
            raise ProblemError(f"{name} must be {len(sizes)} numbers of at least {least}, not {list(values)}")
    outputs = []
    for size, taps, pad, stride in zip(sizes, window, pads, strides, strict=True):
        if taps > size + 2 * pad:
            raise ProblemError(f"a window of {taps} is larger than the padded input ({size} + 2 x {pad})")
        if pad >= taps:
            raise ProblemError(f"a pad of {pad} leaves a window of {taps} with nothing but padding")
        last_start = {"default": size + 2 * pad - taps, "same": size - 1, "valid": most(size - taps, 0)}[pad_mode]
        outputs.append(last_start // stride + 1)
    return tuple(outputs)


@dataclass(frozen=True)
class PoolingProblem(DeclaredProblem):
    """In the backward direction, `x` and `y` describe dx and dy. The padding mode shows only in y's lengths."""

    operation: ClassVar[str] = "pooling"
    _json_only: ClassVar[Mapping[str, Any]] = {"pad_mode": PadMode}

    direction: Annotated[Direction, JsonDefault("forward")]
    mode: Annotated[Mode, JsonDefault("max")]
    x: Tensor
    y: Annotated[Tensor, INFERRED]
    window: tuple[int, ...]
    pads: Annotated[tuple[int, ...], INFERRED]
    strides: Annotated[tuple[int, ...], INFERRED]
    index_type: Annotated[DType | None, Written.IN_JSON_OR_WHEN_SET] = None
    """The type of the indices that a max saves (forward) or reads (backward). None where there are none."""
    index_mode: Annotated[IndexMode | None, Written.IN_JSON_OR_WHEN_SET] = None
    """Whether an index is the row-major position in the window (mask) or in x's plane (image)."""

    def __post_init__(self) -> None:
        if self.direction not in get_args(Direction):
            raise ProblemError(f"the direction must be forward or backward, not {shown(self.direction)}")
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

    def __hash__(self) -> int:
        """Solvers look a problem up in their caches for every config, and these are quick to hash."""
        return hash((self.x.lengths, self.x.strides, self.window, self.strides))

    @property
    def pad_mode(self) -> PadMode:
        """The first padding mode that gives y's lengths."""
        options = (self.x.lengths[2:], self.window, self.pads, self.strides)
        lengths = {mode: self.x.lengths[:2] + output_sizes(*options, mode) for mode in PAD_MODES}
        for mode in PAD_MODES:
            if lengths[mode] == self.y.lengths:
                return mode
        expected = ", ".join(f"{list(lengths[mode])} ({mode})" for mode in PAD_MODES)
        raise ProblemError(f"y has lengths {list(self.y.lengths)}, but the padding modes give {expected}")

    @cached_property
    def taps(self) -> int:
        return prod(self.window)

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
        for name, values in (("size", self.x.lengths[2:]), ("window", self.window), ("stride", self.strides)):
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
        lengths = x.lengths[:2] + output_sizes(x.lengths[2:], window, **axes, pad_mode=pad_mode or "default")
        y = given["y"].tensor("y") if given["y"] else make_tensor("y", lengths, x.dtype, x.layout)
        if pad_mode and y.lengths != lengths:
            raise ProblemError(f"y has lengths {list(y.lengths)}, but pad_mode {pad_mode} gives {list(lengths)}")
        if given["index_type"] or given["index_mode"] or (given["mode"], given["direction"]) == ("max", "backward"):
            given["index_type"] = given["index_type"] or DType.UINT8
            given["index_mode"] = given["index_mode"] or ("mask" if x.rank == 4 else "image")
        return given | axes | {"x": x, "y": y}
