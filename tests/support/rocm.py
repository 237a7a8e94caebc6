"""Building every solver for AMD's targets, with ROCm but without a GPU."""

import ctypes
import os
import shutil
import subprocess
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

from hipfind.kernels.backends.hip import OPTIONS
from hipfind.kernels.cache import CodeCache
from hipfind.kernels.compiler import Compiler
from hipfind.kernels.device import Device, amd_target
from hipfind.solvers.find import Candidate, FindOptions
from hipfind.solvers.find.candidates import candidate
from hipfind.solvers.parse import parse_problems
from hipfind.solvers.registry import examples
from support.tools import require

NHWC = "--in_layout NHWC --fil_layout NHWC --out_layout NHWC"
# Layers of real models: a default config is at its largest, and nearest to spilling, on problems of this size.
LAYERS = (
    f"convfp16 -n 64 -c 128 -H 28 -W 28 -k 128 -y 3 -x 3 -p 1 -q 1 {NHWC}",
    "convbfp16 -n 64 -c 128 -H 56 -W 56 -k 128 -y 3 -x 3 -p 1 -q 1",
    f"convfp16 -n 64 -c 96 -H 56 -W 56 -k 96 -y 3 -x 3 -p 1 -q 1 -g 96 {NHWC}",
    "convfp16 -n 64 -c 96 -H 56 -W 56 -k 96 -y 7 -x 7 -p 3 -q 3 -g 96",
    "convfp16 -n 64 -c 128 -H 56 -W 56 -k 128 -y 3 -x 3 -p 1 -q 1 -g 32",
    "bnormfp16 -n 64 -c 256 -H 28 -W 28 -m 1 --forw 1 -s 1 -r 1 --layout NHWC",
    "bnormfp16 -n 64 -c 256 -H 14 -W 14 -m 1 --forw 0 -b 1 -s 1",
    "poolfp16 --input 64x64x112x112,NHWC -y 3 -x 3 -p 1 -q 1 -v 2 -u 2 -m max -F 1",
    "poolfp16 --input 64x64x112x112,NCHW -y 3 -x 3 -p 1 -q 1 -v 2 -u 2 -m max -F 2",
    "reduce -D 2048,8192 -R 1 -O 3 -I 1",
    "reducefp16 -D 8192,2048 -R 0 -O 0",
)


def rocm_folder():
    require(find_spec("hip"), "needs the hip-python package, which exists for x86-64 Linux only")
    folder = Path(os.environ.get("TEST_ROCM_PATH") or os.environ.get("ROCM_PATH") or "/opt/rocm")
    require((folder / "lib/libhiprtc.so").exists(), f"needs ROCm, which is not in {folder}: see CONTRIBUTING.md")
    return folder


def llvm_tool(name):
    return require(shutil.which(f"{name}-22"), f"needs {name}-22: see CONTRIBUTING.md")


def amd_device(arch):
    return Device(amd_target(arch), 304, "test", 2**37, 2**22, "none", f"{rocm_folder()} {OPTIONS}")


def default_candidate(solver, device):
    """The first layer or example that the solver takes, with its default config."""
    for spelling in (*LAYERS, *examples(solver.operation)):
        for problem in parse_problems(spelling):
            if problem.operation == solver.operation and solver.why_inapplicable(problem, device) is None:
                for config in solver.shortlist(problem, device)[:1]:
                    if isinstance(chosen := candidate(problem, device, solver, config, FindOptions()), Candidate):
                        return problem, chosen
    raise AssertionError(f"{solver.id} takes no layer and no example on {device.target.arch}")


def build(program, device):
    """ROCm 6.3's hiprtc does not know gfx950, so clang builds for it, with hiprtc's own prelude and options."""
    if device.target.arch == "gfx950":
        return _build_with_clang(program, device)
    with patch.dict(os.environ, LD_LIBRARY_PATH=str(rocm_folder() / "lib")):
        return _compiler(device).submit(program).result().code


@cache
def _compiler(device):
    return Compiler(device, jobs=1)


def _build_with_clang(program, device):
    if code := CodeCache().get(program.code_id(device)):
        return code
    builtins = ctypes.CDLL(rocm_folder() / "lib/libhiprtc-builtins.so")
    size = ctypes.c_uint32.in_dll(builtins, "__hipRTC_header_size").value
    prelude = (ctypes.c_char * size).in_dll(builtins, "__hipRTC_header").raw.rstrip(b"\0")
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "kernel.hip"), Path(folder, "kernel.co")
        source.write_bytes(prelude + b"\n" + program.source(device.target).encode())
        command = [llvm_tool("clang"), f"--offload-arch={device.target.arch}", *OPTIONS, source, "-o", output]
        command += ["--offload-device-only", "--no-gpu-bundle-output", "-nogpuinc", "-D__HIPCC_RTC__"]
        command += ["-D__AMDGCN_WAVEFRONT_SIZE=64", f"--rocm-device-lib-path={rocm_folder()}/lib/amdgcn/bitcode"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        code = output.read_bytes()
    CodeCache().put(program.code_id(device), code)
    return code
