"""The problems of four whole models, as eager PyTorch meets them."""

from support.family_cases import conv, of_x


def _conv2d(x, channels, taps, stride=1, **fields):
    w = (channels, x[1] // fields.get("groups", 1), taps, taps)
    return conv(x, w, pads=[taps // 2] * 2, strides=[stride] * 2, **fields)


def vocoder(frames=300, **fields):
    """HiFi-GAN V1, with instance norms."""
    fields |= {"dtype": "fp32", "bias": True}

    def conv1d(channels, length, out, taps, dilation=1):
        spacing = {"pads": [0, dilation * (taps // 2)], "dilations": [1, dilation]}
        return conv((1, channels, 1, length), (out, channels, 1, taps), **spacing, **fields)

    yield conv1d(80, frames, 512, 7)
    channels, length = 512, frames
    for rate in (8, 8, 2, 2):
        spacing = {"strides": [1, rate], "pads": [0, rate // 2], "transposed": True}
        yield conv((1, channels, 1, length), (channels, channels // 2, 1, 2 * rate), **spacing, **fields)
        channels, length = channels // 2, length * rate
        yield of_x("groupnorm", (1, channels, length), None, "fp32", groups=channels)
        yield from (conv1d(channels, length, channels, taps, step) for taps in (3, 7, 11) for step in (1, 3, 5))
    yield conv1d(channels, length, 1, 7)


def detector(height=800, width=1216, **fields):
    """ResNet-50 with a feature pyramid and shared heads, at batch 1."""
    fields |= {"dtype": "fp32"}
    layout = fields.get("layout", "NCHW")

    def with_norm(x, channels, taps, stride=1):
        yield (layer := _conv2d(x, channels, taps, stride, **fields))
        yield of_x("batchnorm", layer.y.lengths, layout, "fp32", direction="inference")

    yield from with_norm((1, 3, height, width), 64, 7, 2)
    yield of_x("pooling", (1, 64, height // 2, width // 2), layout, "fp32", window=[3, 3], strides=[2, 2], pads=[1, 1])
    channels, image = 64, (height // 4, width // 4)
    for narrow, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        yield from with_norm((1, channels, *image), narrow, 1)
        yield from with_norm((1, narrow, *image), narrow, 3, stride)
        yield from with_norm((1, channels, *image), 4 * narrow, 1, stride)
        channels, image = 4 * narrow, tuple(length // stride for length in image)
        yield from with_norm((1, channels, *image), narrow, 1)
        yield from with_norm((1, narrow, *image), narrow, 3)
        yield from with_norm((1, narrow, *image), channels, 1)
        yield _conv2d((1, channels, *image), 256, 1, bias=True, **fields)
        yield from (_conv2d((1, 256, *image), out, 3, bias=True, **fields) for out in (256, 36, 819))


def decoder(side=128, **fields):
    """The decoder of Stable Diffusion's autoencoder."""
    fields |= {"dtype": "bf16", "bias": True, "bias_type": "bf16"}
    yield _conv2d((1, 4, side, side), 4, 1, **fields)
    yield _conv2d((1, 4, side, side), 512, 3, **fields)
    channels = 512
    for scale, out in ((1, 512), (2, 512), (4, 256), (8, 128)):
        for x in ((1, channels, scale * side, scale * side), (1, out, scale * side, scale * side)):
            yield of_x("groupnorm", x, fields.get("layout", "NCHW"), "bf16", groups=32, scale_type="bf16")
            yield from (_conv2d(x, wide, 3, **fields) for wide in {x[1], out})
        if channels != out:
            yield _conv2d((1, channels, scale * side, scale * side), out, 1, **fields)
        channels = out
    yield _conv2d((1, channels, 8 * side, 8 * side), 3, 3, **fields)


def mobilenet_training(batch=256, **fields):
    """MobileNetV2 under autocast."""
    layout = fields.get("layout", "NCHW")

    def block(x, channels, taps, stride=1, groups=1):
        for direction in ("forward", "backward_weights", "backward_data")[: 3 if x[1] > 3 else 2]:
            yield (layer := _conv2d(x, channels, taps, stride, groups=groups, direction=direction, **fields))
        yield from (of_x("batchnorm", layer.y.lengths, layout, direction=way) for way in ("training", "backward"))

    yield from block((batch, 3, 224, 224), 32, 3, 2)
    channels, side = 32, 112
    for growth, out, first in ((1, 16, 1), (6, 24, 2), (6, 32, 2), (6, 64, 2), (6, 96, 1), (6, 160, 2), (6, 320, 1)):
        for stride in (first, 1)[: 1 if out in (16, 320) else 2]:
            wide = growth * channels
            if growth > 1:
                yield from block((batch, channels, side, side), wide, 1)
            yield from block((batch, wide, side, side), wide, 3, stride, groups=wide)
            channels, side = out, side // stride
            yield from block((batch, wide, side, side), out, 1)
    yield from block((batch, 320, 7, 7), 1280, 1)
    yield of_x("reduce", (batch, 1280, 7, 7), layout, op="mean", axes=[2, 3])
