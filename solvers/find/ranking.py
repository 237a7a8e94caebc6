"""What a problem's trials say under a caller's options. The trials must be current, and one to a key."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

from hipfind.kernels.device import Device
from hipfind.solvers.find.candidates import Rejection, shortlist
from hipfind.solvers.find.options import FindOptions
from hipfind.solvers.problem import Problem
from hipfind.solvers.trial import Trial

LEAST_COMPILE_S = 0.05
"""No compiler is quicker than this. It stands in where a static kernel has not been compiled."""


def _objection(trial: Trial, options: FindOptions) -> str | None:
    if options.solvers is not None and trial.solver not in options.solvers:
        return "other solvers were asked for"
    return options.objection(
        workspace_bytes=trial.workspace_bytes, deterministic=trial.deterministic, dynamic=trial.dynamic
    )


def cost_us(trial: Trial, options: FindOptions) -> float:
    """What ranking minimises: a call's time plus, with `expected_calls`, its share of compiling.

    One dynamic binary serves every shape, so no problem is charged for it. A trial that was given up costs its bound.
    """
    time_us = trial.time_us if trial.ok else trial.bound_us
    if time_us is None:
        return math.inf
    if not options.expected_calls or trial.dynamic:
        return time_us
    return time_us + max(trial.compile_s, LEAST_COMPILE_S) * 1e6 / options.expected_calls


def rank(trials: Iterable[Trial], options: FindOptions) -> list[Trial]:
    """The ok trials that the options allow, winner first."""
    allowed = (trial for trial in trials if trial.ok and _objection(trial, options) is None)
    return sorted(allowed, key=lambda trial: cost_us(trial, options))


def best_cost_us(trials: Iterable[Trial], options: FindOptions) -> float:
    return next((cost_us(trial, options) for trial in rank(trials, options)), math.inf)


def unsettled(problem: Problem, device: Device, options: FindOptions, trials: Collection[Trial]) -> frozenset[str]:
    """The solvers that a find must still measure before the trials answer these options. Empty for a stored answer.

    A solver is open if it has no trial that the options allow, or was given up against a winner that they rule out.
    """
    best_us = best_cost_us(trials, options)
    allowed = [trial for trial in trials if _objection(trial, options) is None]
    settled = {trial.solver for trial in allowed if trial.ok or cost_us(trial, options) >= best_us}
    return frozenset(each.solver.id for each in shortlist(problem, device, options)[0]) - settled


def rejections(
    problem: Problem, device: Device, options: FindOptions, trials: Collection[Trial] = ()
) -> list[Rejection]:
    """The solvers that do not apply, and those whose trials gave no candidate, each with its reason."""
    reasons = dict(shortlist(problem, device, options)[1])
    for trial in trials:
        if not trial.ok and _objection(trial, options) is None:
            reasons.setdefault(trial.solver, f"{trial.outcome.replace('_', ' ')}: {trial.message}")
    ranked = {trial.solver for trial in rank(trials, options)}
    return [Rejection(solver, reason) for solver, reason in reasons.items() if solver not in ranked]
