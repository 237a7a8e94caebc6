"""The group norm problem, with its network config and its JSON spelling."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import log2, prod
from typing import Annotated, ClassVar, Literal, get_args

from hipfind.kernels.dtypes import DType
from hipfind.kernels.invoker import Access
from hipfind.kernels.tensor import Tensor
from hipfind.solvers.common.activation import Activation, activation_scalars
from hipfind.solvers.common.norms.data import NormProblem, check_choices, check_data, named_data, unsupported_types
from hipfind.solvers.problem import Operand, ProblemError
from hipfind.solvers.spelling.declared import INFERRED, JsonDefault, Written

Direction = Literal["forward", "backward"]
DIRECTIONS: tuple[Direction, ...] = get_args(Direction)
SUPPORTED_TYPES = (DType.FP16, DType.BF16, DType.FP32)


@dataclass(frozen=True)
class GroupnormProblem(NormProblem):
    """y = activation(scale * (x - mean) / sqrt(variance + epsilon) + bias), or its gradients.

    Each sample has a mean and a variance for each group of neighbouring channels. Scale and bias are per channel.
    """

    operation: ClassVar[str] = "groupnorm"
    accumulator: ClassVar[DType] = DType.FP32

    direction: Annotated[Direction, JsonDefault("forward")]
    x: Tensor
    y: Annotated[Tensor, INFERRED]
    """In the backward direction, dy."""
    groups: int
    activation: Activation = "none"
    scale_type: DType = DType.FP32
    """The type of scale, bias and their gradients."""
    saved: bool = False
    """Whether the mean and 1 / sqrt(variance + epsilon) are operands: forward writes them and backward reads them."""
    dx: Annotated[Tensor | None, Written.WHEN_SET] = None

    def __post_init__(self) -> None:
        check_choices(self.direction, DIRECTIONS, self.activation)
        if not 3 <= self.x.rank <= 5:
            raise ProblemError(f"x must have 3 to 5 axes (N, C and one to three spatial ones), not {self.x.rank}")
        if self.groups < 1 or self.channels % self.groups:
            raise ProblemError(f"groups must be a positive divisor of the {self.channels} channels, not {self.groups}")
        check_data(self.direction, self.data)

    @property
    def data(self) -> dict[str, Tensor]:
        return named_data(self.x, self.y, self.dx)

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
    def count(self) -> int:
        """The elements behind each statistic."""
        return self.group_channels * self.positions

    @property
    def statistics_given(self) -> bool:
        """Whether the mean and the variance are inputs. If not, they are computed from x."""
        return self.saved and self.direction == "backward"

    @property
    def is_fused(self) -> bool:
        return self.activation != "none"

    @property
    def bare(self) -> GroupnormProblem:
        return replace(self, activation="none")

    @cached_property
    def operands(self) -> Mapping[str, Operand]:
        operands = {name: Operand(tensor, "out" if name in ("y", "dx") else "in") for name, tensor in self.data.items()}
        per_channel = Tensor.packed([self.channels], self.scale_type)
        operands["scale"] = Operand(per_channel, "in")
        if self.is_fused or not self.dx:
            operands["bias"] = Operand(per_channel, "in")
        if self.dx:
            operands["dscale"] = operands["dbias"] = Operand(per_channel, "out")
        if self.saved:
            access: Access = "in" if self.dx else "out"
            per_group = Tensor.packed([self.samples, self.groups], self.accumulator)
            operands["saved_mean"] = operands["saved_inv_variance"] = Operand(per_group, access)
        return operands

    @property
    def scalars(self) -> Mapping[str, float]:
        return {"epsilon": 1e-5} | activation_scalars(self.activation)

    @property
    def flops(self) -> int:
        return self.x.elements * ((9 if self.dx else 3) + (0 if self.statistics_given else 4))

    def unsupported(self) -> str | None:
        return unsupported_types(self.operation, self.data, self.scale_type, SUPPORTED_TYPES)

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
