"""The rules for a norm's data tensors: those that are as large as x."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from hipfind.kernels.dtypes import DType
from hipfind.kernels.tensor import Tensor
from hipfind.solvers.common.activation import ACTIVATIONS
from hipfind.solvers.problem import ProblemError
from hipfind.solvers.spelling.declared import DeclaredProblem
from hipfind.solvers.spelling.values import JsonTensor, joined, shown


def check_choices(direction: str, directions: Sequence[str], activation: str) -> None:
    for name, value, choices in ("direction", direction, directions), ("activation", activation, ACTIVATIONS):
        if value not in choices:
            raise ProblemError(f"the {name} must be one of {', '.join(choices)}, not {shown(value)}")


def named_data(x: Tensor, y: Tensor, dx: Tensor | None) -> dict[str, Tensor]:
    """The tensors by operand name, with the output last. Where there is a dx, `y` stands for dy."""
    return {"x": x, "dy": y, "dx": dx} if dx else {"x": x, "y": y}


def check_data(direction: str, data: Mapping[str, Tensor]) -> None:
    if ("dx" in data) != (direction == "backward"):
        raise ProblemError("the backward direction has dx, and no other does")
    lengths, output = data["x"].lengths, list(data)[-1]
    for name, tensor in data.items():
        if tensor.lengths != lengths:
            raise ProblemError(f"{name} must have the lengths of x, {joined(lengths)}, not {joined(tensor.lengths)}")
    if data[output].overlaps:
        raise ProblemError(f"{output} is written, so its strides must not let two elements share an address")


def unsupported_types(
    operation: str, data: Mapping[str, Tensor], scale_type: DType, supported: Sequence[DType]
) -> str | None:
    types, names = list(dict.fromkeys(tensor.dtype for tensor in data.values())), ", ".join(supported)
    if len(types) > 1 or types[0] not in supported:
        return f"{operation} in {' with '.join(types)} is unsupported: {', '.join(data)} must share one of {names}"
    if scale_type not in supported:
        return f"a scale in {scale_type} is unsupported: it must be one of {names}"
    return None


class NormProblem(DeclaredProblem):
    """It has the fields `x`, `y` and `dx`. In the backward direction `y` is spelt dy."""

    _leading = ("x", "y", "dx")
    _json_only: ClassVar[Mapping[str, Any]] = {"dy": JsonTensor}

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
        like_x = Tensor.packed(x.lengths, x.dtype, x.layout) if 2 <= x.rank <= 5 else x
        y = given["y"].tensor("y") if given["y"] else dy.tensor("dy") if dy else like_x
        return given | {"x": x, "y": y, "dx": given["dx"].tensor("dx") if given["dx"] else like_x if backward else None}
