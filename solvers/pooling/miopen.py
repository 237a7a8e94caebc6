"""A pooling problem as MIOpen spells it: the MIOpenDriver line, in its old and new forms, and the cache key."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise
from typing import Any

from hipfind.kernels.dtypes import DType
from hipfind.kernels.tensor import Tensor
from hipfind.solvers.pooling.problem import INDEX_TYPES, IndexMode, PoolingProblem, output_sizes
from hipfind.solvers.problem import ProblemError
from hipfind.solvers.spelling.driver_line import DriverLine, Flag, FlagTable
from hipfind.solvers.spelling.values import joined, make_tensor, one_of, packed_layout, read_integers

_BASES = {"pool": DType.FP32, "poolfp16": DType.FP16, "poolbfp16": DType.BF16}
_INDEX_NAMES = {dtype: f"miopenIndex{dtype.capitalize()}" for dtype in INDEX_TYPES}
_IGNORED = "-r --pad_val -P --print -j --in_data -k --out_data -l --dump_root -U --mt"
_METHOD_NUMBERS = {"max": 1, "avg": 0, "avg_in": 3}
_PAD_MODES = ("default", "same", "valid")
_OPTIONS = {
    "win_d": Flag("Z", 3),
    "win_h": Flag("y", 3),
    "win_w": Flag("x", 3),
    "pad_d": Flag("o", 0),
    "pad_h": Flag("p", 0),
    "pad_w": Flag("q", 0),
    "pool_stride_d": Flag("s", 1),
    "pool_stride_h": Flag("v", 1),
    "pool_stride_w": Flag("u", 1),
    "mode": Flag("m", "max", one_of({name: name for name in _METHOD_NUMBERS})),
    "pad_mode": Flag("z", "default", one_of({name: name for name in _PAD_MODES})),
    "index_position": Flag("M", "mask", one_of({"0": "mask", "1": "image"})),
    "index_type": Flag("I", None, one_of({name: dtype for dtype, name in _INDEX_NAMES.items()})),
    "forw": Flag("F", 0, one_of({"0": 0, "1": 1, "2": 2})),
}
_TENSOR_LETTERS = {"input": "W", "output": "O", "dinput": "D", "doutput": "H"}
_NEW = FlagTable(
    _IGNORED, "--input -F|-t", **_OPTIONS, **{name: Flag(letter, None, str) for name, letter in _TENSOR_LETTERS.items()}
)
_WRITTEN = FlagTable("", "", **_OPTIONS, **{name: Flag("", None, str) for name in _TENSOR_LETTERS})
_OLD = FlagTable(
    _IGNORED,
    "-n -c -H -W -F|-t",
    **_OPTIONS,
    batchsize=Flag("n", 100),
    in_channels=Flag("c", 3),
    in_d=Flag("D", 32),
    in_h=Flag("H", 32),
    in_w=Flag("W", 32),
    spatial_dim=Flag("d", 2, one_of({"2": 2, "3": 3})),
)
_AXIS_FLAGS = {"window": "win", "pads": "pad", "strides": "pool_stride"}
_TYPE_NUMBERS = {DType.FP16: 0, DType.FP32: 1, DType.BF16: 5}


def read_line(line: DriverLine) -> list[PoolingProblem]:
    dtype = line.variant(_BASES)
    flags = _read_flags(line)
    x = _tensor(flags, "input", dtype) or Tensor.packed((100, 3, 32, 32), dtype)
    axes = "dhw"[2 - x.rank :]
    options: dict[str, Any] = {name: tuple(flags[f"{flag}_{a}"] for a in axes) for name, flag in _AXIS_FLAGS.items()}
    lengths = x.lengths[:2] + output_sizes(x.lengths[2:], **options, pad_mode=flags["pad_mode"])
    y = _tensor(flags, "output", dtype) or make_tensor("the output", lengths, dtype, x.layout)
    forward = PoolingProblem(direction="forward", mode=flags["mode"], x=x, y=y, **options)
    if flags["forw"] == 1:
        return [forward]
    if forward.mode == "max":
        index_mode: IndexMode = "image" if x.rank == 5 else flags["index_position"]
        forward = replace(forward, index_type=flags["index_type"] or DType.UINT8, index_mode=index_mode)
        if line.tag and not flags["index_type"]:  # the logger drops the type, and the logged call did run
            forward = replace(forward, index_type=forward.smallest_index_type)
    dx, dy = _tensor(flags, "dinput", dtype) or x, _tensor(flags, "doutput", dtype) or y
    if (dx.lengths, dy.lengths) != (x.lengths, y.lengths):
        raise ProblemError("--dinput and --doutput must have the lengths of the input and the output")
    backward = replace(forward, direction="backward", x=dx, y=dy)
    return [backward] if flags["forw"] == 2 else [forward, backward]


def _read_flags(line: DriverLine) -> dict[str, Any]:
    """The flags in the new form. -W, -H and -D were once single lengths, so their values tell the forms apart."""
    if any(
        flag.removeprefix("--") in _TENSOR_LETTERS or (flag[1:] in _TENSOR_LETTERS.values() and "x" in value)
        for flag, value in pairwise(line.words)
    ):
        return _NEW.read(line)
    flags = _OLD.read(line)
    sizes = [flags["in_d"], flags["in_h"], flags["in_w"]][-flags["spatial_dim"] :]
    return flags | {"input": joined([flags["batchsize"], flags["in_channels"], *sizes])}


def _tensor(flags: dict[str, Any], name: str, dtype: DType) -> Tensor | None:
    if not flags.get(name):
        return None
    lengths, _, layout = flags[name].partition(",")
    try:
        strides = read_integers(layout) if layout and not layout.isalpha() else None
        tensor = make_tensor("the tensor", read_integers(lengths), dtype, None if strides else layout or None, strides)
    except ProblemError as error:
        raise ProblemError(f"--{name}: {error}") from None
    if tensor.rank not in (4, 5):
        raise ProblemError(f"--{name}: pooling takes NxCxHxW or NxCxDxHxW, not {tensor.rank} lengths")
    return tensor


def _is_miopens(problem: PoolingProblem) -> bool:
    return not problem.adaptive and problem.mode in _METHOD_NUMBERS and problem.pad_mode in _PAD_MODES


def write_line(problem: PoolingProblem) -> str | None:
    """A forward that saves indices exists only as the first half of `-F 0`."""
    base = next((base for base, dtype in _BASES.items() if dtype == problem.dtype), None)
    x, y = problem.x, problem.y
    if base is None or not _is_miopens(problem) or (x.rank == 5 and problem.index_mode == "mask"):
        return None
    axes = "dhw"[2 - x.rank :]
    sizes = {
        f"{flag}_{axis}": value
        for name, flag in _AXIS_FLAGS.items()
        for axis, value in zip(axes, getattr(problem, name), strict=True)
    }
    packed_y = Tensor.packed(y.lengths, y.dtype, x.layout)
    # The driver runs the forward too, which must be able to write its output.
    gradient_only = problem.direction == "backward" and y.overlaps
    return _WRITTEN.write(
        base,
        input=_tensor_text(x),
        **({} if y == packed_y else {"doutput" if gradient_only else "output": _tensor_text(y)}),
        **sizes,
        mode=problem.mode,
        pad_mode=None if problem.pad_mode == "default" else problem.pad_mode,
        index_position=problem.index_mode and int(problem.index_mode == "image"),
        index_type=problem.index_type and _INDEX_NAMES[problem.index_type],
        forw=2 if problem.direction == "backward" else int(problem.index_type is None),
    )


def _tensor_text(tensor: Tensor) -> str:
    return f"{joined(tensor.lengths)},{packed_layout(tensor) or joined(tensor.strides)}"


def write_key(problem: PoolingProblem) -> str | None:
    if problem.dtype not in _TYPE_NUMBERS or not _is_miopens(problem):
        return None
    image = problem.index_mode == "image" if problem.index_mode else problem.x.rank == 5
    fields = [
        f"m{_METHOD_NUMBERS[problem.mode]}_dt{_TYPE_NUMBERS[problem.dtype]}",
        f"ker{joined(problem.window)}_str{joined(problem.strides)}_pad{joined(problem.pads)}",
        f"it{INDEX_TYPES.index(problem.index_type or DType.UINT8)}_im{image:d}",
    ]
    tensors = {"x": problem.x, "y": problem.y}
    if problem.direction == "forward":
        fields.append(f"is{problem.index_type is not None:d}")
    else:
        tensors |= {"dx": problem.x, "dy": problem.y}
    fields += [f"{name}d{joined(tensor.lengths)}_{name}s{joined(tensor.strides)}" for name, tensor in tensors.items()]
    return "_".join(fields)
