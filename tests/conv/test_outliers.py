"""An infinity, a NaN or an outlier changes only the outputs that depend on it, and tiny gradients are not lost."""

import numpy as np
import pytest

from hipfind.solvers.conv.solvers import SOLVERS
from hipfind.solvers.find.trial import Outcome
from hipfind.solvers.parse import parse_problem
from support.norm_cases import run
from support.solver_checks import assert_right, finder, with_source_changed

BY_ID = {solver.id: solver for solver in SOLVERS}
NHWC = "--in_layout NHWC --fil_layout NHWC --out_layout NHWC"
SAME = "-y 3 -x 3 -p 1 -q 1"
MERGED_GROUPS = ("conv_patch", "gfx942", f"convfp16 -n 1 -c 32 -H 8 -W 8 -k 32 {SAME} -g 8 -F 1")
FOLDED_COLUMNS = ("conv_patch", "sm90", f"convbfp16 -n 2 -c 2 -H 9 -W 12 -k 20 {SAME} -F 1")
WINOGRAD = ("conv_winograd", "gfx942", f"conv -n 2 -c 16 -H 9 -W 10 -k 16 {SAME} -F 1")
WINOGRAD_WEIGHTS = ("conv_winograd", "gfx942", f"conv -n 2 -c 16 -H 5 -W 6 -k 16 {SAME} {NHWC} -F 4")
OVERHANGING_TILES = ("conv_direct_weights", "gfx942", "convbfp16 -n 2 -c 4 -H 31 -W 39 -k 4 -y 3 -x 3 -g 4 -F 4")


@pytest.mark.parametrize(
    ("solver", "form", "line"),
    [
        MERGED_GROUPS,
        FOLDED_COLUMNS,
        ("conv_patch", "gfx1100", f"convbfp16 -n 1 -c 16 -H 9 -W 8 -k 16 {SAME} -u 2 -v 2 -g 4 {NHWC} -F 2"),
        WINOGRAD,
        WINOGRAD_WEIGHTS,
        ("conv_winograd_3xtf32", "sm90", "conv -n 1 -c 16 -H 1 -W 21 -k 16 -y 1 -x 3 -q 1 -F 2"),
        OVERHANGING_TILES,
        ("conv_boxes", "sm90", f"convbfp16 -n 1 -c 32 -H 4 -W 5 -k 128 {SAME} -g 2 {NHWC} -F 1"),
    ],
)
def test_one_value_anywhere_reaches_what_it_does_in_a_plain_sum(solver, form, line):
    problem, random = parse_problem(line), np.random.default_rng(0)
    inputs = {name: tensor.lengths for name, (tensor, access) in problem.operands.items() if access == "in"}
    [output] = problem.operands.keys() - inputs.keys()
    # An infinite weight or gradient may meet the padding, which a plain sum skips.
    image = next(name for name in ("x", "dy") if name in inputs)
    specials = [(image, value) for value in (np.inf, -np.inf, np.nan)]
    specials += [(name, 1e7) for name in inputs if problem.dtype != "fp16"]
    for name, value in specials * 3:
        given = {each: random.normal(size=lengths) for each, lengths in inputs.items()}
        place = tuple(random.choice([0, length - 1, random.integers(length)]) for length in inputs[name])
        given[name][place] = value
        got, right = (
            run(problem, BY_ID[each], form=form, **given)[output].astype(np.float64) for each in (solver, "conv_naive")
        )
        relative, absolute = (2e-3, 1e-4) if problem.dtype == "fp32" else (2e-2, 1e-2)
        np.testing.assert_allclose(got, right, relative, absolute, err_msg=f"{value} at {name}{list(place)}")


@pytest.mark.parametrize(
    ("case", "guard", "without"),
    [
        (MERGED_GROUPS, "!GUARDED ||", "true ||"),
        (FOLDED_COLUMNS, "!GUARDED ||", "true ||"),
        (WINOGRAD, "!finite ||", "finite &&"),
        (WINOGRAD, "tiny_count >= line || drowned_count >= 2", "false"),
        (WINOGRAD_WEIGHTS, "tiny_count >= line || drowned_count >= 2", "false"),
        (OVERHANGING_TILES, "return last >= TargetLength &&", "return false &&"),
    ],
)
def test_verification_refuses_a_kernel_that_spreads_them(case, guard, without, tmp_path):
    solver, form, line = case
    trial = finder(form).check(parse_problem(line), with_source_changed(BY_ID[solver], guard, without, tmp_path, form))
    assert trial.outcome == Outcome.WRONG_RESULT
    assert "an infinity and an outlier" in trial.message


@pytest.mark.parametrize("direction", [1, 2, 4])
def test_winograd_is_right_when_it_computes_every_window_again(direction, tmp_path):
    depth = "--spatial_dim 3 --in_d 4 --fil_d 2 --pad_d 1 --conv_stride_d 2"
    line = f"conv -n 2 -c 32 -H 5 -W 7 -k 34 -y 2 -x 3 -q 1 -g 2 {depth} -F {direction}"
    assert_right(line, with_source_changed(BY_ID["conv_winograd"], "!finite ||", "true ||", tmp_path))


@pytest.mark.parametrize(("solver", "direction"), [("conv_igemm", 2), ("conv_igemm", 4), ("conv_patch", 2)])
def test_gfx90a_keeps_fp16_gradients_that_its_fp16_instruction_would_flush(solver, direction, tmp_path):
    problem = parse_problem(f"convfp16 -n 2 -c 16 -H 5 -W 6 -k 24 {SAME} {NHWC} -F {direction}")
    assert_right(problem, BY_ID[solver], form="gfx90a")
    flushing = with_source_changed(BY_ID[solver], "How == Widened", "false", tmp_path, "gfx90a")
    assert "tiny gradients" in finder("gfx90a").check(problem, flushing).message
