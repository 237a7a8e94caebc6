"""The steps that the TMA solver computes itself, on the cpu device in Hopper's form and through NVIDIA's compiler."""

from dataclasses import replace

import pytest

from hipfind.kernels.backends.cuda import compile_source
from hipfind.kernels.device import Device, nvidia_target
from hipfind.kernels.resources import read_resources
from hipfind.solvers import steps
from hipfind.solvers.conv.tma.data import ConvTma
from support.solver_checks import assert_right, assert_right_on_random, finder
from support.step_cases import conv, with_gradient_steps, with_random_steps

SOLVER = ConvTma()
PER_IMAGE, GEGLU = {"step": "statistics", "per": "image"}, {"step": "glu", "activation": "gelu"}
AFTER_A_BLOCK = {"direction": "backward_data", "stores": ["residual", "mask", "norm_sums"]}


def aligned_conv(rng):
    axes, groups, transposed = rng.choice([2, 2, 2, 3]), rng.choice([1, 1, 1, 2]), rng.random() < 0.2
    c, k = (rng.choice([8, 24, 48, 64, 80, 144] if groups == 1 else [64]) for _ in range(2))
    taps = [1] * axes if rng.random() < 0.4 else [rng.randint(1, 5 - axes) for _ in range(axes)]
    x = [rng.randint(1, 5), c * groups, *(count + rng.randint(0, 22 // axes) for count in taps)]
    options = {
        "pads": [rng.randint(0, (count - 1) // 2) for count in taps],
        "strides": [rng.choice([1, 1, 1, 2]) for _ in taps],
    }
    w = [c * groups, k, *taps] if transposed else [k * groups, c, *taps]
    layout = ["NHWC", "NDHWC"][axes - 2]
    return conv(x, w, rng.choice(["fp16", "bf16"]), layout, **options, groups=groups, transposed=transposed)


@pytest.mark.parametrize(
    ("kinds", "cases"),
    [
        (SOLVER.steps, 10),
        (steps.STATISTICS, 6),
        (steps.ELEMENT_WISE_LOADS | steps.PADDING, 8),
        (steps.GATED_ACTIVATION | steps.ELEMENT_WISE_STORES, 4),
        (steps.POOLING, 6),
    ],
    ids=["all", "statistics", "loads", "glu", "pooling"],
)
def test_any_config_is_right_with_any_steps(kinds, cases):
    def fused(rng):
        return with_random_steps(rng, aligned_conv(rng), kinds)

    assert_right_on_random(fused, SOLVER, cases, forms=["sm90"], seed=len(kinds))


def test_any_config_is_right_with_any_steps_of_backward_data():
    assert_right_on_random(lambda rng: with_gradient_steps(rng, aligned_conv(rng)), SOLVER, 8, forms=["sm90"])


@pytest.mark.parametrize("alternate", [0, 1])
@pytest.mark.parametrize(
    "fields",
    [{"loads": ["gate"], "stores": ["residual", "statistics"]}, {"loads": ["bias"], "stores": ["bias", GEGLU]}],
)
def test_a_block_that_takes_many_tiles_is_right(fields, alternate):
    problem, device = conv([5, 72, 9, 7], [176, 72, 1, 1], **fields), finder("sm90").device
    config = {"slabs": 2, "alternate": alternate, "columns": 8}
    assert SOLVER.plan(problem, device, config).steps[0].grid[0] * 3 < 5 * 9 * 7 / 8
    assert_right(problem, SOLVER, config, "sm90")


@pytest.mark.parametrize(("image", "taps"), [((1, 1), 1), ((2, 3), 1), ((3, 2), 3)])
def test_a_box_of_many_images_gets_the_gate_of_each(image, taps):
    problem = conv([21, 72, *image], [64, 72, taps, taps], pads=[taps // 2] * 2, loads=["gate"])
    widest = max(SOLVER.configs(problem, finder("sm90").device), key=lambda each: each["columns"])
    assert_right(problem, SOLVER, widest, "sm90")


class InFourBlocks(ConvTma):
    """The cpu device has one compute unit, and so would get one block."""

    def plan(self, problem, device, config):
        return super().plan(problem, replace(device, compute_units=4), config)


@pytest.mark.parametrize("alternate", [0, 1])
@pytest.mark.parametrize(("images", "step"), [(1, PER_IMAGE), (3, {"step": "statistics", "variance": False})])
def test_a_group_gathers_the_statistics_of_all_its_tiles_into_one_part(images, step, alternate):
    problem, device = conv([images, 16, 19, 23], [104, 16, 1, 1], stores=["bias", step]), finder("sm90").device
    config = {"slabs": 1, "alternate": alternate, "columns": 8}
    parts = InFourBlocks().plan(problem, device, config).steps[1].args[3]
    assert parts.value == 4
    assert_right(problem, InFourBlocks(), config, "sm90")


@pytest.mark.parametrize(("alternate", "slabs", "stride"), [(0, 1, 2), (1, 2, 1)])
def test_a_group_gathers_a_norms_sums_over_all_its_tiles(alternate, slabs, stride):
    problem = conv([3, 104, 11, 13], [16, 104, 1, 1], strides=[stride] * 2, **AFTER_A_BLOCK)
    config = {"slabs": slabs, "alternate": alternate, "columns": 8}
    assert InFourBlocks().plan(problem, finder("sm90").device, config).steps[1].args[3].value == 4 * (1 + alternate)
    assert_right(problem, InFourBlocks(), config, "sm90")


@pytest.mark.parametrize(
    "fields",
    [
        AFTER_A_BLOCK,
        {"direction": "backward_data", "stores": [{"step": "norm_sums", "relu": True}]},
        {"stores": ["bias", "residual", PER_IMAGE]},
        {"stores": ["bias", "residual", "statistics"]},
        {"stores": ["bias", GEGLU]},
        {"stores": ["relu", {"step": "max_pool", "window": [3, 3], "strides": [2, 2], "pads": [1, 1]}]},
        {"stores": [{"step": "max_pool", "window": [3, 3], "strides": [1, 1], "pads": [1, 1]}]},
        {"loads": ["batchnorm", "relu"], "stores": ["batchnorm", "relu"]},
        {"loads": ["gate"], "stores": ["batchnorm", "residual"]},
    ],
)
def test_the_largest_tile_builds_for_hopper_without_spills(fields):
    pytest.importorskip("cuda.bindings")
    device = Device(nvidia_target(90), 132, "any", 2**37, 2**25, "", "")
    problem = conv([8, 256, 100, 100], [512, 256, 3, 3], "bf16", pads=[1, 1], **fields)
    config = max(SOLVER.configs(problem, device), key=lambda each: each["slabs"] * each["columns"])
    plan = SOLVER.plan(problem, device, config)
    assert plan.fault(device) is None
    for step in plan.steps:
        code = compile_source(step.program.source(device.target), device.target)
        assert read_resources(code)[step.kernel].scratch_bytes == 0
