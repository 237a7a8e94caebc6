"""Every step through the solvers that compute it, and through launches of its own around those that do not."""

from dataclasses import replace

import pytest

from hipfind.solvers import steps
from hipfind.solvers.conv.naive import ConvNaive
from hipfind.solvers.registry import all_solvers, registered, solvers_for
from hipfind.solvers.solver import Solver
from support.conv_shapes import random_conv
from support.solver_checks import assert_right, assert_right_on_random, finder
from support.step_cases import conv, with_random_steps

BY_ID = {solver.id: solver for solver in all_solvers()}
X, W = [2, 16, 7, 9], [24, 16, 3, 3]


def any_steps(kinds=steps.ALL_STEPS, usual=0.7):
    return lambda rng: with_random_steps(rng, random_conv(rng, usual=rng.random() < usual), kinds)


@pytest.mark.parametrize("solver", ["conv_naive", "conv_igemm_dynamic_then_epilogue"])
def test_any_steps_are_right(solver):
    assert_right_on_random(any_steps(), BY_ID[solver], 16, any_config=False)


@pytest.mark.parametrize("solver", ["conv_igemm", "conv_patch", "conv_direct", "conv_direct_dynamic"])
def test_any_config_is_right_with_the_steps_that_its_solver_declares(solver):
    assert_right_on_random(any_steps(BY_ID[solver].steps, usual=1), BY_ID[solver], 8)


@pytest.mark.parametrize(
    ("solver", "form"), [("conv_igemm", "gfx942"), ("conv_patch", "gfx1100"), ("conv_boxes", "sm90")]
)
def test_backward_data_adds_a_residual(solver, form):
    assert_right(conv(X, W, direction="backward_data", strides=[2, 2], residual=True), BY_ID[solver], form=form)


class FusingPlugIn(Solver):
    id, operation, files, takes_fused = "fusing_plug_in", "conv", ConvNaive.files, True

    def estimate_us(self, problem, device, config):
        return 1.0

    def plan(self, problem, device, config):
        assert problem.has_short_steps or problem.step_kinds <= self.steps
        return ConvNaive().plan(problem, device, config)


@pytest.mark.parametrize(
    "fields",
    [
        {"stores": ["relu", "residual"]},
        {"stores": ["bias", "statistics"]},
        {"loads": [{"step": "pad", "before": [0, 0], "after": [1, 1]}]},
        {"direction": "backward_data", "residual": True},
    ],
)
def test_a_plug_in_gets_only_the_steps_that_it_has_opted_in_to(fields):
    problem, device, plug_in = conv(X, W, **fields), finder().device, FusingPlugIn()
    assert plug_in.why_inapplicable(replace(problem.bare, direction="forward", bias=True), device) is None
    assert "steps" in plug_in.why_inapplicable(problem, device)
    with registered(plug_in):
        assert_right(problem, next(it for it in solvers_for(problem) if it.id == "fusing_plug_in_then_epilogue"))
    plug_in.steps = problem.step_kinds
    assert plug_in.why_inapplicable(problem, device) is None
