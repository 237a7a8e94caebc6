"""What the operations' spellings share: numbers, tensors, the form of a network config, and checked JSON.

A network config is `operation-direction-name:value-name:value...`. In it, a packed tensor is `8x64x56x56:NHWC:fp16`
and any other has its strides in the layout's place.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from hipfind.kernels.dtypes import DType
from hipfind.kernels.tensor import AXIS_LETTERS, Tensor
from hipfind.solvers.problem import ProblemError

T = TypeVar("T")

MAX_RANK = 6
MAX_ELEMENTS = 2**48
"""Far past any device's memory, yet byte offsets and products of sizes stay within 64 bits."""

Integer = Annotated[int, Field(strict=True, ge=-MAX_ELEMENTS, le=MAX_ELEMENTS)]
"""A whole number in JSON: not 3.5, "3" or true."""

_INTEGER = re.compile(r"[+-]?[0-9]+")
_FIELD_START = re.compile(r"-(?=[a-z_]+:)")


def shown(value: object) -> str:
    """A user's value, quoted and cut to fit in a message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def read_integer(text: str) -> int:
    if not _INTEGER.fullmatch(text):
        raise ProblemError(f"expected a whole number, not {shown(text)}")
    if len(text) > 20 or abs(value := int(text)) > MAX_ELEMENTS:
        raise ProblemError(f"{shown(text)} passes the limit of 2^48")
    return value


def read_integers(text: str, separator: str = "x") -> tuple[int, ...]:
    return tuple(map(read_integer, text.split(separator)))


def read_number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ProblemError(f"expected a finite number, not {shown(text)}")
    return value


def one_of(choices: Mapping[str, T]) -> Callable[[str], T]:
    """A reader that takes the keys of `choices`, in any case, and gives their values."""
    folded = {name.lower(): value for name, value in choices.items()}

    def read(text: str) -> T:
        if text.lower() not in folded:
            raise ProblemError(f"expected one of {', '.join(choices)}, not {shown(text)}")
        return folded[text.lower()]

    return read


read_dtype = one_of({dtype.value: dtype for dtype in DType})
read_switch = one_of({"0": False, "1": True})


def joined(values: Iterable[int], separator: str = "x") -> str:
    return separator.join(map(str, values))


def make_tensor(
    name: str, lengths: Sequence[int], dtype: DType, layout: str | None = None, strides: Sequence[int] | None = None
) -> Tensor:
    """A tensor from a user's words. With neither layout nor strides it is row-major; with both, they must agree."""
    if not 1 <= len(lengths) <= MAX_RANK:
        raise ProblemError(f"{name} has {len(lengths)} axes, and the limit is 1 to {MAX_RANK}")
    try:
        named = Tensor.packed(lengths, dtype, layout and layout.upper())
        tensor = named if strides is None else Tensor(tuple(lengths), tuple(strides), dtype)
    except ValueError as error:
        raise ProblemError(f"{name}: {error}") from None
    if (size := max(tensor.elements, tensor.span)) > MAX_ELEMENTS:
        raise ProblemError(f"{name} spans {size} elements, and the limit is 2^48")
    if layout and strides is not None:
        pairs = sorted(zip(named.strides, tensor.strides, lengths, strict=True))
        fastest_first = [stride for _, stride, length in pairs if length > 1]
        if fastest_first != sorted(fastest_first):
            raise ProblemError(f"{name} is called {layout}, but its strides {list(strides)} make it {tensor.layout}")
    return tensor


def packed_layout(tensor: Tensor) -> str | None:
    """The name of the layout in which the tensor has no gaps, if there is one."""
    if tensor.rank not in AXIS_LETTERS:
        return None
    layout = tensor.layout
    return layout if tensor.is_packed(layout) else None


def write_tensor(tensor: Tensor, named: bool = True) -> str:
    """A tensor in a network config. Where axes are not `named` N, C and so on, row-major needs no layout."""
    layout = packed_layout(tensor) if named else None
    if layout is None and tensor.is_packed():
        return f"{joined(tensor.lengths)}:{tensor.dtype}"
    return f"{joined(tensor.lengths)}:{layout or joined(tensor.strides)}:{tensor.dtype}"


def read_tensor(text: str) -> Tensor:
    parts = text.split(":")
    if len(parts) not in (2, 3):
        raise ProblemError(f"expected a tensor such as 8x64x56x56:NCHW:fp16, not {shown(text)}")
    lengths, dtype = read_integers(parts[0]), read_dtype(parts[-1])
    if len(parts) == 2:
        return make_tensor("the tensor", lengths, dtype)
    if parts[1].isalpha():
        return make_tensor("the tensor", lengths, dtype, layout=parts[1])
    return make_tensor("the tensor", lengths, dtype, strides=read_integers(parts[1]))


def split_network_config(text: str) -> tuple[str, list[tuple[str, str]]]:
    """The direction, and each field's name and text."""
    head, *items = _FIELD_START.split(text)
    return head.partition("-")[2], [item.partition(":")[::2] for item in items]


class JsonModel(BaseModel):
    """The base of each operation's JSON spelling. A misspelt field is refused, not dropped."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def read(cls, value: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc']))[:60]}: {fault['msg']}" for fault in error.errors()[:5])
            raise ProblemError("; ".join(faults)) from None


class JsonTensor(JsonModel):
    lengths: list[Integer]
    dtype: DType
    layout: Annotated[str, Field(min_length=1, max_length=MAX_RANK)] | None = None
    strides: list[Integer] | None = None

    def tensor(self, name: str) -> Tensor:
        return make_tensor(name, self.lengths, self.dtype, self.layout, self.strides)


def tensor_json(tensor: Tensor, named: bool = True) -> dict[str, Any]:
    """What JsonTensor reads. `named` is as for `write_tensor`."""
    value = {"lengths": list(tensor.lengths), "strides": list(tensor.strides), "dtype": tensor.dtype.value}
    return value | {"layout": tensor.layout} if named and tensor.rank in AXIS_LETTERS else value
