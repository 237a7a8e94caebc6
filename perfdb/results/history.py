"""All that the perf db holds on one problem and device, as values. `counting` decides which of it still counts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, get_args

from hipfind.solvers.find import TUNE_TRIALS, Baseline, Effort, FindOptions, Hint, rank
from hipfind.solvers.find.trial import Trial
from hipfind.solvers.problem import Problem

EFFORTS: tuple[Effort, ...] = get_args(Effort)
"""From least to greatest."""
NO_LIMITS = FindOptions()


class StoredTrial(NamedTuple):
    trial: Trial
    """Without its invoker and its code."""
    driver: str
    compiler: str
    measured_at: float
    invoker_json: str | None = None
    """The launches that were verified. Where this is set, the perf db also holds every code object that they name."""
    merged: bool = False
    """Whether it came from a file, as against being measured by a process that uses this perf db."""


@dataclass(frozen=True)
class FinishedSearch:
    """That a solver has had its whole turn on a problem. Trials without one come from a find that was interrupted."""

    solver: str
    solver_version: int
    source_hash: str
    compiler: str
    effort: Effort
    limits: Mapping[str, float]
    """See `limits_of`."""
    merged: bool = False

    def covers(self, effort: Effort, limits: Mapping[str, float]) -> bool:
        """Whether it went at least as far as a search with that effort and those limits would."""
        if self.effort == effort == "tune" and "budget_s" in limits and "budget_s" not in self.limits:
            return False  # it stopped at a number of trials, and the time may buy more
        return EFFORTS.index(self.effort) >= EFFORTS.index(effort) and all(
            name in limits and limits[name] <= limit for name, limit in self.limits.items()
        )


@dataclass(frozen=True)
class History:
    problem: Problem
    tick: int
    """The perf db's clock when this was read."""
    trials: list[StoredTrial] = field(default_factory=list)
    """In the order in which they were first stored."""
    searches: list[FinishedSearch] = field(default_factory=list)
    baselines: list[Baseline] = field(default_factory=list)
    """One for each version of PyTorch and its settings, the latest measurement first."""

    def hints(self) -> list[Hint]:
        """Each solver's best config, however old, fastest first. They are good guesses for similar problems."""
        best = best_of_each_solver(stored.trial for stored in self.trials)
        return [Hint(trial.solver, trial.config) for trial in best]


def best_of_each_solver(trials: Iterable[Trial], options: FindOptions = NO_LIMITS) -> list[Trial]:
    """The winner first."""
    best: dict[str, Trial] = {}
    for trial in rank(trials, options):
        best.setdefault(trial.solver, trial)
    return list(best.values())


def limits_of(options: FindOptions) -> dict[str, float]:
    """The options that narrow a search, each as a number of which more is looser. One that is not set is left out."""
    limits = {
        "workspace_limit_bytes": options.workspace_limit_bytes,
        "alignment_bytes": options.alignment_bytes,
        "expected_calls": options.expected_calls,
        "budget_s": options.budget_s,
        "budget_trials": options.budget_trials,
        "nondeterminism": 0 if options.deterministic else None,
        "weight_changes": 0 if options.constant_weights else None,
    }
    return {name: limit for name, limit in limits.items() if limit is not None}


def limits_met(options: FindOptions, trials: Iterable[Trial]) -> list[dict[str, float]]:
    """The limits that a finished find has been done under. `trials` are all the problem's current ones.

    A search with a budget that came as far as one without a budget would have come also counts as such a search.
    """
    met = [limits_of(options)]
    if options.effort == "tune" and sum(trial.bound_us is None for trial in trials) >= TUNE_TRIALS:
        met.append(limits_of(replace(options, budget_s=None, budget_trials=None)))
    return met[:1] if met[0] == met[-1] else met
