"""The client that needs no service."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from pydantic import ValidationError

from hipfind.client.base import BaseClient
from hipfind.client.errors import ServiceError
from hipfind.client.forks import renew_in_children
from hipfind.client.loading import open_runtime
from hipfind.engine.engine import Engine
from hipfind.engine.errors import ErrorDetails, StatusError
from hipfind.engine.finds import FindCall
from hipfind.engine.models import BatchRequest, FindRequest, FindTerms
from hipfind.engine.settings import NO_DEVICE, Limits, Settings
from hipfind.kernels.errors import HipfindError
from hipfind.kernels.folders import cache_folder
from hipfind.perfdb.db.location import resolved_location
from hipfind.solvers.find.sharing import Sharing

Request = TypeVar("Request", bound=FindTerms)


class LocalClient(BaseClient):
    """`find` and `find_batch` as on `Client`, answered in this process. Threads can share it.

    `db` is a perf db or a bundle, by default HIPFIND_DB or else hipfind.db. Kernels are compiled and measured in
    child processes, which start at the first find that needs them.
    """

    def __init__(
        self, db: str | os.PathLike[str] | None = None, device: str = "auto", *, sharing: Sharing | None = None
    ) -> None:
        location = resolved_location(db or os.environ.get("HIPFIND_DB") or Settings.db)
        self._settings = Settings(db=location, device=device, cache_dir=cache_folder(), background=False)
        self._device = None if device == NO_DEVICE else open_runtime(device).device
        self._sharing, self._is_closed = sharing, False
        self._codes: dict[str, bytes] = {}
        self._opening = threading.Lock()
        self._inherited: list[Engine | None] = []
        self._opened: Engine | None = Engine(self._settings, self._device, self._sharing)
        renew_in_children(self)

    @property
    def engine(self) -> Engine:
        """For what no request of the API can ask."""
        with self._engine() as engine:
            return engine

    def network_configs(self, device: str | None = None) -> list[str]:
        with self._engine() as engine:
            return engine.network_configs(device)

    def release(self) -> None:
        """Gives back the device memory that measuring took. A later find takes it again."""
        if self._opened and self._opened.measurer:
            self._opened.measurer.release()

    def close(self) -> None:
        with self._opening:
            engine, self._opened, self._is_closed = self._opened, None, True
        if engine:
            engine.close()

    def _renew(self) -> None:
        """The parent's engine is kept untouched, since closing its files here would harm the parent."""
        self._inherited.append(self._opened)
        self._opening, self._opened = threading.Lock(), None

    @contextmanager
    def _engine(self) -> Iterator[Engine]:
        """Raises what `Client` would, so that either can stand in for the other."""
        with self._opening:
            if self._is_closed:
                raise ServiceError("the client is closed")
            engine = self._opened = self._opened or Engine(self._settings, self._device, self._sharing)
        try:
            yield engine
        except HipfindError as error:
            raise ServiceError(str(error), ErrorDetails.of(error).status) from error

    def _find(self, body: dict[str, Any]) -> dict[str, Any]:
        with self._engine() as engine:
            request = _read(FindRequest, body, engine.settings.limits)
            reply = engine.finds.finish(engine.finds.begin(FindCall(request.problem, request.terms())))
        return dict(json.loads(reply.to_json()))

    def _find_batch(self, body: dict[str, Any]) -> list[dict[str, Any]]:
        with self._engine() as engine:
            if refusal := engine.settings.limits.batch_refusal(len(body["problems"])):
                raise StatusError(413, refusal)
            request = _read(BatchRequest, body, engine.settings.limits)
            results = map(engine.finds.finish_entry, engine.finds.begin_batch(request.problems, request.terms()))
            return [
                each.model_dump() if isinstance(each, ErrorDetails) else json.loads(each.to_json()) for each in results
            ]

    def _code(self, code_id: str) -> bytes:
        """It is kept, so that an invoker outlives the client."""
        if code_id not in self._codes:
            with self._engine() as engine:
                self._codes[code_id] = engine.code.get(code_id)
        return self._codes[code_id]


def _read(model: type[Request], body: dict[str, Any], limits: Limits) -> Request:
    if _is_nested_beyond(body, limits.max_json_depth):
        raise StatusError(
            400, f"the request passes the limit of {limits.max_json_depth} levels of nesting (max_json_depth)"
        )
    if (size_bytes := len(json.dumps(body, default=str, skipkeys=True))) > limits.max_body_bytes:
        raise StatusError(
            413, f"the request has {size_bytes} bytes, and the limit is {limits.max_body_bytes} (max_body_bytes)"
        )
    try:
        return model.model_validate(body)
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()[:5])
        raise HipfindError("; ".join(faults)) from None


def _is_nested_beyond(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list | tuple):
        return False
    parts = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_nested_beyond(part, levels - 1) for part in parts)
