"""How a command reaches the API. Without --url it starts a private service, so both ways run the same code."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import httpx

from hipfind.engine.settings import NO_DEVICE
from hipfind.kernels.errors import HipfindError
from hipfind.service.cli.options import Connection
from hipfind.service.logs import start_logging

_DEVICE_NAME = re.compile(r"gfx|sm[0-9]|cpu:[0-9]")


class Api:
    """Keyword arguments are those of httpx. A refusal raises HipfindError with the service's own words."""

    def __init__(self, http: httpx.Client) -> None:
        self._http = http

    def get(self, path: str, **params: Any) -> Any:
        return self.json("GET", path, params=given(params))

    def post(self, path: str, **fields: Any) -> Any:
        return self.json("POST", path, json=given(fields))

    def json(self, method: str, path: str, **arguments: Any) -> Any:
        with self.stream(method, path, **arguments) as response:
            try:
                return json.loads(response.read())
            except ValueError:
                raise HipfindError(f"{response.url} did not answer with JSON: is it a hipfind service?") from None

    def events(self, method: str, path: str, **arguments: Any) -> Iterator[tuple[str, Any]]:
        """The name and data of each server-sent event."""
        name = "message"
        with self.stream(method, path, **arguments) as response:
            for field, _, value in (line.partition(": ") for line in response.iter_lines()):
                if field == "event":
                    name = value
                elif field == "data":
                    yield name, json.loads(value)

    @contextmanager
    def stream(self, method: str, path: str, **arguments: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **arguments) as response:
                if not response.is_success:
                    if response.headers.get("content-type") == "application/problem+json":
                        raise HipfindError(json.loads(response.read())["detail"])
                    raise HipfindError(f"{response.url} answered {response.status_code}: is it a hipfind service?")
                yield response
        except httpx.HTTPError as error:
            raise HipfindError(f"no answer from a hipfind service at {self._http.base_url}: {error}") from None


def given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


@contextmanager
def connect(target: Connection, create: bool = True) -> Iterator[Api]:
    """Without `create`, a mistyped name does not become a perf db."""
    start_logging("warning", "text")
    with ExitStack() as stack:
        if target.url:
            from hipfind.client.connecting import open_connections

            yield Api(stack.enter_context(open_connections(target.url, target.token, httpx.Timeout(None, connect=10))))
        else:
            from hipfind.engine.engine import Engine
            from hipfind.perfdb.db.database import Database
            from hipfind.service.http.server import private_service

            if not create:
                Database(target.settings.db, create=False, upgrade=False).close()
            settings = target.settings
            if settings.device != NO_DEVICE and _DEVICE_NAME.match(settings.device):  # a name, and not a selector
                settings = replace(settings, device="auto")
            yield Api(stack.enter_context(private_service(stack.enter_context(Engine(settings)))))
