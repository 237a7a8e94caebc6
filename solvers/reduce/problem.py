"""The reduction problem, in its three spellings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import log2
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, get_args

from pydantic import StrictBool, StrictFloat

from hipfind.kernels.dtypes import DType
from hipfind.kernels.tensor import Tensor
from hipfind.solvers.driver_line import DriverLine, Flag, FlagTable
from hipfind.solvers.problem import Operand, Problem, ProblemError
from hipfind.solvers.spelling import (
    Integer,
    JsonModel,
    JsonTensor,
    joined,
    make_tensor,
    one_of,
    read_dtype,
    read_integers,
    read_network_config,
    read_number,
    read_switch,
    read_tensor,
    shown,
    tensor_json,
    write_network_config,
    write_tensor,
)

if TYPE_CHECKING:
    from hipfind.solvers.reference import Reference

Op = Literal["add", "mul", "min", "max", "amax", "mean", "norm1", "norm2"]
OPS: tuple[Op, ...] = get_args(Op)
"""In the order of MIOpen's numbers, which the kernels use too."""
SELECTING_OPS = ("min", "max", "amax")
FLOAT_TYPES = (DType.FP16, DType.BF16, DType.FP32, DType.FP64)

_TYPE_NUMBERS = {
    DType.FP16: 0,
    DType.FP32: 1,
    DType.INT32: 2,
    DType.INT8: 3,
    DType.BF16: 5,
    DType.FP64: 6,
    DType.FP8: 7,
    DType.BF8: 8,
    DType.INT64: 9,
}
# The logger writes all of these, though the driver takes only reduce, reducefp16 and reducefp64.
_BASES = {
    "reduce": DType.FP32,
    "reducefp": DType.FP32,
    "reducefp16": DType.FP16,
    "reducebfp16": DType.BF16,
    "reducefp64": DType.FP64,
    "reduceint": DType.INT32,
    "reduceint8": DType.INT8,
    "reducefp8": DType.FP8,
    "reducebfp8": DType.BF8,
}
_FLAGS = FlagTable(
    ignored="-F --forw -o --dump_output -d --in_data",
    DimLengths=Flag("D", (100, 60, 16, 240), lambda text: read_integers(text, ",")),
    DimsToReduce=Flag("R", (0, 2), lambda text: read_integers(text, ",")),
    ReduceOp=Flag("O", "add", one_of({str(number): op for number, op in enumerate(OPS)})),
    CompType=Flag("C", DType.FP32, one_of({str(number): dtype for dtype, number in _TYPE_NUMBERS.items()})),
    NanPropagation=Flag("N", False, read_switch),
    IndicesUsed=Flag("I", False, read_switch),
    alpha=Flag("A", 1.0, read_number),
    beta=Flag("B", 0.0, read_number),
)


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

    def reference(self) -> Reference:
        from hipfind.solvers.reduce.reference import ReduceReference

        return ReduceReference(self)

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
            packed = _packed_output(x, given.axes)
            if y and y.lengths != packed.lengths:
                raise ProblemError(f"those axes give y the lengths {joined(packed.lengths)}, not {joined(y.lengths)}")
            y = y or packed
        if y is None:
            raise ProblemError("a reduction needs axes, or y with length 1 on each reduced axis")
        compute = given.compute or (DType.FP64 if x.dtype == DType.FP64 else DType.FP32)
        return cls(x, y, given.op, compute, given.indices, given.propagate_nan, given.alpha, given.beta)

    @classmethod
    def from_driver_line(cls, line: DriverLine) -> list[Self]:
        dtype = line.variant(_BASES)
        flags = _FLAGS.read(line)
        x = make_tensor("x", flags["DimLengths"], dtype)
        op = flags["ReduceOp"]
        compute = DType.FP64 if dtype == DType.FP64 else flags["CompType"]
        # As the driver does: -I means nothing to the other operations, and with indices nothing is scaled.
        indices = flags["IndicesUsed"] and op in SELECTING_OPS
        alpha, beta = (1.0, 0.0) if indices else (flags["alpha"], flags["beta"])
        y = _packed_output(x, flags["DimsToReduce"])
        return [cls(x, y, op, compute, indices, flags["NanPropagation"], alpha, beta)]

    def driver_command(self) -> str | None:
        base = next((base for base, dtype in _BASES.items() if dtype == self.x.dtype), None)
        if base is None or self.compute not in _TYPE_NUMBERS:
            return None
        line = _FLAGS.write(
            base,
            DimLengths=joined(self.x.lengths, ","),
            DimsToReduce=joined(self.axes, ","),
            ReduceOp=OPS.index(self.op),
            CompType=_TYPE_NUMBERS[self.compute],
            NanPropagation=int(self.propagate_nan),
            IndicesUsed=int(self.indices),
            alpha=None if self.alpha == 1 else self.alpha,
            beta=self.beta or None,
        )
        return line if self.from_driver_line(DriverLine.read(line)) == [self] else None

    def miopen_key(self) -> str | None:
        types = (self.x.dtype, self.compute, self.y.dtype)
        if not all(dtype in _TYPE_NUMBERS for dtype in types):
            return None
        return (
            f"{joined((_TYPE_NUMBERS[dtype] for dtype in types), '')}_TUN_256_8_2_2_{OPS.index(self.op)}"
            f"_O_{self.propagate_nan:d}{self.indices:d}I{self.x.rank}_RED{len(self.axes)}_BSIZE_256"
        )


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


def _packed_output(x: Tensor, axes: Sequence[int]) -> Tensor:
    if not axes or len(set(axes)) < len(axes) or not all(0 <= axis < x.rank for axis in axes):
        raise ProblemError(
            f"the reduced axes must be one or more different numbers from 0 to {x.rank - 1}, not {shown(list(axes))}"
        )
    return Tensor.packed([1 if axis in axes else length for axis, length in enumerate(x.lengths)], x.dtype)
