"""The direct solvers, for few channels per group."""

from dataclasses import replace

import pytest

from hipfind.kernels.device import Device, amd_target, nvidia_target
from hipfind.kernels.tensor import Tensor, channels_last
from hipfind.solvers.conv.direct.solver import ConvDirect, ConvDirectWeights
from hipfind.solvers.conv.problem import DIRECTIONS, SUPPORTED_TYPES, ConvProblem, output_lengths
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.steps import Residual, Statistics
from support.solver_checks import assert_right, assert_right_on_random, finder

NHWC = "--in_layout NHWC --fil_layout NHWC --out_layout NHWC"
GPUS = [
    Device(target, 100, "any", 2**37, 2**25, "", "")
    for target in (amd_target("gfx942"), amd_target("gfx1100"), nvidia_target(90))
]


def solver_for(problem):
    return ConvDirectWeights() if problem.direction == "backward_weights" else ConvDirect()


def random_grouped(rng):
    """Few channels per group, in images large enough for several blocks. Now and then the layouts differ."""
    axes = rng.choice((2, 2, 2, 3))
    depthwise = (rng.choice((5, 8, 24, 40)), 1, 1)
    few = (rng.choice((1, 2, 6)), rng.randint(1, 4), rng.randint(1, 4))
    groups, c, k = rng.choice((depthwise, depthwise, (4, 1, rng.randint(2, 4)), few))
    taps = rng.choice(((3,) * axes, tuple(rng.choice((1, 2, 3, 5, 7)) for _ in range(axes))))
    strides = rng.choice(((1,) * axes, (2,) * axes, tuple(rng.randint(1, 3) for _ in range(axes))))
    dilations = tuple(rng.choice((1, 1, 1, 2, 3)) for _ in range(axes))
    reaches = [dilation * (f - 1) + 1 for f, dilation in zip(taps, dilations, strict=True)]
    pads = tuple(rng.choice((reach // 2, rng.randint(0, reach))) for reach in reaches)
    usual = ((1, 2, 5), (1, 7, 8, 14, 23), (1, 7, 14, 16, 28, 57, 64))[-axes:]
    sizes = [max(reach - 2 * pad, rng.choice(each)) for reach, pad, each in zip(reaches, pads, usual, strict=True)]

    x, w = (rng.randint(1, 3), groups * c, *sizes), (groups * k, c, *taps)
    y = output_lengths(x, w, pads, strides, dilations, groups, False)
    both = (None, channels_last(axes + 2))
    layouts = rng.choices(both, k=3) if rng.random() < 0.2 else [rng.choice(both)] * 3
    dtype = rng.choice(SUPPORTED_TYPES)
    tensors = [Tensor.packed(lengths, dtype, layout) for lengths, layout in zip((x, w, y), layouts, strict=True)]
    return ConvProblem(rng.choice(DIRECTIONS), *tensors, pads, strides, dilations, groups)


@pytest.mark.parametrize(("solver", "cases"), [(ConvDirect(), 32), (ConvDirectWeights(), 20)])
def test_any_config_is_right_on_random_problems(solver, cases):
    assert_right_on_random(random_grouped, solver, cases)


@pytest.mark.parametrize(
    "line",
    [
        "convfp16 -n 2 -c 3 -H 14 -W 20 -k 3 -y 31 -x 31 -p 15 -q 15 -g 3 -F 1",
        f"convbfp16 -n 2 -c 8 -H 14 -W 20 -k 8 -y 13 -x 11 -p 6 -q 5 -g 8 {NHWC} -F 4",
        "convfp16 -n 2 -c 3 -H 1 -W 5001 -k 3 -y 1 -x 31 -q 15 -g 3 -F 2",
        "conv -n 2 -c 4 -H 33 -W 35 -k 4 -y 3 -x 3 -p 18 -q 18 -l 18 -j 18 -g 4 -F 1",
        "convfp16 -n 2 -c 6 -H 9 -W 12 -k 6 -y 4 -x 4 -p 1 -q 1 -u 2 -v 2 -g 6 -m trans -F 1",
        "conv -n 1 -c 3 -H 30 -W 32 -k 16 -y 7 -x 7 -p 3 -q 3 -u 2 -v 2 -F 1",
    ],
    ids=["filter past the image", "rolled weight gradient", "1D", "wide dilation", "transposed", "stem"],
)
def test_unusual_filters_are_right(line):
    problem = parse_problem(line)
    assert_right(problem, solver_for(problem), form="sm90")


@pytest.mark.parametrize("form", ["sm90", "gfx942"])
@pytest.mark.parametrize(
    ("options", "stores"),
    [
        ("-u 1 -v 1 -F 1", (Residual(), Statistics())),
        ("-u 2 -v 2 -F 1", (Statistics("image", variance=False),)),
        ("-u 2 -v 2 -F 2", ()),
    ],
)
def test_a_block_is_right_over_many_boxes_and_a_thread_over_many_tiles(options, stores, form):
    bare = parse_problem(f"convbfp16 -n 9 -c 40 -H 45 -W 38 -k 40 -y 3 -x 3 -p 1 -q 1 -g 40 {NHWC} {options}")
    problem, device = replace(bare, stores=stores), finder(form).device
    tile = {"rows": 2, "columns": 2, "channels": 2, "threads": 64, "run_bytes": 32, "staged": 0}
    plans = [ConvDirect().plan(problem, device, {**tile, "walk": 2, "stages": stages}) for stages in (1, 2)]
    boxes, blocks = (plan.steps[0].grid[0] for plan in plans)
    assert boxes > 2 * blocks
    assert_right(problem, ConvDirect(), {**tile, "walk": 2, "stages": 2}, form=form)


def test_a_config_without_a_walk_or_stages_has_one_of_each():
    problem = parse_problem(f"convbfp16 -n 64 -c 96 -H 56 -W 56 -k 96 -y 3 -x 3 -p 1 -q 1 -g 96 {NHWC} -F 1")
    solver, device = ConvDirect(), GPUS[-1]
    config = solver.shortlist(problem, device)[0]
    stored = {name: value for name, value in config.items() if name not in ("walk", "stages")}
    assert solver.accepts(problem, device, stored)
    assert solver.estimate_us(problem, device, stored) == solver.estimate_us(problem, device, config)


def test_a_weight_gradient_is_right_with_and_without_a_workspace():
    problem = parse_problem("convfp16 -n 40 -c 2 -H 24 -W 24 -k 2 -y 3 -x 3 -p 1 -q 1 -g 2 -F 4")
    solver = ConvDirectWeights()
    config = solver.shortlist(problem, finder().device)[0]
    whole, split = (assert_right(problem, solver, {**config, "quarter_fills": fills}) for fills in (0, 8))
    assert whole.workspace_bytes == 0 < split.workspace_bytes
    assert whole.deterministic and split.deterministic


@pytest.mark.parametrize("device", GPUS, ids=lambda device: device.target.arch)
@pytest.mark.parametrize("layout", ["", NHWC], ids=["NCHW", "NHWC"])
@pytest.mark.parametrize(("batch", "index"), [(7, "hf::i32"), (9, "hf::i64")])
def test_indices_are_wide_only_past_2_to_the_31(device, layout, batch, index):
    for direction in (1, 4):
        problem = parse_problem(
            f"convfp16 -n {batch} -c 256 -H 1024 -W 1024 -k 256 -y 3 -x 3 -g 256 {layout} -F {direction}"
        )
        solver = solver_for(problem)
        plan = solver.plan(problem, device, solver.shortlist(problem, device)[0])
        assert plan.fault(device) is None
        assert f"#define INDEX {index}\n" in plan.steps[0].program.params.defines


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("conv -n 1 -c 64 -H 8 -W 8 -k 64 -y 3 -x 3 -F 1", "channels"),
        ("conv -n 1 -c 4 -H 1 -W 900 -k 4 -y 1 -x 400 -g 4 -F 1", "wider"),
        ("conv -n 1 -c 4 -H 900 -W 900 -k 4 -y 3 -x 3 -l 400 -j 400 -g 4 -F 1", "window"),
    ],
)
def test_what_does_not_fit_is_rejected_with_the_reason(line, reason):
    assert reason in ConvDirect().reject(parse_problem(line), GPUS[0])
