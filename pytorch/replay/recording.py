"""Watching what Python does for one call, and writing that as a script for replay.cpp."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hipfind.kernels.invoker import WORKSPACE_ALIGNMENT
from hipfind.torch.launching import Scalars, TorchLauncher
from hipfind.torch.replay import library
from hipfind.torch.replay.library import MOST_AXES, AddressPlace, NewTensor, ScalarPlace, Script, ScriptLaunch, Span
from hipfind.torch.tally import ReportRow

_PYTHON, _PYTORCH, _LAUNCHES = range(3)
_NOTHING, _FROM_PYTORCH = -1, -2
_SCALAR_TYPES = {torch.uint8: 0, torch.int64: 4, torch.float16: 5, torch.float32: 6, torch.float64: 7}
_SCALAR_TYPES[torch.bfloat16] = 15
"""c10::ScalarType."""

_MOST_KEPT = 500_000
_kept: list[object] = []
"""What scripts point to. It is never freed, since another thread may be following one."""


class _ThisThread(threading.local):
    recording: CallRecording | None = None


this_thread = _ThisThread()


class _UnrepeatableError(Exception):
    """The call did something that a script cannot."""


class CallRecording:
    def __init__(self, arguments: Sequence[Any], argument_count: int) -> None:
        """`arguments` may lack the operator's last ones, which are no tensors."""
        given = [(slot, each) for slot, each in enumerate(arguments) if isinstance(each, Tensor)]
        self._slots = {id(each): slot for slot, each in given}
        self.is_typical = len(self._slots) == len(given)
        """False if later calls of this form may go otherwise, or if one tensor stands for two arguments."""
        self._floats = {id(each): slot for slot, each in enumerate(arguments) if isinstance(each, float)}
        self._first_new, self._device = argument_count, arguments[0].device
        self._rows: list[ReportRow] = []
        self._new: list[tuple[Tensor, Tensor | None]] = []
        self._runs: list[tuple[TorchLauncher, dict[str, Tensor], Scalars]] = []

    def count(self, row: ReportRow) -> None:
        self._rows.append(row)

    def add_tensor(self, tensor: Tensor, copy_of: Tensor | None = None) -> int:
        self._slots[id(tensor)] = slot = self._first_new + len(self._new)
        self._new.append((tensor, copy_of))
        return slot

    def add_run(self, launcher: TorchLauncher, tensors: Mapping[str, Tensor], scalars: Scalars) -> None:
        self._runs.append((launcher, dict(tensors), scalars))

    def add_from_pytorch(self, tensors: Sequence[Tensor]) -> None:
        self._slots |= {id(tensor): _FROM_PYTORCH for tensor in tensors}

    def script(self, result: Any) -> Script:
        """`result` is None if the whole call is left to PyTorch."""
        counters = _span(ctypes.c_void_p, [ctypes.addressof(row.replayed_calls) for row in self._rows])
        _kept.extend(self._rows)
        if result is None:
            return Script(runner=_PYTORCH, counters=counters)
        try:
            results = [self._result(each) for each in (result if isinstance(result, tuple) else (result,))]
            runs = [self._run(*run) for run in self._runs]
            return Script(
                _LAUNCHES,
                _stream_getter() if self._device.type == "cuda" else None,
                _span(NewTensor, [self._new_tensor(*each) for each in self._new]),
                _span(AddressPlace, [place for run in runs for place in run[0]]),
                _span(ScalarPlace, [scalar for run in runs for scalar in run[1]]),
                _span(ScriptLaunch, [launch for run in runs for launch in run[2]]),
                _span(ctypes.c_int64, results),
                counters,
            )
        except _UnrepeatableError:
            return Script(runner=_PYTHON)

    def _slot(self, tensor: Tensor) -> int:
        if id(tensor) not in self._slots:
            raise _UnrepeatableError
        return self._slots[id(tensor)]

    def _result(self, tensor: Tensor | None) -> int:
        if tensor is None:
            return _NOTHING
        return self._slot(tensor) if tensor.numel() else self.add_tensor(tensor)

    def _new_tensor(self, tensor: Tensor, source: Tensor | None) -> NewTensor:
        is_reshaped = source is not None and source.shape != tensor.shape
        if is_reshaped or tensor.dim() > MOST_AXES or tensor.dtype not in _SCALAR_TYPES:
            raise _UnrepeatableError
        copy_of = _NOTHING if source is None else self._slot(source)
        return NewTensor(_SCALAR_TYPES[tensor.dtype], copy_of, tensor.dim(), tuple(tensor.shape), tensor.stride())

    def _run(
        self, launcher: TorchLauncher, tensors: Mapping[str, Tensor], scalars: Scalars
    ) -> tuple[list[AddressPlace], list[ScalarPlace], list[ScriptLaunch]]:
        if not launcher.is_repeatable:
            raise _UnrepeatableError
        plan = launcher.plan
        workspace = torch.empty(launcher.workspace_bytes, dtype=torch.uint8, device="meta")
        bases = [(self.add_tensor(workspace), WORKSPACE_ALIGNMENT, True) if plan.workspace_bytes else None]
        bases += [(self._slot(tensors[name]), slot.alignment_bytes, False) for name, slot in plan.tensors.items()]
        native = launcher.native([tensors[name].data_ptr() for name in plan.tensors])
        _kept.append(native)
        places = [
            AddressPlace(cell, aim and _address(aim), base[0], offset, *base[1:])
            for cell, aim, number, offset in native.cells
            if (base := bases[number])
        ]
        launches = [
            ScriptLaunch(_address(start), function, params, (*launch.grid, *launch.block, launch.lds_bytes))
            for launch, start, function, params in native.launches
        ]
        given = [(cell, scalars[name]) for cell, name in native.scalars if scalars and name in scalars]
        if any(id(value) not in self._floats for _, value in given):
            raise _UnrepeatableError
        cells = [ScalarPlace(ctypes.addressof(cell), self._floats[id(it)], ctypes.sizeof(cell)) for cell, it in given]
        return places, cells, launches


def recorded(call: Callable[[], Any], arguments: Sequence[Any], argument_count: int) -> Any:
    """Makes the call, and leaves a script if one is wanted and every later call of its form will go the same way."""
    is_wanted = len(_kept) < _MOST_KEPT and library.loaded.wants_script()
    outer, recording = this_thread.recording, CallRecording(arguments, argument_count) if is_wanted else None
    this_thread.recording = recording
    try:
        result = call()
    finally:
        this_thread.recording = outer
    if recording and recording.is_typical:
        _kept.append(script := recording.script(result))
        library.loaded.keep_script(ctypes.addressof(script))
    return result


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, in a way that a script can repeat."""
    if tensor.dtype == dtype:
        return tensor
    copy = tensor.to(dtype)
    if recording := this_thread.recording:
        recording.add_tensor(copy, tensor)
    return copy


def _span(kind: Any, items: Sequence[Any]) -> Span:
    _kept.append(array := (kind * len(items))(*items))
    return Span(ctypes.addressof(array), len(items))


def _address(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value


@cache
def _stream_getter() -> int | None:
    """From PyTorch's stable C interface, in the library that PyTorch has loaded."""
    gpu_library = ctypes.CDLL(f"libtorch_{'hip' if torch.version.hip else 'cuda'}.so")
    return _address(gpu_library.aoti_torch_get_current_cuda_stream)
