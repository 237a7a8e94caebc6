"""The persistent pipelines of conv_igemm and conv_patch: they are right, and join a find without changing the rest."""

import random
from dataclasses import replace

import pytest

from amdcode.isa.choices import LAYERS, NHWC
from hipfind.kernels.device import Device, amd_target, nvidia_target
from hipfind.solvers.common.pipeline import Pipeline
from hipfind.solvers.conv.igemm.solver import ConvIgemm
from hipfind.solvers.conv.patch.solver import ConvPatch
from hipfind.solvers.find import FindOptions, Hint
from hipfind.solvers.find.proposals import fitting
from hipfind.solvers.parse import parse_problem
from support.solver_checks import assert_right, finder
from support.tools import THOROUGH

IGEMM, PATCH = ConvIgemm(), ConvPatch()
FORMS = ("gfx942", "gfx1100", "gfx1201", "sm80")
"""The last is NVIDIA's form without TMA."""


def several_tiles(rng):
    shape = f"-n {rng.randint(2, 3)} -H {rng.randint(15, 24)} -W {rng.choice([16, 19, 22])}"
    channels = f"-c {rng.choice([8, 24, 64, 72])} -k {rng.choice([24, 40, 64, 80])} -g {rng.choice([1, 1, 2])}"
    taps = f"-y {rng.randint(1, 3)} -x {rng.randint(1, 3)} -p {rng.randint(0, 1)} -u {rng.randint(1, 3)}"
    command, layout = rng.choice(["convfp16", "convbfp16", "convfp16", "conv"]), rng.choice([NHWC, NHWC, ""])
    problem = parse_problem(f"{command} {shape} {channels} {taps} {layout} -F {rng.choice([1, 1, 2, 4])}")
    is_fused = problem.direction == "forward" and rng.random() < 0.5
    return replace(problem, scale=True, bias=True, residual=True, activation="silu") if is_fused else problem


def drawn(solver, pipeline, device, rng):
    """A problem and a config whose blocks take several tiles, or share one's depth."""
    for _ in range(20_000):
        if solver.why_inapplicable(problem := several_tiles(rng), device):
            continue
        config = {name: rng.choice(values) for name, values in solver.space(problem, device).items()}
        if solver.accepts(problem, device, config := {**config, "pipeline": int(pipeline)}):
            launch = solver._launch(problem, device, config)
            if launch.tiles > launch.blocks or launch.splits > 1:
                return problem, config
    raise AssertionError(f"{solver.id} took no draw with {pipeline.name}")


def cases():
    """A plain run gives each form one solver for each pipeline."""
    for number, form in enumerate(FORMS):
        for pipeline in (Pipeline.ALL_WAVES_LOAD, Pipeline.LOADING_WAVES):
            for solver in (IGEMM, PATCH) if THOROUGH else [(IGEMM, PATCH)[(number + pipeline) % 2]]:
                yield pytest.param(solver, pipeline, form, id=f"{solver.id}-{pipeline.name}-{form}")
    for form in ("gfx942", "gfx950") if THOROUGH else ("gfx942",):
        yield pytest.param(IGEMM, Pipeline.DIRECT_LOADS, form, id=f"conv_igemm-DIRECT_LOADS-{form}")


@pytest.mark.parametrize(("solver", "pipeline", "form"), list(cases()))
def test_a_persistent_block_is_right_on_all_its_tiles(solver, pipeline, form):
    rng = random.Random(f"{solver.id} {pipeline.name} {form}")
    for _ in range(6 if THOROUGH else 1):
        problem, config = drawn(solver, pipeline, finder(form).device, rng)
        assert_right(problem, solver, config, form)


def described(target):
    return Device(target, 48, "any", 2**37, 2**25, "", "")


@pytest.mark.parametrize(
    ("device", "pipelines"),
    [
        (described(amd_target("gfx1100")), [1, 2]),
        (described(amd_target("gfx942")), [1, 2, 3]),
        (described(nvidia_target(80)), [1, 2]),
    ],
    ids=["RDNA", "CDNA", "Ampere"],
)
def test_a_find_tries_each_pipeline_once_and_never_first(device, pipelines):
    problem = parse_problem(LAYERS["nhwc-bf16"])
    first, *others = IGEMM.shortlist(problem, device)
    persistent = [config for config in others if config.get("pipeline")]
    assert sorted(config["pipeline"] for config in persistent) == pipelines
    assert not first.get("pipeline")
    assert all(IGEMM.estimate_us(problem, device, it) > IGEMM.estimate_us(problem, device, first) for it in persistent)


def test_hopper_tries_loading_waves_with_a_tile_that_fits_no_other_pipeline():
    problem, device = parse_problem(LAYERS["nhwc-c256"]), replace(described(nvidia_target(90)), compute_units=132)
    loaded = [each for each in IGEMM.shortlist(problem, device) if each["pipeline"] == Pipeline.LOADING_WAVES]
    assert any(not IGEMM.accepts(problem, device, {**each, "pipeline": 0}) for each in loaded)


@pytest.mark.parametrize(
    ("layer", "tile_n", "waves_n", "stages"), [("-k 448 -F 1", 224, 2, 4), ("-k 192 -F 4", 192, 1, 6)]
)
def test_wide_tiles_and_deep_pipelines_are_right_on_hopper(layer, tile_n, waves_n, stages):
    tile = {"tile_m": 64, "tile_n": tile_n, "tile_k": 64, "waves": 4 * waves_n, "waves_n": waves_n}
    config = {**tile, "stages": stages, "pipeline": 2, "fill": 0, "repack": 0}
    assert_right(f"convfp16 -n 5 -c 64 -H 10 -W 10 -y 3 -x 3 -p 1 -q 1 {NHWC} {layer}", IGEMM, config, "sm90")


def test_a_config_that_was_stored_without_a_pipeline_still_means_one_tile_for_each_block():
    problem, device = parse_problem(LAYERS["nhwc-bf16"]), described(amd_target("gfx1100"))
    stored = {"tile_m": 128, "tile_n": 128, "tile_k": 32, "stages": 2, "waves": 8, "waves_n": 2, "fill": 0, "repack": 0}
    (proposal,) = fitting(problem, device, [Hint("conv_igemm", stored)], FindOptions())
    assert IGEMM.accepts(problem, device, stored)
    assert proposal.config == {**stored, "pipeline": Pipeline.ONE_TILE}
    assert proposal.plan.steps[0].grid_xyz == (128 * 128 // 128 * 512 // 128, 1, 1)
