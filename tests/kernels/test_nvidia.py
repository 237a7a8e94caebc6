"""The built-in kernels through NVIDIA's compiler, which needs no GPU."""

import pytest

from hipfind.kernels.backends.cuda import compile_source
from hipfind.kernels.build import BuildParams, Program
from hipfind.kernels.device import Device, nvidia_target
from hipfind.kernels.resources import read_resources
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.registry import all_solvers, examples
from support.tools import THOROUGH, is_spared_twin

HOPPER = Device(nvidia_target(90), 132, "any", 2**37, 2**25, "", "")
# The norms' solvers take longest to build.
SOLVERS = [each for each in all_solvers() if not (is_spared_twin(each) and each.operation.endswith("norm"))]
SOLVERS = [each for each in SOLVERS if THOROUGH or each.operation != "linear"]  # which has the convolutions' kernels


@pytest.mark.parametrize("solver", SOLVERS, ids=lambda solver: solver.id)
def test_every_solver_builds_for_hopper_within_its_lds(solver):
    pytest.importorskip("cuda.bindings")
    problems = map(parse_problem, examples(solver.operation))
    problem = next(each for each in problems if not solver.why_inapplicable(each, HOPPER))
    for step in solver.plan(problem, HOPPER, solver.shortlist(problem, HOPPER)[0]).steps:
        used = read_resources(compile_source(step.program.source(HOPPER.target), HOPPER.target))[step.kernel]
        assert used.static_lds_bytes + step.lds_bytes <= HOPPER.target.lds_bytes


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(("declared", "size"), [("float* at = hf::lds<float>()", 0), ("__shared__ float at[64]", 256)])
def test_static_lds_leaves_out_what_the_driver_reserves(tmp_path, capability, declared, size):
    pytest.importorskip("cuda.bindings")
    body = f"{declared}; at[threadIdx.x] = *x; __syncthreads(); *x = at[63 - threadIdx.x];"
    (file := tmp_path / "turn.hip").write_text(f"HF_KERNEL(turn, 64, float* x) {{ {body} }}")
    target = nvidia_target(capability)
    code = compile_source(Program(file, BuildParams()).source(target), target)
    assert read_resources(code)["turn"].static_lds_bytes == size
