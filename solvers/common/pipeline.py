"""What the solvers built on `kernels/src/tile` share: a launch under one config, its resources and its time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Generic

from hipfind.kernels.chips import SIMDS_PER_CU, Feature
from hipfind.kernels.device import Device
from hipfind.solvers import roofline
from hipfind.solvers.common.tiling import FRAGMENT, StageLoad, Tiling, best_of_each, overlapped_us, resident_blocks
from hipfind.solvers.plan import ceil_div
from hipfind.solvers.solver import Config, P, Solver, Space

# In cycles, or per cycle of one compute unit. They were fitted to trials on an H100, and only order candidates.
_STORE_BYTES_PER_CYCLE, _BARRIER_CYCLES, _START_CYCLES = 16, 20, 1430
_MOST_WAVES = 32
_SPARE_REGISTERS = 8
"""AMD's compilers spill a few registers of a tile that is counted to fill the file exactly."""
_LONE_WAVE_COST = 1.6
"""Where data passes through registers, a SIMD with one wave idles at each barrier and each write to LDS. A guess."""
_CONFLICT_STALL = 0.15
"""In a loop with two waves on a SIMD, a bank conflict also delays the products that wait for the read. A guess."""
_UNPROVEN_COST = 1.02
"""Of a choice that only a measurement can judge. It just breaks the tie."""


def pipeline_space(device: Device, deepest: int) -> Space:
    """The buffers in LDS and, where there are several dies, whether each die takes one range of the tiles.

    Without asynchronous copies one more stage waits in registers, so a single buffer works too.
    """
    stages = tuple(range(2, deepest + 1)) if device.target.has(Feature.ASYNC_COPY) else (1, 2)
    return {"stages": stages, "by_die": (0, 1)} if device.dies > 1 else {"stages": stages}


def narrowed(space: Space, **values: int) -> Space:
    """The space with the order of blocks that is tried first, and with those of these values that it has a name for."""
    return {**space, **{name: (value,) for name, value in {"by_die": 1, **values}.items() if name in space}}


def with_both_kinds(ranked: list[Config], chosen: list[Config], *splits: Callable[[Config], Hashable]) -> list[Config]:
    """Each split sorts configs into two kinds. This adds the best of a kind that the short list lacks."""
    for kind in splits:
        listed = {kind(config) for config in chosen}
        chosen = chosen + [config for config in best_of_each(ranked, kind, 2) if kind(config) not in listed]
    return chosen


@dataclass(frozen=True)
class Launch(ABC, Generic[P]):
    problem: P
    device: Device
    config: Config

    @abstractmethod
    def misfit(self) -> str | None:
        """Why the config cannot work, or is of no use."""

    @abstractmethod
    def time_us(self) -> float: ...


class TiledSolver(Solver[P]):
    """A solver whose checks and estimates are those of its launch."""

    @abstractmethod
    def _launch(self, problem: P, device: Device, config: Config) -> Launch[P]: ...

    def prune(self, problem: P, device: Device, config: Config) -> str | None:
        return self._launch(problem, device, config).misfit()

    def estimate_us(self, problem: P, device: Device, config: Config) -> float:
        return self._launch(problem, device, config).time_us()

    def _ranked(self, problem: P, device: Device, configs: Iterable[Config]) -> list[Config]:
        """Those that are not pruned, lowest estimate first."""
        launches = (self._launch(problem, device, config) for config in configs)
        return [each.config for each in sorted((it for it in launches if not it.misfit()), key=lambda it: it.time_us())]


class PipelineLaunch(Launch[P]):
    """A launch that runs tile/pipeline.h."""

    @property
    @abstractmethod
    def tiling(self) -> Tiling: ...

    @property
    @abstractmethod
    def tiles(self) -> int: ...

    @property
    @abstractmethod
    def stages(self) -> int:
        """Of the whole depth."""

    @property
    @abstractmethod
    def load(self) -> StageLoad: ...

    @property
    @abstractmethod
    def load_registers(self) -> int: ...

    @property
    @abstractmethod
    def lds_bytes(self) -> int: ...

    @property
    def splits(self) -> int:
        """How many blocks share a tile's depth."""
        return 1

    @cached_property
    def registers(self) -> int:
        return self.tiling.registers + self.load_registers

    @cached_property
    def resident(self) -> int:
        return resident_blocks(self.device.target, self.tiling.threads, self.registers, self.lds_bytes, _MOST_WAVES)

    @property
    def pipeline_params(self) -> dict[str, int]:
        dies = self.device.dies if self.config.get("by_die") else 1
        return {**self.tiling.build_params, "STAGES": self.config["stages"], "DIES": dies, "RESIDENT": self.resident}

    def misfit(self) -> str | None:
        tiling, target = self.tiling, self.device.target
        if tiling.tile_m % (FRAGMENT * tiling.waves_m) or tiling.tile_n % (FRAGMENT * tiling.waves_n):
            return "a wave's share of the tile is not whole fragments"
        if self.lds_bytes > target.lds_bytes:
            return f"it needs {self.lds_bytes} bytes of LDS, and a block may have {target.lds_bytes}"
        # HF_MATRIX_KERNEL leaves a thread 256 registers at most.
        limit = min(target.registers_per_thread, target.registers_per_cu // tiling.threads, 256)
        limit -= 0 if target.has(Feature.ASYNC_COPY) else _SPARE_REGISTERS
        if self.registers > limit:
            return f"it needs about {self.registers} registers, and a thread may have {limit}"
        return None

    def main_us(self, cost: float = 1) -> float:
        """The time without the helpers before and after it. `cost` is a factor on the blocks' own time."""
        busy_us = cost * roofline.cycles_us(self.device, self._cycles())
        return overlapped_us(self.device, busy_us, self.problem.moved_bytes)

    def _cycles(self) -> float:
        tiling, load, chip, stages = self.tiling, self.load, self.device.target.chip, self.stages / self.splits
        busy, ahead = tiling.busy_cycles(load), 1 if load.gathered_elements else max(1, self.config["stages"] - 1)
        writing = tiling.layers * tiling.tile_m * tiling.tile_n * tiling.dtype.size / _STORE_BYTES_PER_CYCLE
        loaded = load.copied_bytes + load.gathered_elements * tiling.dtype.size
        latency = (chip.latency_cycles + loaded / chip.load_bytes_per_cycle) / ahead
        barriers = 2 if self.config["stages"] == 1 else 1
        alone = _START_CYCLES + stages * max(busy + barriers * _BARRIER_CYCLES, latency) + 0.5 * writing

        def together(count: int) -> float:
            shared = count * (stages * busy + writing)
            return max(alone, shared) + min(alone, shared) / (6 * count) if count else 0

        rounds, rest = divmod(ceil_div(self.tiles * self.splits, self.device.compute_units), self.resident)
        cycles = rounds * together(self.resident) + together(rest)
        if Feature.ASYNC_COPY not in chip.features:
            cycles += stages * barriers * _BARRIER_CYCLES
            cycles *= _LONE_WAVE_COST if self.resident * tiling.waves < 2 * SIMDS_PER_CU else 1
            cycles *= 1 + _CONFLICT_STALL * (load.first_conflicts - 1) if stages > 1 else 1
            cycles *= _UNPROVEN_COST if self.config.get("by_die") == 0 else 1
        return cycles


class PipelineSolver(TiledSolver[P]):
    @abstractmethod
    def _launch(self, problem: P, device: Device, config: Config) -> PipelineLaunch[P]: ...

    def _with_other_sides(self, problem: P, device: Device, ranked: list[Config], chosen: list[Config]) -> list[Config]:
        """Adds to a short list the other side of each trade that only a measurement on an AMD GPU can settle.

        Those are one buffer or two, one block on a compute unit or more, and the order of the blocks.
        """
        splits = (lambda each: each["stages"] > 1, lambda each: self._launch(problem, device, each).resident > 1)
        chosen = with_both_kinds(ranked, chosen, *splits)
        return chosen + [{**config, "by_die": 0} for config in chosen[:1] if config.get("by_die")]
