"""Problems of every operation that differ from one another in one field each."""

from hipfind.solvers.parse import parse_problem


def _x(*lengths, dtype="fp32", **more):
    return {"lengths": list(lengths), "dtype": dtype, **more}


_IMAGE, _HALVES = _x(2, 4, 8, 8), _x(2, 4, 8, 8, dtype="fp16")
_GAPPED = _x(2, 4, 8, 8, strides=[512, 128, 16, 1])
_FAMILIES = [
    (
        {"operation": "conv", "x": _IMAGE, "w": _x(4, 4, 3, 3)},
        *({name: True} for name in ("scale", "bias", "residual", "transposed")),
        *({"activation": name} for name in ("relu", "relu6", "leaky_relu")),
        *({"direction": name} for name in ("backward_data", "backward_weights")),
        *({name: [2, 2]} for name in ("pads", "strides", "dilations")),
        {"strides": [2, 1]},
        {"math": "tf32"},
        {"x": _GAPPED},
        {"w": _x(4, 4, 3, 3, layout="NHWC")},
        {"y": _x(2, 4, 6, 6, layout="NHWC")},
        {"y": _x(2, 4, 6, 6, dtype="fp16")},
        {"x_cast": "fp8"},
        *({"transposed": True, "strides": [2, 2], "y": _x(2, 4, size, size)} for size in (17, 18)),
    ),
    (
        {"operation": "conv", "x": _IMAGE, "w": _x(4, 4, 3, 3), "stores": ["batchnorm", "hardswish"]},
        {"stores": ["hardswish", "batchnorm"]},
        {"stores": [], "loads": ["batchnorm", "hardswish"]},
        *({"stores": ["gelu", {"step": "statistics", "per": per}]} for per in ("channel", "image")),
        {"stores": [{"step": "glu", "activation": "gelu_tanh"}]},
        {"stores": ["gelu", {"step": "statistics", "variance": False}]},
    ),
    ({"operation": "conv", "x": _HALVES, "w": _x(4, 4, 1, 1, dtype="fp16"), "bias": True}, {"bias_type": "fp16"}),
    (
        {"operation": "linear", "x": _IMAGE, "w": _x(6, 8)},
        {"bias": True, "activation": "gelu"},
        {"w": _x(6, 8, strides=[1, 6])},
        {"x": _x(64, 8)},
        {"direction": "backward_weights"},
    ),
    (
        {"operation": "pooling", "x": _IMAGE, "window": [3, 3]},
        *({"mode": name} for name in ("avg", "avg_in", "avg_padded")),
        *({"index_type": name} for name in ("uint8", "uint16")),
        {"index_type": "uint8", "index_mode": "image"},
        {"pad_mode": "same"},
        {"direction": "backward"},
    ),
    (
        {"operation": "pooling", "x": _IMAGE, "y": _x(2, 4, 3, 3), "adaptive": True},
        {"mode": "avg"},
    ),
    (
        {"operation": "batchnorm", "direction": "training", "x": _HALVES, "saved": False, "running": False},
        *({name: True} for name in ("saved", "running", "residual")),
        *({"direction": name} for name in ("inference", "backward")),
        {"saved": True, "running": True},
        {"running": True, "running_type": "fp16"},
        {"scale_type": "fp16"},
        {"mode": "per_activation"},
        {"activation": "silu"},
    ),
    (
        {"operation": "groupnorm", "x": _HALVES, "groups": 2},
        {"groups": 1},
        {"saved": True},
        {"activation": "silu"},
        {"direction": "backward"},
    ),
    (
        {"operation": "layernorm", "x": _HALVES},
        *({"operation": "rmsnorm", "clamped": clamped} for clamped in (False, True)),
        *({"axes": axes} for axes in ([1], [2, 3])),
        *({name: True} for name in ("saved", "residual")),
    ),
    (
        {"operation": "reduce", "op": "max", "x": _IMAGE, "axes": [1]},
        *({name: True} for name in ("indices", "propagate_nan")),
        {"op": "add"},
        {"axes": [2]},
        {"compute": "fp64"},
        {"alpha": 1e-5},
        {"beta": -1.0},
        {"x": _GAPPED},
    ),
]
LOOK_ALIKES = [parse_problem(base | change) for base, *changes in _FAMILIES for change in ({}, *changes)]
