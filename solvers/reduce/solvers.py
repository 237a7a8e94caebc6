"""The reduction solvers. The four methods differ in how many threads share one result, and each is built two ways."""

from __future__ import annotations

from enum import StrEnum

from hipfind.kernels.build import SOURCE_ROOT, BuildParams, Program
from hipfind.kernels.device import Device
from hipfind.kernels.dtypes import DType
from hipfind.kernels.formulas import least, most
from hipfind.kernels.invoker import Arg, ScalarArg
from hipfind.solvers import roofline
from hipfind.solvers.common.shape import (
    DYNAMIC_THREADS,
    DYNAMIC_UNROLL,
    THREADS_PER_CU,
    distinct,
    grid,
    latency_us,
    power_of_two,
    powers_of_two,
)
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
from hipfind.solvers.reduce.layout import ReduceKind, ReduceLayout, layout_of
from hipfind.solvers.reduce.problem import OPS, ReduceProblem
from hipfind.solvers.solver import Config, Solver, Space
from hipfind.solvers.spelling.values import MAX_RANK

_FILE = SOURCE_ROOT / "reduce" / "reduce.hip"
_LEAST_COUNT_TO_SPLIT = 32
_PARTIALS_THREADS = 256


class ReduceMethod(StrEnum):
    THREAD = "threadwise"
    WAVE = "wavewise"
    BLOCK = "blockwise"
    SPLIT = "multiblock"


_PURPOSES = {
    ReduceMethod.THREAD: "One thread computes each result of a reduction, which suits many short ones.",
    ReduceMethod.WAVE: "Up to a wave shares each result of a reduction, which suits rows of moderate length.",
    ReduceMethod.BLOCK: "Up to a block shares each result of a reduction, which suits long ones with many results.",
    ReduceMethod.SPLIT: "Several blocks and a second launch share each result of a reduction, which suits few results.",
}


class Reduce(Solver[ReduceProblem]):
    """`lanes` threads of a block of `threads` share each result. A split also shares it among blocks."""

    operation = "reduce"
    files = (_FILE,)

    def __init__(self, method: ReduceMethod, dynamic: bool) -> None:
        self.id = f"reduce_{method}_{'dynamic' if dynamic else 'static'}"
        self.__doc__ = _PURPOSES[method]
        self.dynamic = dynamic
        self._method = method
        self._split = method == ReduceMethod.SPLIT

    def _layout(self, problem: ReduceProblem) -> ReduceLayout:
        return layout_of(problem, self.dynamic, self._split)

    def reject(self, problem: ReduceProblem, device: Device) -> str | None:
        if self._method == ReduceMethod.WAVE and self._layout(problem).kind != ReduceKind.ROWS:
            return "a wave's lanes read along a contiguous row, and the reduced axes form none worth reading so"
        if self._split and problem.count < _LEAST_COUNT_TO_SPLIT:
            return f"{problem.count} elements per result are too few to share among blocks"
        return None

    def space(self, problem: ReduceProblem, device: Device) -> Space:
        wave, rows = device.target.wave_size, self._layout(problem).kind == ReduceKind.ROWS
        largest = DYNAMIC_THREADS if self.dynamic else 1024
        least_lanes, most_lanes = {
            ReduceMethod.THREAD: (1, 1),
            ReduceMethod.WAVE: (2, wave),
            ReduceMethod.BLOCK: (2 * wave if rows else 2, largest),
            ReduceMethod.SPLIT: (wave if rows else 1, largest),
        }[self._method]
        space = {"threads": powers_of_two(128, largest), "lanes": powers_of_two(least_lanes, most_lanes)}
        if self._split:
            space["blocks_per_cu"] = (1, 2, 3, 4, 6, 8, 16, 32)
        if not self.dynamic:
            space |= {"unroll": (1, 2, 4, 8), "stream": (0, 1)}
            if rows and self._method in (ReduceMethod.THREAD, ReduceMethod.WAVE):
                space["outputs"] = (1, 2, 4)
        return space

    def prune(self, problem: ReduceProblem, device: Device, config: Config) -> str | None:
        layout, threads, lanes = self._layout(problem), config["threads"], config["lanes"]
        if lanes > threads:
            return "a result's lanes must fit one block"
        if lanes > max(power_of_two(layout.items), self.space(problem, device)["lanes"][0]):
            return "most lanes would have nothing to read"
        if config.get("unroll", 1) > power_of_two(ceil_div(layout.items, lanes)):
            return "a thread has fewer items than that"
        wide = problem.indices or problem.accumulator == DType.FP64
        if config.get("unroll", 1) * config.get("outputs", 1) > (4 if wide and threads > 512 else 8):
            return "the loads in flight would not fit the registers"
        if not self._fits_lds(problem, device, config):
            return "the threads' states would not fit LDS"
        return None

    def can_run(self, problem: ReduceProblem, device: Device, config: Config) -> bool:
        """Lanes that have nothing to read are idle, and do no harm."""
        if self.why_inapplicable(problem, device) or config["lanes"] not in self.space(problem, device)["lanes"]:
            return False
        return self._fits_lds(problem, device, config)

    def _fits_lds(self, problem: ReduceProblem, device: Device, config: Config) -> bool:
        lds_bytes = self._lds_bytes(problem, device, self._layout(problem), config)
        return lds_bytes <= min(device.target.lds_bytes, 64 * 1024)

    def shortlist(self, problem: ReduceProblem, device: Device) -> list[Config]:
        layout, space = self._layout(problem), self.space(problem, device)
        by_work = power_of_two(ceil_div(layout.items, DYNAMIC_UNROLL))
        by_occupancy = power_of_two(THREADS_PER_CU * device.compute_units // (2 * layout.owners))

        def config(threads: int, blocks_per_cu: int, unroll: int) -> Config:
            if layout.kind == ReduceKind.ROWS:
                lanes = min(by_work, threads)
            else:  # neighbouring threads read at least a cache line between them
                across = min(power_of_two(layout.owners), 32 if self._split or layout.vector == 1 else 8)
                lanes = min(by_work, by_occupancy, threads // across)
            lanes = min(max(lanes, space["lanes"][0]), space["lanes"][-1])
            unroll = min(unroll, power_of_two(ceil_div(layout.items, lanes)))
            values = {"threads": threads, "lanes": lanes, "blocks_per_cu": blocks_per_cu, "unroll": unroll, "stream": 1}
            return {name: values.get(name, max(1, 4 // unroll)) for name in space}

        configs = [config(256, 8, 4), config(512, 2, 8)]
        if self.dynamic:  # these compile nothing, so one more costs little
            configs.append(config(256, 4, 4) if self._split else config(128, 8, 4))
        return distinct(each for each in configs if self.prune(problem, device, each) is None)

    def _geometry(self, layout: ReduceLayout, device: Device, config: Config) -> tuple[int, int, int]:
        """The blocks that cover the results, the slices of a result's items, and the items of one slice."""
        tiles = ceil_div(layout.owners, config["threads"] // config["lanes"] * config.get("outputs", 1))
        if not self._split:
            return tiles, 1, layout.items
        wanted = most(2, device.compute_units * config["blocks_per_cu"] // tiles)
        per_slice = round_up(ceil_div(layout.items, wanted), config["lanes"] * config.get("unroll", DYNAMIC_UNROLL))
        return tiles, most(2, ceil_div(layout.items, per_slice)), per_slice

    def estimate_us(self, problem: ReduceProblem, device: Device, config: Config) -> float:
        layout = self._layout(problem)
        tiles, slices, per_slice = self._geometry(layout, device, config)
        batches = ceil_div(per_slice, config["lanes"] * config.get("unroll", DYNAMIC_UNROLL))
        side_by_side = config["lanes"] if layout.kind == ReduceKind.ROWS else config["threads"] // config["lanes"]
        run = layout.items if layout.kind == ReduceKind.ROWS else layout.owners
        scattered = side_by_side * layout.vector * problem.x.dtype.size < 64 and run > 4 * side_by_side
        partial_bytes = 2 * slices * layout.outputs * _state_bytes(problem) * self._split
        memory_us = roofline.memory_us(device, problem.moved_bytes * (1.5 if scattered else 1) + partial_bytes)
        busy_us = max(memory_us, latency_us(device, tiles * slices, config["threads"], batches))
        return roofline.LAUNCH_US * (1 + self._split) + busy_us * (1.02 if self.dynamic else 1)

    def _lds_bytes(self, problem: ReduceProblem, device: Device, layout: ReduceLayout, config: Config) -> int:
        if layout.kind != ReduceKind.ROWS:
            return config["threads"] * layout.vector * _state_bytes(problem)
        wave = device.target.wave_size
        return config["threads"] // wave * _state_bytes(problem) if config["lanes"] > wave else 0

    def _program(self, problem: ReduceProblem, layout: ReduceLayout, config: Config, index: DType) -> Program:
        static = not self.dynamic
        params = BuildParams(
            X=problem.x.dtype,
            Y=problem.y.dtype,
            ACC=problem.accumulator,
            INDEX=index,
            OP=OPS.index(problem.op),
            INDICES=problem.indices,
            PROPAGATE_NAN=problem.propagate_nan,
            MOST_AXES=MAX_RANK,
            STATIC=static,
            LAYOUT=static and layout.kind,
            SHAPE=static and layout.fields(index),
            LANES=static and config["lanes"],
            SPLIT=self._split or self.dynamic,
            THREADS=config["threads"] if static else DYNAMIC_THREADS,
            VECTOR=layout.vector if static else ACCESS_BYTES // problem.x.dtype.size,
            UNROLL=config.get("unroll", DYNAMIC_UNROLL),
            OUTPUTS=config.get("outputs", 1),
            STREAM=config.get("stream", 1),
        )
        return Program(_FILE, params)

    def plan(self, problem: ReduceProblem, device: Device, config: Config) -> Plan:
        layout = self._layout(problem)
        tiles, slices, per_slice = self._geometry(layout, device, config)
        index = index_type(problem.x.span, problem.y.span, problem.count, layout.items, slices * layout.outputs)
        program = self._program(problem, layout, config, index)
        workspace, y = Workspace(), tensor_arg("y")
        partials = workspace.take(slices * layout.outputs * _state_bytes(problem)) if self._split else y

        def args(source: Arg, shape: ReduceLayout, lanes: int) -> list[Arg]:
            return [
                *(source, y, tensor_arg("indices") if problem.indices else y, partials),
                *(ScalarArg(dtype=problem.accumulator, scalar=name) for name in ("alpha", "beta")),
                integers(index, problem.count),
                integers(index, per_slice),
                integers(DType.INT32, lanes),
                integers(index, *shape.fields(index)),
            ]

        kernel, lds_bytes = f"reduce_{layout.kind.name.lower()}", self._lds_bytes(problem, device, layout, config)
        first = args(tensor_arg("x"), layout, config["lanes"])
        steps = [Step(program, kernel, grid(tiles, slices), config["threads"], first, lds_bytes)]
        if self._split:
            rest = layout.of_partials(slices)
            threads = min(_PARTIALS_THREADS, config["threads"])
            lanes = least(power_of_two(ceil_div(rest.items, 4)), threads // least(power_of_two(rest.outputs), 4))
            blocks = grid(ceil_div(rest.outputs, threads // lanes))
            second = args(partials, rest, lanes)
            steps.append(Step(program, "reduce_partials", blocks, threads, second, threads * _state_bytes(problem)))
        return Plan(steps, workspace.size_bytes, alignment_bytes=layout.vector * problem.x.dtype.size)


def _state_bytes(problem: ReduceProblem) -> int:
    return problem.accumulator.size * (2 if problem.indices else 1)


SOLVERS = tuple(Reduce(method, dynamic) for dynamic in (True, False) for method in ReduceMethod)
