"""Tests that test_runtime.py runs in a process where double.c stands for libamdhip64. All times are simulated."""

import ctypes
import hashlib
import sqlite3
import struct
import time
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from math import prod
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from hipfind.client import DeviceError, Invoker
from hipfind.kernels.backends import attached, open_device
from hipfind.kernels.build import BuildParams, Program
from hipfind.kernels.dtypes import DType
from hipfind.kernels.errors import OutOfMemoryError
from hipfind.kernels.invoker import ConstantArg, ScalarArg, TensorArg
from hipfind.kernels.resources import amd_metadata
from hipfind.kernels.runtime import NativeInvoker, unload_unused_code
from hipfind.perfdb.db.peeking import BUNDLE_MARK
from hipfind.solvers.find.device_tensors import DeviceTensors
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.plan import Plan, Step, Workspace, tensor_arg
from support import c_interface
from support.rocm import AMD_SOLVERS, amd_device, build, default_candidate

DOUBLE = ctypes.CDLL("libamdhip64.so")
DEVICE = amd_device("gfx942")
ROCM_DLPACK_DEVICE = 10
INVALID_VALUE = 1
EVENT_DISABLE_SYSTEM_FENCE = 0x20000000

Seen = namedtuple("Seen", "kernel grid block lds_bytes stream args")
Checker = ctypes.CFUNCTYPE(
    ctypes.c_int,
    ctypes.c_void_p,
    ctypes.c_char_p,
    ctypes.POINTER(ctypes.c_uint),
    ctypes.c_void_p,
    ctypes.POINTER(ctypes.c_void_p),
)


@pytest.fixture
def seen():
    """The launches so far. As in the real runtime, the loaded image's metadata says how to read and judge each."""
    launches = []

    @Checker
    def check(image, name, shape, stream, params):
        table_offset, entry_bytes, entries = struct.unpack("<40xQ10xHH", ctypes.string_at(image, 62))
        kernel = amd_metadata(ctypes.string_at(image, table_offset + entry_bytes * entries))[name.decode()]
        grid, block, lds_bytes = tuple(shape[:3]), tuple(shape[3:6]), shape[6]
        if prod(block) > kernel[".max_flat_workgroup_size"] or lds_bytes + kernel[".group_segment_fixed_size"] > 65536:
            return INVALID_VALUE
        sizes = [arg[".size"] for arg in kernel[".args"] if "hidden" not in arg[".value_kind"]]
        args = [ctypes.string_at(params[index], size) for index, size in enumerate(sizes)]
        launches.append(Seen(name.decode(), grid, block, lds_bytes, stream or 0, args))
        return 0

    slot = ctypes.c_void_p.in_dll(DOUBLE, "double_checker")
    slot.value = ctypes.cast(check, ctypes.c_void_p).value
    yield launches
    slot.value = None


@pytest.fixture(scope="module")
def two_launches(tmp_path_factory):
    """Makes the invoker and the code of a plan with a workspace."""
    file = tmp_path_factory.mktemp("kernels") / "copy.hip"
    file.write_text("HF_KERNEL(copy, 64, const float* from, float* to) { *to = *from; }")
    program, workspace = Program(file, BuildParams()), Workspace()
    middle = workspace.take(1000)

    def make(threads=64, prepares=False):
        steps = [
            Step(program, "copy", (1,), threads, args)
            for args in ([tensor_arg("x"), middle], [middle, tensor_arg("y")])
        ]
        if prepares:
            steps[0] = steps[0].preparing(middle, 1000)
        invoker = Plan(steps, workspace.size_bytes).invoker(parse_problem("reduce -D 4,8 -R 1 -O 0"), DEVICE)
        return invoker, build(program, DEVICE)

    return make


def load(runtime, invoker, code):
    return runtime.invoker(invoker.model_dump_json(), dict.fromkeys(invoker.code_ids, code))


def pointer(address):
    return struct.pack("<Q", address)


def test_devices_are_listed_and_described():
    assert attached()[:2] == ["hip:0", "hip:1"]
    device = open_device("auto").device
    assert (device.id, device.target, device.memory_bytes) == ("gfx942:304:pci-74a1", DEVICE.target, 2**37)
    assert device.compiler == "hiprtc of HIP 6.3.42134"
    assert open_device("hip:1").identity == "beef:11:00"
    with pytest.raises(DeviceError, match="opening hip:2 failed: hipErrorInvalidDevice"):
        open_device("hip:2")


def test_under_an_older_runtime_the_chip_id_comes_from_linux_or_else_the_model_stands_in(tmp_path, monkeypatch):
    for address, vendor, chip in ("beef:10:00.0", "0x1002", "0x74a5"), ("beef:11:00.0", "0x8086", "0x1234"):
        (tmp_path / address).mkdir()
        (tmp_path / address / "vendor").write_text(f"{vendor}\n")
        (tmp_path / address / "device").write_text(f"{chip}\n")
    monkeypatch.setattr("hipfind.kernels.backends.hip._PCI_DEVICES", tmp_path)
    monkeypatch.setattr(ctypes.c_int.in_dll(DOUBLE, "double_chip_id"), "value", 0)
    assert open_device("hip:0").device.id == "gfx942:304:pci-74a5"
    assert open_device("hip:1").device.id == "gfx942:304:test-double"
    assert DOUBLE.hipGetLastError() == 0, "PyTorch would take the refused query for an error of its own"


def test_memory_is_allocated_filled_and_copied():
    runtime, result = open_device("hip:0"), np.empty(4, np.uint8)
    address = runtime.allocate(4)
    runtime.upload(address, np.arange(4, dtype=np.uint8))
    runtime.fill(address + 1, 9, 2)
    runtime.download(address, result)
    runtime.free(address)
    assert result.tolist() == [0, 9, 9, 3]
    with pytest.raises(OutOfMemoryError, match=f"allocating {2**60} bytes"):
        runtime.allocate(2**60)
    assert DOUBLE.hipGetLastError() == 0


@pytest.mark.parametrize("solver", AMD_SOLVERS, ids=lambda solver: solver.id)
def test_each_launch_reaches_the_runtime_as_planned(solver, seen):
    runtime = open_device("hip:0")
    problem, chosen = default_candidate(solver, DEVICE)
    invoker = chosen.plan.invoker(problem, DEVICE)
    codes = {code_id: build(each, DEVICE) for code_id, each in chosen.plan.programs(DEVICE).items()}
    addresses, workspace = {name: (index + 2) << 40 for index, name in enumerate(invoker.tensors)}, 1 << 40

    def expected(arg):
        if isinstance(arg, ConstantArg):
            return np.array(arg.value, arg.dtype.numpy).tobytes()
        if isinstance(arg, ScalarArg):
            return np.array(invoker.scalars[arg.scalar], arg.dtype.numpy).tobytes()
        is_tensor = isinstance(arg, TensorArg)
        return pointer(addresses[arg.tensor] + arg.offset_bytes if is_tensor else workspace + arg.workspace_offset)

    runtime.invoker(invoker.model_dump_json(), codes)(addresses, workspace, stream=0x5000)
    assert seen == [
        (launch.kernel, launch.grid, launch.block, launch.lds_bytes, 0x5000, list(map(expected, launch.args)))
        for launch in invoker.launches
    ]


def count(name):
    return ctypes.c_int.in_dll(DOUBLE, f"double_{name}").value


@pytest.mark.parametrize(("columns", "on_host"), [(2**24, False), (2**25 + 1, True)])
def test_the_copy_of_a_large_output_takes_none_of_the_gpus_memory(columns, on_host, monkeypatch):
    runtime, alive = open_device("hip:0"), count("allocations")
    tensors = DeviceTensors(SimpleNamespace(runtime=runtime), parse_problem(f"reduce -D 2,{columns} -R 0 -O 0"))
    on_gpu = mock.Mock(wraps=runtime.allocate)
    monkeypatch.setattr(runtime, "allocate", on_gpu)
    assert tensors.allocate_copy("y")
    assert (on_gpu.called, count("allocations")) == (not on_host, alive + 1)
    tensors.close()
    assert count("allocations") == alive


def test_a_new_thread_launches_on_the_invokers_device_and_keeps_its_own(two_launches, seen):
    loaded, current = load(open_device("hip:1"), *two_launches()), ctypes.c_int(-1)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(loaded, {"x": 256, "y": 512}, 1024).result()
        thread.submit(DOUBLE.hipGetDevice, ctypes.byref(current)).result()
    assert len(seen) == 2 and current.value == 0


def test_code_is_loaded_at_the_first_launch_and_once_for_each_device(two_launches):
    unload_unused_code()
    before = count("modules")
    invokers = [load(open_device(selector), *two_launches()) for selector in ("hip:0", "hip:0", "hip:1")]
    assert count("modules") == before
    for invoker in invokers:
        invoker({"x": 256, "y": 512}, 1024)
    del invokers, invoker
    assert count("modules") == before + 2
    unload_unused_code()
    assert count("modules") == before


def test_a_capture_allows_all_but_preparing_on_its_stream(two_launches, seen, monkeypatch):
    unload_unused_code()
    loaded, before = load(open_device("hip:0"), *two_launches(prepares=True)), count("allocations")
    monkeypatch.setattr(ctypes.c_void_p.in_dll(DOUBLE, "double_captured_stream"), "value", 0x5000)
    with pytest.raises(DeviceError, match="cannot be prepared in a graph capture"):
        loaded.prepare([256, 0], 0, 0x5000)
    prepared = loaded.prepare([256, 0], 0, 0x6000)
    assert loaded.launch([0, 512], None, 0, 0x5000, prepared=prepared)
    preparing, running = seen
    assert (preparing.stream, running.stream, running.args) == (0x6000, 0x5000, [preparing.args[1], pointer(512)])
    assert count("allocations") == before + 1
    del prepared
    assert count("allocations") == before
    assert DOUBLE.hipMalloc(ctypes.byref(ctypes.c_void_p()), 1) == DOUBLE.hipGetLastError() != 0, "the mode is back"


def test_a_c_program_opens_a_saved_invoker_on_a_gpu_of_its_architecture(two_launches, seen, tmp_path):
    plan, code = two_launches()
    for arch in ("gfx942", "gfx90a"):
        Invoker(plan.model_copy(update={"arch": arch}), lambda _: code).save(tmp_path / arch)
    c_interface.run(c_interface.open_saved(tmp_path / "gfx942", "hip:1"))
    assert [launch.kernel for launch in seen] == ["copy", "copy"]
    with pytest.raises(c_interface.Refusal, match="WRONG_DEVICE: this invoker was built for gfx90a, but hip:1 is a"):
        c_interface.open_saved(tmp_path / "gfx90a", "hip:1")


def test_a_bundle_prefers_the_device_with_as_many_compute_units(two_launches, tmp_path):
    plan, code = two_launches()
    bundle = sqlite3.connect(tmp_path / "bundle", isolation_level=None)
    bundle.executescript(f"""
        PRAGMA application_id = {BUNDLE_MARK};
        CREATE TABLE alembic_version AS SELECT '0002' AS version_num;
        CREATE TABLE problems AS SELECT 1 AS id, 'sums' AS network_config;
        CREATE TABLE code_objects (id, code, sha256);
        CREATE TABLE devices (id INTEGER, name);
        CREATE TABLE trials (id, problem_id, device_id INTEGER, outcome, solver, invoker_json);
    """)
    bundle.execute(
        "INSERT INTO code_objects VALUES (?, ?, ?)", (*plan.code_ids, code, hashlib.sha256(code).hexdigest())
    )
    for number, name in enumerate(["gfx90a:304", "gfx942:228", "gfx942:304", "gfx942:80"]):
        bundle.execute("INSERT INTO devices VALUES (?, ?)", (number, name))
        bundle.execute("INSERT INTO trials VALUES (?1, 1, ?1, 'ok', ?2, ?3)", (number, name, plan.model_dump_json()))
        if not number:
            with pytest.raises(c_interface.Refusal, match="holds kernels for gfx90a:304, but hip:0 is a gfx942"):
                c_interface.open_bundle(tmp_path / "bundle", "hip:0")
        else:
            found = c_interface.find(c_interface.open_bundle(tmp_path / "bundle", "hip:0"), "sums")
            assert c_interface.C.hipfind_solver(found) == (b"gfx942:228" if number == 1 else b"gfx942:304")


def test_a_device_that_is_not_there_is_named(two_launches):
    invoker, code = two_launches()
    with pytest.raises(DeviceError, match="opening hip:2 failed: hipErrorInvalidDevice"):
        NativeInvoker(invoker.model_dump_json(), {invoker.code_ids[0]: code}, 2).load()


def test_a_refused_launch_and_a_damaged_code_object_raise(two_launches, seen):
    runtime = open_device("hip:0")
    with pytest.raises(DeviceError, match="launching copy failed: hipErrorInvalidValue"):
        load(runtime, *two_launches(threads=128))({"x": 256, "y": 512}, 1024)
    with pytest.raises(DeviceError, match="hipErrorInvalidImage"):
        load(runtime, two_launches()[0], b"not a code object").load()
    assert DOUBLE.hipGetLastError() == 0


@pytest.mark.parametrize("host_delay_us", [0, 100, 1000])
def test_a_time_leaves_out_the_gaps_that_a_slow_host_makes(two_launches, host_delay_us):
    runtime = open_device("hip:0")
    loaded = load(runtime, *two_launches())

    def work():
        loaded({"x": 256, "y": 512}, 1024)
        ctypes.c_double.in_dll(DOUBLE, "double_host_us").value += host_delay_us
        time.sleep(host_delay_us / 1e6)  # the double's clock is its own, and the back end reads the real one
        loaded({"x": 256, "y": 512}, 1024)

    def before():
        runtime.fill(0, 0, 10**7)

    assert runtime.time_us(work, before, repeats=5) == pytest.approx([4 * 7] * 5)
    assert ctypes.c_uint.in_dll(DOUBLE, "double_event_flags").value == EVENT_DISABLE_SYSTEM_FENCE


class RocmTensor:
    """Host memory that passes for a tensor on the second GPU."""

    def __init__(self, *lengths):
        self.array = np.zeros(lengths, DType.FP32.numpy)

    def __dlpack_device__(self):
        return ROCM_DLPACK_DEVICE, 1

    def __dlpack__(self, stream):
        self.ready_on = stream
        return self.array.__dlpack__()


def test_the_client_launches_on_the_tensors_device_with_a_workspace_for_each_stream(two_launches, seen):
    plan, code = two_launches()
    invoker, x, y = Invoker(plan, lambda code_id: code), RocmTensor(4, 8), RocmTensor(4, 1)
    for stream in (None, 0x5000, None):
        invoker(x=x, y=y, stream=stream)
        assert x.ready_on == seen[-1].stream == (stream or 0)

    first, second, third = (launch.args for launch in seen[::2])
    assert (first[0], seen[1].args) == (pointer(x.array.ctypes.data), [first[1], pointer(y.array.ctypes.data)])
    assert first[1] == third[1] != second[1]
    current = ctypes.c_int(-1)
    DOUBLE.hipGetDevice(ctypes.byref(current))
    assert current.value == 0


def test_the_client_refuses_a_device_of_another_architecture(two_launches, seen):
    plan, code = two_launches()
    invoker = Invoker(plan.model_copy(update={"arch": "gfx90a"}), lambda code_id: code)
    with pytest.raises(DeviceError, match="built for gfx90a, but hip:1 is a gfx942"):
        invoker(x=RocmTensor(4, 8), y=RocmTensor(4, 1))
    assert not seen
