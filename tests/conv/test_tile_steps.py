"""The load and store steps that conv_igemm and conv_patch compute in their own loaders and writers."""

import random
from dataclasses import replace

import pytest

from hipfind.solvers import steps
from hipfind.solvers.common.tile_steps import TILE_STEPS
from hipfind.solvers.registry import all_solvers
from support.conv_shapes import random_conv
from support.solver_checks import assert_right, assert_right_on_random, finder
from support.step_cases import as_slice, conv, with_random_steps
from support.tools import thorough

BY_ID = {solver.id: solver for solver in all_solvers()}
NORMED = ["batchnorm", "silu"]
CAUSAL = {"step": "pad", "before": [2, 1], "after": [0, 1]}
PER_IMAGE = {"step": "statistics", "per": "image"}
GEGLU = {"step": "glu", "activation": "gelu"}


def checked_plan(problem, solver_id, form, **wanted):
    """Checks a config with those values, and gives its plan."""
    solver, device = BY_ID[solver_id], finder(form).device
    assert solver.why_inapplicable(problem, device) is None
    configs = [each for each in solver.configs(problem, device) if wanted.items() <= each.items()]
    config = random.Random(problem.network_config).choice(configs)
    assert_right(problem, solver, config, form)
    return solver.plan(problem, device, config)


def kernels_of(plan):
    return [step.kernel for step in plan.steps if not step.prepares]


@pytest.mark.parametrize(
    ("solver", "form", "layout", "taps", "channels"),
    [
        ("conv_igemm", "sm90", "NHWC", 3, 40),
        ("conv_igemm", "gfx1100", "NCHW", 1, 40),
        ("conv_igemm_dynamic", "gfx942", "NCHW", 3, 19),
        ("conv_patch", "sm90", "NHWC", 3, 40),
        ("conv_patch", "gfx1201", "NCHW", 3, 20),
    ],
)
def test_x_is_normed_and_gated_on_its_way_to_lds_and_its_padding_stays_zero(solver, form, layout, taps, channels):
    loads = [*NORMED, "gate", *[CAUSAL] * (taps > 1)]
    problem = conv([3, channels, 6, 12], [24, channels, taps, taps], layout=layout, loads=loads)
    plan = checked_plan(problem, solver, form, **({"fill": 0} if "igemm" in solver else {}))
    assert [kernel for kernel in kernels_of(plan) if kernel != "repack"] == [solver.split("_")[1]]


@pytest.mark.parametrize(
    ("solver", "form", "layout", "x", "statistics"),
    [
        ("conv_igemm", "gfx942", "NHWC", [3, 32, 8, 16], PER_IMAGE),
        ("conv_igemm_dynamic", "gfx1100", "NCHW", [3, 32, 7, 13], "statistics"),
        ("conv_patch", "sm90", "NCHW", [2, 32, 9, 37], "statistics"),
        ("conv_patch", "gfx1201", "NHWC", [3, 32, 8, 16], PER_IMAGE | {"variance": False}),
    ],
)
def test_each_tile_leaves_its_statistics_to_be_merged(solver, form, layout, x, statistics):
    problem = conv(x, [40, 32, 3, 3], layout=layout, pads=[1, 1], stores=["bias", "residual", statistics])
    assert kernels_of(checked_plan(problem, solver, form))[1:] == ["merge_statistics"]


@pytest.mark.parametrize(
    ("solver", "form", "layout", "transposed"),
    [
        ("conv_igemm", "sm90", "NHWC", False),
        ("conv_igemm_dynamic", "gfx1201", "NHWC", True),
        ("conv_patch", "gfx942", "NCHW", False),
    ],
)
def test_a_gated_activation_meets_both_halves_in_one_lane(solver, form, layout, transposed):
    w = [32, 80, 2, 2] if transposed else [80, 32, 2, 2]
    problem = conv([2, 32, 7, 9], w, layout=layout, transposed=transposed, stores=["bias", GEGLU])
    assert len(kernels_of(checked_plan(problem, solver, form))) == 1


@pytest.mark.parametrize(("solver", "layout"), [("conv_igemm", "NHWC"), ("conv_patch", "NCHW")])
def test_x_and_y_may_be_slices_of_concatenations(solver, layout):
    whole = conv([2, 32, 6, 8], [16, 32, 3, 3], layout=layout, pads=[1, 1], loads=NORMED, residual=True)
    checked_plan(replace(whole, x=as_slice(whole.x, 8, 16), y=as_slice(whole.y, 32, 8)), solver, "gfx1100")


@pytest.mark.parametrize("solver", ["conv_igemm", "conv_igemm_dynamic", "conv_patch"])
def test_statistics_that_no_tile_could_keep_apart_are_left_to_their_own_launch(solver):
    problem, device = conv([3, 32, 7, 7], [32, 32, 1, 1], loads=NORMED, stores=[PER_IMAGE]), finder().device
    assert "steps" in BY_ID[solver].why_inapplicable(problem, device)
    assert BY_ID[f"{solver}_then_epilogue"].shortlist(problem, device)


@thorough
@pytest.mark.parametrize("solver", ["conv_igemm", "conv_igemm_dynamic", "conv_patch"])
@pytest.mark.parametrize("needed", [steps.ELEMENT_WISE_LOADS, steps.STATISTICS, steps.GATED_ACTIVATION])
def test_any_config_is_right_with_any_steps(solver, needed):
    def fused(rng):
        while True:
            problem = with_random_steps(rng, random_conv(rng, usual=rng.random() < 0.7), TILE_STEPS)
            if problem.step_kinds & needed:
                return problem

    assert_right_on_random(fused, BY_ID[solver], 16, seed=len(needed))
