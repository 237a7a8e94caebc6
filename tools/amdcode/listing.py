"""A code object's disassembly, as a list of instructions."""

from __future__ import annotations

import re
import subprocess
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

from amdcode.building import llvm_tool

_LINE = re.compile(r"^\t(\S.*?)\s*// ([0-9A-F]+):((?: [0-9A-F]{8})+)", re.MULTILINE)
_REGISTERS = re.compile(r"([vsa])(?:(\d+)|\[(\d+):(\d+)\])")


class Category(Enum):
    """Each value matches the start of a mnemonic. An instruction is of the first category that matches."""

    MATRIX = r"v_(mfma|wmma)"
    ACCUMULATOR_MOVE = r"v_accvgpr"
    MULTIPLY_ADD = r"v_(pk_|dual_)?(fma|dot2)"
    OTHER_VECTOR = r"v_"
    LDS_SHUFFLE = r"ds_(bpermute|swizzle)"
    LDS_READ = r"ds_(read|load)"
    LDS_WRITE = r"ds_(write|store)"
    LOAD = r"(global|buffer|flat|scratch)_load"
    STORE = r"(global|buffer|flat|scratch)_(store|atomic)"
    WAIT = r"s_wait"
    BARRIER = r"s_barrier"
    OTHER = r""


@dataclass(frozen=True)
class Instruction:
    address: int
    size_bytes: int
    text: str

    @cached_property
    def name(self) -> str:
        return self.text.partition(" ")[0]

    @cached_property
    def category(self) -> Category:
        return next(category for category in Category if re.match(category.value, self.name))

    @cached_property
    def operands(self) -> list[str]:
        return [part.split()[0] for part in self.text.partition(" ")[2].split(", ") if part]

    @cached_property
    def flags(self) -> dict[str, str]:
        """What follows the last operand. `offset:16 glc` gives {"offset": "16", "glc": ""}."""
        words = self.text.partition(" ")[2].split(", ")[-1].split()[1:]
        return {name: value for name, _, value in (word.partition(":") for word in words)}

    def number(self, flag: str, default: int = 0) -> int:
        return int(self.flags[flag], 0) if flag in self.flags else default

    @property
    def branch_target(self) -> int | None:
        if not re.match(r"s_c?branch", self.name):
            return None
        return self.address + 4 + 4 * ((int(self.operands[0]) ^ 0x8000) - 0x8000)

    @cached_property
    def piece_bytes(self) -> int:
        """What one lane of a memory access moves at one address."""
        if bits := re.search(r"_[biu](8|16|32|64|96|128)(_|$)", self.name):
            return int(bits[1]) // 8
        if words := re.search(r"dword(?:x(\d+))?", self.name):
            return 4 * int(words[1] or 1)
        return 1 if "byte" in self.name else 2 if "short" in self.name else 4

    @cached_property
    def offsets(self) -> list[int]:
        """A memory access's constant offsets in bytes, one for each piece. Some LDS accesses have two pieces."""
        if not re.match(r"ds_(read2|write2|\w+_2addr)", self.name):
            return [self.number("offset")]
        unit = self.piece_bytes * (64 if re.search("st64|stride64", self.name) else 1)
        return [self.number("offset0") * unit, self.number("offset1") * unit]


def registers(operand: str) -> tuple[str, range] | None:
    """The register file (`v`, `a` or `s`) and the numbers that an operand such as `v[4:7]` names."""
    if not (found := _REGISTERS.fullmatch(operand)):
        return None
    first = int(found[2] or found[3])
    return found[1], range(first, int(found[4] or first) + 1)


def disassemble(code: bytes, kernel: str | None = None) -> str:
    """The text of one kernel, or of all."""
    command = [llvm_tool("llvm-objdump"), "-d", *([f"--disassemble-symbols={kernel}"] if kernel else []), "-"]
    return subprocess.run(command, input=code, capture_output=True, check=True).stdout.decode()


def instructions(listing: str) -> list[Instruction]:
    return [Instruction(int(at, 16), 4 * len(words.split()), text) for text, at, words in _LINE.findall(listing)]
