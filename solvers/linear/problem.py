"""The problem of a Linear layer, and the convolution that reads and writes the same memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, NamedTuple

from hipfind.kernels.tensor import Tensor
from hipfind.solvers.conv.geometry import Direction
from hipfind.solvers.conv.problem import SUPPORTED_TYPES, ConvProblem
from hipfind.solvers.problem import Operand, ProblemError
from hipfind.solvers.spelling.declared import INFERRED, JsonDefault
from hipfind.solvers.spelling.values import joined, make_tensor
from hipfind.solvers.steps import Gate, MaxPool, Pad, Statistics, StepList
from hipfind.solvers.steps.problem import FusedProblem, lengths_after

_MOST_ROW_AXES = 4
"""A convolution's batch, depth, height and width."""


class RowAxis(NamedTuple):
    """One or more leading axes, along which the rows of both x and y are evenly spaced."""

    length: int
    x_stride: int
    y_stride: int


@dataclass(frozen=True)
class LinearProblem(FusedProblem):
    """y[..., k] is the sum over c of x[..., c] * w[k, c]. The tensors are the forward pass's, in every direction.

    The channels of its steps are the last axis.
    """

    operation: ClassVar[str] = "linear"
    _names_axes: ClassVar[bool] = False

    direction: Annotated[Direction, JsonDefault("forward")]
    x: Tensor
    w: Tensor
    """Output features by input features."""
    y: Annotated[Tensor, INFERRED]

    def __post_init__(self) -> None:
        self._check_steps(self.x.dtype, self.y.dtype)
        lengths = linear_lengths(self.x.lengths, self.w.lengths, self.loads, self.stores)
        if self.y.lengths != lengths:
            raise ProblemError(f"y must have the lengths {joined(lengths)}, not {joined(self.y.lengths)}")
        for name, (tensor, access) in self.operands.items():
            if access == "out" and tensor.overlaps:
                raise ProblemError(f"{name} is written, so its strides must not let two elements share an address")

    @cached_property
    def convolution(self) -> ConvProblem:
        """The 1x1 convolution with a pixel for each row. It checks the fields that the two operations share.

        An unsupported problem's may lie elsewhere in memory.
        """
        rows = self._row_axes
        if len(rows) > _MOST_ROW_AXES:
            return self.packed_convolution
        batch, *image = [RowAxis(1, 1, 1)] * (3 - len(rows)) + rows

        def as_image(tensor: Tensor, strides: Sequence[int]) -> Tensor:
            lengths = (batch.length, tensor.lengths[-1], *(axis.length for axis in image))
            return Tensor(lengths, (strides[0], tensor.strides[-1], *strides[1:]), tensor.dtype)

        x = as_image(self.x, [axis.x_stride for axis in (batch, *image)])
        y = as_image(self.y, [axis.y_stride for axis in (batch, *image)])
        return self._convolution_of(x, y)

    @property
    def packed_convolution(self) -> ConvProblem:
        """One with the same sums whatever the strides, in which each row is an image of one pixel."""
        x, y = (Tensor.packed((self.rows, each.lengths[-1], 1, 1), each.dtype) for each in (self.x, self.y))
        return self._convolution_of(x, y)

    def _convolution_of(self, x: Tensor, y: Tensor) -> ConvProblem:
        ones = (1,) * (x.rank - 2)
        w = Tensor(self.w.lengths + ones, self.w.strides + ones, self.w.dtype)
        steps: dict[str, Any] = {"loads": self.loads, "stores": self.stores, "math": self.math}
        return ConvProblem(self.direction, x, w, y, (0,) * len(ones), ones, ones, **steps)

    @cached_property
    def _row_axes(self) -> list[RowAxis]:
        """As few as the strides allow. Those of packed tensors make one."""
        merged: list[RowAxis] = []
        for axis in map(RowAxis, self.x.lengths[:-1], self.x.strides, self.y.strides):
            if axis.length == 1:
                continue
            outer = merged[-1] if merged else None
            if outer and (outer.x_stride, outer.y_stride) == (axis.length * axis.x_stride, axis.length * axis.y_stride):
                merged[-1] = axis._replace(length=outer.length * axis.length)
            else:
                merged.append(axis)
        return merged

    @property
    def rows(self) -> int:
        return self.x.elements // self.x.lengths[-1]

    @cached_property
    def operands(self) -> Mapping[str, Operand]:
        own = {"x": self.x, "w": self.w, "y": self.y, "residual": self.y if self.direction == "forward" else self.x}
        return {
            name: Operand(own.get(name.removeprefix("d"), tensor), access)
            for name, (tensor, access) in self.convolution.operands.items()
        }

    def with_steps(self, loads: StepList, stores: StepList) -> LinearProblem:
        x = self.x if loads == self.loads else Tensor.packed(self.x.lengths, self.x.dtype)
        lengths = linear_lengths(x.lengths, self.w.lengths, loads, stores)
        y = self.y if lengths == self.y.lengths else Tensor.packed(lengths, self.y.dtype)
        return replace(self, x=x, y=y, loads=loads, stores=stores)

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.w.elements

    def unsupported(self) -> str | None:
        types = list(dict.fromkeys(tensor.dtype for tensor in (self.x, self.w, self.y)))
        if len(types) > 1 or types[0] not in SUPPORTED_TYPES:
            return f"linear in {' with '.join(types)} is unsupported: x, w and y must all be fp32, fp16 or bf16"
        if len(self._row_axes) > _MOST_ROW_AXES:
            return f"the strides of x and y leave over {_MOST_ROW_AXES} leading axes that cannot be merged"
        return None

    def features(self) -> dict[str, float]:
        return self.convolution.features() | {"w_transposed": float(not self.w.is_packed())}

    @classmethod
    def _completed(cls, given: dict[str, Any]) -> dict[str, Any]:
        x, w, y = (given[name] and given[name].tensor(name) for name in "xwy")
        lengths = linear_lengths(x.lengths, w.lengths, given["loads"], given["stores"])
        return given | {"x": x, "w": w, "y": y or make_tensor("y", lengths, x.dtype)}


def linear_lengths(x: Sequence[int], w: Sequence[int], loads: StepList = (), stores: StepList = ()) -> tuple[int, ...]:
    """The lengths of y, from those of x and w. It checks that they agree."""
    for step in (*loads, *stores):
        if isinstance(step, Gate | Pad | MaxPool | Statistics):
            raise ProblemError(f"the step {step.name} works on images, which a Linear layer does not have")
    if len(w) != 2:
        raise ProblemError(f"w must have 2 axes, the output features and the input features, not {len(w)}")
    if x[-1] != w[1]:
        raise ProblemError(f"the last axis of x has {x[-1]} features, but w ({joined(w)}) takes {w[1]}")
    return *x[:-1], lengths_after(stores, (1, w[0]))[1]
