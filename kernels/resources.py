"""What each kernel of a code object uses of the device, read from AMD's metadata note or from a cubin's sections."""

from __future__ import annotations

import io
import struct
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from elftools.elf.elffile import ELFFile

_AMD_METADATA_NOTE = 32
# A cubin's .nv.info is a list of attributes. These two hold a symbol's index and a number.
_CUBIN_SIZED_FORMAT = 4
_CUBIN_FRAME_SIZE = 0x11
_CUBIN_REGISTERS = 0x2F
_CUBIN_RESERVED_LDS = 1024
"""From sm90 on, a kernel's section includes what the driver reserves, which a block's limit leaves out."""


@dataclass(frozen=True)
class Resources:
    registers: int
    """32-bit vector registers per thread, accumulators included."""
    scratch_bytes: int
    """Device memory per thread, for spilled registers and for arrays that could not stay in registers."""
    static_lds_bytes: int


@lru_cache(maxsize=64)  # a dynamic kernel's code is asked about for every problem
def read_resources(code: bytes) -> dict[str, Resources]:
    """By kernel name. A cpu library gives none."""
    elf = _elf(code)
    match elf["e_machine"]:
        case "EM_AMDGPU":
            return {
                name: Resources(
                    kernel[".vgpr_count"], kernel[".private_segment_fixed_size"], kernel[".group_segment_fixed_size"]
                )
                for name, kernel in amd_metadata(code).items()
            }
        case "EM_CUDA":
            return _cubin_resources(elf)
    return {}


def amd_metadata(code: bytes) -> dict[str, dict[str, Any]]:
    """Each kernel's entry in an AMD code object's `amdhsa.kernels`, by name."""
    import msgpack

    notes: Any = _elf(code).get_section_by_name(".note")
    note = next(note for note in notes.iter_notes() if note["n_type"] == _AMD_METADATA_NOTE)
    return {kernel[".name"]: kernel for kernel in msgpack.unpackb(note["n_descdata"])["amdhsa.kernels"]}


def _elf(code: bytes) -> ELFFile:
    from elftools.elf.elffile import ELFFile  # slow to import, and only a process that measures needs it

    return ELFFile(io.BytesIO(code))


def _cubin_resources(elf: ELFFile) -> dict[str, Resources]:
    sections: dict[str, Any] = {section.name: section for section in elf.iter_sections()}
    info = sections[".nv.info"].data() if ".nv.info" in sections else b""
    values: dict[int, dict[str, int]] = {_CUBIN_REGISTERS: {}, _CUBIN_FRAME_SIZE: {}}
    offset = 0
    while offset < len(info):
        form, attribute, size = struct.unpack_from("<BBH", info, offset)
        if attribute in values:
            symbol, value = struct.unpack_from("<II", info, offset + 4)
            values[attribute][sections[".symtab"].get_symbol(symbol).name] = value
        offset += 4 + (size if form == _CUBIN_SIZED_FORMAT else 0)
    # Before NVRTC 12.8 no section tells of the reserve, and the flags' low byte is the architecture.
    is_early_sm90 = elf["e_ident"]["EI_ABIVERSION"] <= 7 and elf["e_flags"] & 0xFF >= 90
    has_reserve = is_early_sm90 or any(name.startswith(".nv.shared.reserved") for name in sections)
    reserved = _CUBIN_RESERVED_LDS if has_reserve else 0
    lds = {name.removeprefix(".nv.shared."): max(each["sh_size"] - reserved, 0) for name, each in sections.items()}
    return {
        name: Resources(registers, values[_CUBIN_FRAME_SIZE].get(name, 0), lds.get(name, 0))
        for name, registers in values[_CUBIN_REGISTERS].items()
    }
