"""The batchnorm problem, with its network config and its JSON spelling."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import log2, prod
from typing import Any, ClassVar, Literal, Self, get_args

from pydantic import StrictBool

from hipfind.kernels.dtypes import DType
from hipfind.kernels.invoker import Access
from hipfind.kernels.tensor import Tensor
from hipfind.solvers.common.activation import ACTIVATIONS, Activation, activation_scalars
from hipfind.solvers.common.norms.data import JsonNormData, check_choices, check_data, named_data, unsupported_types
from hipfind.solvers.problem import Operand, Problem, ProblemError
from hipfind.solvers.spelling.values import (
    one_of,
    read_dtype,
    read_network_config,
    read_switch,
    read_tensor,
    tensor_json,
    write_network_config,
)

Direction = Literal["inference", "training", "backward"]
Mode = Literal["spatial", "per_activation"]
DIRECTIONS: tuple[Direction, ...] = get_args(Direction)
SUPPORTED_TYPES = (DType.FP16, DType.BF16, DType.FP32, DType.FP64)


@dataclass(frozen=True)
class BatchnormProblem(Problem):
    """y = activation(scale * (x - mean) / sqrt(variance + epsilon) + bias + residual), or its gradients."""

    operation: ClassVar[str] = "batchnorm"

    direction: Direction
    x: Tensor
    y: Tensor
    """In the backward direction, dy."""
    mode: Mode
    scale_type: DType
    """The type of scale, bias and their gradients. Saved statistics have the accumulator's type."""
    saved: bool = False
    """Whether the mean and 1 / sqrt(variance + epsilon) are operands: training writes them, the others read them."""
    running: bool = False
    """Whether the running mean and variance are operands: training updates them, inference reads them."""
    dx: Tensor | None = None
    residual: bool = False
    """Whether a residual is added. It and its gradient have the strides of the output: y, or dx."""
    activation: Activation = "none"
    running_type: DType | None = None
    """The type of the running statistics, if they have the 16 bits of x and not the accumulator's type."""

    def __post_init__(self) -> None:
        check_choices(self.direction, DIRECTIONS, self.activation)
        if not 2 <= self.x.rank <= 5:
            raise ProblemError(f"x must have 2 to 5 axes (N, C and up to three spatial ones), not {self.x.rank}")
        if self.running and self.direction == "backward":
            raise ProblemError("the backward direction uses saved statistics or none, not running ones")
        if self.running and self.saved and self.direction == "inference":
            raise ProblemError("inference uses running statistics or saved ones, not both")
        if self.running_type == self.accumulator:
            object.__setattr__(self, "running_type", None)
        if self.running_type and not (self.running and self.running_type == self.x.dtype):
            raise ProblemError(f"running_type {self.running_type} needs running statistics, and must be the type of x")
        check_data(self.direction, self.data)

    @property
    def spatial(self) -> bool:
        return self.mode == "spatial"

    @property
    def output(self) -> str:
        return "dx" if self.dx else "y"

    @property
    def data(self) -> dict[str, Tensor]:
        """x, and y or else dy and dx."""
        return named_data(self.x, self.y, self.dx)

    @property
    def is_fused(self) -> bool:
        return self.residual or self.activation != "none"

    @property
    def bare(self) -> BatchnormProblem:
        return replace(self, residual=False, activation="none")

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
        # The backward direction needs the bias and the residual only to work out what the activation was given.
        adds = not self.dx or self.activation != "none"
        scales: dict[str, Access] = {"scale": "in", "bias": "in"} if adds else {"scale": "in"}
        residuals: dict[str, Access] = {"residual": "in"} if self.residual and adds else {}
        if self.dx:
            scales |= {"dscale": "out", "dbias": "out"}
            residuals |= {"dresidual": "out"} if self.residual else {}
        statistics: dict[str, Access] = {}
        trains = self.direction == "training"
        if self.saved:
            statistics["saved_mean"] = statistics["saved_inv_variance"] = "out" if trains else "in"
        running: dict[str, Access] = {}
        if self.running and trains:
            running["running_mean"] = running["running_variance"] = "inout"
        elif self.running:
            running["mean"] = running["variance"] = "in"
        return (
            {name: Operand(tensor, "out" if name == self.output else "in") for name, tensor in self.data.items()}
            | {name: Operand(self.dx or self.y, access) for name, access in residuals.items()}
            | {name: Operand(self.parameter(self.scale_type), access) for name, access in scales.items()}
            | {name: Operand(self.parameter(self.accumulator), access) for name, access in statistics.items()}
            | {name: Operand(self.parameter(self.running_type or self.accumulator), it) for name, it in running.items()}
        )

    @property
    def scalars(self) -> Mapping[str, float]:
        averaging = {"average_factor": 0.1} if self.direction == "training" else {}
        return {"epsilon": 1e-5} | averaging | activation_scalars(self.activation)

    @property
    def flops(self) -> int:
        return self.x.elements * ((9 if self.dx else 3) + (0 if self.statistics_given else 4))

    def unsupported(self) -> str | None:
        if self.activation != "none" and self.x.dtype == DType.FP64:
            return "activations are computed in fp32, so they are unsupported in an fp64 batchnorm"
        if self.activation != "none" and self.dx and not self.saved:
            return "the backward direction with an activation is unsupported without saved statistics"
        return unsupported_types(self.operation, self.data, self.scale_type, SUPPORTED_TYPES)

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

    @property
    def _rare_fields(self) -> dict[str, Any]:
        """The fields that a spelling has only when they are set."""
        activation = {} if self.activation == "none" else {"activation": self.activation}
        running_type = {"running_type": self.running_type.value} if self.running_type else {}
        return running_type | ({"residual": True} if self.residual else {}) | activation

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
            **self._rare_fields,
        )

    @classmethod
    def from_network_config(cls, text: str) -> Self:
        backward = text.startswith(f"{cls.operation}-backward")
        direction: Any
        direction, fields = read_network_config(
            text,
            ("running_type", "residual", "activation"),
            **dict.fromkeys(("x", "dy", "dx") if backward else ("x", "y"), read_tensor),
            **dict.fromkeys(("saved", "running", "residual"), read_switch),
            activation=one_of({name: name for name in ACTIVATIONS}),
            mode=one_of({mode: mode for mode in get_args(Mode)}),
            **dict.fromkeys(("scale_type", "running_type"), read_dtype),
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
            **self._rare_fields,
        }

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> Self:
        given = _JsonBatchnorm.read(value)
        backward = given.direction == "backward"
        x, y, dx = given.tensors(backward)
        saved = given.direction != "inference" if given.saved is None else given.saved
        usually_running = given.direction == "training" or not (backward or saved)
        running = usually_running if given.running is None else given.running
        scale_type = given.scale_type or accumulator_for(x.dtype)
        return cls(
            given.direction,
            x,
            y,
            given.mode,
            scale_type,
            saved,
            running,
            dx,
            given.residual,
            given.activation,
            given.running_type,
        )


class _JsonBatchnorm(JsonNormData):
    operation: Literal["batchnorm"]
    direction: Direction
    mode: Mode = "spatial"
    scale_type: DType | None = None
    running_type: DType | None = None
    saved: StrictBool | None = None
    running: StrictBool | None = None
    residual: StrictBool = False
    activation: Activation = "none"


def accumulator_for(dtype: DType) -> DType:
    return DType.FP64 if dtype == DType.FP64 else DType.FP32
