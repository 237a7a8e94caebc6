"""The finder's processes, its lock and its refusals."""

import os
import signal
import subprocess
import sys
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

import pytest

from hipfind.kernels.device import Device, amd_target
from hipfind.kernels.errors import DeviceError
from hipfind.solvers.find import ClosedError, Finder, FindOptions, RefusedError, refusal
from hipfind.solvers.find.runner import exclusive
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.registry import registered
from support.planted import SAMPLED, SMALL, Fault, Planted
from support.solver_checks import finder

HANGING_FIND = f"""
from hipfind.solvers.find import Finder
from hipfind.solvers.parse import parse_problem
from support.planted import Fault, Planted
finder = Finder("cpu")
print(finder.check(parse_problem("{SMALL}"), Planted()).outcome, flush=True)
finder.check(parse_problem("{SMALL}"), Planted(Fault.ENDLESS_LOOP))
"""


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def state(pid):
    """R while it runs, and Z or nothing once it has ended."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    except OSError:
        return ""


def runners(parent):
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (
                f"PPid:\t{parent}\n" in (process / "status").read_text()
                and b"find.child" in (process / "cmdline").read_bytes()
            ):
                found.add(process.name)
    return found


def test_a_runner_in_an_endless_loop_dies_with_its_parent():
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent.parent)}
    with subprocess.Popen([sys.executable, "-c", HANGING_FIND], stdout=subprocess.PIPE, env=environment) as parent:
        try:
            assert parent.stdout.readline() == b"ok\n"
            [runner] = runners(parent.pid)
            time.sleep(0.2)
            wait_until(lambda: state(runner) == "R")
        finally:
            parent.kill()
    wait_until(lambda: state(runner) in ("", "Z"))


def test_a_runner_that_was_killed_while_idle_costs_no_trial_and_closing_ends_a_run():
    others = runners(os.getpid())
    own = Finder("cpu")
    [runner] = runners(os.getpid()) - others
    os.kill(int(runner), signal.SIGKILL)
    wait_until(lambda: state(runner) == "Z" and len(list(Path(f"/proc/{runner}/task").iterdir())) == 1)
    assert own.check(parse_problem(SMALL), Planted()).ok
    threading.Timer(0.3, own.close).start()
    with pytest.raises(ClosedError):
        own.check(parse_problem(SMALL), Planted(Fault.ENDLESS_LOOP))
    assert runners(os.getpid()) == others


def test_a_runner_that_is_ended_from_outside_is_not_held_against_the_kernel():
    others = runners(os.getpid())
    with Finder("cpu", timeout_s=1) as own:
        assert own.check(parse_problem(SMALL), Planted()).ok
        [runner] = runners(os.getpid()) - others
        threading.Timer(0.3, os.kill, (int(runner), signal.SIGTERM)).start()
        assert own.check(parse_problem(SMALL), Planted(Fault.ENDLESS_LOOP)).outcome == "timed_out"


def test_finds_can_take_turns_and_be_abandoned():
    solvers = [Planted(), Planted(Fault.SLOW, estimate=2.0)]
    options = FindOptions(solvers=frozenset(solver.id for solver in solvers))
    with registered(*solvers):
        lines = (SMALL, SAMPLED, SMALL.replace("-n 2", "-n 3"))
        finds = [finder().find(parse_problem(line), options) for line in lines]
        assert all(next(find).ok for find in finds)
        finds.pop().close()
        assert [next(find).solver for find in finds] == ["planted_slow"] * 2
        assert all(trial.ok for find in finds for trial in find)


def test_one_holder_at_a_time_has_a_gpu_and_a_waiting_one_goes_next(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    gpu, order = uuid.uuid4().hex, []

    def take_a_turn():
        with exclusive(gpu):
            order.append("waiting")

    other = threading.Thread(target=take_a_turn)
    with exclusive(gpu), exclusive("another GPU"):
        other.start()
        gate = next(tmp_path.glob(f"*{gpu}.gate")).stat().st_ino
        wait_until(lambda: f":{gate} " in Path("/proc/locks").read_text())
        order.append("first")
    with exclusive(gpu):
        order.append("first again")
    other.join()
    assert order == ["first", "waiting", "first again"]


def test_a_problem_past_the_cpus_work_limit_is_refused_at_once_with_the_numbers():
    problem = parse_problem("convfp16 -n 256 -c 64 -H 56 -W 56 -k 64 -y 3 -x 3 -p 1 -q 1 -F 1")
    with pytest.raises(RefusedError, match=r"59,190,018,048 operations.* limit is 8,000,000,000"):
        finder().find(problem)


def test_a_problem_past_a_gpus_memory_is_refused_with_the_numbers():
    problem = parse_problem("reduce -D 1,1,46342,46342 -R 2,3 -O 3")
    small, large = (Device(amd_target("gfx1100"), 48, "some GPU", size, 0, "", "") for size in (2**33, 2**34))
    assert refusal(problem, small) == "the problem's tensors take 8,590,323,860 bytes, and gfx1100:48 has 8,589,934,592"
    assert refusal(problem, large) is None


def test_a_device_that_is_not_there_is_named():
    with pytest.raises(DeviceError, match="'tpu' is not a device"):
        Finder("tpu")
