"""What the last release stored is still served, unless its kernel could be wrong for that problem and device."""

from dataclasses import replace

import pytest

from hipfind.kernels.device import Device, amd_target
from hipfind.perfdb.db.database import Database
from hipfind.perfdb.results.counting import count
from hipfind.perfdb.results.store import Store
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.registry import solver_for
from support.made_up import trial_of, with_code

LAYER = "-n 2 -c 32 -H 8 -W 8 -k 32 -y 3 -x 3 -p 1 -q 1"
NORM = {"operation": "batchnorm", "direction": "backward", "x": {"lengths": [2, 4, 5], "dtype": "fp32"}, "saved": True}


@pytest.mark.parametrize(
    ("spelling", "solver", "arch", "served"),
    [
        (f"convfp16 {LAYER} -F 1", "conv_patch", "gfx90a", True),
        (f"convfp16 {LAYER} -g 8 -F 1", "conv_patch", "gfx942", False),
        (f"convfp16 {LAYER} -F 2", "conv_patch", "gfx90a", False),
        (f"convfp16 {LAYER} -F 4", "conv_igemm_transposed", "gfx942", True),
        (f"convfp16 {LAYER} -F 4", "conv_igemm_transposed", "gfx90a", False),
        (f"convfp16 {LAYER} -g 32 -F 4", "conv_direct_weights", "gfx942", False),
        (f"conv {LAYER} -F 1", "conv_winograd", "gfx942", False),
        (NORM, "batchnorm_direct_static", "gfx942", True),
        (NORM | {"activation": "relu"}, "batchnorm_direct_static", "gfx942", False),
    ],
)
def test_a_result_of_version_1(spelling, solver, arch, served, tmp_path):
    problem, device = parse_problem(spelling), Device(amd_target(arch), 100, "any", 2**37, 2**25, "", "compiler")
    solver = solver_for(problem, solver)
    trial = trial_of(solver, device, 1.0, config=solver.shortlist(problem, device)[0])
    with Database(tmp_path / "perf.db") as database:
        store = Store(database)
        store.add_trials(
            problem, device, [with_code(problem, device, replace(trial, solver_version=1, source_hash="old"))]
        )
        counted = count(store.history(problem, device.id), device, device.compiler)
    assert (bool(counted.fallbacks), counted.servable) == (served, [])
