"""The child's side of a `Runner`."""

from __future__ import annotations

import pickle
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from hipfind.kernels import children
from hipfind.kernels.errors import HipfindError, OutOfMemoryError

SET_PATH = "set the import path"
"""The first request. It lets the child import the same plug-ins as its parent."""


def serve(make_handler: Callable[[], object]) -> NoReturn:
    """Each request names a method of the handler."""
    handler = make_handler()
    children.serve(lambda request: _reply(handler, request))


def _reply(handler: object, request: bytearray) -> object:
    try:
        method, args = pickle.loads(request)
        if method == SET_PATH:
            sys.path[:] = args
            return None
        return getattr(handler, method)(*args)
    except HipfindError as error:
        return error
    except MemoryError:
        return OutOfMemoryError("the host is out of memory")
    except Exception:
        return RuntimeError(f"the runner failed:\n{traceback.format_exc()}")
