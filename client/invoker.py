"""An invoker that can be called on the caller's tensors, and saved to a file."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from hipfind.client.addresses import AddressChecks
from hipfind.client.errors import TensorError
from hipfind.client.forks import renew_in_children
from hipfind.client.frameworks import (
    OwnWorkspaces,
    TorchForm,
    borrow_workspace,
    current_stream,
    mark_written,
    torch_form,
)
from hipfind.client.saved import FetchCode, Provenance, pack, unpack
from hipfind.client.tensors import Place, TensorView, check_fit, view
from hipfind.kernels import invoker as plain
from hipfind.kernels.runtime import NativeInvoker, Prepared

_MAX_REMEMBERED_FORMS = 16


class _Loaded(NamedTuple):
    place: Place
    native: NativeInvoker
    workspaces: OwnWorkspaces


class _PreparedWeights(NamedTuple):
    loaded: _Loaded
    memory: Prepared
    workspace_bytes: int


class Invoker:
    """Launches one problem's kernels. Get one from `Client.find` or `Invoker.load`.

    Threads can share it, and it can be copied and pickled.
    """

    def __init__(self, plan: plain.InvokerPlan, fetch_code: FetchCode, provenance: Provenance | None = None) -> None:
        self.plan = plan
        self.fetch_code = fetch_code
        self._provenance = provenance or Provenance()
        self._count = len(plan.tensors)
        self._pick = itemgetter(*plan.tensors) if self._count > 1 else lambda given: [given[min(plan.tensors)]]
        self._outputs = [index for index, slot in enumerate(plan.tensors.values()) if slot.access != "in"]
        self._check_addresses = AddressChecks(plan.tensors).check
        self._workspace_bytes = plan.workspace_bytes
        self._renew()
        renew_in_children(self)

    def _renew(self) -> None:
        self._lock = threading.Lock()
        self._loaded: dict[Place, _Loaded] = {}
        self._checked_forms: list[tuple[TorchForm, _Loaded]] = []

    @property
    def tensors(self) -> Mapping[str, plain.TensorSlot]:
        """By name, what a call must pass: lengths, strides, dtype, access and alignment_bytes."""
        return self.plan.tensors

    @property
    def scalars(self) -> Mapping[str, float]:
        """The numbers that a call may pass, with their defaults."""
        return self.plan.scalars

    @property
    def network_config(self) -> str | None:
        """The problem that it computes. This, `solver` and `release` are None for a file that does not say."""
        return self._provenance.network_config

    @property
    def solver(self) -> str | None:
        return self._provenance.solver

    @property
    def release(self) -> str | None:
        """The version of hipfind whose client received it."""
        return self._provenance.release

    def __call__(self, *, stream: int | None = None, **arguments: Any) -> None:
        """Queues the launches and returns. The tensors and any scalars are given by name.

        `stream` is a stream's handle. Without it, this is the current stream of the first tensor's library.
        """
        self._call(arguments, stream, None)

    def _call(self, arguments: Mapping[str, Any], stream: int | None, prepared: _PreparedWeights | None) -> None:
        try:
            tensors = self._pick(arguments)
        except KeyError as missing:
            raise TensorError(f"{missing.args[0]} is missing: this invoker takes {self._signature()}") from None
        scalars = self._scalars(arguments) if len(arguments) > self._count else None

        for (fits, address_of, stream_now, mark), loaded in self._checked_forms:  # noqa: B007
            if fits(*tensors):
                addresses, current = list(map(address_of, tensors)), stream_now()
                break
        else:
            current, mark = current_stream(tensors[0]), mark_written
            loaded, addresses, _keep_alive = self._inspect(tensors, current if stream is None else stream)
            if form := torch_form(tensors):
                self._checked_forms = [(form, loaded), *self._checked_forms[: _MAX_REMEMBERED_FORMS - 1]]
        self._check_addresses(addresses)
        if stream is None:
            stream = current

        for index in self._outputs:
            mark(tensors[index])
        size_bytes, memory = self._workspace_bytes, None
        if prepared:
            loaded, memory, size_bytes = prepared
        if not size_bytes:
            loaded.native.launch(addresses, scalars, 0, stream, (), memory)
        elif stream == current and (borrowed := borrow_workspace(size_bytes, tensors[0], loaded.place)):
            loaded.native.launch(addresses, scalars, borrowed[0], stream, (), memory)
        else:
            with self._lock:  # threads on one stream share its workspace, so their launches must not interleave
                loaded.native.launch(addresses, scalars, loaded.workspaces.address(stream), stream, (), memory)

    def prepare(self, *, stream: int | None = None, **weights: Any) -> Callable[..., None]:
        """Does now the launches that depend only on the weights, such as packing them, so that later calls need not.

        The result is called like the invoker, without the tensors given here. If they change, prepare again.
        """
        if unknown := weights.keys() - self.tensors.keys():
            raise TensorError(f"{min(unknown)} is not a tensor of this invoker, which takes {self._signature()}")
        views = {name: view(name, tensor, stream or current_stream(tensor)) for name, tensor in weights.items()}
        for name, given in views.items():
            check_fit(name, given, self.tensors[name], self.plan.backend)
        prepared = None
        if needed := self.plan.prepared_from:
            if missing := [name for name in needed if name not in weights]:
                raise TensorError(f"{missing[0]} is missing: this invoker prepares {', '.join(needed)}")
            prepared = self._prepare(views, current_stream(weights[needed[0]]) if stream is None else stream)

        def run(*, stream: int | None = None, **arguments: Any) -> None:
            if not weights.keys().isdisjoint(arguments):
                raise TensorError(
                    f"{min(weights.keys() & arguments)} was given to prepare, so a call must leave it out"
                )
            self._call(arguments | weights, stream, prepared)

        return run

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the invoker and its code objects to one file, which runs without a service or a compiler."""
        Path(path).write_bytes(pack(self.plan, self.fetch_code, self._provenance))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Invoker:
        """Reads what `save` wrote. The file holds machine code: load only those you would trust as a program."""
        return cls(*unpack(Path(path).read_bytes(), path))

    def __getstate__(self) -> bytes:
        return pack(self.plan, self.fetch_code, self._provenance)

    def __setstate__(self, packed: bytes) -> None:
        Invoker.__init__(self, *unpack(packed, "the pickled invoker"))

    def __repr__(self) -> str:
        source = f": {self.solver} on {self.network_config}" if self.solver else ""
        return f"<Invoker({self._signature()}) for {self.plan.arch}{source}>"

    def _signature(self) -> str:
        return ", ".join([*self.tensors, *(f"{name}={default:g}" for name, default in self.scalars.items())])

    def _scalars(self, arguments: Mapping[str, Any]) -> list[float]:
        scalars = dict(self.plan.scalars)
        for name in arguments.keys() - self.plan.tensors.keys():
            if name not in self.plan.scalars:
                raise TensorError(f"{name} is not an argument: this invoker takes {self._signature()}")
            try:
                scalars[name] = float(arguments[name])
            except (TypeError, ValueError):
                raise TensorError(f"{name} must be a number, not {arguments[name]!r}") from None
        return list(scalars.values())

    def _prepare(self, views: Mapping[str, TensorView], stream: int) -> _PreparedWeights:
        loaded = self._load(views)
        AddressChecks({name: self.tensors[name] for name in views}).check([each.address for each in views.values()])
        addresses = [views[name].address if name in views else 0 for name in self.tensors]
        memory = loaded.native.prepare(addresses, 0, stream)
        return _PreparedWeights(loaded, memory, memory.workspace_bytes() or 0)

    def _inspect(self, tensors: Sequence[Any], stream: int) -> tuple[_Loaded, list[int], object]:
        views = {name: view(name, tensor, stream) for name, tensor in zip(self.tensors, tensors, strict=True)}
        for name, given in views.items():
            check_fit(name, given, self.tensors[name], self.plan.backend)
        return self._load(views), [given.address for given in views.values()], views

    def _load(self, views: Mapping[str, TensorView]) -> _Loaded:
        """The invoker on the device where the tensors are."""
        place, *others = {given.place for given in views.values()}
        if others:
            where = ", ".join(f"{name} is on {given.place}" for name, given in views.items())
            raise TensorError(f"the tensors must be on one device, but {where}")
        with self._lock:
            if place not in self._loaded:
                codes = {code_id: self.fetch_code(code_id) for code_id in self.plan.code_ids}
                native = NativeInvoker(self.plan.model_dump_json(), codes, place.number)
                native.load()
                self._loaded[place] = _Loaded(place, native, OwnWorkspaces(place, self.plan.workspace_bytes))
            return self._loaded[place]
