"""The hot path: a find whose very bytes have been answered before is answered again without routing or parsing."""

from __future__ import annotations

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hipfind.service.http.finding import REQUEST_KEY, AsyncFinds, request_key
from hipfind.service.http.metrics import ROUTE_KEY

FIND_PATH = "/v1/find"


class Shortcut:
    def __init__(self, app: ASGIApp, finds: AsyncFinds) -> None:
        self._app = app
        self._finds = finds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") != FIND_PATH or scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        first = await receive()
        key = scope[REQUEST_KEY] = None if first.get("more_body") else request_key(scope, first.get("body", b""))
        if reply := await self._finds.recall(key):
            answer = reply.to_json()
            scope[ROUTE_KEY] = FIND_PATH
            headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(answer))]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            return await send({"type": "http.response.body", "body": answer})
        unread = [first]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, receive_again, send)
