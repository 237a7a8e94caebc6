"""A pooling problem as a network config and as JSON. Each reader returns the problem's fields."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, get_args

from hipfind.kernels.dtypes import DType
from hipfind.solvers.pooling.problem import Direction, IndexMode, Mode, PadMode, PoolingProblem, output_sizes
from hipfind.solvers.problem import ProblemError
from hipfind.solvers.spelling.values import (
    Integer,
    JsonModel,
    JsonTensor,
    make_tensor,
    one_of,
    read_dtype,
    read_integers,
    read_network_config,
    read_tensor,
    tensor_json,
    write_network_config,
)

read_direction, read_mode, read_index_mode, read_pad_mode = (
    one_of({name: name for name in get_args(names)}) for names in (Direction, Mode, IndexMode, PadMode)
)


def write_config(problem: PoolingProblem) -> str:
    fields = ("mode", "x", "y", "window", "pads", "strides", "index_type", "index_mode")
    return write_network_config(problem.operation, problem.direction, **{f: getattr(problem, f) for f in fields})


def read_config(text: str) -> dict[str, Any]:
    direction, fields = read_network_config(
        text,
        optional=("index_type", "index_mode"),
        mode=read_mode,
        x=read_tensor,
        y=read_tensor,
        window=read_integers,
        pads=read_integers,
        strides=read_integers,
        index_type=read_dtype,
        index_mode=read_index_mode,
    )
    return fields | {"direction": read_direction(direction)}


class _Json(JsonModel):
    operation: Literal["pooling"]
    direction: Direction = "forward"
    mode: Mode = "max"
    x: JsonTensor
    y: JsonTensor | None = None
    window: tuple[Integer, ...]
    pads: tuple[Integer, ...] | None = None
    strides: tuple[Integer, ...] | None = None
    pad_mode: PadMode | None = None
    index_type: DType | None = None
    index_mode: IndexMode | None = None


def write_json(problem: PoolingProblem) -> dict[str, Any]:
    return {
        "operation": problem.operation,
        "direction": problem.direction,
        "mode": problem.mode,
        "x": tensor_json(problem.x),
        "y": tensor_json(problem.y),
        "window": list(problem.window),
        "pads": list(problem.pads),
        "strides": list(problem.strides),
        "index_type": problem.index_type and problem.index_type.value,
        "index_mode": problem.index_mode,
    }


def read_json(value: Mapping[str, Any]) -> dict[str, Any]:
    given = _Json.read(value)
    x = given.x.tensor("x")
    pads = (0,) * len(given.window) if given.pads is None else given.pads
    strides = (1,) * len(given.window) if given.strides is None else given.strides
    lengths = x.lengths[:2] + output_sizes(x.lengths[2:], given.window, pads, strides, given.pad_mode or "default")
    y = given.y.tensor("y") if given.y else make_tensor("y", lengths, x.dtype, x.layout)
    if given.pad_mode and y.lengths != lengths:
        raise ProblemError(f"y has lengths {list(y.lengths)}, but pad_mode {given.pad_mode} gives {list(lengths)}")
    fields = dict(direction=given.direction, mode=given.mode, x=x, y=y, window=given.window, pads=pads, strides=strides)  # noqa: C408
    if given.index_type or given.index_mode or (given.mode, given.direction) == ("max", "backward"):
        usual_mode = "mask" if x.rank == 4 else "image"
        return fields | {"index_type": given.index_type or DType.UINT8, "index_mode": given.index_mode or usual_mode}
    return fields
