"""dispatcher.cpp, built against the installed PyTorch and kept in the compile cache. This does not import PyTorch."""

from __future__ import annotations

import hashlib
import platform
import subprocess
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from hipfind.kernels import runtime
from hipfind.kernels.cache import CodeCache
from hipfind.kernels.errors import CompileError

_SOURCE = Path(__file__).with_name("dispatcher.cpp")
_LAUNCHER = Path(runtime.__file__).parent
_FLAGS = ("-std=c++20", "-O1", "-pipe", "-fPIC", "-shared", "-s", "-w", "-fvisibility=hidden")


def cached() -> dict[str, bytes]:
    """By its id, if it has been built on this machine."""
    code_id = _code_id()
    return {code_id: code} if code_id and (code := CodeCache().get(code_id)) else {}


def fetch_or_build(bundle: str | None) -> bytes:
    """Building takes some seconds, which go on reading PyTorch's headers."""
    if (code_id := _code_id()) is None:
        raise CompileError("PyTorch is not installed")
    if code := CodeCache().get(code_id):
        return code
    if not (code := _in_bundle(bundle, code_id) if bundle else None):
        code = _build()
    CodeCache().put(code_id, code)
    return code


def _torch_folder() -> Path | None:
    return Path(spec.origin).parent if (spec := find_spec("torch")) and spec.origin else None


@cache
def _code_id() -> str | None:
    """It names the sources, the build of PyTorch and the processor."""
    if (torch := _torch_folder()) is None:
        return None
    headers = (*sorted(_SOURCE.parent.glob("*.hpp")), _LAUNCHER / "formulas.hpp", _LAUNCHER / "hipfind.h")
    files = (_SOURCE, *headers, torch / "version.py")
    return hashlib.sha256(b"".join(map(Path.read_bytes, files)) + platform.machine().encode()).hexdigest()


def _in_bundle(path: str, code_id: str) -> bytes | None:
    from hipfind.perfdb.db.database import Database
    from hipfind.perfdb.results.store import Store

    with Database(path) as bundle:
        return Store(bundle).code(code_id)


def _build() -> bytes:
    from hipfind.kernels.backends.cpu import compiler_command

    torch = _torch_folder()
    assert torch
    with tempfile.TemporaryDirectory(prefix="hipfind-") as folder:
        built = Path(folder, "dispatcher.so")
        command = [*compiler_command(), *_FLAGS, f"-I{torch / 'include'}", f"-I{_LAUNCHER}", str(_SOURCE)]
        command += ["-o", str(built), f"-L{torch / 'lib'}", "-ltorch_cpu", "-lc10"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            raise CompileError(done.stderr or "the C++ compiler was stopped")
        return built.read_bytes()
