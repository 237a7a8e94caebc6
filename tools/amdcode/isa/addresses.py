"""The LDS address of each lane, found by following the integer arithmetic for the first wave of the first block."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amdcode.listing import Category, Instruction, registers

Lanes = NDArray[np.int64]
_ZERO = np.zeros(64, np.int64)
_ONLY_COMPARING = ("s_cmp", "s_bitcmp", "v_cmpx")
_HALF_SHIFTS = {".l": 0, ".h": 16}
"""How RDNA 3 and later name a half of a register."""
_WITH_CARRY = re.compile(r"v_(add|sub)\w*_co_(ci_)?u32")


def _signed(value: Any, bits: Any = 32) -> Any:
    return (_low(value, bits) ^ 1 << bits - 1) - (1 << bits - 1)


def _low(value: Any, bits: Any) -> Any:
    return value & (1 << bits) - 1


def _lanes_below(mask: Lanes, first: int) -> Lanes:
    """For each lane, how many bits of a 32-lane mask that starts at lane `first` belong to lower lanes."""
    return np.array([_low(int(mask[lane]), max(lane - first, 0)).bit_count() for lane in range(64)])


_RULES: dict[str, Callable[..., Any]] = {
    r"mov_b32|accvgpr_\w+": lambda a: a,
    r"movk_i32": lambda a: _signed(a, 16),
    r"readfirstlane_b32": lambda a: _ZERO + a[0],
    r"mbcnt_lo_u32_b32": lambda a, b: _lanes_below(a, 0) + b,
    r"mbcnt_hi_u32_b32": lambda a, b: _lanes_below(a, 32) + b,
    r"bfrev_b32": lambda a: sum((a >> bit & 1) << 31 - bit for bit in range(32)),
    r"not_b32": lambda a: ~a,
    r"add_(co_|nc_)?[ui]\d\d": lambda a, b: a + b,
    r"sub_(co_|nc_)?[ui]\d\d": lambda a, b: a - b,
    r"subrev_(co_|nc_)?u\d\d": lambda a, b: b - a,
    r"and_b32": lambda a, b: a & b,
    r"andn2_b32|and_not1_b32": lambda a, b: a & ~b,
    r"or_b32": lambda a, b: a | b,
    r"xor_b32": lambda a, b: a ^ b,
    r"lshlrev_b(16|32)": lambda a, b: b << (a & 31),
    r"lshlrev_b64": lambda a, b: b << (a & 63),
    r"lshrrev_b32": lambda a, b: b >> (a & 31),
    r"lshrrev_b16": lambda a, b: _low(b, 16) >> (a & 15),
    r"ashrrev_i32": lambda a, b: _signed(b) >> (a & 31),
    r"ashrrev_i16": lambda a, b: _signed(b, 16) >> (a & 15),
    r"lshl_b32": lambda a, b: a << (b & 31),
    r"lshr_b32": lambda a, b: a >> (b & 31),
    r"ashr_i32": lambda a, b: _signed(a) >> (b & 31),
    r"mul_i32|mul_lo_u\d\d": lambda a, b: a * b,
    r"mul_u32_u24": lambda a, b: _low(a, 24) * _low(b, 24),
    r"mul_i32_i24": lambda a, b: _signed(a, 24) * _signed(b, 24),
    r"mul_hi_u32": lambda a, b: _low(a * b >> 32, 32),
    r"mul_hi_u32_u24": lambda a, b: _low(a, 24) * _low(b, 24) >> 32,
    r"mul_hi_i32": lambda a, b: _signed(a) * _signed(b) >> 32,
    r"min_u16": lambda a, b: np.minimum(_low(a, 16), _low(b, 16)),
    r"min_u32": np.minimum,
    r"max_u32": np.maximum,
    r"min_i32": lambda a, b: np.minimum(_signed(a), _signed(b)),
    r"max_i32": lambda a, b: np.maximum(_signed(a), _signed(b)),
    r"add3_u32": lambda a, b, c: a + b + c,
    r"or3_b32": lambda a, b, c: a | b | c,
    r"xor3_b32": lambda a, b, c: a ^ b ^ c,
    r"xad_u32": lambda a, b, c: (a ^ b) + c,
    r"and_or_b32": lambda a, b, c: a & b | c,
    r"lshl_or_b32": lambda a, b, c: a << (b & 31) | c,
    r"lshl_add_u32": lambda a, b, c: (a << (b & 31)) + c,
    r"add_lshl_u32": lambda a, b, c: a + b << (c & 31),
    r"mad_u32_u24": lambda a, b, c: _low(a, 24) * _low(b, 24) + c,
    r"mad_i32_i24": lambda a, b, c: _signed(a, 24) * _signed(b, 24) + c,
    r"mad_(legacy_)?u16|mad_(co_)?[ui]64_[ui]32": lambda a, b, c: a * b + c,
    r"bfe_u32": lambda a, b, c=None: _low(a >> (b & 31), b >> 16 & 127 if c is None else c & 31),
    r"bfe_i32": lambda a, b, c=None: _signed(a >> (b & 31), np.maximum(b >> 16 & 127 if c is None else c & 31, 1)),
    r"bfi_b32": lambda a, b, c: a & b | ~a & c,
    r"cndmask_b32": lambda a, b, c: np.where(c, b, a),
    r"addc_co_u32|add_co_ci_u32": lambda a, b, c: a + b + c,
    r"subb_co_u32|sub_co_ci_u32": lambda a, b, c: a - b - c,
    r"subbrev_co_u32": lambda a, b, c: b - a - c,
}
"""By mnemonic, less its `v_` or `s_`."""
_COMPARISONS = {"eq": np.equal, "ne": np.not_equal, "gt": np.greater, "lt": np.less}
"""A comparison's mask is kept as a 0 or 1 in each lane."""


def lds_addresses(whole: Sequence[Instruction]) -> dict[Instruction, Lanes]:
    """Before their constant offsets. An access whose address depends on loaded data is left out.

    An unknown scalar counts as 0, since it moves all lanes alike.
    """
    known: dict[str, Lanes] = {"v0": np.arange(64, dtype=np.int64)}
    addresses = {}
    for each in whole:
        if each.category in (Category.LDS_READ, Category.LDS_WRITE):
            address = _value(each.operands[each.category is Category.LDS_READ], known)
            if address is not None:
                addresses[each] = address
        if each.category in (Category.LDS_WRITE, Category.STORE) or each.name.startswith(_ONLY_COMPARING):
            continue
        if each.name.startswith("v_dual"):  # both halves read before either writes
            halves = [replace(each, text=text.replace("v_dual", "v")) for text in each.text.split(" :: ")]
            results = [_result(_with_mask(half), known) for half in halves]
            _record([_names(half.operands[0]) for half in halves], results, known)
        elif each.operands and (shift := _HALF_SHIFTS.get(each.operands[0][-2:])) is not None:
            name, value = each.operands[0][:-2], _result(each, known)
            other_half = known.get(name, _ZERO) & ~(0xFFFF << shift)
            _record([[name]], [None if value is None else other_half | _low(value, 16) << shift], known)
        elif written := each.operands and _names(each.operands[0]):
            results = [_result(each, known)]
            targets = [written]
            if _WITH_CARRY.match(each.name):
                results.append(_result(each, known, carry=True))
                targets.append(_names(each.operands[1]))
            _record(targets, results, known)
    return addresses


def _with_mask(half: Instruction) -> Instruction:
    """A dual instruction leaves out the mask of a selection."""
    return replace(half, text=f"{half.text}, vcc") if half.name == "v_cndmask_b32" else half


def _record(targets: Sequence[list[str]], results: Sequence[Lanes | None], known: dict[str, Lanes]) -> None:
    for names, result in zip(targets, results, strict=True):
        for name in names:
            known.pop(name, None)
        if result is not None and names:
            known[names[0]] = result


def _names(operand: str) -> list[str]:
    if named := registers(operand):
        return [f"{named[0]}{number}" for number in named[1]]
    return ["vcc"] if operand in ("vcc", "vcc_lo") else []


def _value(operand: str, known: dict[str, Lanes]) -> Lanes | None:
    if (shift := _HALF_SHIFTS.get(operand[-2:])) is not None:
        return _low(known[operand[:-2]] >> shift, 16) if operand[:-2] in known else None
    if names := _names(operand):
        return known.get(names[0], _ZERO if re.fullmatch(r"s\d+", operand) else None)
    if re.fullmatch(r"-?\d\.\d+", operand):  # the compiler takes any constant with the right bits
        return _ZERO + int(np.float32(operand).view(np.uint32))
    return _ZERO + _low(int(operand, 0), 32) if re.fullmatch(r"-?(0x[0-9a-f]+|\d+)", operand) else None


@cache
def _rule(stem: str) -> Callable[..., Any] | None:
    if found := re.fullmatch(rf"cmp_({'|'.join(_COMPARISONS)})_([ui])(16|32)", stem):
        compare, read, bits = _COMPARISONS[found[1]], _signed if found[2] == "i" else _low, int(found[3])
        return lambda a, b: compare(read(a, bits), read(b, bits)) * 1
    return next((rule for pattern, rule in _RULES.items() if re.fullmatch(pattern, stem)), None)


def _result(instruction: Instruction, known: dict[str, Lanes], carry: bool = False) -> Lanes | None:
    """The low word of what an instruction writes, or the carry of a sum, or None where that cannot be told."""
    stem, sources = re.sub(r"_(e32|e64|sdwa)$", "", instruction.name)[2:], instruction.operands[1:]
    if instruction.name.startswith("s_") and "_ci_" in stem:
        return None  # its carry is no operand
    if stem == "pk_mov_b32" and _names(sources[0]):  # its low word is one half of the first pair
        stem, sources = "mov_b32", [_names(sources[0])[int(instruction.flags.get("op_sel", "[0")[1])]]
    elif stem in ("addk_i32", "mulk_i32"):
        stem, sources = stem.replace("k", ""), [instruction.operands[0], str(_signed(int(sources[0], 0), 16))]
    elif re.match(r"mad_(co_)?[ui]64", stem) or _WITH_CARRY.match(instruction.name):
        sources = sources[1:]  # the first is the carry that it writes
    values = [value for source in sources if (value := _value(source, known)) is not None]
    if len(values) < len(sources) or instruction.flags.get("dst_sel", "DWORD") != "DWORD":
        return None
    for which, part, place in re.findall(r"src(\d)_sel:(BYTE|WORD)_(\d)", instruction.text):
        bits = 8 if part == "BYTE" else 16
        values[int(which)] = _low(values[int(which)] >> bits * int(place), bits)
    if stem.startswith("bitop3"):
        result = _truth_table(instruction.number("bitop3"), values)
    elif rule := _rule(stem):
        result = rule(*values)
    else:
        return None
    if carry:
        return np.asarray(result >> 32 & 1)
    return np.asarray(_low(result, 16 if stem.endswith("16") else 32))


def _truth_table(table: int, values: list[Lanes]) -> Lanes:
    result = _ZERO
    for row in range(8):
        if table >> row & 1:
            a, b, c = (value if row >> 2 - place & 1 else ~value for place, value in enumerate(values))
            result = result | a & b & c
    return result
