"""Bare convolutions to and from MIOpenDriver's `conv` lines."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from hipfind.kernels.dtypes import DType
from hipfind.solvers.conv.miopen_key import AS_3D
from hipfind.solvers.conv.problem import DIRECTIONS, ConvProblem, output_lengths
from hipfind.solvers.problem import ProblemError
from hipfind.solvers.spelling.driver_line import DriverLine, Flag, FlagTable
from hipfind.solvers.spelling.values import joined, make_tensor, one_of, read_switch

_BASES = {
    "conv": (DType.FP32, DType.FP32),
    "convfp16": (DType.FP16, DType.FP16),
    "convbfp16": (DType.BF16, DType.BF16),
    "convint8": (DType.INT8, DType.INT32),
    "convfp8": (DType.FP8, DType.FP8),
    "convbfp8": (DType.BF8, DType.BF8),
}
"""The type of x and w, and that of y."""
_CASTS = {"-1": None} | {dtype.value: dtype for dtype in (DType.FP32, DType.FP16, DType.BF16, DType.FP8, DType.BF8)}
_LAYOUTS = {2: ("NCHW", "NHWC", "CHWN"), 3: ("NCDHW", "NDHWC")}
_TAG_DIRECTIONS = {"Forward": 1, "BackwardData": 2, "BackwardWeights": 4}

_read_layout = one_of({name: name for name in _LAYOUTS[2] + _LAYOUTS[3]} | {"NCHWc": "NCHW", "CHWNc": "CHWN"})
_read_cast = one_of(_CASTS)


def _per_axis(name: str, values: Sequence[Any]) -> dict[str, Any]:
    return {f"{name}_{axis}": value for axis, value in zip("dhw"[-len(values) :], values, strict=True)}


SHAPE_FLAGS = {
    "batchsize": Flag("n", 100),
    "in_channels": Flag("c", 3),
    "out_channels": Flag("k", 32),
    "spatial_dim": Flag("_", 2, one_of({"2": 2, "3": 3})),
    **_per_axis("in", [Flag(letter, 32) for letter in "!HW"]),
    **_per_axis("fil", [Flag(letter, 3) for letter in "@yx"]),
    **_per_axis("pad", [Flag(letter, 0) for letter in "$pq"]),
    **_per_axis("conv_stride", [Flag(letter, 1) for letter in "#uv"]),
    **_per_axis("dilation", [Flag(letter, 1) for letter in "^lj"]),
    "group_count": Flag("g", 1),
    "pad_mode": Flag("z", "default", one_of({name: name for name in ("default", "same", "valid")})),
    "in_layout": Flag("I", "NCHW", _read_layout),
    "fil_layout": Flag("f", "NCHW", _read_layout),
    "out_layout": Flag("O", "NCHW", _read_layout),
}
"""The flags that fused lines have too."""
_OTHER_FLAGS = {
    **_per_axis("trans_output_pad", [Flag(letter, 0) for letter in "%YX"]),
    "mode": Flag("m", "conv", one_of({"conv": "conv", "trans": "trans"})),
    "forw": Flag("F", None, one_of({str(mask): mask or 7 for mask in range(8)})),
    "tensor_vect": Flag("Z", False, read_switch),
    "vector_length": Flag("L", 1),
    "in_cast_type": Flag("U", None, _read_cast),
    "wei_cast_type": Flag("R", None, _read_cast),
    "out_cast_type": Flag("T", None, _read_cast),
    "math_type": Flag("M", "exact", one_of({"-1": "exact", "0": "tf32", "1": "exact"})),
    "bias": Flag("b", 0),
}
_FLAGS = FlagTable(
    "-s --search -S --solution -r --pad_val -P --printconv -o --dump_output -C --verification_cache -G --gpualloc"
    " -d --in_data -e --weights -a --in_bias -D --dout_data -N --init_output_nan",
    "-n -c -H -W -k -F|-t",
    **SHAPE_FLAGS,
    **_OTHER_FLAGS,
)


def read_line(line: DriverLine) -> list[ConvProblem]:
    types = line.variant(_BASES)
    flags = _FLAGS.read(line)
    fields = problem_fields(flags, *types, logged=bool(line.tag))
    mask = flags["forw"] or next((bit for word, bit in _TAG_DIRECTIONS.items() if word in (line.tag or "")), 7)
    return [ConvProblem(direction, **fields) for bit, direction in enumerate(DIRECTIONS) if mask >> bit & 1]


def adds_bias(line: DriverLine) -> bool:
    """Whether the driver would add a bias, in a step of its own after the convolution."""
    return line.base in _BASES and bool(_FLAGS.read(line)["bias"])


def problem_fields(given: Mapping[str, Any], dtype: DType, y_dtype: DType, logged: bool) -> dict[str, Any]:
    """All of a problem but its direction, from at least the values of SHAPE_FLAGS. `dtype` is that of x and w."""
    flags = {name: flag.default for name, flag in _OTHER_FLAGS.items()} | dict(given)
    rank = flags["spatial_dim"]
    sizes, taps, pads, strides, dilations, output_pads = (
        tuple(flags[f"{name}_{axis}"] for axis in "dhw"[-rank:])
        for name in ("in", "fil", "pad", "conv_stride", "dilation", "trans_output_pad")
    )
    x_layout, w_layout, y_layout = (
        AS_3D.get(flags[name], flags[name]) if rank == 3 else flags[name]
        for name in ("in_layout", "fil_layout", "out_layout")
    )
    transposed, groups = flags["mode"] == "trans", max(flags["group_count"], 1)
    c, k = flags["in_channels"], flags["out_channels"]
    if transposed and logged:
        k *= groups  # The logger writes the weights' second length, which is K / groups.
    if min(c, k) < 1 or c % groups or k % groups:
        raise ProblemError(
            f"the channel counts (-c {c}, -k {k}) must be positive multiples of the group count {groups}"
        )
    if flags["pad_mode"] != "default" and not transposed and min(strides) > 0 and 1 in (max(dilations), max(taps)):
        same = flags["pad_mode"] == "same"
        pads = tuple(max(f - (i % s or s), 0) // 2 if same else 0 for i, f, s in zip(sizes, taps, strides, strict=True))

    x = make_tensor("x", (flags["batchsize"], c, *sizes), dtype, x_layout)
    w = make_tensor("w", (c, k // groups, *taps) if transposed else (k, c // groups, *taps), dtype, w_layout)
    lengths = output_lengths(x.lengths, w.lengths, pads, strides, dilations, groups, transposed)
    if transposed:
        if any(not 0 <= pad < stride for pad, stride in zip(output_pads, strides, strict=True)):
            raise ProblemError(f"the output padding {joined(output_pads)} must be below the stride {joined(strides)}")
        lengths = (*lengths[:2], *(length + pad for length, pad in zip(lengths[2:], output_pads, strict=True)))
    return {
        "x": x,
        "w": w,
        "y": make_tensor("y", lengths, y_dtype, y_layout),
        "pads": pads,
        "strides": strides,
        "dilations": dilations,
        "groups": groups,
        "transposed": transposed,
        "vector_length": flags["vector_length"] if flags["tensor_vect"] else 1,
        "x_cast": flags["in_cast_type"],
        "w_cast": flags["wei_cast_type"],
        "y_cast": flags["out_cast_type"],
        "math": flags["math_type"] if dtype == DType.FP32 else "exact",
        "stated_layout": x_layout,
    }


def write_line(problem: ConvProblem) -> str | None:
    """None where a `conv` line has no words for the types, the strides or the epilogue."""
    x, w, y = problem.x, problem.w, problem.y
    base = next((base for base, types in _BASES.items() if types == (x.dtype, y.dtype)), None)
    casts = {"in_cast_type": problem.x_cast, "wei_cast_type": problem.w_cast, "out_cast_type": problem.y_cast}
    shape = shape_values(problem)
    if not (base and shape) or w.dtype != x.dtype or problem.is_fused or set(casts.values()) - set(_CASTS.values()):
        return None
    return _FLAGS.write(
        base,
        **shape,
        **({"tensor_vect": 1, "vector_length": problem.vector_length} if problem.vector_length > 1 else {}),
        **casts,
        mode="trans" if problem.transposed else "conv",
        group_count=problem.groups,
        forw=1 << DIRECTIONS.index(problem.direction),
        math_type=0 if problem.math == "tf32" else None,
    )


def shape_values(problem: ConvProblem) -> dict[str, object] | None:
    """The flags that give the sizes and layouts, in the logger's order. None unless every tensor is packed."""
    x, w, y = problem.x, problem.w, problem.y
    rank, layouts = x.rank - 2, problem.layouts
    if not all(name in _LAYOUTS[rank] and t.is_packed(name) for t, name in zip((x, w, y), layouts, strict=True)):
        return None

    named = dict(zip(("in_layout", "fil_layout", "out_layout"), layouts, strict=True))
    return {
        "batchsize": x.lengths[0],
        "in_channels": x.lengths[1],
        **_per_axis("in", x.lengths[2:]),
        "out_channels": y.lengths[1],
        **_per_axis("fil", w.lengths[2:]),
        **_per_axis("pad", problem.pads),
        **_per_axis("conv_stride", problem.strides),
        **_per_axis("dilation", problem.dilations),
        **(_per_axis("trans_output_pad", problem.output_pads) if any(problem.output_pads) else {}),
        "spatial_dim": 3 if rank == 3 else None,
        **(named if set(layouts) != {_LAYOUTS[rank][0]} else {}),
    }
