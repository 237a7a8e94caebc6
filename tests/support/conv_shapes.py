"""Random small convolutions, from a seeded generator."""

from dataclasses import replace

from hipfind.kernels.dtypes import DType
from hipfind.kernels.tensor import Tensor, channels_last
from hipfind.solvers.common.activation import ACTIVATIONS
from hipfind.solvers.conv.problem import DIRECTIONS, SUPPORTED_TYPES, ConvProblem, output_lengths


def random_conv(rng, dtype=None, usual=False):
    """Any valid problem, or if `usual` one that fast solvers tend to take: packed, in one layout, more channels."""
    axes = rng.choice((2, 2, 3))
    dtype = dtype or rng.choice(SUPPORTED_TYPES)
    transposed = rng.random() < 0.15
    if usual:
        dense = (1, rng.choice((3, 8, 13, 16, 24, 40)), rng.choice((3, 8, 16, 19, 32)))
        few = rng.choice((2, 4, 8))
        groups, c, k = rng.choice((dense, dense, (2, 8, 16), (rng.choice((5, 8, 16)), 1, 1), (4, few, few)))
        taps = rng.choice(((1,) * axes, (3,) * axes, (3,) * axes, tuple(rng.randint(1, 5) for _ in range(axes))))
        strides = (rng.choice((1, 1, 2)),) * axes
        dilations = (rng.choice((1, 1, 1, 2)),) * axes
    else:
        groups, c, k = rng.choice((1, 1, 2, 3)), rng.randint(1, 5), rng.randint(1, 5)
        taps, strides, dilations = (tuple(rng.randint(1, most) for _ in range(axes)) for most in (4, 3, 2))
    reaches = [dilation * (f - 1) + 1 for f, dilation in zip(taps, dilations, strict=True)]
    pads = tuple(rng.randint(0, (reach - 1) // 2 if transposed or usual else reach) for reach in reaches)
    extras = zip(reaches, pads, (3, 9, 18)[-axes:], strict=True)
    sizes = [max(reach - 2 * pad, 1) + rng.randint(0, extra) for reach, pad, extra in extras]

    x = (rng.randint(1, 3), groups * c, *sizes)
    w = (groups * c, k, *taps) if transposed else (groups * k, c, *taps)
    y = output_lengths(x, w, pads, strides, dilations, groups, transposed)
    if transposed:
        y = (*y[:2], *(length + rng.randrange(stride) for length, stride in zip(y[2:], strides, strict=True)))
    layout = rng.choice((None, channels_last(axes + 2)))
    packed = usual or rng.random() < 0.5
    tensors = [
        Tensor.packed(lengths, dtype, layout) if packed else _scattered(rng, lengths, dtype) for lengths in (x, w, y)
    ]
    return ConvProblem(rng.choice(DIRECTIONS), *tensors, pads, strides, dilations, groups, transposed)


def small_filter_in_fp32(rng):
    axes = rng.choice((2, 2, 3))
    groups, c, k = rng.choice((1, 1, 2)), rng.choice((16, 19, 24)), rng.choice((16, 17, 32))
    taps = rng.choice(((3,) * axes, (3,) * axes, tuple(rng.randint(1, 5) for _ in range(axes))))
    pads = tuple(rng.randint(0, length // 2) for length in taps)
    strides, dilations = ((rng.randint(1, 2), 1, 1)[-axes:] for _ in range(2))
    x = (rng.randint(1, 3), groups * c, *(rng.randint(9, 10), rng.randint(3, 9), rng.randint(3, 16))[-axes:])
    x, w = (*x[:2], *map(max, x[2:], taps)), (groups * k, c, *taps)
    y = output_lengths(x, w, pads, strides, dilations, groups, False)
    tensors = [Tensor.packed(each, DType.FP32, rng.choice((None, channels_last(axes + 2)))) for each in (x, w, y)]
    return ConvProblem(rng.choice(DIRECTIONS), *tensors, pads, strides, dilations, groups)


def with_random_epilogue(rng, problem):
    """The problem's forward direction, with at least one step of an epilogue."""
    steps = {name: rng.random() < 0.7 for name in ("scale", "bias", "residual")}
    activation = rng.choice(ACTIVATIONS[not any(steps.values()) :])
    bias_type = rng.choice((DType.FP32, problem.dtype)) if steps["bias"] else DType.FP32
    return replace(problem, direction="forward", **steps, activation=activation, bias_type=bias_type)


def _scattered(rng, lengths, dtype: DType):
    """A tensor with its axes in any order, and gaps."""
    strides, inner = [0] * len(lengths), 1
    for axis in rng.sample(range(len(lengths)), len(lengths)):
        strides[axis] = inner + rng.choice((0, 0, 1, 3))
        inner = strides[axis] * lengths[axis]
    return Tensor(tuple(lengths), tuple(strides), dtype)
