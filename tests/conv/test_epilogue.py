"""Fused convolutions: every solver's epilogue, the wrapper for solvers that have none, and constant weights."""

import random
from dataclasses import replace

import numpy as np
import pytest

from hipfind.client import Invoker, TensorError
from hipfind.solvers.common import activation_reference
from hipfind.solvers.common.activation import ACTIVATIONS
from hipfind.solvers.common.baseline import activate
from hipfind.solvers.conv.naive import ConvNaive
from hipfind.solvers.conv.solvers import SOLVERS
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.problem import ProblemError
from hipfind.solvers.registry import registered, solvers_for
from hipfind.solvers.steps.then_epilogue import ThenEpilogue
from support.conv_shapes import random_conv, small_filter_in_fp32, with_random_epilogue
from support.norm_cases import run
from support.solver_checks import assert_right, assert_right_on_random, finder

BY_ID = {solver.id: solver for solver in SOLVERS}
NHWC = "--in_layout NHWC --fil_layout NHWC --out_layout NHWC"
EVERY_STEP = {"scale": True, "bias": True, "residual": True, "activation": "gelu"}


class BarePlugIn(ConvNaive):
    id = "bare_plug_in"
    takes_fused = False

    def plan(self, problem, device, config):
        assert not problem.is_fused
        return replace(super().plan(problem, device, config), alignment_bytes=16)


def any_fused(rng):
    return with_random_epilogue(rng, random_conv(rng, usual=rng.random() < 0.7))


@pytest.mark.parametrize(
    ("solver", "cases"),
    [("conv_igemm", 6), ("conv_igemm_dynamic", 2), ("conv_igemm_transposed", 1), ("conv_patch", 5), ("conv_direct", 5)],
)
def test_any_config_is_right_with_any_epilogue(solver, cases):
    assert_right_on_random(any_fused, BY_ID[solver], cases)


def test_winograd_applies_the_epilogue_as_it_transforms_back():
    assert_right_on_random(lambda rng: with_random_epilogue(rng, small_filter_in_fp32(rng)), BY_ID["conv_winograd"], 2)


@pytest.mark.parametrize("layout", ["", NHWC], ids=["NCHW", "NHWC"])
def test_a_split_depth_gets_the_epilogue_once(layout):
    problem = replace(parse_problem(f"convfp16 -n 1 -c 128 -H 4 -W 4 -k 48 -y 3 -x 3 -g 2 {layout} -F 1"), **EVERY_STEP)
    solver = BY_ID["conv_igemm"]
    config = next(config for config in solver.configs(problem, finder().device) if config["fill"])
    assert assert_right(problem, solver, config).workspace_bytes > 0


@pytest.mark.parametrize("solver", ["conv_igemm", "conv_patch", "conv_direct"])
def test_a_strided_transposed_convolution_takes_the_epilogue(solver):
    line = "convfp16 -n 2 -c 8 -H 5 -W 6 -k 24 -y 4 -x 4 -p 1 -q 1 -u 2 -v 2 -g 2 -m trans -F 1"
    assert_right(replace(parse_problem(line), **EVERY_STEP), BY_ID[solver])


@pytest.mark.parametrize("solver", ["conv_igemm", "conv_patch", "conv_direct", "conv_naive"])
def test_the_result_is_rounded_once(solver):
    """The sum 2049 is no fp16 number, so a sum that is rounded before the bias is added gives 0."""
    problem = replace(parse_problem(f"convfp16 -n 1 -c 8 -H 3 -W 3 -k 8 -y 3 -x 3 {NHWC} -F 1"), bias=True)
    x = np.zeros((1, 8, 3, 3))
    x[0, 0, 0, :2] = 2048, 1
    assert (run(problem, BY_ID[solver], x=x, bias=-2048)["y"] == 1).all()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_is_right_in_fp32(activation):
    bare = parse_problem("conv -n 2 -c 24 -H 9 -W 9 -k 8 -y 3 -x 3 -F 1")
    assert_right(replace(bare, bias=True, activation=activation), BY_ID["conv_naive"])


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_references_activations_and_derivatives_are_pytorchs(activation):
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    points = np.concatenate([np.linspace(-9, 9, 73), [-700.0, 700.0, 1e-9]])
    x = torch.tensor(points, requires_grad=True)
    y = activate(activation, x, 0.2)
    (slopes,) = torch.autograd.grad(y.sum(), x)
    assert activation_reference.value(activation, points, 0.2) == pytest.approx(y.detach().numpy(), abs=1e-12)
    assert activation_reference.derivative(activation, points, 0.2) == pytest.approx(slopes.numpy(), abs=1e-12)


def test_a_plug_in_without_an_epilogue_serves_fused_problems_through_the_wrapper():
    fused, device = any_fused(random.Random(0)), finder().device
    with registered(BarePlugIn()):
        reasons = {solver.id: solver.why_inapplicable(fused, device) for solver in solvers_for(fused)}
    assert "fused" in reasons["bare_plug_in"]
    assert reasons["bare_plug_in_then_epilogue"] is None
    assert_right_on_random(any_fused, ThenEpilogue(BarePlugIn()), 4)


@pytest.mark.parametrize(
    ("line", "solver", "prepared"),
    [
        (f"convfp16 -n 1 -c 32 -H 9 -W 9 -k 32 -y 3 -x 3 {NHWC} -F 1", "conv_patch", ["pack_weights"]),
        ("conv -n 1 -c 32 -H 9 -W 9 -k 32 -y 3 -x 3 -F 1", "conv_winograd", ["transform"]),
        ("convfp16 -n 1 -c 32 -H 9 -W 9 -k 32 -y 3 -x 3 -F 1", "conv_igemm_transposed", ["transpose"]),
        ("convfp16 -n 1 -c 32 -H 9 -W 9 -k 32 -y 3 -x 3 -F 4", "conv_igemm_transposed", None),
    ],
)
def test_only_the_launches_that_read_just_the_weights_can_be_done_once(line, solver, prepared):
    problem, device, solver = parse_problem(line), finder().device, BY_ID[solver]
    invoker = solver.plan(problem, device, solver.shortlist(problem, device)[0]).invoker(problem, device)
    assert [launch.kernel for launch in invoker.launches if launch.prepares] == (prepared or [])
    assert invoker.prepared_from == (["w"] if prepared else [])


def test_prepared_weights_give_the_same_bits_and_are_not_read_again():
    problem, solver = parse_problem(f"convfp16 -n 1 -c 32 -H 9 -W 9 -k 32 -y 3 -x 3 {NHWC} -F 1"), BY_ID["conv_patch"]
    rng, device = np.random.default_rng(0), finder().device
    tensors = run(problem, solver, x=rng.normal(size=problem.x.lengths), w=rng.normal(size=problem.w.lengths))
    plan = solver.plan(problem, device, solver.shortlist(problem, device)[0])
    layer = Invoker(plan.invoker(problem, device), finder().build(plan).__getitem__).prepare(w=tensors["w"])
    tensors["w"][...] = 0
    layer(x=tensors["x"], y=(y := np.zeros_like(tensors["y"])))
    assert y.any() and (y == tensors["y"]).all()


def test_a_residual_of_the_wrong_shape_is_refused_by_name():
    problem, solver = replace(parse_problem("conv -n 1 -c 4 -H 5 -W 5 -k 4 -F 1"), residual=True), BY_ID["conv_naive"]
    tensors, device = run(problem, solver), finder().device
    plan = solver.plan(problem, device, solver.shortlist(problem, device)[0])
    with pytest.raises(TensorError, match="residual"):
        Invoker(plan.invoker(problem, device), finder().build(plan).__getitem__)(**tensors | {"residual": tensors["x"]})


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"activation": "swish"}, "activation"), ({"direction": "backward_data", "bias": True}, "belong to forward")],
)
def test_a_wrong_epilogue_is_refused_by_name(fields, cause):
    given = parse_problem("conv -n 1 -c 4 -H 5 -W 5 -k 4 -y 3 -x 3 -F 1").to_json()
    with pytest.raises(ProblemError, match=cause):
        parse_problem(given | fields)
