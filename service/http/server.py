"""Running the application: on a port until a signal comes, or privately for the length of one command."""

from __future__ import annotations

import asyncio
import gc
import logging
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import httpx
import uvicorn

from hipfind.engine.engine import Engine
from hipfind.engine.settings import Settings
from hipfind.kernels.errors import HipfindError
from hipfind.service.http.app import create_app
from hipfind.service.http.guard import check_exposure

_BACKLOG = 4096
_LAST_ANSWERS_S = 3
_KEEP_ALIVE_S = 30

_log = logging.getLogger(__name__)


class _UvicornServer(uvicorn.Server):
    def __init__(self, context: Engine) -> None:
        config = uvicorn.Config(
            create_app(context),
            backlog=_BACKLOG,
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            ws="none",
            lifespan="off",
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=int(context.settings.drain_s) + _LAST_ANSWERS_S,
        )
        super().__init__(config)
        self._context = context

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Finds that outlast the drain are ended while their callers can still be told so."""
        self._context.stopping.set()
        ending = asyncio.create_task(self._end_finds())
        await super().shutdown(sockets)
        ending.cancel()

    async def _end_finds(self) -> None:
        await asyncio.sleep(self._context.settings.drain_s)
        if self._context.measurer:
            await asyncio.to_thread(self._context.measurer.close)


def serve(settings: Settings) -> None:
    """Serves until SIGINT or SIGTERM, drains, and raises that signal again."""
    with _listen(settings) as listener, Engine(settings) as context:
        server = _UvicornServer(context)
        address, port = listener.getsockname()[:2]
        url = f"http://[{address}]:{port}" if listener.family == socket.AF_INET6 else f"http://{address}:{port}"
        device = context.measurer.device.id if context.measurer else None
        _log.info("serving on %s", url, extra={"db": context.database.name, "device": device})
        gc.freeze()  # otherwise each full collection walks every imported module, and stalls all requests
        server.run([listener])


def _listen(settings: Settings) -> socket.socket:
    """The address is checked before anything listens on it."""
    try:
        found = socket.getaddrinfo(
            settings.host or None, settings.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        family, _, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        check_exposure(settings, str(address[0]))
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        raise HipfindError(f"cannot listen on {settings.host} port {settings.port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def private_service(context: Engine) -> Iterator[httpx.Client]:
    """A client of the application, which a thread serves on a socket that only this user can open."""
    with tempfile.TemporaryDirectory(prefix="hipfind-") as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path := f"{folder}/api")
        listener.listen()
        server = _UvicornServer(context)
        thread = threading.Thread(target=server.run, args=([listener],), name="private service", daemon=True)
        gc.freeze()
        thread.start()
        try:
            transport = httpx.HTTPTransport(uds=path, verify=False)  # there is no TLS, so skip loading certificates
            with httpx.Client(base_url="http://localhost", transport=transport, timeout=None) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()
