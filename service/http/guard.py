"""Who may ask: bearer tokens, and the Host and Origin checks that keep foreign web pages out of a local service."""

from __future__ import annotations

import hmac
import ipaddress
import socket
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.types import ASGIApp, Receive, Scope, Send

from hipfind.engine.settings import Settings
from hipfind.kernels.errors import HipfindError
from hipfind.service.http.errors import ApiError, error_response
from hipfind.solvers.spelling.values import shown

MAY_WRITE_KEY = "hipfind.may_write"
"""Where a request's scope says whether it may start work or change anything."""
_SAFE_METHODS = ("GET", "HEAD")
_PROTECTED = ("/v1/", "/metrics")
"""The rest holds no data: the health check, the API's description and the dashboard's files."""
_READING_POSTS = frozenset({"/v1/parse", "/v1/find", "/v1/find/batch", "/v1/find/watch", "/v1/coverage"})
"""These take a read-only token. A find itself refuses to measure for one."""
_CHALLENGE = {"WWW-Authenticate": 'Bearer realm="hipfind"'}
_LEAST_TOKEN_CHARS = 8


def check_exposure(settings: Settings, address: str) -> None:
    """Refuses settings that would open a service on that IP address to others by accident."""
    tokens = (*settings.read_tokens, *settings.write_tokens)
    if tokens and settings.no_auth:
        raise HipfindError("--no-auth contradicts the tokens that are set: leave out one or the other")
    if any(len(token) < _LEAST_TOKEN_CHARS or not token.isascii() for token in tokens):
        raise HipfindError(f"a token needs at least {_LEAST_TOKEN_CHARS} ASCII characters: try `openssl rand -hex 24`")
    if not (tokens or settings.no_auth or ipaddress.ip_address(address).is_loopback):
        raise HipfindError(
            f"other machines could reach {settings.host}, so it needs tokens: set HIPFIND_WRITE_TOKENS (and"
            " HIPFIND_READ_TOKENS for those who may only read), or pass --no-auth to let anyone in"
        )


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._tokens = [(token.encode(), True) for token in settings.write_tokens]
        self._tokens += [(token.encode(), False) for token in settings.read_tokens]
        self._allowed_hosts = frozenset(name.lower() for name in settings.allowed_hosts)
        self._own_hosts = self._allowed_hosts | {"localhost", settings.host.lower(), socket.gethostname().lower()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            try:
                self._check(scope)
            except ApiError as error:
                return await error_response(error)(scope, receive, send)
        await self._app(scope, receive, send)

    def _check(self, scope: Scope) -> None:
        headers = dict(scope["headers"])
        host, path, safe = headers.get(b"host", b""), scope["path"], scope["method"] in _SAFE_METHODS
        # A page can point its own name at this machine, and is then no foreigner to the browser. It has no token.
        if not self._tokens and not _is_own(host, self._own_hosts):
            name = shown(host.decode("latin-1"))
            raise ApiError(403, f"the Host {name} is not a name of this service: allow it with --allow-host")
        if safe and not path.startswith(_PROTECTED):
            return
        origin = headers.get(b"origin")
        if origin is None:
            foreign = headers.get(b"sec-fetch-site") == b"cross-site" and not safe
        else:
            authority = origin.partition(b"://")[2]
            foreign = authority != host and _host_name(authority) not in self._allowed_hosts
        if foreign:
            raise ApiError(403, "a web page from another Origin may not use this service")
        may_write = scope[MAY_WRITE_KEY] = not self._tokens or self._may_write(headers.get(b"authorization", b""))
        if not (may_write or safe or path in _READING_POSTS):
            raise ApiError(403, f"the token is read-only, and {scope['method']} {path[:200]} needs a read-write one")

    def _may_write(self, authorization: bytes) -> bool:
        scheme, _, given = authorization.partition(b" ")
        if scheme.lower() != b"bearer":
            raise ApiError(401, "this service needs a token: send `Authorization: Bearer TOKEN`", _CHALLENGE)
        rights = [may_write for token, may_write in self._tokens if hmac.compare_digest(token, given.strip())]
        if not rights:
            raise ApiError(401, "the token is not one of this service's", _CHALLENGE)
        return any(rights)


def _host_name(authority: bytes) -> str | None:
    try:
        return urlsplit("//" + authority.decode("latin-1")).hostname
    except ValueError:
        return None


@lru_cache(maxsize=64)
def _is_own(host: bytes, names: frozenset[str]) -> bool:
    """An IP address always is: only a name can be pointed somewhere else."""
    name = _host_name(host) or ""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name in names or name.endswith(".localhost")
    return True
