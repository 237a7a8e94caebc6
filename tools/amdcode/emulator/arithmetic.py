"""CDNA's vector arithmetic that tinygrad lacks or reads wrongly."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from amdcode.emulator.errors import NotEmulatedError
from amdcode.emulator.translator import Translator
from amdcode.emulator.wave import Wave
from amdcode.listing import Instruction

_LOW_REGISTERS = 128
# Where the short encodings have their registers' numbers. The first source is a vector register if its next bit is set.
_FIRST_SOURCE_SHIFT, _SECOND_SOURCE_SHIFT, _RESULT_SHIFT, _ENCODING_SHIFT = 0, 9, 17, 25
_SHIFTS_BY_ENCODING = {0x3F: (_RESULT_SHIFT,), 0x3E: (_SECOND_SOURCE_SHIFT,)}  # one source, and a comparison


def needs_low_registers(instruction: Instruction, arch: str) -> bool:
    """In a short 16-bit instruction, tinygrad takes v128 for the high half of v0, as it is only on RDNA."""
    is_short = arch.startswith("gfx9") and re.fullmatch(r"v_\w*16\w*_e32", instruction.name)
    return bool(is_short) and any(number >= _LOW_REGISTERS for number in _vector_registers(instruction))


def on_low_registers(instruction: Instruction, raw: bytes, translator: Translator) -> Callable[[Wave], None]:
    """Each high register changes places with one that the instruction does not name, while it runs on those."""
    named, word = _vector_registers(instruction), int.from_bytes(raw, "little")
    high = sorted(number for number in named if number >= _LOW_REGISTERS)
    spare = [number for number in range(_LOW_REGISTERS) if number not in named][: len(high)]
    shifts = _SHIFTS_BY_ENCODING.get(word >> _ENCODING_SHIFT & 0x7F, (_SECOND_SOURCE_SHIFT, _RESULT_SHIFT))
    for shift in (*shifts, _FIRST_SOURCE_SHIFT) if word & 0x100 else shifts:
        if (number := word >> shift & 0xFF) in high:
            word ^= (number ^ spare[high.index(number)]) << shift
    renamed = ctypes.create_string_buffer(word.to_bytes(len(raw), "little"), 32)
    function, buffers = translator.function(renamed.raw[: len(raw)])

    def run(wave: Wave) -> None:
        after, wave.pc.value = wave.pc.value, ctypes.addressof(renamed)
        wave.v[high + spare] = wave.v[spare + high]
        wave.call(function, buffers)
        wave.v[high + spare] = wave.v[spare + high]
        wave.pc.value = after

    return run


def _vector_registers(instruction: Instruction) -> set[int]:
    return {int(number) for number in re.findall(r"\bv(\d+)", instruction.text)}


def multiply_add(wave: Wave, instruction: Instruction) -> None:
    """gfx90a's, which rounds twice. Integer divisions use it."""
    if instruction.flags:
        raise NotEmulatedError(instruction.text)
    result, *sources = instruction.operands
    left, right, addend = (_flushed(_floats(wave, source)) for source in sources)
    with np.errstate(all="ignore"):
        wave.write(result, _flushed(_flushed(left * right) + addend).view(np.uint32))


def _floats(wave: Wave, operand: str) -> NDArray[np.float32]:
    """A register's value in each lane. It is negated if the operand starts with a minus."""
    values = np.broadcast_to(wave.words(operand.removeprefix("-"))[0], wave.size).view(np.float32)
    return -values if operand.startswith("-") else values


def _flushed(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """The instruction takes a subnormal number for 0."""
    return np.where(np.abs(values) < np.finfo(np.float32).tiny, np.copysign(np.float32(0), values), values)
