"""The emulated device, behind the interface of a back end. It starts waves as AMD's runtime and hardware do."""

from __future__ import annotations

import ctypes
import itertools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amdcode.emulator.code_object import CodeObject, Stop
from amdcode.emulator.errors import KernelFaultError, NotEmulatedError
from amdcode.emulator.wave import TRAP_TEMPORARIES, Memory, Wave
from hipfind.kernels.backends.base import Runtime
from hipfind.kernels.device import Device
from hipfind.kernels.runtime import FilledLaunch, NativeInvoker, Prepared

_DESCRIPTOR = struct.Struct("<II8xq28xIH")
"""Of a kernel descriptor: static LDS, scratch, the entry's offset, COMPUTE_PGM_RSRC2 and the code properties."""
_DISPATCH_PACKET = struct.Struct("<6H5I32x")


class EmulatedRuntime(Runtime):
    """Memory is never reused, so make one for each case."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.memory = Memory()
        self.modules: list[CodeObject] = []

    @property
    def device(self) -> Device:
        return self._device

    def allocate(self, size_bytes: int) -> int:
        return self.memory.allocate(size_bytes)

    def free(self, address: int) -> None:
        pass

    def upload(self, address: int, array: NDArray[Any]) -> None:
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def download(self, address: int, array: NDArray[Any]) -> None:
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def fill(self, address: int, byte: int, size_bytes: int) -> None:
        ctypes.memset(address, byte, size_bytes)

    def load(self, code: bytes) -> CodeObject:
        self.modules.append(CodeObject(code, self.target, self.memory))
        return self.modules[-1]

    def synchronize(self) -> None:
        pass

    def time_us(self, work: Callable[[], None], before: Callable[[], None], repeats: int) -> list[float]:
        raise NotEmulatedError("the emulator has no clock")

    def invoker(self, json_text: str, codes: Mapping[str, bytes]) -> NativeInvoker:
        return EmulatedInvoker(self, json_text, codes)

    def run(self, module: CodeObject, launch: FilledLaunch) -> None:
        kernel, threads, size = module.kernels[launch.kernel], launch.block[0], self.target.wave_size
        descriptor = module.symbols[kernel[".symbol"]]
        static_lds, scratch_bytes, entry, resources, wanted = _DESCRIPTOR.unpack_from(module.image.data, descriptor)
        lds = np.empty(static_lds + launch.lds_bytes, np.uint8)
        if kernel[".wavefront_size"] != size or threads > kernel[".max_flat_workgroup_size"]:
            raise KernelFaultError(f"{launch.kernel} was not built for {threads} threads in waves of {size}")
        if fault := self.target.launch_fault(launch.grid, launch.block, lds.size):
            raise KernelFaultError(fault)
        arguments = self.memory.store(_argument_segment(kernel, launch))
        items = (blocks * each for blocks, each in zip(launch.grid, launch.block, strict=True))
        packet = self.memory.store(_DISPATCH_PACKET.pack(0, 3, *launch.block, 0, *items, scratch_bytes, lds.size))
        user_registers = _user_registers(wanted, packet, arguments, scratch_bytes)

        for number, (z, y, x) in enumerate(itertools.product(*map(range, launch.grid[::-1]))):
            lds[:] = 0xFF
            waves = []
            for first in range(0, threads, size):
                wave = Wave(size, threads - first, self.memory, lds, scratch_bytes)
                wave.s[: len(user_registers)], wave.v[0] = user_registers, first + np.arange(size)
                wave.pc.value = module.base + descriptor + entry
                if self.target.arch.startswith("gfx12"):
                    wave.s[TRAP_TEMPORARIES + 9], wave.s[TRAP_TEMPORARIES + 7] = x, y | z << 16
                else:
                    block_ids = [value for axis, value in enumerate((x, y, z)) if resources >> 7 + axis & 1]
                    wave.s[resources >> 1 & 31 :][: len(block_ids)] = block_ids
                waves.append(wave)
            waves = waves[:: -1 if number % 2 else 1]  # both orders, so that a missing barrier can show
            while waves:
                waves = [wave for wave in waves if module.run(wave) is Stop.BARRIER]


class EmulatedInvoker(NativeInvoker):
    """The native launcher fills in the arguments, as for a real device, and the emulator runs them."""

    def __init__(self, runtime: EmulatedRuntime, json_text: str, codes: Mapping[str, bytes]) -> None:
        super().__init__(json_text, codes, 0)
        self._runtime = runtime
        self._modules = {code_id: runtime.load(code) for code_id, code in codes.items()}

    def launch(
        self,
        addresses: Sequence[int],
        scalars: Sequence[float] | None,
        workspace: int,
        stream: int,
        sizes: Sequence[int] = (),
        prepared: Prepared | None = None,
    ) -> bool:
        for launch in self.dry_run(addresses, scalars, workspace, sizes):
            self._runtime.run(self._modules[launch.code_id], launch)
        return True


def _user_registers(wanted: int, packet: int, arguments: int, scratch_bytes: int) -> list[int]:
    """The first scalar registers. Each bit of `wanted` asks for one value of so many words."""
    offered = [(4, 0), (2, packet), (2, 0), (2, arguments), (2, 0), (2, 0), (1, scratch_bytes)]
    chosen = (each for bit, each in enumerate(offered) if wanted >> bit & 1)
    return [value >> 32 * word & 0xFFFFFFFF for words, value in chosen for word in range(words)]


def _argument_segment(kernel: dict[str, Any], launch: FilledLaunch) -> bytes:
    """As HIP builds it: each declared argument's bytes are the next ones given."""
    hidden = {"grid_dims": 1 + max(axis for axis in range(3) if axis == 0 or launch.grid[axis] > 1)}
    hidden["dynamic_lds_size"] = launch.lds_bytes
    for axis, blocks, threads in zip("xyz", launch.grid, launch.block, strict=True):
        hidden |= {f"block_count_{axis}": blocks, f"group_size_{axis}": threads}
    declared = [arg for arg in kernel[".args"] if not arg[".value_kind"].startswith("hidden_")]
    sizes = list(map(len, launch.arguments))
    if sizes != [arg[".size"] for arg in declared]:
        raise KernelFaultError(f"{launch.kernel} is given arguments of {sizes} bytes")
    arguments = iter(launch.arguments)
    segment = bytearray(kernel[".kernarg_segment_size"])
    for arg in kernel[".args"]:
        if arg in declared:
            data = next(arguments)
        else:
            data = hidden.get(arg[".value_kind"].removeprefix("hidden_"), 0).to_bytes(arg[".size"], "little")
        segment[arg[".offset"] : arg[".offset"] + len(data)] = data
    return bytes(segment)
