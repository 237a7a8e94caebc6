"""A tensor's form, and PyTorch's rules for strides. The lengths and strides may be traced integers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch

from hipfind.kernels.errors import HipfindError

PYTORCH_RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))
_TYPE_NAMES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.int64: "uint64",  # a pooling's indices, which are never negative
    torch.uint8: "uint8",
}


class NoProblemError(HipfindError):
    """A PyTorch call has no spelling as a problem. The message says why."""


@dataclass(slots=True)
class Form:
    lengths: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    slot: int = -1
    """Which of a call's tensors it is: one that it is given or, counting on from those, one that it makes."""

    @classmethod
    def of(cls, tensor: Any, slot: int = -1) -> Form:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, slot)

    @classmethod
    def packed(cls, lengths: Sequence[int], dtype: Any, channels_last: bool = False) -> Form:
        return cls(tuple(lengths), packed_strides(lengths, channels_last), dtype)

    @property
    def rank(self) -> int:
        return len(self.lengths)

    @property
    def elements(self) -> int:
        return prod(self.lengths)

    @property
    def is_contiguous(self) -> bool:
        return self._is_packed_in(range(self.rank - 1, -1, -1))

    @property
    def is_channels_last(self) -> bool:
        return self.rank >= 3 and self._is_packed_in(_fastest_first(self.rank, True))

    @property
    def order(self) -> tuple[int, ...] | None:
        """The axes that are longer than 1, the fastest first. None if the tensor has gaps or repeats elements."""
        axes = sorted([axis for axis, length in enumerate(self.lengths) if length != 1], key=self.strides.__getitem__)
        return tuple(axes) if self._is_packed_in(axes) else None

    @property
    def whole(self) -> Form | None:
        """The tensor without gaps of whose channels this one is a slice. None if it has no gaps, or other ones."""
        axes = sorted([axis for axis, length in enumerate(self.lengths) if length != 1], key=self.strides.__getitem__)
        if 1 not in axes[:-1] or not self.strides[1]:
            return None
        channels = self.strides[axes[axes.index(1) + 1]] // self.strides[1]
        whole = Form((self.lengths[0], channels, *self.lengths[2:]), self.strides, self.dtype)
        return whole if channels > self.lengths[1] and whole._is_packed_in(axes) else None

    @property
    def suggests_channels_last(self) -> bool:
        """Whether PyTorch would give the result of an operation on this tensor the channels-last layout."""
        if self.rank not in (4, 5) or not self.strides[1]:
            return False
        least = 0
        for axis in _fastest_first(self.rank, True):
            # A tensor of one element per sample fits both layouts, and counts as channels first.
            if self.strides[axis] < least or (axis == 0 and least == self.strides[1]):
                return False
            least = self.strides[axis] * self.lengths[axis]
        return True

    def with_axis(self, axis: int) -> Form:
        """As `unsqueeze`."""
        lengths, strides = self.lengths, self.strides
        stride = lengths[axis] * strides[axis] if axis < self.rank else 1
        return Form(
            (*lengths[:axis], 1, *lengths[axis:]), (*strides[:axis], stride, *strides[axis:]), self.dtype, self.slot
        )

    def to_json(self) -> dict[str, Any]:
        return {"lengths": list(self.lengths), "strides": list(self.strides), "dtype": type_name(self.dtype)}

    def _is_packed_in(self, fastest_first: Sequence[int]) -> bool:
        inner = 1
        for axis in fastest_first:
            if (length := self.lengths[axis]) != 1:
                if self.strides[axis] != inner:
                    return False
                inner *= length
        return True


def type_name(dtype: Any) -> str:
    if dtype not in _TYPE_NAMES:
        raise NoProblemError(f"hipfind has no type {str(dtype).removeprefix('torch.')}")
    return _TYPE_NAMES[dtype]


def packed_strides(lengths: Sequence[int], channels_last: bool = False) -> tuple[int, ...]:
    """The strides that PyTorch gives to a new tensor."""
    strides, inner = [0] * len(lengths), 1
    for axis in _fastest_first(len(lengths), channels_last):
        strides[axis] = inner
        inner *= lengths[axis]
    return tuple(strides)


def blank(lengths: Sequence[int], dtype: Any, channels_last: bool = False, device: Any = "meta") -> Any:
    """A new tensor without gaps. Its lengths may be PyTorch's symbolic integers."""
    order = list(reversed(_fastest_first(len(lengths), channels_last)))
    return torch.empty_permuted(lengths, order, dtype=dtype, device=device)


def _fastest_first(rank: int, channels_last: bool) -> Sequence[int]:
    return (1, *range(rank - 1, 1, -1), 0) if channels_last and rank > 2 else range(rank - 1, -1, -1)


def per_axis(values: Sequence[int], axes: int) -> tuple[int, ...]:
    """PyTorch lets one number stand for all the axes."""
    if len(values) not in (1, axes):
        raise NoProblemError("an option has the wrong count of numbers")
    return tuple(values) * axes if len(values) == 1 else tuple(values)
