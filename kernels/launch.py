"""Running an invoker. Everything is prepared once, so that a call only fills in addresses and launches."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from typing import Any

from hipfind.kernels.backends.base import Runtime
from hipfind.kernels.dtypes import DType
from hipfind.kernels.invoker import Arg, ConstantArg, Invoker, ScalarArg, TensorArg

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
        self._tensors: list[tuple[Any, str, int]] = []
        self._workspace: list[tuple[Any, int]] = []
        self._scalars: list[tuple[Any, str]] = []
        self._keep_alive: list[object] = []
        self._launchers = []
        for launch in invoker.launches:
            cells = [self._cell(arg) for arg in launch.args]
            params = (ctypes.c_void_p * len(cells))(*map(ctypes.addressof, cells))
            self._keep_alive += [cells, params]
            self._launchers.append(runtime.launcher(modules[launch.code], launch, ctypes.addressof(params)))

    def _cell(self, arg: Arg) -> Any:
        """The memory from which the driver reads one argument."""
        if isinstance(arg, ConstantArg):
            values = arg.value if isinstance(arg.value, tuple) else (arg.value,)
            return (_CTYPES[arg.dtype] * len(values))(*values)
        if isinstance(arg, ScalarArg):
            cell = _CTYPES[arg.dtype]()
            self._scalars.append((cell, arg.scalar))
            return cell
        cell = ctypes.c_uint64()
        if isinstance(arg, TensorArg):
            self._tensors.append((cell, arg.tensor, arg.offset_bytes))
        else:
            self._workspace.append((cell, arg.workspace_offset))
        return cell

    def __call__(
        self,
        addresses: Mapping[str, int],
        workspace: int = 0,
        scalars: Mapping[str, float] | None = None,
        stream: int = 0,
    ) -> None:
        for cell, name, offset in self._tensors:
            cell.value = addresses[name] + offset
        for cell, offset in self._workspace:
            cell.value = workspace + offset
        for cell, name in self._scalars:
            cell.value = scalars[name] if scalars and name in scalars else self._defaults[name]
        for launcher in self._launchers:
            launcher(stream)
