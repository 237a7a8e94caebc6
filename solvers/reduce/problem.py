"""The reduction problem, in its three spellings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import log2
from typing import Any, ClassVar, Literal, Self, get_args

from pydantic import StrictBool, StrictFloat

from hipfind.kernels.dtypes import DType
from hipfind.kernels.tensor import Tensor
from hipfind.solvers.problem import Operand, Problem, ProblemError
from hipfind.solvers.spelling.values import (
    Integer,
    JsonModel,
    JsonTensor,
    joined,
    one_of,
    read_dtype,
    read_network_config,
    read_number,
    read_switch,
    read_tensor,
    shown,
    tensor_json,
    write_network_config,
    write_tensor,
)

Op = Literal["add", "mul", "min", "max", "amax", "mean", "norm1", "norm2"]
OPS: tuple[Op, ...] = get_args(Op)
"""In the order of MIOpen's numbers, which the kernels use too."""
SELECTING_OPS = ("min", "max", "amax")
FLOAT_TYPES = (DType.FP16, DType.BF16, DType.FP32, DType.FP64)


@dataclass(frozen=True)
class ReduceProblem(Problem):
    """y = alpha * op(x) + beta * y. y keeps the rank of x, with length 1 on each reduced axis."""

    operation: ClassVar[str] = "reduce"

    x: Tensor
    y: Tensor
    op: Op
    compute: DType = DType.FP32
    """The least precision of the accumulator."""
    indices: bool = False
    """Whether to write where each result was first found, as a row-major offset within the reduced axes."""
    propagate_nan: bool = False
    """Whether a NaN wins a min, max or amax. The other operations always pass one on."""
    alpha: float = 1.0
    beta: float = 0.0
    direction: str = "forward"

    def __post_init__(self) -> None:
        if self.direction != "forward":
            raise ProblemError(f"a reduction's only direction is forward, not {shown(self.direction)}")
        pairs = zip(self.x.lengths, self.y.lengths, strict=True)
        if self.y.rank != self.x.rank or any(kept not in (1, length) for length, kept in pairs):
            raise ProblemError(
                f"y must have the lengths of x ({joined(self.x.lengths)}) with 1 on each reduced axis,"
                f" not {joined(self.y.lengths)}"
            )
        if 1 not in self.y.lengths:
            raise ProblemError("at least one axis must be reduced")
        if self.y.overlaps:
            raise ProblemError("y is written, so its strides must not let two elements share an address")
        if self.indices and self.op not in SELECTING_OPS:
            raise ProblemError(f"only min, max and amax have indices, not {self.op}")
        object.__setattr__(self, "propagate_nan", self.propagate_nan and self.op in SELECTING_OPS)

    @cached_property
    def axes(self) -> tuple[int, ...]:
        """The reduced axes. One that had length 1 already is listed only if there is no other."""
        shrunk = tuple(axis for axis, length in enumerate(self.x.lengths) if length != self.y.lengths[axis])
        return shrunk or (self.y.lengths.index(1),)

    @property
    def count(self) -> int:
        """The elements behind each result."""
        return self.x.elements // self.y.elements

    @property
    def accumulator(self) -> DType:
        """What the kernels compute in: the compute type, widened to the type of x and to at least fp32."""
        return DType.FP64 if DType.FP64 in (self.compute, self.x.dtype) else DType.FP32

    @cached_property
    def operands(self) -> Mapping[str, Operand]:
        operands = {"x": Operand(self.x, "in"), "y": Operand(self.y, "inout" if self.beta else "out")}
        if self.indices:
            operands["indices"] = Operand(replace(self.y, dtype=DType.INT32), "out")
        return operands

    @property
    def scalars(self) -> Mapping[str, float]:
        return {"alpha": self.alpha, "beta": self.beta}

    @property
    def flops(self) -> int:
        return self.x.elements * (2 if self.op == "norm2" else 1)

    def unsupported(self) -> str | None:
        for dtype in (self.x.dtype, self.compute, self.y.dtype):
            if dtype not in FLOAT_TYPES:
                return f"reduction in {dtype} is unsupported: its three types must be among {', '.join(FLOAT_TYPES)}"
        if self.indices and self.count >= 2**31:
            return f"indices have 32 bits, too few for {self.count} elements behind each result"
        return None

    def features(self) -> dict[str, float]:
        long_axes = [axis for axis, length in enumerate(self.x.lengths) if length > 1]
        inner = min(long_axes, key=lambda axis: self.x.strides[axis], default=0)
        run = self.x.lengths[inner]
        sizes = {
            "outputs": self.y.elements,
            "count": self.count,
            "inner_length": run,
            "inner_alignment": min(run & -run, 8),
            "element_bytes": self.x.dtype.size,
        }
        flags = {"inner_reduced": inner in self.axes, "indices": self.indices, "selects": self.op in SELECTING_OPS}
        return {name: log2(size) for name, size in sizes.items()} | {name: float(on) for name, on in flags.items()}

    @cached_property
    def network_config(self) -> str:
        return write_network_config(
            self.operation,
            self.direction,
            op=self.op,
            x=write_tensor(self.x, named=False),
            y=write_tensor(self.y, named=False),
            compute=self.compute,
            indices=self.indices or None,
            propagate_nan=self.propagate_nan or None,
            alpha=None if self.alpha == 1 else self.alpha + 0.0,  # the sum turns -0.0 into 0.0
            beta=self.beta or None,
        )

    @classmethod
    def from_network_config(cls, text: str) -> Self:
        direction, fields = read_network_config(
            text,
            optional=("indices", "propagate_nan", "alpha", "beta"),
            **dict.fromkeys(("x", "y"), read_tensor),
            **dict.fromkeys(("indices", "propagate_nan"), read_switch),
            **dict.fromkeys(("alpha", "beta"), read_number),
            op=one_of({op: op for op in OPS}),
            compute=read_dtype,
        )
        return cls(direction=direction, **fields)

    def to_json(self) -> dict[str, Any]:
        return {
            "operation": self.operation,
            "direction": self.direction,
            "op": self.op,
            "axes": list(self.axes),
            "x": tensor_json(self.x, named=False),
            "y": tensor_json(self.y, named=False),
            "compute": self.compute.value,
            "indices": self.indices,
            "propagate_nan": self.propagate_nan,
            "alpha": self.alpha,
            "beta": self.beta,
        }

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> Self:
        given = _JsonReduce.read(value)
        x = given.x.tensor("x")
        y = given.y.tensor("y") if given.y else None
        if given.axes is not None:
            packed = packed_output(x, given.axes)
            if y and y.lengths != packed.lengths:
                raise ProblemError(f"those axes give y the lengths {joined(packed.lengths)}, not {joined(y.lengths)}")
            y = y or packed
        if y is None:
            raise ProblemError("a reduction needs axes, or y with length 1 on each reduced axis")
        compute = given.compute or (DType.FP64 if x.dtype == DType.FP64 else DType.FP32)
        return cls(x, y, given.op, compute, given.indices, given.propagate_nan, given.alpha, given.beta)


class _JsonReduce(JsonModel):
    operation: Literal["reduce"]
    direction: Literal["forward"] = "forward"
    op: Op
    x: JsonTensor
    axes: list[Integer] | None = None
    y: JsonTensor | None = None
    compute: DType | None = None
    indices: StrictBool = False
    propagate_nan: StrictBool = False
    alpha: StrictFloat = 1.0
    beta: StrictFloat = 0.0


def packed_output(x: Tensor, axes: Sequence[int]) -> Tensor:
    if not axes or len(set(axes)) < len(axes) or not all(0 <= axis < x.rank for axis in axes):
        raise ProblemError(
            f"the reduced axes must be one or more different numbers from 0 to {x.rank - 1}, not {shown(list(axes))}"
        )
    return Tensor.packed([1 if axis in axes else length for axis, length in enumerate(x.lengths)], x.dtype)
