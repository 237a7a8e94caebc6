"""What a problem's trials say under a caller's options. The trials must be current, and one to a key."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from hipfind.kernels.device import Device
from hipfind.solvers.find.options import FindOptions
from hipfind.solvers.find.proposals import Proposal, Rejection, applicable
from hipfind.solvers.find.trial import Outcome, Trial
from hipfind.solvers.problem import Problem
from hipfind.solvers.registry import solvers_for

LEAST_COMPILE_S = 0.05
"""No compiler is quicker than this. It stands in where a static kernel has not been compiled."""
_LEAST_NOISE, _MOST_NOISE = 0.01, 0.05
"""As shares of a former winner's time. However unsteady the timings are, a larger lead is never put down to noise."""
_ENOUGH_SAMPLES = 3


def allowed(trials: Iterable[Trial], options: FindOptions) -> list[Trial]:
    """The trials that the caller's limits do not rule out."""
    return [
        trial
        for trial in trials
        if options.takes(trial.solver)
        and not options.objection(
            workspace_bytes=trial.workspace_bytes,
            deterministic=trial.deterministic,
            dynamic=trial.dynamic,
            alignment_bytes=trial.alignment_bytes,
        )
    ]


def run_time_us(trial: Trial, options: FindOptions) -> float | None:
    """The measured time of each call, for a caller with these options."""
    if options.constant_weights and trial.prepared_time_us is not None:
        return trial.prepared_time_us
    return trial.time_us


def compile_share_us(dynamic: bool, compile_s: float, options: FindOptions) -> float:
    """What compiling adds to each expected call. One dynamic binary serves every shape, so no problem pays for it."""
    if dynamic or not options.expected_calls:
        return 0.0
    return max(compile_s, LEAST_COMPILE_S) * 1e6 / options.expected_calls


def cost_us(trial: Trial, options: FindOptions) -> float:
    """What ranking minimises. A trial that was given up costs its bound, and one that failed infinity."""
    time_us = run_time_us(trial, options) if trial.ok else trial.bound_us
    if time_us is None:
        return math.inf
    # A margin was granted under one caller's options, perhaps by a release that had no limit on it.
    margin_us = trial.margin_us if trial.margin_us <= _MOST_NOISE * time_us else 0.0
    return time_us - margin_us + compile_share_us(trial.dynamic, trial.compile_s, options)


def rank(trials: Iterable[Trial], options: FindOptions) -> list[Trial]:
    """The ok trials that the options allow, winner first."""
    return sorted((trial for trial in allowed(trials, options) if trial.ok), key=lambda trial: cost_us(trial, options))


def best_cost_us(trials: Iterable[Trial], options: FindOptions) -> float:
    return min((cost_us(trial, options) for trial in allowed(trials, options) if trial.ok), default=math.inf)


def defended(incumbent: Trial, rivals: Sequence[Trial], options: FindOptions) -> Trial:
    """The former winner, with the margin that keeps it first if no rival leads it by more than the noise."""
    time_us, leads_us = run_time_us(incumbent, options) or 0.0, []
    tie_us = time_us * 1e-6
    for rival in rivals:
        share = _LEAST_NOISE if min(rival.samples, incumbent.samples) >= _ENOUGH_SAMPLES else _MOST_NOISE
        noise_us = max(share * time_us, ((rival.spread_us or 0.0) + (incumbent.spread_us or 0.0)) / 2)
        leads_us.append(cost_us(incumbent, options) - cost_us(rival, options))
        if leads_us[-1] > noise_us or leads_us[-1] + tie_us > _MOST_NOISE * time_us:
            return incumbent
    lead_us = max(leads_us, default=-1.0)
    if lead_us < 0:
        return incumbent
    message = f"it stays the winner: a rival's lead of {lead_us:.2f} us is within the noise"
    return replace(incumbent, margin_us=lead_us + tie_us, message=message)


def unsettled(
    problem: Problem, device: Device, options: FindOptions, trials: Collection[Trial], searched: Collection[str]
) -> frozenset[str]:
    """The solvers that apply, and that a find must still measure before the trials answer these options.

    Even one of those that were `searched` is open if it has no trial that the options allow, if it was given up against
    a winner that they rule out, or if the machine failed during one of its trials.
    """
    best_us, counted = best_cost_us(trials, options), allowed(trials, options)
    settled = {trial.solver for trial in counted if trial.ok or cost_us(trial, options) >= best_us}
    settled -= {trial.solver for trial in counted if trial.outcome is Outcome.MACHINE_FAILURE}
    offers = _offers_but(settled.intersection(searched), problem, device, options, trials)[0]
    return frozenset(each.solver.id for each in offers)


def rejections(
    problem: Problem, device: Device, options: FindOptions, trials: Collection[Trial] = ()
) -> list[Rejection]:
    """The solvers that do not apply, and those that have trials but no ok one, each with its reason."""
    ranked = {trial.solver for trial in rank(trials, options)}
    reasons: dict[str, str] = {}
    for trial in allowed(trials, options):
        if trial.solver not in ranked:
            reasons.setdefault(trial.solver, f"{trial.outcome.replace('_', ' ')}: {trial.message}")
    reasons |= _offers_but(ranked | reasons.keys(), problem, device, options, trials)[1]
    return [Rejection(*item) for item in reasons.items()]


def _offers_but(
    left_out: Collection[str], problem: Problem, device: Device, options: FindOptions, trials: Collection[Trial]
) -> tuple[list[Proposal], list[Rejection]]:
    """Asking a solver takes milliseconds, so those whose trials already give the answer are left out."""
    asked = frozenset(each.id for each in solvers_for(problem) if options.takes(each.id) and each.id not in left_out)
    return applicable(problem, device, replace(options, solvers=asked), trials)
