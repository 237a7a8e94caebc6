"""Loads, stores and atomics, with their bounds checked. tinygrad's own read for inactive lanes too, and can crash."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amdcode.emulator.errors import KernelFaultError, NotEmulatedError
from amdcode.emulator.wave import M0, Wave
from amdcode.listing import Category, Instruction

Indices = NDArray[np.int64]
_ATOMIC = re.compile(r"(?:global|flat)_atomic_(add|[su]?max|[su]?min|swap|or)(?:_([iubf])(32|64)|(_x2))?")


def lds_access(wave: Wave, access: Instruction) -> None:
    """The hardware answers a read past the block's LDS with zeros, but a kernel that counts on them gets garbage."""
    loads, lanes, size = access.category is Category.LDS_READ, np.flatnonzero(wave.active), access.piece_bytes
    starts = (wave.read(access.operands[loads])[lanes, None] + access.offsets) % 2**32
    inside = starts + size <= wave.lds.size
    if loads:
        data = np.full((*starts.shape, size), 0xFF, np.uint8)
        data[inside] = wave.lds[_bytes_from(starts[inside], size)]
        _set_registers(wave, access, lanes, _transposed(wave, access, data) if "_tr_" in access.name else data)
    elif inside.all():
        wave.lds[_bytes_from(starts, size)] = _stored_bytes(wave, access, access.operands[1:], lanes)
    else:
        raise KernelFaultError(f"{access.name} writes past the block's LDS")


def _transposed(wave: Wave, access: Instruction, data: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Each 16 lanes have read 4 x 16 elements row by row, and each of them gets one column."""
    if not wave.active.all():
        raise KernelFaultError(f"{access.name} needs all of a wave's lanes")
    return np.ascontiguousarray(data.reshape(-1, 4, 16, 2).swapaxes(1, 2)).reshape(data.shape)


def global_access(wave: Wave, access: Instruction) -> None:
    """A flat address is taken for a global one. Any other shows as an access outside the tensors."""
    loads, lanes, size = access.category is Category.LOAD, np.flatnonzero(wave.active), access.piece_bytes
    base = wave.read(access.operands[2]) if access.name.startswith("global") else 0
    addresses = wave.read(access.operands[loads])[lanes, None] + base + access.offsets
    places = _bytes_from(wave.memory.places(addresses, size, access.name), size)
    if loads:
        _set_registers(wave, access, lanes, wave.memory.bytes[places])
    else:
        wave.memory.bytes[places] = _stored_bytes(wave, access, access.operands[1:2], lanes)


def buffer_access(wave: Wave, access: Instruction) -> None:
    """An access through a descriptor of plain bytes. Each word past its end loads as 0, and is not stored."""
    *data_operand, offset_operand, descriptor, scalar_operand = access.operands
    if "idxen" in access.flags:
        raise NotEmulatedError(access.text)
    base, length = _buffer(wave, descriptor)
    lanes, size = np.flatnonzero(wave.active), min(access.piece_bytes, 4)
    offsets = np.broadcast_to(wave.read(offset_operand), wave.size)[lanes, None] + access.number("offset")
    offsets = offsets + np.arange(0, access.piece_bytes, size)
    scalar_offset = wave.read(scalar_operand)
    inside = offsets + scalar_offset + size <= length
    # Families differ in whether the scalar offset and a word's own length count, and in whether the sum wraps.
    if (inside != (offsets % 2**32 < length)).any():
        raise KernelFaultError(f"whether {access.name} lies within its buffer depends on the GPU's family")
    places = _bytes_from(wave.memory.places(base + scalar_offset + offsets[inside], size, access.name), size)
    if access.category is Category.LOAD:
        data = np.zeros((*offsets.shape, size), np.uint8)
        data[inside] = wave.memory.bytes[places]
        (_start_direct_load if "lds" in access.flags else _set_registers)(wave, access, lanes, data)
    else:
        data = _stored_bytes(wave, access, data_operand, lanes)
        wave.memory.bytes[places] = data.reshape(*offsets.shape, size)[inside]


def _start_direct_load(wave: Wave, access: Instruction, lanes: Indices, data: NDArray[np.uint8]) -> None:
    """The lanes' pieces go side by side into LDS, from M0 on. They spoil it at once, and land only when waited for."""
    if access.piece_bytes not in (4, 16):
        raise NotEmulatedError(access.text)
    places = _bytes_from(int(wave.s[M0]) + access.number("offset") + lanes * access.piece_bytes, access.piece_bytes)
    if places.max(initial=0) >= wave.lds.size:
        raise KernelFaultError(f"{access.name} writes past the block's LDS")
    wave.lds[places] = 0xFF
    wave.direct_loads.append((places, data.reshape(places.shape)))


def wait(wave: Wave, instruction: Instruction) -> None:
    left = re.search(r"vmcnt\((\d+)", instruction.text)
    while left and len(wave.direct_loads) > int(left[1]):
        places, data = wave.direct_loads.pop(0)
        wave.lds[places] = data


def _buffer(wave: Wave, descriptor: str) -> tuple[int, int]:
    low, high, length, format_word = wave.words(descriptor).tolist()
    if high >> 16:
        raise NotEmulatedError("a buffer with a stride")
    # gfx9 needs a data format. RDNA needs one too, and the kind of range check that is for plain bytes.
    if not (format_word >> 15 & 15 if wave.size == 64 else format_word >> 12 & 63 and format_word >> 28 & 3 == 3):
        raise KernelFaultError(f"a buffer descriptor ends in {format_word:#x}, which is not for bytes on this family")
    return high << 32 | low, length


def atomic(wave: Wave, access: Instruction) -> None:
    if not (form := _ATOMIC.fullmatch(access.name)):
        raise NotEmulatedError(access.name)
    operation, letter, bits, is_wide = form.groups()
    letter = "i" if operation in ("smax", "smin") else (letter or "u").replace("b", "u")
    dtype = np.dtype(f"{letter}{8 if is_wide or bits == '64' else 4}")
    raw = np.dtype(f"u{dtype.itemsize}")
    combine: Any = {"add": np.add, "max": np.maximum, "min": np.minimum, "or": np.bitwise_or}.get(operation[-3:])
    *result, address, data, base = [*access.operands, *(["off"] if access.name.startswith("flat") else [])]
    lanes, values = np.flatnonzero(wave.active), wave.read(data).astype(raw).view(dtype)
    addresses = wave.read(address)[lanes] + wave.read(base) + access.number("offset")
    old = np.zeros(wave.size, dtype)
    for lane, place in zip(lanes, wave.memory.places(addresses, dtype.itemsize, access.name), strict=True):
        cell = wave.memory.bytes[place : place + dtype.itemsize].view(dtype)
        old[lane] = cell[0]
        cell[:] = combine(cell, values[lane]) if combine else values[lane]
    if result:
        wave.write(result[0], old.view(raw))


def _bytes_from(starts: Indices, size: int) -> Indices:
    return starts[..., None] + np.arange(size)


def _stored_bytes(wave: Wave, access: Instruction, operands: list[str], lanes: Indices) -> NDArray[np.uint8]:
    """By lane, piece and byte."""
    words = np.stack([wave.words(operand)[:, lanes].T for operand in operands], axis=1)
    first = 2 if "d16_hi" in access.name else 0
    return np.ascontiguousarray(words).view(np.uint8)[..., first : first + access.piece_bytes]


def _set_registers(wave: Wave, access: Instruction, lanes: Indices, data: NDArray[np.uint8]) -> None:
    target, size = wave.words(access.operands[0]), access.piece_bytes
    if size >= 4:
        target[:, lanes] = data.view(np.uint32).reshape(len(lanes), len(target)).T
        return
    is_signed = re.search(r"_(i8|i16|sbyte|sshort)", access.name)
    words = data.view(f"{'i' if is_signed else 'u'}{size}").astype(np.uint32).ravel()
    if "d16" in access.name:
        shift = 16 if "d16_hi" in access.name else 0
        words = (words & 0xFFFF) << shift | target[0, lanes] & 0xFFFF0000 >> shift
    target[0, lanes] = words
