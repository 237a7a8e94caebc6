"""Which configs a family's find tries. Nothing here opens a device."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from hipfind.kernels.device import Device
from hipfind.solvers.families.family import Family, sizes_of
from hipfind.solvers.families.tracing import is_traceable, runnable_plan
from hipfind.solvers.families.variant import NoVariantError
from hipfind.solvers.find import FindOptions, Proposal, shortlist
from hipfind.solvers.operations import OPERATIONS
from hipfind.solvers.problem import Problem, ProblemError
from hipfind.solvers.registry import solvers_for

_CONTENDERS = 2
_WORTH_TIMING = 1.5
"""The most that a contender's estimate may be, over the lowest."""
_LEAST_RACED_US = 8.0
"""Below this estimate, launching is most of the time, and a second config would not repay its compile."""


def offers(family: Family, problem: Problem, device: Device, deterministic: bool = False) -> list[Proposal]:
    """The dynamic solvers' shortlists, best first by estimate, and the last resorts after all others."""
    dynamic = frozenset(solver.id for solver in solvers_for(problem) if solver.dynamic)
    proposals, rejected = shortlist(problem, device, FindOptions(solvers=dynamic, deterministic=deterministic))
    built_in = {solver.id for solver in OPERATIONS[problem.operation].solvers}  # the tests trace these
    proposals = [
        each
        for each in proposals
        if each.solver.id in built_in or is_traceable(family, sizes_of(problem), device, each.solver, each.config)
    ]
    if not proposals:
        reasons = "; ".join(dict.fromkeys(reason for _, reason in rejected)) or "none can be planned for open sizes"
        raise NoVariantError(f"no dynamic solver takes it: {reasons}")
    return sorted(proposals, key=lambda each: each.solver.last_resort)


def contenders(ranked: list[Proposal]) -> list[Proposal]:
    """Those at the head of the list that are timed against each other."""
    first, *others = ranked
    if first.estimate_us < _LEAST_RACED_US:
        return [first]
    close = (each for each in others if each.estimate_us <= _WORTH_TIMING * first.estimate_us)
    return [first, *(each for each in close if not each.solver.last_resort)][:_CONTENDERS]


def fixed_choice(family: Family, problem: Problem, device: Device) -> Proposal:
    """A config that depends on nothing but the problem and the device, as proposed for some problem of the family.

    The sizes may be traced. So that many sizes share a choice, it is made at one size that stands for their class.
    """
    for stand_in in _stand_ins(family, problem):
        with suppress(NoVariantError):
            ranked = offers(family, stand_in, device, deterministic=True)
            for each in ranked:
                if each.solver.last_resort and not ranked[0].solver.last_resort:
                    break
                if (plan := runnable_plan(problem, device, each.solver, each.config)) and plan.deterministic:
                    return each
    return offers(family, family.at([int(length) for length in sizes_of(problem)]), device, deterministic=True)[0]


def _stand_ins(family: Family, problem: Problem) -> Iterator[Problem]:
    """A class of lengths runs from half a power of 4 to twice that. The later ones are odd, or larger."""
    sizes, open_axes = sizes_of(problem), family.open_axes
    middles = {axis: 4 ** int(sizes[axis].bit_length() // 2) for axis in open_axes}
    for factor, less in ((1, 0), (1, 1), (2, 0)):
        with suppress(ProblemError):
            yield family.at([factor * middles[at] - less if at in middles else n for at, n in enumerate(sizes)])
