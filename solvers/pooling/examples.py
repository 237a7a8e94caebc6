"""Small, awkward pooling problems which between them reach every solver and path."""

EXAMPLES = (
    "poolfp16 --input 2x16x9x11,NHWC -y 3 -x 3 -p 1 -q 1 -v 2 -u 2 -m max -F 2",
    "poolfp16 --input 3x5x13x16,NCHW -y 3 -x 3 -p 1 -q 1 -v 2 -u 2 -m max -F 1",
    "pool --input 2x3x5x7x9,NCDHW -Z 2 -y 3 -x 3 -p 1 -q 1 -s 2 -v 1 -u 2 -z same -m avg -F 2",
    "poolbfp16 --input 1x3x41x39,NCHW -y 41 -x 39 -m avg -F 1",
    "poolfp16 --input 1x8x9x10,NHWC -y 7 -x 5 -p 3 -q 2 -m max -F 1",
    "pooling-forward-mode:max-x:2x6x5x9x7:NDHWC:fp32-y:2x6x2x3x2:NDHWC:fp32-window:3x4x5-pads:0x1x2-strides:2x3x4"
    "-index_type:uint16-index_mode:image",
    "pooling-backward-mode:avg-x:2x8x11x4:NHWC:fp16-y:2x8x3x7:NHWC:fp16-adaptive:1",
)
