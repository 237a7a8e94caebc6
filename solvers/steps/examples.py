"""Small, awkward convolutions that between them have every step, and reach every solver's route for those it lacks."""


def _spelt(x: str, w: str, y: str, form: str, steps: str, pads: str = "1x1", groups: int = 1) -> str:
    options = f"pads:{pads}-strides:1x1-dilations:1x1-groups:{groups}"
    return f"conv-forward-x:{x}:{form}-w:{w}:{form}-y:{y}:{form}-{options}-{steps}"


_LOADS = "loads:batchnorm,relu,pad.before=1x0.after=0x0"
_POOL = "max_pool.window=3x3.strides=2x2.pads=1x1"

STEP_EXAMPLES = (
    _spelt(
        "2x24x7x9",
        "40x24x3x3",
        "2x40x8x9",
        "NHWC:bf16",
        f"{_LOADS}-stores:bias,silu,factor,residual,statistics.per=image",
    ),
    _spelt("3x8x6x8", "16x8x1x1", "3x8x6x8", "NCHW:fp16", "loads:gate-stores:glu.activation=gelu", pads="0x0"),
    _spelt("1x32x7x6", "32x16x3x3", "1x32x4x3", "NCHW:fp32", f"stores:bias,batchnorm,relu,{_POOL}", groups=2),
    _spelt("2x12x9x10", "12x1x3x3", "2x12x9x10", "NHWC:fp16", "stores:statistics", groups=12),
    _spelt("2x8x6x7", "8x1x3x3", "2x8x6x7", "NHWC:bf16", "stores:statistics.per=image.variance=0.dtype=bf16", groups=8),
    _spelt("2x16x7x6", "8x16x3x3", "2x8x4x3", "NHWC:fp16", f"loads:gate-stores:{_POOL}"),
    _spelt("2x8x5x6", "8x8x3x3", "2x8x5x6", "NHWC:bf16", "residual:1").replace("forward", "backward_data"),
    _spelt("2x24x5x6", "8x24x3x3", "2x8x5x6", "NHWC:bf16", "stores:residual,mask,norm_sums").replace(
        "forward", "backward_data"
    ),
)
