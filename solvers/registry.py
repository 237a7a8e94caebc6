"""The solvers that hipfind knows: each operation's own, and those that other packages add through an entry point."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import entry_points
from itertools import chain
from typing import Any

from hipfind.solvers.operations import OPERATIONS
from hipfind.solvers.problem import Problem
from hipfind.solvers.solver import Solver

ENTRY_POINT_GROUP = "hipfind.solvers"

_log = logging.getLogger(__name__)


def solvers_for(problem: Problem) -> list[Solver[Any]]:
    """The solvers of the problem's operation, whether they apply to it or not, less those of no use without steps."""
    return [each for each in _solvers(problem.operation).values() if problem.is_fused or not each.only_fused]


def solver_for(problem: Problem, solver_id: str) -> Solver[Any] | None:
    return _solvers(problem.operation).get(solver_id)


def all_solvers() -> list[Solver[Any]]:
    return [solver for operation in OPERATIONS for solver in _solvers(operation).values()]


def examples(operation: str) -> tuple[str, ...]:
    """Small, awkward problem spellings which between them reach every built-in solver of an operation."""
    return tuple(OPERATIONS[operation].examples)


@contextmanager
def registered(*solvers: Solver[Any]) -> Iterator[None]:
    """Adds solvers to this process for a while, to try them out without installing a package."""
    added = [form for solver in solvers for form in OPERATIONS[solver.operation].with_fused_form(solver)]
    for solver in added:
        _solvers(solver.operation)[solver.id] = solver
    try:
        yield
    finally:
        for solver in added:
            del _solvers(solver.operation)[solver.id]


@cache
def _solvers(operation: str) -> dict[str, Solver[Any]]:
    solvers: dict[str, Solver[Any]] = {}
    built_in = OPERATIONS[operation].solvers
    plug_ins = (plug_in for plug_in in _plug_ins() if plug_in.operation == operation)
    for solver in chain(built_in, *map(OPERATIONS[operation].with_fused_form, plug_ins)):
        if solvers.setdefault(solver.id, solver) is not solver:
            _log.warning("%s is left out: another solver has the id %s", type(solver).__qualname__, solver.id)
    return solvers


@cache
def _plug_ins() -> list[Solver[Any]]:
    """An entry point names a Solver subclass or instance. A broken one must not take the other solvers with it."""
    solvers = []
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            named = entry.load()
            solver = named() if isinstance(named, type) else named
            if not isinstance(solver, Solver) or solver.operation not in OPERATIONS or not (solver.id and solver.files):
                raise TypeError(f"it is not a Solver with an id, files and one of {', '.join(OPERATIONS)}")
        except Exception as error:
            _log.warning("the solver plug-in %s is left out: %s", entry.value, error)
        else:
            solvers.append(solver)
    return solvers
