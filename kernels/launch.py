"""Running an invoker. Everything is prepared once, so that a call only fills in addresses and launches."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from hipfind.kernels.backends.base import Runtime
from hipfind.kernels.dtypes import DType
from hipfind.kernels.invoker import (
    WORKSPACE_ALIGNMENT,
    Arg,
    ConstantArg,
    InvokerPlan,
    Launch,
    ScalarArg,
    TensorArg,
    WorkspaceArg,
)

_CTYPES: dict[DType, Any] = {
    DType.INT32: ctypes.c_int32,
    DType.INT64: ctypes.c_int64,
    DType.UINT32: ctypes.c_uint32,
    DType.UINT64: ctypes.c_uint64,
    DType.FP32: ctypes.c_float,
    DType.FP64: ctypes.c_double,
}


class InvokerCells(NamedTuple):
    """What a caller in C needs to run an invoker: it writes the addresses to the cells, and starts the launches."""

    cells: list[tuple[int, Any, int, int]]
    """Each one's address, its `Runtime.native_aim` if it is a tensor map, and the base and offset of what it holds."""
    scalars: list[tuple[Any, str]]
    """Each one's ctypes cell and name."""
    launches: list[tuple[Launch, Any, int, int]]
    """Each with the two results of `Runtime.native_start`, and the address of its parameters."""
    owner: LoadedInvoker


NativeInvoker = InvokerCells


class LoadedInvoker:
    """An invoker with its code loaded on a device. It trusts its addresses, and serves one thread at a time."""

    def __init__(self, runtime: Runtime, invoker: InvokerPlan, modules: Mapping[str, object]) -> None:
        """`modules` holds what `runtime.load` gave for each of the invoker's code ids."""
        self._runtime, self._defaults = runtime, invoker.scalars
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
        self._address_cells: list[tuple[Any, Callable[[int], None] | None, TensorArg | WorkspaceArg]] = []
        self._launches: list[tuple[Launch, object, int]] = []
        for launch in invoker.launches:
            cells = [self._cell(arg) for arg in launch.args]
            for number, arg in enumerate(launch.args):
                point_at = None
                if number < len(launch.tensor_maps):
                    cell, point_at = runtime.map_cell(launch.tensor_maps[number])
                    self._maps.append((point_at, cells[number]))
                    cells[number] = cell
                if isinstance(arg, TensorArg | WorkspaceArg):
                    self._address_cells.append((cells[number], point_at, arg))
            params = (ctypes.c_void_p * len(cells))(*map(ctypes.addressof, cells))
            self._keep_alive += [cells, params]
            self._launchers.append(runtime.launcher(modules[launch.code], launch, ctypes.addressof(params)))
            self._launches.append((launch, modules[launch.code], ctypes.addressof(params)))

    def _base_and_offset(self, arg: TensorArg | WorkspaceArg) -> tuple[int, int]:
        if isinstance(arg, TensorArg):
            return 1 + self._names.index(arg.tensor), arg.offset_bytes
        return 0, arg.workspace_offset

    def _cell(self, arg: Arg) -> Any:
        """The memory from which the driver reads one argument."""
        if isinstance(arg, ConstantArg):
            values = arg.value if isinstance(arg.value, tuple) else (arg.value,)
            return (_CTYPES[arg.dtype] * len(values))(*values)
        if isinstance(arg, ScalarArg):
            cell = _CTYPES[arg.dtype]()
            self._scalars.append((cell, arg.scalar))
            return cell
        base, offset = self._base_and_offset(arg)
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
        self._bind(addresses, workspace, scalars)
        for launcher in self._launchers:
            launcher(stream)

    def native(self, addresses: Sequence[int]) -> NativeInvoker:
        """Hands it over to a caller in C. The addresses are examples, from which tensor maps are first made."""
        runtime = self._runtime
        self._bind(addresses, addresses[0] - addresses[0] % WORKSPACE_ALIGNMENT, None)
        cells = [
            (ctypes.addressof(cell), point_at and runtime.native_aim(point_at), *self._base_and_offset(arg))
            for cell, point_at, arg in self._address_cells
        ]
        launches = [
            (launch, *runtime.native_start(module, launch, launcher), params)
            for (launch, module, params), launcher in zip(self._launches, self._launchers, strict=True)
        ]
        return NativeInvoker(cells, self._scalars, launches, self)

    def _bind(self, addresses: Sequence[int], workspace: int, scalars: Mapping[str, float] | None) -> None:
        self._pack(self._bases, 0, workspace, *addresses)
        for cell, base, offset in self._offsets:
            cell.value = self._bases[base] + offset
        for point_at, address in self._maps:
            point_at(address.value)
        if scalars or not self._has_defaults:
            self._has_defaults = not scalars
            for cell, name in self._scalars:
                cell.value = scalars[name] if scalars and name in scalars else self._defaults[name]
