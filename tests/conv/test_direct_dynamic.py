"""The direct convolution that takes its shape as arguments."""

import pytest

from hipfind.solvers.conv.direct.dynamic import ConvDirectDynamic
from hipfind.solvers.conv.problem import DIRECTIONS
from support.conv_shapes import random_conv, with_random_epilogue
from support.family_cases import conv
from support.solver_checks import assert_right, assert_right_on_random

SOLVER = ConvDirectDynamic()


@pytest.mark.parametrize("usual", [False, True])
def test_it_is_right_on_random_problems(usual):
    assert_right_on_random(lambda rng: random_conv(rng, usual=usual), SOLVER, 40, forms=("gfx1100",))


def test_it_is_right_with_an_epilogue():
    assert_right_on_random(lambda rng: with_random_epilogue(rng, random_conv(rng, usual=True)), SOLVER, 4)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_it_is_right_with_many_pieces_and_slices(direction, layout):
    options = {"groups": 20, "pads": [2, 1], "strides": [1, 2], "direction": direction}
    assert_right(conv((5, 20, 61, 70), (20, 1, 5, 4), layout, **options), SOLVER, form="gfx1100")
