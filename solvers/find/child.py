"""The runner child: the only process of a find that touches the device, and so the only one that a kernel can hurt."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from hipfind.kernels.backends import open_device
from hipfind.kernels.device import Device
from hipfind.kernels.errors import OutOfMemoryError
from hipfind.kernels.runtime import NativeInvoker, library, unload_unused_code
from hipfind.solvers.find.device_kernels import DeviceKernels
from hipfind.solvers.find.device_tensors import DeviceTensors
from hipfind.solvers.find.messages import Agreement, Built, Entrant, Timing, Verdict
from hipfind.solvers.find.serving import serve
from hipfind.solvers.find.verification import Verifier, damage
from hipfind.solvers.operations import reference_for
from hipfind.solvers.problem import Problem

_MOST_PROBLEMS = 2  # a job's problem, and that of the find which overtakes it
_MOST_MODULES = 64
_HARD_FILLERS = (0x7B, 0xFB)
"""Bytes that make a huge positive and a huge negative number of any type. A maximum passes over the usual NaNs."""


class KernelHandler:
    """Its methods are the child's requests. After `use`, the others concern that problem."""

    def __init__(self) -> None:
        self._kernels: DeviceKernels | None = None
        self._verifiers: dict[tuple[str, int], Verifier] = {}
        self._loaded_code_ids: set[str] = set()

    def open(self, selector: str) -> tuple[Device, str]:
        library()  # an edited source tree builds it here, and not within a kernel's deadline
        self._runtime = open_device(selector)
        return self._runtime.device, self._runtime.identity

    def use(
        self, problem: Problem, seed: int, verify_code: bytes, spots: Iterable[tuple[str, int]], share: float
    ) -> Agreement:
        """Puts a problem on the device and computes its reference, unless that has been done."""
        self._kernels = self._kernels or DeviceKernels(self._runtime, verify_code)
        key = problem.network_config, seed
        while key not in self._verifiers:
            if len(self._verifiers) == _MOST_PROBLEMS:
                self.release(*next(iter(self._verifiers)))
            try:
                self._verifiers[key] = _set_up(self._kernels, problem, seed, share)
            except OutOfMemoryError:
                if not self._verifiers:
                    raise
                self.release(*next(iter(self._verifiers)))
        self._verifier = self._verifiers[key] = self._verifiers.pop(key)
        self._tensors = self._verifier.tensors
        self._verifier.recall(spots)
        return self._verifier.agreement

    def release(self, network_config: str, seed: int) -> None:
        if verifier := self._verifiers.pop((network_config, seed), None):
            verifier.tensors.close()

    def stage(self, built: Built) -> None:
        """Loads a config and the plain data, and waits, so that a deadline on `run` is the config's alone."""
        self._invoker, (self._staged,) = built.invoker, self._load([built])
        self._runtime.synchronize()

    def run(self) -> float:
        """Runs the staged config exactly once, which `sample` does not promise, and returns the host's time."""
        start = time.perf_counter()
        self._staged(self._tensors.addresses, self._tensors.workspace)
        self._runtime.synchronize()
        return (time.perf_counter() - start) * 1e6

    def judge(self) -> Verdict:
        return self._verifier.judge()

    def run_hard(self) -> Verdict:
        """Runs and judges the staged config on each set of hard data, at the least alignment that it claims to take.

        The first of these runs finds the workspace as the run on other data left it.
        """
        tensors = self._tensors
        alignments = {name: slot.alignment_bytes for name, slot in self._invoker.tensors.items()}
        for number, (name, data) in enumerate(self._verifier.hard_for(self._invoker.scalars)):
            filler = _HARD_FILLERS[number % 2]
            tensors.load(data.views, filler, alignments)
            if number:
                tensors.fill_workspace(self._invoker.workspace_bytes, filler)
            self._staged(tensors.addresses, tensors.workspace, data.scalars)
            if (verdict := self._verifier.judge_hard(data)).wrong:
                return replace(verdict, wrong=f"with {name}, {verdict.wrong}")
        return Verdict(None)

    def sample(self, entrants: Sequence[Entrant], repeats: int, rounds: int) -> Timing:
        """Times entrants, and checks every launch. They take turns, so that a drifting clock favours none."""
        invokers = self._load([each.built for each in entrants])
        samples_us: list[list[float]] = [[] for _ in entrants]
        wrong: list[str | None] = [None] * len(entrants)
        runs = list(map(self._timed_part, entrants, invokers))
        for _ in range(rounds):
            for at, (entrant, run) in enumerate(zip(entrants, runs, strict=True)):
                samples_us[at] += self._watched_times_us(entrant, run, repeats)
                wrong[at] = self._verifier.judge_launches(entrant.digests) or wrong[at]
        return Timing(samples_us, wrong, damage(self._tensors.audit()))

    def _watched_times_us(self, entrant: Entrant, run: Callable[[], None], repeats: int) -> list[float]:
        has_run = False

        def before() -> None:
            nonlocal has_run
            if has_run:
                self._verifier.watch_launch(entrant.digests)
            self._tensors.make_cold()
            has_run = True

        times_us = self._runtime.time_us(run, before, repeats)
        self._verifier.watch_launch(entrant.digests)
        return times_us

    def _timed_part(self, entrant: Entrant, invoker: NativeInvoker) -> Callable[[], None]:
        """Prepares the weights, if the entrant is timed without that."""
        addresses, workspace, prepared = self._tensors.addresses, self._tensors.workspace, None
        if entrant.prepared and invoker.prepares:
            prepared = invoker.prepare([addresses[name] for name in invoker.tensors], workspace, 0)
        return partial(invoker, addresses, workspace, prepared=prepared)

    def _load(self, builts: Sequence[Built]) -> list[NativeInvoker]:
        """Loads the code and the plain data."""
        self._runtime.synchronize()
        invokers = [self._runtime.invoker(each.invoker.model_dump_json(), each.codes) for each in builts]
        for invoker in invokers:
            invoker.load()
        self._loaded_code_ids.update(*(built.codes for built in builts))
        if len(self._loaded_code_ids) > _MOST_MODULES:
            unload_unused_code()
            self._loaded_code_ids.clear()
        self._tensors.fill_workspace(max(built.invoker.workspace_bytes for built in builts))
        self._tensors.load(self._verifier.plain.views)
        return invokers


def _set_up(kernels: DeviceKernels, problem: Problem, seed: int, share: float) -> Verifier:
    tensors = DeviceTensors(kernels, problem)
    try:
        tensors.open()
        return Verifier(tensors, reference_for(problem), problem.scalars, seed, share)
    except Exception:
        tensors.close()
        raise


if __name__ == "__main__":
    serve(KernelHandler)
