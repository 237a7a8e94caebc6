"""Killing a process in mid-kernel can reset an AMD GPU. The cpu device stands in for one here."""

import os
import signal

import pytest

from hipfind.kernels.device import Device
from hipfind.kernels.errors import DeviceError
from hipfind.solvers.find import Finder, FindOptions, evaluator, runner
from hipfind.solvers.find.trial import Outcome
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.registry import registered
from support.planted import SMALL, Fault, Planted


def test_on_a_gpu_a_slow_loser_may_finish_its_first_run(monkeypatch):
    monkeypatch.setattr(evaluator, "_SLOW_GPU_RUN_S", 1e-3)
    solvers = Planted(), Planted(Fault.SLOW, estimate=2.0)
    options = FindOptions(solvers=frozenset(solver.id for solver in solvers))
    with registered(*solvers), Finder("cpu") as finder:
        process = finder._runner._child.process
        monkeypatch.setattr(Device, "is_gpu", True)
        trials = {trial.solver: trial for trial in finder.find(parse_problem(SMALL), options)}
        assert process.poll() is None
    assert trials["planted_slow"].outcome is Outcome.CUT_OFF
    assert trials["planted_slow"].message.startswith("its first run took")


def test_the_wait_for_a_killed_process_has_a_limit_and_nothing_starts_beside_it(monkeypatch):
    child = runner.Runner("cpu")
    child.revive()
    process = child._child.process
    with monkeypatch.context() as stuck:
        stuck.setattr(runner, "_EXIT_TIMEOUT_S", 0.05)
        stuck.setattr(child._child, "kill", lambda: None)
        process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)  # until it has stopped, it could still end by itself
        child.stop()
    try:
        with pytest.raises(DeviceError, match=f"{process.pid} is stuck in the driver"):
            child.revive()
    finally:
        process.kill()
        process.wait()
    child.revive()
    child.close()
