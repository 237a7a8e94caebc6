"""The MFMA instructions that tinygrad lacks or reads wrongly: fp16, TF32, older chips', and those on accumulators."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amdcode.emulator.errors import NotEmulatedError
from amdcode.emulator.wave import Wave
from amdcode.listing import Instruction
from hipfind.kernels.chips import Feature, chip_of
from hipfind.kernels.dtypes import DType

_MFMA = re.compile(r"v_mfma_f32_16x16x(\d+)_?(f16|bf16|f32|xf32)(_1k)?")
_TYPES = {"f16": DType.FP16, "bf16": DType.BF16, "f32": DType.FP32, "xf32": DType.FP32}
_LEAST_NORMAL_FP16 = 2.0**-14
_TF32_BITS = np.uint32(0xFFFFE000)


def is_beyond_tinygrad(instruction: Instruction, arch: str) -> bool:
    """tinygrad knows gfx942's and gfx950's opcodes, but reads a subnormal fp16 as 0 and an infinite one as finite."""
    return instruction.name.startswith("v_mfma") and (
        arch in ("gfx908", "gfx90a")
        or instruction.name.endswith(("_1k", "xf32", "_f16"))
        or any(operand.startswith("a") for operand in instruction.operands[1:3])
    )


def mfma(wave: Wave, instruction: Instruction, arch: str) -> None:
    """Lane `l` holds row `l % 16` of A and column `l % 16` of B, at a quarter of the depths that `l // 16` picks.

    Its four results are in that column, from row `4 * (l // 16)`.
    """
    if not (form := _MFMA.fullmatch(instruction.name)) or instruction.flags:
        raise NotEmulatedError(instruction.text)
    result, left, right, addend = instruction.operands

    def rows(operand: str) -> NDArray[Any]:
        words = np.ascontiguousarray(wave.words(operand).T)
        held = (words & _TF32_BITS if form[2] == "xf32" else words).view(_TYPES[form[2]].numpy).astype(np.float64)
        if form[2] == "f16" and chip_of(arch).features & Feature.FLUSHING_FP16:
            held[np.abs(held) < _LEAST_NORMAL_FP16] = 0
        return held.reshape(4, 16, -1).swapaxes(0, 1).reshape(16, int(form[1]))

    with np.errstate(all="ignore"):
        products = (rows(left) @ rows(right).T).reshape(4, 4, 16).swapaxes(0, 1).reshape(4, 64)
        sums = products + (wave.words(addend).view(np.float32) if addend[0] in "va" else float(addend))
        wave.words(result)[:] = sums.astype(np.float32).view(np.uint32)
