"""Reduction in MIOpen's words: `reduce` driver lines and the kernel cache key."""

from __future__ import annotations

from hipfind.kernels.dtypes import DType
from hipfind.solvers.reduce.problem import OPS, SELECTING_OPS, ReduceProblem, packed_output
from hipfind.solvers.spelling.driver_line import DriverLine, Flag, FlagTable
from hipfind.solvers.spelling.values import joined, make_tensor, one_of, read_integers, read_number, read_switch

_TYPE_NUMBERS = {
    DType.FP16: 0,
    DType.FP32: 1,
    DType.INT32: 2,
    DType.INT8: 3,
    DType.BF16: 5,
    DType.FP64: 6,
    DType.FP8: 7,
    DType.BF8: 8,
    DType.INT64: 9,
}
# The logger writes all of these, though the driver takes only reduce, reducefp16 and reducefp64.
_BASES = {
    "reduce": DType.FP32,
    "reducefp": DType.FP32,
    "reducefp16": DType.FP16,
    "reducebfp16": DType.BF16,
    "reducefp64": DType.FP64,
    "reduceint": DType.INT32,
    "reduceint8": DType.INT8,
    "reducefp8": DType.FP8,
    "reducebfp8": DType.BF8,
}
_FLAGS = FlagTable(
    ignored="-F --forw -o --dump_output -d --in_data",
    logged="-D -R",
    DimLengths=Flag("D", (100, 60, 16, 240), lambda text: read_integers(text, ",")),
    DimsToReduce=Flag("R", (0, 2), lambda text: read_integers(text, ",")),
    ReduceOp=Flag("O", "add", one_of({str(number): op for number, op in enumerate(OPS)})),
    CompType=Flag("C", DType.FP32, one_of({str(number): dtype for dtype, number in _TYPE_NUMBERS.items()})),
    NanPropagation=Flag("N", False, read_switch),
    IndicesUsed=Flag("I", False, read_switch),
    alpha=Flag("A", 1.0, read_number),
    beta=Flag("B", 0.0, read_number),
)


def read_line(line: DriverLine) -> list[ReduceProblem]:
    dtype = line.variant(_BASES)
    flags = _FLAGS.read(line)
    x = make_tensor("x", flags["DimLengths"], dtype)
    op = flags["ReduceOp"]
    compute = DType.FP64 if dtype == DType.FP64 else flags["CompType"]
    # As the driver does: -I means nothing to the other operations, and with indices nothing is scaled.
    indices = flags["IndicesUsed"] and op in SELECTING_OPS
    alpha, beta = (1.0, 0.0) if indices else (flags["alpha"], flags["beta"])
    y = packed_output(x, flags["DimsToReduce"])
    return [ReduceProblem(x, y, op, compute, indices, flags["NanPropagation"], alpha, beta)]


def write_line(problem: ReduceProblem) -> str | None:
    base = next((base for base, dtype in _BASES.items() if dtype == problem.x.dtype), None)
    if base is None or problem.compute not in _TYPE_NUMBERS:
        return None
    line = _FLAGS.write(
        base,
        DimLengths=joined(problem.x.lengths, ","),
        DimsToReduce=joined(problem.axes, ","),
        ReduceOp=OPS.index(problem.op),
        CompType=_TYPE_NUMBERS[problem.compute],
        NanPropagation=int(problem.propagate_nan),
        IndicesUsed=int(problem.indices),
        alpha=None if problem.alpha == 1 else problem.alpha,
        beta=problem.beta or None,
    )
    return line if read_line(DriverLine.read(line)) == [problem] else None


def write_key(problem: ReduceProblem) -> str | None:
    types = (problem.x.dtype, problem.compute, problem.y.dtype)
    if not all(dtype in _TYPE_NUMBERS for dtype in types):
        return None
    return (
        f"{joined((_TYPE_NUMBERS[dtype] for dtype in types), '')}_TUN_256_8_2_2_{OPS.index(problem.op)}"
        f"_O_{problem.propagate_nan:d}{problem.indices:d}I{problem.x.rank}_RED{len(problem.axes)}_BSIZE_256"
    )
