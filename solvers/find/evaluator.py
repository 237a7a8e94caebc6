"""One trial, from compiling to a typed outcome, and the finalists' race."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from dataclasses import replace

from hipfind.kernels.compiler import Compiled, Compiler
from hipfind.kernels.errors import CompileError, DeviceError, OutOfMemoryError
from hipfind.solvers.find.messages import VERIFY_PROGRAM, Built, Verdict
from hipfind.solvers.find.proposals import Proposal, RefusedError, tensor_bytes
from hipfind.solvers.find.runner import ClosedError, DeadlineError, Runner, StoppedError
from hipfind.solvers.find.trial import Outcome, Trial
from hipfind.solvers.problem import Problem

HOPELESS = 4.0
"""A proposal is not started if its estimate is this many times the best, and is stopped once it has run that long."""
_HUNG = 50.0
"""One that is stopped after this many times the best is recorded as hanging, not as slow."""
_CONTENDER = 1.3
_LONG_RUN_US = 20_000.0
"""Beyond this, warming up changes nothing, and the verified run is the only sample."""
_TRIAL_US, _PILOT_SAMPLES, _MOST_SAMPLES = 10_000.0, 3, 11
_RACE_US, _RACE_REPEATS, _MOST_ROUNDS = 100_000.0, 3, 9
_HOUSEKEEPING_TIMEOUT_S = 600.0
_MESSAGE_CHARS = 2000

Compiles = list[Future[Compiled]]


class Evaluator:
    """Measures proposals of one problem."""

    def __init__(
        self, runner: Runner, compiler: Compiler, problem: Problem, seed: int, timeout_s: float | None
    ) -> None:
        self.problem, self.device = problem, runner.device
        self.overturned = False
        """Set when a result that passed earlier turns out to be wrong."""
        self._runner, self._compiler, self._seed, self._timeout_s = runner, compiler, seed, timeout_s
        self._verify_code = compiler.submit(VERIFY_PROGRAM)

    def compile(self, proposal: Proposal) -> Compiles:
        return [self._compiler.submit(program) for program in proposal.plan.programs(self.device).values()]

    def measure(self, proposal: Proposal, compiles: Compiles, best_us: float = math.inf) -> Trial:
        _result(self._verify_code)  # a compiler that builds nothing is no proposal's failure
        try:
            built = self._built(proposal, compiles)
        except CompileError as error:
            return proposal.trial(self.device, Outcome.COMPILE_ERROR, message=_first_error(str(error)))
        try:
            with self._turn():
                trial = self._run(proposal, built, best_us, excused=StoppedError)
        except StoppedError:
            with self._turn():
                trial = self._run(proposal, built, best_us, excused=())
        verified = {"invoker": built.invoker, "codes": built.codes} if trial.ok else {}
        return replace(trial, compile_s=built.compile_s, **verified)

    def cross_check(self) -> None:
        pass

    def race(self, finalists: Sequence[tuple[Proposal, Trial]]) -> list[Trial]:
        """Times ok trials again, in turns. They come back unchanged if they are too slow for that, or if one fails."""
        trials = [trial for _, trial in finalists]
        round_us = _RACE_REPEATS * sum(trial.time_us or 0.0 for trial in trials)
        rounds = min(int(_RACE_US / max(round_us, 1.0)), _MOST_ROUNDS)
        if not rounds or not trials:
            return trials
        builts = [self._built(proposal, self.compile(proposal)) for proposal, _ in finalists]
        with self._turn():
            try:
                self._runner.call("stage", builts, timeout_s=_HOUSEKEEPING_TIMEOUT_S)
                limit_s = self._limit_s(finalists[0][0])
                samples = self._runner.call("sample", _RACE_REPEATS, rounds, timeout_s=limit_s + 1)
            except DeviceError:
                return trials
        return [_timed(trial, own) for trial, own in zip(trials, samples, strict=True)]

    def release(self) -> None:
        """Gives the problem's device memory back."""
        self._runner.tell("release", self.problem.network_config, self._seed)

    def _built(self, proposal: Proposal, compiles: Compiles) -> Built:
        compiled = {each.code_id: each for each in map(_result, compiles)}
        invoker = proposal.plan.invoker(self.problem, self.device)
        for launch in invoker.launches:
            used = compiled[launch.code].resources.get(launch.kernel)
            if used and used.static_lds_bytes:
                lds_bytes = launch.lds_bytes + used.static_lds_bytes
                if fault := self.device.target.launch_fault(launch.grid, launch.block, lds_bytes):
                    raise CompileError(f"{launch.kernel}: {fault}")
        codes = {code_id: each.code for code_id, each in compiled.items()}
        return Built(invoker, codes, sum(each.compile_s for each in compiled.values()))

    @contextmanager
    def _turn(self) -> Iterator[None]:
        verify_code = _result(self._verify_code).code
        with self._runner.turn():
            try:
                self._runner.call("use", self.problem, self._seed, verify_code, timeout_s=_HOUSEKEEPING_TIMEOUT_S)
            except OutOfMemoryError as error:
                raise RefusedError(
                    f"the problem's tensors take {tensor_bytes(self.problem):,} bytes, and too little of the"
                    f" {self.device.memory_bytes:,} bytes of {self.device.name} is free: {error}"
                ) from None
            yield

    def _run(self, proposal: Proposal, built: Built, best_us: float, excused: type[Exception] | tuple[()]) -> Trial:
        """Errors of the `excused` kind are raised, not recorded."""
        call, limit_s = self._runner.call, self._limit_s(proposal)
        # Stopping a kernel costs a new process, so waiting is cheaper up to a point. The cpu's clock is shared, too.
        deadline_s = min(limit_s, max(HOPELESS * best_us / 1e6, 0.5 if self.device.is_gpu else 2.0))
        try:
            call("stage", [built], timeout_s=_HOUSEKEEPING_TIMEOUT_S)
            try:
                first_us = call("run", timeout_s=deadline_s)
            except DeadlineError as error:
                if deadline_s == limit_s:
                    raise
                outcome = Outcome.TIMED_OUT if deadline_s * 1e6 > _HUNG * best_us else Outcome.CUT_OFF
                message = f"{error}, against {best_us:.1f} us for the best so far"
                return proposal.trial(self.device, outcome, message=message, bound_us=deadline_s * 1e6)
            verdict: Verdict = call("judge", timeout_s=_HOUSEKEEPING_TIMEOUT_S)
            self.overturned |= verdict.overturned
            if verdict.damaged:
                self._runner.stop()
            if verdict.wrong:
                return proposal.trial(self.device, Outcome.WRONG_RESULT, message=verdict.wrong)
            samples = self._sample(first_us, best_us, limit_s)
        except OutOfMemoryError as error:  # it may fit another day, so it is not recorded as a fault
            bound_us = best_us if math.isfinite(best_us) else 0.0
            return proposal.trial(self.device, Outcome.CUT_OFF, message=f"no memory for it: {error}", bound_us=bound_us)
        except excused:
            raise
        except DeviceError as error:
            outcome = Outcome.TIMED_OUT if isinstance(error, DeadlineError) else Outcome.FAULT
            return proposal.trial(self.device, outcome, message=str(error)[:_MESSAGE_CHARS])
        return _timed(proposal.trial(self.device, Outcome.OK, max_error=verdict.max_error), samples)

    def _sample(self, first_us: float, best_us: float, limit_s: float) -> list[float]:
        """The first run was the warm-up. A few samples show whether more are worth taking."""
        # A GPU's first run also pays for the driver's set-up, so it stands only for a very long run that has lost.
        lost = first_us > max(10 * _LONG_RUN_US, 2 * best_us)
        if lost or (first_us > _LONG_RUN_US and not self.device.is_gpu):
            return [first_us]
        slow = first_us > max(HOPELESS * best_us, _TRIAL_US / _PILOT_SAMPLES)
        samples: list[float] = self._runner.call("sample", 1 if slow else _PILOT_SAMPLES, timeout_s=limit_s)[0]
        more = min(int(_TRIAL_US / max(min(samples), 1.0)), _MOST_SAMPLES) - len(samples)
        if more > 0 and min(samples) < _CONTENDER * best_us:
            samples += self._runner.call("sample", more, timeout_s=limit_s)[0]
        return samples

    def _limit_s(self, proposal: Proposal) -> float:
        """How long a run may take when there is nothing to compare it with."""
        if self._timeout_s is not None:
            return self._timeout_s
        if self.device.is_gpu:
            return 10.0 + 200 * proposal.estimate_us / 1e6
        return 30.0 + (self.problem.flops + self.problem.moved_bytes) * 50e-9


def _result(future: Future[Compiled]) -> Compiled:
    try:
        return future.result()
    except CancelledError:
        raise ClosedError("the finder is closed") from None


def _timed(trial: Trial, samples: Sequence[float]) -> Trial:
    low, _, high = statistics.quantiles(samples, method="inclusive") if len(samples) > 1 else (0.0, 0.0, 0.0)
    return replace(trial, time_us=statistics.median(samples), spread_us=high - low, samples=len(samples))


def _first_error(log: str) -> str:
    """A compiler's log from the line of its first error, cut to a length worth storing."""
    start = log.rfind("\n", 0, max(log.find("error"), 0)) + 1
    return log[start : start + _MESSAGE_CHARS].strip()
