"""A prediction offers a solver's favourites without pruning them, so the solver must accept them."""

from pathlib import Path

import pytest

from hipfind.kernels.device import Device, amd_target, nvidia_target
from hipfind.solvers.registry import solvers_for
from hipfind.solvers.spelling.workload import read_workload

SUITE = Path(__file__).parents[2] / "benchmarks" / "suite.txt"


@pytest.mark.parametrize(
    "target", [amd_target("gfx942"), amd_target("gfx1100"), nvidia_target(90)], ids=lambda t: t.arch
)
def test_every_solver_accepts_its_favourites(target):
    device = Device(target, 104, "Made Up", 2**36, 2**22, "driver", "compiler")
    for entry in read_workload(SUITE.read_text()).entries:
        problem = entry.problem
        solvers = [solver for solver in solvers_for(problem) if solver.why_inapplicable(problem, device) is None]
        favourites = [(solver, config) for solver in solvers for config in solver.favourites(problem, device)]
        assert len(favourites) > 2, problem.network_config
        assert [
            (solver.id, config) for solver, config in favourites if not solver.accepts(problem, device, config)
        ] == []
