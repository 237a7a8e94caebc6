"""What every norm is: its reduced axes, its parameter axes and whether it centres. Its operands follow from those."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from math import prod
from typing import Any, ClassVar

from hipfind.kernels.dtypes import DType
from hipfind.kernels.invoker import Access
from hipfind.kernels.tensor import AXIS_LETTERS, Tensor
from hipfind.solvers.common.activation import ACTIVATIONS, Activation, activation_scalars
from hipfind.solvers.problem import Operand, ProblemError
from hipfind.solvers.spelling.declared import DeclaredProblem
from hipfind.solvers.spelling.values import JsonTensor, joined, shown


def accumulator_for(dtype: DType) -> DType:
    return DType.FP64 if dtype == DType.FP64 else DType.FP32


class NormProblem(DeclaredProblem):
    """y = activation(scale * (x - mean) / sqrt(variance + epsilon) + bias + residual), or its gradients."""

    centres: ClassVar[bool] = True
    """If not, it has no mean and no bias, and the mean of the squares stands for the variance."""
    usual_epsilon: ClassVar[float] = 1e-5
    supported_types: ClassVar[Sequence[DType]] = (DType.FP16, DType.BF16, DType.FP32)
    _leading = ("x", "y", "dx")
    _json_only: ClassVar[Mapping[str, Any]] = {"dy": JsonTensor}

    x: Tensor
    y: Tensor
    """In the backward direction, dy."""
    dx: Tensor | None
    scale_type: DType
    """The type of scale, bias and their gradients. Saved statistics have the accumulator's type."""
    saved: bool
    """Whether the mean and 1 / sqrt(variance + epsilon) are operands: read if `statistics_given`, and else written."""
    residual: bool = False
    """Whether a residual is added. It and its gradient have the strides of the output: y, or dx."""
    activation: Activation
    clamped: bool = False
    """Whether epsilon is the least that the variance counts as, and is not added to it."""
    shifted: bool = False
    """Whether `shift`, which has a value in the type of x for each sample and channel, is added to x first."""

    @property
    @abstractmethod
    def reduced_axes(self) -> tuple[int, ...]:
        """The axes that a statistic covers whole."""

    @property
    @abstractmethod
    def parameter_axes(self) -> tuple[int, ...]:
        """The axes along which the scale and the bias change."""

    @property
    def statistic_extents(self) -> tuple[int, ...]:
        """On each axis of x, how many neighbours share a statistic."""
        return tuple(length if axis in self.reduced_axes else 1 for axis, length in enumerate(self.x.lengths))

    @property
    def parameter_extents(self) -> tuple[int, ...]:
        """On each axis of x, how many neighbours share a scale."""
        return tuple(1 if axis in self.parameter_axes else length for axis, length in enumerate(self.x.lengths))

    @property
    def count(self) -> int:
        """The elements behind each statistic."""
        return prod(self.statistic_extents)

    @property
    def statistics_given(self) -> bool:
        """Whether the mean and the variance are inputs. If not, they are computed from x."""
        return self.saved and self.direction == "backward"

    @property
    def accumulator(self) -> DType:
        return accumulator_for(self.x.dtype)

    @property
    def output(self) -> str:
        return "dx" if self.dx else "y"

    @property
    def data(self) -> dict[str, Tensor]:
        """x, and y or else dy and dx."""
        return {"x": self.x, "dy": self.y, "dx": self.dx} if self.dx else {"x": self.x, "y": self.y}

    def parameter(self, dtype: DType) -> Tensor:
        """The form of the scale, the bias and their gradients."""
        return Tensor.packed([self.x.lengths[axis] for axis in self.parameter_axes], dtype)

    @abstractmethod
    def statistic(self, dtype: DType) -> Tensor:
        """The form of a saved statistic."""

    @cached_property
    def operands(self) -> Mapping[str, Operand]:
        # The backward direction needs the bias and the residual only to work out what the activation was given.
        adds, backward = not self.dx or self.activation != "none", bool(self.dx)
        like_output, parameter = self.dx or self.y, self.parameter(self.scale_type)
        statistic = self.statistic(self.accumulator)
        saved: Access = "in" if self.statistics_given else "out"
        optional = {
            "residual": (Operand(like_output, "in"), self.residual and adds),
            "dresidual": (Operand(like_output, "out"), self.residual and backward),
            "scale": (Operand(parameter, "in"), True),
            "bias": (Operand(parameter, "in"), self.centres and adds),
            "dscale": (Operand(parameter, "out"), backward),
            "dbias": (Operand(parameter, "out"), self.centres and backward),
            "saved_mean": (Operand(statistic, saved), self.centres and self.saved),
            "saved_inv_variance": (Operand(statistic, saved), self.saved),
        }
        data = {name: Operand(tensor, "out" if name == self.output else "in") for name, tensor in self.data.items()}
        return data | {name: operand for name, (operand, has) in optional.items() if has} | self._more_operands()

    def _more_operands(self) -> dict[str, Operand]:
        return {}

    @property
    def scalars(self) -> Mapping[str, float]:
        return {"epsilon": self.usual_epsilon} | activation_scalars(self.activation)

    @property
    def is_fused(self) -> bool:
        return self.residual or self.shifted or self.activation != "none"

    @property
    def flops(self) -> int:
        return self.x.elements * ((9 if self.dx else 3) + (0 if self.statistics_given else 4))

    def unsupported(self) -> str | None:
        types = list(dict.fromkeys(tensor.dtype for tensor in self.data.values()))
        names, tensors = ", ".join(self.supported_types), ", ".join(self.data)
        if len(types) > 1 or types[0] not in self.supported_types:
            return f"{self.operation} in {' with '.join(types)} is unsupported: {tensors} must share one of {names}"
        if self.scale_type not in self.supported_types:
            return f"a scale in {self.scale_type} is unsupported: it must be one of {names}"
        return None

    def _check_choices(self, directions: Sequence[str]) -> None:
        for name, choices in ("direction", directions), ("activation", ACTIVATIONS):
            if (value := getattr(self, name)) not in choices:
                raise ProblemError(f"the {name} must be one of {', '.join(choices)}, not {shown(value)}")

    def _check_data(self) -> None:
        if bool(self.dx) != (self.direction == "backward"):
            raise ProblemError("the backward direction has dx, and no other does")
        for name, tensor in self.data.items():
            if tensor.lengths != self.x.lengths:
                raise ProblemError(
                    f"{name} must have the lengths of x, {joined(self.x.lengths)}, not {joined(tensor.lengths)}"
                )
        if self.data[self.output].overlaps:
            raise ProblemError(f"{self.output} is written, so its strides must not let two elements share an address")

    @classmethod
    def _spelt_names(cls, direction: str) -> Mapping[str, str]:
        return {"y": "dy"} if direction == "backward" else {}

    @classmethod
    def _completed(cls, given: dict[str, Any]) -> dict[str, Any]:
        """A tensor that is left out is packed, in the layout of x."""
        backward, dy = given["direction"] == "backward", given.pop("dy")
        if given["y"] if backward else dy or given["dx"]:
            raise ProblemError("the backward direction takes x, dy and dx, and the others take x and y")
        x = given["x"].tensor("x")
        like_x = Tensor.packed(x.lengths, x.dtype, x.layout if x.rank in AXIS_LETTERS else None)
        y = given["y"].tensor("y") if given["y"] else dy.tensor("dy") if dy else like_x
        return given | {"x": x, "y": y, "dx": given["dx"].tensor("dx") if given["dx"] else like_x if backward else None}
