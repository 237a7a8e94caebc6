"""What the perf db holds on one problem and device, as values, and which of it still counts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, get_args

from hipfind.kernels.device import Device
from hipfind.solvers.find import TUNE_TRIALS, Effort, FindOptions, Hint, current, plan_for, rank
from hipfind.solvers.find.trial import Trial
from hipfind.solvers.problem import Problem
from hipfind.solvers.registry import solver_for

EFFORTS: tuple[Effort, ...] = get_args(Effort)
"""From least to greatest."""


class StoredTrial(NamedTuple):
    trial: Trial
    driver: str
    compiler: str
    measured_at: float


def limits_of(options: FindOptions) -> dict[str, float]:
    """The options that narrow a search, each as a number of which more is looser. One that is not set is left out."""
    limits = {
        "workspace_limit_bytes": options.workspace_limit_bytes,
        "expected_calls": options.expected_calls,
        "budget_s": options.budget_s,
        "budget_trials": options.budget_trials,
        "nondeterminism": 0 if options.deterministic else None,
    }
    return {name: limit for name, limit in limits.items() if limit is not None}


def limits_met(options: FindOptions, trials: Iterable[Trial]) -> list[dict[str, float]]:
    """The limits that a finished find has been done under. `trials` are all the problem's current ones.

    A search under a budget that has come as far as one without also counts as that.
    """
    met = [limits_of(options)]
    if options.effort == "tune" and sum(trial.bound_us is None for trial in trials) >= TUNE_TRIALS:
        met.append(limits_of(replace(options, budget_s=None, budget_trials=None)))
    return met[:1] if met[0] == met[-1] else met


@dataclass(frozen=True)
class Search:
    """That a solver has had its whole turn on a problem."""

    solver: str
    solver_version: int
    source_hash: str
    compiler: str
    effort: Effort
    limits: Mapping[str, float]

    def covers(self, effort: Effort, limits: Mapping[str, float]) -> bool:
        """Whether it went at least as far as a search with that effort and those limits would."""
        if self.effort == effort == "tune" and "budget_s" in limits and "budget_s" not in self.limits:
            return False  # it stopped at a number of trials, and the time may buy more
        return EFFORTS.index(self.effort) >= EFFORTS.index(effort) and all(
            name in limits and limits[name] <= limit for name, limit in self.limits.items()
        )

    def is_current(self, problem: Problem, device: Device) -> bool:
        solver = solver_for(problem, self.solver)
        stamp = (self.solver_version, self.source_hash, self.compiler)
        return solver is not None and stamp == (solver.version, solver.source_hash(device), device.compiler)


@dataclass(frozen=True)
class Record:
    """Everything stored on a problem and device, stale or not, as of one tick of the database's clock."""

    problem: Problem
    tick: int
    trials: list[StoredTrial] = field(default_factory=list)
    searches: list[Search] = field(default_factory=list)

    def as_measured(self, device: Device) -> Device:
        """The device with the compiler of the latest trial: a fleet's hosts need not all have the same one."""
        latest = max(self.trials, key=lambda stored: stored.measured_at, default=None)
        return replace(device, compiler=latest.compiler) if latest else device

    def current_trials(self, device: Device) -> list[Trial]:
        """Another compiler makes other code, which nobody has verified, so its trials do not count."""
        same_compiler = (stored.trial for stored in self.trials if stored.compiler == device.compiler)
        return current(self.problem, device, same_compiler)

    def current_searches(self, device: Device, trials: Sequence[Trial]) -> list[Search]:
        """`trials` are the current ones. A solver that has disowned its best config must search again."""
        kept = {trial.key for trial in trials}
        searches = [search for search in self.searches if search.is_current(self.problem, device)]
        stamps = {(search.solver, search.solver_version, search.source_hash) for search in searches}
        found = [
            trial
            for trial, _, compiler, _ in self.trials
            if compiler == device.compiler and (trial.solver, trial.solver_version, trial.source_hash) in stamps
        ]
        disowned = {trial.solver for trial in best_of_each_solver(found) if trial.key not in kept}
        return [search for search in searches if search.solver not in disowned]

    def hints(self) -> list[Hint]:
        """Each solver's best config, stale or not: after an upgrade it is measured again rather than searched for."""
        best = best_of_each_solver([stored.trial for stored in self.trials])
        return [Hint(trial.solver, trial.config) for trial in best]


def best_of_each_solver(trials: Sequence[Trial]) -> list[Trial]:
    """Fastest first."""
    best: dict[str, Trial] = {}
    for trial in sorted((trial for trial in trials if trial.ok), key=lambda trial: trial.time_us or 0.0):
        best.setdefault(trial.solver, trial)
    return list(best.values())


def servable_code_ids(problem: Problem, device: Device, trials: Sequence[Trial]) -> set[str]:
    """The code of each current trial that is its solver's best under some workspace limit or need for determinism."""
    kept: list[Trial] = []
    for trial in rank(trials, FindOptions()):
        if not any(
            faster.solver == trial.solver
            and faster.workspace_bytes <= trial.workspace_bytes
            and faster.deterministic >= trial.deterministic
            for faster in kept
        ):
            kept.append(trial)
    plans = (plan_for(problem, device, trial.solver, trial.config) for trial in kept)
    return {code_id for plan in plans for code_id in plan.programs(device)}
