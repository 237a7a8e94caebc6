"""The batchnorm solvers: on random shapes, against PyTorch, on data that hurts, and on sizes too large to run."""

import random
from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest

from hipfind.kernels.device import CPU_FORMS
from hipfind.kernels.dtypes import DType
from hipfind.solvers.find import FindOptions, shortlist
from hipfind.solvers.norm.batch import launches
from hipfind.solvers.norm.batch.solvers import SOLVERS
from hipfind.solvers.parse import parse_problem
from support.norm_cases import MI300X, applicable, random_batchnorm, run
from support.solver_checks import assert_right, assert_right_on_random
from support.tools import require

BY_ID = {solver.id: solver for solver in SOLVERS}
DYNAMIC = [solver for solver in SOLVERS if solver.dynamic]
LAYOUTS = ("NCHW", "NHWC")


@pytest.mark.parametrize("solver", DYNAMIC, ids=lambda solver: solver.id)
@pytest.mark.parametrize(
    ("form", "fixed"),
    [
        (CPU_FORMS[0], {"dtype": DType.FP16, "direction": "training"}),
        (CPU_FORMS[1], {"dtype": DType.FP32, "direction": "backward", "given": True}),
        (CPU_FORMS[2], {"dtype": DType.FP64, "direction": "training"}),
        (CPU_FORMS[3], {"dtype": DType.BF16, "direction": "backward", "given": False}),
    ],
    ids=CPU_FORMS,
)
def test_dynamic_solvers_match_the_reference(solver, form, fixed):
    assert_right_on_random(partial(random_batchnorm, **fixed), solver, 12, forms=[form])


def test_dynamic_inference_matches_the_reference():
    inference = partial(random_batchnorm, dtype=DType.BF16, direction="inference", given=True)
    assert_right_on_random(inference, BY_ID["batchnorm_direct_dynamic"], 40)


@pytest.mark.parametrize("method", ["direct", "split", "pipelined"])
def test_static_solvers_match_the_reference(method):
    assert_right_on_random(random_batchnorm, BY_ID[f"batchnorm_{method}_static"], 8)


@pytest.mark.parametrize("lag", [0, 3])
def test_the_pipeline_applies_every_slice_of_every_channel(lag):
    line = "bnormfp16 -n 9 -c 5 -H 31 -W 33 -m 1 -F 1 -s 1 -r 1"
    assert_right(line, BY_ID["batchnorm_pipelined_dynamic"], {"threads": 64, "batches": 1, "lag": lag})


@pytest.mark.parametrize("mode", [0, 1])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_direction_means_what_pytorch_means(layout, mode):
    require(find_spec("torch"), "needs PyTorch")
    import torch

    rng, shape, direct = np.random.default_rng(0), (5, 4, 3, 6), BY_ID["batchnorm_direct_dynamic"]
    training, inference, backward = (
        parse_problem(f"bnorm -n 5 -c 4 -H 3 -W 6 -m {mode} -L {layout} -s 1 -r 1 {flags}")
        for flags in ("-F 1", "-F 2", "-b 1")
    )
    x, dy = rng.normal(2, 3, (2, *shape))
    scale, bias, mean, variance = rng.uniform(0.5, 2, (4, *training.operands["scale"].tensor.lengths))
    given = {"x": x, "scale": scale, "bias": bias, "epsilon": 0.01}
    ours = run(training, direct, **given, running_mean=mean, running_variance=variance, average_factor=0.3)
    saved = {name: ours[name] for name in ("saved_mean", "saved_inv_variance")}
    ours |= run(backward, direct, x=x, dy=dy, scale=scale, **saved)
    ours["inferred"] = run(inference, direct, **given, mean=mean, variance=variance)["y"]

    tx = torch.tensor(x if mode else x.reshape(5, -1), requires_grad=True)
    weights = [torch.tensor(each.ravel(), requires_grad=True) for each in (scale, bias)]
    running = [torch.tensor(each.ravel()) for each in (mean, variance)]
    theirs = {"inferred": torch.nn.functional.batch_norm(tx, *running, *weights, eps=0.01).detach()}
    y = torch.nn.functional.batch_norm(tx, *running, *weights, training=True, momentum=0.3, eps=0.01)
    y.backward(torch.tensor(dy).view(y.shape))
    theirs |= {"y": y.detach(), "running_mean": running[0], "running_variance": running[1]}
    theirs |= {"dx": tx.grad, "dscale": weights[0].grad, "dbias": weights[1].grad}
    for name, values in theirs.items():
        np.testing.assert_allclose(ours[name].ravel(), values.ravel(), rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(("layout", "activation"), [("NCHW", "relu"), ("NHWC", "silu")])
def test_a_residual_and_an_activation_mean_what_pytorch_means(layout, activation):
    require(find_spec("torch"), "needs PyTorch")
    import torch

    rng, direct = np.random.default_rng(0), BY_ID["batchnorm_direct_dynamic"]
    x = {"lengths": [5, 4, 3, 6], "dtype": "fp32", "layout": layout}
    fields = {"operation": "batchnorm", "x": x, "residual": True, "activation": activation, "running": False}
    training, backward = (parse_problem(fields | {"direction": name}) for name in ("training", "backward"))
    x, residual, dy = rng.normal(0, 2, (3, 5, 4, 3, 6))
    given = {"x": x, "residual": residual, "scale": rng.uniform(0.5, 2, 4), "bias": rng.normal(size=4)}
    ours = run(training, direct, **given)
    ours |= run(backward, direct, **given, dy=dy, **{name: ours[name] for name in ours if "saved" in name})

    leaves = {name: torch.tensor(values, requires_grad=True) for name, values in given.items()}
    normed = torch.nn.functional.batch_norm(leaves["x"], None, None, leaves["scale"], leaves["bias"], training=True)
    y = getattr(torch.nn.functional, activation)(normed + leaves["residual"])
    y.backward(torch.tensor(dy))
    for name, values in ({"y": y.detach()} | {f"d{name}": leaf.grad for name, leaf in leaves.items()}).items():
        np.testing.assert_allclose(ours[name], values, rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_variance_is_sound_far_from_zero_after_an_outlier_and_on_a_constant(layout):
    problem = parse_problem(f"bnorm -n 6 -c 4 -H 57 -W 58 -m 1 -F 1 -s 1 -L {layout}")
    x = np.random.default_rng(0).normal(1000, 1, problem.x.lengths).astype(np.float32)
    x[0, 1, 0, 0], x[:, 2] = 0, 1000.1
    exact = x.astype(float)
    for solver in applicable(DYNAMIC, problem):
        found = run(problem, solver, x=x)
        np.testing.assert_allclose(found["saved_mean"], exact.mean((0, 2, 3)), rtol=3e-7, err_msg=solver.id)
        inverse = (exact.var((0, 2, 3)) + 1e-5) ** -0.5
        np.testing.assert_allclose(found["saved_inv_variance"], inverse, rtol=5e-5, err_msg=solver.id)
        assert (found["y"][:, 2] == 1).all(), solver.id


def test_two_million_elements_a_channel_pass_verification():
    line = "bnorm -n 1 -c 2 -D 128 -H 128 -W 128 -m 1 --forw 1 -r 1"
    for solver in DYNAMIC:
        assert assert_right(line, solver).max_error < 1e-5


def test_a_nan_stays_in_its_own_channel():
    problem = parse_problem("bnormfp16 -n 3 -c 3 -H 5 -W 7 -m 1 -F 1 -s 1 -r 1")
    x = np.random.default_rng(0).normal(size=problem.x.lengths)
    x[:, 1, 0, 0] = x[:, 1, -1, -1] = np.nan
    for solver in DYNAMIC:
        y = run(problem, solver, x=x)["y"]
        assert np.isnan(y[:, 1]).all() and np.isfinite(y[:, ::2]).all(), solver.id


@pytest.mark.parametrize("flags", ["-F 1 -L NCHW", "-F 2 -r 1 -L NCHW", "-b 1 -s 1 -L NHWC", "-F 1 -m 0"])
def test_a_tensor_past_32_bits_gets_64_bit_indices_and_a_solver_without_workspace(flags):
    problem = parse_problem(f"bnormfp16 -n 8 -c 64 -H 4096 -W 4096 -m 1 {flags}")
    candidates, _ = shortlist(problem, MI300X, FindOptions(dynamic_only=True))
    assert any(each.plan.workspace_bytes == 0 for each in candidates)
    assert all("#define INDEX hf::i64\n" in each.plan.steps[-1].program.params.defines for each in candidates)


def test_the_kernels_for_huge_tensors_are_right_on_small_ones(monkeypatch):
    monkeypatch.setattr(launches, "index_type", lambda *counts: DType.INT64)
    monkeypatch.setattr("hipfind.solvers.common.shape._MOST_BLOCKS_ALONG_X", 3)
    for solver in DYNAMIC:
        assert_right_on_random(
            partial(random_batchnorm, dtype=DType.FP32, direction="training"), solver, 8, CPU_FORMS[:1]
        )
    assert_right("bnorm -n 8 -c 9 -H 21 -W 23 -m 1 -F 2 -r 1", BY_ID["batchnorm_direct_dynamic"])


@pytest.mark.parametrize("direction", ["inference", "training", "backward"])
def test_any_shape_and_strides_use_the_same_dynamic_program_and_need_no_workspace(direction):
    rng, programs = random.Random(0), set()
    for _ in range(100):
        problem = random_batchnorm(rng, dtype=DType.FP16, direction=direction, given=True)
        candidates, _ = shortlist(problem, MI300X, FindOptions(dynamic_only=True))
        assert any(each.plan.workspace_bytes == 0 for each in candidates)
        programs |= {step.program for each in candidates for step in each.plan.steps}
    assert len(programs) == 1


@pytest.mark.parametrize("direction", ["-F 2 -r 1", "-F 1", "-b 1 -s 1"])
@pytest.mark.parametrize("shape", ["-c 64 -H 57 -W 57", "-c 2048 -H 7 -W 7", "-c 2051 -H 7 -W 7 -L NHWC"])
def test_odd_sizes_are_read_in_whole_vectors(shape, direction):
    problem = parse_problem(f"bnormfp16 -n 64 -m 1 {shape} {direction}")
    candidates, _ = shortlist(problem, MI300X, FindOptions(dynamic_only=True))
    assert any(each.plan.alignment_bytes == 16 for each in candidates)
