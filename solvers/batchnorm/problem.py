"""The batchnorm problem, with its network config and its JSON spelling."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import log2, prod
from typing import Any, ClassVar, Literal, Self, get_args

from pydantic import StrictBool

from hipfind.kernels.dtypes import DType
from hipfind.kernels.invoker import Access
from hipfind.kernels.tensor import Tensor
from hipfind.solvers.problem import Operand, Problem, ProblemError
from hipfind.solvers.spelling.values import (
    JsonModel,
    JsonTensor,
    joined,
    one_of,
    read_dtype,
    read_network_config,
    read_switch,
    read_tensor,
    shown,
    tensor_json,
    write_network_config,
)

Direction = Literal["inference", "training", "backward"]
Mode = Literal["spatial", "per_activation"]
DIRECTIONS: tuple[Direction, ...] = get_args(Direction)
SUPPORTED_TYPES = (DType.FP16, DType.BF16, DType.FP32, DType.FP64)


@dataclass(frozen=True)
class BatchnormProblem(Problem):
    """y = scale * (x - mean) / sqrt(variance + epsilon) + bias, or its gradients."""

    operation: ClassVar[str] = "batchnorm"

    direction: Direction
    x: Tensor
    y: Tensor
    """In the backward direction, dy."""
    mode: Mode
    scale_type: DType
    """The type of scale, bias and their gradients. Statistics always have the accumulator's type."""
    saved: bool = False
    """Whether the mean and 1 / sqrt(variance + epsilon) are operands: training writes them, the others read them."""
    running: bool = False
    """Whether the running mean and variance are operands: training updates them, inference reads them."""
    dx: Tensor | None = None

    def __post_init__(self) -> None:
        if self.direction not in DIRECTIONS:
            raise ProblemError(f"the direction must be one of {', '.join(DIRECTIONS)}, not {shown(self.direction)}")
        if not 2 <= self.x.rank <= 5:
            raise ProblemError(f"x must have 2 to 5 axes (N, C and up to three spatial ones), not {self.x.rank}")
        if (self.dx is not None) != (self.direction == "backward"):
            raise ProblemError("the backward direction has dx, and no other does")
        if self.running and self.direction == "backward":
            raise ProblemError("the backward direction uses saved statistics or none, not running ones")
        if self.running and self.saved and self.direction == "inference":
            raise ProblemError("inference uses running statistics or saved ones, not both")
        for name, tensor in self.data.items():
            if tensor.lengths != self.x.lengths:
                lengths = joined(self.x.lengths)
                raise ProblemError(f"{name} must have the lengths of x, {lengths}, not {joined(tensor.lengths)}")
        if self.data[self.output].overlaps:
            raise ProblemError(f"{self.output} is written, so its strides must not let two elements share an address")

    @property
    def spatial(self) -> bool:
        return self.mode == "spatial"

    @property
    def output(self) -> str:
        return "dx" if self.dx else "y"

    @property
    def data(self) -> dict[str, Tensor]:
        """The operands that are as large as x."""
        return {"x": self.x, "dy": self.y, "dx": self.dx} if self.dx else {"x": self.x, "y": self.y}

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        return (0, *range(2, self.x.rank)) if self.spatial else (0,)

    @property
    def count(self) -> int:
        """The elements behind each statistic."""
        return prod(self.x.lengths[axis] for axis in self.reduced_axes)

    @property
    def channels(self) -> int:
        """How many means there are: C, or per activation C times the spatial size."""
        return self.x.elements // self.count

    @property
    def accumulator(self) -> DType:
        return accumulator_for(self.x.dtype)

    @property
    def statistics_given(self) -> bool:
        """Whether the mean and the variance are inputs. If not, they are computed from the batch."""
        return self.direction != "training" and (self.saved or self.running)

    def parameter(self, dtype: DType) -> Tensor:
        """A tensor with one element per channel. Per activation, it is one packed sample in the layout of x."""
        if self.spatial:
            return Tensor.packed([self.channels], dtype)
        return Tensor.packed([1, *self.x.lengths[1:]], dtype, self.x.layout)

    @cached_property
    def operands(self) -> Mapping[str, Operand]:
        scales: dict[str, Access] = {"scale": "in"}
        scales |= {"dscale": "out", "dbias": "out"} if self.dx else {"bias": "in"}
        statistics: dict[str, Access] = {}
        trains = self.direction == "training"
        if self.saved:
            statistics["saved_mean"] = statistics["saved_inv_variance"] = "out" if trains else "in"
        if self.running and trains:
            statistics["running_mean"] = statistics["running_variance"] = "inout"
        elif self.running:
            statistics["mean"] = statistics["variance"] = "in"
        return (
            {name: Operand(tensor, "out" if name == self.output else "in") for name, tensor in self.data.items()}
            | {name: Operand(self.parameter(self.scale_type), access) for name, access in scales.items()}
            | {name: Operand(self.parameter(self.accumulator), access) for name, access in statistics.items()}
        )

    @property
    def scalars(self) -> Mapping[str, float]:
        return {"epsilon": 1e-5} | ({"average_factor": 0.1} if self.direction == "training" else {})

    @property
    def flops(self) -> int:
        return self.x.elements * ((9 if self.dx else 3) + (0 if self.statistics_given else 4))

    def unsupported(self) -> str | None:
        types = list(dict.fromkeys(tensor.dtype for tensor in self.data.values()))
        if len(types) > 1 or types[0] not in SUPPORTED_TYPES:
            return (
                f"batchnorm in {' with '.join(types)} is unsupported: {', '.join(self.data)} must share one of"
                f" {', '.join(SUPPORTED_TYPES)}"
            )
        if self.scale_type not in SUPPORTED_TYPES:
            return f"a scale in {self.scale_type} is unsupported: it must be one of {', '.join(SUPPORTED_TYPES)}"
        return None

    def features(self) -> dict[str, float]:
        channels_inner = not self.spatial or self.x.is_channels_last
        run = self.channels if channels_inner else prod(self.x.lengths[2:])
        sizes = {
            "channels": self.channels,
            "count": self.count,
            "inner_length": run,
            "inner_alignment": min(run & -run, 8),
            "element_bytes": self.x.dtype.size,
        }
        flags = {"channels_inner": channels_inner, "statistics_given": self.statistics_given, "backward": bool(self.dx)}
        return {name: log2(size) for name, size in sizes.items()} | {name: float(on) for name, on in flags.items()}

    @cached_property
    def network_config(self) -> str:
        return write_network_config(
            self.operation,
            self.direction,
            **self.data,
            mode=self.mode,
            scale_type=self.scale_type,
            saved=self.saved,
            running=self.running,
        )

    @classmethod
    def from_network_config(cls, text: str) -> Self:
        backward = text.startswith(f"{cls.operation}-backward")
        direction: Any
        direction, fields = read_network_config(
            text,
            (),
            **dict.fromkeys(("x", "dy", "dx") if backward else ("x", "y"), read_tensor),
            **dict.fromkeys(("saved", "running"), read_switch),
            mode=one_of({mode: mode for mode in get_args(Mode)}),
            scale_type=read_dtype,
        )
        return cls(direction, y=fields.pop("dy" if backward else "y"), **fields)

    def to_json(self) -> dict[str, Any]:
        return {
            "operation": self.operation,
            "direction": self.direction,
            **{name: tensor_json(tensor) for name, tensor in self.data.items()},
            "mode": self.mode,
            "scale_type": self.scale_type.value,
            "saved": self.saved,
            "running": self.running,
        }

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> Self:
        given = _JsonBatchnorm.read(value)
        backward = given.direction == "backward"
        if given.y if backward else given.dy or given.dx:
            raise ProblemError("the backward direction takes x, dy and dx, and the others take x and y")
        x = given.x.tensor("x")
        like_x = Tensor.packed(x.lengths, x.dtype, x.layout) if 2 <= x.rank <= 5 else x
        y = given.y.tensor("y") if given.y else given.dy.tensor("dy") if given.dy else like_x
        dx = given.dx.tensor("dx") if given.dx else like_x if backward else None
        saved = given.direction != "inference" if given.saved is None else given.saved
        usually_running = given.direction == "training" or not (backward or saved)
        running = usually_running if given.running is None else given.running
        return cls(given.direction, x, y, given.mode, given.scale_type or accumulator_for(x.dtype), saved, running, dx)


class _JsonBatchnorm(JsonModel):
    operation: Literal["batchnorm"]
    direction: Direction
    x: JsonTensor
    y: JsonTensor | None = None
    dy: JsonTensor | None = None
    dx: JsonTensor | None = None
    mode: Mode = "spatial"
    scale_type: DType | None = None
    saved: StrictBool | None = None
    running: StrictBool | None = None


def accumulator_for(dtype: DType) -> DType:
    return DType.FP64 if dtype == DType.FP64 else DType.FP32
