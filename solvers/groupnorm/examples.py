"""Small, awkward group norms that between them reach every solver and kernel."""

EXAMPLES = (
    "groupnormfp16 -n 2 -c 6 -D 0 -H 41 -W 43 -g 2",  # channels that start and end inside vectors
    # Groups that start and end inside vectors.
    '{"operation": "groupnorm", "direction": "backward", "groups": 8, "activation": "silu", "saved": true,'
    ' "x": {"lengths": [2, 80, 3, 7, 9], "layout": "NDHWC", "dtype": "bf16"}}',
)
