"""What could be measured for a problem on a device, and why the rest could not. Nothing here opens a device."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from math import prod
from typing import Any, NamedTuple

from hipfind.kernels.device import Device
from hipfind.kernels.errors import HipfindError
from hipfind.solvers.find.options import FindOptions, Hint
from hipfind.solvers.find.trial import Outcome, Trial, TrialKey, trial_key
from hipfind.solvers.plan import Plan
from hipfind.solvers.problem import Problem
from hipfind.solvers.registry import solver_for, solvers_for
from hipfind.solvers.solver import Config, Solver

# The cpu device runs a GPU's threads one after another. At these limits one run takes it some tens of seconds.
CPU_FLOPS_LIMIT = 8 * 10**9
CPU_BYTES_LIMIT = 512 * 2**20
_SMALL_SPACE = 16
_FIND_HINTS, _SEARCH_HINTS = 3, 5
_EXPECTED_TO_LOSE = 1.15
"""A solver's lowest estimate over the lowest of all."""
_FAILED = "the solver failed with"

_log = logging.getLogger(__name__)


class RefusedError(HipfindError):
    """A valid problem cannot be measured on this device."""


class Rejection(NamedTuple):
    solver: str
    reason: str


@dataclass(frozen=True)
class Proposal:
    """A config that can be launched and that the caller's options allow. Measuring it gives a trial."""

    solver: Solver[Any]
    config: Config
    plan: Plan
    estimate_us: float

    @property
    def key(self) -> TrialKey:
        return trial_key(self.solver.id, self.config)

    def trial(self, device: Device, outcome: Outcome, **results: Any) -> Trial:
        return Trial(
            solver=self.solver.id,
            solver_version=self.solver.version,
            source_hash=self.solver.source_hash(device),
            config=dict(self.config),
            outcome=outcome,
            workspace_bytes=self.plan.workspace_bytes,
            alignment_bytes=self.plan.alignment_bytes,
            deterministic=self.plan.deterministic,
            dynamic=self.solver.dynamic,
            **results,
        )


def tensor_bytes(problem: Problem) -> int:
    return sum(tensor.span_bytes for tensor, _ in problem.operands.values())


def refusal(problem: Problem, device: Device) -> str | None:
    """Why the problem cannot be measured on the device at all, or None."""
    if reason := problem.unsupported():
        return reason
    needed = tensor_bytes(problem)
    if needed > device.memory_bytes:
        return f"the problem's tensors take {needed:,} bytes, and {device.name} has {device.memory_bytes:,}"
    if not device.is_gpu and (problem.flops > CPU_FLOPS_LIMIT or needed > CPU_BYTES_LIMIT):
        return (
            f"the problem takes {problem.flops:,} operations on {needed:,} bytes, and the cpu device's work limit is"
            f" {CPU_FLOPS_LIMIT:,} operations on {CPU_BYTES_LIMIT:,} bytes: use a GPU or a smaller batch"
        )
    return None


def propose(
    problem: Problem, device: Device, solver: Solver[Any], config: Config, options: FindOptions
) -> Proposal | str:
    """The proposal for a config that the solver accepts, or why it is none."""
    try:
        plan, estimate_us = solver.plan(problem, device, config), solver.estimate_us(problem, device, config)
    except OverflowError as error:
        return f"a kernel argument is too large: {error}"
    except Exception as error:
        return _failure(problem, solver, error)
    if reason := plan.fault(device) or options.objection(
        workspace_bytes=plan.workspace_bytes,
        deterministic=plan.deterministic,
        dynamic=solver.dynamic,
        alignment_bytes=plan.alignment_bytes,
    ):
        return reason
    if plan.workspace_bytes and plan.workspace_bytes + tensor_bytes(problem) > device.memory_bytes:
        return f"its workspace of {plan.workspace_bytes} bytes does not fit the device's memory beside the tensors"
    return Proposal(solver, config, plan, estimate_us)


def _failure(problem: Problem, solver: Solver[Any], error: Exception) -> str:
    """One solver's bug must not cost the answer."""
    _log.error("%s failed on %s", solver.id, problem.network_config, exc_info=error)
    return f"{_FAILED} {error!r}"


def shortlist(problem: Problem, device: Device, options: FindOptions) -> tuple[list[Proposal], list[Rejection]]:
    """What a plain find measures, lowest estimate first, and each solver that offers nothing, with its reason."""
    return _offers(problem, device, options, rank_static=True)


def fitting(problem: Problem, device: Device, hints: Iterable[Hint], options: FindOptions) -> Iterator[Proposal]:
    """The proposals for those hints that fit the problem, the device and the options.

    A hint may come from an older release or another problem. A choice that it does not make gets its first value.
    """
    for solver_id, given in hints:
        solver = solver_for(problem, solver_id)
        if not (solver and options.takes(solver_id)) or solver.why_inapplicable(problem, device):
            continue
        space = solver.space(problem, device)
        config = {name: given.get(name, values[0]) for name, values in space.items() if values}
        if solver.accepts(problem, device, config):
            offer = propose(problem, device, solver, config, options)
            if isinstance(offer, Proposal):
                yield offer


def openers(
    problem: Problem,
    device: Device,
    options: FindOptions,
    starts: Sequence[Proposal],
    starts_only: bool,
    hints: Iterable[Hint] = (),
) -> tuple[list[Proposal], list[Proposal]]:
    """The starts, the shortlists and the first hints that fit, in two rounds.

    With `starts_only`, a solver that has a start skips its shortlist.
    """
    hinted = islice(
        fitting(problem, device, hints, options), _FIND_HINTS if options.effort == "find" else _SEARCH_HINTS
    )
    if starts_only:
        wanted = frozenset(filter(options.takes, (solver.id for solver in solvers_for(problem))))
        options = replace(options, solvers=wanted - {each.solver.id for each in starts})
    first, second = _two_rounds(shortlist(problem, device, options)[0], device, options)
    return [*starts, *first, *hinted], second


def _two_rounds(
    proposals: list[Proposal], device: Device, options: FindOptions
) -> tuple[list[Proposal], list[Proposal]]:
    """What a find measures in any case, and what it measures only if the solver does better than expected.

    In a plain find on a GPU, a static solver that is expected to lose has only its first config in the first round.
    """
    if options.effort != "find" or not device.is_gpu:
        return proposals, []
    favourites = {each.solver.id: each for each in sorted(proposals, key=lambda each: -each.estimate_us)}
    reach_us = _EXPECTED_TO_LOSE * min((each.estimate_us for each in proposals), default=0.0)
    first: list[Proposal] = []
    second: list[Proposal] = []
    for each in proposals:
        favourite = favourites[each.solver.id]
        is_first = each is favourite or each.solver.dynamic or favourite.estimate_us <= reach_us
        (first if is_first else second).append(each)
    return first, second


def applicable(
    problem: Problem, device: Device, options: FindOptions, trials: Iterable[Trial]
) -> tuple[list[Proposal], list[Rejection]]:
    """As `shortlist`, but until a static solver has a trial, one with a large space offers its first usable config.

    Ranking those spaces would take longer than all the rest of a dynamic find.
    """
    return _offers(problem, device, options, rank_static=any(not trial.dynamic for trial in trials))


def _offers(
    problem: Problem, device: Device, options: FindOptions, rank_static: bool
) -> tuple[list[Proposal], list[Rejection]]:
    proposals: list[Proposal] = []
    rejected = []
    for solver in solvers_for(problem):
        if not options.takes(solver.id):
            continue
        try:
            offer = _offer(problem, device, solver, _limits(options, solver), rank_static or solver.dynamic)
        except Exception as error:
            offer = _failure(problem, solver, error)
        if isinstance(offer, str):
            rejected.append(Rejection(solver.id, offer))
        else:
            proposals += offer
    return sorted(proposals, key=lambda each: each.estimate_us), rejected


def _limits(options: FindOptions, solver: Solver[Any]) -> FindOptions:
    """Only the options that can change the solver's offer."""
    return FindOptions(
        workspace_limit_bytes=options.workspace_limit_bytes,
        alignment_bytes=options.alignment_bytes,
        deterministic=options.deterministic,
        dynamic_only=options.dynamic_only and not solver.dynamic,
    )


@lru_cache(maxsize=512)  # ranking a space takes milliseconds, and one answer asks several times
def _offer(
    problem: Problem, device: Device, solver: Solver[Any], options: FindOptions, ranked: bool
) -> list[Proposal] | str:
    if reason := (
        problem.unsupported()
        or solver.why_inapplicable(problem, device)
        or options.objection(workspace_bytes=0, deterministic=True, dynamic=solver.dynamic)
    ):
        return reason
    if not ranked and prod(map(len, solver.space(problem, device).values())) > _SMALL_SPACE:
        for config in solver.configs(problem, device):
            if isinstance(offer := propose(problem, device, solver, config, options), Proposal):
                return [offer]
    offers = [propose(problem, device, solver, config, options) for config in solver.shortlist(problem, device)]
    if usable := [offer for offer in offers if isinstance(offer, Proposal)]:
        return usable
    if offers and str(offers[0]).startswith(_FAILED):
        return str(offers[0])
    # The caller's limits or the device's rule out the favourites, but perhaps not the whole space.
    for config in sorted(solver.configs(problem, device), key=lambda each: solver.estimate_us(problem, device, each)):
        if isinstance(offer := propose(problem, device, solver, config, options), Proposal):
            return [offer]
    return str(offers[0]) if offers else "none of its configs fits this problem and device"


def plan_for(problem: Problem, device: Device, solver_id: str, config: Config) -> Plan:
    """The plan of a current trial, or of any config that the solver accepts."""
    solver = solver_for(problem, solver_id)
    if solver is None:
        raise RefusedError(f"there is no {problem.operation} solver with the id {solver_id}")
    return solver.plan(problem, device, config)
