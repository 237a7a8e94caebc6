"""The solvers built on the tile operation: implicit GEMM, the patch kernel, and the wrappers around implicit GEMM."""

from contextlib import suppress
from dataclasses import replace

import pytest

from hipfind.kernels.device import Device, amd_target, nvidia_target
from hipfind.kernels.dtypes import DType
from hipfind.solvers.conv.gemm_view import gemm_view
from hipfind.solvers.conv.solvers import SOLVERS
from hipfind.solvers.find import FindOptions, shortlist
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.problem import ProblemError
from support.conv_shapes import random_conv, small_filter_in_fp32
from support.solver_checks import assert_right, assert_right_on_random, finder

BY_ID = {solver.id: solver for solver in SOLVERS}
NHWC = "--in_layout NHWC --fil_layout NHWC --out_layout NHWC"
GPUS = [
    Device(target, 100, "any", 2**37, 2**25, "", "")
    for target in (amd_target("gfx942"), amd_target("gfx1100"), nvidia_target(90))
]
every_gpu = pytest.mark.parametrize("device", GPUS, ids=lambda device: device.target.arch)


def any_conv(rng):
    return random_conv(rng, usual=rng.random() < 0.7)


@pytest.mark.parametrize(
    ("solver", "make_problem", "cases"),
    [
        ("conv_igemm", any_conv, 20),
        ("conv_igemm_dynamic", any_conv, 8),
        ("conv_igemm_transposed", any_conv, 4),
        ("conv_patch", any_conv, 16),
        ("conv_winograd", small_filter_in_fp32, 6),
    ],
)
def test_any_config_is_right_on_random_problems(solver, make_problem, cases):
    assert_right_on_random(make_problem, BY_ID[solver], cases)


@pytest.mark.parametrize(
    ("solver", "make_problem", "cases"),
    [("conv_igemm_3xtf32", any_conv, 5), ("conv_winograd_3xtf32", small_filter_in_fp32, 1)],
)
def test_floats_in_two_parts_pass_the_tolerance_of_exact_fp32(solver, make_problem, cases):
    assert_right_on_random(make_problem, BY_ID[solver], cases, forms=["sm90"])


def even_rows_first(rng):
    """Problems whose patch an AMD GPU loads in pairs of columns."""
    while True:
        problem = random_conv(rng, rng.choice((DType.FP16, DType.BF16)), usual=True)
        wide = min(problem.geometry.c_per_group, problem.geometry.k_per_group) >= 8
        if wide and problem.x.is_channels_first and problem.x.lengths[-1] % 2 == problem.y.lengths[-1] % 2 == 0:
            return problem


def test_a_patch_that_is_loaded_in_pairs_of_columns_is_right():
    assert_right_on_random(even_rows_first, BY_ID["conv_patch"], 6, forms=("gfx942", "gfx1201"))


def weight_gradient_of_aligned_rows(rng):
    """Problems whose image is loaded in aligned words, from which each tap's run is shifted."""
    while True:
        across = (
            f"-W {rng.choice([8, 12, 16, 24])} -x {rng.randint(1, 7)} -q {rng.randint(0, 9)} -v {rng.randint(1, 3)}"
        )
        rest = f"-j {rng.randint(1, 2)} -n 2 -c {rng.choice([6, 50])} -k 20 -H 5 -y 2 -p 1 -g {rng.randint(1, 2)}"
        with suppress(ProblemError):
            problem = parse_problem(f"{rng.choice(['convfp16', 'convbfp16', 'conv'])} {across} {rest} -F 4")
            if gemm_view(problem.geometry, False, False).a.shifted:
                return problem


def test_runs_that_are_shifted_out_of_aligned_words_are_right():
    assert_right_on_random(weight_gradient_of_aligned_rows, BY_ID["conv_igemm"], 12)


@pytest.mark.parametrize(
    ("solver", "form", "layer"),
    [
        ("conv_igemm", "sm90", "convfp16 -c 40 -k 24 -F 1"),
        ("conv_igemm", "gfx942", "convbfp16 -c 6 -k 24 -g 2 -u 2 -F 1"),
        ("conv_igemm", "gfx1100", "convfp16 -c 20 -k 26 -g 2 -u 2 -v 3 -F 2"),
        ("conv_igemm", "gfx942", "conv -c 11 -k 20 -F 4"),
        ("conv_igemm_dynamic", "sm90", "convbfp16 -c 48 -k 32 -g 2 -F 4"),
        ("conv_igemm_dynamic", "gfx1201", "convfp16 -c 64 -k 72 -F 1"),
    ],
)
def test_images_that_are_first_copied_to_rows_of_channels_are_right(solver, form, layer):
    problem, device = parse_problem(f"{layer} -n 3 -H 7 -W 9 -y 3 -x 3 -p 1 -q 1"), finder(form).device
    config = next(each for each in BY_ID[solver].configs(problem, device) if each["repack"] == 2)
    assert_right(problem, BY_ID[solver], config, form)


@pytest.mark.parametrize("layer", [f"{NHWC} -y 2 -x 2 -F 4", "-y 1 -x 1 -F 1"])
def test_the_transposing_read_of_gfx950_is_right(layer):
    assert_right(f"convbfp16 -n 2 -c 40 -H 8 -W 9 -k 48 {layer}", BY_ID["conv_igemm"], form="gfx950")


@pytest.mark.parametrize(("form", "pads"), [("sm90", "-p 1 -q 2"), ("sm90", "-p 0"), ("gfx1201", "-p 1 -q 2")])
def test_an_nchw_filter_is_read_as_it_lies_while_the_image_gathers_its_taps(form, pads):
    problem, solver = (
        parse_problem(f"convfp16 -n 2 -c 24 -H 9 -W 7 -k 40 -y 3 -x 3 -u 2 {pads} -F 1"),
        BY_ID["conv_igemm"],
    )
    view = gemm_view(problem.geometry, False, False)
    assert view.a.gathered and view.b == ("window", 8, False, 0)
    assert_right(problem, solver, {**solver.shortlist(problem, finder(form).device)[0], "repack": 0}, form)


def test_packed_dot_products_are_right():
    def in_fp16(rng):
        return random_conv(rng, DType.FP16, usual=True)

    assert_right_on_random(in_fp16, BY_ID["conv_igemm"], 8, forms=["gfx1030"])


@pytest.mark.parametrize(("layout", "direction"), [("", 2), (NHWC, 1)], ids=["NCHW backward", "NHWC forward"])
def test_dynamic_stages_that_lie_within_one_tap_are_right(layout, direction):
    line = f"convfp16 -n 2 -c 128 -H 7 -W 6 -k 128 -y 3 -x 2 -p 1 -q 1 -u 2 -v 1 -g 2 {layout} -F {direction}"
    assert_right(line, BY_ID["conv_igemm_dynamic"], form="gfx1201")


def test_a_weight_gradient_is_right_and_deterministic_whole_or_split():
    problem = parse_problem(f"convfp16 -n 4 -c 8 -H 20 -W 20 -k 16 -y 2 -x 3 {NHWC} -F 4")
    solver, device = BY_ID["conv_igemm"], finder().device
    split = next(config for config in solver.configs(problem, device) if config["fill"])
    whole, split = (assert_right(problem, solver, config) for config in ({**split, "fill": 0}, split))
    assert whole.workspace_bytes == 0 < split.workspace_bytes
    assert whole.deterministic and split.deterministic


@every_gpu
@pytest.mark.parametrize("layout", ["", NHWC], ids=["NCHW", "NHWC"])
@pytest.mark.parametrize("direction", [1, 2, 4])
def test_a_new_image_size_needs_no_new_dynamic_kernel(device, layout, direction):
    def programs(batch, height, width):
        line = f"convfp16 -n {batch} -c 64 -H {height} -W {width} -k 128 -y 3 -x 3 -p 1 -q 1 {layout} -F {direction}"
        candidates, _ = shortlist(parse_problem(line), device, FindOptions(dynamic_only=True))
        return {code_id for each in candidates for code_id in each.plan.programs(device)}

    assert programs(8, 56, 56) == programs(3, 37, 61) == programs(1, 512, 384)


@every_gpu
@pytest.mark.parametrize("solver", ["conv_igemm", "conv_igemm_dynamic", "conv_patch"])
@pytest.mark.parametrize(("depth", "index"), [(19, "hf::i32"), (230, "hf::i64")])
def test_indices_are_wide_only_past_2_to_the_31(device, solver, depth, index):
    problem = parse_problem(
        f"convfp16 -n 1 -c 256 --in_d {depth} -H 146 -W 258 -k 256 --fil_d 3 -y 3 -x 3 --spatial_dim 3 -F 1"
    )
    plan = BY_ID[solver].plan(problem, device, BY_ID[solver].shortlist(problem, device)[0])
    assert plan.fault(device) is None
    assert f"#define INDEX {index}\n" in plan.steps[-1].program.params.defines


@every_gpu
@pytest.mark.parametrize(
    "line",
    [
        "convbfp16 -n 1 -c 256 -H 1216 -W 832 -k 256 -y 3 -x 3 -p 1 -q 1 -F 1",
        "convbfp16 -n 16384 -c 3 -H 14 -W 14 -k 1024 -y 14 -x 14 -u 14 -v 14 -F 1",
        "conv -n 2 -c 32 --in_d 128 -H 128 -W 128 -k 4 --fil_d 3 -y 3 -x 3 --pad_d 1 -p 1 -q 1 --spatial_dim 3 -F 1",
    ],
    ids=["hopeless naive", "huge grid", "huge workspace"],
)
def test_a_hard_case_starts_with_a_fast_solver_even_with_no_workspace(device, line):
    candidates, _ = shortlist(parse_problem(line), device, FindOptions(workspace_limit_bytes=0))
    assert candidates[0].solver.id != "conv_naive"
    assert "conv_naive" in {each.solver.id for each in candidates}
    assert all(each.plan.workspace_bytes == 0 and each.plan.fault(device) is None for each in candidates)


def test_winograd_says_why_it_does_not_apply():
    problem, solver = parse_problem("conv -n 1 -c 32 -H 9 -W 9 -k 32 -y 3 -x 3 -p 1 -q 1 -F 1"), BY_ID["conv_winograd"]
    assert solver.reject(problem, GPUS[0]) is None
    assert "dilation" in solver.reject(replace(problem, dilations=(2, 2), pads=(2, 2)), GPUS[0])
    assert "16-bit" in solver.reject(parse_problem(problem.network_config.replace("fp32", "fp16")), GPUS[0])
