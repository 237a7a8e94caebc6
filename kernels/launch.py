"""Running an invoker. Everything is prepared once, so that a call only fills in addresses and launches."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hipfind.kernels.backends.base import Runtime
from hipfind.kernels.dtypes import DType
from hipfind.kernels.invoker import Arg, ConstantArg, Invoker, ScalarArg, TensorArg, TensorMap

_CTYPES: dict[DType, Any] = {
    DType.INT32: ctypes.c_int32,
    DType.INT64: ctypes.c_int64,
    DType.UINT32: ctypes.c_uint32,
    DType.UINT64: ctypes.c_uint64,
    DType.FP32: ctypes.c_float,
    DType.FP64: ctypes.c_double,
}


class LoadedInvoker:
    """An invoker with its code loaded on a device. It trusts its addresses, and serves one thread at a time."""

    def __init__(self, runtime: Runtime, invoker: Invoker, modules: Mapping[str, object]) -> None:
        """`modules` holds what `runtime.load` gave for each of the invoker's code ids."""
        self._defaults = invoker.scalars
        self._names = list(invoker.tensors)
        # The workspace's address and then each tensor's, which one call writes and every launch reads.
        self._bases = (ctypes.c_uint64 * (1 + len(self._names)))()
        self._pack = struct.Struct(f"{len(self._bases)}Q").pack_into
        self._offsets: list[tuple[Any, int, int]] = []
        self._scalars: list[tuple[Any, str]] = []
        self._maps: list[tuple[Callable[[int], None], Any]] = []
        self._has_defaults = False
        self._keep_alive: list[object] = []
        self._launchers = []
        for launch in invoker.launches:
            cells = [self._cell(arg) for arg in launch.args]
            for number, tensor_map in enumerate(launch.tensor_maps):
                cells[number] = self._map_cell(runtime, tensor_map, cells[number])
            params = (ctypes.c_void_p * len(cells))(*map(ctypes.addressof, cells))
            self._keep_alive += [cells, params]
            self._launchers.append(runtime.launcher(modules[launch.code], launch, ctypes.addressof(params)))

    def _map_cell(self, runtime: Runtime, tensor_map: TensorMap, address: Any) -> Any:
        cell, point_at = runtime.map_cell(tensor_map)
        self._maps.append((point_at, address))
        return cell

    def _cell(self, arg: Arg) -> Any:
        """The memory from which the driver reads one argument."""
        if isinstance(arg, ConstantArg):
            values = arg.value if isinstance(arg.value, tuple) else (arg.value,)
            return (_CTYPES[arg.dtype] * len(values))(*values)
        if isinstance(arg, ScalarArg):
            cell = _CTYPES[arg.dtype]()
            self._scalars.append((cell, arg.scalar))
            return cell
        if isinstance(arg, TensorArg):
            base, offset = 1 + self._names.index(arg.tensor), arg.offset_bytes
        else:
            base, offset = 0, arg.workspace_offset
        if not offset:
            return ctypes.c_uint64.from_buffer(self._bases, 8 * base)
        cell = ctypes.c_uint64()
        self._offsets.append((cell, base, offset))
        return cell

    def __call__(
        self,
        addresses: Mapping[str, int],
        workspace: int = 0,
        scalars: Mapping[str, float] | None = None,
        stream: int = 0,
    ) -> None:
        self.run([addresses[name] for name in self._names], workspace, scalars, stream)

    def run(self, addresses: Sequence[int], workspace: int, scalars: Mapping[str, float] | None, stream: int) -> None:
        """The same as a call, with the addresses in the order of the invoker's tensors."""
        self._pack(self._bases, 0, workspace, *addresses)
        for cell, base, offset in self._offsets:
            cell.value = self._bases[base] + offset
        for point_at, address in self._maps:
            point_at(address.value)
        if scalars or not self._has_defaults:
            self._has_defaults = not scalars
            for cell, name in self._scalars:
                cell.value = scalars[name] if scalars and name in scalars else self._defaults[name]
        for launcher in self._launchers:
            launcher(stream)
