"""Which trials keep their invoker and code: those that some caller could be given."""

from __future__ import annotations

from collections.abc import Iterable

from hipfind.perfdb.results.history import NO_LIMITS
from hipfind.solvers.find import FindOptions, rank
from hipfind.solvers.find.ranking import cost_us
from hipfind.solvers.find.trial import Trial

_CONSTANT_WEIGHTS = FindOptions(constant_weights=True)


def asks_no_more(trial: Trial, other: Trial) -> bool:
    """Whether every caller whose limits allow `other` may also have `trial`."""
    return (
        trial.workspace_bytes <= other.workspace_bytes
        and trial.alignment_bytes <= other.alignment_bytes
        and trial.deterministic >= other.deterministic
    )


def worth_keeping(trials: Iterable[Trial], *, each_solver: bool = True) -> list[Trial]:
    """The ok trials that are their solver's best under some limits, with or without constant weights. Best first.

    Without `each_solver`, only those that are the winner among all solvers under some limits.
    """
    kept: list[Trial] = []
    for trial in rank(trials, NO_LIMITS):
        if not any(
            (faster.solver == trial.solver or not each_solver)
            and asks_no_more(faster, trial)
            and cost_us(faster, _CONSTANT_WEIGHTS) <= cost_us(trial, _CONSTANT_WEIGHTS)
            for faster in kept
        ):
            kept.append(trial)
    return kept
