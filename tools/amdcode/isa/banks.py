"""The cycles that LDS takes to serve a wave, from its lanes' addresses and AMD's published lane groups.

Those are CDNA's. A wave of RDNA is assumed to be served like the first half of one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from amdcode.isa.addresses import lds_addresses
from amdcode.listing import Category, Instruction
from hipfind.kernels.device import Target
from hipfind.solvers.plan import ceil_div


class LdsCycles(NamedTuple):
    taken: int
    conflict_free: int


def lds_cycles(whole: Sequence[Instruction], part: Sequence[Instruction], target: Target) -> LdsCycles | None:
    """Over the LDS accesses of a part of a kernel. None if it has none, or if an address cannot be told."""
    accesses = [each for each in part if each.category in (Category.LDS_READ, Category.LDS_WRITE)]
    addresses = lds_addresses(whole) if accesses else {}
    if not accesses or any(each not in addresses for each in accesses):
        return None
    taken = conflict_free = 0
    for each in accesses:
        is_single_read = each.category is Category.LDS_READ and len(each.offsets) == 1
        banks = target.chip.lds_banks if is_single_read else 32  # gfx950 has 64, but only for these
        for offset in each.offsets:
            for group in (lanes for lanes in _lane_groups(each, banks) if lanes[0] < target.wave_size):
                firsts = (addresses[each][group] + offset) % 2**32 // 4
                words = {first + word for first in firsts.tolist() for word in range(ceil_div(each.piece_bytes, 4))}
                taken += max(Counter(word % banks for word in words).values())
                conflict_free += 1
    return LdsCycles(taken, conflict_free)


def _lane_groups(access: Instruction, banks: int) -> list[list[int]]:
    """The lanes that are served in one cycle where no two of them need different words of one bank."""
    if access.category is Category.LDS_READ and access.piece_bytes > 8:
        quads = [(0, 5), (1, 4), (2, 7), (3, 6)] if banks == 32 else [(0, 3, 5, 6), (1, 2, 4, 7)]
        return [[half + 4 * quad + i for quad in group for i in range(4)] for half in (0, 32) for group in quads]
    size = banks // (4 if access.piece_bytes > 8 else ceil_div(access.piece_bytes, 4))
    return [list(range(first, first + size)) for first in range(0, 64, size)]
