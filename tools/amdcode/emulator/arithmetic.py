"""gfx90a's multiply-add that rounds twice. Later chips lack it, and so does tinygrad. Integer divisions use it."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from amdcode.emulator.errors import NotEmulatedError
from amdcode.emulator.wave import Wave
from amdcode.listing import Instruction


def multiply_add(wave: Wave, instruction: Instruction) -> None:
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
