"""The native launcher on the cpu device, through its Python binding."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from hipfind.kernels.errors import DeviceError, HipfindError
from hipfind.kernels.runtime import NativeInvoker, last_error, library, library_path
from support.launcher import aligned, at, scaling_code, scaling_plan


def make(plan):
    return NativeInvoker(json.dumps(plan), {"scaling": scaling_code()}, 0)


def run(invoker, length, scalars=None, prepared=None, w=(2, 3)):
    x, weights, y = aligned(np.arange(length)), aligned(w), aligned(np.zeros(length))
    workspace = aligned(np.zeros(invoker.workspace_bytes([length]) // 4))
    addresses = [each.ctypes.data for each in (x, weights, y)]
    assert invoker.launch(addresses, scalars, workspace.ctypes.data, 0, [length], prepared)
    return y.tolist()


def expected(length, shift=0.5, product=6):
    return [each * product + shift for each in range(length)]


def test_an_invoker_runs_with_default_and_given_scalars():
    invoker = make(scaling_plan(70))
    assert (invoker.tensors, invoker.scalars, invoker.prepares) == (("x", "w", "y"), {"shift": 0.5}, True)
    assert run(invoker, 70, [4.0]) == expected(70, 4)
    assert run(invoker, 70) == expected(70)


def test_a_family_runs_at_every_size_within_its_conditions():
    invoker = make(scaling_plan())
    for length in (1, 64, 65, 1000):
        assert invoker.workspace_bytes([length]) == -(-length // 64) * 256 + 256
        assert run(invoker, length) == expected(length)
    for sizes in ([1001], [0], [-5], [], [4, 4], [2**63 - 1]):
        assert invoker.workspace_bytes(sizes) is None
    with pytest.raises(DeviceError, match="outside this invoker's conditions"):
        invoker.launch([256] * 3, None, 256, 0, [1001])


@pytest.mark.parametrize(
    ("change", "largest"),
    [
        ({}, 2**31 - 1),
        ({"grid": [1, at(0), 1]}, 65535),
        ({"block": [at(0), 2, 1]}, 512),
        ({"grid": [at(0), 1, 1]}, 2**26 - 1),
    ],
)
def test_a_value_that_does_not_fit_its_place_is_outside_the_conditions(change, largest):
    plan = scaling_plan() | {"arch": "cpu-gfx1100"}
    plan["formulas"]["conditions"] = []
    plan["launches"][1] |= change
    assert make(plan).workspace_bytes([largest]) and make(plan).workspace_bytes([largest + 1]) is None


def test_a_misaligned_or_missing_address_launches_nothing():
    invoker, x, y, workspace = make(scaling_plan(4)), aligned(np.ones(8)), aligned(np.zeros(8)), aligned(np.zeros(256))
    good = [x.ctypes.data, x.ctypes.data, y.ctypes.data]
    assert not invoker.launch([*good[:2], good[2] + 4], None, workspace.ctypes.data, 0)
    assert "y must be aligned to 16 bytes" in last_error()
    assert not invoker.launch(good, None, workspace.ctypes.data + 64, 0)
    with pytest.raises(DeviceError, match="x is NULL"):
        invoker.launch([0, *good[1:]], None, workspace.ctypes.data, 0)
    with pytest.raises(DeviceError, match="the workspace is NULL"):
        invoker.launch(good, None, 0, 0)
    assert not y.any() and not workspace.any()


def test_prepared_weights_serve_other_sizes_and_no_other_invoker():
    invoker, w = make(scaling_plan()), aligned([5, 2])
    prepared = invoker.prepare([0, w.ctypes.data, 0], 0, 0, [10])
    assert run(invoker, 300, prepared=prepared) == expected(300, product=10)
    assert prepared.workspace_bytes([300]) == 0
    with pytest.raises(DeviceError, match="prepared by another invoker"):
        run(make(scaling_plan()), 10, prepared=prepared)


def test_weights_are_prepared_anew_at_sizes_that_would_prepare_them_otherwise():
    plan, w = scaling_plan(), aligned([5, 2])
    plan["launches"][0]["grid"][0] = plan["launches"][1]["grid"][0]
    invoker = make(plan)
    prepared = invoker.prepare([0, w.ctypes.data, 0], 0, 0, [10])
    assert run(invoker, 64, prepared=prepared) == expected(64, product=10)
    assert run(invoker, 65, prepared=prepared) == expected(65, product=6)
    assert prepared.workspace_bytes([65]) == invoker.workspace_bytes([65])


def test_threads_share_an_invoker_while_the_process_forks():
    invoker = make(scaling_plan())
    with ThreadPoolExecutor(4) as pool:
        results = [pool.submit(run, invoker, length, [length]) for length in range(600, 1000)]
        for _ in range(3):
            if not (child := os.fork()):
                os._exit(run(make(scaling_plan()), 9) != expected(9))
            assert os.waitpid(child, 0)[1] == 0
    assert [each.result() for each in results] == [expected(length, length) for length in range(600, 1000)]


def test_equal_code_is_loaded_once_and_stays_until_it_is_unloaded():
    def mapped():
        with open("/proc/self/maps") as maps:  # noqa: PTH123
            return len({line.split()[5] for line in maps if "/hipfind-" in line and "(deleted)" in line})

    kept = make(scaling_plan())
    kept.load()
    before = mapped()
    for _ in range(3):
        NativeInvoker(json.dumps(scaling_plan()), {"scaling": scaling_code() + b"other"}, 0).load()
    assert mapped() == before + 1
    library().hipfind_unload_unused_code()
    assert mapped() <= before and run(kept, 5) == expected(5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 3', '"format": 4', "needs a newer hipfind"),
        ('"format": 3', '"format": 1', "must be an integer"),
        ('{"at": 0}', '{"at": 99}', "at must be from 0 to"),
        ('["add", 0, 1]', '["add", 0, 7]', "steps must be from 0 to"),
        ('"add"', '"pow"', 'steps cannot be "pow"'),
        ('"tensor": "w"', '"tensor": "v"', "v is not among the tensors"),
        ('"kernel"', '"colonel"', "launches has no kernel"),
        ('"code": "scaling"', '"code": "other"', "code object other was not given"),
        ("{", "[" * 1000, "nested too deeply"),
        ("}", "", "is not JSON"),
    ],
)
def test_a_damaged_invoker_is_refused_with_the_cause(old, new, message):
    with pytest.raises(HipfindError, match=message):
        NativeInvoker(json.dumps(scaling_plan()).replace(old, new, 1), {"scaling": scaling_code()}, 0)


@pytest.mark.parametrize(("backend", "arch"), [("hip", "gfx000"), ("cuda", "sm00")])
def test_an_invoker_for_a_missing_gpu_is_made_and_refuses_to_launch(backend, arch):
    invoker = make(scaling_plan(4) | {"backend": backend, "arch": arch})
    with pytest.raises(DeviceError, match=r"HIP runtime|NVIDIA driver|opening|built for"):
        invoker.launch([256] * 3, None, 256, 0)


def test_the_binding_imports_no_large_package():
    library_path()
    script = "import sys, hipfind.kernels.runtime as r; r.library(); print(r.library_is_built(), *sys.modules)"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert printed[0] == "True" and not {"numpy", "pydantic"} & set(printed)
