"""A family's find: timing a few dynamic configs at one size, and verifying the winner's invoker at others."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from hipfind.kernels.device import Device
from hipfind.kernels.resources import read_resources
from hipfind.solvers.families.choices import contenders, fixed_choice, offers
from hipfind.solvers.families.edges import edge_sizes
from hipfind.solvers.families.family import Family, sizes_of
from hipfind.solvers.families.invoker import FamilyInvoker
from hipfind.solvers.families.tracing import matching_plan, traced_invoker
from hipfind.solvers.families.variant import NoVariantError, Variant
from hipfind.solvers.find import Finder, Proposal, refusal
from hipfind.solvers.find.trial import Outcome, Trial, trial_key
from hipfind.solvers.problem import Problem

_EDGE_SEED, _EDGE_SHARE = -1, 1 / 8
"""The other sizes have data of their own, and this share of the reference's budget."""


class FoundVariant(NamedTuple):
    variant: Variant
    codes: Mapping[str, bytes]
    """The code objects that were verified, by id."""


def ranked_proposals(family: Family, problem: Problem, device: Device, fixed: bool) -> list[Proposal]:
    """All that a find may try, in order. Raises NoVariantError."""
    if reason := refusal(problem, device):
        raise NoVariantError(reason)
    if not fixed:
        return offers(family, problem, device)
    chosen = fixed_choice(family, problem, device)
    solver, config = chosen.solver, chosen.config
    return [Proposal(solver, config, solver.plan(problem, device, config), solver.estimate_us(problem, device, config))]


def find_variant(
    finder: Finder,
    family: Family,
    problem: Problem,
    fixed: bool,
    verified: Collection[str] = (),
    hint: Variant | None = None,
) -> FoundVariant:
    """`verified` holds the JSON of invokers that have passed at their edges already. Raises NoVariantError.

    `hint` won near this size on another machine of the same kind. If its config is on offer, no other is timed.
    """
    remaining, reasons = ranked_proposals(family, problem, finder.device, fixed), []
    while remaining:
        hinted = [each for each in remaining if hint and each.key == trial_key(hint.solver, hint.config)]
        tried = hinted or contenders(remaining)
        remaining = [each for each in remaining if each not in tried]
        for proposal, trial in _measured(finder, problem, tried):
            try:
                _check(trial, problem)
                invoker = _invoker(finder.device, family, problem, proposal, trial, fixed)
                if invoker.text not in verified:
                    _verify_edges(finder, family, problem, proposal, invoker)
                return FoundVariant(_variant(finder.device, problem, trial, invoker, fixed), trial.codes)
            except NoVariantError as error:
                if error.passing:
                    raise
                reasons.append(str(error))
    raise NoVariantError("; ".join(dict.fromkeys(reasons)))


def _measured(finder: Finder, problem: Problem, proposals: list[Proposal]) -> list[tuple[Proposal, Trial]]:
    """The fastest first, and failures last."""
    evaluator = finder.evaluator(problem)
    compiles = [evaluator.compile(each) for each in proposals]
    measured, best_us = [], math.inf
    try:
        for proposal, compiling in zip(proposals, compiles, strict=True):
            trial = evaluator.measure(proposal, compiling, best_us)
            measured.append((proposal, trial))
            best_us = min(best_us, trial.time_us or math.inf)
        if evaluator.overturned:  # a later result showed an earlier one to be wrong
            measured = [
                (each, evaluator.measure(each, evaluator.compile(each)) if trial.ok else trial)
                for each, trial in measured
            ]
    finally:
        evaluator.release()
    return sorted(measured, key=lambda pair: (not pair[1].ok, pair[1].time_us or 0.0))


def _check(trial: Trial, problem: Problem) -> None:
    if not trial.ok:
        message = f"{trial.solver} on {problem.network_config}: {trial.outcome}: {trial.message}"
        raise NoVariantError(message, passing=trial.outcome is Outcome.MACHINE_FAILURE)


def _invoker(
    device: Device, family: Family, problem: Problem, proposal: Proposal, trial: Trial, fixed: bool
) -> FamilyInvoker:
    resources = (each for code in trial.codes.values() for each in read_resources(code).items())
    static_lds_bytes = {kernel: used.static_lds_bytes for kernel, used in resources}
    narrow = partial(fixed_choice, family, device=device) if fixed else None
    return traced_invoker(family, sizes_of(problem), device, proposal.solver, proposal.config, static_lds_bytes, narrow)


def _verify_edges(finder: Finder, family: Family, problem: Problem, proposal: Proposal, invoker: FamilyInvoker) -> None:
    for sizes in edge_sizes(family, sizes_of(problem), invoker):
        edge = family.at(sizes)
        if refusal(edge, finder.device):
            continue
        plan = matching_plan(family, sizes, finder.device, proposal.solver, proposal.config, invoker)
        evaluator, there = finder.evaluator(edge, _EDGE_SEED, _EDGE_SHARE), replace(proposal, plan=plan)
        try:
            _check(evaluator.verify(there, evaluator.compile(there)), edge)
        finally:
            evaluator.release()


def _variant(device: Device, problem: Problem, trial: Trial, invoker: FamilyInvoker, fixed: bool) -> Variant:
    identity = f"{invoker.text} {'fixed' if fixed else sizes_of(problem)}"
    return Variant(
        id=hashlib.sha256(identity.encode()).hexdigest()[:16],
        solver=trial.solver,
        config=trial.config,
        invoker_json=invoker.text,
        sizes=sizes_of(problem),
        time_us=trial.time_us,
        deterministic=trial.deterministic,
        fixed=fixed,
        solver_version=trial.solver_version,
        source_hash=trial.source_hash,
        compiler=device.compiler,
    )
