"""The batchnorm problem, with its network config and its JSON spelling."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import log2, prod
from typing import Annotated, Any, ClassVar, Literal, get_args

from hipfind.kernels.dtypes import DType
from hipfind.kernels.invoker import Access
from hipfind.kernels.tensor import Tensor
from hipfind.solvers.common.activation import Activation, activation_scalars
from hipfind.solvers.common.norms.data import NormProblem, check_choices, check_data, named_data, unsupported_types
from hipfind.solvers.problem import Operand, ProblemError
from hipfind.solvers.spelling.declared import INFERRED, JsonDefault, Written

Direction = Literal["inference", "training", "backward"]
Mode = Literal["spatial", "per_activation"]
DIRECTIONS: tuple[Direction, ...] = get_args(Direction)
SUPPORTED_TYPES = (DType.FP16, DType.BF16, DType.FP32, DType.FP64)


@dataclass(frozen=True)
class BatchnormProblem(NormProblem):
    """y = activation(scale * (x - mean) / sqrt(variance + epsilon) + bias + residual), or its gradients."""

    operation: ClassVar[str] = "batchnorm"

    direction: Direction
    x: Tensor
    y: Annotated[Tensor, INFERRED]
    """In the backward direction, dy."""
    mode: Annotated[Mode, JsonDefault("spatial")]
    scale_type: Annotated[DType, INFERRED]
    """The type of scale, bias and their gradients. Saved statistics have the accumulator's type."""
    saved: Annotated[bool, INFERRED] = False
    """Whether the mean and 1 / sqrt(variance + epsilon) are operands: training writes them, the others read them."""
    running: Annotated[bool, INFERRED] = False
    """Whether the running mean and variance are operands: training updates them, inference reads them."""
    dx: Annotated[Tensor | None, Written.WHEN_SET] = None
    running_type: Annotated[DType | None, Written.WHEN_SET] = None
    """The type of the running statistics, if they have the 16 bits of x and not the accumulator's type."""
    residual: Annotated[bool, Written.WHEN_SET] = False
    """Whether a residual is added. It and its gradient have the strides of the output: y, or dx."""
    activation: Annotated[Activation, Written.WHEN_SET] = "none"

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

    @classmethod
    def _completed(cls, given: dict[str, Any]) -> dict[str, Any]:
        given, direction = super()._completed(given), given["direction"]
        saved = direction != "inference" if given["saved"] is None else given["saved"]
        usually_running = direction == "training" or not (direction == "backward" or saved)
        running = usually_running if given["running"] is None else given["running"]
        scale_type = given["scale_type"] or accumulator_for(given["x"].dtype)
        return given | {"saved": saved, "running": running, "scale_type": scale_type}


def accumulator_for(dtype: DType) -> DType:
    return DType.FP64 if dtype == DType.FP64 else DType.FP32
