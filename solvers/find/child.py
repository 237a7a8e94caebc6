"""The runner child: the only process of a find that touches the device, and so the only one that a kernel can hurt."""

from __future__ import annotations

import fcntl
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection

from hipfind.kernels.backends import open_device
from hipfind.kernels.device import Device
from hipfind.kernels.errors import HipfindError, OutOfMemoryError
from hipfind.kernels.launch import LoadedInvoker
from hipfind.solvers.find.messages import Built, Verdict
from hipfind.solvers.find.rig import Rig
from hipfind.solvers.find.verification import Verifier
from hipfind.solvers.operations import reference_for
from hipfind.solvers.problem import Problem

_MOST_RIGS = 2  # a job's problem, and that of the find which overtakes it
_MOST_MODULES = 64


class Operator:
    """Its methods are the child's requests. After `use`, the others concern that problem."""

    def __init__(self) -> None:
        self._kernels: object = None
        self._rigs: dict[tuple[str, int], tuple[Rig, Verifier]] = {}
        self._modules: dict[str, object] = {}

    def open(self, selector: str) -> tuple[Device, str]:
        self._runtime = open_device(selector)
        return self._runtime.device, self._runtime.identity

    def use(self, problem: Problem, seed: int, verify_code: bytes) -> None:
        """Puts a problem on the device and computes its reference, unless that has been done."""
        if self._kernels is None:
            self._kernels = self._runtime.load(verify_code)
        key = problem.network_config, seed
        while key not in self._rigs:
            if len(self._rigs) == _MOST_RIGS:
                self.release(*next(iter(self._rigs)))
            try:
                self._rigs[key] = self._set_up(problem, seed)
            except OutOfMemoryError:
                if not self._rigs:
                    raise
                self.release(*next(iter(self._rigs)))
        self._rig, self._verifier = self._rigs[key] = self._rigs.pop(key)

    def release(self, network_config: str, seed: int) -> None:
        if held := self._rigs.pop((network_config, seed), None):
            held[0].close()

    def stage(self, builts: Sequence[Built]) -> None:
        """Loads proposals, poisons what they may write, and waits, so that a deadline on `run` is theirs alone."""
        self._runtime.synchronize()
        if len(self._modules) > _MOST_MODULES:
            while self._modules:
                self._runtime.unload(self._modules.popitem()[1])
        self._rig.reset(max(built.invoker.workspace_bytes for built in builts))
        self._staged: list[Callable[[], None]] = []
        for built in builts:
            for code_id, code in built.codes.items():
                if code_id not in self._modules:
                    self._modules[code_id] = self._runtime.load(code)
            loaded = LoadedInvoker(self._runtime, built.invoker, self._modules)
            self._staged.append(partial(loaded, self._rig.addresses, self._rig.workspace))
        self._runtime.synchronize()

    def run(self) -> float:
        """Runs the staged proposal exactly once, which `sample` does not promise, and returns the host's time."""
        start = time.perf_counter()
        self._staged[0]()
        self._runtime.synchronize()
        return (time.perf_counter() - start) * 1e6

    def sample(self, repeats: int, rounds: int = 1) -> list[list[float]]:
        """Each staged proposal's samples. They take turns, so that a drifting clock favours none."""
        samples: list[list[float]] = [[] for _ in self._staged]
        for _ in range(rounds):
            for own, run in zip(samples, self._staged, strict=True):
                own += self._runtime.time_us(run, self._rig.make_cold, repeats)
        return samples

    def judge(self) -> Verdict:
        return self._verifier.judge()

    def _set_up(self, problem: Problem, seed: int) -> tuple[Rig, Verifier]:
        rig, reference = Rig(self._runtime, self._kernels, problem), reference_for(problem)
        try:
            rig.open(reference, seed)
            return rig, Verifier(rig, reference, seed)
        except Exception:
            rig.close()
            raise


def _die_with_parent(lifeline: int) -> None:
    """The system sends SIGKILL when the pipe's other end closes, even while a kernel holds this process in a loop."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    with suppress(OSError):  # SIGIO, the default, ends a process too
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _serve(connection: Connection) -> None:
    sys.path[:] = connection.recv()
    operator = Operator()
    while True:
        try:
            method, args = connection.recv()
            reply = getattr(operator, method)(*args)
        except EOFError:
            return
        except HipfindError as error:
            reply = error
        except Exception:
            reply = RuntimeError(f"the runner failed:\n{traceback.format_exc()}")
        connection.send(reply)


if __name__ == "__main__":
    _die_with_parent(int(sys.argv[2]))
    with suppress(EOFError, OSError):
        _serve(Connection(int(sys.argv[1])))
    os._exit(0)
