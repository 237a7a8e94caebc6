"""The state of the emulated device: its memory, and the registers of a wave."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amdcode.emulator.errors import KernelFaultError, NotEmulatedError
from amdcode.listing import registers
from hipfind.solvers.plan import round_up

# Places in the scalar register file. M0's is CDNA's. tinygrad keeps the last two after the hardware's 256.
VCC, TRAP_TEMPORARIES, M0, EXEC, PC, SCRATCH_STRIDE = 106, 108, 124, 126, 256, 259
_NAMED_SCALARS = {"vcc": range(VCC, VCC + 2), "vcc_lo": range(VCC, VCC + 1), "vcc_hi": range(VCC + 1, VCC + 2)}
_MEMORY_BYTES = 2**31
_GARBAGE = 0x7FC57FC5
"""A NaN as fp32, and two as fp16 or bf16."""


class Memory:
    """Global memory. Its addresses are the host's, since tinygrad's scalar loads use them directly."""

    def __init__(self) -> None:
        self.bytes = np.frombuffer(mmap.mmap(-1, _MEMORY_BYTES, mmap.MAP_PRIVATE), np.uint8)
        self.base: int = self.bytes.ctypes.data
        self._used = 0
        self._spans = np.empty((2, 0), np.int64)

    def allocate(self, size_bytes: int) -> int:
        """An unallocated page lies before each block. A kernel may read on to the end of an aligned 16-byte vector."""
        start = self.base + round_up(self._used, 256) + mmap.PAGESIZE
        self._used = start + size_bytes - self.base
        if self._used > _MEMORY_BYTES:
            raise NotEmulatedError(f"the emulator has {_MEMORY_BYTES} bytes of memory")
        self._spans = np.column_stack([self._spans, (start, start + round_up(size_bytes, 16))])
        return start

    def store(self, data: bytes) -> int:
        address = self.allocate(len(data))
        self.view(address, len(data))[:] = np.frombuffer(data, np.uint8)
        return address

    def view(self, address: int, size_bytes: int) -> NDArray[np.uint8]:
        return self.bytes[address - self.base :][:size_bytes]

    def places(self, addresses: NDArray[np.int64], size_bytes: int, doing: str) -> NDArray[np.int64]:
        """Where in `bytes` those accesses start. Each must lie within one allocation."""
        starts, ends = self._spans
        if addresses.size and (
            addresses.min() < starts[0]
            or (addresses + size_bytes > ends[np.searchsorted(starts, addresses, "right") - 1]).any()
        ):
            raise KernelFaultError(f"{doing} goes outside the tensors and the workspace")
        return addresses - self.base


class Wave:
    """Registers are laid out as tinygrad's functions expect them, and start as garbage."""

    def __init__(self, size: int, lanes: int, memory: Memory, lds: NDArray[np.uint8], scratch_bytes: int) -> None:
        self.size, self.memory, self.lds = size, memory, lds
        self.direct_loads: list[tuple[NDArray[np.int64], NDArray[np.uint8]]] = []
        """Those still on their way, oldest first: places in LDS and their bytes."""
        self.s = np.full(260, _GARBAGE, np.uint32)
        self.v, self.a = np.full((2, 256, size), _GARBAGE, np.uint32)
        self._scratch = np.full(scratch_bytes * size + 64, 0xFF, np.uint8)
        self.s[124:] = 0
        # An instruction names its inline constants as if they were these registers.
        self.s[128:209] = np.array([*range(65), *range(-1, -17, -1)]).astype(np.uint32)
        self.s[240:249] = np.array([0.5, -0.5, 1, -1, 2, -2, 4, -4, 0.5 / np.pi], np.float32).view(np.uint32)
        self.s[SCRATCH_STRIDE] = scratch_bytes
        self.active = np.arange(size) < lanes
        self.pc = ctypes.c_uint64.from_buffer(self.s.data, 4 * PC)
        arrays = self.s, self.v, None, lds, self._scratch, self.a if size == 64 else self.v
        self._pointers = [ctypes.c_uint64(0 if each is None else each.ctypes.data) for each in arrays]
        self._arguments: dict[tuple[int, ...], list[ctypes.c_uint64]] = {}

    def call(self, function: Callable[..., None], buffers: tuple[int, ...]) -> None:
        """Runs one of tinygrad's functions, which reads its instruction at `pc` and moves `pc` on."""
        if buffers not in self._arguments:
            self._arguments[buffers] = [self._pointers[index] for index in buffers]
        function(*self._arguments[buffers])

    @property
    def active(self) -> NDArray[np.bool_]:
        return np.unpackbits(self.s[EXEC : EXEC + 2].view(np.uint8), count=self.size, bitorder="little").view(bool)

    @active.setter
    def active(self, lanes: NDArray[np.bool_]) -> None:
        self.s[EXEC : EXEC + self.size // 32] = np.packbits(lanes, bitorder="little").view(np.uint32)

    def words(self, operand: str) -> NDArray[np.uint32]:
        """The registers that an operand names, as a view with one row for each."""
        named = ("s", _NAMED_SCALARS[operand]) if operand in _NAMED_SCALARS else registers(operand)
        if named is None:
            raise NotEmulatedError(f"the operand {operand}")
        file: NDArray[np.uint32] = getattr(self, named[0])
        return file[named[1].start : named[1].stop]

    def read(self, operand: str) -> Any:
        """A constant, a register or a pair of them, as int64: one for each lane, or one for all."""
        if operand in ("off", "null"):
            return 0
        if operand[0] in "-0123456789":
            return int(operand, 0) % 2**32
        words = self.words(operand).astype(np.int64)
        return words[0] | words[1] << 32 if len(words) > 1 else words[0]

    def write(self, operand: str, values: NDArray[Any]) -> None:
        """Sets a vector register or a pair of them in the active lanes."""
        for place, row in enumerate(self.words(operand)):
            np.copyto(row, (values.astype(np.uint64) >> np.uint64(32 * place)).astype(np.uint32), where=self.active)
