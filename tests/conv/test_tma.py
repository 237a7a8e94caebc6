"""The TMA solvers, on the cpu device in Hopper's form and through NVIDIA's compiler."""

from dataclasses import replace

import pytest

from hipfind.kernels.backends import open_device
from hipfind.kernels.backends.cuda import compile_source
from hipfind.kernels.device import Device, amd_target, nvidia_target
from hipfind.kernels.resources import read_resources
from hipfind.solvers.conv.solvers import SOLVERS
from hipfind.solvers.parse import parse_problem
from support.solver_checks import assert_right, assert_right_on_random

BY_ID = {solver.id: solver for solver in SOLVERS}
NHWC = "--in_layout NHWC --fil_layout NHWC --out_layout NHWC"


def aligned_conv(rng):
    axes, groups = rng.choice([2, 2, 2, 3]), rng.choice([1, 1, 1, 2])
    layout = rng.choice([["NHWC", "NDHWC"]] * 3 + [["NCHW", "NCDHW"]])[axes - 2]
    dtype, is_pointwise = rng.choice(["fp16", "bf16"]), rng.random() < 0.25
    c, k = (rng.choice([8, 24, 64, 72, 136] if groups == 1 else [64]) for _ in range(2))
    taps = [1 if is_pointwise else rng.randint(1, 5 - axes) for _ in range(axes)]
    dilations = [rng.choice([1, 1, 2]) for _ in taps]
    sizes = [
        (count - 1) * dilation + rng.randint(1, 27 // axes) for count, dilation in zip(taps, dilations, strict=True)
    ]
    problem = {
        "operation": "conv",
        "direction": rng.choice(["forward", "backward_data"]),
        "x": {"lengths": [rng.randint(1, 3), c * groups, *sizes], "dtype": dtype, "layout": layout},
        "w": {"lengths": [k * groups, c, *taps], "dtype": dtype, "layout": layout},
        "pads": [rng.randrange(count) for count in taps],
        "strides": [rng.choice([1, 1, 1, 2, 3]) for _ in taps],
        "dilations": dilations,
        "groups": groups,
    }
    if problem["direction"] == "forward":
        problem |= {name: rng.random() < 0.5 for name in ("scale", "bias", "residual")}
        problem["activation"] = rng.choice(["none", "relu", "silu"])
    return parse_problem(problem)


@pytest.mark.parametrize(("solver", "cases"), [("conv_boxes", 16), ("conv_boxes_transposed", 2)])
def test_any_config_is_right_on_random_problems(solver, cases):
    assert_right_on_random(aligned_conv, BY_ID[solver], cases, forms=["sm90"])


def pointwise_with_channels_first(rng):
    sizes = f"-n {rng.randint(1, 3)} -H {rng.choice([2, 6, 18])} -W {rng.choice([4, 12, 20])} -y 1 -x 1"
    channels = f"-c {rng.choice([8, 40, 72, 264])} -k {rng.choice([3, 19, 64, 140])}"
    return parse_problem(f"{rng.choice(['convfp16', 'convbfp16'])} {sizes} {channels} -F {rng.choice([1, 2])}")


def test_planes_are_right_on_random_problems():
    assert_right_on_random(pointwise_with_channels_first, BY_ID["conv_boxes_planes"], 8, forms=["sm90"])


@pytest.mark.parametrize("layer", ["-c 24 -k 75", "-c 16 -k 264 -m trans"])
def test_planes_take_the_epilogue_along_their_columns(layer):
    bare = parse_problem(f"convfp16 -n 2 -H 6 -W 12 -y 1 -x 1 {layer} -F 1")
    problem = replace(bare, scale=True, bias=True, residual=True, activation="silu")
    assert_right(problem, BY_ID["conv_boxes_planes"], form="sm90")


def test_a_transposed_convolution_gets_its_bias_even_where_no_tap_reaches():
    tensors = {"x": [2, 16, 3, 5], "w": [16, 24, 2, 1]}
    problem = {name: {"lengths": lengths, "dtype": "fp16", "layout": "NHWC"} for name, lengths in tensors.items()}
    problem |= {"operation": "conv", "transposed": True, "strides": [3, 2], "bias": True}
    assert_right(parse_problem(problem), BY_ID["conv_boxes"], form="sm90")


@pytest.mark.parametrize("direction", [1, 2])
def test_the_first_choice_builds_for_hopper_without_spills_and_amd_is_told_why_not(direction):
    pytest.importorskip("cuda.bindings")
    solver, device = BY_ID["conv_boxes"], Device(nvidia_target(90), 132, "any", 2**37, 2**25, "", "")
    problem = parse_problem(f"convbfp16 -n 64 -c 256 -H 28 -W 28 -k 256 -y 3 -x 3 -p 1 -q 1 {NHWC} -F {direction}")
    plan = solver.plan(problem, device, solver.shortlist(problem, device)[0])
    assert plan.fault(device) is None
    assert plan.invoker(problem, device).format == 2
    for used in read_resources(compile_source(plan.steps[0].program.source(device.target), device.target)).values():
        assert used.scratch_bytes == 0
    assert "TMA" in solver.reject(problem, replace(device, target=amd_target("gfx942")))


def test_with_tma_turned_off_a_device_has_results_of_its_own_and_no_tma_solver(monkeypatch):
    problem = parse_problem(f"convfp16 -n 1 -c 64 -H 8 -W 8 -k 64 -y 1 -x 1 {NHWC} -F 1")
    with_tma, amd = open_device("cpu:sm90").device, open_device("cpu").device
    monkeypatch.setenv("HIPFIND_TMA", "0")
    without = open_device("cpu:sm90").device
    assert (without.id, open_device("cpu").device.id) == (f"{with_tma.id}-without-tma", amd.id)
    assert BY_ID["conv_boxes"].reject(problem, with_tma) is None
    assert "TMA" in BY_ID["conv_boxes"].reject(problem, without)
