"""The engine's finds as coroutines, which never block the event loop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, TypeVar

import anyio
from starlette.types import Scope

from hipfind.engine.cache import MAX_KEY_BYTES
from hipfind.engine.engine import Engine
from hipfind.engine.errors import ErrorDetails
from hipfind.engine.finds import AwaitedFind, FindCall, Reply
from hipfind.engine.models import BatchRequest
from hipfind.kernels.errors import HipfindError

T = TypeVar("T")
REQUEST_KEY = "hipfind.request_key"
"""Where a find's scope holds what a repeat of it can be recognised by."""
_LOOKUP_THREADS = 4
"""Looking up is mostly Python. With more threads, a crowd that asks for one problem would each build the answer."""


def request_key(scope: Scope, body: bytes) -> Hashable | None:
    """All that validation looks at, so a request with a known key is known to be valid."""
    content_type = next((value for name, value in scope["headers"] if name == b"content-type"), b"")
    return (content_type, body) if len(content_type) + len(body) <= MAX_KEY_BYTES else None


class AsyncFinds:
    def __init__(self, engine: Engine) -> None:
        self._finds, self._cache = engine.finds, engine.cache
        self._limiter = anyio.CapacityLimiter(_LOOKUP_THREADS)

    async def recall(self, key: Hashable) -> Reply | None:
        if self._cache.get(key) and self._cache.is_due():
            with suppress(HipfindError):  # while the perf db is away, what was read from it is still served
                await self._in_thread(self._cache.check)
        return self._finds.recall(key)

    async def begin(self, call: FindCall) -> Reply | AwaitedFind:
        return await self._in_thread(self._finds.begin, call)

    async def finish(self, begun: Reply | AwaitedFind) -> Reply:
        if not isinstance(begun, AwaitedFind):
            return begun
        await asyncio.wrap_future(begun.measurement.done)
        return await self._in_thread(self._finds.finish, begun)

    async def batch(self, request: BatchRequest, may_measure: bool) -> list[bytes]:
        """For each problem, an answer or an error's details as JSON."""
        results = []
        for begun in await asyncio.to_thread(self._finds.begin_batch, request.problems, request.terms(), may_measure):
            try:
                result = begun if isinstance(begun, ErrorDetails) else await self.finish(begun)
            except HipfindError as error:
                result = ErrorDetails.of(error)
            results.append(result.model_dump_json().encode() if isinstance(result, ErrorDetails) else result.to_json())
        return results

    async def _in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await anyio.to_thread.run_sync(function, *arguments, limiter=self._limiter)
