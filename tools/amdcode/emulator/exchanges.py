"""Instructions in which a lane reads another lane's register."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from amdcode.emulator.errors import NotEmulatedError
from amdcode.emulator.translator import Translator
from amdcode.emulator.wave import Wave
from amdcode.listing import Instruction, registers

_FIRST_VECTOR_SOURCE = 256
_SOURCE_FIELD = 0x1FF
_SIGN = np.uint32(2**31)


def backward_permute(wave: Wave, instruction: Instruction) -> None:
    result, address, source = instruction.operands
    lanes = (wave.read(address) + instruction.number("offset")) // 4 % wave.size
    wave.write(result, np.where(wave.active, wave.read(source), 0)[lanes])


def with_dpp(instruction: Instruction, raw: bytes, translator: Translator, wave_size: int) -> Callable[[Wave], None]:
    """DPP lets any vector instruction take its first source from another lane. Its last word says from which.

    The moved values are put in a register that the instruction does not name, and its plain form runs on that.
    """
    control = int.from_bytes(raw[-4:], "little")
    is_dpp8 = "dpp8" in instruction.flags
    negates, takes_size, other_modifiers = (
        (0, 0, 0) if is_dpp8 else (control >> 20 & 1, control >> 21 & 1, control >> 22 & 3)
    )
    if other_modifiers or "fi" in instruction.flags or "16" in instruction.name or "cmp" in instruction.name:
        raise NotEmulatedError(instruction.text)
    lanes = np.arange(wave_size)
    sources = _dpp_sources(instruction.flags, lanes)
    enabled = (
        instruction.number("row_mask", 15) >> lanes // 16 & instruction.number("bank_mask", 15) >> lanes // 4 % 4 & 1
    ) > 0
    reads_zero = is_dpp8 or "bound_ctrl" in instruction.flags

    named = [each[1] for each in map(registers, re.findall(r"v\d+|v\[\d+:\d+\]", instruction.text)) if each]
    spare = next(number for number in range(128) if not any(number in numbers for numbers in named))
    shift = 0 if len(raw) == 8 else 32
    word = int.from_bytes(raw[:-4], "little") & ~(_SOURCE_FIELD << shift) | _FIRST_VECTOR_SOURCE + spare << shift
    plain = ctypes.create_string_buffer(word.to_bytes(len(raw) - 4, "little"), 32)
    function, buffers = translator.function(plain.raw[: len(raw) - 4])

    def run(wave: Wave) -> None:
        active, kept, after = wave.active, wave.v[spare].copy(), wave.pc.value
        is_valid = (sources >= 0) & active[sources]
        moved = np.where(is_valid, wave.v[control & 255, sources], np.uint32(0))
        wave.v[spare] = (moved & ~_SIGN if takes_size else moved) ^ _SIGN * np.uint32(negates)
        wave.active, wave.pc.value = active & enabled & (is_valid | reads_zero), ctypes.addressof(plain)
        wave.call(function, buffers)
        wave.active, wave.v[spare], wave.pc.value = active, kept, after

    return run


def _dpp_sources(flags: dict[str, str], lanes: NDArray[np.int64]) -> NDArray[np.int64]:
    """The lane that each lane reads, or -1 for none. A row is 16 lanes."""
    name, value = next((name, value) for name, value in flags.items() if re.match("quad_|row_|wave_|dpp8", name))
    numbers = np.array(re.findall(r"\d+", value) or [0], np.int64)
    count, in_row, row_start = int(numbers[0]), lanes % 16, lanes // 16 * 16
    match name:
        case "quad_perm" | "dpp8":
            return lanes - lanes % len(numbers) + numbers[lanes % len(numbers)]
        case "row_shl":
            return np.where(in_row + count < 16, lanes + count, -1)
        case "row_shr":
            return np.where(in_row >= count, lanes - count, -1)
        case "row_ror":
            return row_start + (in_row - count) % 16
        case "row_mirror" | "row_half_mirror" | "row_xmask":
            return lanes ^ {"row_mirror": 15, "row_half_mirror": 7}.get(name, count)
        case "row_share" | "row_newbcast":
            return row_start + count
        case "row_bcast":
            return row_start - 1 if count == 15 else np.where(lanes >= 32, 31, -1)
    raise NotEmulatedError(f"DPP's {name}")
