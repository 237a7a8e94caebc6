"""What must still be measured before a problem's stored results answer a find."""

from __future__ import annotations

from dataclasses import replace

from hipfind.kernels.device import Device
from hipfind.perfdb.results.counting import Cause, Counted
from hipfind.perfdb.results.history import limits_of
from hipfind.solvers.find import FindOptions, Hint, rank, unsettled
from hipfind.solvers.find.proposals import fitting
from hipfind.solvers.registry import solver_for, solvers_for


def open_solvers(counted: Counted, device: Device, options: FindOptions) -> frozenset[str]:
    """The solvers that apply, and have not had their whole turn at this effort and under these limits."""
    problem, limits = counted.history.problem, limits_of(options)
    searches = () if options.remeasure else counted.searches
    searched = {search.solver for search in searches if search.covers(options.effort, limits)}
    codeless = (stored.trial for stored, cause in counted.former_best if cause is Cause.NO_CODE)
    hints = [Hint(trial.solver, trial.config) for trial in codeless]
    searched -= {each.solver.id for each in fitting(problem, device, hints, options)}
    found = unsettled(problem, device, answering(counted, options), counted.trials, searched)
    return frozenset(name for name in found if not options.dynamic_only or is_dynamic(counted, name))


def answering(counted: Counted, options: FindOptions) -> FindOptions:
    """The options of an answer. A caller who measures only dynamic solvers is still given a stored static one.

    Where none is stored, the static solvers are left out: asking them would take most of the answer's time.
    """
    solvers = options.solvers
    if options.dynamic_only and all(stored.trial.dynamic for stored in counted.history.trials):
        dynamic = (each.id for each in solvers_for(counted.history.problem) if each.dynamic)
        solvers = frozenset(filter(options.takes, dynamic))
    return replace(options, dynamic_only=False, solvers=solvers)


def is_answered(counted: Counted, device: Device, options: FindOptions) -> bool:
    has_winner = rank((stored.trial for stored in counted.servable), replace(options, dynamic_only=False))
    return bool(has_winner) and not open_solvers(counted, device, options)


def is_dynamic(counted: Counted, solver_id: str) -> bool:
    solver = solver_for(counted.history.problem, solver_id)
    return solver is not None and solver.dynamic
