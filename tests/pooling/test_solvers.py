"""The pooling solvers: against the reference on random shapes, on special values, and on sizes too large to run."""

from functools import partial

import numpy as np
import pytest

from hipfind.client import Invoker
from hipfind.kernels.device import CPU_FORMS, Device, amd_target
from hipfind.kernels.dtypes import DType
from hipfind.solvers.find import FindOptions, shortlist
from hipfind.solvers.parse import parse_problem, parse_problems
from hipfind.solvers.pooling.solvers import SOLVERS
from support.pooling_shapes import random_adaptive_pooling, random_pooling
from support.solver_checks import assert_right, assert_right_on_random, finder

BY_ID = {solver.id: solver for solver in SOLVERS}
MI300X = Device(amd_target("gfx942"), 304, "MI300X", 192 * 2**30, 4 * 2**20, "", "")


@pytest.mark.parametrize(
    ("solver", "cases", "options"),
    [
        ("pool_direct", 8, {"packed": False}),
        ("pool_direct_static", 4, {"packed": False}),
        ("pool_direct_static", 4, {"large": True, "direction": "backward"}),
        ("pool_tiled", 16, {}),
        ("pool_staged", 16, {}),
        ("pool_wide", 12, {"large": True}),
        ("pool_separable", 4, {"large": True}),
        ("pool_tiled_transposed", 4, {"packed": False}),
        ("pool_wide_transposed", 4, {"large": True}),
    ],
)
def test_random_problems_match_the_reference(solver, cases, options):
    assert_right_on_random(partial(random_pooling, **options), BY_ID[solver], cases)


@pytest.mark.parametrize("solver", ["pool_direct", "pool_direct_static"])
def test_random_adaptive_problems_match_the_reference(solver):
    assert_right_on_random(random_adaptive_pooling, BY_ID[solver], cases=6)


@pytest.mark.parametrize(("layout", "form"), [("NCHW", CPU_FORMS[0]), ("NHWC", CPU_FORMS[1])])
def test_blocks_that_share_a_window_agree_on_its_first_maximum(layout, form):
    forward, _ = parse_problems(f"poolbfp16 --input 2x4x75x77,{layout} -y 70 -x 72 -p 2 -u 3 -v 5 -I miopenIndexUint16")
    assert_right(forward, BY_ID["pool_wide"], {"split": 128, "parts": 2, "batch": 4, "read_once": 0}, form)


def run(problem, solver, x):
    """The outputs of a forward on an NHWC problem."""
    device = finder().device
    plan = solver.plan(problem, device, solver.shortlist(problem, device)[0])
    tensors = {}
    for name, (tensor, _) in problem.operands.items():
        n, c, h, w = tensor.lengths
        tensors[name] = np.zeros((n, h, w, c), tensor.dtype.numpy).transpose(0, 3, 1, 2)
    tensors["x"][...] = x
    Invoker(plan.invoker(problem, device), finder().build(plan).__getitem__)(**tensors)
    return tensors


@pytest.mark.parametrize("solver", ["pool_direct", "pool_tiled", "pool_staged"])
def test_padding_never_wins_a_maximum(solver):
    problem = parse_problem("pool --input 2x5x7x9,NHWC -y 3 -x 3 -p 1 -q 1 -m max -F 1")
    x = np.random.default_rng(0).uniform(-9, -1, problem.x.lengths).astype(np.float32)
    x[1, 2, 3, 4] = np.nan
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0)] * 2 + [(1, 1)] * 2, "edge"), (3, 3), (2, 3))
    np.testing.assert_array_equal(run(problem, BY_ID[solver], x)["y"], windows.max((4, 5)))


@pytest.mark.parametrize("solver", ["pool_direct", "pool_tiled", "pool_wide"])
def test_indices_name_the_first_of_equals_or_the_last_nan_and_never_padding(solver):
    problem, _ = parse_problems("poolfp16 --input 1x3x4x4,NHWC -y 5 -x 5 -p 1 -q 1 -u 2 -v 2")
    x = np.zeros((1, 3, 4, 4))
    x[0, 0], x[0, 1, 2:, 1], x[0, 2, 1:3, 2], x[0, 2, 3, 3] = -np.inf, 7, np.nan, np.inf
    found = run(problem, BY_ID[solver], x)
    np.testing.assert_array_equal(found["y"].ravel(), [-np.inf, 7, np.nan])
    assert found["indices"].ravel().tolist() == [1 * 5 + 1, 3 * 5 + 2, 3 * 5 + 3]


@pytest.mark.parametrize("solver", ["pool_direct", "pool_wide"])
def test_a_long_average_keeps_its_digits(solver):
    problem = parse_problem("pool --input 1x2x410x400,NHWC -y 410 -x 400 -m avg -F 1")
    np.testing.assert_allclose(run(problem, BY_ID[solver], 100.1)["y"], 100.1, rtol=2e-5)


def test_a_window_as_large_as_the_image_is_shared_out_over_the_device():
    problem = parse_problem("poolfp16 --input 1x64x410x400,NCHW -y 410 -x 400 -m avg -F 1")
    candidates, rejected = shortlist(problem, MI300X, FindOptions())
    assert candidates[0].solver.id == "pool_wide"
    assert candidates[0].plan.steps[0].grid[0] >= MI300X.compute_units
    assert "registers" in dict(rejected)["pool_tiled"]


@pytest.mark.parametrize(
    "line",
    [
        "poolfp16 --input 64x128x1024x1024,NHWC -y 2 -x 2 -u 2 -v 2",
        "poolfp16 --input 1x1x70001x70001 -y 3 -x 3 -M 1 -I miopenIndexUint64",
        "poolfp16 --input 16777216x33x3x3 -m avg",
    ],
)
def test_tensors_past_32_bits_have_a_dynamic_solver_without_workspace(line):
    for problem in parse_problems(line):
        assert shortlist(problem, MI300X, FindOptions(workspace_limit_bytes=0, dynamic_only=True))[0]
        for candidate in shortlist(problem, MI300X, FindOptions(workspace_limit_bytes=0))[0]:
            assert "OFFSET hf::i64" in candidate.plan.steps[0].program.params.defines


@pytest.mark.parametrize("solver", ["pool_direct", "pool_tiled", "pool_staged", "pool_wide"])
def test_the_kernels_are_right_with_64_bit_offsets(solver, monkeypatch):
    for module in ("kernel", "direct"):
        monkeypatch.setattr(f"hipfind.solvers.pooling.{module}.offset_type", lambda _: DType.INT64)
    assert_right("poolfp16 --input 2x3x9x11 -y 4 -x 5 -p 1 -q 2 -u 2 -v 3 -m avg -F 1", BY_ID[solver])


def test_a_new_shape_needs_no_new_code_from_the_dynamic_solver():
    lines = ("--input 2x16x9x9,NHWC -y 3 -x 3 -p 1", "--input 7x64x30x41,NHWC -y 2 -x 4 -u 2")
    plans = [BY_ID["pool_direct"].plan(parse_problem(f"poolfp16 {line} -F 1"), MI300X, {}) for line in lines]
    assert plans[0].programs(MI300X) == plans[1].programs(MI300X)


def test_the_transposes_count_in_the_workspace():
    problem = parse_problem("poolfp16 --input 2x64x8x8,NCHW -y 2 -x 2 -u 2 -v 2 -F 1")
    trial = assert_right(problem, BY_ID["pool_tiled_transposed"])
    assert trial.workspace_bytes == problem.moved_bytes
    assert "already" in BY_ID["pool_tiled_transposed"].reject(problem.in_layout("NHWC"), MI300X)
