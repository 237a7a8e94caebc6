"""The child's side of a `Runner`: it answers the parent's requests, and dies with the parent."""

from __future__ import annotations

import fcntl
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NoReturn

from hipfind.kernels.errors import HipfindError, OutOfMemoryError


def serve(make_handler: Callable[[], object]) -> NoReturn:
    """Each request names a method of the handler. The command line holds the connection and the lifeline."""
    _die_with_parent(int(sys.argv[2]))
    connection = Connection(int(sys.argv[1]))
    with suppress(EOFError, OSError):
        sys.path[:] = connection.recv()
        handler = make_handler()
        while True:
            connection.send(_reply(handler, connection.recv_bytes()))
    os._exit(0)


def _reply(handler: object, request: bytes) -> object:
    try:
        method, args = pickle.loads(request)
        return getattr(handler, method)(*args)
    except HipfindError as error:
        return error
    except MemoryError:
        return OutOfMemoryError("the host is out of memory")
    except Exception:
        return RuntimeError(f"the runner failed:\n{traceback.format_exc()}")


def _die_with_parent(lifeline: int) -> None:
    """The system sends SIGKILL when the pipe's other end closes, even while a kernel holds this process in a loop."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    with suppress(OSError):  # SIGIO, the default, ends a process too
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
