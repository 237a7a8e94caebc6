"""A planted fault in each load step and store step, which verification must catch with no rival to compare it with."""

import pytest

from hipfind.solvers.find.trial import Outcome
from hipfind.solvers.registry import solver_for
from support.solver_checks import finder, with_source_changed
from support.step_cases import conv

PAD = {"step": "pad", "before": [1, 0], "after": [0, 2]}
POOL = {"step": "max_pool", "window": [3, 3], "strides": [2, 2], "pads": [1, 1]}
GLU = {"step": "glu", "activation": "gelu"}
MEAN = {"step": "statistics", "per": "image", "variance": False}
AROUND = "conv_igemm_dynamic_then_epilogue"
UNPADDED = "conv_winograd_then_epilogue"
"""Its solver cannot pad, so the launch before it does."""
MASK = {"direction": "backward_data", "stores": ["residual", "mask"]}
SUMS = {"direction": "backward_data", "stores": [{"step": "norm_sums", "relu": True}]}

FAULTS = {
    "epsilon is ignored": ("conv_naive", {"stores": ["batchnorm"]}, "+ norm.epsilon", "+ 1e-5f"),
    "the bias is not folded": ("conv_naive", {"stores": ["bias", "batchnorm"]}, "(biases[e] - means", "(-means"),
    "the factor is ignored": ("conv_naive", {"stores": ["factor"]}, "value * factor", "value"),
    "the scale comes before the bias": (
        "conv_naive",
        {"stores": ["bias", "scale"]},
        "return value * channel_scale;",
        "return (value - channel_bias) * channel_scale + channel_bias;",
    ),
    "the residual is activated": (
        "conv_naive",
        {"stores": ["relu", "residual"]},
        "return value + other;",
        "return hf::max_or_nan(value + other, 0);",
    ),
    "a gradient is not added": (
        "conv_naive",
        {"direction": "backward_data", "residual": True},
        "value + other",
        "value",
    ),
    "a load step ignores its slope": ("conv_naive", {"loads": ["leaky_relu"]}, "(value, slope)", "(value, 0.01f)"),
    "all images get one gate": (AROUND, {"loads": ["gate"]}, "(place.at[0] * shape.source", "(0 * shape.source"),
    "a box gets its first image's gate": ("conv_boxes", {"loads": ["gate"]}, "= image - first_image", "= 0"),
    "the padding is on the wrong side": (UNPADDED, {"loads": ["relu", PAD]}, "-= shape.before[axis - 2]", "-= 0"),
    "the padding gets the bias": ("conv_boxes", {"loads": ["bias"]}, "READS_PADDING && at > last", "false"),
    "the halves are swapped": ("conv_boxes", {"stores": [GLU]}, "GLU_GATE_FIRST ?", "!GLU_GATE_FIRST ?"),
    "the pooling starts at zero": (AROUND, {"stores": [POOL]}, "= -hf::infinity()", "= 0"),
    "the pooling drops a NaN": (AROUND, {"stores": [POOL]}, "hf::max_or_nan(run", "fmaxf(run"),
    "the variance is unbiased": (AROUND, {"stores": ["statistics"]}, "squares) / count", "squares) / (count - 1)"),
    "the variance comes from plain squares": (
        "conv_naive",
        {"stores": ["bias", "statistics"]},
        "own[c].pivot(runs[0][c]);",
        "own[c].count == 0 ? 0 : own[c].first;",
    ),
    "the mean takes in a tile's overhang": ("conv_boxes", {"stores": [MEAN]}, "::below(BOX_ROWS)", "::below(64)"),
    "a mask multiplies an infinity": ("conv_naive", MASK, "off ? 0 : dy *", "!off * dy *"),
    "a mask is on at zero": ("conv_naive", MASK, "Kind == Relu ? x <= 0", "Kind == Relu ? x < 0"),
    "a mask is off at a NaN": ("conv_naive", MASK, "Kind == Relu ? x <= 0", "Kind == Relu ? !(x > 0)"),
    "a mask reads the residual": ("conv_boxes", MASK, "inputs[WITH_RESIDUAL])", "inputs[0])"),
    "a norm's sums are not centred": (AROUND, SUMS, "+= gradient * centred", "+= gradient * input"),
    "a norm's sums ignore its bias": ("conv_naive", SUMS, "centred * scale + bias <= 0", "centred * scale <= 0"),
    "a norm's sums take in a tile's overhang": ("conv_boxes", SUMS, "own.has(2 * eighth + i % 2)", "true"),
}


@pytest.mark.parametrize(("solver", "fields", "right", "wrong"), FAULTS.values(), ids=FAULTS)
def test_a_fault_in_a_step_is_caught(solver, fields, right, wrong, tmp_path):
    dtype = "fp32" if solver in ("conv_naive", UNPADDED) else "bf16"
    problem = conv([3, 16, 5, 7], [16, 16, 3, 3], dtype, pads=[1, 1], **fields)
    solver = solver_for(problem, solver)
    assert finder("sm90").check(problem, solver).ok
    trial = finder("sm90").check(problem, with_source_changed(solver, right, wrong, tmp_path, "sm90"))
    assert trial.outcome == Outcome.WRONG_RESULT, trial.message
