"""Batchnorm in MIOpen's words: `bnorm` driver lines and the kernel cache key."""

from __future__ import annotations

from math import prod
from typing import Any

from hipfind.kernels.dtypes import DType
from hipfind.solvers.norm.description import accumulator_for
from hipfind.solvers.norm.problem import BatchnormProblem
from hipfind.solvers.problem import ProblemError
from hipfind.solvers.spelling.activation_modes import read_activation, write_activation
from hipfind.solvers.spelling.driver_line import DriverLine, Flag, FlagTable, cut_off
from hipfind.solvers.spelling.values import make_tensor, one_of, packed_layout, read_number, read_switch

_BASES = {
    "bnorm": DType.FP32,
    "bnormfp16": DType.FP16,
    "bnormbfp16": DType.BF16,
    "bnormfp16fp32": DType.FP16,
    "bnormbfp16fp32": DType.BF16,
    "bnormfp64": DType.FP64,  # hipfind's own: the driver has no base command for fp64
}
_LAYOUTS = ("NCHW", "NHWC", "NCDHW", "NDHWC")
_FLAGS = FlagTable(
    ignored="-P --printconv -z --activ_gamma --ping_pong_buffers",
    logged="-n -c -H -W -m --forw -b",
    batchsize=Flag("n", 32),
    in_channels=Flag("c", 3),
    in_d=Flag("D", 0),
    in_h=Flag("H", 32),
    in_w=Flag("W", 32),
    mode=Flag("mM", "per_activation", one_of({"0": "per_activation", "1": "spatial"})),  # ROCm 6.2 logs -M
    forw=Flag("F", None, one_of({"0": None, "1": "training", "2": "inference"})),
    back=Flag("b", False, read_switch),
    save=Flag("s", False, read_switch),
    run=Flag("r", False, read_switch),
    layout=Flag("L", None, one_of({name: name for name in _LAYOUTS})),
    alpha=Flag("A", 1.0, read_number),
    beta=Flag("B", 0.0, read_number),
    inverse_variance=Flag("I", None, read_switch),
    activ_mode=Flag("f", 0),
    activ_alpha=Flag("x", 1.0, read_number),
    activ_beta=Flag("y", 1.0, read_number),
)


def read_line(line: DriverLine) -> list[BatchnormProblem]:
    return [BatchnormProblem(**_read_fields(line))]


def _read_fields(line: DriverLine) -> dict[str, Any]:
    dtype = line.variant(_BASES)
    flags = _FLAGS.read(line)
    if (flags["alpha"], flags["beta"]) != (1, 0):
        raise ProblemError("batchnorm takes only alpha 1 and beta 0")
    depth = [flags["in_d"]] if flags["in_d"] else []
    lengths = [flags["batchsize"], flags["in_channels"], *depth, flags["in_h"], flags["in_w"]]
    x = make_tensor("x", lengths, dtype, flags["layout"])
    direction = flags["forw"] or ("backward" if flags["back"] else "training")

    # The releases that write -I mean 16-bit scales by `...fp32`. The loggers that write no layout swap -s and -r.
    newer = flags["inverse_variance"] is not None
    if line.tag and newer and not flags["layout"]:
        raise ProblemError(cut_off(["--layout"]))
    saved, running = flags["save"], flags["run"]
    if direction == "training" and line.tag and not flags["layout"]:
        saved, running = running, saved
    elif direction == "backward":
        saved, running = saved or running, False
    elif direction == "inference":
        saved, running = (True, False) if flags["inverse_variance"] else (False, saved or running)
    return {
        "direction": direction,
        "x": x,
        "y": x,
        "dx": x if direction == "backward" else None,
        "mode": flags["mode"],
        "scale_type": dtype if newer and line.base.endswith("fp32") else accumulator_for(dtype),
        "saved": saved,
        "running": running,
        "activation": read_activation(flags["activ_mode"], flags["activ_alpha"], flags["activ_beta"]),
    }


def write_line(problem: BatchnormProblem) -> str | None:
    x = problem.x
    layout = packed_layout(x)
    if layout not in _LAYOUTS or x.dtype not in (DType.FP32, DType.FP16, DType.BF16):
        return None
    narrow = problem.scale_type != DType.FP32
    inverse = problem.direction == "inference" and problem.saved
    base = next(base for base, dtype in _BASES.items() if dtype == x.dtype)
    activ_mode, activ_alpha = write_activation(problem.activation)
    line = _FLAGS.write(
        base + "fp32" if narrow and x.dtype.size == 2 else base,
        batchsize=x.lengths[0],
        in_channels=x.lengths[1],
        in_d=x.lengths[2] if x.rank == 5 else None,
        in_h=x.lengths[-2],
        in_w=x.lengths[-1],
        mode=int(problem.spatial),
        forw=("backward", "training", "inference").index(problem.direction),
        back=int(problem.direction == "backward"),
        save=int(problem.saved and not inverse),
        run=int(problem.running or inverse),
        layout=layout,
        inverse_variance=int(inverse) if inverse or narrow else None,
        activ_mode=activ_mode or None,
        activ_alpha=activ_alpha,
    )
    return line if read_line(DriverLine.read(line)) == [problem] else None


def write_key(problem: BatchnormProblem) -> str | None:
    """The network config of MIOpen 3.3, which is mostly the launch geometry of its own kernels."""
    x = problem.x
    if x.rank < 4 or problem.is_fused:
        return None
    n, c, hw = x.lengths[0], x.lengths[1], prod(x.lengths[2:])
    mix = x.dtype == DType.FP16 and problem.scale_type == DType.FP32
    names = {"fp16": DType.FP16, "fp32": DType.FP32, "fp64": DType.FP64, "fbf16": DType.BF16}
    types = "".join(f"{name}{x.dtype == dtype:d}" for name, dtype in names.items()) + f"fmix{mix:d}"
    shape, saved, running = f"n{n}c{c}hw{hw}", int(problem.saved), int(problem.running)
    backward = problem.direction == "backward"
    if problem.direction == "inference":
        key = f"{types}mode{problem.spatial:d}HWdims{hw}C{c}"
    elif problem.spatial:
        variant, lx = (_backward_variant if backward else _training_variant)(n, hw, x.dtype == DType.FP32, mix)
        lx, ly, gy, single, gcn = (1, 1024, -(-hw // 1024) * 1024, 0, 16) if variant == 2 else (lx, 1, 1, 1, lx // 64)
        key = f"variant{variant}gx{c * lx}" + (
            f"{shape}gy{gy}lx{lx}ly{ly}us{saved}{types}single{single}gcn{gcn}"
            if backward
            else f"gy{gy}xl{lx}yl{ly}ldsgcn{gcn}rs{saved}rr{running}{types}single{single}{shape}"
        )
    else:
        ly = 64 if backward and hw <= 64 else 256
        segment = -(-hw // ly)
        launch = f"gx{c}gy{segment * ly}lx1ly{ly}"
        key = (
            f"{launch}{shape}u{saved}{types}nhw{n * hw}"
            if backward
            else f"{types}{launch}rs{saved}rr{running}segment{segment}{shape}"
        )
    return f"{key}layout{x.layout}"


def _training_variant(n: int, hw: int, fp32: bool, mix: bool) -> tuple[int, int]:
    """MIOpen's kernel variant and its block size."""
    block = 256 if (hw < 256 and n < 256) or (hw < 100 and n <= 256) else 1024
    if fp32 and n > 768 and hw > 150:
        return 2, block
    if (n * hw < 2**25 and hw > 1024) or (mix and (hw > 512 or (n >= 256 and hw > 60))):
        return 1, block
    return (0 if hw <= 512 else 2), block


def _backward_variant(n: int, hw: int, fp32: bool, mix: bool) -> tuple[int, int]:
    plane = -(-hw // 64) * 64
    if mix and 60 < hw < 200:
        return 1, 1024
    if hw <= 512:
        return (3, plane) if n > 64 and hw > 160 else (0, 1024 if fp32 else 256)
    if n * hw >= 2**25:
        return 2, 1024
    return (1, 1024) if hw > 1024 else (1 if n >= 32 else 3, plane)
