"""An invoker that can be called on the caller's tensors, and saved to a file."""

from __future__ import annotations

import io
import math
import os
import threading
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from hipfind.client.errors import TensorError
from hipfind.client.frameworks import OwnWorkspaces, TorchForm, borrow_workspace, current_stream, torch_form
from hipfind.client.tensors import CPU, Place, check_fit, view
from hipfind.kernels import invoker as plain
from hipfind.kernels.backends import open_device
from hipfind.kernels.backends.base import Runtime
from hipfind.kernels.errors import DeviceError, HipfindError
from hipfind.kernels.launch import LoadedInvoker

_PLAN_FILE = "invoker.json"
_MAX_REMEMBERED_FORMS = 16


class _Loaded(NamedTuple):
    place: Place
    launch: LoadedInvoker
    workspaces: OwnWorkspaces


class Invoker:
    """Launches one problem's kernels. Get one from `Client.find` or `Invoker.load`. Threads can share it."""

    def __init__(self, plan: plain.Invoker, fetch_code: Callable[[str], bytes]) -> None:
        self._plan = plan
        self._fetch_code = fetch_code
        self._count = len(plan.tensors)
        self._pick = itemgetter(*plan.tensors) if self._count > 1 else lambda given: [given[min(plan.tensors)]]
        self._alignment_bytes = math.lcm(*(slot.alignment_bytes for slot in plan.tensors.values()))
        self._workspace_bytes = plan.workspace_bytes
        self._lock = threading.Lock()
        self._loaded: dict[Place, _Loaded] = {}
        self._checked_forms: list[tuple[TorchForm, _Loaded]] = []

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
            tensors = self._pick(arguments)
        except KeyError as missing:
            raise TensorError(f"{missing.args[0]} is missing: this invoker takes {self._signature()}") from None
        scalars = self._scalars(arguments) if len(arguments) > self._count else None

        for (fits, address_of, stream_now), loaded in self._checked_forms:  # noqa: B007
            if fits(*tensors):
                addresses, current = list(map(address_of, tensors)), stream_now()
                break
        else:
            current = current_stream(tensors[0])
            loaded, addresses, _keep_alive = self._inspect(tensors, current if stream is None else stream)
            if form := torch_form(tensors):
                self._checked_forms = [(form, loaded), *self._checked_forms[: _MAX_REMEMBERED_FORMS - 1]]
        if math.gcd(*addresses) % self._alignment_bytes or len({0, *addresses}) <= self._count:
            self._check_addresses(addresses)
        if stream is None:
            stream = current

        with self._lock:
            workspace = 0
            if size_bytes := self._workspace_bytes:
                borrowed = borrow_workspace(size_bytes, tensors[0], loaded.place) if stream == current else None
                workspace = borrowed[0] if borrowed else loaded.workspaces.address(stream)
            loaded.launch.run(addresses, workspace, scalars, stream)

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

    def _inspect(self, tensors: Sequence[Any], stream: int) -> tuple[_Loaded, list[int], object]:
        views = {name: view(name, tensor, stream) for name, tensor in zip(self.tensors, tensors, strict=True)}
        for name, given in views.items():
            check_fit(name, given, self.tensors[name], self._plan.backend)
        places = {given.place for given in views.values()}
        if len(places) > 1:
            where = ", ".join(f"{name} is on {given.place}" for name, given in views.items())
            raise TensorError(f"the tensors must be on one device, but {where}")
        return self._load(places.pop()), [given.address for given in views.values()], views

    def _check_addresses(self, addresses: list[int]) -> None:
        """Needed only if they are not all distinct, other than 0 and aligned as the strictest must be."""
        for (name, slot), address in zip(self.tensors.items(), addresses, strict=True):
            if not address:
                raise TensorError(f"{name} has no memory")
            if address % (needed := slot.alignment_bytes):
                raise TensorError(f"{name} must be aligned to {needed} bytes, but it starts at {address:#x}")
            if slot.access != "in" and addresses.count(address) > 1:
                raise TensorError(f"{name} is an output, so no other argument may share its memory")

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


_runtime = cache(open_device)


@cache
def _module(runtime: Runtime, code: bytes) -> object:
    """Never unloaded: invokers share modules, and a captured graph may outlive its invoker."""
    return runtime.load(code)
