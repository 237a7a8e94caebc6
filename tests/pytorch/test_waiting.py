"""Who waits for whom, with a compiler that the test holds up and a vendor's library that it makes slow."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

torch = pytest.importorskip("torch")

import hipfind.torch  # noqa: E402
from hipfind.kernels.backends.cpu import compiler_command  # noqa: E402
from hipfind.torch.dispatch import calls, tally, timing  # noqa: E402
from support.torch_models import assert_same, hipfind_command, image, only_row, rows, until  # noqa: E402

pytestmark = pytest.mark.skipif(torch.cuda.device_count() > 0, reason="it holds up the cpu device's compiler")
W = torch.linspace(-1, 1, 8 * 4 * 9).view(8, 4, 3, 3)


class HeldCompiler:
    """While it is held, a compile begins and does not end. Its cache has no kernel. It only copies the dispatcher."""

    def __init__(self, folder, monkeypatch):
        from hipfind.kernels.cache import CodeCache
        from hipfind.torch.dispatch import building

        self.held, self.begun, self.broken = folder / "held", folder / "begun", folder / "broken"
        script, built = folder / "compiler", folder / "dispatcher.so"
        script.write_text(
            f'#!/bin/sh\nif [ "$1" != --version ]; then\n touch {self.begun}\n'
            f" while [ -e {self.held} ]; do sleep 0.05; done\n"
            f" if [ -e {self.broken} ]; then echo 'out of memory' >&2; exit 1; fi\n"
            f' case "$*" in *dispatcher.cpp*) while [ "$1" != -o ]; do shift; done; exec cp {built} "$2";; esac\n'
            f'fi\nexec {shutil.which(compiler_command()[0])} "$@"\n'
        )
        script.chmod(0o700)
        self.held.touch()
        ((code_id, dispatcher),) = building.cached().items()
        built.write_bytes(dispatcher)
        monkeypatch.setenv("CXX", str(script))
        monkeypatch.setenv("HIPFIND_CACHE_DIR", str(folder / "cache"))
        CodeCache().put(code_id, dispatcher)


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    return HeldCompiler(tmp_path, monkeypatch)


@pytest.fixture
def vendor(monkeypatch):
    """Makes PyTorch's own kernels slow by `delay_s`, and keeps every call in Python so that it can."""

    class Vendor:
        delay_s, calls = 0.0, 0

    def run(binding, session, pytorch, arguments, plain=calls.run):
        def slowed(*given):
            Vendor.calls += 1
            time.sleep(Vendor.delay_s)
            return pytorch(*given)

        return plain(binding, session, slowed, arguments)

    monkeypatch.setattr(calls, "run", run)
    monkeypatch.setattr(calls, "_leave_recipe", lambda *_: None)
    return Vendor


def convolves(x):
    assert_same(
        torch.conv2d(x, W),
        torch.nn.functional.unfold(x, 3)
        .transpose(1, 2)
        .matmul(W.flatten(1).T)
        .transpose(1, 2)
        .reshape(2, 8, 4, -1)
        .contiguous(),
    )
    return True


def test_pytorch_runs_while_the_compiler_works_and_the_faster_kernel_takes_over(compiler, vendor):
    vendor.delay_s, x = 0.05, image()
    with hipfind.torch.enable():
        until(lambda: convolves(x) and compiler.begun.exists())
        before = vendor.calls
        assert all(convolves(x) for _ in range(10))
        assert (vendor.calls, only_row().ran) == (before + 10, "pytorch")
        assert only_row().baseline_us > 50_000

        compiler.held.unlink()
        until(lambda: convolves(x) and only_row().reason == "measured")
        before = vendor.calls
        assert all(convolves(x) for _ in range(10))
    assert vendor.calls == before
    assert hipfind.torch.report().saved_s > 10 * 0.02
    assert hipfind.torch.report().tuning_s > 0


def test_a_call_waits_once_the_vendors_first_calls_have_proved_slower(vendor):
    vendor.delay_s = 1.2
    with hipfind.torch.enable():
        assert all(convolves(image(2, 4, 6, width)) for width in range(7, 17))
    assert (vendor.calls, only_row().reason) == (2, "verified for its family")


def test_a_call_waits_where_the_vendors_library_is_turned_off(vendor):
    torch._C._set_cudnn_enabled(False)
    try:
        with hipfind.torch.enable():
            convolves(image())
    finally:
        torch._C._set_cudnn_enabled(True)
    assert (vendor.calls, only_row().reason) == (0, "verified for its family")


def test_sizes_that_keep_changing_get_a_family_and_no_find_of_their_own(vendor):
    vendor.delay_s, widths = 0.05, iter([*range(40, 100)] * 1000)
    with hipfind.torch.enable():
        until(lambda: convolves(image(2, 4, 6, next(widths))) and rows()[0].ran != "pytorch")
    assert only_row().reason == "verified for its family"


def test_a_family_that_was_left_pending_knows_what_it_saves(vendor):
    vendor.delay_s = 0.05
    with hipfind.torch.enable():
        assert all(convolves(image(2, 4, 6, width)) for width in range(40, 52))
    hipfind.torch.disable()
    assert hipfind_command("tune", "--pending").returncode == 0
    tally.forget()
    with hipfind.torch.enable():
        assert all(convolves(image(2, 4, 6, width)) for width in range(52, 56))
    assert only_row().baseline_us > 50_000
    assert hipfind.torch.report().saved_s > 4 * 0.02


@pytest.mark.filterwarnings("ignore:hipfind cannot tune")
def test_a_passing_failure_is_tried_again(compiler, vendor):
    vendor.delay_s, x = 0.05, image()
    compiler.broken.touch()
    compiler.held.unlink()
    with hipfind.torch.enable():
        until(lambda: convolves(x) and "could not be measured" in only_row().reason)
        compiler.broken.unlink()
        until(lambda: convolves(x) and only_row().ran != "pytorch")


def test_nothing_is_tuned_while_memory_is_short(compiler, vendor, monkeypatch):
    vendor.delay_s, x, free_bytes = 0.05, image(), [2**28]
    monkeypatch.setattr(timing, "free_bytes", lambda _: free_bytes[0])
    with hipfind.torch.enable():
        until(lambda: convolves(x) and vendor.calls > 100)
        assert not compiler.begun.exists()
        free_bytes[0] = 2**33
        until(lambda: convolves(x) and compiler.begun.exists())


def test_neither_a_silent_service_nor_a_suspended_tuner_holds_a_call_up():
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        hipfind.torch.enable(url=f"127.0.0.1:{silent.getsockname()[1]}"),
    ):
        convolves(image())
        with silent.accept()[0]:  # the tuner now waits for an answer
            assert all(convolves(image(2, 4, 6, width)) for width in range(7, 50))
            (tuner,) = (each for each in psutil.Process().children() if "hipfind.torch.tuning" in each.cmdline())
            tuner.suspend()
            assert all(convolves(image(2, 4, 6, width)) for width in range(50, 99))
            hipfind.torch.disable()
            tuner.kill()
    assert only_row().calls == 93


@pytest.mark.parametrize("ending", ["exit", signal.SIGKILL])
def test_a_job_that_ends_in_mid_compile_leaves_no_process(compiler, ending):
    program = (
        "import os, sys, torch, hipfind.torch; hipfind.torch.enable(); x = torch.ones(2, 4, 30, 30)\n"
        f"while not os.path.exists({str(compiler.begun)!r}): torch.conv2d(x, x[:, :, :3, :3].contiguous())\n"
        "print(flush=True); sys.stdin.read()"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        helpers = psutil.Process(job.pid).children(recursive=True)
        if ending != "exit":
            os.kill(job.pid, ending)
    assert len(helpers) > 2
    until(lambda: all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in helpers), 60)


@pytest.mark.parametrize("baseline", [True, False])
def test_with_deterministic_algorithms_the_bits_do_not_depend_on_what_was_timed(baseline, vendor):
    vendor.delay_s, x, seen = 0.01, image(), set()

    def run_deterministically(calls):
        torch.use_deterministic_algorithms(True)
        try:
            seen.update(torch.conv2d(x, W).numpy().tobytes() for _ in range(calls))
        finally:
            torch.use_deterministic_algorithms(False)

    for _ in range(2):
        with hipfind.torch.enable(baseline=baseline):
            run_deterministically(80)
            convolves(x)
            hipfind.torch.wait()
            run_deterministically(5)
        hipfind.torch.disable()
    assert len(seen) == 1
    assert (vendor.calls > 0) == baseline


def test_a_busy_job_is_left_alone_until_the_dispatcher_is_built(compiler, tmp_path):
    program = f"""
import os, time, torch, hipfind.torch
from hipfind.torch.dispatch import native, standing_aside, tally
standing_aside.DEVICE_TYPES = ("cpu",)
hipfind.torch.enable()
x = torch.ones(1, 2, 3, 3)
def calls_seen_of(calls):
    before = sum(row.calls for row in hipfind.torch.report().rows)
    assert all(torch.conv2d(x, x).item() == 18 for _ in range(calls))
    return sum(row.calls for row in hipfind.torch.report().rows) - before
print(calls_seen_of(2000), calls_seen_of(10))
while not all(route.is_met for _, route in tally.routes.values()):  # the tuner works while it builds
    time.sleep(0.05)
os.remove({str(compiler.held)!r})
while not native.library:
    torch.conv2d(x, x)
print(calls_seen_of(10), "stood aside" in str(hipfind.torch.report()))
hipfind.torch.wait()
print(hipfind.torch.report().rows[0].time_us > 0)
"""
    environment = os.environ | {"HIPFIND_CACHE_DIR": str(tmp_path / "empty")}
    job = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, timeout=100)
    assert job.stdout.split() == ["1201", "0", "10", "True", "True"], job.stderr
    assert "Warning: hipfind" not in job.stderr


@pytest.mark.parametrize("chooses_later", [False, True])
def test_the_tuner_starts_with_enable_and_sees_the_gpus_that_the_job_chooses_later(chooses_later, monkeypatch):
    def tuners():
        processes = psutil.process_iter(["ppid", "cmdline"])
        children = [each for each in processes if each.info["ppid"] == os.getpid()]
        return [each for each in children if "hipfind.torch.tuning" in (each.info["cmdline"] or ())]

    hipfind.torch.enable(mode="fast", baseline=False)
    convolves(image())
    hipfind.torch.disable()
    until(lambda: not tuners())
    hipfind.torch.enable(mode="fast", baseline=False)
    (early,) = tuners()
    if chooses_later:
        monkeypatch.setenv("HIP_VISIBLE_DEVICES", "3")
    convolves(image())
    (tuner,) = tuners()
    assert (tuner.pid != early.pid) == chooses_later
    assert tuner.environ().get("HIP_VISIBLE_DEVICES") == os.environ.get("HIP_VISIBLE_DEVICES")
