"""Talking to a hipfind service."""

from __future__ import annotations

import base64
import hashlib
import os
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from hipfind.client.base import BaseClient
from hipfind.client.errors import ServiceError
from hipfind.client.forks import renew_in_children

if TYPE_CHECKING:  # it is slow to import, and a job with no service never needs it
    import httpx


class Client(BaseClient):
    """A connection to a service. Threads can share it, and a forked process gets connections of its own.

    `token` defaults to HIPFIND_TOKEN. There is no `timeout_s` by default, since a tuning find can take minutes.
    """

    def __init__(
        self, url: str = "http://127.0.0.1:8642", token: str | None = None, timeout_s: float | None = None
    ) -> None:
        self._url = url
        self._token = token or os.environ.get("HIPFIND_TOKEN")
        self._timeout_s = timeout_s
        self._is_closed = False
        self._codes: dict[str, bytes] = {}
        self._fetching = threading.Lock()
        self._connections: httpx.Client | None = self._connect()
        renew_in_children(self)

    def network_configs(self, device: str | None = None) -> list[str]:
        query = f"?device={quote(device, safe='')}" if device else ""
        return list(self._json("GET", f"/v1/network-configs{query}"))

    def close(self) -> None:
        self._is_closed = True
        if self._connections:
            self._connections.close()

    def _renew(self) -> None:
        self._fetching = threading.Lock()
        self._connections = None

    def _connect(self) -> httpx.Client:
        import httpx

        from hipfind.client.connecting import open_connections

        return open_connections(self._url, self._token, httpx.Timeout(self._timeout_s, connect=self._timeout_s or 10.0))

    @property
    def _http(self) -> httpx.Client:
        self._connections = self._connections or self._connect()
        return self._connections

    def _find(self, body: dict[str, Any]) -> dict[str, Any]:
        return dict(self._json("POST", "/v1/find", body))

    def _find_batch(self, body: dict[str, Any]) -> list[dict[str, Any]]:
        return list(self._json("POST", "/v1/find/batch", body)["results"])

    def _json(self, method: str, path: str, body: Mapping[str, Any] | None = None) -> Any:
        try:
            return self._request(method, path, body).json()
        except ValueError as error:
            raise ServiceError(f"{self._http.base_url} did not answer with JSON: is it a hipfind service?") from error

    def _code(self, code_id: str) -> bytes:
        with self._fetching:
            if code_id not in self._codes:
                response = self._request("GET", f"/v1/code/{quote(code_id, safe='')}")
                digest = f"sha-256=:{base64.b64encode(hashlib.sha256(response.content).digest()).decode()}:"
                if digest not in response.headers.get_list("Repr-Digest", split_commas=True):
                    raise ServiceError(f"the code object {code_id} does not match its digest, so it was not loaded")
                self._codes[code_id] = response.content
            return self._codes[code_id]

    def _request(self, method: str, path: str, body: Mapping[str, Any] | None = None) -> httpx.Response:
        import httpx

        if self._is_closed:
            raise ServiceError("the client is closed")
        try:
            response = self._http.request(method, path, json=body)
        except httpx.HTTPError as error:
            raise ServiceError(f"no answer from a hipfind service at {self._http.base_url}: {error}") from error
        if not response.is_success:
            is_problem = response.headers.get("Content-Type", "").startswith("application/problem+json")
            cause = response.json()["detail"] if is_problem else f"{response.url} answered {response.status_code}"
            raise ServiceError(cause, response.status_code)
        return response
