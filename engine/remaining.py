"""What must still be measured before a problem's stored results answer a find."""

from __future__ import annotations

from dataclasses import replace

from hipfind.kernels.device import Device
from hipfind.perfdb.results.counting import Cause, Counted
from hipfind.perfdb.results.history import limits_of
from hipfind.solvers.find import FindOptions, Hint, rank, unsettled
from hipfind.solvers.find.proposals import fitting
from hipfind.solvers.registry import solver_for


def open_solvers(counted: Counted, device: Device, options: FindOptions) -> frozenset[str]:
    """The solvers that apply, and have not had their whole turn at this effort and under these limits."""
    problem, limits = counted.history.problem, limits_of(options)
    searches = () if options.remeasure else counted.searches
    searched = {search.solver for search in searches if search.covers(options.effort, limits)}
    codeless = (stored.trial for stored, cause in counted.former_best if cause is Cause.NO_CODE)
    hints = [Hint(trial.solver, trial.config) for trial in codeless]
    searched -= {each.solver.id for each in fitting(problem, device, hints, options)}
    # A caller who measures only dynamic solvers is still given a static one that is already stored.
    found = unsettled(problem, device, replace(options, dynamic_only=False), counted.trials, searched)
    return frozenset(name for name in found if not options.dynamic_only or is_dynamic(counted, name))


def is_answered(counted: Counted, device: Device, options: FindOptions) -> bool:
    has_winner = rank((stored.trial for stored in counted.servable), replace(options, dynamic_only=False))
    return bool(has_winner) and not open_solvers(counted, device, options)


def is_dynamic(counted: Counted, solver_id: str) -> bool:
    solver = solver_for(counted.history.problem, solver_id)
    return solver is not None and solver.dynamic
