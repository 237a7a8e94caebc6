"""What a problem's trials say under a caller's options. The trials must be current, and one to a key."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

from hipfind.kernels.device import Device
from hipfind.solvers.find.candidates import Rejection, applicable
from hipfind.solvers.find.options import FindOptions
from hipfind.solvers.find.trial import Trial
from hipfind.solvers.problem import Problem

LEAST_COMPILE_S = 0.05
"""No compiler is quicker than this. It stands in where a static kernel has not been compiled."""


def allowed(trials: Iterable[Trial], options: FindOptions) -> list[Trial]:
    return [
        trial
        for trial in trials
        if (options.solvers is None or trial.solver in options.solvers)
        and not options.objection(
            workspace_bytes=trial.workspace_bytes, deterministic=trial.deterministic, dynamic=trial.dynamic
        )
    ]


def compile_share_us(dynamic: bool, compile_s: float, options: FindOptions) -> float:
    """What compiling adds to each expected call. One dynamic binary serves every shape, so no problem pays for it."""
    if dynamic or not options.expected_calls:
        return 0.0
    return max(compile_s, LEAST_COMPILE_S) * 1e6 / options.expected_calls


def cost_us(trial: Trial, options: FindOptions) -> float:
    """What ranking minimises. A trial that was given up costs its bound, and one that failed infinity."""
    time_us = trial.time_us if trial.ok else trial.bound_us
    return math.inf if time_us is None else time_us + compile_share_us(trial.dynamic, trial.compile_s, options)


def rank(trials: Iterable[Trial], options: FindOptions) -> list[Trial]:
    """The ok trials that the options allow, winner first."""
    return sorted((trial for trial in allowed(trials, options) if trial.ok), key=lambda trial: cost_us(trial, options))


def best_cost_us(trials: Iterable[Trial], options: FindOptions) -> float:
    return min((cost_us(trial, options) for trial in allowed(trials, options) if trial.ok), default=math.inf)


def unsettled(problem: Problem, device: Device, options: FindOptions, trials: Collection[Trial]) -> frozenset[str]:
    """The solvers that a find must still measure before the trials answer these options. Empty for a stored answer.

    A solver is open if it has no trial that the options allow, or was given up against a winner that they rule out.
    """
    best_us = best_cost_us(trials, options)
    settled = {trial.solver for trial in allowed(trials, options) if trial.ok or cost_us(trial, options) >= best_us}
    return frozenset(each.solver.id for each in applicable(problem, device, options, trials)[0]) - settled


def rejections(
    problem: Problem, device: Device, options: FindOptions, trials: Collection[Trial] = ()
) -> list[Rejection]:
    """The solvers that do not apply, and those whose trials gave no candidate, each with its reason."""
    reasons = dict(applicable(problem, device, options, trials)[1])
    for trial in allowed(trials, options):
        if not trial.ok:
            reasons.setdefault(trial.solver, f"{trial.outcome.replace('_', ' ')}: {trial.message}")
    ranked = {trial.solver for trial in rank(trials, options)}
    return [Rejection(solver, reason) for solver, reason in reasons.items() if solver not in ranked]
