"""What one launch's machine code says about its speed."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from amdcode.isa.banks import lds_cycles
from amdcode.isa.flow import flow
from amdcode.isa.waits import global_waits, lds_waits, serial_stores
from amdcode.listing import Category, Instruction, disassemble, instructions
from hipfind.kernels.chips import SIMDS_PER_CU, Chip
from hipfind.kernels.device import Target
from hipfind.kernels.resources import amd_metadata
from hipfind.solvers.plan import Step, round_up


@dataclass(frozen=True)
class Counts:
    """Unless a field says otherwise, it counts one pass of the hot loop with every guarded block taken.

    A kernel without a hot loop is counted whole, paths that exclude each other included.
    """

    is_loop: bool
    registers: int
    """Accumulators included."""
    accumulators: int
    scratch_bytes: int
    spilled_registers: int
    lds_bytes: int
    waves_per_simd: float
    """As many as the registers and the LDS allow."""
    categories: Counter[Category]
    names: Counter[str]
    access_bytes: dict[Category, Counter[int]]
    """For each category of memory access, how many there are of each size."""
    guarded_loads: int
    """Branches round a global load."""
    early_waits: int
    """Waits for a global load that no matrix instruction has followed. Without a loop: trips to memory in series."""
    cover: int | None
    """The fewest matrix instructions between a global load and the wait for it."""
    early_lds_waits: int
    bank_factor: float | None
    """LDS cycles over conflict-free cycles. None where an address cannot be told."""
    lds_cap: float | None
    """The share of the matrix peak that the LDS cycles leave possible."""
    whole_names: Counter[str]
    """Over the whole kernel, as are the next."""
    serial_stores: int | None
    """16-byte stores that wait for the one before. None off gfx9."""

    @property
    def is_matrix_loop(self) -> bool:
        return self.is_loop and self.categories[Category.MATRIX] > 0

    def anywhere(self, pattern: str) -> int:
        """How many instructions of the whole kernel have a mnemonic in which a regular expression is found."""
        return sum(count for name, count in self.whole_names.items() if re.search(pattern, name))


def count(step: Step, code: bytes, target: Target) -> Counts:
    metadata, is_gfx9 = amd_metadata(code)[step.kernel], target.arch.startswith("gfx9")
    whole, loop, _ = flow(instructions(disassemble(code, step.kernel)))
    part = loop or whole
    lds_bytes = step.lds_bytes + metadata[".group_segment_fixed_size"]
    cycles = lds_cycles(whole, part, target)
    matrix_cycles = sum(
        _matrix_cycles(each, target.chip) for each in part if each.category is Category.MATRIX and cycles
    )
    lds_units = 1 if is_gfx9 else 2  # each compute unit of a work-group processor has its own banks
    early_waits, cover = global_waits(part, bool(loop), counts_stores=is_gfx9)
    return Counts(
        is_loop=bool(loop),
        registers=metadata[".vgpr_count"],
        accumulators=metadata.get(".agpr_count", 0),
        scratch_bytes=metadata[".private_segment_fixed_size"],
        spilled_registers=metadata[".vgpr_spill_count"],
        lds_bytes=lds_bytes,
        waves_per_simd=_waves_per_simd(target, metadata[".vgpr_count"], lds_bytes, step.threads),
        categories=Counter(each.category for each in part),
        names=Counter(each.name for each in part),
        access_bytes={
            category: Counter(each.piece_bytes for each in part if each.category is category for _ in each.offsets)
            for category in (Category.LDS_READ, Category.LDS_WRITE, Category.LOAD, Category.STORE)
        },
        guarded_loads=_guarded_loads(part),
        early_waits=early_waits,
        cover=cover if loop else None,
        early_lds_waits=lds_waits(part, bool(loop)).early,
        bank_factor=cycles.taken / cycles.conflict_free if cycles else None,
        lds_cap=min(1.0, matrix_cycles * lds_units / cycles.taken) if cycles and matrix_cycles else None,
        whole_names=Counter(each.name for each in whole),
        serial_stores=serial_stores(whole) if is_gfx9 else None,
    )


def _waves_per_simd(target: Target, registers: int, lds_bytes: int, threads: int) -> float:
    """A SIMD's registers are handed out in granules, and a block's waves are resident together or not at all."""
    per_lane = target.registers_per_cu // (SIMDS_PER_CU * target.wave_size)
    granule, slots = per_lane // 64, target.chip.waves_per_cu // SIMDS_PER_CU
    waves = max(threads // target.wave_size, 1)
    by_registers = min(slots, per_lane // round_up(max(registers, 1), granule)) * SIMDS_PER_CU // waves
    return min(by_registers, target.lds_bytes_per_cu // max(lds_bytes, 1)) * waves / SIMDS_PER_CU


def _guarded_loads(part: Sequence[Instruction]) -> int:
    loads = [each.address for each in part if each.category is Category.LOAD]
    skipped = (range(each.address, each.branch_target or 0) for each in part if each.name == "s_cbranch_execz")
    return sum(any(load in span for load in loads) for span in skipped)


def _matrix_cycles(instruction: Instruction, chip: Chip) -> float:
    """What the instruction's multiply-adds cost a compute unit at the peak rate for their type."""
    shape = re.search(r"(\d+)x(\d+)x(\d+)_?(x?f32)?", instruction.name)
    assert shape
    rates = {"f32": chip.fp32_macs_per_cycle, "xf32": chip.half_macs_per_cycle / 2}
    return prod(map(int, shape.groups()[:3])) / rates.get(shape[4], chip.half_macs_per_cycle)
