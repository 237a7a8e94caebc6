"""Runs every solver on a device over a spread of shapes, and says which gave right results."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hipfind.kernels.device import Device
from hipfind.solvers.find import Candidate, Finder, FindOptions, refusal, shortlist
from hipfind.solvers.operations import OPERATIONS
from hipfind.solvers.parse import parse_problems
from hipfind.solvers.problem import Problem
from hipfind.solvers.registry import all_solvers, examples
from hipfind.solvers.trial import Trial

# The examples are small. These fill a GPU, where blocks run at once and a race can show.
_FULL_SIZE = (
    "convfp16 -n 8 -c 96 -H 30 -W 28 -k 160 -y 3 -x 3 -p 1 -q 1 --in_layout NHWC --fil_layout NHWC --out_layout NHWC",
    "convbfp16 -n 8 -c 72 -H 30 -W 28 -k 72 -y 3 -x 3 -p 1 -q 1 -g 72",
    "bnormfp16 -n 32 -c 72 -H 57 -W 55 -m 1 --forw 1 -s 1 -r 1",
    "poolfp16 --input 32x72x57x55,NHWC -y 3 -x 3 -p 1 -q 1 -v 2 -u 2 -m max",
    "reduce -D 300,70,2051 -R 0,2 -O 0",
)


@dataclass(frozen=True)
class Check:
    problem: Problem
    candidate: Candidate


def checks(
    device: Device, operations: Collection[str] = (), solvers: Collection[str] = (), configs: int = 1
) -> list[Check]:
    """Each solver's first `configs` shortlisted configs on each example that it takes. Empty filters allow all."""
    spellings = [spelling for operation in operations or OPERATIONS for spelling in examples(operation)]
    options = FindOptions(solvers=frozenset(solvers) or None)
    planned = []
    for spelling in (*spellings, *_FULL_SIZE) if device.is_gpu else spellings:
        for problem in parse_problems(spelling):
            if (operations and problem.operation not in operations) or refusal(problem, device):
                continue
            by_solver: dict[str, list[Check]] = {}
            for candidate in shortlist(problem, device, options)[0]:
                by_solver.setdefault(candidate.solver.id, []).append(Check(problem, candidate))
            planned += [check for own in by_solver.values() for check in own[:configs]]
    return planned


def run(finder: Finder, planned: Sequence[Check]) -> Iterator[tuple[Check, Trial]]:
    """Each check with its trial, compiling the later ones meanwhile."""
    uncompiled = deque(planned)
    for done, check in enumerate(planned):
        while uncompiled and len(planned) - len(uncompiled) < done + 4 * finder.compiler.jobs:
            finder.compile_ahead(uncompiled.popleft().candidate.plan)
        yield check, finder.check(check.problem, check.candidate.solver, check.candidate.config)


def report(device: Device, results: Sequence[tuple[Check, Trial]], wanted: Collection[str]) -> dict[str, Any]:
    """The results as JSON, by solver. `wanted` are the ids of the solvers to list even if no example reached them."""
    rows = []
    for solver in all_solvers():
        trials = [trial for _, trial in results if trial.solver == solver.id]
        if trials or solver.id in wanted:
            errors = [trial.max_error for trial in trials if trial.max_error is not None]
            passed = sum(trial.ok for trial in trials)
            rows.append(
                {
                    "solver": solver.id,
                    "passed": passed,
                    "failed": len(trials) - passed,
                    "max_error": max(errors, default=None),
                }
            )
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
