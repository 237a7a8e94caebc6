"""Group norm's spellings, and its solvers against the reference and against PyTorch."""

import numpy as np
import pytest

from hipfind.solvers.common.activation import ACTIVATIONS
from hipfind.solvers.norm.group.solvers import SOLVERS
from hipfind.solvers.operations import driver_command
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.problem import ProblemError
from support.norm_cases import MI300X, applicable, random_groupnorm, run
from support.solver_checks import assert_right_on_random


def spelling(lengths, groups, layout=None, dtype="fp32", **fields):
    x = {"lengths": lengths, "dtype": dtype, "layout": layout}
    return {"operation": "groupnorm", "x": x, "groups": groups, **fields}


@pytest.mark.parametrize("solver", SOLVERS, ids=lambda solver: solver.id)
def test_it_is_right_on_random_problems_and_configs(solver):
    assert_right_on_random(random_groupnorm, solver, cases=5)


def test_every_spelling_gives_the_problem_back():
    plain = parse_problem("groupnormbfp16 -n 2 -c 6 -D 0 -H 5 -W 7 -g 3")
    fused = parse_problem(spelling([2, 6, 5], 6, "NWC", activation="gelu", direction="backward"))
    assert (plain.x.lengths, plain.groups, parse_problem(driver_command(plain))) == ((2, 6, 5, 7), 3, plain)
    for problem in (plain, fused, parse_problem(spelling([2, 6, 5], 3, shifted=True))):
        assert parse_problem(problem.network_config) == parse_problem(problem.to_json()) == problem


@pytest.mark.parametrize(
    ("problem", "cause"),
    [
        (spelling([2, 6, 5], 4), "divisor of the 6 channels"),
        (spelling([2, 6], 3), "3 to 5 axes"),
        (spelling([2, 6, 5], 3, shifted=True, direction="backward"), "only the forward direction"),
        (spelling([2, 6, 5], 3, activation="tanh"), "activation: Input should be 'none'"),
    ],
)
def test_a_bad_problem_is_refused_with_the_cause(problem, cause):
    with pytest.raises(ProblemError, match=cause):
        parse_problem(problem)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_backward_direction_matches_pytorchs_autograd(activation):
    torch = pytest.importorskip("torch")
    from hipfind.solvers.common.baseline import activate

    torch.manual_seed(0)
    x, scale, bias = (torch.randn(shape, dtype=torch.float64).requires_grad_() for shape in ((2, 8, 5, 3), 8, 8))
    y = activate(activation, torch.nn.functional.group_norm(x, 2, scale, bias, 0.1), 0.2)
    y.backward(dy := torch.randn_like(y))
    problem = parse_problem(spelling(list(x.shape), 2, direction="backward", activation=activation))
    given = {"x": x, "dy": dy, "scale": scale, "bias": bias}
    given = {name: each.detach().numpy() for name, each in given.items() if name in problem.operands}
    got = run(problem, SOLVERS[-1], **given, **dict(zip(problem.scalars, (0.1, 0.2), strict=False)))
    for name, tensor in {"dx": x, "dscale": scale, "dbias": bias}.items():
        np.testing.assert_allclose(got[name], tensor.grad, atol=2e-5)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_shift_is_added_before_the_statistics_are_taken(layout):
    random = np.random.default_rng(0)
    x, shift = (random.normal(size=lengths).astype(np.float32) for lengths in ((2, 12, 5, 7), (2, 12)))
    groups = (x + shift[..., None, None]).reshape(2, 2, -1)
    expected = ((groups - groups.mean(2, keepdims=True)) / groups.std(2, keepdims=True)).reshape(x.shape)
    problem = parse_problem(spelling(list(x.shape), 2, layout, shifted=True))
    for solver in applicable([each for each in SOLVERS if each.dynamic], problem):
        np.testing.assert_allclose(run(problem, solver, x=x, shift=shift, bias=0)["y"], expected, atol=1e-4)


def test_the_variance_is_sound_far_from_zero():
    x = 10_000 + np.random.default_rng(0).integers(-2, 3, (1, 8, 64, 64)).astype(np.float32)
    groups = x.astype(np.float64).reshape(2, -1)
    expected = ((groups - groups.mean(1, keepdims=True)) / groups.std(1, keepdims=True)).reshape(x.shape)
    problem = parse_problem(spelling(list(x.shape), 2))
    for solver in applicable([each for each in SOLVERS if each.dynamic], problem):
        np.testing.assert_allclose(run(problem, solver, x=x, bias=0)["y"], expected, atol=2e-3)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_one_sample_with_32_groups_has_blocks_for_the_whole_gpu(layout):
    problem = parse_problem(spelling([1, 128, 512, 512], 32, layout, "bf16"))
    [split] = [solver for solver in SOLVERS if solver.id == "groupnorm_split_static"]
    first = split.plan(problem, MI300X, split.shortlist(problem, MI300X)[0]).steps[0]
    assert first.grid[0] >= 2 * MI300X.compute_units
