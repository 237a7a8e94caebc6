"""A loaded code object, which decides for each instruction who executes it, and runs waves."""

from __future__ import annotations

import io
import re
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import numpy as np
from elftools.elf.elffile import ELFFile

from amdcode.emulator import accesses, arithmetic, exchanges, matrix
from amdcode.emulator.errors import KernelFaultError, NotEmulatedError
from amdcode.emulator.translator import translator_for
from amdcode.emulator.wave import PC, Memory, Wave
from amdcode.listing import Instruction, disassemble, instructions
from hipfind.kernels.device import Target
from hipfind.kernels.resources import amd_metadata

_MOST_INSTRUCTIONS = 5_000_000
"""Of one wave between two barriers."""
_WITHOUT_EFFECT = re.compile(
    r"s_(nop|wait|delay_alu|clause|sendmsg|setprio|set_inst_pre|inst_pre|sleep|barrier_signal|dcache)"
    r"|buffer_(gl\d_inv|inv|wb)|global_(inv|wb)"
)
_PLAIN_ACCESS = r"(load|store|read|write)(?!.*_(tr|lds|addtid|format)).*"
_WMMA_ADDEND_SHIFT = 50


def _get_pc(wave: Wave, instruction: Instruction) -> None:
    wave.words(instruction.operands[0])[:] = wave.s[PC : PC + 2]


_OWN: dict[str, Callable[[Wave, Instruction], None]] = {
    "s_getpc_b64": _get_pc,
    "v_mad_f32": arithmetic.multiply_add,
    "ds_bpermute_b32": exchanges.backward_permute,
    "(global|flat)_atomic_.*": accesses.atomic,
    f"(global|flat)_{_PLAIN_ACCESS}": accesses.global_access,
    f"buffer_{_PLAIN_ACCESS}": accesses.buffer_access,
    f"ds_({_PLAIN_ACCESS}|read_b64_tr_b16)": accesses.lds_access,
}


class Stop(Enum):
    BARRIER = auto()
    END = auto()


Action = Callable[[Wave], Stop | None]
"""Executes the instruction at a wave's `pc`, and moves `pc` on."""


class CodeObject:
    def __init__(self, code: bytes, target: Target, memory: Memory) -> None:
        elf: Any = ELFFile(io.BytesIO(code))
        if any(section.num_relocations() for section in elf.iter_sections("SHT_RELA")):
            raise NotEmulatedError("the code object has relocations")
        segments = list(elf.iter_segments("PT_LOAD"))
        size_bytes = max(each["p_vaddr"] + each["p_memsz"] for each in segments)
        self.base = memory.allocate(size_bytes)
        self.image = memory.view(self.base, size_bytes)
        for each in segments:
            self.image[each["p_vaddr"] :][: each["p_filesz"]] = np.frombuffer(each.data(), np.uint8)
        self.symbols = {each.name: each["st_value"] for each in elf.get_section_by_name(".dynsym").iter_symbols()}
        self.kernels = amd_metadata(code)
        self._target = target
        self._instructions = {self.base + each.address: each for each in instructions(disassemble(code))}
        self._actions: dict[int, Action] = {}

    @property
    def executed(self) -> set[str]:
        """The mnemonics that some wave has reached."""
        return {self._instructions[address].name for address in self._actions}

    def run(self, wave: Wave) -> Stop:
        actions, pc = self._actions, wave.pc
        for _ in range(_MOST_INSTRUCTIONS):
            if (action := actions.get(pc.value)) is None:
                action = actions[pc.value] = self._action(self._instructions[pc.value])
            if stop := action(wave):
                return stop
        raise KernelFaultError("a wave does not end")

    def _action(self, instruction: Instruction) -> Action:
        try:
            effect = self._own_effect(instruction)
            if effect is None:
                return self._translated(instruction)
        except NotEmulatedError as error:
            raise NotEmulatedError(f"{instruction.name}: {error}") from None

        def action(wave: Wave) -> Stop | None:
            wave.pc.value += instruction.size_bytes
            return effect(wave)

        return action

    def _own_effect(self, instruction: Instruction) -> Callable[[Wave], Stop | None] | None:
        name, target = instruction.name, self._target
        if name in ("s_endpgm", "s_barrier", "s_barrier_wait"):
            return lambda wave: Stop.END if name == "s_endpgm" else Stop.BARRIER
        if name == "s_waitcnt" and "vmcnt" in instruction.text:
            return lambda wave: accesses.wait(wave, instruction)
        if _WITHOUT_EFFECT.match(name):
            return lambda wave: None
        if ({"mul", "div"} if name.startswith("buffer_load") else {"mul", "div", "lds"}) & instruction.flags.keys():
            raise NotEmulatedError(f"tinygrad would ignore a modifier of {instruction.text}")
        if name.endswith("_dpp"):
            raw = self._raw(instruction).tobytes()
            return exchanges.with_dpp(instruction, raw, translator_for(target.arch), target.wave_size)
        if arithmetic.needs_low_registers(instruction, target.arch):
            raw = self._raw(instruction).tobytes()
            return arithmetic.on_low_registers(instruction, raw, translator_for(target.arch))
        if matrix.is_beyond_tinygrad(instruction, target.arch):
            return lambda wave: matrix.mfma(wave, instruction, target.arch)
        if own := next((own for pattern, own in _OWN.items() if re.fullmatch(pattern, name)), None):
            return lambda wave: own(wave, instruction)
        if name.startswith(("buffer_", "global_", "flat_")) or "_tr" in name.replace("_trunc", ""):
            raise NotEmulatedError("this kind of access")
        return None

    def _translated(self, instruction: Instruction) -> Action:
        raw = self._raw(instruction)
        starts_at_zero = instruction.name.startswith("v_wmma") and instruction.operands[-1] == "0"
        if starts_at_zero:  # tinygrad takes the constant for a register, so the cleared result stands in for it
            word = int.from_bytes(raw.tobytes(), "little")
            word = word & ~(0x1FF << _WMMA_ADDEND_SHIFT) | 256 + (word & 0xFF) << _WMMA_ADDEND_SHIFT
            raw.view(np.uint32)[:] = word % 2**32, word >> 32
        function, buffers = translator_for(self._target.arch).function(raw.tobytes())

        def from_zero(wave: Wave) -> None:
            wave.words(instruction.operands[0])[:] = 0
            wave.call(function, buffers)

        return from_zero if starts_at_zero else lambda wave: wave.call(function, buffers)

    def _raw(self, instruction: Instruction) -> np.typing.NDArray[np.uint8]:
        return self.image[instruction.address :][: instruction.size_bytes]
