"""Making answers: from stored trials, from a predictor's guesses, or from the solvers' own estimates."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from hipfind.kernels.device import Device
from hipfind.kernels.errors import HipfindError
from hipfind.service.code import CodeObjects
from hipfind.service.devices import Devices
from hipfind.service.models import Answer, Candidate, Rejected, Source
from hipfind.solvers.find import FindOptions, Hint, plan_for, rank, rejections, shortlist
from hipfind.solvers.find.candidates import candidate
from hipfind.solvers.problem import Problem
from hipfind.solvers.registry import solver_for
from hipfind.solvers.trial import Outcome, Trial, trial_key

_FAULTY = (Outcome.WRONG_RESULT, Outcome.COMPILE_ERROR, Outcome.FAULT, Outcome.TIMED_OUT)
_REASON_CHARS = 300


class Prediction(NamedTuple):
    choices: Sequence[Hint]
    """Best first. Each is checked against the exact problem and the caller's limits before it is used."""
    note: str | None = None


class Predictor(Protocol):
    def __call__(self, problem: Problem, device: Device, options: FindOptions) -> Prediction | None: ...


class Answers:
    def __init__(self, devices: Devices, code: CodeObjects) -> None:
        self.predictor: Predictor | None = None
        self._devices = devices
        self._code = code

    def stored(self, problem: Problem, device: Device, options: FindOptions, trials: Sequence[Trial]) -> Answer:
        facts = ("time_us", "spread_us", "max_error", "compile_s")
        candidates = [
            self._candidate(problem, device, trial, **{name: getattr(trial, name) for name in facts})
            for trial in _first_of_each_solver(rank(trials, options))
        ]
        return self._answer("stored", problem, device, options, trials, candidates)

    def guessed(self, problem: Problem, device: Device, options: FindOptions, trials: Sequence[Trial]) -> Answer:
        """An answer without measuring. It never names a config that one of `trials` showed to fail."""
        failed = {trial.key for trial in trials if trial.outcome in _FAULTY}
        prediction = (self.predictor and self.predictor(problem, device, options)) or Prediction(())
        chosen: dict[str, Hint] = {}
        for hint in prediction.choices:
            if hint.solver not in chosen and trial_key(*hint) not in failed and _fits(problem, device, options, hint):
                chosen[hint.solver] = hint
        source: Source = "predicted" if chosen else "default"
        for each in shortlist(problem, device, options)[0]:
            if each.key not in failed:
                chosen.setdefault(each.solver.id, Hint(each.solver.id, each.config))
        candidates = [self._candidate(problem, device, hint) for hint in chosen.values()]
        answer = self._answer(source, problem, device, options, trials, candidates)
        answer.note = prediction.note if source == "predicted" else None
        return answer

    def _candidate(self, problem: Problem, device: Device, choice: Trial | Hint, **facts: Any) -> Candidate:
        plan = plan_for(problem, device, choice.solver, choice.config)
        self._code.offer(plan, device)
        return Candidate(
            solver=choice.solver,
            config=dict(sorted(choice.config.items())),
            workspace_bytes=plan.workspace_bytes,
            deterministic=plan.deterministic,
            invoker=plan.invoker(problem, device),
            **facts,
        )

    def _answer(
        self,
        source: Source,
        problem: Problem,
        device: Device,
        options: FindOptions,
        trials: Sequence[Trial],
        candidates: list[Candidate],
    ) -> Answer:
        offered = {each.solver for each in candidates}
        rejected = [each for each in rejections(problem, device, options, trials) if each.solver not in offered]
        if not candidates:
            reasons = "; ".join(f"{solver}: {reason[:_REASON_CHARS]}" for solver, reason in rejected)
            retry = ". Mode normal measures again" if trials else ""
            raise HipfindError(f"no solver has a right result for this problem on {device.name} ({reasons}){retry}")
        return Answer(
            source=source,
            network_config=problem.network_config,
            device=self._devices.label(device),
            winner=candidates[0],
            candidates=candidates,
            rejected=[Rejected(solver=solver, reason=reason) for solver, reason in rejected],
        )


def _first_of_each_solver(ranked: Iterable[Trial]) -> list[Trial]:
    first: dict[str, Trial] = {}
    for trial in ranked:
        first.setdefault(trial.solver, trial)
    return list(first.values())


def _fits(problem: Problem, device: Device, options: FindOptions, hint: Hint) -> bool:
    solver = solver_for(problem, hint.solver)
    if solver is None or not solver.accepts(problem, device, hint.config):
        return False
    return not isinstance(candidate(problem, device, solver, hint.config, options), str)
