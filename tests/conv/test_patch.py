"""conv_patch's special ways through a problem, which random configs on random problems seldom reach."""

from dataclasses import replace

import pytest

from hipfind.solvers.conv.patch.launch import PatchLaunch
from hipfind.solvers.conv.patch.solver import ConvPatch
from hipfind.solvers.parse import parse_problem
from support.solver_checks import assert_right, finder

SOLVER = ConvPatch()
NHWC = "--in_layout NHWC --fil_layout NHWC --out_layout NHWC"
EVERY_STEP = {"scale": True, "bias": True, "residual": True, "activation": "silu"}


def checked_launch(problem, form, **wanted):
    device = finder(form).device
    config = next(each for each in SOLVER.configs(problem, device) if wanted.items() <= each.items())
    assert_right(problem, SOLVER, config, form)
    return PatchLaunch(problem, device, config)


@pytest.mark.parametrize(
    ("form", "layer"),
    [("sm90", f"-H 28 -W 60 -y 7 -x 7 -p 3 -q 3 {NHWC}"), ("gfx942", "-H 41 -W 66 -y 3 -x 4 -p 0 -q 2")],
)
def test_a_first_layer_is_loaded_in_words_by_blocks_that_keep_their_weights_for_several_tiles(form, layer):
    problem = replace(parse_problem(f"convfp16 -n 3 -c 3 -k 30 -u 2 -v 2 {layer} -F 1"), **EVERY_STEP)
    launch = checked_launch(problem, form, walk=1, tile_m=64, tile_n=32)
    assert launch.layout.folds_words
    assert launch.tiles >= 3 * launch.blocks


@pytest.mark.parametrize(
    ("form", "layer", "strip"),
    [
        ("sm90", "-n 3 -c 32 -k 24 -H 6 -W 24 -y 3 -x 3 -p 1 -q 1 -F 1", 32),
        ("gfx942", f"-n 1 -c 16 -k 64 -H 10 -W 19 -y 3 -x 3 -p 1 -q 1 {NHWC} -F 2", 16),
        ("gfx1100", f"-n 3 -c 16 -k 16 -H 12 -W 30 -y 5 -x 2 -p 2 -u 2 {NHWC} -F 1", 16),
    ],
)
def test_stacked_fragments_serve_the_taps_below_them(form, layer, strip):
    launch = checked_launch(parse_problem(f"convbfp16 {layer}"), form, stack=1, strip=strip, tile_m=128, waves=4)
    assert launch.load.first_reads < 1
    assert launch.layout.pixels % 128, "the last tile should have waves without pixels"
