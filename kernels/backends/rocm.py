"""Chooses which copy of ROCm's libraries a process uses, and opens hip-python's bindings on it.

A machine can have several: PyTorch's wheel brings its own. Two runtimes in one process do not know each other's
streams and memory, so hipfind must use the one that PyTorch does.
"""

from __future__ import annotations

import ctypes
import importlib
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hipfind.kernels.errors import DeviceError

FOLDER_VARIABLE = "HIPFIND_ROCM_LIB"
_RUNTIME, _COMPILER = "amdhip64", "hiprtc"
_WHEEL_PACKAGES = ("torch", "_rocm_sdk_core")
"""PyTorch's wheels have ROCm in their own `lib` folder, or from 2.14 on in that of a package beside them."""


def runtime() -> Any:
    """hip-python's `hip` module. Raises DeviceError where ROCm is missing, or where the process has two runtimes."""
    _refuse_two_runtimes()
    bindings = _bindings("hip", _RUNTIME, probe="hipRuntimeGetVersion")
    _refuse_two_runtimes()
    return bindings


@cache
def compiler() -> Any:
    """hip-python's `hiprtc` module, on the library that belongs to the runtime."""
    return _bindings("hiprtc", _COMPILER, probe="hiprtcVersion")


def library_path(name: str = _RUNTIME) -> Path | None:
    """The file that hipfind takes for a library such as `hiprtc`, or None to leave the search to hip-python.

    PyTorch's copy counts even before PyTorch is imported, since an import may follow and would load it.
    """
    if loaded := loaded_copies(name):
        return loaded[0]
    folders = [each.parent for each in loaded_copies(_RUNTIME)]
    if named := os.environ.get(FOLDER_VARIABLE):
        if not _file_in(Path(named), _RUNTIME):
            raise DeviceError(f"{FOLDER_VARIABLE} names {named}, which has no lib{_RUNTIME}.so")
        folders.append(Path(named))
    for package in _WHEEL_PACKAGES:
        with suppress(ValueError):  # a module that something put in sys.modules by hand
            if found := find_spec(package):
                folders += [Path(each, "lib") for each in found.submodule_search_locations or ()]
    return next(filter(None, (_file_in(folder, name) for folder in folders)), None)


def child_environment() -> dict[str, str]:
    """What a child process needs in its environment to use the same copy as this one."""
    folders = [each.parent for each in loaded_copies(_RUNTIME) if _file_in(each.parent, _RUNTIME)]
    return {FOLDER_VARIABLE: str(folders[0])} if folders else {}


def loaded_copies(name: str = _RUNTIME) -> list[Path]:
    """The files of a library that are mapped into this process."""
    if sys.platform != "linux":  # elsewhere the search is left to hip-python
        return []
    pattern = rf" (/.*/lib{name}(?:-[0-9a-f]+)?\.so[^/\s]*)(?: \(deleted\))?$"
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    lines = "\n".join(line for line in maps.splitlines() if name in line)
    return list(map(Path, dict.fromkeys(re.findall(pattern, lines, re.MULTILINE))))


def _refuse_two_runtimes() -> None:
    if len(copies := loaded_copies(_RUNTIME)) > 1:
        raise DeviceError(
            f"two copies of the HIP runtime are loaded, {copies[0]} and {copies[1]}, and neither knows the other's"
            f" streams and memory. Import PyTorch before anything else that uses HIP, and check that neither"
            f" LD_PRELOAD nor {FOLDER_VARIABLE} names another copy"
        )


def _file_in(folder: Path, name: str) -> Path | None:
    """The library under its plain name, or else under a versioned one."""
    return min(folder.glob(f"lib{name}.so*"), default=None)


@cache
def _bindings(module: str, library: str, probe: str) -> Any:
    """The bindings open their library at their first call, which `probe` names."""
    try:
        bindings = getattr(importlib.import_module("hip"), module)
        with _opening(library_path(library)):
            getattr(bindings, probe)()
    except ImportError as error:
        raise DeviceError(f"the hip device needs the hip-python package ({error})") from error
    except (RuntimeError, OSError) as error:
        raise DeviceError(
            f"ROCm was not found: install PyTorch's ROCm wheel, or put ROCm's lib folder in LD_LIBRARY_PATH ({error})"
        ) from error
    return bindings


@contextmanager
def _opening(library: Path | None) -> Iterator[None]:
    """Makes hip-python open that file. It has no setting for this, but asks one function for the path."""
    if not library:
        yield
        return
    # The runtime and hiprtc ask for comgr by its versioned name, which a wheel's file may lack. A loaded one answers.
    if comgr := _file_in(library.parent, "amd_comgr"):
        with suppress(OSError):
            ctypes.CDLL(str(comgr))
    paths: Any = importlib.import_module("rocm.bindings.util.paths")
    search = paths.get_library_path
    paths.get_library_path = lambda *_: os.fsencode(library)
    try:
        yield
    finally:
        paths.get_library_path = search
