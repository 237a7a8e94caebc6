"""A block's tile in the kernels built on `kernels/src/tile`: its shape, its registers and its cycles."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from hipfind.kernels.chips import Feature
from hipfind.kernels.device import Device, Matrix, Target
from hipfind.kernels.dtypes import DType
from hipfind.solvers import roofline
from hipfind.solvers.plan import ACCESS_BYTES, index_type, round_up
from hipfind.solvers.solver import Config, Space
from hipfind.solvers.steps.problem import FusedProblem

FRAGMENT = 16
BASE_REGISTERS = 28
"""For the addresses that any kernel needs."""
_MATHS = ("AsGiven", "InTf32", "InTf32Parts", "Widened")
"""The `Math` of platform/matrix.h."""

# The model's own terms, in cycles or per cycle of one compute unit. They were fitted to trials on an H100, and only
# order candidates. The rates that differ between architectures are in `Target.chip`.
_GATHERS_PER_CYCLE = 16
_GROUP_SPEED_UP = 1.65
_PARTS_RATE = 0.15


def on_cores(target: Target, dtype: DType, tf32: bool = False) -> bool:
    """Whether the matrix cores multiply this type, given whether the problem allows TF32."""
    if dtype.size == 2:
        return target.matrix != Matrix.NONE
    return target.has(Feature.MATRIX_FP32) or (tf32 and target.has(Feature.MATRIX_TF32))


def has_groups(target: Target) -> bool:
    """Whether four waves can multiply as one, as on Hopper and on the cpu device that imitates it."""
    return target.has_group_product or target.has(Feature.TMA)


def flushes(target: Target, dtype: DType) -> bool:
    """Whether the matrix instruction for this type reads its smallest values as zero."""
    return dtype == DType.FP16 and target.has(Feature.FLUSHING_FP16)


def is_buffered(target: Target, reach_bytes: int) -> bool:
    """Whether tensors of that size are read through buffer descriptors, as in the platform's buffer.h."""
    return target.has(Feature.BUFFER_LOAD) and index_type(reach_bytes) == DType.INT32


def step_granules(target: Target) -> int:
    """How many 16-byte pieces deep a fragment of the matrix cores is."""
    return 4 if target.matrix == Matrix.MFMA else 2


def resident_blocks(target: Target, threads: int, registers: int, lds_bytes: int, most_waves: int) -> int:
    """How many blocks one compute unit holds."""
    by_registers = target.registers_per_cu // (threads * round_up(registers, 8))
    by_lds = target.lds_bytes_per_cu // (lds_bytes + target.chip.lds_overhead_bytes)
    return max(1, min(by_registers, by_lds, most_waves * target.wave_size // threads, target.chip.blocks_per_cu))


def tile_sizes(length: int, sizes: Iterable[int]) -> tuple[int, ...]:
    """Those of the sizes that cover a length without much more waste than the best of them."""
    padded = {size: round_up(length, size) for size in sizes}
    return tuple(size for size, total in padded.items() if total <= 1.34 * min(padded.values()))


def usual_tilings(space: Space, n: int, tiles_m: tuple[int, ...]) -> Iterator[Space]:
    """Parts of a space with the tilings that mostly win: wide tiles that waste little of the product's N."""
    tile_n = min(space["tile_n"], key=lambda size: round_up(n, size) * (1 + 32 / min(size, 128)) + size / 1024)
    for tile_m in [size for size in tiles_m if size in space["tile_m"]] or space["tile_m"][:1]:
        waves = 8 if tile_m >= 128 and tile_m * tile_n >= 128 * 128 else 4
        yield {**space, "tile_m": (tile_m,), "tile_n": (tile_n,), "waves": (waves,), "waves_n": (1,)}


@dataclass(frozen=True)
class StageLoad:
    """What one block does for one stage of its pipeline."""

    depth: int
    copied_bytes: int
    gathered_elements: int
    x_elements: int
    """Those that any load steps work on."""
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
    second_mn_major: bool = False
    in_parts: bool = False
    """With `tf32`: whether each float is two TF32 parts, which takes three products and is as accurate as fp32."""
    gradient: bool = False
    """Whether an operand is a gradient, whose smallest values matter."""

    @classmethod
    def of(
        cls,
        target: Target,
        problem: FusedProblem,
        config: Config,
        layers: int = 1,
        *,
        second_mn_major: bool = False,
        in_parts: bool = False,
    ) -> Tiling:
        sizes = (config["tile_m"], config["tile_n"], config["waves"], config["waves_n"])
        tf32, gradient = problem.math == "tf32" or in_parts, problem.direction != "forward"
        return cls(target, problem.dtype, *sizes, layers, tf32, second_mn_major, in_parts, gradient)

    @cached_property
    def on_cores(self) -> bool:
        return on_cores(self.target, self.dtype, self.tf32)

    @property
    def reads_mn_major(self) -> bool:
        """Whether an MN-major operand can stay so in LDS. Otherwise it is transposed in registers on its way there."""
        return self.target.has(Feature.TRANSPOSING_READ) or self.dtype.size > 2 or not self.on_cores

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
        takes_type = self.dtype.size == 2 or (self._in_tf32 and not self.second_mn_major and not self.in_parts)
        return has_groups(self.target) and takes_type and self.waves_m % 4 == 0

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
            return sums + 4 * (2 * rows + columns + 1) + BASE_REGISTERS + self._widens * 8 * (rows + 1)
        if self.in_parts:
            return sums + 12 * rows + 16 + 40 + BASE_REGISTERS
        fragment = 8 if self.target.matrix == Matrix.WMMA_GFX11 else 4
        return sums + fragment * (2 * rows + (0 if self.grouped else min(columns, 4))) + BASE_REGISTERS

    def writing_registers(self, operands: Container[str]) -> int:
        """Per thread, for the sums and for those of the epilogue's operands that the problem has."""
        sums = self.layers * self.wave_m * self.wave_n // self.target.wave_size
        vectors = 2 if "norm_scale" in operands else sum(name in operands for name in ("scale", "bias"))
        terms = vectors * self.wave_n * FRAGMENT // self.target.wave_size
        return sums + terms + ("residual" in operands) * min(32, sums) + BASE_REGISTERS

    def strip_bytes(self, along_first: bool, interleaved: int = 1) -> int:
        """The LDS that tile/writer.h needs."""
        length = self.wave_m * interleaved if along_first else self.wave_n
        return self.waves * FRAGMENT * (length * self.dtype.size + ACCESS_BYTES)

    def busy_cycles(self, load: StageLoad) -> float:
        """What one stage of one block takes of a compute unit."""
        size = self.dtype.size
        second_readers = self.waves_m / 4 if self.grouped else self.waves_m * (1 if self.on_cores else 2)
        first_readers = self.waves_n * load.first_reads * load.first_conflicts
        read = (self.tile_m * first_readers + self.tile_n * second_readers) * load.depth * size
        moving = (read + load.copied_bytes + load.gathered_elements * size) / self.target.chip.lds_bytes_per_cycle
        addressing = load.gathered_elements / _GATHERS_PER_CYCLE + self.waves * load.address_cycles
        return self.tile_m * self.tile_n * load.depth / self._macs_per_cycle + moving + addressing


def overlapped(first: float, second: float, exposed: float) -> float:
    """The time of two things that hide each other, but for that share of the shorter one."""
    return max(first, second) + exposed * min(first, second)


def overlapped_us(device: Device, busy_us: float, moved_bytes: float, exposed: float = 0.35) -> float:
    """One launch, with its work and its memory traffic."""
    return roofline.LAUNCH_US + overlapped(busy_us, roofline.memory_us(device, moved_bytes), exposed)


def helper_us(device: Device, moved_bytes: float) -> float:
    """A small launch before or after the main one. It is too short to fill the device."""
    return 2.2 * roofline.LAUNCH_US + 3.3 * roofline.memory_us(device, moved_bytes)


def best_of_each(ranked: Iterable[Config], kind: Callable[[Config], Hashable], count: int) -> list[Config]:
    """The first config of each kind, so that a short list does not stake everything on the model's favourite."""
    firsts: dict[Hashable, Config] = {}
    for config in ranked:
        firsts.setdefault(kind(config), config)
    return list(firsts.values())[:count]
