"""The hip back end, through the real bindings, against doubles of the HIP runtime library.

A process keeps the libraries that it has loaded, so each test starts its own.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from support.rocm import rocm_folder

HERE = Path(__file__).parent
PRELUDE = """
import ctypes, json, sys
from hipfind.kernels.backends import attached, open_device, rocm
from hipfind.kernels.errors import DeviceError

def invoker(runtime, code):
    launch = {"code": "", "kernel": "one", "grid": [1, 1, 1], "block": [64, 1, 1], "lds_bytes": 0, "args": []}
    plan = {"backend": "hip", "arch": "gfx942", "tensors": {}, "scalars": {}, "workspace_bytes": 0}
    return runtime.invoker(json.dumps(plan | {"launches": [launch]}), {"": code})
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder that passes for an installed ROCm, with the double as its runtime and no compiler."""
    rocm_folder()
    library = tmp_path_factory.mktemp("rocm") / "lib/libamdhip64.so"
    library.parent.mkdir()
    subprocess.run(["cc", "-shared", "-fPIC", HERE / "double.c", "-o", library], check=True)
    return library.parent.parent


@pytest.fixture(params=["torch/lib/libamdhip64.so", "_rocm_sdk_core/lib/libamdhip64.so.7"], ids=["in torch", "in sdk"])
def wheels_runtime(request, tmp_path, installed):
    """A `torch` package that loads its own copy of the runtime, from either place in which PyTorch's wheels have it."""
    library = tmp_path / request.param
    library.parent.mkdir(parents=True)
    shutil.copy(installed / "lib/libamdhip64.so", library)
    (library.parents[1] / "__init__.py").touch()
    (tmp_path / "torch").mkdir(exist_ok=True)
    (tmp_path / "torch/__init__.py").write_text(f"import ctypes\nhip = ctypes.CDLL('{library}')")
    return library


def python(*args, site=None, **variables):
    inherited = {name: value for name, value in os.environ.items() if name not in ("LD_LIBRARY_PATH", "ROCM_HOME")}
    inherited["PYTHONPATH"] = os.pathsep.join(filter(None, [site and str(site), os.environ.get("PYTHONPATH")]))
    done = subprocess.run([sys.executable, *args], env=inherited | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run(code, **options):
    return python("-c", PRELUDE + dedent(code), **options)


def test_the_hip_back_end_on_the_double(installed):
    printed = python(
        *("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", HERE / "on_the_double.py"),
        LD_LIBRARY_PATH=f"{installed}/lib:{rocm_folder()}/lib",
        ROCM_PATH=installed,
        TEST_ROCM_PATH=rocm_folder(),
    )
    assert "skipped" not in printed


@pytest.mark.parametrize("first", ["import torch", "pass"])
def test_pytorchs_copy_is_used_and_not_the_installed_one_whichever_is_imported_first(installed, wheels_runtime, first):
    code = f"""
        {first}
        runtime = open_device("hip:0")
        import torch
        runtime.synchronize()
        print(ctypes.c_double.in_dll(torch.hip, "double_host_us").value > 0, *rocm.loaded_copies())
    """
    assert run(code, site=wheels_runtime.parents[2], ROCM_PATH=installed) == f"True {wheels_runtime}\n"


def test_a_copy_that_something_else_has_loaded_is_used_by_child_processes_too(installed, wheels_runtime):
    code = f"""
        ctypes.CDLL("{wheels_runtime}")
        from hipfind.solvers.find import Finder
        with Finder("hip:0", jobs=1) as finder:
            maps = open(f"/proc/{{finder._runner._child.process.pid}}/maps").read()
        print("{wheels_runtime}" in maps, "{installed}" in maps)
    """
    assert run(code, ROCM_PATH=installed) == "True False\n"


def test_two_runtimes_are_refused_by_name_even_once_a_device_is_open(installed, wheels_runtime):
    code = f"""
        runtime = open_device("hip:0")
        invoker(runtime, b"\\x7fELF").load()
        ctypes.CDLL("{wheels_runtime}")
        for attempt in (invoker(runtime, b"\\x7fELF, another").load, lambda: open_device("hip:0")):
            try:
                attempt()
            except DeviceError as error:
                print(error)
    """
    on_loading, on_opening = run(code, ROCM_PATH=installed).splitlines()
    for message in (on_loading, on_opening):
        assert message.startswith("two copies of the HIP runtime are loaded")
        assert f"{wheels_runtime}" in message and f"{installed}/lib/libamdhip64.so" in message


def test_pytorchs_wheel_alone_compiles_and_launches(wheels_runtime, tmp_path):
    """A wheel's libraries have no version in their file names. These ones also need LLVM, which a wheel's link in."""
    real, wheel = rocm_folder() / "lib", wheels_runtime.parent
    for name in "libhiprtc.so", "libamd_comgr.so":
        shutil.copy(real / name, wheel)
    for path in real.glob("lib*.so.*"):
        if not path.name.startswith(("libhip", "libamd")):
            (wheel / path.name).symlink_to(path)
    (tmp_path / "one.hip").write_text("HF_KERNEL(one, 64, float* y) { *y = 1; }")
    code = f"""
        from pathlib import Path
        from hipfind.kernels.build import BuildParams, Program
        from hipfind.kernels.compiler import Compiler
        import torch

        runtime = open_device("auto")
        with Compiler(runtime.device, jobs=1) as compiler:
            code = compiler.submit(Program(Path("{tmp_path}/one.hip"), BuildParams())).result().code
        invoker(runtime, code)({{}})
        print(runtime.device.compiler, ctypes.c_double.in_dll(torch.hip, "double_host_us").value)
    """
    variables = {"ROCM_PATH": tmp_path / "absent", "HIPFIND_CACHE_DIR": tmp_path / "cache"}
    preload = real / "libstdc++.so.6" if (real / "libstdc++.so.6").exists() else ""
    assert run(code, site=tmp_path, LD_PRELOAD=preload, **variables) == "hiprtc of HIP 6.3.42134 5.0\n"


def test_the_wheels_comgr_is_loaded_before_the_runtime_looks_for_it(wheels_runtime, tmp_path):
    comgr = wheels_runtime.with_name("libamd_comgr.so")
    subprocess.run(["cc", "-shared", "-Wl,-soname,libamd_comgr.so.99", "-xc", os.devnull, "-o", comgr], check=True)
    assert (
        run('rocm.runtime(); print(ctypes.CDLL("libamd_comgr.so.99")._name)', site=tmp_path) == "libamd_comgr.so.99\n"
    )


def test_a_device_opens_without_a_compiler_and_a_wrong_folder_is_named(installed, tmp_path):
    code = f"""
        import os
        os.environ["HIPFIND_ROCM_LIB"] = "{tmp_path}"
        try:
            open_device("hip:0")
        except DeviceError as error:
            print(error)
        os.environ["HIPFIND_ROCM_LIB"] = "{installed}/lib"
        print(open_device("hip:0").device.compiler)
    """
    printed = run(code, ROCM_PATH=tmp_path)
    assert printed == f"HIPFIND_ROCM_LIB names {tmp_path}, which has no libamdhip64.so\nnone\n"
