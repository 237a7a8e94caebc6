"""Building programs for AMD's targets, with ROCm's compiler or with clang, and without a GPU."""

from __future__ import annotations

import ctypes
import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from hipfind.kernels.backends.hip import OPTIONS
from hipfind.kernels.build import Program
from hipfind.kernels.cache import CodeCache
from hipfind.kernels.compiler import Compiler
from hipfind.kernels.device import Device, amd_target
from hipfind.kernels.errors import CompileError, HipfindError

CACHE = CodeCache(Path(__file__).parents[2] / "build" / "test-cache")
"""The one that the tests use."""
_CLANG = "clang-22"
_UNKNOWN_TO_ROCM_6 = ("gfx950",)
"""ROCm 6.3's hiprtc crashes on these."""


class MissingToolError(HipfindError):
    """A program or library that these tools need is not installed."""


class Card(NamedTuple):
    compute_units: int
    """As HIP counts them: work-group processors on RDNA."""
    l2_mib: int


_CARDS = {
    "gfx908": Card(120, 8),
    "gfx90a": Card(104, 8),
    "gfx942": Card(304, 4),
    "gfx950": Card(256, 4),
    "gfx1030": Card(40, 4),
    "gfx1100": Card(48, 6),
    "gfx1151": Card(20, 2),
    "gfx1201": Card(32, 8),
}
_SMALL_CARD = Card(16, 2)


def rocm_folder() -> Path:
    folder = Path(os.environ.get("TEST_ROCM_PATH") or os.environ.get("ROCM_PATH") or "/opt/rocm")
    if not (folder / "lib/libhiprtc.so").exists():
        raise MissingToolError(f"needs ROCm, which is not in {folder}: see CONTRIBUTING.md")
    return folder


def llvm_tool(name: str) -> str:
    if path := shutil.which(f"{name}-22"):
        return path
    raise MissingToolError(f"needs {name}-22: see CONTRIBUTING.md")


def described_device(arch: str, clang: bool = False) -> Device:
    """A typical card of an architecture. Its `compiler` tells `build` whether to use hiprtc or clang."""
    release = (rocm_folder() / "lib/libhiprtc.so").resolve().name
    is_unknown = arch in _UNKNOWN_TO_ROCM_6 and release.startswith("libhiprtc.so.6")
    tool = _CLANG if clang or is_unknown else "hiprtc"
    units, l2_mib = _CARDS.get(arch, _SMALL_CARD)
    return Device(amd_target(arch), units, "described", 2**37, l2_mib * 2**20, "none", f"{tool} {release} {OPTIONS}")


def build(program: Program, device: Device) -> bytes:
    """The code object for a described device. Raises CompileError."""
    if not device.compiler.startswith(_CLANG):
        libraries = str(rocm_folder() / "lib")  # for the compiler's child process
        with patch.dict(os.environ, HIPFIND_ROCM_LIB=libraries, LD_LIBRARY_PATH=libraries):
            return _compiler(device).submit(program).result().code
    if not (code := CACHE.get(program.code_id(device))):
        code = _build_with_clang(program, device)
        CACHE.put(program.code_id(device), code)
    return code


@cache
def _compiler(device: Device) -> Compiler:
    return Compiler(device, CACHE, jobs=1)


os.register_at_fork(after_in_child=_compiler.cache_clear)  # a compiler's threads stay with the parent


@cache
def _hiprtc_prelude() -> bytes:
    """The header that hiprtc puts before every source."""
    builtins = ctypes.CDLL(str(rocm_folder() / "lib/libhiprtc-builtins.so"))
    size = ctypes.c_uint32.in_dll(builtins, "__hipRTC_header_size").value
    return (ctypes.c_char * size).in_dll(builtins, "__hipRTC_header").raw.rstrip(b"\0")


def _build_with_clang(program: Program, device: Device) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "kernel.hip"), Path(folder, "kernel.co")
        source.write_bytes(_hiprtc_prelude() + b"\n" + program.source(device.target).encode())
        command = [llvm_tool("clang"), f"--offload-arch={device.target.arch}", *OPTIONS, str(source), f"-o{output}"]
        command += ["--offload-device-only", "--no-gpu-bundle-output", "-nogpuinc", "-D__HIPCC_RTC__"]
        command += [f"-D__AMDGCN_WAVEFRONT_SIZE={device.target.wave_size}"]
        command += [f"--rocm-device-lib-path={rocm_folder()}/lib/amdgcn/bitcode"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise CompileError(done.stderr)
        return output.read_bytes()
