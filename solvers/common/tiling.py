"""What the kernels built on `kernels/src/tile` share on the host: a block's tile, its resources and a time model."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from hipfind.kernels.chips import SIMDS_PER_CU, Feature
from hipfind.kernels.device import Device, Matrix, Target
from hipfind.kernels.dtypes import DType
from hipfind.solvers import roofline
from hipfind.solvers.plan import ACCESS_BYTES, ceil_div, round_up
from hipfind.solvers.solver import Config, Space

FRAGMENT = 16
_MATHS = ("AsGiven", "InTf32", "InTf32Parts", "Widened")
"""The `Math` of platform/matrix.h."""

# The model's own terms, in cycles or per cycle of one compute unit. They were fitted to trials on an H100, and only
# order candidates. The rates that differ between architectures are in `Target.chip`.
_STORE_BYTES_PER_CYCLE = 16
_GATHERS_PER_CYCLE = 16
_GROUP_SPEED_UP = 1.65
_PARTS_RATE = 0.15
_BARRIER_CYCLES = 20
_START_CYCLES = 1430
_SPARE_REGISTERS = 8
"""AMD's compilers spill a few registers of a tile that is counted to fill the file exactly."""
_LONE_WAVE_COST = 1.6
"""Where data passes through registers, a SIMD with one wave idles at each barrier and each write to LDS. A guess."""
_CONFLICT_STALL = 0.15
"""In a loop with two waves on a SIMD, a bank conflict also delays the products that wait for the read. A guess."""
_PLAIN_ORDER_COST = 1.02
"""Of blocks in their plain order, on a GPU of several dies. Only a measurement can tell, so it just breaks the tie."""


def on_cores(target: Target, dtype: DType, tf32: bool = False) -> bool:
    """Whether the matrix cores multiply this type, given whether the problem allows TF32."""
    if dtype.size == 2:
        return target.matrix != Matrix.NONE
    return target.has(Feature.MATRIX_FP32) or (tf32 and target.has(Feature.MATRIX_TF32))


def flushes(target: Target, dtype: DType) -> bool:
    """Whether the matrix instruction for this type reads its smallest values as zero."""
    return dtype == DType.FP16 and target.has(Feature.FLUSHING_FP16)


def step_granules(target: Target) -> int:
    """How many 16-byte pieces deep a fragment of the matrix cores is."""
    return 4 if target.matrix == Matrix.MFMA else 2


def pipeline_space(device: Device, deepest: int) -> Space:
    """The buffers in LDS and, where there are several dies, whether each die takes one range of the tiles.

    Without asynchronous copies one more stage waits in registers, so a single buffer works too.
    """
    stages = tuple(range(2, deepest + 1)) if device.target.has(Feature.ASYNC_COPY) else (1, 2)
    return {"stages": stages, "by_die": (0, 1)} if device.dies > 1 else {"stages": stages}


def usual_order(device: Device) -> Space:
    """The part of `pipeline_space` with the order of blocks that is tried first."""
    return {"by_die": (1,)} if device.dies > 1 else {}


def pipeline_params(device: Device, config: Config) -> dict[str, int]:
    return {"STAGES": config["stages"], "DIES": device.dies if config.get("by_die") else 1}


def with_other_sides(ranked: list[Config], chosen: list[Config], resident: Callable[[Config], int]) -> list[Config]:
    """Adds to a short list the other side of each trade that only a measurement on an AMD GPU can settle.

    Those are one buffer or two, one block on a compute unit or more, and the order of the blocks.
    """
    chosen = with_both_kinds(ranked, chosen, (lambda config: config["stages"] > 1, lambda config: resident(config) > 1))
    return chosen + [{**config, "by_die": 0} for config in chosen[:1] if config.get("by_die")]


def with_both_kinds(
    ranked: list[Config], chosen: list[Config], splits: Iterable[Callable[[Config], Hashable]]
) -> list[Config]:
    """Each split sorts configs into two kinds. This adds the best of a kind that the short list lacks."""
    for kind in splits:
        listed = {kind(config) for config in chosen}
        chosen = chosen + [config for config in best_of_each(ranked, kind, 2) if kind(config) not in listed]
    return chosen


def line_tiles(lines: int, sizes: Iterable[int]) -> tuple[int, ...]:
    """Those of the tile sizes that cover so many lines without much more waste than the best of them."""
    padded = {size: round_up(lines, size) for size in sizes}
    return tuple(size for size, total in padded.items() if total <= 1.34 * min(padded.values()))


def usual_tilings(space: Space, lines: int, tiles_m: tuple[int, ...]) -> Iterator[Space]:
    """Parts of a space with the tilings that mostly win: wide tiles that waste few of so many lines."""
    tile_n = min(space["tile_n"], key=lambda size: round_up(lines, size) * (1 + 32 / min(size, 128)) + size / 1024)
    for tile_m in [size for size in tiles_m if size in space["tile_m"]] or space["tile_m"][:1]:
        waves = 8 if tile_m >= 128 and tile_m * tile_n >= 128 * 128 else 4
        yield {**space, "tile_m": (tile_m,), "tile_n": (tile_n,), "waves": (waves,), "waves_n": (1,)}


@dataclass(frozen=True)
class StageLoad:
    """What one block does for one stage of its pipeline."""

    depth: int
    copied_bytes: int
    gathered_elements: int
    address_cycles: int = 0
    """For each wave, where the shape is not compiled in."""
    first_reads: float = 1.0
    """The share of the first operand's fragments that are read from LDS, and not kept from the step before."""
    first_conflicts: float = 1.0
    """LDS cycles to read the first operand, over those with no bank conflict."""


@dataclass(frozen=True)
class Tiling:
    """A block's `tile_m` x `tile_n` sums, in `layers` sets, dealt out to its waves."""

    target: Target
    dtype: DType
    tile_m: int
    tile_n: int
    waves: int
    waves_n: int
    layers: int = 1
    tf32: bool = False
    """Whether the problem allows TF32."""
    second_line_major: bool = False
    in_parts: bool = False
    """With `tf32`: whether each float is two TF32 parts, which takes three products and is as accurate as fp32."""
    gradient: bool = False
    """Whether an operand is a gradient, whose smallest values matter."""

    @classmethod
    def of(cls, target: Target, dtype: DType, config: Config, layers: int = 1, **options: bool) -> Tiling:
        sizes = (config["tile_m"], config["tile_n"], config["waves"], config["waves_n"])
        return cls(target, dtype, *sizes, layers, **options)

    @cached_property
    def on_cores(self) -> bool:
        return on_cores(self.target, self.dtype, self.tf32)

    @property
    def _in_tf32(self) -> bool:
        return self.tf32 and self.target.has(Feature.MATRIX_TF32)

    @property
    def _widens(self) -> bool:
        """Whether fp16 values are multiplied as floats."""
        return self.gradient and flushes(self.target, self.dtype)

    @property
    def _macs_per_cycle(self) -> float:
        chip = self.target.chip
        if not self.on_cores:
            has_dots = self.dtype == DType.FP16 and self.target.has(Feature.DOT_FP16)
            return 0.86 * (chip.half_macs_per_cycle if has_dots else chip.vector_macs_per_cycle)
        if self._widens or (self.dtype.size == 4 and not self._in_tf32):
            return chip.fp32_macs_per_cycle
        if self.in_parts:
            return chip.half_macs_per_cycle * _PARTS_RATE
        return chip.half_macs_per_cycle * 2 / self.dtype.size * (_GROUP_SPEED_UP if self.grouped else 1)

    @property
    def waves_m(self) -> int:
        return self.waves // self.waves_n

    @property
    def wave_m(self) -> int:
        return self.tile_m // self.waves_m

    @property
    def wave_n(self) -> int:
        return self.tile_n // self.waves_n

    @property
    def threads(self) -> int:
        return self.waves * self.target.wave_size

    @cached_property
    def grouped(self) -> bool:
        takes_type = self.dtype.size == 2 or (self._in_tf32 and not self.second_line_major and not self.in_parts)
        return self.target.has_group_product and takes_type and self.waves_m % 4 == 0

    @property
    def build_params(self) -> dict[str, int]:
        sizes = {"TILE_M": self.tile_m, "TILE_N": self.tile_n, "WAVES_M": self.waves_m, "WAVES_N": self.waves_n}
        math = (
            "Widened" if self._widens else "InTf32Parts" if self.in_parts else "InTf32" if self._in_tf32 else "AsGiven"
        )
        return {**sizes, "MATH": _MATHS.index(math)}

    @cached_property
    def registers(self) -> int:
        """Per thread, for the sums, the fragments of two steps and the addresses that any kernel needs."""
        sums = self.layers * self.wave_m * self.wave_n // self.target.wave_size
        rows, columns = self.wave_m // FRAGMENT, self.wave_n // FRAGMENT
        if not self.on_cores:
            return sums + 256 // self.target.wave_size * rows + 16 * min(columns, 2) + 32
        if self.target.matrix == Matrix.MFMA:  # it reads a whole step ahead
            return sums + 4 * (2 * rows + columns + 1) + 28 + self._widens * 8 * (rows + 1)
        if self.in_parts:
            return sums + 12 * rows + 16 + 40 + 28
        fragment = 8 if self.target.matrix == Matrix.WMMA_GFX11 else 4
        return sums + fragment * (2 * rows + (0 if self.grouped else min(columns, 4))) + 28

    def misfit(self, load_registers: int, lds_bytes: int) -> str | None:
        """Why the tile cannot work, given the registers and LDS that the kernel's loads take."""
        if self.tile_m % (FRAGMENT * self.waves_m) or self.tile_n % (FRAGMENT * self.waves_n):
            return "a wave's share of the tile is not whole fragments"
        if lds_bytes > self.target.lds_bytes:
            return f"it needs {lds_bytes} bytes of LDS, and a block may have {self.target.lds_bytes}"
        # HF_MATRIX_KERNEL leaves a thread 256 registers at most.
        limit = min(self.target.registers_per_thread, self.target.registers_per_cu // self.threads, 256)
        limit -= 0 if self.target.has(Feature.ASYNC_COPY) else _SPARE_REGISTERS
        if self.registers + load_registers > limit:
            return f"it needs about {self.registers + load_registers} registers, and a thread may have {limit}"
        return None

    def strip_bytes(self, along_first: bool, woven: int = 1) -> int:
        """The LDS that `write_sums` needs."""
        length = self.wave_m * woven if along_first else self.wave_n
        return self.waves * FRAGMENT * (length * self.dtype.size + ACCESS_BYTES)

    def resident(self, load_registers: int, lds_bytes: int) -> int:
        """How many blocks one compute unit holds."""
        registers = round_up(self.registers + load_registers, 8) * self.threads
        by_lds = self.target.lds_bytes_per_cu // (lds_bytes + self.target.chip.lds_overhead_bytes)
        return max(1, min(self.target.registers_per_cu // registers, by_lds, 32 // self.waves))

    def time_us(
        self, device: Device, blocks: int, resident: int, stages: float, config: Config, load: StageLoad
    ) -> float:
        """For blocks that each work through `stages` stages, in the pipeline that the config describes."""
        size, chip, ahead = self.dtype.size, self.target.chip, max(1, config["stages"] - 1)
        second_readers = self.waves_m / 4 if self.grouped else self.waves_m * (1 if self.on_cores else 2)
        loaded = load.copied_bytes + load.gathered_elements * size
        first_readers = self.waves_n * load.first_reads * load.first_conflicts
        read = (self.tile_m * first_readers + self.tile_n * second_readers) * load.depth * size
        busy = (
            self.tile_m * self.tile_n * load.depth / self._macs_per_cycle + (read + loaded) / chip.lds_bytes_per_cycle
        )
        busy += load.gathered_elements / _GATHERS_PER_CYCLE + self.waves * load.address_cycles
        writing = self.layers * self.tile_m * self.tile_n * size / _STORE_BYTES_PER_CYCLE
        latency = (chip.latency_cycles + loaded / chip.load_bytes_per_cycle) / (1 if load.gathered_elements else ahead)
        barriers = 2 if config["stages"] == 1 else 1
        alone = _START_CYCLES + stages * max(busy + barriers * _BARRIER_CYCLES, latency) + 0.5 * writing

        def together(count: int) -> float:
            shared = count * (stages * busy + writing)
            return max(alone, shared) + min(alone, shared) / (6 * count) if count else 0

        rounds, rest = divmod(ceil_div(blocks, device.compute_units), resident)
        cycles = rounds * together(resident) + together(rest)
        if Feature.ASYNC_COPY not in chip.features:
            cycles += stages * barriers * _BARRIER_CYCLES
            cycles *= _LONE_WAVE_COST if resident * self.waves < 2 * SIMDS_PER_CU else 1
            cycles *= 1 + _CONFLICT_STALL * (load.first_conflicts - 1) if stages > 1 else 1
            cycles *= _PLAIN_ORDER_COST if config.get("by_die") == 0 else 1
        return roofline.cycles_us(device, cycles)


def overlapped_us(device: Device, busy_us: float, moved_bytes: float) -> float:
    """One launch, whose work and memory traffic mostly hide each other."""
    memory_us = roofline.memory_us(device, moved_bytes)
    return roofline.LAUNCH_US + max(busy_us, memory_us) + 0.35 * min(busy_us, memory_us)


def helper_us(device: Device, moved_bytes: float) -> float:
    """A small launch before or after the main one. It is too short to fill the device."""
    return 2.2 * roofline.LAUNCH_US + 3.3 * roofline.memory_us(device, moved_bytes)


def best_of_each(ranked: Iterable[Config], kind: Callable[[Config], Hashable], count: int) -> list[Config]:
    """The first config of each kind, so that a short list does not stake everything on the model's favourite."""
    firsts: dict[Hashable, Config] = {}
    for config in ranked:
        firsts.setdefault(kind(config), config)
    return list(firsts.values())[:count]
