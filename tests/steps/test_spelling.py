"""How steps are spelt, and which lists are refused."""

import random
from dataclasses import replace

import pytest

from hipfind.solvers.families.family import Family
from hipfind.solvers.operations import driver_command, miopen_key
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.problem import ProblemError
from hipfind.solvers.steps import Activate, Bias, Glu, MaxPool, Pad, Residual, Scale, Statistics
from support.conv_shapes import random_conv
from support.step_cases import conv, with_random_steps

X, W = [2, 8, 9, 9], [6, 8, 3, 3]
POOL = {"step": "max_pool", "window": [3, 3], "strides": [2, 2], "pads": [1, 1]}


def test_any_steps_survive_both_spellings():
    rng = random.Random(0)
    for _ in range(150):
        problem = with_random_steps(rng, random_conv(rng))
        assert parse_problem(problem.network_config) == problem == parse_problem(problem.to_json())
        assert miopen_key(problem) is None
        assert (line := driver_command(problem)) is None or parse_problem(line) == problem


def test_the_short_fields_and_the_list_spell_one_problem_with_one_network_config():
    short = conv(X, W, scale=True, bias=True, residual=True, activation="relu", bias_type="fp16")
    assert short == conv(X, W, stores=["scale", {"step": "bias", "dtype": "fp16"}, "residual", "relu"])
    assert short.network_config.endswith("-groups:1-scale:1-bias:1-residual:1-activation:relu-bias_type:fp16")
    assert replace(short, bias=False, bias_type="fp32").stores == (Scale(), Residual(), Activate("relu"))
    assert conv(X, W, "fp32", bias=True, math="tf32").network_config.endswith("-groups:1-bias:1-math:tf32")


def test_another_order_is_another_problem():
    problem = conv(X, W, stores=["bias", "relu", "residual"])
    assert problem.stores == (Bias(), Activate("relu"), Residual())
    assert problem.network_config.endswith("-groups:1-stores:bias,relu,residual")
    assert (problem.bias, problem.residual, problem.activation, problem.scale) == (True, True, "relu", False)


def test_each_step_adds_its_operands_and_scalars():
    problem = conv(X, W, loads=["gate", "leaky_relu"], stores=["batchnorm", {"step": "statistics", "per": "image"}])
    forms = {name: (tensor.lengths, access) for name, (tensor, access) in list(problem.operands.items())[3:]}
    vectors = dict.fromkeys(("norm_scale", "norm_bias", "norm_mean", "norm_variance"), ((6,), "in"))
    assert forms == {"x_gate": ((2, 8), "in"), **vectors, "mean": ((2, 6), "out"), "variance": ((2, 6), "out")}
    assert problem.scalars == {"x_slope": 0.01, "epsilon": 1e-5}


def test_the_bare_problem_has_the_same_sums():
    problem = conv(X, W, loads=[{"step": "pad", "before": [2, 0], "after": [0, 1]}], stores=[POOL])
    assert problem.y.lengths == (2, 6, 5, 4)
    assert problem.bare == conv([2, 8, 11, 10], W)
    assert Family.of(problem).at((3, 8, 20, 30)).y.lengths == (3, 6, 10, 15)


def test_steps_on_one_axis_get_a_height():
    problem = conv([2, 8, 9], [6, 8, 3], layout="NCW", loads=[{"step": "pad", "before": [2], "after": [0]}])
    assert (problem.loads, problem.y.lengths) == ((Pad((0, 2), (0, 0)),), (2, 6, 1, 9))


def test_titles_are_plain_words():
    titled = (Activate("leaky_relu"), Statistics("image"), Glu("silu"), MaxPool((2, 2), (2, 2), (0, 0)))
    assert [step.title for step in titled] == [
        "leaky relu",
        "statistics per image",
        "glu activation silu",
        "max pool window 2x2 strides 2x2 pads 0x0",
    ]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"stores": ["swish"]}, "a step is one of"),
        ({"stores": [{"step": ["bias"]}]}, "a step is one of"),
        ({"stores": "bias"}, "stores"),
        ({"stores": [{"step": "relu", "slope": 1}]}, "no options"),
        ({"stores": [{"step": "bias", "type": "fp16"}]}, "in the step bias, type"),
        ({"stores": ["glu"]}, "activation"),
        ({"stores": ["gate"]}, "belongs in loads"),
        ({"stores": ["relu", "silu"]}, "only one"),
        ({"stores": ["statistics", "relu"]}, "must be the last"),
        ({"stores": ["batchnorm", "bias"]}, "directly before"),
        ({"stores": ["residual", POOL]}, "cannot come before"),
        ({"stores": [POOL | {"pads": [2, 2]}]}, "twice its pads"),
        ({"stores": [{"step": "scale", "dtype": "bf16"}]}, "fp32 or the type of y"),
        ({"stores": ["statistics"], "bias": True}, "not by both"),
        ({"loads": [{"step": "pad", "before": [1], "after": [0, -1]}]}, "before of the step pad must be 2 numbers"),
        ({"loads": ["relu"], "direction": "backward_data"}, "belong to forward"),
        ({"stores": ["mask"]}, "belongs to a convolution's backward_data"),
        ({"stores": ["mask", "residual"], "direction": "backward_data"}, "in the order residual, mask, norm_sums"),
        ({"stores": [{"step": "mask", "activation": "silu"}], "direction": "backward_data"}, "activation"),
        ({"residual": True, "direction": "backward_weights"}, "not to backward_weights"),
    ],
)
def test_a_wrong_list_is_refused_with_its_cause(fields, cause):
    with pytest.raises(ProblemError, match=cause):
        conv(X, W, **fields)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("bias,,relu", "a step is one of"), ("bias.size=3", "unknown or repeated"), ("glu", "lacks activation")],
)
def test_a_wrong_network_config_is_refused_with_its_cause(text, cause):
    with pytest.raises(ProblemError, match=cause):
        parse_problem(f"{conv(X, W).network_config}-stores:{text}")


def test_a_linear_layer_refuses_the_steps_that_need_images():
    with pytest.raises(ProblemError, match="works on images"):
        parse_problem("linear-forward-x:4x8:fp16-w:8x8:fp16-y:4x8:fp16-stores:statistics")
