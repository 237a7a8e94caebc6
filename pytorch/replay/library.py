"""replay.cpp, built against the installed PyTorch and kept in the compile cache. Without it, every call runs Python."""

from __future__ import annotations

import atexit
import ctypes
import logging
import os
import subprocess
import tempfile
import threading
from contextlib import suppress
from ctypes import Structure, c_char_p, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch

from hipfind.kernels.backends.cpu import compiler_command, compiler_version, load_library
from hipfind.kernels.cache import CodeCache
from hipfind.kernels.errors import CompileError, HipfindError
from hipfind.torch.replay.naming import SOURCE, replayer_id
from hipfind.torch.tally import NOTES

MOST_AXES = 8
_TORCH = Path(torch.__file__).parent
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "new_replayer": (c_void_p, c_char_p, c_char_p, c_char_p),
    "install": (None, c_void_p),
    "uninstall": (None, c_void_p),
    "wants_script": (ctypes.c_bool,),
    "keep_script": (None, c_void_p),
    "forget_scripts": (None,),
    "start_after_fork": (None,),
}

_log = logging.getLogger("hipfind.torch")
_builder: threading.Thread | None = None
loaded: Any = None
"""The library, once it is there."""


class Span(Structure):
    _fields_ = (("items", c_void_p), ("count", c_int64))


class NewTensor(Structure):
    _fields_ = (
        *((name, c_int64) for name in ("dtype", "copy_of", "rank")),
        *((name, c_int64 * MOST_AXES) for name in ("lengths", "strides")),
    )


class AddressPlace(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("cell", "aim")),
        *((name, c_int64) for name in ("slot", "offset", "alignment", "rounds_up")),
    )


class ScalarPlace(Structure):
    _fields_ = (("cell", c_void_p), ("argument", c_int64), ("bytes", c_int64))


class ScriptLaunch(Structure):
    _fields_ = (*((name, c_void_p) for name in ("start", "function", "params")), ("sizes", c_int64 * 7))


class Script(Structure):
    _fields_ = (
        ("runner", c_int64),
        ("current_stream", c_void_p),
        *((name, Span) for name in ("tensors", "places", "scalars", "launches", "results", "counters")),
    )


def request(db: str | None = None, wait: bool = False) -> None:
    """Loads it from the cache or from `db`, if that is a bundle. Or else starts to build it, which takes seconds."""
    global _builder
    if _builder is None:
        code_id = replayer_id() or ""
        code = CodeCache().get(code_id) or (_in_bundle(Path(db), code_id) if db else None)
        _builder = threading.Thread(target=_load, args=(code_id, code), name="hipfind-build", daemon=True)
        _builder.start()
        wait = wait or code is not None or compiler_version() == "none"
    if wait:
        _builder.join()


def _in_bundle(path: Path, code_id: str) -> bytes | None:
    from hipfind.perfdb.db.database import Database, is_bundle
    from hipfind.perfdb.results.store import Store

    with suppress(HipfindError, OSError):  # the first find meets the same error, and warns
        if is_bundle(path := path.expanduser().absolute()):
            with Database(path) as bundle:
                return Store(bundle).code(code_id)
    return None


def _load(code_id: str, code: bytes | None) -> None:
    global loaded
    try:
        if code is None:
            CodeCache().put(code_id, code := _build())
        library = load_library(code)
    except (HipfindError, OSError) as error:
        _log.info("the replayer cannot be built or loaded: %s", error)
        cause = str(error).strip().partition("\n")[0]
        NOTES.append(f"Every call went through Python, which can slow a job that the host limits: {cause}")
        return
    for name, (result, *parameters) in _FUNCTIONS.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    os.register_at_fork(after_in_child=library.start_after_fork)
    loaded = library


def _build() -> bytes:
    flags = ["-std=c++20", "-O1", "-fPIC", "-shared", "-s", "-w", "-fvisibility=hidden", f"-I{_TORCH / 'include'}"]
    flags.append(f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}")
    with tempfile.TemporaryDirectory(prefix="hipfind-") as folder:
        built = Path(folder, "replay.so")
        command = [
            *compiler_command(),
            *flags,
            str(SOURCE),
            "-o",
            str(built),
            f"-L{_TORCH / 'lib'}",
            "-ltorch_cpu",
            "-lc10",
        ]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace") as compiler:
            atexit.register(compiler.kill)
            errors = compiler.communicate()[1]
        if compiler.returncode:
            raise CompileError(errors or "the C++ compiler was stopped")
        return built.read_bytes()
