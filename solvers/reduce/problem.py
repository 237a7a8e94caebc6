"""The reduction problem, in its three spellings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import log2
from typing import Annotated, Any, ClassVar, Literal, get_args

from hipfind.kernels.dtypes import DType
from hipfind.kernels.tensor import Tensor
from hipfind.solvers.problem import Operand, ProblemError
from hipfind.solvers.spelling.declared import INFERRED, DeclaredProblem, Written
from hipfind.solvers.spelling.values import (
    Integer,
    joined,
    shown,
)

Op = Literal["add", "mul", "min", "max", "amax", "mean", "norm1", "norm2"]
OPS: tuple[Op, ...] = get_args(Op)
"""In the order of MIOpen's numbers, which the kernels use too."""
SELECTING_OPS = ("min", "max", "amax")
FLOAT_TYPES = (DType.FP16, DType.BF16, DType.FP32, DType.FP64)


@dataclass(frozen=True)
class ReduceProblem(DeclaredProblem):
    """y = alpha * op(x) + beta * y. y keeps the rank of x, with length 1 on each reduced axis."""

    operation: ClassVar[str] = "reduce"
    optional_scalars = frozenset({"alpha", "beta"})
    _leading = ("op",)
    _json_only: ClassVar[Mapping[str, Any]] = {"axes": list[Integer]}
    _names_axes = False

    x: Tensor
    y: Annotated[Tensor, INFERRED]
    op: Op
    compute: Annotated[DType, INFERRED] = DType.FP32
    """The least precision of the accumulator."""
    indices: Annotated[bool, Written.IN_JSON_OR_WHEN_SET] = False
    """Whether to write where each result was first found, as a row-major offset within the reduced axes."""
    propagate_nan: Annotated[bool, Written.IN_JSON_OR_WHEN_SET] = False
    """Whether a NaN wins a min, max or amax. The other operations always pass one on."""
    alpha: Annotated[float, Written.IN_JSON_OR_WHEN_SET] = 1.0
    beta: Annotated[float, Written.IN_JSON_OR_WHEN_SET] = 0.0
    direction: Literal["forward"] = "forward"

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
        object.__setattr__(self, "alpha", self.alpha + 0.0)  # the sum turns -0.0 into 0.0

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

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"axes": list(self.axes)}

    @classmethod
    def _completed(cls, given: dict[str, Any]) -> dict[str, Any]:
        x, y = given["x"].tensor("x"), given["y"] and given["y"].tensor("y")
        if (axes := given.pop("axes")) is not None:
            packed = packed_output(x, axes)
            if y and y.lengths != packed.lengths:
                raise ProblemError(f"those axes give y the lengths {joined(packed.lengths)}, not {joined(y.lengths)}")
            y = y or packed
        if y is None:
            raise ProblemError("a reduction needs axes, or y with length 1 on each reduced axis")
        compute = given["compute"] or (DType.FP64 if x.dtype == DType.FP64 else DType.FP32)
        return given | {"x": x, "y": y, "compute": compute}


def packed_output(x: Tensor, axes: Sequence[int]) -> Tensor:
    if not axes or len(set(axes)) < len(axes) or not all(0 <= axis < x.rank for axis in axes):
        raise ProblemError(
            f"the reduced axes must be one or more different numbers from 0 to {x.rank - 1}, not {shown(list(axes))}"
        )
    return Tensor.packed([1 if axis in axes else length for axis, length in enumerate(x.lengths)], x.dtype)
