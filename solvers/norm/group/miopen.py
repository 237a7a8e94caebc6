"""Group norm in MIOpen's words: `groupnorm` driver lines."""

from __future__ import annotations

from typing import Any

from hipfind.kernels.dtypes import DType
from hipfind.solvers.norm.problem import GroupnormProblem
from hipfind.solvers.spelling.driver_line import DriverLine, Flag, FlagTable
from hipfind.solvers.spelling.values import make_tensor, one_of, read_number, read_switch

_BASES = {
    "groupnorm": DType.FP32,
    "groupnormfp16": DType.FP16,
    "groupnormbfp16": DType.BF16,
    "groupnormfp32": DType.FP32,  # as the library logs it
    "groupnormfp64": DType.FP64,
}
_FLAGS = FlagTable(
    logged="-n -c -W -g -F",
    batchsize=Flag("n", 32),
    in_channels=Flag("c", 32),
    in_d=Flag("D", 14),
    in_h=Flag("H", 14),
    in_w=Flag("W", 14),
    num_groups=Flag("g", 4),
    mode=Flag("m", False, read_switch),
    forw=Flag("F", ("forward",), one_of({"0": ("forward", "backward"), "1": ("forward",), "2": ("backward",)})),
    eps=Flag("e", 1e-5, read_number),
)


def read_line(line: DriverLine) -> list[GroupnormProblem]:
    # The library logs only the axes that the tensor has, although the driver would give the others a length of 14.
    absent: dict[str, Any] = {"in_d": 0, "in_h": 0} if line.tag else {}
    flags = _FLAGS.read(line) | absent | _FLAGS.given(line)
    outer = [] if not flags["in_h"] else [flags["in_d"], flags["in_h"]] if flags["in_d"] else [flags["in_h"]]
    x = make_tensor("x", [flags["batchsize"], flags["in_channels"], *outer, flags["in_w"]], line.variant(_BASES))
    return [
        GroupnormProblem(direction, x, x, flags["num_groups"], saved=True, dx=x if direction == "backward" else None)
        for direction in flags["forw"]
    ]


def write_line(problem: GroupnormProblem) -> str | None:
    base = next((base for base, dtype in _BASES.items() if dtype == problem.x.dtype), None)
    if base is None:
        return None
    depth, height, width = (0, 0, *problem.x.lengths[2:])[-3:]
    line = _FLAGS.write(
        base,
        batchsize=problem.samples,
        in_channels=problem.channels,
        in_d=depth,
        in_h=height,
        in_w=width,
        num_groups=problem.groups,
        mode=1,
        forw=2 if problem.dx else 1,
    )
    return line if read_line(DriverLine.read(line)) == [problem] else None
