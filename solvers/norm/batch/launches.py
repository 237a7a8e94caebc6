"""From a layout and a config to launches: how the work is cut into blocks, and what each kernel is given."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from hipfind.kernels.build import SOURCE_ROOT, BuildParams, Program
from hipfind.kernels.device import Device
from hipfind.kernels.dtypes import DType
from hipfind.kernels.formulas import least, most
from hipfind.kernels.invoker import Arg
from hipfind.solvers.common.shape import (
    DYNAMIC_THREADS,
    DYNAMIC_UNROLL,
    grid,
    length_fields,
    power_of_two,
)
from hipfind.solvers.norm.batch.layout import BatchnormKind, BatchnormLayout, has_sums, read_tensors
from hipfind.solvers.norm.launches import (
    DEFAULT_STREAM,
    MOST_LDS_BYTES,
    Method,
    arithmetic_params,
    cleared_counters,
    pipeline_lag,
    pointer_args,
    scalar_args,
)
from hipfind.solvers.norm.problem import BatchnormProblem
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

FILE = SOURCE_ROOT / "norm" / "batch" / "batchnorm.hip"
_MERGE_COLUMNS = 4
"""Per block of the merging launch. Few, because that launch is all latency."""

_POINTERS = (
    *("x", "dy", "residual", "y dx", "dresidual", "scale", "bias", "dscale", "dbias"),
    *("saved_mean", "saved_inv_variance", "running_mean mean", "running_variance variance"),
)


@dataclass(frozen=True)
class Launches:
    problem: BatchnormProblem
    device: Device
    layout: BatchnormLayout
    method: Method
    dynamic: bool
    config: Config

    @property
    def unroll(self) -> int:
        return self.config.get("unroll", DYNAMIC_UNROLL)

    @cached_property
    def across(self) -> int:
        """Threads side by side: at most the config's, and fewer where that cuts the columns more evenly."""
        vectors = self.layout.column_vectors
        return ceil_div(vectors, ceil_div(vectors, self.config["across"])) if self.layout.has_columns else 1

    @property
    def lanes(self) -> int:
        """The threads of a block that share a channel's items."""
        return self.config["threads"] // self.across

    @property
    def threads(self) -> int:
        return self.lanes * self.across

    @cached_property
    def tiles(self) -> int:
        """The blocks that cover one slice."""
        layout = self.layout
        if layout.kind == BatchnormKind.FLAT:
            return ceil_div(self.problem.x.elements, self.threads * self.unroll * layout.vector)
        return ceil_div(layout.column_vectors, self.across) if layout.has_columns else layout.columns

    @cached_property
    def per_slice(self) -> int:
        items, batch = self.layout.items, self.lanes * self.unroll
        if "batches" in self.config:
            return least(items, round_up(ceil_div(items, ceil_div(items, batch * self.config["batches"])), self.lanes))
        if "blocks_per_cu" in self.config:
            wanted = most(2, self.device.compute_units * self.config["blocks_per_cu"] // self.tiles)
            return round_up(ceil_div(items, wanted), batch)
        return items

    @property
    def slices(self) -> int:
        return ceil_div(self.layout.items, self.per_slice)

    @property
    def batches(self) -> int:
        """How many times each thread waits for memory in one pass over its slice."""
        return 1 if self.layout.kind == BatchnormKind.FLAT else ceil_div(self.per_slice, self.lanes * self.unroll)

    @property
    def sums_bytes(self) -> int:
        """The size of the kernels' `Sums`."""
        problem = self.problem
        return problem.accumulator.size * (3 * (not problem.statistics_given) + 2 * (problem.direction == "backward"))

    @property
    def lds_bytes(self) -> int:
        layout, line_bytes = self.layout, (5 if self.problem.dx else 4) * self.problem.accumulator.size
        if layout.kind == BatchnormKind.FLAT:
            return (self.threads * self.unroll * layout.vector // layout.reduced[0].length + 2) * line_bytes
        if layout.kind == BatchnormKind.PLANES:
            return self.threads // self.device.target.wave_size * self.sums_bytes
        table_bytes = round_up(self.threads * layout.vector * self.sums_bytes, line_bytes)
        return table_bytes + self.across * layout.vector * line_bytes

    @property
    def fits_lds(self) -> bool:
        return self.lds_bytes <= min(self.device.target.lds_bytes, MOST_LDS_BYTES)

    @property
    def most_unroll(self) -> int:
        """The most loads per tensor that a thread has both items and registers for."""
        layout = self.layout
        room = (16 if layout.kind == BatchnormKind.PLANES and self.threads <= 512 else 8) // read_tensors(self.problem)
        return (
            room
            if layout.kind == BatchnormKind.FLAT
            else min(room, max(2, power_of_two(ceil_div(layout.items, self.lanes))))
        )

    @cached_property
    def _index(self) -> DType:
        spans = (tensor.span for tensor in self.problem.data.values())
        return index_type(*spans, self.layout.items, 2 * self.slices * self.layout.columns)

    @cached_property
    def _program(self) -> Program:
        problem, layout, static = self.problem, self.layout, not self.dynamic
        params = BuildParams(
            **arithmetic_params(problem),
            RESIDUAL=problem.residual,
            RUNNING=problem.running_type or problem.accumulator,
            INDEX=self._index,
            STATIC=static,
            LAYOUT=static and layout.kind,
            SHAPE=static and layout.fields(self._index),
            ACROSS=static and self.across,
            SPLIT=self.method != Method.DIRECT or (self.dynamic and has_sums(problem)),
            PIPELINED=self.method == Method.PIPELINED or self.dynamic,
            THREADS=self.threads if static else DYNAMIC_THREADS,
            VECTOR=layout.vector if static else ACCESS_BYTES // problem.x.dtype.size,
            UNROLL=self.unroll,
            STREAM=self.config.get("stream", DEFAULT_STREAM),
        )
        return Program(FILE, params)

    def _args(
        self, *, reads: tuple[Arg, int] | None = None, writes: Arg | None = None, counters: Arg | None = None
    ) -> list[Arg]:
        """A kernel's arguments. It `reads` so many rows of partial sums, and `writes` a row or else applies them."""
        problem, index, unused = self.problem, self._index, tensor_arg("x")
        partials, rows = reads or (unused, 0)
        lag = pipeline_lag(self.device, self.config, self.tiles * self.slices, self.slices)
        return [
            *pointer_args(problem, _POINTERS),
            *(partials, writes or unused, counters or unused),
            *scalar_args(problem, "epsilon", "average_factor", "slope"),
            integers(index, problem.count),
            *(integers(DType.INT32, int(flag)) for flag in (problem.saved, problem.running)),
            integers(index, self.per_slice, self.slices, rows, int(not writes), self.across, lag),
            integers(index, *self.layout.fields(index)),
        ]

    def _step(self, args: list[Arg]) -> Step:
        kernel = f"batchnorm_{self.layout.kind.name.lower()}"
        return Step(self._program, kernel, grid(self.tiles * self.slices), self.threads, args, self.lds_bytes)

    def _split(self, partials: Arg, workspace: Workspace) -> list[Step]:
        steps, rows = [self._step(self._args(writes=partials))], self.slices * self.layout.fold
        if self.config.get("merge"):
            channels, index = self.problem.channels, self._index
            merged = workspace.take(channels * self.sums_bytes)
            args: list[Arg] = [partials, merged, integers(index, rows), integers(DType.INT32, _MERGE_COLUMNS)]
            args.append(integers(index, *length_fields(channels, index)))
            blocks, lds_bytes = grid(ceil_div(channels, _MERGE_COLUMNS)), self.threads * self.sums_bytes
            steps.append(Step(self._program, "batchnorm_merge", blocks, self.threads, args, lds_bytes))
            partials, rows = merged, 1
        return [*steps, self._step(self._args(reads=(partials, rows)))]

    def _pipeline(self, partials: Arg, workspace: Workspace) -> list[Step]:
        counters, clear = cleared_counters(self._program, workspace, self.problem.channels)
        both = self._args(reads=(partials, self.slices), writes=partials, counters=counters)
        blocks = grid(2 * self.tiles * self.slices)
        return [
            clear,
            Step(self._program, "batchnorm_pipeline", blocks, self.threads, both, self.lds_bytes),
        ]

    def plan(self) -> Plan:
        workspace = Workspace()
        if self.method == Method.DIRECT:
            steps = [self._step(self._args())]
        else:
            partials = workspace.take(self.slices * self.layout.columns * self.sums_bytes)
            steps = (self._split if self.method == Method.SPLIT else self._pipeline)(partials, workspace)
        return Plan(steps, workspace.size_bytes, alignment_bytes=self.layout.vector * self.problem.x.dtype.size)
