"""From a layer norm's layout and config to its launches."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from hipfind.kernels.build import SOURCE_ROOT, BuildParams, Program
from hipfind.kernels.device import Device
from hipfind.kernels.dtypes import DType
from hipfind.kernels.formulas import least, most
from hipfind.kernels.invoker import Arg
from hipfind.solvers.common.shape import DYNAMIC_THREADS, DYNAMIC_UNROLL, axes_fields, grid, power_of_two
from hipfind.solvers.norm.launches import DEFAULT_STREAM, arithmetic_params, pointer_args, scalar_args
from hipfind.solvers.norm.layer.layout import RowLayout
from hipfind.solvers.norm.problem import RowNormProblem
from hipfind.solvers.plan import (
    ACCESS_BYTES,
    Plan,
    Step,
    Workspace,
    ceil_div,
    index_type,
    integers,
    round_up,
    tensor_arg,
)
from hipfind.solvers.solver import Config

FILE = SOURCE_ROOT / "norm" / "layer" / "layernorm.hip"
_POINTERS = (
    *("x", "dy", "residual", "y dx", "dresidual"),
    *("scale", "bias", "dscale", "dbias", "saved_mean", "saved_inv_variance"),
)
_MERGE_THREADS, _MOST_MERGE_LANES = 256, 32
_SUM_BYTES = DType.FP32.size


def usual_unroll(problem: RowNormProblem, layout: RowLayout) -> int:
    """The items that a thread has registers for in a block of any size. A dynamic program takes this many."""
    if problem.dx:
        return DYNAMIC_UNROLL // 2 if layout.vector > 4 and not layout.rows_inner else DYNAMIC_UNROLL
    return 2 * DYNAMIC_UNROLL if layout.rows_inner else DYNAMIC_UNROLL


@dataclass(frozen=True)
class RowLaunches:
    problem: RowNormProblem
    device: Device
    layout: RowLayout
    dynamic: bool
    config: Config
    serial: bool = False

    @property
    def threads(self) -> int:
        return self.config["threads"]

    @property
    def lanes(self) -> int:
        return self.config["lanes"]

    @property
    def teams(self) -> int:
        return self.threads // self.lanes

    @property
    def unroll(self) -> int:
        return self.config.get("unroll", usual_unroll(self.problem, self.layout))

    @property
    def chunks(self) -> int:
        return ceil_div(self.layout.items, self.lanes * self.unroll)

    @property
    def tiles(self) -> int:
        return ceil_div(self.layout.row_vectors, self.teams)

    @property
    def blocks(self) -> int:
        if not self.problem.dx:
            return self.tiles
        return least(self.tiles, self.device.compute_units * self.config["blocks_per_cu"])

    @property
    def part_bytes(self) -> int:
        """The size of the kernels' `ParameterPart`."""
        return (1 + self.problem.centres) * _SUM_BYTES

    @cached_property
    def _lds_lengths(self) -> tuple[int, int]:
        """The numbers in the table and in the totals of `sum_over`, which sums over lanes and, backward, over teams."""
        layout, wave = self.layout, self.device.target.wave_size
        lanes_apart, teams_apart = (self.teams, 1) if layout.rows_inner else (1, self.lanes)
        sums = [(self.lanes, lanes_apart, (1 + self.problem.centres) * layout.item_rows)]
        sums += [(self.teams, teams_apart, layout.vector // layout.item_rows)] if self.problem.dx else []
        table = totals = 0
        for terms, apart, numbers in sums:
            if (waves := terms * apart // max(apart, wave)) > 1:
                results = self.threads // terms * numbers
                table, totals = max(table, waves * results), max(totals, results)
        return round_up(table, ACCESS_BYTES // _SUM_BYTES), totals

    @property
    def lds_bytes(self) -> int:
        return sum(self._lds_lengths) * _SUM_BYTES

    @cached_property
    def _index(self) -> DType:
        problem = self.problem
        return index_type(problem.x.elements, *(tensor.span for tensor in problem.data.values()))

    @property
    def _kept_room(self) -> int:
        """A dynamic program always has room for a batch axis, so that one serves every batch."""
        return max(len(self.layout.kept), 1 + self.dynamic)

    @cached_property
    def _fields(self) -> tuple[int, ...]:
        """The kernels' `Shape`."""
        layout = self.layout
        return (
            *(layout.row_vectors, self.tiles, self.problem.count, layout.items, self.chunks),
            *(self.lanes.bit_length() - 1, self.teams.bit_length() - 1, self._lds_lengths[0]),
            *axes_fields(layout.kept, self._kept_room, layout.tensors, self._index),
            *axes_fields(layout.reduced, max(len(layout.reduced), 1), layout.tensors, self._index),
        )

    @cached_property
    def _program(self) -> Program:
        problem, layout, static = self.problem, self.layout, not self.dynamic
        params = BuildParams(
            **arithmetic_params(problem),
            CENTRES=problem.centres,
            CLAMPED=problem.clamped,
            RESIDUAL=problem.residual,
            INDEX=self._index,
            STATIC=static,
            SHAPE=static and self._fields,
            ROWS_INNER=layout.rows_inner,
            KEPT_AXES=self._kept_room,
            REDUCED_AXES=max(len(layout.reduced), 1),
            STRIDES=layout.tensors,
            CHUNKED=self.serial or self.chunks > 1,
            SERIAL=self.serial,
            THREADS=self.threads if static else DYNAMIC_THREADS,
            VECTOR=layout.vector,
            UNROLL=self.unroll,
            STREAM=self.config.get("stream", DEFAULT_STREAM),
        )
        return Program(FILE, params)

    def _step(self, kernel: str, blocks: int, parts: Arg | None = None) -> Step:
        args = [
            *pointer_args(self.problem, _POINTERS),
            parts or tensor_arg("x"),
            *scalar_args(self.problem, "epsilon", "slope"),
            integers(DType.INT32, int(self.problem.saved)),
            integers(self._index, *self._fields),
        ]
        return Step(self._program, f"layernorm_{kernel}", grid(blocks), self.threads, args, self.lds_bytes)

    def _merge(self, parts: Arg) -> Step:
        """Each thread adds about four parts, unless there are very many."""
        count = self.problem.count
        width = _MERGE_THREADS // least(power_of_two(most(self.blocks // 4, 1)), _MOST_MERGE_LANES)
        args = [parts, *pointer_args(self.problem, ("dscale", "dbias"))]
        args += [integers(self._index, self.blocks), integers(self._index, count), integers(DType.INT32, width)]
        blocks, lds_bytes = grid(ceil_div(count, width)), _MERGE_THREADS * self.part_bytes
        return Step(self._program, "layernorm_merge", blocks, _MERGE_THREADS, args, lds_bytes)

    def plan(self) -> Plan:
        workspace, vector = Workspace(), self.layout.vector
        if not self.problem.dx:
            steps = [self._step("forward", self.blocks)]
        elif self.serial:
            steps = [self._step("backward", self.blocks), self._step("parameters", self.chunks)]
        else:
            parts = workspace.take(self.blocks * self.problem.count * self.part_bytes)
            steps = [self._step("backward", self.blocks, parts), self._merge(parts)]
        # A vector of parameters or of statistics may be in fp32 where the data is not.
        alignment_bytes = min(vector * _SUM_BYTES, ACCESS_BYTES) if vector > 1 else 1
        return Plan(steps, workspace.size_bytes, alignment_bytes)
