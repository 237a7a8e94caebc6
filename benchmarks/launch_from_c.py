"""The host's time for one launch from C, beside the driver's own call on the same kernel and arguments.

    python benchmarks/launch_from_c.py

It uses the first GPU. The kernels do nothing. On the cpu device there is no driver, and the time includes running them.
"""

import ctypes
import json
import subprocess
import tempfile
from pathlib import Path

from hipfind.kernels.backends import backend, open_device, rocm
from hipfind.kernels.backends.cpu import compiler_command
from hipfind.kernels.build import BuildParams, Program
from hipfind.kernels.runtime import library_path

INTEGERS, STEPS, SIZES = 40, 300, (8, 64, 56, 56)
SOURCE = f"""
struct Shape {{ int fields[{INTEGERS}]; }};
struct alignas(64) Map {{ long long words[16]; }};
HF_KERNEL(pointers, 64, const float* x, const float* w, float* y, Shape shape) {{}}
HF_KERNEL(maps, 64, Map x, Map w, Map y, Shape shape) {{}}
"""
TENSOR_MAP = {"lengths": [64, 8, 1, 1, 1], "strides": [2, 128, 1024, 1024, 1024], "box": [64, 8, 1, 1, 1]}
TENSOR_MAP["steps"] = [1] * 5


def plan(target, kernel="pointers", values=(1,) * INTEGERS, **more):
    slot = {"lengths": [512], "strides": [1], "dtype": "fp16", "access": "in", "alignment_bytes": 16}
    args = [*({"tensor": name} for name in "xwy"), {"dtype": "int32", "value": values}]
    launch = {"code": "empty", "kernel": kernel, "grid": [1, 1, 1], "block": [1, 1, 1], "lds_bytes": 0, "args": args}
    described = {"backend": target.backend, "arch": target.arch, "tensors": dict.fromkeys("xwy", slot), "scalars": {}}
    return described | {"workspace_bytes": 0, "launches": [launch | more]}


def plans(target):
    operators = ("mul", "add", "div", "max", "mod", "add")
    steps = [[operators[index % 6], index + 3, index % 4] for index in range(STEPS)]
    values = [{"at": STEPS - index} for index in range(INTEGERS)]
    formulas = {"inputs": len(SIZES), "steps": steps, "conditions": [0]}
    yield f"3 pointers and {INTEGERS} integers", plan(target)
    yield f"a family with {STEPS} steps", plan(target, values=values) | {"format": 3, "formulas": formulas}
    if target.arch == "sm90":
        yield "3 tensor maps", plan(target, "maps", tensor_maps=[TENSOR_MAP] * 3) | {"format": 2}


def driver_path(backend_name):
    if backend_name == "hip":
        return bytes(rocm.loaded_copies()[0])
    return b"libcuda.so.1" if backend_name == "cuda" else None


def main():
    runtime, launcher = open_device("auto"), library_path()
    target = runtime.target
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "empty.hip")).write_text(SOURCE)
        code = backend(target.backend).compile_source(Program(source, BuildParams()).source(target), target)
        flags = ["-std=c++17", "-O2", "-shared", "-fPIC", f"-I{launcher.parent}", f"-Wl,-rpath,{launcher.parent}"]
        files = [Path(__file__).with_suffix(".cpp"), launcher, "-ldl", "-o", f"{folder}/loops.so"]
        subprocess.run([*compiler_command(), *flags, *files], check=True)
        compare = ctypes.CDLL(f"{folder}/loops.so").compare
    compare.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_void_p] * 5)
    sizes = (ctypes.c_int64 * len(SIZES))(*SIZES)
    tensors = (ctypes.c_void_p * 3)(*(runtime.allocate(1024) for _ in range(3)))
    driver = driver_path(target.backend)

    print(f"{runtime.device.model}, host time per launch in us")
    for name, described in plans(target):
        invoker = runtime.invoker(json.dumps(described), {"empty": code})
        ours, drivers = ctypes.c_double(), ctypes.c_double()
        compare(invoker.handle, sizes, len(sizes), tensors, driver, code, ctypes.byref(ours), ctypes.byref(drivers))
        beside = f"  driver {drivers.value:.2f}  difference {ours.value - drivers.value:.2f}" if driver else ""
        print(f"{name:28} hipfind_launch {ours.value:.2f}{beside}")


if __name__ == "__main__":
    main()
