"""What every solver promises, checked on its operation's examples."""

import math

import pytest

from hipfind.kernels.device import AMD_ARCHS, CPU_FORMS, Device, amd_target, nvidia_target
from hipfind.kernels.invoker import InvokerPlan, TensorArg, WorkspaceArg
from hipfind.solvers.find import FindOptions, selftest, shortlist
from hipfind.solvers.operations import OPERATIONS
from hipfind.solvers.parse import parse_problems
from hipfind.solvers.registry import all_solvers, examples
from support.solver_checks import finder
from support.tools import THOROUGH

GPUS = [
    Device(target, 120, "some GPU", 2**36, 2**25, "", "")
    for target in (*map(amd_target, (*AMD_ARCHS, "gfx1030")), nvidia_target(90))
]
every_solver = pytest.mark.parametrize("solver", all_solvers(), ids=lambda solver: solver.id)


def problems(operation):
    return [problem for spelling in examples(operation) for problem in parse_problems(spelling)]


def uses_matrix_cores(check, device):
    return any('"matrix.h"' in step.program.source(device.target) for step in check.proposal.plan.steps)


def forms_for(number, check, device):
    """Past a solver's first two examples, the forms share them out, unless the run is thorough."""
    wave_64, *wave_32 = CPU_FORMS
    if number >= 2 and not THOROUGH:
        return [CPU_FORMS[number % len(CPU_FORMS)]]
    # The forms with waves of 32 differ only in their matrix layouts.
    return CPU_FORMS if uses_matrix_cores(check, device) else [wave_64, wave_32[number % 3]]


@every_solver
def test_it_is_right_in_each_familys_form(solver):
    results = []
    offered = {form: selftest.checks(finder(form).device, [solver]) for form in CPU_FORMS}
    for form, checks in offered.items():
        planned = [
            check
            for number, check in enumerate(checks)
            if form in forms_for(number, check, finder(form).device) or not all(offered.values())
        ]
        results += [(form, *result) for result in selftest.run(finder(form), planned)]
    assert results, "no example reaches it"
    if all(offered.values()):
        assert {finder(form).device.target.wave_size for form, _, _ in results} == {32, 64}
    assert not [
        f"{trial.config} on cpu:{form}, {check.problem.network_config}: {trial.outcome}: {trial.message}"
        for form, check, trial in results
        if not trial.ok
    ]


@every_solver
def test_its_shortlist_gives_sound_plans_on_every_gpu(solver):
    for device in GPUS:
        for problem in problems(solver.operation):
            if solver.why_inapplicable(problem, device):
                continue
            for config in solver.shortlist(problem, device):
                assert solver.accepts(problem, device, config)
                assert 0 < solver.estimate_us(problem, device, config) < math.inf
                plan = solver.plan(problem, device, config)
                assert {step.program.file for step in plan.steps} <= set(solver.files), "an edit would go unnoticed"
                invoker = plan.invoker(problem, device)
                assert InvokerPlan.model_validate_json(invoker.model_dump_json()) == invoker
                args = [arg for launch in invoker.launches for arg in launch.args]
                assert {arg.tensor for arg in args if isinstance(arg, TensorArg)} <= problem.operands.keys()
                assert all(
                    arg.workspace_offset <= plan.workspace_bytes for arg in args if isinstance(arg, WorkspaceArg)
                )


@pytest.mark.parametrize("operation", OPERATIONS)
def test_every_problem_has_a_solver_under_the_strictest_options(operation):
    strictest = FindOptions(workspace_limit_bytes=0, deterministic=True, dynamic_only=True)
    for device in GPUS:
        for problem in problems(operation):
            candidates, rejected = shortlist(problem, device, strictest)
            assert candidates, problem.network_config
            assert not [each for each in rejected if each.reason.startswith("the solver failed")]


def test_ids_are_distinct():
    """The registry drops a second solver with one id, so this asks the operations themselves."""
    ids = [solver.id for operation in OPERATIONS.values() for solver in operation.solvers]
    assert len(set(ids)) == len(ids)
