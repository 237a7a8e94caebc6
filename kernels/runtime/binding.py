"""Finding the launcher's library, and declaring the functions of hipfind.h to ctypes."""

from __future__ import annotations

import ctypes
import os
import threading
from ctypes import POINTER, c_char_p, c_double, c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from hipfind.kernels.errors import CompileError
from hipfind.kernels.runtime import building

_INSTALLED = building.SOURCE_FOLDER / "lib"
_SIZES = (c_void_p, c_size_t)
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "last_error": (c_char_p,),
    "invoker_create": (c_int, c_char_p, c_size_t, c_void_p, c_size_t, c_int, c_void_p),
    "invoker_retain": (None, c_void_p),
    "invoker_release": (None, c_void_p),
    "load": (c_int, c_void_p),
    "unload_unused_code": (None,),
    "workspace_bytes": (c_int, c_void_p, *_SIZES, c_void_p),
    "launch": (c_int, c_void_p, *_SIZES, c_void_p, c_void_p, c_void_p, c_void_p, c_void_p),
    "dry_run": (c_int, c_void_p, *_SIZES, c_void_p, c_void_p, c_void_p, c_void_p, c_void_p),
    "prepare": (c_int, c_void_p, *_SIZES, c_void_p, c_void_p, c_void_p, c_void_p),
    "prepared_workspace_bytes": (c_int, c_void_p, *_SIZES, c_void_p),
    "prepared_release": (None, c_void_p),
    "prepares": (c_int, c_void_p),
    "tensor_count": (c_size_t, c_void_p),
    "tensor_name": (c_char_p, c_void_p, c_size_t),
    "scalar_count": (c_size_t, c_void_p),
    "scalar_name": (c_char_p, c_void_p, c_size_t),
    "scalar_defaults": (POINTER(c_double), c_void_p),
}
"""Each one's result and parameters."""

_locks: dict[int, threading.Lock] = {}
"""By process id, since a fork may happen during a build."""


def library_is_built() -> bool:
    """Whether `library` needs no compiler. Installing builds it, so this is False only in an edited source tree."""
    return building.is_current(_folder())


def library_path() -> Path:
    """Builds the library first if it is missing or older than its source, which takes some seconds."""
    with _locks.setdefault(os.getpid(), threading.Lock()):
        if not building.is_current(folder := _folder()):
            try:
                building.build_library(folder)
            except (building.LibraryBuildError, OSError) as error:
                raise CompileError(f"cannot build hipfind's launcher: {error}") from error
    return folder / building.LIBRARY_NAME


@cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(library_path()))
    for name, (result, *parameters) in _FUNCTIONS.items():
        function = getattr(loaded, f"hipfind_{name}")
        function.restype, function.argtypes = result, parameters
    return loaded


def _folder() -> Path:
    """Beside the source, where it serves every compile cache. A tree that cannot be written uses the cache."""
    if building.is_current(_INSTALLED) or os.access(_INSTALLED if _INSTALLED.exists() else _INSTALLED.parent, os.W_OK):
        return _INSTALLED
    from hipfind.kernels import folders

    folders.make_private_folder(cache_folder := folders.cache_folder())
    if folders.others_can_write(cache_folder.stat()):
        raise CompileError(f"cannot keep hipfind's launcher in {cache_folder}, since other users can write there")
    return cache_folder / f"launcher-{building.source_digest()[:16]}"
