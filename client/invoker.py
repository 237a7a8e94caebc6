"""An invoker that can be called on the caller's tensors, and saved to a file."""

from __future__ import annotations

import io
import os
import sys
import threading
import zipfile
import zlib
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from hipfind.client.errors import TensorError
from hipfind.client.frameworks import OwnWorkspaces, borrow_workspace, current_stream, torch_stream
from hipfind.client.tensors import CPU, Place, check_fit, view
from hipfind.kernels import invoker as plain
from hipfind.kernels.backends import open_device
from hipfind.kernels.backends.base import Runtime
from hipfind.kernels.errors import DeviceError, HipfindError
from hipfind.kernels.launch import LoadedInvoker

_PLAN_FILE = "invoker.json"
_MAX_REMEMBERED_FORMS = 64


class _Loaded(NamedTuple):
    place: Place
    launch: LoadedInvoker
    workspaces: OwnWorkspaces


class Invoker:
    """Launches one problem's kernels. Get one from `Client.find` or `Invoker.load`. Threads can share it."""

    def __init__(self, plan: plain.Invoker, fetch_code: Callable[[str], bytes]) -> None:
        self._plan = plan
        self._fetch_code = fetch_code
        self._alignments = [(name, slot.alignment_bytes) for name, slot in plan.tensors.items()]
        self._lock = threading.Lock()
        self._loaded: dict[Place, _Loaded] = {}
        self._checked_forms: dict[object, _Loaded] = {}

    @property
    def tensors(self) -> Mapping[str, plain.TensorSlot]:
        """By name, what a call must pass: lengths, strides, dtype, access and alignment_bytes."""
        return self._plan.tensors

    @property
    def scalars(self) -> Mapping[str, float]:
        """The numbers that a call may pass, with their defaults."""
        return self._plan.scalars

    def __call__(self, *, stream: int | None = None, **arguments: Any) -> None:
        """Queues the launches and returns. The tensors and any scalars are given by name.

        `stream` is a stream's handle. Without it, this is the current stream of the first tensor's library.
        """
        try:
            tensors = [arguments[name] for name, _ in self._alignments]
        except KeyError as missing:
            raise TensorError(f"{missing.args[0]} is missing: this invoker takes {self._signature()}") from None
        scalars = self._scalars(arguments) if len(arguments) > len(tensors) else None

        form = _torch_form(tensors)
        if loaded := self._checked_forms.get(form):
            addresses = [tensor.data_ptr() for tensor in tensors]
            current = 0 if loaded.place == CPU else torch_stream(loaded.place.number)
        else:
            current = current_stream(tensors[0])
            loaded, addresses, _keep_alive = self._inspect(tensors, current if stream is None else stream)
            if form and len(self._checked_forms) < _MAX_REMEMBERED_FORMS:
                self._checked_forms[form] = loaded
        named = self._by_name(addresses)
        if stream is None:
            stream = current

        with self._lock:
            workspace = 0
            if size_bytes := self._plan.workspace_bytes:
                borrowed = borrow_workspace(size_bytes, tensors[0], loaded.place) if stream == current else None
                workspace = borrowed[0] if borrowed else loaded.workspaces.address(stream)
            loaded.launch(named, workspace, scalars, stream)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the invoker and its code objects to one file, which runs without a service or a compiler."""
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(_PLAN_FILE, self._plan.model_dump_json(indent=1))
            for code_id in self._plan.code_ids:
                archive.writestr(code_id, self._fetch_code(code_id))
        Path(path).write_bytes(packed.getvalue())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Invoker:
        """Reads what `save` wrote. The file holds machine code: load only those you would trust as a program."""
        try:
            with zipfile.ZipFile(path) as archive:
                plan = plain.Invoker.model_validate_json(archive.read(_PLAN_FILE))
                codes = {code_id: archive.read(code_id) for code_id in plan.code_ids}
        except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, EOFError, NotImplementedError) as error:
            raise HipfindError(f"{path} is damaged, or is not an invoker that this version reads: {error}") from error
        return cls(plan, codes.__getitem__)

    def __repr__(self) -> str:
        return f"<Invoker({self._signature()}) for {self._plan.arch}>"

    def _signature(self) -> str:
        return ", ".join([*self.tensors, *(f"{name}={default:g}" for name, default in self.scalars.items())])

    def _scalars(self, arguments: Mapping[str, Any]) -> dict[str, float]:
        scalars = {}
        for name in arguments.keys() - self._plan.tensors.keys():
            if name not in self._plan.scalars:
                raise TensorError(f"{name} is not an argument: this invoker takes {self._signature()}")
            try:
                scalars[name] = float(arguments[name])
            except (TypeError, ValueError):
                raise TensorError(f"{name} must be a number, not {arguments[name]!r}") from None
        return scalars

    def _inspect(self, tensors: list[Any], stream: int) -> tuple[_Loaded, list[int], object]:
        views = {name: view(name, tensor, stream) for name, tensor in zip(self.tensors, tensors, strict=True)}
        for name, given in views.items():
            check_fit(name, given, self.tensors[name], self._plan.backend)
        places = {given.place for given in views.values()}
        if len(places) > 1:
            where = ", ".join(f"{name} is on {given.place}" for name, given in views.items())
            raise TensorError(f"the tensors must be on one device, but {where}")
        return self._load(places.pop()), [given.address for given in views.values()], views

    def _by_name(self, addresses: list[int]) -> dict[str, int]:
        """Makes the checks that depend on the addresses, which change from call to call."""
        named = {}
        for (name, alignment_bytes), address in zip(self._alignments, addresses, strict=True):
            if not address:
                raise TensorError(f"{name} has no memory")
            if address % alignment_bytes:
                raise TensorError(f"{name} must be aligned to {alignment_bytes} bytes, but it starts at {address:#x}")
            named[name] = address
        if len(set(addresses)) < len(addresses):
            for name, address in named.items():
                if self.tensors[name].access != "in" and addresses.count(address) > 1:
                    raise TensorError(f"{name} is an output, so no other argument may share its memory")
        return named

    def _load(self, place: Place) -> _Loaded:
        with self._lock:
            if place not in self._loaded:
                arch = self._plan.arch
                runtime = _runtime(arch.replace("-", ":") if place == CPU else str(place))
                if runtime.target.arch != arch:
                    raise DeviceError(f"this invoker was built for {arch}, but {place} is a {runtime.target.arch}")
                modules = {code_id: _module(runtime, self._fetch_code(code_id)) for code_id in self._plan.code_ids}
                launch = LoadedInvoker(runtime, self._plan, modules)
                self._loaded[place] = _Loaded(place, launch, OwnWorkspaces(runtime, self._plan.workspace_bytes))
            return self._loaded[place]


def _torch_form(tensors: list[Any]) -> object:
    """All that the checks read of PyTorch tensors, so that a call like an earlier one skips them. Else None."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensors[0], torch.Tensor):
        return None
    try:
        return tuple([(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in tensors])
    except (AttributeError, RuntimeError):  # another library's tensor among them, or a sparse one
        return None


_runtime = cache(open_device)


@cache
def _module(runtime: Runtime, code: bytes) -> object:
    """Never unloaded: invokers share modules, and a captured graph may outlive its invoker."""
    return runtime.load(code)
