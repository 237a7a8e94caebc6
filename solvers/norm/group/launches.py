"""From a group norm's tiles to its launches, by each method."""

from __future__ import annotations

from pathlib import Path

from hipfind.kernels.build import SOURCE_ROOT, BuildParams, Program
from hipfind.kernels.dtypes import DType
from hipfind.kernels.invoker import Arg
from hipfind.solvers.common.shape import DYNAMIC_THREADS, grid
from hipfind.solvers.norm.group.tiles import GRADIENTS_BYTES, MOMENTS_BYTES, GroupTiles
from hipfind.solvers.norm.launches import (
    DEFAULT_STREAM,
    Method,
    arithmetic_params,
    cleared_counters,
    pointer_args,
    scalar_args,
)
from hipfind.solvers.plan import Plan, Step, Workspace, integers, tensor_arg

FILE = SOURCE_ROOT / "norm" / "group" / "groupnorm.hip"
SERIAL_FILE = SOURCE_ROOT / "norm" / "group" / "serial.hip"
_POINTERS = ("x", "dy shift", "y dx", "scale", "bias", "dscale", "dbias", "saved_mean", "saved_inv_variance")
_BUFFERS = ("moments", "gradients", "parameter_parts", "counters")


def _program(file: Path, tiles: GroupTiles, method: Method) -> Program:
    static = not tiles.dynamic
    params = BuildParams(
        **arithmetic_params(tiles.problem),
        RESIDUAL=False,
        SHIFTED=tiles.problem.shifted,
        INDEX=tiles.index,
        STATIC=static,
        METHOD=static and list(Method).index(method),
        LAYOUT=tiles.layout.reading,
        SHAPE=static and tiles.fields,
        THREADS=tiles.threads if static else DYNAMIC_THREADS,
        VECTOR=tiles.layout.vector,
        RUN=tiles.run,
        UNROLL=tiles.unroll,
        STREAM=tiles.config.get("stream", DEFAULT_STREAM),
    )
    return Program(file, params)


def _args(tiles: GroupTiles, buffers: dict[str, Arg]) -> list[Arg]:
    problem, unused = tiles.problem, tensor_arg("x")
    return [
        *pointer_args(problem, _POINTERS),
        *(buffers.get(name, unused) for name in _BUFFERS),
        *scalar_args(problem, "epsilon", "slope"),
        integers(DType.INT32, int(problem.saved)),
        integers(tiles.index, *tiles.fields),
    ]


def tiled_plan(tiles: GroupTiles, method: Method) -> Plan:
    problem, workspace, program = tiles.problem, Workspace(), _program(FILE, tiles, method)
    groups = problem.samples * problem.groups
    sums = {} if problem.statistics_given else {"moments": MOMENTS_BYTES}
    sums |= {"gradients": GRADIENTS_BYTES} if problem.dx else {}
    buffers: dict[str, Arg] = {}
    steps = []
    if method != Method.DIRECT:
        buffers |= {name: workspace.take(groups * (tiles.shares + 1) * size) for name, size in sums.items()}
    if tiles.parameter_blocks:
        buffers["parameter_parts"] = workspace.take(problem.channels * tiles.parameter_parts * GRADIENTS_BYTES)
    if method == Method.PIPELINED:
        buffers["counters"], clear = cleared_counters(program, workspace, problem.samples * tiles.bands)
        steps.append(clear)
    args = _args(tiles, buffers)

    def launch(kernel: str, blocks: int, sums: bool = False) -> None:
        if blocks:
            steps.append(Step(program, f"groupnorm_{kernel}", grid(blocks), tiles.threads, args, tiles.lds_bytes(sums)))

    if method == Method.SPLIT:
        for name in sums:
            launch(name, tiles.count, sums=True)
            launch(f"merge_{name}", groups * tiles.config["merge"])
        launch("apply", tiles.parameter_blocks + tiles.count)
    else:
        kernel, passes = ("direct", 1) if method == Method.DIRECT else ("pipeline", 2)
        launch(kernel, passes * tiles.count, sums=True)
        launch("parameters", tiles.parameter_blocks)
    return Plan(steps, workspace.size_bytes, alignment_bytes=tiles.layout.vector * problem.x.dtype.size)


def serial_plan(tiles: GroupTiles) -> Plan:
    problem, program = tiles.problem, _program(SERIAL_FILE, tiles, Method.DIRECT)
    blocks = grid((problem.samples + bool(problem.dx)) * problem.groups)
    step = Step(program, "groupnorm_serial", blocks, tiles.threads, _args(tiles, {}), tiles.lds_bytes(sums=False))
    return Plan([step], alignment_bytes=problem.x.dtype.size)
