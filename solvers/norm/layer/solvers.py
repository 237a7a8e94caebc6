"""The solvers of layer norm and RMS norm: one method, built two ways, and a backward pass that needs no workspace."""

from __future__ import annotations

from hipfind.kernels.device import Device
from hipfind.solvers import roofline
from hipfind.solvers.common.shape import DYNAMIC_THREADS, distinct, latency_us, power_of_two, powers_of_two
from hipfind.solvers.norm.launches import (
    DEFAULT_STREAM,
    MOST_LDS_BYTES,
    STREAMS,
    Method,
    MethodSolver,
    NormSolver,
    traffic_us,
)
from hipfind.solvers.norm.layer.launches import FILE, RowLaunches, usual_unroll
from hipfind.solvers.norm.layer.layout import RowLayout, layout_of, scalar_layout
from hipfind.solvers.norm.problem import RowNormProblem
from hipfind.solvers.plan import Plan, ceil_div
from hipfind.solvers.solver import Config, Space

_USUAL_THREADS = 256
_SECTOR_BYTES, _LINE_BYTES = 32, 128
_BLOCKS_PER_CU = (1, 2, 3, 4, 6, 8)
_PURPOSES = {Method.DIRECT: "A few threads share each row, and read it only once if it fits their registers."}


def _block(problem: RowNormProblem, layout: RowLayout, unroll: int) -> dict[str, int]:
    """The fewest lanes that hold a row at so many items each, while neighbouring threads still read whole sectors."""
    item_bytes = layout.vector * problem.x.dtype.size
    lanes = power_of_two(ceil_div(layout.items, unroll))
    if layout.rows_inner:
        lanes = min(lanes, DYNAMIC_THREADS // (_SECTOR_BYTES // item_bytes))
        threads = lanes * (_LINE_BYTES // item_bytes)
    else:
        threads = lanes = min(max(lanes, min(power_of_two(layout.items), 64 // item_bytes)), DYNAMIC_THREADS)
    return {"threads": min(max(threads, _USUAL_THREADS), DYNAMIC_THREADS), "lanes": lanes}


def _most_unroll(launches: RowLaunches) -> int:
    """Half the threads have twice the registers."""
    return min(8, usual_unroll(launches.problem, launches.layout) * (2 if launches.threads <= _USUAL_THREADS else 1))


class Layernorm(MethodSolver[RowNormProblem]):
    operation = "layernorm"
    version = 1
    files = (FILE,)
    purposes = _PURPOSES

    def _launches(self, problem: RowNormProblem, device: Device, config: Config) -> RowLaunches:
        return RowLaunches(problem, device, layout_of(problem, self.dynamic), self.dynamic, config)

    def space(self, problem: RowNormProblem, device: Device) -> Space:
        most_lanes = min(power_of_two(layout_of(problem, self.dynamic).items), DYNAMIC_THREADS)
        space = {"threads": powers_of_two(64, DYNAMIC_THREADS), "lanes": powers_of_two(1, most_lanes)}
        space |= {"blocks_per_cu": _BLOCKS_PER_CU} if problem.dx else {}
        return space if self.dynamic else space | {"unroll": tuple(range(1, 9)), "stream": STREAMS}

    def prune(self, problem: RowNormProblem, device: Device, config: Config) -> str | None:
        launches = self._launches(problem, device, config)
        if launches.lanes > launches.threads:
            return "the block is narrower than that"
        if launches.chunks > 1 and launches.teams > 1 and not launches.layout.rows_inner:
            return "a row would be read again, although the block has more threads for it"
        if launches.lds_bytes > min(device.target.lds_bytes, MOST_LDS_BYTES):
            return "the sums would not fit LDS"
        needed = ceil_div(launches.layout.items, launches.lanes)
        if not self.dynamic and launches.unroll > min(needed, _most_unroll(launches)):
            return "a thread has fewer items than that, or too few registers for them"
        return None

    def shortlist(self, problem: RowNormProblem, device: Device) -> list[Config]:
        """More items to a thread mean less summing between threads, and fewer mean more threads for a few rows."""
        layout = layout_of(problem, self.dynamic)
        usual, configs = usual_unroll(problem, layout), []
        for unroll in (usual,) if self.dynamic else (usual, usual // 2, min(2 * usual, 8)):
            config = _block(problem, layout, unroll)
            if not self.dynamic:
                room = _most_unroll(self._launches(problem, device, config))
                config |= {"unroll": min(ceil_div(layout.items, config["lanes"]), room), "stream": DEFAULT_STREAM}
            if not problem.dx:
                configs.append(config)
                continue
            # Registers allow 512 to 1024 threads on a compute unit, and more blocks than that only add parts.
            for resident in (512, 1024) if unroll == usual else (1024 if unroll < usual else 512,):
                configs.append(config | {"blocks_per_cu": resident // config["threads"]})
        return [config for config in distinct(configs) if self.prune(problem, device, config) is None]

    def estimate_us(self, problem: RowNormProblem, device: Device, config: Config) -> float:
        launches = self._launches(problem, device, config)
        sums = (1 + problem.centres) * (not problem.statistics_given) + bool(problem.dx)
        passes = 1 + sums * (launches.chunks > 1)
        reread_bytes = (passes - 1) * problem.x.elements * problem.x.dtype.size
        share = min(1, device.compute_units / launches.tiles)
        memory_us = traffic_us(problem, device, self._method, launches.blocks, reread_bytes, share)
        trips = passes * launches.chunks * ceil_div(launches.tiles, launches.blocks)
        busy_us = max(memory_us, latency_us(device, launches.blocks, launches.threads, trips))
        return roofline.LAUNCH_US * (1 + bool(problem.dx)) + busy_us * (1.02 if self.dynamic else 1)

    def plan(self, problem: RowNormProblem, device: Device, config: Config) -> Plan:
        return self._launches(problem, device, config).plan()


class SerialLayernorm(NormSolver[RowNormProblem]):
    """The backward direction with no workspace, one element at a time."""

    operation = "layernorm"
    version = 1
    files = (FILE,)
    dynamic = True
    last_resort = True

    def __init__(self) -> None:
        self.id = f"{self.operation}_serial"

    def _launches(self, problem: RowNormProblem, device: Device) -> RowLaunches:
        layout = scalar_layout(problem)
        config = _block(problem, layout, usual_unroll(problem, layout)) | {"blocks_per_cu": _BLOCKS_PER_CU[-1]}
        return RowLaunches(problem, device, layout, True, config, serial=True)

    def reject(self, problem: RowNormProblem, device: Device) -> str | None:
        return None if problem.dx else "the forward direction needs no workspace in any case"

    def estimate_us(self, problem: RowNormProblem, device: Device, config: Config) -> float:
        launches = self._launches(problem, device)
        busy_us = latency_us(device, launches.chunks, launches.threads, launches.tiles)
        return 2 * roofline.LAUNCH_US + busy_us + 2 * roofline.memory_us(device, problem.moved_bytes)

    def plan(self, problem: RowNormProblem, device: Device, config: Config) -> Plan:
        return self._launches(problem, device).plan()


class Rmsnorm(Layernorm):
    operation = "rmsnorm"


class SerialRmsnorm(SerialLayernorm):
    __doc__ = SerialLayernorm.__doc__
    operation = "rmsnorm"


SOLVERS = (
    *(kind(Method.DIRECT, dynamic) for kind in (Layernorm, Rmsnorm) for dynamic in (True, False)),
    SerialLayernorm(),
    SerialRmsnorm(),
)
