"""Kernels that are right on ordinary random data, or on one launch, and must still never win."""

from dataclasses import replace

import pytest

from hipfind.kernels.invoker import ConstantArg, ScalarArg
from hipfind.solvers.find import FindOptions, rank
from hipfind.solvers.find.trial import Outcome
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.registry import registered, solver_for
from hipfind.solvers.solver import Solver
from support.solver_checks import Altered, assert_right, finder, with_source_changed
from support.subtle import Fault, Subtle

SUM = "reduce -D 16,300 -R 1 -O 0"
MAXIMUM = "reducebfp16 -D 16,8192 -R 1 -O 3 -N 1"
MINIMUM = "reduce -D 16,300 -R 1 -O 2 -N 1"


@pytest.mark.parametrize("problem", [SUM, MAXIMUM, MINIMUM])
def test_the_kernel_is_right_without_a_fault(problem):
    assert assert_right(problem, Subtle(Fault.NONE)).max_error < 1e-6


@pytest.mark.parametrize(
    ("fault", "problem", "cause"),
    [
        (Fault.HALF_OF_THE_ROW, MAXIMUM, "a wide range"),
        (Fault.SKIPS_THE_LAST, MAXIMUM, "a lone extreme"),
        (Fault.SKIPS_THE_FIRST, MAXIMUM, "a lone extreme"),
        (Fault.IGNORES_NAN, MINIMUM, "NaNs"),
        (Fault.FINITE_START, "reduce -D 64,20 -R 1 -O 3 -N 1", "infinities"),
        (Fault.CLAMPS, SUM, "a wide range"),
        (Fault.KEEPS_ITS_RESULT, SUM, "a wide range"),
        (Fault.NEEDS_MORE_ALIGNMENT, SUM, "a wide range"),
        (Fault.EVERY_FOURTH_LAUNCH, SUM, "y"),
        (Fault.FIRST_LAUNCH_ONLY, SUM, "y"),
        (Fault.IDLE_AFTER_THE_FIRST, SUM, "y"),
        (Fault.CHANGING_BITS, SUM, "claims to be deterministic"),
    ],
)
def test_it_is_caught_with_no_rival_to_compare_it_with(fault, problem, cause):
    solver = Subtle(fault)
    options = FindOptions(solvers=frozenset({solver.id}))
    with registered(solver):
        *_, trial = finder().find(parse_problem(problem), options)
    assert (trial.outcome, rank([trial], options)) == (Outcome.WRONG_RESULT, [])
    assert cause in trial.message


def test_bits_may_change_where_a_kernel_says_so():
    assert not assert_right(SUM, Subtle(Fault.CHANGING_BITS, deterministic=False)).deterministic


class Forgetful(Solver):
    """A built-in solver that computes the problem with some fields changed."""

    id = "forgetful"
    takes_fused = True

    def __init__(self, solver, changes):
        self.solver, self.changes, self.files, self.operation = solver, changes, solver.files, solver.operation

    def estimate_us(self, problem, device, config):
        return 1.0

    def plan(self, problem, device, config):
        other = replace(problem, **self.changes)
        return self.solver.plan(other, device, self.solver.shortlist(other, device)[0])


X = {"lengths": [3, 8, 5, 6], "dtype": "fp32"}
CONV = {"operation": "conv", "x": X, "w": X | {"lengths": [4, 8, 1, 1]}, "scale": True, "bias": True, "residual": True}
BATCHNORM = {"operation": "batchnorm", "direction": "training", "x": X, "residual": True, "activation": "relu"}
GROUPNORM = {"operation": "groupnorm", "x": X, "groups": 4, "activation": "silu"}
LAYERNORM = {"operation": "layernorm", "x": X, "axes": [1], "residual": True, "activation": "silu"}
RMSNORM = {"operation": "rmsnorm", "x": X | {"dtype": "fp16"}}


@pytest.mark.parametrize(
    ("problem", "solver", "changes"),
    [
        (CONV, "conv_naive", {"residual": False}),
        (CONV, "conv_naive", {"scale": False}),
        (CONV | {"activation": "relu6"}, "conv_naive", {"activation": "relu"}),
        (CONV | {"activation": "gelu"}, "conv_naive", {"activation": "gelu_tanh"}),
        (CONV, "conv_igemm", {"math": "tf32"}),
        (BATCHNORM, "batchnorm_direct_static", {"residual": False}),
        (GROUPNORM, "groupnorm_serial", {"groups": 2}),
        (GROUPNORM, "groupnorm_serial", {"activation": "hardswish"}),
        (LAYERNORM, "layernorm_direct_static", {"residual": False}),
        (RMSNORM | {"clamped": True}, "rmsnorm_direct_dynamic", {"clamped": False}),
    ],
)
def test_a_fused_step_that_is_left_out_or_only_similar_is_caught(problem, solver, changes):
    problem = parse_problem(problem)
    assert finder().check(problem, Forgetful(solver_for(problem, solver), changes)).outcome == Outcome.WRONG_RESULT


@pytest.mark.parametrize(
    ("problem", "solver", "scalar"),
    [
        (BATCHNORM, "batchnorm_direct_static", "epsilon"),
        (BATCHNORM | {"running": True}, "batchnorm_direct_static", "average_factor"),
        (BATCHNORM | {"direction": "inference", "running": True}, "batchnorm_direct_static", "epsilon"),
        (GROUPNORM, "groupnorm_serial", "epsilon"),
        (GROUPNORM | {"activation": "leaky_relu"}, "groupnorm_serial", "slope"),
        (LAYERNORM, "layernorm_direct_dynamic", "epsilon"),
        (RMSNORM, "rmsnorm_direct_dynamic", "epsilon"),
        (CONV | {"activation": "leaky_relu"}, "conv_naive", "slope"),
    ],
)
def test_a_kernel_that_ignores_a_scalar_of_the_call_is_caught(problem, solver, scalar):
    problem = parse_problem(problem)

    def usual(arg):
        is_ignored = isinstance(arg, ScalarArg) and arg.scalar == scalar
        return ConstantArg(dtype=arg.dtype, value=problem.scalars[scalar]) if is_ignored else arg

    faulty = Altered(solver_for(problem, solver), lambda step: replace(step, args=list(map(usual, step.args))))
    trial = finder().check(problem, faulty)
    assert trial.outcome == Outcome.WRONG_RESULT
    assert trial.message.startswith("with ")


@pytest.mark.parametrize(
    ("problem", "right", "wrong", "cause"),
    [
        # The variance as a difference of squares.
        (LAYERNORM, "mean[r] *= share()", "mean[r] = 0", "far from zero"),
        (RMSNORM, "*sum += x * x", "*sum += hf::convert<Acc>(hf::convert<hf::f16>(x * x))", "far from zero"),
        (LAYERNORM | {"direction": "backward"}, "rows[CENTRES * item_rows + row] += weighted;", "", "dx"),
        (RMSNORM | {"direction": "backward"}, "exist && item(", "item(", "dscale"),
    ],
)
def test_a_slip_in_a_row_norms_sums_is_caught(problem, right, wrong, cause, tmp_path):
    problem = parse_problem(problem)
    faulty = with_source_changed(solver_for(problem, f"{problem.operation}_direct_static"), right, wrong, tmp_path)
    trial = finder().check(problem, faulty)
    assert trial.outcome == Outcome.WRONG_RESULT
    assert cause in trial.message


@pytest.mark.parametrize("problem", [BATCHNORM, GROUPNORM, LAYERNORM], ids=lambda problem: problem["operation"])
def test_a_relu_that_multiplies_its_gradient_by_zero_is_caught(problem, tmp_path):
    problem = parse_problem(problem | {"direction": "backward", "saved": True, "activation": "relu"})
    solver = f"{problem.operation}_direct_static"
    faulty = with_source_changed(solver_for(problem, solver), "off ? 0 :", "off ? 0 * dy :", tmp_path)
    assert "NaNs and infinities in dy" in finder().check(problem, faulty).message


@pytest.mark.parametrize(("scalar", "use"), [("alpha", "result *= {}"), ("beta", "result += {} *")])
def test_a_reduction_that_takes_a_scalar_must_use_it_and_one_that_does_not_refuses_it(scalar, use, tmp_path):
    problem = parse_problem(f"{SUM} -A 0.5 -B 0.5")
    solver = solver_for(problem, "reduce_threadwise_dynamic")
    faulty = with_source_changed(solver, use.format(scalar), use.format(0.5), tmp_path)
    assert f"another {scalar}" in finder().check(problem, faulty).message
    assert scalar not in assert_right(SUM, Subtle(Fault.NONE)).invoker.scalars
