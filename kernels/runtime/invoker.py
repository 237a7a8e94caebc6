"""The launcher's invokers and prepared weights, as Python objects. Addresses and streams are plain integers."""

from __future__ import annotations

import ctypes
import struct
import weakref
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from hipfind.kernels.errors import DeviceError, HipfindError, OutOfMemoryError
from hipfind.kernels.runtime.binding import library


class LauncherStatus(IntEnum):
    """hipfind_status."""

    OK = 0
    OUTSIDE_CONDITIONS = 1
    MISALIGNED = 2
    BAD_ARGUMENT = 3
    BAD_DATA = 4
    WRONG_DEVICE = 5
    OUT_OF_MEMORY = 6
    DEVICE_ERROR = 7
    NOT_FOUND = 8


class _CodeRecord(ctypes.Structure):
    """hipfind_code."""

    _fields_ = (("id", ctypes.c_char_p), ("bytes", ctypes.c_char_p), ("size", ctypes.c_size_t))


class _LaunchForm(ctypes.Structure):
    """hipfind_launch_form."""

    _fields_ = (
        ("code_id", ctypes.c_char_p),
        ("kernel", ctypes.c_char_p),
        ("grid", ctypes.c_uint32 * 3),
        ("block", ctypes.c_uint32 * 3),
        ("lds_bytes", ctypes.c_uint32),
        ("argument_count", ctypes.c_size_t),
        ("arguments", ctypes.POINTER(ctypes.c_void_p)),
        ("argument_sizes", ctypes.POINTER(ctypes.c_uint32)),
    )


class FilledLaunch(NamedTuple):
    """One launch, as a driver would get it."""

    code_id: str
    kernel: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    lds_bytes: int
    arguments: list[bytes]


def unload_unused_code() -> None:
    """Unloads the code that no invoker refers to. No graph and no queued launch may need it."""
    library().hipfind_unload_unused_code()


def last_error() -> str:
    """The message of this thread's last failure."""
    return str(library().hipfind_last_error().decode(errors="replace"))


def _check(status: int) -> None:
    if status == LauncherStatus.BAD_DATA:
        raise HipfindError(f"the invoker is damaged, or is not one that this version reads: {last_error()}")
    if status:
        raise (OutOfMemoryError if status == LauncherStatus.OUT_OF_MEMORY else DeviceError)(last_error())


def _packed(sizes: Sequence[int]) -> bytes | None:
    return struct.pack(f"{len(sizes)}q", *sizes) if sizes else None


def _workspace_bytes(query: Callable[..., int], handle: int, sizes: Sequence[int]) -> int | None:
    size_bytes = ctypes.c_size_t()
    status = query(handle, _packed(sizes), len(sizes), ctypes.byref(size_bytes))
    if status == LauncherStatus.OUTSIDE_CONDITIONS:
        return None
    _check(status)
    return size_bytes.value


class Prepared:
    """Weights in the form that an invoker's kernels read, in device memory that is freed with this object."""

    def __init__(self, handle: int) -> None:
        self.handle = handle
        weakref.finalize(self, library().hipfind_prepared_release, handle).atexit = False

    def workspace_bytes(self, sizes: Sequence[int] = ()) -> int | None:
        """That of a launch which is given these weights. It is often 0."""
        return _workspace_bytes(library().hipfind_prepared_workspace_bytes, self.handle, sizes)


class NativeInvoker:
    """Threads can share it. Making one touches no GPU. Only a family's invoker reads `sizes`: the lengths of x."""

    def __init__(self, json_text: str, codes: Mapping[str, bytes], device: int) -> None:
        native, text, made = library(), json_text.encode(), ctypes.c_void_p()
        records = (_CodeRecord * len(codes))(*(_CodeRecord(id.encode(), code, len(code)) for id, code in codes.items()))
        _check(native.hipfind_invoker_create(text, len(text), records, len(codes), device, ctypes.byref(made)))
        self.handle: int = made.value or 0
        self.json_text, self.codes = json_text, codes
        """What it was made from."""
        weakref.finalize(self, native.hipfind_invoker_release, self.handle).atexit = False

        self.tensors: tuple[str, ...] = tuple(
            native.hipfind_tensor_name(made, index).decode() for index in range(native.hipfind_tensor_count(made))
        )
        """The names, in the order in which a launch takes their addresses."""
        self.scalars: dict[str, float] = {
            native.hipfind_scalar_name(made, index).decode(): native.hipfind_scalar_defaults(made)[index]
            for index in range(native.hipfind_scalar_count(made))
        }
        """The defaults, in the order in which a launch takes them."""
        self.prepares = bool(native.hipfind_prepares(made))
        """Whether some launch depends on the weights alone."""
        self._launch = native.hipfind_launch
        self._pack_addresses = struct.Struct(f"{len(self.tensors)}Q").pack
        self._pack_scalars = struct.Struct(f"{len(self.scalars)}d").pack

    def load(self) -> None:
        """Checks the device and loads the code, which the first launch does otherwise."""
        _check(library().hipfind_load(self.handle))

    def workspace_bytes(self, sizes: Sequence[int] = ()) -> int | None:
        """None for sizes outside a family's conditions."""
        return _workspace_bytes(library().hipfind_workspace_bytes, self.handle, sizes)

    def launch(
        self,
        addresses: Sequence[int],
        scalars: Sequence[float] | None,
        workspace: int,
        stream: int,
        sizes: Sequence[int] = (),
        prepared: Prepared | None = None,
    ) -> bool:
        """False, with nothing launched, if an address is misaligned."""
        status = self._launch(
            self.handle,
            _packed(sizes) if sizes else None,
            len(sizes),
            self._pack_addresses(*addresses),
            self._pack_scalars(*scalars) if scalars else None,
            workspace,
            prepared and prepared.handle,
            stream,
        )
        if status and status != LauncherStatus.MISALIGNED:
            _check(status)
        return not status

    def __call__(
        self,
        addresses: Mapping[str, int],
        workspace: int = 0,
        scalars: Mapping[str, float] | None = None,
        stream: int = 0,
        prepared: Prepared | None = None,
    ) -> None:
        """As `launch`, with everything given by name. A misaligned address is an error."""
        numbers = [scalars.get(name, default) for name, default in self.scalars.items()] if scalars else None
        if not self.launch([addresses[name] for name in self.tensors], numbers, workspace, stream, (), prepared):
            raise DeviceError(last_error())

    def dry_run(
        self, addresses: Sequence[int], scalars: Sequence[float] | None, workspace: int, sizes: Sequence[int] = ()
    ) -> list[FilledLaunch]:
        """What `launch` would give the driver. It touches no device."""
        launches = []

        def note(pointer: Any, _: object) -> None:
            form = pointer.contents
            arguments = list(map(ctypes.string_at, form.arguments[: form.argument_count], form.argument_sizes))
            names = form.code_id.decode(), form.kernel.decode()
            launches.append(FilledLaunch(*names, tuple(form.grid), tuple(form.block), form.lds_bytes, arguments))

        visit = ctypes.CFUNCTYPE(None, ctypes.POINTER(_LaunchForm), ctypes.c_void_p)(note)
        numbers = self._pack_scalars(*scalars) if scalars else None
        given = _packed(sizes), len(sizes), self._pack_addresses(*addresses), numbers, workspace
        _check(library().hipfind_dry_run(self.handle, *given, visit, None))
        return launches

    def prepare(self, addresses: Sequence[int], workspace: int, stream: int, sizes: Sequence[int] = ()) -> Prepared:
        """Runs the launches that depend on the weights alone, and waits. Any other address may be 0."""
        made, tensors = ctypes.c_void_p(), self._pack_addresses(*addresses)
        prepare = library().hipfind_prepare
        _check(prepare(self.handle, _packed(sizes), len(sizes), tensors, workspace, stream, ctypes.byref(made)))
        return Prepared(made.value or 0)
