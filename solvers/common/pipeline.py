"""What the solvers built on `kernels/src/tile` share: a launch under one config, its resources and its time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property, partial
from operator import itemgetter
from typing import Generic, NamedTuple

from hipfind.kernels.build import BuildValue
from hipfind.kernels.chips import SIMDS_PER_CU, Feature
from hipfind.kernels.device import Device
from hipfind.solvers import roofline
from hipfind.solvers.common.tile_steps import TILE_STEPS, TileSteps
from hipfind.solvers.common.tiling import (
    BASE_REGISTERS,
    FRAGMENT,
    StageLoad,
    Tiling,
    best_of_each,
    helper_us,
    is_buffered,
    overlapped_us,
    resident_blocks,
)
from hipfind.solvers.plan import ceil_div, index_type
from hipfind.solvers.solver import Config, P, Solver, Space, points
from hipfind.solvers.steps.launches import MOMENTS_BYTES

# In cycles, or per cycle of one compute unit. They were fitted to trials on an H100, and only order candidates.
_STORE_BYTES_PER_CYCLE, _BARRIER_CYCLES = 16, 20
_MOST_WAVES = 32
_LOADING_WAVES = SIMDS_PER_CU
_PERSISTENT_REGISTERS = 16
"""What a loop over tiles keeps."""
_MOST_VARIED, _WORTH_TRYING = 32, 1.35
"""So many of the best configs are weighed with each persistent pipeline, and listed within this factor of the best."""
_CLOSE = 1.15
"""The same for a second config with one pipeline."""
_SPARE_REGISTERS = 8
"""Compilers spill a few registers of a tile that is counted to fill the file exactly."""
_LONE_WAVE_COST = 1.6
"""Where data passes through registers, a SIMD with one wave idles at each barrier and each write to LDS. A guess."""
_CONFLICT_STALL = 0.15
"""In a loop with two waves on a SIMD, a bank conflict also delays the products that wait for the read. A guess."""
_QUEUING_COST = 0.9
"""Of waves that only queue products, which no address holds up. Fitted to trials on an H100."""
_UNPROVEN_COST = 1.02
"""Of a choice that only a measurement can judge. It just breaks the tie."""

Trade = Callable[[Config], Hashable]
"""It sorts configs into two kinds."""


class Delays(NamedTuple):
    """What a block waits for if no other block hides it. They are fitted to trials on an H100."""

    start_cycles: float = 1430
    writing: float = 0.5
    """A factor on the cycles that the tile's stores take of a compute unit."""
    latency: float = 1
    """A factor on that of one load, since a stage waits for its slowest."""


class Pipeline(IntEnum):
    """The values of a config's `pipeline`. All but the first have persistent blocks."""

    ONE_TILE = 0
    ALL_WAVES_LOAD = 1
    LOADING_WAVES = 2
    DIRECT_LOADS = 3
    """Loading waves whose loads go straight to LDS. A buffer more takes the place of their registers."""


def pipeline_space(device: Device, deepest: int, last: Pipeline) -> Space:
    """The buffers in LDS, whether each of several dies takes one range of the tiles, and the pipelines up to `last`.

    Without asynchronous copies one more stage waits in registers, so a single buffer works too.
    """
    space = {"stages": tuple(range(2, deepest + 1)) if device.target.has(Feature.ASYNC_COPY) else (1, 2)}
    space |= {"by_die": (0, 1)} if device.dies > 1 else {}
    last = last if device.target.has(Feature.DIRECT_LOAD) else min(last, Pipeline.LOADING_WAVES)
    return space | ({"pipeline": tuple(range(last + 1))} if last else {})


def narrowed(space: Space, **values: int) -> Space:
    """The space with the pipeline and the order of blocks that are tried first, and with those values that it names."""
    values = {"by_die": 1, "pipeline": 0, **values}
    return {**space, **{name: (value,) for name, value in values.items() if name in space}}


def with_both_kinds(ranked: list[Config], chosen: list[Config], *trades: Trade) -> list[Config]:
    """Adds the best config of each kind that the short list lacks."""
    for kind in trades:
        listed = {kind(config) for config in chosen}
        chosen = chosen + [config for config in best_of_each(ranked, kind, 2) if kind(config) not in listed]
    return chosen


@dataclass(frozen=True)
class TiledLaunch(ABC, Generic[P]):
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
    def _launch(self, problem: P, device: Device, config: Config) -> TiledLaunch[P]: ...

    def prune(self, problem: P, device: Device, config: Config) -> str | None:
        return self._launch(problem, device, config).misfit()

    def estimate_us(self, problem: P, device: Device, config: Config) -> float:
        return self._launch(problem, device, config).time_us()

    def _ranked(self, problem: P, device: Device, configs: Iterable[Config]) -> list[Config]:
        """Those that are not pruned, lowest estimate first."""
        launches = (self._launch(problem, device, config) for config in configs)
        return [each.config for each in sorted((it for it in launches if not it.misfit()), key=lambda it: it.time_us())]


class PipelineLaunch(TiledLaunch[P]):
    """A launch that runs tile/pipeline.h."""

    @property
    @abstractmethod
    def tiling(self) -> Tiling: ...

    @property
    @abstractmethod
    def tiles(self) -> int: ...

    @property
    @abstractmethod
    def rows(self) -> int:
        """Of the product, in one phase."""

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
    def buffer_bytes(self) -> int: ...

    @property
    @abstractmethod
    def strip_bytes(self) -> int: ...

    @property
    def splits(self) -> int:
        """How many blocks share a tile's depth."""
        return 1

    @property
    def held_registers(self) -> int:
        """What a wave holds while it multiplies, beside its tile and its loads."""
        return 0

    @property
    def queues(self) -> bool:
        """Whether the matrix cores read both operands from LDS, a stage behind the waves, which hold no fragments."""
        return False

    @property
    def delays(self) -> Delays:
        return Delays()

    @property
    def only_queues(self) -> bool:
        """Whether some waves do nothing else. They can hold a larger tile than those of any other pipeline."""
        return bool(self._loading_waves) and self.queues

    @cached_property
    def steps(self) -> TileSteps:
        return TileSteps(self.problem)

    @property
    def tile_channels(self) -> int:
        return self.config["tile_n"] // self.steps.halves

    @cached_property
    def pipeline(self) -> int:
        return self.config.get("pipeline", 0)

    @property
    def _loading_waves(self) -> int:
        return _LOADING_WAVES * (self.pipeline >= Pipeline.LOADING_WAVES)

    @cached_property
    def threads(self) -> int:
        return self.tiling.threads + self._loading_waves * self.device.target.wave_size

    @cached_property
    def loading_threads(self) -> int:
        return self.threads - self.tiling.threads or self.threads

    @property
    def buffers(self) -> int:
        return self.config["stages"] + (self.pipeline == Pipeline.DIRECT_LOADS)

    @property
    def _strips_at(self) -> int:
        """The writer's strips leave alone the buffers that the next tile's loads use meanwhile."""
        return self.pipeline and (self.buffers - (not self._loading_waves)) * self.buffer_bytes

    @property
    def _used_buffers(self) -> int:
        return min(self.buffers, self.stages)

    @property
    def _pipeline_bytes(self) -> int:
        return max(self._used_buffers * self.buffer_bytes, self._strips_at + self.strip_bytes)

    @cached_property
    def lds_bytes(self) -> int:
        return self._pipeline_bytes + self.steps.lds_bytes(self.tiling)

    @cached_property
    def registers(self) -> int:
        if self.only_queues:
            return max(self.tiling.writing_registers(self.problem.operands), self.load_registers) + _SPARE_REGISTERS
        multiplying = self.tiling.registers + self.held_registers
        if not self.pipeline:
            return multiplying + self.load_registers
        # The next tile's loads hold their registers while the sums are written.
        own = max(multiplying, self.tiling.writing_registers(self.problem.operands)) + _PERSISTENT_REGISTERS
        return max(own, self.load_registers + BASE_REGISTERS) if self._loading_waves else own + self.load_registers

    @cached_property
    def resident(self) -> int:
        return resident_blocks(self.device.target, self.threads, self.registers, self.lds_bytes, _MOST_WAVES)

    @property
    def blocks(self) -> int:
        """For each split."""
        room = self.device.compute_units * self.resident
        return min(self.tiles, max(1, room // self.splits)) if self.pipeline else self.tiles

    def pipeline_params(self, group_channels: int, reach: int) -> dict[str, BuildValue]:
        """A group has that many channels of x, and no offset in a tensor passes `reach`."""
        return {
            **self.tiling.build_params,
            **self.steps.build_params(self.tiling, self._pipeline_bytes, group_channels),
            "T": self.tiling.dtype,
            "INDEX": index_type(reach),
            "BUFFERED": is_buffered(self.device.target, reach * self.tiling.dtype.size),
            "STAGES": self.buffers,
            "DIES": self.device.dies if self.config.get("by_die") else 1,
            "RESIDENT": self.resident,
            "PERSISTENT_TILES": self.tiles if self.pipeline else 0,
            "LOADING_WAVES": self._loading_waves,
            "DIRECT_LOADS": self.pipeline == Pipeline.DIRECT_LOADS,
            "STRIPS_AT": self._strips_at // self.tiling.dtype.size,
        }

    def misfit(self) -> str | None:
        if self._loading_waves and self.buffers < 2:
            return "loading waves need a buffer of their own"
        tiling, target = self.tiling, self.device.target
        if tiling.tile_m % (FRAGMENT * tiling.waves_m) or tiling.tile_n % (FRAGMENT * tiling.waves_n):
            return "a wave's share of the tile is not whole fragments"
        if reason := self.steps.misfit(tiling, self.rows, bool(self._loading_waves)):
            return reason
        if self.lds_bytes > target.lds_bytes:
            return f"it needs {self.lds_bytes} bytes of LDS, and a block may have {target.lds_bytes}"
        # HF_MATRIX_KERNEL leaves a thread 256 registers at most.
        limit = min(target.registers_per_thread, target.registers_per_cu // self.threads, 256)
        limit -= 0 if target.has(Feature.ASYNC_COPY) else _SPARE_REGISTERS
        if self.registers > limit:
            return f"it needs about {self.registers} registers, and a thread may have {limit}"
        if self.pipeline == Pipeline.ALL_WAVES_LOAD and self.blocks == self.tiles:
            return "no block would have a second tile"
        return self._with_one_tile().misfit() if self.pipeline and not self.only_queues else None

    def _with_one_tile(self) -> PipelineLaunch[P]:
        return replace(self, config={**self.config, "pipeline": 0})

    def main_us(self, cost: float = 1) -> float:
        """The time without the helpers that pack and add up. `cost` is a factor on the blocks' own time.

        A persistent block won a third of the problems on an H100, but the model cannot tell which. So it is never
        expected to beat the same config without, unless its waves only queue products.
        """
        cycles = self._cycles()
        if self.only_queues:
            cycles *= _QUEUING_COST
        elif self.pipeline:
            cycles = max(cycles, self._with_one_tile()._cycles()) * _UNPROVEN_COST
        main_us = overlapped_us(self.device, cost * roofline.cycles_us(self.device, cycles), self.problem.moved_bytes)
        return main_us + (
            helper_us(self.device, self.tiles * self.tiling.tile_n * MOMENTS_BYTES) if self.steps.statistics else 0
        )

    def _cycles(self) -> float:
        tiling, load, chip, stages = self.tiling, self.load, self.device.target.chip, self.stages / self.splits
        # A stage that still runs keeps its buffer from the loading waves.
        queued = 0.5 if self.only_queues else bool(self._loading_waves) and tiling.grouped
        ahead = 1 if load.gathered_elements or self.steps.loads else max(1, self.buffers - 1 - queued)
        busy = tiling.busy_cycles(load) + load.x_elements * self.steps.load_instructions / chip.vector_macs_per_cycle
        writing = tiling.layers * tiling.tile_m * tiling.tile_n * tiling.dtype.size / _STORE_BYTES_PER_CYCLE
        delays, loaded = self.delays, load.copied_bytes + load.gathered_elements * tiling.dtype.size
        latency = (chip.latency_cycles * delays.latency + loaded / chip.load_bytes_per_cycle) / ahead
        barriers = 2 if self.buffers == 1 else 1
        stage_cycles = max(busy + barriers * _BARRIER_CYCLES, latency)
        alone = delays.start_cycles + stages * stage_cycles + delays.writing * writing

        def together(count: int) -> float:
            shared = count * (stages * busy + writing)
            return max(alone, shared) + min(alone, shared) / (6 * count) if count else 0

        rounds, rest = divmod(ceil_div(self.tiles * self.splits, self.device.compute_units), self.resident)
        cycles = rounds * together(self.resident) + together(rest)
        if Feature.ASYNC_COPY not in chip.features:
            cycles += stages * barriers * _BARRIER_CYCLES
            cycles *= _LONE_WAVE_COST if self.resident * (tiling.waves + self._loading_waves) < 2 * SIMDS_PER_CU else 1
            cycles *= 1 + _CONFLICT_STALL * (load.first_conflicts - 1) if stages > 1 else 1
            cycles *= _UNPROVEN_COST if self.config.get("by_die") == 0 else 1
        return cycles


class PipelineSolver(TiledSolver[P]):
    takes_fused = True
    steps = TILE_STEPS

    @abstractmethod
    def _launch(self, problem: P, device: Device, config: Config) -> PipelineLaunch[P]: ...

    def accepts(self, problem: P, device: Device, config: Config) -> bool:
        """A config that names no pipeline, as an earlier release stored it, has the first."""
        is_older = "pipeline" not in config and super().accepts(problem, device, {**config, "pipeline": 0})
        return is_older or super().accepts(problem, device, config)

    def _listed(self, problem: P, device: Device, configs: Iterable[Config], *trades: Trade) -> list[Config]:
        """A short list: the best tiles, both sides of each trade, and each persistent pipeline.

        Only a measurement on an AMD GPU can settle one buffer or two, one block on a compute unit or more, and the
        order of the blocks.
        """
        configs = list(configs)
        ranked, has_async_copy = self._ranked(problem, device, configs), device.target.has(Feature.ASYNC_COPY)
        chosen = best_of_each(ranked, itemgetter("tile_m", "tile_n", "waves"), 4 if has_async_copy else 3)
        if has_async_copy:
            chosen += [each for each in self._variants(ranked) if each not in chosen]
        else:
            sides = (lambda each: each["stages"] > 1, lambda each: self._launch(problem, device, each).resident > 1)
            chosen = with_both_kinds(ranked, chosen, *sides)
            chosen += [{**config, "by_die": 0} for config in chosen[:1] if config.get("by_die")]
        return with_both_kinds(ranked, chosen, *trades) + self._persistent(problem, device, configs, ranked)

    @abstractmethod
    def _variants(self, ranked: list[Config]) -> list[Config]:
        """What a short list adds to its best tiles where loads are asynchronous."""

    def _persistent(self, problem: P, device: Device, configs: list[Config], ranked: list[Config]) -> list[Config]:
        """For a short list: the best config with each persistent pipeline. On the cpu nothing overlaps, so none.

        Waves that only queue can hold tiles that fit no other pipeline, so all `configs` are weighed for them. The best
        large tile and the best smaller one are both listed, if both come close to the first of `ranked`.
        """
        space = self.space(problem, device)
        kinds = {"pipeline": space.get("pipeline", ())[1:] if device.is_gpu else (), "stages": space["stages"]}
        varied = ({**config, **kind} for config in ranked[:_MOST_VARIED] for kind in points(kinds))
        bests = best_of_each(self._ranked(problem, device, varied), lambda config: config["pipeline"], len(Pipeline))
        estimate_us = partial(self.estimate_us, problem, device)
        if kinds["pipeline"] and device.target.has_group_product:
            loaded = ({**each, "pipeline": Pipeline.LOADING_WAVES.value} for each in configs if each["stages"] > 3)
            queuing = (each for each in loaded if self._launch(problem, device, each).only_queues)
            if sizes := best_of_each(self._ranked(problem, device, queuing), _is_large, 2):
                bests = [each for each in bests if each["pipeline"] != Pipeline.LOADING_WAVES] + sizes[:1]
                bests += [each for each in sizes[1:] if estimate_us(each) <= _CLOSE * estimate_us(ranked[0])]
        return [config for config in bests if estimate_us(config) <= _WORTH_TRYING * estimate_us(ranked[0])]


def _is_large(config: Config) -> bool:
    return config["tile_m"] * config["tile_n"] > 128 * 128
