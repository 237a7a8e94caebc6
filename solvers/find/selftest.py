"""Runs every solver on a device over a spread of shapes, and says which gave right results."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hipfind.kernels.device import Device
from hipfind.kernels.errors import HipfindError
from hipfind.solvers.find.finder import Finder
from hipfind.solvers.find.options import FindOptions
from hipfind.solvers.find.proposals import Proposal, refusal, shortlist
from hipfind.solvers.find.trial import Trial
from hipfind.solvers.operations import OPERATIONS
from hipfind.solvers.parse import parse_problems
from hipfind.solvers.problem import Problem
from hipfind.solvers.registry import all_solvers, examples
from hipfind.solvers.solver import Solver

# The examples are small. These fill a GPU, where blocks run at once and a race can show.
_FULL_SIZE = (
    "convfp16 -n 8 -c 96 -H 30 -W 28 -k 160 -y 3 -x 3 -p 1 -q 1 --in_layout NHWC --fil_layout NHWC --out_layout NHWC",
    "convbfp16 -n 8 -c 72 -H 30 -W 28 -k 72 -y 3 -x 3 -p 1 -q 1 -g 72",
    "bnormfp16 -n 32 -c 72 -H 57 -W 55 -m 1 --forw 1 -s 1 -r 1",
    "poolfp16 --input 32x72x57x55,NHWC -y 3 -x 3 -p 1 -q 1 -v 2 -u 2 -m max",
    "reduce -D 300,70,2051 -R 0,2 -O 0",
)
_PLAIN_LAYERS = tuple(
    f"{command} -n 2 -c 16 -H 9 -W 11 -k 32 -y {taps} -x {taps} -p {taps // 2} -q {taps // 2} -I {it} -f {it} -O {it}"
    for command in ("conv", "convfp16", "convbfp16")
    for taps in (1, 3)
    for it in ("NCHW", "NHWC")
)
"""For a solver that brings no examples, and is too narrow for the awkward ones of its operation."""


@dataclass(frozen=True)
class Check:
    problem: Problem
    proposal: Proposal


def chosen_solvers(operations: Collection[str] = (), ids: Collection[str] = ()) -> list[Solver[Any]]:
    """An empty filter allows all."""
    solvers = all_solvers()
    for kind, names, known in ("operation", operations, OPERATIONS), ("solver", ids, [each.id for each in solvers]):
        if unknown := [name for name in names if name not in known]:
            raise HipfindError(f"there is no {kind} {unknown[0]!r}: choose from {', '.join(known)}")
    return [each for each in solvers if each.operation in (operations or OPERATIONS) and (not ids or each.id in ids)]


def checks(device: Device, solvers: Sequence[Solver[Any]], configs: int = 1) -> list[Check]:
    """Each solver's best `configs` shortlisted configs on each example that it takes."""
    operations = dict.fromkeys(solver.operation for solver in solvers)
    spellings = [spelling for operation in operations for spelling in examples(operation)]
    spellings = list(dict.fromkeys([*spellings, *(spelling for solver in solvers for spelling in solver.examples)]))
    planned = _checks(device, solvers, [*spellings, *_FULL_SIZE] if device.is_gpu else spellings, configs)
    reached = {check.proposal.solver.id for check in planned}
    narrow = [solver for solver in solvers if solver.id not in reached and not solver.examples]
    return planned + (_checks(device, narrow, _PLAIN_LAYERS, configs) if narrow else [])


def _checks(device: Device, solvers: Sequence[Solver[Any]], spellings: Sequence[str], configs: int) -> list[Check]:
    options = FindOptions(solvers=frozenset(solver.id for solver in solvers))
    planned = []
    for spelling in spellings:
        for problem in parse_problems(spelling):
            if refusal(problem, device):
                continue
            by_solver: dict[str, list[Check]] = {}
            for proposal in shortlist(problem, device, options)[0]:
                by_solver.setdefault(proposal.solver.id, []).append(Check(problem, proposal))
            planned += [check for own in by_solver.values() for check in own[:configs]]
    return planned


def run(finder: Finder, planned: Sequence[Check]) -> Iterator[tuple[Check, Trial]]:
    """Each check with its trial, compiling the later ones meanwhile."""
    uncompiled = deque(planned)
    for done, check in enumerate(planned):
        while uncompiled and len(planned) - len(uncompiled) < done + 4 * finder.compiler.jobs:
            finder.compile_ahead(uncompiled.popleft().proposal.plan)
        yield check, finder.check(check.problem, check.proposal.solver, check.proposal.config)


def report(device: Device, solvers: Sequence[Solver[Any]], results: Sequence[tuple[Check, Trial]]) -> dict[str, Any]:
    """The results as JSON."""
    rows = []
    for solver in solvers:
        trials = [trial for _, trial in results if trial.solver == solver.id]
        passed = sum(trial.ok for trial in trials)
        max_error = max((trial.max_error for trial in trials if trial.max_error is not None), default=None)
        rows.append({"solver": solver.id, "passed": passed, "failed": len(trials) - passed, "max_error": max_error})
    failures = [
        {
            "solver": trial.solver,
            "config": trial.config,
            "network_config": check.problem.network_config,
            "outcome": trial.outcome,
            "message": trial.message,
        }
        for check, trial in results
        if not trial.ok
    ]
    return {
        "device": device.id,
        "driver": device.driver,
        "compiler": device.compiler,
        "passed": len(results) - len(failures),
        "failed": len(failures),
        "solvers": rows,
        "failures": failures,
    }
