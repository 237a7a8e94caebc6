"""Has tinygrad turn instructions into host functions. This is the only file that knows tinygrad's code.

It was written against commit a9069c17 of tinygrad's repository, whose packages leave the emulator out.
"""

from __future__ import annotations

import ctypes
import hashlib
import importlib
import mmap
import os
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import msgpack

from amdcode.building import CACHE, MissingToolError, llvm_tool
from amdcode.emulator.errors import NotEmulatedError

_INSTRUCTION_SETS = {"gfx9": "cdna", "gfx11": "rdna3", "gfx12": "rdna4"}
_EMULATOR = "test/mockgpu/amd"


class Translation(NamedTuple):
    """One host function serves every instruction of an encoding whose bits under `mask` are `pattern`."""

    encoding: str
    mask: bytes
    pattern: bytes
    library: bytes
    buffers: tuple[int, ...]


def tinygrad_folder() -> Path:
    folder = Path(os.environ.get("TINYGRAD_TREE") or os.devnull)
    if not (folder / _EMULATOR / "emu.py").exists():
        raise MissingToolError("needs a checkout of tinygrad, named in TINYGRAD_TREE: see docs/amd.md")
    return folder


@cache
def load_tinygrad() -> Any:
    """Its emulator's module. Loading takes a second or two, so do it before forking."""
    os.environ.setdefault("CC", llvm_tool("clang"))
    sys.path.insert(0, str(tinygrad_folder()))
    return importlib.import_module(f"{_EMULATOR}/emu".replace("/", "."))


class Translator:
    """A translation takes up to seconds, so they are kept in a file, which several processes can add to."""

    def __init__(self, arch: str) -> None:
        if arch[:-2] not in _INSTRUCTION_SETS:
            raise NotEmulatedError(f"the emulator does not know {arch}")
        self._instruction_set = _INSTRUCTION_SETS[arch[:-2]]
        sources = b"".join(path.read_bytes() for path in sorted((tinygrad_folder() / _EMULATOR).glob("*.py")))
        self._file = CACHE.folder / f"{self._instruction_set}-{hashlib.sha256(sources).hexdigest()[:16]}.translations"
        self._read_bytes = 0
        self._known: dict[str, list[tuple[int, int, Translation]]] = defaultdict(list)
        self._functions: dict[bytes, tuple[Callable[..., None], tuple[int, ...]]] = {}

    def function(self, raw: bytes) -> tuple[Callable[..., None], tuple[int, ...]]:
        """The host function for an instruction's bytes, and which of the wave's buffers it takes."""
        if raw not in self._functions:
            try:
                translation = self._translation(raw)
            except Exception as error:
                raise NotEmulatedError(f"{type(error).__name__}: {str(error)[:80]}") from error
            self._functions[raw] = _host_function(translation.library)[0], translation.buffers
        return self._functions[raw]

    def _translation(self, raw: bytes) -> Translation:
        decoded = load_tinygrad().decode_inst(raw + bytes(16), self._instruction_set)
        if decoded.size() != len(raw):
            raise ValueError("tinygrad decodes it with another length")
        encoding = f"{type(decoded).__name__} {len(raw)}"
        if not (found := self._look_up(encoding, raw)):
            self._read_new()
            found = self._look_up(encoding, raw) or self._translate(encoding, raw)
        return found

    def _look_up(self, encoding: str, raw: bytes) -> Translation | None:
        word = int.from_bytes(raw, "little")
        return next((each for mask, pattern, each in self._known[encoding] if word & mask == pattern), None)

    def _read_new(self) -> None:
        if not self._file.exists():
            return
        with self._file.open("rb") as file:
            start = file.seek(self._read_bytes)
            records = msgpack.Unpacker(file, use_list=False)
            for each in map(Translation._make, records):
                mask, pattern = (int.from_bytes(bits, "little") for bits in (each.mask, each.pattern))
                self._known[each.encoding].append((mask, pattern, each))
                self._read_bytes = start + records.tell()

    def _translate(self, encoding: str, raw: bytes) -> Translation:
        emulator = load_tinygrad()
        program, runner = emulator._get_runner(raw + bytes(4), self._instruction_set)
        pattern, mask = next(each[1:3] for each in emulator._canonical_runner_cache if each[4][1] is runner)
        bits = ((number % 256 ** len(raw)).to_bytes(len(raw), "little") for number in (mask, pattern))
        translation = Translation._make((encoding, *bits, program.to_elf().lib, tuple(program.arg.globals)))
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with self._file.open("ab", buffering=0) as file:
            file.write(msgpack.packb(translation))
        return translation


translator_for = cache(Translator)


@cache
def _host_function(library: bytes) -> tuple[Callable[..., None], mmap.mmap]:
    """The function, and the pages that must live as long as it does."""
    loader = importlib.import_module("tinygrad.runtime.ops_cpu").CPUProgram
    protection = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    pages = mmap.mmap(-1, len(library) + mmap.PAGESIZE, mmap.MAP_PRIVATE, protection)
    address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    pages.write(loader._load(loader, library, address))
    return ctypes.PYFUNCTYPE(None)(address), pages
