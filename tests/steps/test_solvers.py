"""Every step through the solvers that compute it, and through launches of its own around those that do not."""

from dataclasses import replace

import pytest

from hipfind.solvers import steps
from hipfind.solvers.conv.naive import ConvNaive
from hipfind.solvers.conv.problem import DIRECTIONS
from hipfind.solvers.registry import all_solvers, registered, solvers_for
from hipfind.solvers.solver import Solver
from hipfind.solvers.steps.then_epilogue import ThenEpilogue
from support.conv_shapes import random_conv
from support.solver_checks import assert_right, assert_right_on_random, finder
from support.step_cases import as_slice, conv, with_gradient_steps, with_random_steps, with_steps

BY_ID = {solver.id: solver for solver in all_solvers()}
X, W = [2, 16, 7, 9], [24, 16, 3, 3]


class WithNoSteps(ConvNaive):
    id, dynamic, takes_fused, steps = "with_no_steps", False, False, frozenset()


def any_steps(kinds=steps.ALL_STEPS, usual=0.7):
    return lambda rng: with_random_steps(rng, random_conv(rng, usual=rng.random() < usual), kinds)


@pytest.mark.parametrize("solver", ["conv_naive", "conv_igemm_dynamic_then_epilogue"])
def test_any_steps_are_right(solver):
    assert_right_on_random(any_steps(), BY_ID[solver], 16, any_config=False)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("width", [1, 5, 24])
def test_a_launch_of_steps_takes_rows_of_any_width(layout, width):
    loads = ["scale", "gate", {"step": "pad", "before": [1, 0], "after": [0, 8]}]
    problem = conv([2, 8, 3, width], [8, 8, 1, 1], layout=layout, loads=loads, stores=["silu", "residual"])
    assert_right(problem, ThenEpilogue(WithNoSteps()))


@pytest.mark.parametrize("solver", ["conv_direct", "conv_direct_dynamic"])
def test_any_config_is_right_with_the_steps_that_its_solver_declares(solver):
    assert_right_on_random(any_steps(BY_ID[solver].steps, usual=1), BY_ID[solver], 8)


@pytest.mark.parametrize(
    ("solver", "form"), [("conv_igemm", "gfx942"), ("conv_patch", "gfx1100"), ("conv_boxes", "sm90")]
)
def test_backward_data_adds_a_residual(solver, form):
    assert_right(conv(X, W, direction="backward_data", strides=[2, 2], residual=True), BY_ID[solver], form=form)


@pytest.mark.parametrize("solver", ["conv_naive", "conv_igemm_dynamic_then_epilogue"])
def test_any_steps_of_backward_data_are_right(solver):
    def fused(rng):
        return with_gradient_steps(rng, random_conv(rng, usual=rng.random() < 0.7))

    assert_right_on_random(fused, BY_ID[solver], 6, any_config=False)


def depthwise(rng):
    channels, taps = rng.choice((3, 8, 20, 48)), rng.choice((3, 5))
    x = [rng.randint(1, 5), channels, rng.randint(3, 30), rng.choice((7, 16, 29))]
    options = {"groups": channels, "pads": [taps // 2] * 2, "strides": [rng.choice((1, 1, 2))] * 2}
    return conv(x, [channels, 1, taps, taps], rng.choice(("fp32", "bf16")), rng.choice(("NCHW", "NHWC")), **options)


def test_the_direct_kernel_gathers_statistics_in_any_block():
    def with_statistics(rng):
        return with_steps(
            depthwise(rng), stores=[steps.Statistics(rng.choice(("channel", "image")), rng.random() < 0.7)]
        )

    assert_right_on_random(with_statistics, BY_ID["conv_direct"], 12)


def in_slices(rng, problem):
    extra = rng.choice((1, 3, 8, 8, 16))
    return replace(problem, x=as_slice(problem.x, extra, rng.choice((0, 8))), y=as_slice(problem.y, 0, extra))


@pytest.mark.parametrize(("solver", "cases"), [("conv_direct", 12), ("conv_direct_weights", 4)])
def test_the_direct_kernels_take_any_slices_of_concatenations(solver, cases):
    def sliced(rng):
        problem = depthwise(rng) if rng.random() < 0.6 else random_conv(rng, usual=True)
        return in_slices(rng, replace(problem, direction=rng.choice(DIRECTIONS)))

    assert_right_on_random(sliced, BY_ID[solver], cases)


@pytest.mark.parametrize(
    ("solver", "layout"),
    [(each, layout) for each in ("conv_igemm", "conv_patch", "conv_direct") for layout in ("NCHW", "NHWC")]
    + [("conv_boxes", "NHWC"), ("conv_boxes_planes", "NCHW")],
)
def test_each_fast_solver_reads_and_writes_a_slice_of_a_concatenation(solver, layout):
    taps = 1 if solver == "conv_boxes_planes" else 3
    packed = conv([2, 16, 6, 8], [8, 16, taps, taps], layout=layout, pads=[taps // 2] * 2, residual=True)
    problem = replace(packed, x=as_slice(packed.x, 8, 16), y=as_slice(packed.y, 24, 8))
    assert_right(problem, BY_ID[solver], form="sm90")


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
