"""What all routes share: the service's context, limits on bodies, and server-sent events."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import StreamingResponse
from fastapi.routing import APIRoute
from pydantic_core import from_json

from hipfind.engine.engine import Engine
from hipfind.engine.errors import ErrorDetails
from hipfind.service.http.errors import MEDIA_TYPE, ApiError
from hipfind.service.http.guard import MAY_WRITE_KEY
from hipfind.service.http.metrics import ROUTE_KEY

if TYPE_CHECKING:
    from hipfind.engine.settings import Limits

_ERROR = {"description": "An error", "content": {MEDIA_TYPE: {"schema": ErrorDetails.model_json_schema()}}}
_EVENT = {"type": "object", "properties": {"event": {"type": "string"}, "data": {"type": "string"}}}
_JSON_TYPES = ("application/json", "application/x-www-form-urlencoded", "")
"""`curl -d` sends the second unless told otherwise. The guard keeps web pages' forms out by their Origin."""
_VALUES_PER_PROBLEM = 100
_PARSER_DEPTH_FAULT = "recursion limit"


async def _context(request: Request) -> Engine:
    context: Engine = request.app.state.context
    return context


Service = Annotated[Engine, Depends(_context)]
"""The type of a route's parameter that is given the service's context."""


def may_write(request: Request) -> bool:
    return bool(request.scope[MAY_WRITE_KEY])


def api_router(tag: str, prefix: str = "/v1") -> APIRouter:
    """A router whose routes keep the limits. One with no body model can stream an upload from `request.stream()`."""
    return APIRouter(prefix=prefix, tags=[tag], route_class=_LimitedRoute, responses={"4XX": _ERROR, "5XX": _ERROR})


def event(name: str, json_line: bytes) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (name.encode(), json_line)


class EventStream(StreamingResponse):
    """Server-sent events, each made by `event`. A route that sends them gives `DESCRIBED` as its `responses`."""

    media_type = "text/event-stream"
    DESCRIBED: ClassVar[dict[int | str, dict[str, Any]]] = {200: {"content": {media_type: {"schema": _EVENT}}}}

    def __init__(self, events: AsyncIterator[bytes], status_code: int = 200) -> None:
        super().__init__(events, status_code, {"Cache-Control": "no-store", "X-Accel-Buffering": "no"})


class _LimitedRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def limited(request: Request) -> Response:
            request.scope[ROUTE_KEY] = self.path
            limits: Limits = request.app.state.context.settings.limits
            if self.body_field is None:
                return await handle(_LimitedRequest(request, "max_upload_bytes", limits.max_upload_bytes))
            checked = _LimitedRequest(request, "max_body_bytes", limits.max_body_bytes)
            await checked.read_json(limits)
            return await handle(checked)

        return limited


class _LimitedRequest(Request):
    def __init__(self, request: Request, limit_name: str, limit_bytes: int) -> None:
        super().__init__(request.scope, request.receive)
        self._limit_name = limit_name
        self._limit_bytes = limit_bytes
        self._check_size(int(request.headers.get("content-length", 0)))

    async def stream(self) -> Any:
        size_bytes = 0
        async for chunk in super().stream():
            self._check_size(size_bytes := size_bytes + len(chunk))
            yield chunk

    async def read_json(self, limits: Limits) -> None:
        """Parses the body now, because FastAPI would hide the cause of a refusal."""
        media_type = self.headers.get("content-type", "").partition(";")[0].strip().lower()
        if media_type not in _JSON_TYPES:
            raise ApiError(
                415, f"the body must be JSON, sent with Content-Type: application/json, not {media_type[:80]}"
            )
        others = [header for header in self.scope["headers"] if header[0] != b"content-type"]
        self.scope["headers"] = [*others, (b"content-type", b"application/json")]
        del self._headers
        if not (body := await self.body()):
            return
        max_depth, max_values = limits.max_json_depth, _VALUES_PER_PROBLEM * max(limits.max_batch_problems, 1000)
        if len(body) > max_values and await asyncio.to_thread(_has_more_values, body, max_values):
            raise ApiError(
                413,
                f"the body holds over {max_values} JSON values, more than a batch of {limits.max_batch_problems}"
                " problems needs (max_batch_problems)",
            )
        too_deep = ApiError(400, f"the body's JSON passes the limit of {max_depth} levels of nesting (max_json_depth)")
        try:
            self._json = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
        except ValueError as error:
            invalid = ApiError(400, f"the body is not valid JSON: {error}")
            raise too_deep if _PARSER_DEPTH_FAULT in str(error) else invalid from None
        if _is_deeper(self._json, max_depth):
            raise too_deep

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > self._limit_bytes:
            raise ApiError(413, f"the body passes the limit of {self._limit_bytes} bytes ({self._limit_name})")


def _has_more_values(body: bytes, limit: int) -> bool:
    """It counts without parsing, since tiny values take fifty times their size once they are objects."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 4 * limit:  # a value may have a name
        return True
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    return sum(map(outside_strings.count, (b",", b"[", b"{"))) > limit


def _is_deeper(value: object, max_depth: int) -> bool:
    level: list[Any] = [[value]]
    for _ in range(max_depth + 1):
        children = (child for parent in level for child in (parent.values() if type(parent) is dict else parent))
        level = [child for child in children if type(child) in (dict, list)]
        if not level:
            return False
    return True
