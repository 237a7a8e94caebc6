"""Small, awkward Linear layers that between them reach every solver. The convolutions' examples cover the kernels."""

EXAMPLES = (
    "linear-forward-x:3x23x72:bf16-w:40x72:bf16-y:3x23x40:bf16-bias:1-residual:1-activation:gelu-bias_type:bf16",
    "linear-forward-x:2x19x40:fp16-w:48x40:fp16-y:2x19x24:fp16-stores:bias.dtype=fp16,glu.activation=silu.gate=first",
    "linear-forward-x:21x16:fp32-w:24x16:fp32-y:21x24:fp32-loads:gelu-stores:bias,scale,residual",
    "linear-backward_weights-x:2x37x24:fp16-w:48x24:fp16-y:2x37x48:fp16",
    # Rows that are not evenly spaced, and weights that are stored transposed.
    "linear-backward_data-x:5x7x19:200x24x1:fp32-w:21x19:1x21:fp32-y:5x7x21:fp32",
)
