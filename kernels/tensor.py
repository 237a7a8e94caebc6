"""A tensor's description: lengths, strides and type. The layout follows from the strides."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from hipfind.kernels.dtypes import DType

AXIS_LETTERS = {2: "NC", 3: "NCW", 4: "NCHW", 5: "NCDHW"}


@dataclass(frozen=True)
class Tensor:
    """Lengths are in logical order (N, C, spatial) and strides count elements, as in PyTorch.

    The stride of an axis of length 1 addresses nothing, so it is rewritten to one canonical value: two descriptions
    of the same memory compare equal. Nothing may draw a conclusion from such a stride.
    """

    lengths: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType

    def __post_init__(self) -> None:
        if len(self.lengths) != len(self.strides):
            raise ValueError(f"{len(self.lengths)} lengths but {len(self.strides)} strides")
        if any(length < 1 for length in self.lengths):
            raise ValueError(f"every length must be at least 1, not {list(self.lengths)}")
        if any(stride < 0 for stride in self.strides):
            raise ValueError(f"no stride may be negative, not {list(self.strides)}")
        strides, inner = list(self.strides), 1
        for axis in reversed(range(self.rank)):
            if self.lengths[axis] == 1:
                strides[axis] = inner if axis else self.span
            inner = strides[axis] * self.lengths[axis]
        object.__setattr__(self, "lengths", tuple(self.lengths))
        object.__setattr__(self, "strides", tuple(strides))

    @classmethod
    def packed(cls, lengths: Sequence[int], dtype: DType, layout: str | None = None) -> Tensor:
        """A tensor without gaps, in a layout such as "NHWC". With no layout it is row-major, of any rank."""
        order = range(len(lengths)) if layout is None else axis_order(layout, len(lengths))
        strides, inner = [0] * len(lengths), 1
        for axis in reversed(order):
            strides[axis] = inner
            inner *= lengths[axis]
        return cls(tuple(lengths), tuple(strides), dtype)

    @property
    def rank(self) -> int:
        return len(self.lengths)

    @property
    def elements(self) -> int:
        return prod(self.lengths)

    @property
    def span(self) -> int:
        """Elements from the first to the last, gaps included."""
        return 1 + sum((length - 1) * stride for length, stride in zip(self.lengths, self.strides, strict=True))

    @property
    def span_bytes(self) -> int:
        return self.span * self.dtype.size

    @property
    def overlaps(self) -> bool:
        """Whether two elements may share an address, which an output must not allow."""
        reach = 0
        for stride, length in sorted(zip(self.strides, self.lengths, strict=True)):
            if length > 1 and stride <= reach:
                return True
            reach += (length - 1) * stride
        return False

    def is_packed(self, layout: str | None = None) -> bool:
        """Whether it lies without gaps in that layout. With axes of length 1, several layouts fit."""
        return self == Tensor.packed(self.lengths, self.dtype, layout)

    @property
    def is_channels_first(self) -> bool:
        return self.is_packed()

    @property
    def is_channels_last(self) -> bool:
        return self.is_packed(channels_last(self.rank))

    @property
    def layout(self) -> str:
        """The axis letters from slowest to fastest, for ranks 2 to 5. Where several fit, the most usual one."""
        letters = AXIS_LETTERS[self.rank]
        for name in (letters, channels_last(self.rank), letters[1:] + "N"):
            strides = [self.strides[axis] for axis in axis_order(name, self.rank) if self.lengths[axis] > 1]
            if strides == sorted(strides, reverse=True):
                return name
        return "".join(letters[axis] for axis in sorted(range(self.rank), key=lambda axis: -self.strides[axis]))


def channels_last(rank: int) -> str:
    """The name of the channels-last layout: NHWC for rank 4."""
    return AXIS_LETTERS[rank].replace("C", "") + "C"


def axis_order(layout: str, rank: int) -> list[int]:
    """The logical axes of a layout, from slowest to fastest."""
    letters = AXIS_LETTERS.get(rank, "")
    if not letters or sorted(layout) != sorted(letters):
        raise ValueError(f"{layout!r} is not a layout of a tensor with {rank} axes")
    return [letters.index(letter) for letter in layout]
