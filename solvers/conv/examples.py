"""Small, awkward convolutions that between them reach every solver and every way of loading and storing a tile."""

from hipfind.solvers.steps.examples import STEP_EXAMPLES

_NHWC = "--in_layout NHWC --fil_layout NHWC --out_layout NHWC"
_FUSED = (
    '{"operation": "conv", "x": {"lengths": [2, 64, 7, 9], "dtype": "bf16", "layout": "NHWC"},'
    ' "w": {"lengths": [40, 64, 3, 3], "dtype": "bf16", "layout": "NHWC"}, "pads": [1, 1],'
    ' "scale": true, "bias": true, "residual": true, "activation": "silu"}',
    '{"operation": "conv", "x": {"lengths": [2, 6, 9, 16], "dtype": "fp16"},'
    ' "w": {"lengths": [6, 1, 3, 3], "dtype": "fp16"}, "pads": [1, 1], "groups": 6,'
    ' "bias": true, "residual": true, "activation": "leaky_relu"}',
)
_TF32 = tuple(
    f'{{"operation": "conv", "direction": "{direction}", "x": {{"lengths": [2, 20, 7, 9], "dtype": "fp32",'
    f' "layout": "{layout}"}}, "w": {{"lengths": [24, 20, 3, 3], "dtype": "fp32", "layout": "{layout}"}},'
    ' "pads": [1, 1], "math": "tf32"}'
    for direction, layout in (("forward", "NCHW"), ("backward_weights", "NHWC"))
)

EXAMPLES = (
    f"convfp16 -n 2 -c 40 -H 9 -W 11 -k 72 -y 3 -x 3 -p 1 -q 1 {_NHWC} -F 1",
    "convbfp16 -n 2 -c 12 -H 13 -W 16 -k 20 -y 3 -x 3 -p 1 -q 1 -u 2 -v 2 -g 2 -F 2",
    f"convfp16 -n 3 -c 16 -H 14 -W 9 -k 24 -y 3 -x 2 -p 1 -q 0 {_NHWC} -F 4",
    "convfp16 -n 1 -c 3 -H 21 -W 24 -k 19 -y 5 -x 5 -p 2 -q 2 -u 2 -v 2 --out_layout NHWC -F 1",
    "conv -n 2 -c 10 --in_d 3 -H 4 -W 6 -k 7 --fil_d 2 -y 1 -x 1 --spatial_dim 3 -F 1",
    "conv -n 1 -c 16 -H 7 -W 10 -k 18 -y 3 -x 3 -p 1 -q 1 -F 2",
    "convbfp16 -n 2 -c 16 -H 5 -W 7 -k 24 -y 2 -x 3 -F 2",
    "convfp16 -n 2 -c 8 -H 6 -W 5 -k 16 -y 1 -x 2 -F 4",
    "convfp16 -n 3 -c 72 -H 6 -W 12 -k 20 -y 1 -x 1 -F 1",
    "convbfp16 -n 2 -c 88 -H 4 -W 6 -k 75 -y 1 -x 1 -F 2",
    "convfp16 -n 3 -c 5 -H 13 -W 57 -k 5 -y 3 -x 3 -p 1 -q 1 -g 5 -F 1",
    f"convbfp16 -n 2 -c 24 -H 15 -W 18 -k 24 -y 5 -x 3 -p 2 -q 1 -u 2 -v 2 -g 24 {_NHWC} -F 2",
    "conv -n 3 -c 6 --in_d 4 -H 9 -W 16 -k 12 --fil_d 2 -y 3 -x 3 --pad_d 1 -p 2 -q 1 -l 2 --spatial_dim 3 -g 3 -F 4",
    *_FUSED,
    *STEP_EXAMPLES,
    *_TF32,
)
