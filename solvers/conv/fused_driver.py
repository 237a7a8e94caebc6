"""MIOpenDriver's `CBAInfer` lines: a convolution, then some of a bias, a batchnorm and an activation, as one kernel.

At inference a spatial batchnorm is a scale and a bias for each channel, and that is how the problem holds it. The
reader and the writer here take `conv` lines too, and so serve every convolution.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from hipfind.kernels.dtypes import DType
from hipfind.solvers.conv import driver
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.norm.batch import miopen as batchnorm
from hipfind.solvers.norm.problem import BatchnormProblem
from hipfind.solvers.problem import ProblemError
from hipfind.solvers.spelling.activation_modes import read_activation, write_activation
from hipfind.solvers.spelling.driver_line import DriverLine, Flag, FlagTable, cut_off
from hipfind.solvers.spelling.values import one_of, read_number, read_switch
from hipfind.solvers.steps.problem import ShortEpilogue


class _Fusion(NamedTuple):
    convolves: bool
    bias: bool
    normalises: bool
    activates: bool


_FUSIONS = [
    _Fusion(*(letter in steps for letter in "cbna")) for steps in ("cbna", "cna", "na", "cn", "cba", "ca", "cb")
]
"""By the driver's fusion mode."""
FUSED_BASE_STARTS = ("CBAInfer", "CAInfer")
_TYPES = {"": DType.FP32, "fp16": DType.FP16, "bfp16": DType.BF16}
_BASES = {start + ending: dtype for start in FUSED_BASE_STARTS for ending, dtype in _TYPES.items()}
_RELU = 3
_TABLE = driver.SHAPE_FLAGS | {
    "batchsize": Flag("n", 32),
    "in_d": Flag("!D", 1),
    "fusion_mode": Flag("JF", _FUSIONS[0], one_of({str(mode): it for mode, it in enumerate(_FUSIONS)})),
    "activMode": Flag("m", _RELU),
    "bnMode": Flag("M", None, read_switch),
    "alpha": Flag("A", 1.0, read_number),
    "beta": Flag("B", 0.0, read_number),
}
_FLAGS = FlagTable("-r --pad_val -G --gamma --dot_graph", "-J -n -c -H -W", **_TABLE)


def read_line(line: DriverLine) -> list[Any]:
    """The fusion of a batchnorm and an activation alone gives a BatchnormProblem."""
    if not line.base.startswith(FUSED_BASE_STARTS):
        return driver.read_line(line)
    dtype = line.variant(_BASES)
    line = _without_variance_switch(line)
    flags = _FLAGS.read(line)
    fusion = flags["fusion_mode"]
    if not fusion.convolves:
        return [_read_norm(line, dtype)]
    if line.tag and "group_count" not in _FLAGS.given(line):
        raise ProblemError(cut_off(["-g"]))
    if fusion.normalises and flags["bnMode"] is False:
        raise ProblemError("a fused batchnorm must be spatial (-M 1): hipfind scales each channel, not each pixel")
    activation = read_activation(flags["activMode"], flags["alpha"], flags["beta"]) if fusion.activates else "none"
    fields = driver.problem_fields(flags, dtype, dtype, logged=bool(line.tag))
    epilogue = ShortEpilogue(scale=fusion.normalises, bias=fusion.bias or fusion.normalises, activation=activation)
    return [ConvProblem("forward", **fields, stores=epilogue.steps)]


def _without_variance_switch(line: DriverLine) -> DriverLine:
    """A fusion with no convolution is logged with a batchnorm's flags, whose last, -I, is not the layout."""
    return replace(line, words=line.words[: line.words.index("-I")]) if line.tag and "-I" in line.words else line


def _read_norm(line: DriverLine, dtype: DType) -> BatchnormProblem:
    flags, given = _FLAGS.read(line), _FLAGS.given(line)
    spatial, mode = flags["bnMode"], flags["activMode"]
    if line.tag and spatial is None:
        if "activMode" not in given:
            raise ProblemError(cut_off(["-m"]))
        spatial, mode = mode, _RELU  # the logger's -m is the batchnorm's mode
    is_3d = flags["spatial_dim"] == 3 or (line.tag and "in_d" in given)
    words = (
        f"-n {flags['batchsize']} -c {flags['in_channels']} -D {flags['in_d'] if is_3d else 0} -H {flags['in_h']}"
        f" -W {flags['in_w']} -m {int(spatial or 0)} -F 2 -r 1"
    ).split()
    words += ["-L", given["in_layout"]] if "in_layout" in given else []
    ending = next(ending for ending, its_type in _TYPES.items() if its_type == dtype)
    (problem,) = batchnorm.read_line(DriverLine(f"bnorm{ending}", tuple(words)))
    return replace(problem, activation=read_activation(mode, flags["alpha"], flags["beta"]))


def write_line(problem: ConvProblem) -> str | None:
    """None where no line means exactly this problem: MIOpen fuses no residual, for one."""
    if not problem.is_fused:
        return driver.write_line(problem)
    fusion = _Fusion(True, problem.bias and not problem.scale, problem.scale, problem.activation != "none")
    base = next((base for base, dtype in _BASES.items() if dtype == problem.dtype), None)
    shape, (mode, alpha) = driver.shape_values(problem), write_activation(problem.activation)
    if not (base and shape) or problem.transposed or fusion not in _FUSIONS:
        return None
    line = _FLAGS.write(
        base,
        fusion_mode=_FUSIONS.index(fusion),
        **shape,
        group_count=problem.groups,
        bnMode=1 if problem.scale else None,
        activMode=mode or None,
        alpha=alpha,
    )
    return line if read_line(DriverLine.read(line)) == [problem] else None


def note_on(line: DriverLine) -> str | None:
    """What a user may not expect of how a valid line is read."""
    if driver.adds_bias(line):
        return (
            "with -b 1 the bias is a separate step, and no part of this problem:"
            " to fuse it, use a CBAInfer line or the field bias"
        )
    if line.tag and line.base in _BASES and _FLAGS.read(_without_variance_switch(line))["fusion_mode"].activates:
        return "MIOpen does not log which activation it fuses: ReLU is assumed, as in MIOpenDriver"
    return None
