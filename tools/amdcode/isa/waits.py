"""How well a kernel hides the time that its memory accesses take."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from amdcode.listing import Category, Instruction


class Waits(NamedTuple):
    early: int
    """Waits for a read that no useful work has followed. Reads that are in flight together count once."""
    cover: int | None
    """The fewest useful instructions between a read and the wait for it."""


class _InFlight(NamedTuple):
    category: Category
    work_before: int
    position: int


def global_waits(part: Sequence[Instruction], is_loop: bool, counts_stores: bool) -> Waits:
    """`counts_stores` is for gfx9, where loads and stores share one counter."""
    return _waits(part, is_loop, (Category.LOAD, Category.STORE) if counts_stores else (Category.LOAD,), _global_left)


def lds_waits(part: Sequence[Instruction], is_loop: bool) -> Waits:
    return _waits(part, is_loop, (Category.LDS_READ, Category.LDS_WRITE, Category.LDS_SHUFFLE), _lds_left)


def serial_stores(part: Sequence[Instruction]) -> int:
    """How many 16-byte stores wait until the one before has landed, on gfx9. Narrower ones hold a few statistics."""

    def mark(each: Instruction) -> str:
        if each.category is Category.STORE:
            return "S" if each.piece_bytes == 16 else ""
        return "w" if _global_left(each) == 0 else ""

    return len(re.findall(r"(?<=S)w+S", "".join(map(mark, part))))


def _global_left(wait: Instruction) -> int | None:
    """How many global accesses an instruction leaves in flight. None if it does not wait for them."""
    if wait.name == "s_wait_loadcnt_dscnt":
        return int(wait.operands[0], 0) >> 8 & 63
    return _left(wait, "vmcnt", "s_wait_loadcnt")


def _lds_left(wait: Instruction) -> int | None:
    if wait.name == "s_wait_loadcnt_dscnt":
        return int(wait.operands[0], 0) & 63
    return _left(wait, "lgkmcnt", "s_wait_dscnt")


def _left(wait: Instruction, counter: str, gfx12_name: str) -> int | None:
    if found := re.search(rf"{counter}\((\d+)", wait.text):
        return int(found[1])
    return int(wait.operands[0], 0) if wait.name == gfx12_name else None


def _waits(
    part: Sequence[Instruction],
    is_loop: bool,
    counted: Collection[Category],
    left_by: Callable[[Instruction], int | None],
) -> Waits:
    """A loop is walked twice and judged on its second pass, which inherits what the first left in flight."""
    has_matrix = any(each.category is Category.MATRIX for each in part)
    useful = Category.MULTIPLY_ADD if is_loop and not has_matrix else Category.MATRIX
    in_flight: list[_InFlight] = []
    covers, work, early, last_early = [], 0, 0, -1
    for position, each in enumerate([*part, *part] if is_loop else part):
        work += each.category is useful
        if each.category in counted:
            in_flight.append(_InFlight(each.category, work, position))
        elif each.category is Category.WAIT and (left := left_by(each)) is not None and len(in_flight) > left:
            ended, in_flight = in_flight[: len(in_flight) - left], in_flight[len(in_flight) - left :]
            reads = [access for access in ended if access.category not in (Category.STORE, Category.LDS_WRITE)]
            if reads and (not is_loop or position >= len(part)):
                covers.append(work - reads[-1].work_before)
                if covers[-1] == 0 and reads[-1].position > last_early:
                    early, last_early = early + 1, position
    return Waits(early, min(covers, default=None))
