"""Turning a proposal into a trial: compiling, verifying and timing it. Also the race between a find's finalists."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from hipfind.kernels.compiler import Compiled, Compiler
from hipfind.kernels.errors import CompileError, CompilerStoppedError, DeviceError, OutOfMemoryError
from hipfind.solvers.find.messages import VERIFY_PROGRAM, Agreement, Built, Entrant, Timing, Verdict
from hipfind.solvers.find.options import FindOptions
from hipfind.solvers.find.proposals import Proposal, RefusedError, shortlist, tensor_bytes
from hipfind.solvers.find.runner import HOUSEKEEPING_TIMEOUT_S, ClosedError, DeadlineError, Runner, StoppedError
from hipfind.solvers.find.sampling import CONTENDER, PILOT_SAMPLES, RACE_REPEATS, more_samples, race_rounds, summary
from hipfind.solvers.find.trial import Outcome, Trial, TrialKey
from hipfind.solvers.problem import Problem

HOPELESS = 4.0
"""A config is not started if its estimate is this many times the best time, or taken further if its first run is."""
_HUNG = 50.0
"""One that is stopped after this many times the best is recorded as hanging, not as slow."""
_SLOW_GPU_RUN_S, _SLOW_CPU_RUN_S = 0.5, 2.0
"""A shorter run is measured in full however badly it loses."""
_LONG_RUN_US = 200_000.0
"""Beyond this, warming up changes nothing, and the host's time for the first run can be the only sample."""
_MOST_CROSS_CHECK_US, _MOST_CPU_CROSS_CHECK_FLOPS = 20_000.0, 10**8
_MESSAGE_CHARS = 2000

Compiles = list[Future[Compiled]]


class _WrongResultError(Exception):
    pass


class Evaluator:
    """Measures the configs of one problem, for one find."""

    def __init__(
        self,
        runner: Runner,
        compiler: Compiler,
        problem: Problem,
        seed: int,
        timeout_s: float | None,
        share: float = 1.0,
    ) -> None:
        """The reference gets that `share` of its usual budget."""
        self.problem, self.device = problem, runner.device
        self.overturned = False
        """Set when a result that passed earlier turns out to be wrong."""
        self._runner, self._compiler, self._seed, self._timeout_s = runner, compiler, seed, timeout_s
        self._share = share
        self._verify_code = compiler.submit(VERIFY_PROGRAM)
        self._passed: dict[TrialKey, tuple[Proposal, Entrant]] = {}
        self._agreement: Agreement | None = None

    def compile(self, proposal: Proposal) -> Compiles:
        return [self._compiler.submit(program) for program in proposal.plan.programs(self.device).values()]

    def measure(self, proposal: Proposal, compiles: Compiles, best_us: float = math.inf) -> Trial:
        """`best_us` is the time to beat, which decides how much more time a loser gets."""
        started = time.monotonic()
        if self._agreement is None:
            with self._turn():  # the reference is computed while the first configs compile
                pass
        try:
            built = self._built(proposal, compiles)
        except CompilerStoppedError as error:
            lost_s = time.monotonic() - started
            return proposal.trial(self.device, Outcome.MACHINE_FAILURE, message=str(error), compile_s=lost_s)
        except CompileError as error:
            return proposal.trial(self.device, Outcome.COMPILE_ERROR, message=_first_error(str(error)))
        self._passed.pop(proposal.key, None)
        trial = self._attempt(proposal, lambda: self._run(proposal, built, best_us))
        if trial.ok:
            return replace(trial, compile_s=built.compile_s, invoker=built.invoker, codes=built.codes)
        return trial if trial.outcome is Outcome.MACHINE_FAILURE else replace(trial, compile_s=built.compile_s)

    def verify(self, proposal: Proposal, compiles: Compiles) -> Trial:
        """As `measure`, but the trial has no time. Raises CompileError."""
        built = self._built(proposal, compiles)

        def work() -> Trial:
            self._first_run(built, self._limit_s(proposal))
            self._accept(self._runner.call("run_hard", timeout_s=32 * self._limit_s(proposal)))
            return proposal.trial(self.device, Outcome.OK)

        return self._attempt(proposal, work)

    def race(self, finalists: Sequence[tuple[Proposal, Trial]]) -> list[Trial]:
        """Times again, in turns, trials that passed in this find. One that goes wrong comes back as a failure."""
        racing = [(proposal, trial) for proposal, trial in finalists if proposal.key in self._passed]
        raced = {trial.key: trial for _, trial in finalists}
        if rounds := race_rounds([trial for _, trial in racing], self.device.is_gpu):
            results = None
            if len(racing) > 1:
                with self._turn(), suppress(DeviceError, _WrongResultError):
                    results = self._timed(racing, RACE_REPEATS, rounds)
            # Only one at a time shows which of them is to blame.
            results = results or [self._race_alone(proposal, trial, rounds) for proposal, trial in racing]
            raced |= {trial.key: trial for trial in results}
        return list(raced.values())

    def cross_check(self) -> None:
        """Where one solver alone has passed on a sampled output, runs another only to compare all their elements."""
        solvers = {solver_id for solver_id, _ in self._passed}
        if len(solvers) != 1 or not (self._agreement and self._agreement.is_sampled):
            return
        if not self.device.is_gpu and self.problem.flops > _MOST_CPU_CROSS_CHECK_FLOPS:
            return
        offers = shortlist(self.problem, self.device, FindOptions(dynamic_only=True))[0]
        other = next((each for each in offers if each.solver.id not in solvers), None)
        if other and other.estimate_us <= _MOST_CROSS_CHECK_US:
            with suppress(CompileError):
                built = self._built(other, self.compile(other))
                with self._turn(), suppress(DeviceError, _WrongResultError):
                    self._first_run(built, self._limit_s(other))

    def release(self) -> None:
        """Gives the problem's device memory back."""
        self._runner.tell("release", self.problem.network_config, self._seed)

    def _built(self, proposal: Proposal, compiles: Compiles) -> Built:
        compiled = {each.code_id: each for each in map(compiled_code, compiles)}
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
        """Holds the device, with the problem on it and with a result that passed to compare the next ones with."""
        verify_code = compiled_code(self._verify_code).code  # a compiler that builds nothing is no config's failure
        with self._runner.turn():
            while self._use(verify_code) and self._passed:
                proposal, entrant = next(reversed(self._passed.values()))
                try:
                    self._first_run(entrant.built, self._limit_s(proposal))
                    break
                except (DeviceError, _WrongResultError):
                    del self._passed[proposal.key]
                    self.overturned = True
            yield

    def _use(self, verify_code: bytes, retries: int = 1) -> bool:
        """Whether the runner has lost the agreed result, because it is a new process or made room for other finds."""
        self._runner.revive()
        earlier = self._agreement or Agreement()
        try:
            now: Agreement = self._ask("use", self.problem, self._seed, verify_code, earlier.trouble_spots, self._share)
        except OutOfMemoryError as error:
            raise RefusedError(
                f"the problem's tensors take {tensor_bytes(self.problem):,} bytes, and too little of the"
                f" {self.device.memory_bytes:,} bytes of {self.device.name} is free: {error}"
            ) from None
        except DeviceError as error:
            # A runner that was dying still looked alive. This request runs no solver's kernel, so a new one may try it.
            if not retries or isinstance(error, DeadlineError):
                raise
            return self._use(verify_code, retries - 1)
        self._agreement = now
        return not now.token or now.token != earlier.token

    def _attempt(self, proposal: Proposal, work: Callable[[], Trial], retries: int = 1) -> Trial:
        """Does the work in a turn, and makes a trial of whatever goes wrong."""
        with self._turn():
            try:
                return work()
            except _WrongResultError as error:
                outcome, message = Outcome.WRONG_RESULT, str(error)
            except OutOfMemoryError as error:
                outcome, message, retries = Outcome.MACHINE_FAILURE, f"there was no memory for it: {error}", 0
            except StoppedError as error:
                outcome, message = Outcome.MACHINE_FAILURE, str(error)
            except DeviceError as error:
                outcome, message = Outcome.TIMED_OUT if isinstance(error, DeadlineError) else Outcome.FAULT, str(error)
        if outcome is Outcome.MACHINE_FAILURE and retries:
            return self._attempt(proposal, work, retries - 1)
        self._passed.pop(proposal.key, None)
        return proposal.trial(self.device, outcome, message=message[:_MESSAGE_CHARS])

    def _run(self, proposal: Proposal, built: Built, best_us: float) -> Trial:
        is_gpu, limit_s = self.device.is_gpu, self._limit_s(proposal)
        slow_s = max(HOPELESS * best_us / 1e6, _SLOW_GPU_RUN_S if is_gpu else _SLOW_CPU_RUN_S)
        # Killing a process in mid-kernel can reset a GPU, so there a kernel is stopped only when it seems to hang.
        deadline_s = limit_s if is_gpu else min(limit_s, slow_s)
        against = f"against {best_us:.1f} us for the best so far"
        try:
            first_us, verdict = self._first_run(built, deadline_s)
        except DeadlineError as error:
            if deadline_s == limit_s:
                raise
            outcome = Outcome.TIMED_OUT if deadline_s * 1e6 > _HUNG * best_us else Outcome.CUT_OFF
            return proposal.trial(self.device, outcome, message=f"{error}, {against}", bound_us=deadline_s * 1e6)
        if first_us > slow_s * 1e6:
            message = f"its first run took {first_us / 1e6:.3g} s, {against}"
            return proposal.trial(self.device, Outcome.CUT_OFF, message=message, bound_us=first_us)
        self._accept(self._runner.call("run_hard", timeout_s=self._limit_s(proposal, 32 * first_us)))
        digests = verdict.digests if proposal.plan.deterministic else None
        self._passed[proposal.key] = proposal, Entrant(built, digests)
        trial = proposal.trial(self.device, Outcome.OK, max_error=verdict.max_error, **summary([first_us]))
        # A GPU's first run also pays for the driver's set-up, so there it stands only for a config that has lost.
        if first_us > _LONG_RUN_US and (not is_gpu or first_us > 2 * best_us):
            return self._timed([(proposal, trial)], 1, 1)[0] if _prepares(built) else trial
        return self._timed([(proposal, trial)], PILOT_SAMPLES, 1, more_below_us=CONTENDER * best_us)[0]

    def _first_run(self, built: Built, deadline_s: float) -> tuple[float, Verdict]:
        self._ask("stage", built)
        first_us: float = self._runner.call("run", timeout_s=deadline_s)
        return first_us, self._accept(self._ask("judge"))

    def _accept(self, verdict: Verdict) -> Verdict:
        self.overturned |= verdict.overturned
        self._agreement = verdict.agreement or self._agreement
        if verdict.damaged:
            self._runner.stop()
        if verdict.wrong:
            raise _WrongResultError(verdict.wrong)
        return verdict

    def _race_alone(self, proposal: Proposal, trial: Trial, rounds: int) -> Trial:
        def work() -> Trial:
            return self._timed([(proposal, trial)], RACE_REPEATS, rounds)[0] if proposal.key in self._passed else trial

        return self._attempt(proposal, work)

    def _timed(
        self, timed: Sequence[tuple[Proposal, Trial]], repeats: int, rounds: int, more_below_us: float = 0.0
    ) -> list[Trial]:
        """The trials with new times. If the samples show a time below `more_below_us`, more are taken."""
        passed = [(at, self._passed[each.key][1]) for at, (each, _) in enumerate(timed) if each.key in self._passed]
        passed += [(at, replace(each, prepared=True)) for at, each in passed if _prepares(each.built)]
        entrants, trials = [each for _, each in passed], [trial for _, trial in timed]

        def sample(count: int) -> Timing:
            runs_us = 2 * count * rounds * sum(trial.time_us or 0.0 for trial in trials)
            limit_s = self._limit_s(timed[0][0], 8 * runs_us)
            timing: Timing = self._runner.call("sample", entrants, count, rounds, timeout_s=limit_s)
            self._accept(Verdict(timing.damage and f"on a later launch, {timing.damage}", damaged=bool(timing.damage)))
            return timing

        timings = [sample(repeats)]
        least_us = min(map(min, timings[0].samples_us))
        if least_us < more_below_us and (more := more_samples(least_us, repeats)):
            timings.append(sample(more))
        for place, (at, entrant) in enumerate(passed):
            times = summary([time_us for timing in timings for time_us in timing.samples_us[place]])
            wrong = next(filter(None, (timing.wrong[place] for timing in timings)), None)
            if trials[at].ok and wrong:
                when = "with its weights prepared beforehand" if entrant.prepared else "on a later launch"
                del self._passed[trials[at].key]
                trials[at] = timed[at][0].trial(self.device, Outcome.WRONG_RESULT, message=f"{when}, {wrong}")
            elif trials[at].ok:
                changes = {"prepared_time_us": times["time_us"]} if entrant.prepared else times
                trials[at] = replace(trials[at], **changes, margin_us=0.0, message="")
        return trials

    def _ask(self, method: str, *args: object) -> Any:
        return self._runner.call(method, *args, timeout_s=HOUSEKEEPING_TIMEOUT_S)

    def _limit_s(self, proposal: Proposal, more_us: float = 0.0) -> float:
        """How long a run may take before it counts as a hang. `more_us` is the room for further runs."""
        limit_s = 30.0 + (self.problem.flops + 4 * self.problem.moved_bytes) * 50e-9
        if self.device.is_gpu:
            limit_s = 10.0 + 200 * proposal.estimate_us / 1e6
        return (limit_s if self._timeout_s is None else self._timeout_s) + more_us / 1e6


def compiled_code(future: Future[Compiled]) -> Compiled:
    try:
        return future.result()
    except CancelledError:
        raise ClosedError("the finder is closed") from None


def _prepares(built: Built) -> bool:
    return any(launch.prepares for launch in built.invoker.launches)


def _first_error(log: str) -> str:
    """A compiler's log from the line of its first error, cut to a length worth storing."""
    start = log.rfind("\n", 0, max(log.find("error"), 0)) + 1
    return log[start : start + _MESSAGE_CHARS].strip()
