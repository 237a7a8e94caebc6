"""Making answers: from stored trials, or from configs that were chosen without measuring."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from hipfind.engine.code import CodeObjects
from hipfind.engine.devices import Devices
from hipfind.engine.models import Answer, Candidate, Rejected, Source
from hipfind.kernels.device import Device
from hipfind.kernels.errors import HipfindError
from hipfind.solvers.find import Candidate as Choice
from hipfind.solvers.find import FindOptions, Rejection, plan_for, rank, rejections
from hipfind.solvers.find.trial import Trial
from hipfind.solvers.plan import Plan
from hipfind.solvers.problem import Problem
from hipfind.solvers.solver import Config

_REASON_CHARS = 300


class Answers:
    def __init__(self, devices: Devices, code: CodeObjects) -> None:
        self._devices = devices
        self._code = code

    def stored(self, problem: Problem, device: Device, options: FindOptions, trials: Sequence[Trial]) -> Answer:
        candidates = []
        for trial in _first_of_each_solver(rank(trials, options)):
            facts = {name: getattr(trial, name) for name in ("time_us", "spread_us", "max_error", "compile_s")}
            plan = plan_for(problem, device, trial.solver, trial.config)
            candidates.append(self._candidate(problem, device, trial.solver, trial.config, plan, **facts))
        return self._answer("stored", problem, device, candidates, rejections(problem, device, options, trials))

    def unmeasured(
        self, source: Source, problem: Problem, device: Device, chosen: Iterable[Choice], rejected: Iterable[Rejection]
    ) -> Answer:
        candidates = [self._candidate(problem, device, each.solver.id, each.config, each.plan) for each in chosen]
        return self._answer(source, problem, device, candidates, rejected)

    def _candidate(
        self, problem: Problem, device: Device, solver: str, config: Config, plan: Plan, **facts: Any
    ) -> Candidate:
        self._code.offer(plan, device)
        return Candidate(
            solver=solver,
            config=dict(sorted(config.items())),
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
        candidates: list[Candidate],
        rejected: Iterable[Rejection],
    ) -> Answer:
        offered = {each.solver for each in candidates}
        rejected = [each for each in rejected if each.solver not in offered]
        if not candidates:
            reasons = "; ".join(f"{solver}: {reason[:_REASON_CHARS]}" for solver, reason in rejected)
            retry = ". Mode normal measures again" if source == "stored" else ""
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
