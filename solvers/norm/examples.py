"""Small, awkward norms that between them reach every solver and kernel."""

EXAMPLES = {
    "batchnorm": (
        "bnormfp16 -n 7 -c 3 -H 41 -W 43 -m 1 -F 1 -s 1 -r 1",  # planes that start and end inside vectors
        "bnormfp16 -n 4 -c 13 -H 22 -W 17 -m 1 -F 1 -s 1 -r 1 -L NHWC",  # columns that only a split can read in vectors
        "bnorm -n 5 -c 12 -D 3 -H 7 -W 9 -m 1 -F 0 -b 1 -s 1 -L NDHWC",
        "bnormbfp16 -n 3 -c 5 -H 7 -W 9 -m 1 -F 2 -r 1",
        '{"operation": "batchnorm", "direction": "backward", "residual": true, "activation": "relu",'
        ' "x": {"lengths": [3, 8, 7, 9], "layout": "NHWC", "dtype": "bf16"}}',
    ),
    "groupnorm": (
        "groupnormfp16 -n 2 -c 6 -D 0 -H 41 -W 43 -g 2",  # channels that start and end inside vectors
        # Groups that start and end inside vectors.
        '{"operation": "groupnorm", "direction": "backward", "groups": 8, "activation": "silu", "saved": true,'
        ' "x": {"lengths": [2, 80, 3, 7, 9], "layout": "NDHWC", "dtype": "bf16"}}',
        '{"operation": "groupnorm", "groups": 8, "activation": "silu", "shifted": true,'
        ' "x": {"lengths": [2, 80, 7, 9], "layout": "NHWC", "dtype": "bf16"}}',
    ),
    "layernorm": (
        '{"operation": "layernorm", "axes": [2], "activation": "gelu", "residual": true, "saved": true,'
        ' "x": {"lengths": [3, 7, 1064], "dtype": "bf16"}}',  # a row that several waves share
        '{"operation": "layernorm", "direction": "backward", "axes": [1], "activation": "relu", "residual": true,'
        ' "saved": true, "x": {"lengths": [3, 19, 8, 7], "dtype": "fp16"}}',
        # Rows that are too long for a block's registers, and no whole number of vectors.
        '{"operation": "layernorm", "direction": "backward", "axes": [1, 2],'
        ' "x": {"lengths": [5, 3, 731], "dtype": "fp32"}}',
    ),
    "rmsnorm": (
        '{"operation": "rmsnorm", "axes": [1], "activation": "silu", "scale_type": "bf16", "clamped": true,'
        ' "x": {"lengths": [1, 44, 3, 8, 9], "dtype": "bf16"}}',
        '{"operation": "rmsnorm", "direction": "backward", "axes": [1], "saved": true,'
        ' "x": {"lengths": [2, 88, 7, 9], "layout": "NHWC", "dtype": "bf16"}}',
    ),
}
