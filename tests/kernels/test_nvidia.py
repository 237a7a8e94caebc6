"""The built-in kernels through NVIDIA's compiler, which needs no GPU."""

import re

import pytest

from hipfind.kernels.backends.cuda import compile_source
from hipfind.kernels.build import SOURCE_ROOT, BuildParams, Program
from hipfind.kernels.device import Device, amd_target, nvidia_target
from hipfind.kernels.resources import read_resources
from hipfind.solvers.find import FindOptions, shortlist
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.registry import all_solvers, examples

HOPPER = Device(nvidia_target(90), 132, "any", 2**37, 2**25, "", "")
_DEFINITION = re.compile(r"(?:HF|MATRIX|REDUCE)_KERNEL(?:_FITTING)?\([^{;]*\) \{(.*?)\n(?:\}|    \}\n\n)", re.DOTALL)


@pytest.mark.parametrize("solver", all_solvers(), ids=lambda solver: solver.id)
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


def test_every_kernel_that_may_start_early_waits_for_the_earlier_launches():
    files = [file for file in SOURCE_ROOT.rglob("*.h*") if file.parent.name not in ("platform", "find")]
    bodies = [(file.name, body) for file in files for body in _DEFINITION.findall(file.read_text())]
    assert len(bodies) > 20
    assert [name for name, body in bodies if "await_earlier_launches" not in body] == []


def test_launches_start_early_only_where_the_gpu_can_do_that():
    problem = parse_problem("reduce -D 64,300 -R 1 -O 0")
    for target, wanted in ((nvidia_target(90), True), (nvidia_target(80), False), (amd_target("gfx942"), False)):
        device = Device(target, 100, "any", 2**37, 2**25, "", "")
        plan = shortlist(problem, device, FindOptions())[0][0].plan
        assert plan.invoker(problem, device).launches[0].starts_early is wanted
