"""The finder: a device, the processes that compile and run for it, and finds on it."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Sequence
from typing import Any, Self

from hipfind.kernels.cache import CodeCache
from hipfind.kernels.compiler import Compiler
from hipfind.solvers.find.baseline import BASELINE_LIMIT_S, Baseline, BaselineRunner
from hipfind.solvers.find.evaluator import Evaluator
from hipfind.solvers.find.messages import VERIFY_PROGRAM
from hipfind.solvers.find.options import FindOptions, Hint
from hipfind.solvers.find.proposals import RefusedError, fitting, openers, propose, refusal
from hipfind.solvers.find.runner import Runner
from hipfind.solvers.find.schedule import Schedule
from hipfind.solvers.find.sharing import Sharing
from hipfind.solvers.find.trial import Trial
from hipfind.solvers.plan import Plan
from hipfind.solvers.problem import Problem
from hipfind.solvers.solver import Config, Solver

_PLAIN = FindOptions()


class Finder:
    """Keep one for a device's lifetime. Threads can share it, and several finds can be under way, taking turns."""

    def __init__(
        self,
        selector: str = "auto",
        cache: CodeCache | None = None,
        jobs: int | None = None,
        timeout_s: float | None = None,
        sharing: Sharing | None = None,
    ) -> None:
        """`jobs` is how many compiles run at once. `timeout_s` replaces the limit on one run of a kernel."""
        self._runner, self._baselines = Runner(selector, sharing=sharing), BaselineRunner(selector)
        self._runner.revive()
        self.device = self._runner.device
        self.compiler = Compiler(self.device, cache, jobs)
        self.compiler.warm()
        self._timeout_s = timeout_s

    def find(
        self,
        problem: Problem,
        options: FindOptions = _PLAIN,
        known: Iterable[Trial] = (),
        hints: Sequence[Hint] = (),
        starts: Sequence[Hint] = (),
        starts_only: bool = False,
    ) -> Generator[Trial, None, None]:
        """Measures as it is stepped, and holds nothing against other finds between trials. Raises RefusedError.

        `known` are the problem's current trials, which are not repeated. Of the `hints`, which come best first, a few
        join the solvers' shortlists. All `starts` that fit are measured, before anything else and whatever their
        estimates. With `starts_only`, a solver that has one skips its shortlist.

        A trial is yielded again when it has been timed with the finalists or has turned out wrong.
        """
        evaluator = self.evaluator(problem, options.seed)
        if options.baseline:
            self._baselines.warm()
        return Schedule(evaluator, options, known, hints, self.compiler.jobs + 1, starts, starts_only).trials()

    def baseline(self, problem: Problem, limit_s: float = BASELINE_LIMIT_S, deterministic: bool = False) -> Baseline:
        """Verifies and times PyTorch's own way of computing the problem."""
        return self._baselines.measure(problem, limit_s, deterministic)

    def release(self) -> None:
        """Ends the runner processes, which gives back all their device memory. The next trial starts another."""
        self._runner.stop()
        self._baselines.stop()

    def check(self, problem: Problem, solver: Solver[Any], config: Config | None = None, seed: int = 0) -> Trial:
        """Compiles, verifies and times one config, by default the solver's own choice. It need not be registered.

        Raises RefusedError if the solver does not take the problem or the config.
        """
        evaluator = self.evaluator(problem, seed)
        if reason := solver.why_inapplicable(problem, self.device):
            raise RefusedError(f"{solver.id} does not apply: {reason}")
        if config is None and (config := next(iter(solver.shortlist(problem, self.device)), None)) is None:
            raise RefusedError(f"{solver.id} has no config for the problem")
        if not solver.accepts(problem, self.device, config):
            space = solver.space(problem, self.device)
            reason = solver.prune(problem, self.device, config) if config.keys() == space.keys() else None
            raise RefusedError(f"{solver.id} does not accept {dict(config)}: {reason or f'its space is {space}'}")
        chosen = propose(problem, self.device, solver, config, _PLAIN)
        if isinstance(chosen, str):
            raise RefusedError(f"{solver.id} cannot launch {dict(config)}: {chosen}")
        return evaluator.measure(chosen, evaluator.compile(chosen))

    def prefetch(
        self,
        problem: Problem,
        options: FindOptions = _PLAIN,
        starts: Sequence[Hint] = (),
        starts_only: bool = False,
        hints: Sequence[Hint] = (),
    ) -> None:
        """Starts compiling what a find with these arguments will measure first, and does not wait."""
        if refusal(problem, self.device) is None:
            self.compiler.submit(VERIFY_PROGRAM)
            if options.baseline:
                self._baselines.warm()
            first = list(fitting(problem, self.device, starts, options))
            for each in openers(problem, self.device, options, first, starts_only, hints)[0]:
                self.compile_ahead(each.plan)

    def compile_ahead(self, plan: Plan) -> None:
        for program in plan.programs(self.device).values():
            self.compiler.submit(program)

    def build(self, plan: Plan) -> dict[str, bytes]:
        """A plan's code objects by id, compiled if the cache lacks them. Raises CompileError."""
        futures = {code_id: self.compiler.submit(program) for code_id, program in plan.programs(self.device).items()}
        return {code_id: future.result().code for code_id, future in futures.items()}

    def code(self, code_id: str) -> bytes | None:
        return self.compiler.cache.get(code_id)

    def close(self) -> None:
        """Ends every child process. A find that another thread is stepping raises ClosedError."""
        self._runner.close()
        self._baselines.close()
        self.compiler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def evaluator(self, problem: Problem, seed: int = 0, share: float = 1.0) -> Evaluator:
        """For a caller that chooses what to measure itself. Raises RefusedError."""
        if reason := refusal(problem, self.device):
            raise RefusedError(reason)
        return Evaluator(self._runner, self.compiler, problem, seed, self._timeout_s, share)
