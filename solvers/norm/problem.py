"""The norms as operations: the fields that spell each, and the axes that those stand for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import gcd, log2, prod
from typing import Annotated, Any, ClassVar, Literal, get_args

from hipfind.kernels.dtypes import DType
from hipfind.kernels.tensor import Tensor
from hipfind.solvers.common.activation import Activation
from hipfind.solvers.norm.description import NormProblem, accumulator_for
from hipfind.solvers.problem import Operand, ProblemError
from hipfind.solvers.spelling.declared import INFERRED, JsonDefault, Written
from hipfind.solvers.spelling.values import shown

Direction = Literal["forward", "backward"]
BatchDirection = Literal["inference", "training", "backward"]
BATCH_DIRECTIONS: tuple[BatchDirection, ...] = get_args(BatchDirection)
Mode = Literal["spatial", "per_activation"]


@dataclass(frozen=True)
class BatchnormProblem(NormProblem):
    """Each channel has its statistics over the batch and the image or, per activation, each position over the batch."""

    operation: ClassVar[str] = "batchnorm"
    supported_types: ClassVar[Sequence[DType]] = (*NormProblem.supported_types, DType.FP64)

    direction: BatchDirection
    x: Tensor
    y: Annotated[Tensor, INFERRED]
    mode: Annotated[Mode, JsonDefault("spatial")]
    scale_type: Annotated[DType, INFERRED]
    saved: Annotated[bool, INFERRED] = False
    running: Annotated[bool, INFERRED] = False
    """Whether the running mean and variance are operands: training updates them, inference reads them."""
    dx: Annotated[Tensor | None, Written.WHEN_SET] = None
    running_type: Annotated[DType | None, Written.WHEN_SET] = None
    """The type of the running statistics, if they have the 16 bits of x and not the accumulator's type."""
    residual: Annotated[bool, Written.WHEN_SET] = False
    activation: Annotated[Activation, Written.WHEN_SET] = "none"

    def __post_init__(self) -> None:
        self._check_choices(BATCH_DIRECTIONS)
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
        self._check_data()

    @property
    def spatial(self) -> bool:
        return self.mode == "spatial"

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        return (0, *range(2, self.x.rank)) if self.spatial else (0,)

    @property
    def parameter_axes(self) -> tuple[int, ...]:
        return (1,) if self.spatial else tuple(range(1, self.x.rank))

    @property
    def channels(self) -> int:
        """How many means there are: C, or per activation C times the spatial size."""
        return self.x.elements // self.count

    @property
    def statistics_given(self) -> bool:
        return self.direction != "training" and (self.saved or self.running)

    @property
    def bare(self) -> BatchnormProblem:
        return replace(self, residual=False, activation="none")

    def parameter(self, dtype: DType) -> Tensor:
        """Per activation, it is one packed sample in the layout of x."""
        if self.spatial:
            return super().parameter(dtype)
        return Tensor.packed([1, *self.x.lengths[1:]], dtype, self.x.layout)

    def statistic(self, dtype: DType) -> Tensor:
        return self.parameter(dtype)

    def _more_operands(self) -> dict[str, Operand]:
        if not self.running:
            return {}
        running = self.statistic(self.running_type or self.accumulator)
        if self.direction == "training":
            return dict.fromkeys(("running_mean", "running_variance"), Operand(running, "inout"))
        return dict.fromkeys(("mean", "variance"), Operand(running, "in"))

    @property
    def scalars(self) -> Mapping[str, float]:
        averaging = {"average_factor": 0.1} if self.direction == "training" else {}
        return {"epsilon": self.usual_epsilon, **averaging, **super().scalars}

    def unsupported(self) -> str | None:
        if self.activation != "none" and self.x.dtype == DType.FP64:
            return "activations are computed in fp32, so they are unsupported in an fp64 batchnorm"
        if self.activation != "none" and self.dx and not self.saved:
            return "the backward direction with an activation is unsupported without saved statistics"
        return super().unsupported()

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


@dataclass(frozen=True)
class GroupnormProblem(NormProblem):
    """Each sample has statistics for each group of neighbouring channels. Scale and bias are per channel."""

    operation: ClassVar[str] = "groupnorm"

    direction: Annotated[Direction, JsonDefault("forward")]
    x: Tensor
    y: Annotated[Tensor, INFERRED]
    groups: int
    activation: Activation = "none"
    scale_type: DType = DType.FP32
    saved: bool = False
    dx: Annotated[Tensor | None, Written.WHEN_SET] = None
    shifted: Annotated[bool, Written.WHEN_SET] = False

    def __post_init__(self) -> None:
        self._check_choices(get_args(Direction))
        if self.shifted and self.direction != "forward":
            raise ProblemError("only the forward direction can be shifted")
        if not 3 <= self.x.rank <= 5:
            raise ProblemError(f"x must have 3 to 5 axes (N, C and one to three spatial ones), not {self.x.rank}")
        if self.groups < 1 or self.channels % self.groups:
            raise ProblemError(f"groups must be a positive divisor of the {self.channels} channels, not {self.groups}")
        self._check_data()

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        return tuple(range(2, self.x.rank))

    @property
    def parameter_axes(self) -> tuple[int, ...]:
        return (1,)

    @property
    def statistic_extents(self) -> tuple[int, ...]:
        return 1, self.group_channels, *self.x.lengths[2:]

    @property
    def samples(self) -> int:
        return self.x.lengths[0]

    @property
    def channels(self) -> int:
        return self.x.lengths[1]

    @property
    def group_channels(self) -> int:
        return self.channels // self.groups

    @property
    def positions(self) -> int:
        """The elements of one channel of one sample."""
        return prod(self.x.lengths[2:])

    @property
    def bare(self) -> GroupnormProblem:
        return replace(self, activation="none", shifted=False)

    def _more_operands(self) -> dict[str, Operand]:
        return {"shift": Operand(Tensor.packed(self.x.lengths[:2], self.x.dtype), "in")} if self.shifted else {}

    def statistic(self, dtype: DType) -> Tensor:
        return Tensor.packed([self.samples, self.groups], dtype)

    def features(self) -> dict[str, float]:
        return {
            "samples": log2(self.samples),
            "groups": log2(self.groups),
            "group_channels": log2(self.group_channels),
            "positions": log2(self.positions),
            "element_bytes": log2(self.x.dtype.size),
            "channels_inner": float(self.x.is_channels_last),
            "statistics_given": float(self.statistics_given),
            "backward": float(bool(self.dx)),
        }


@dataclass(frozen=True)
class RowNormProblem(NormProblem):
    """Each row, which is the elements along `axes`, has its own statistics. Each place in a row has its own scale."""

    direction: Annotated[Direction, JsonDefault("forward")]
    x: Tensor
    y: Annotated[Tensor, INFERRED]
    axes: Annotated[tuple[int, ...], JsonDefault((-1,))]
    """They may be given in any order, and counted from the end."""
    activation: Activation = "none"
    scale_type: DType = DType.FP32
    saved: bool = False
    dx: Annotated[Tensor | None, Written.WHEN_SET] = None
    residual: Annotated[bool, Written.WHEN_SET] = False

    def __post_init__(self) -> None:
        self._check_choices(get_args(Direction))
        rank = self.x.rank
        axes = sorted(axis + rank if axis < 0 else axis for axis in self.axes)
        if not axes or len(set(axes)) < len(axes) or axes[0] < 0 or axes[-1] >= rank:
            raise ProblemError(
                f"axes must be one or more different ones, from {-rank} to {rank - 1}, not {shown(list(self.axes))}"
            )
        object.__setattr__(self, "axes", tuple(axes))
        self._check_data()

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        return self.axes

    @property
    def parameter_axes(self) -> tuple[int, ...]:
        return self.axes

    @property
    def bare(self) -> RowNormProblem:
        return replace(self, residual=False, activation="none")

    def statistic(self, dtype: DType) -> Tensor:
        return Tensor.packed([1 if axis in self.axes else length for axis, length in enumerate(self.x.lengths)], dtype)

    def features(self) -> dict[str, float]:
        long_axes = [axis for axis, length in enumerate(self.x.lengths) if length > 1]
        inner = min(long_axes, key=lambda axis: self.x.strides[axis], default=0)
        return {
            "rows": log2(self.x.elements // self.count),
            "count": log2(self.count),
            "inner_alignment": log2(gcd(self.x.lengths[inner], 8)),
            "element_bytes": log2(self.x.dtype.size),
            "rows_inner": float(inner not in self.axes),
            "statistics_given": float(self.statistics_given),
            "backward": float(bool(self.dx)),
        }


class LayernormProblem(RowNormProblem):
    operation = "layernorm"


@dataclass(frozen=True)
class RmsnormProblem(RowNormProblem):
    operation: ClassVar[str] = "rmsnorm"
    centres: ClassVar[bool] = False
    usual_epsilon: ClassVar[float] = 2.0**-23
    """PyTorch's: the rounding step of the fp32 in which it sums."""

    clamped: Annotated[bool, Written.WHEN_SET] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.clamped and self.dx:
            raise ProblemError("only the forward direction can be clamped")
