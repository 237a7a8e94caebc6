"""Networks that torchvision, timm and diffusers lack, each in the style of a well-known one."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional


class NormBlock(nn.Module):  # type: ignore[misc]
    def __init__(self, given: int, channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*_normed_conv(given, channels), *_normed_conv(channels, channels))
        self.shortcut = nn.Identity() if given == channels else nn.Conv2d(given, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.body(x)


def _normed_conv(given: int, channels: int) -> list[nn.Module]:
    return [nn.GroupNorm(32, given, 1e-6), nn.SiLU(), nn.Conv2d(given, channels, 3, padding=1)]


class UNet(nn.Module):  # type: ignore[misc]
    """In three dimensions, with instance norms."""

    def __init__(self, widths: tuple[int, ...] = (4, 32, 64, 128), is_top: bool = True) -> None:
        super().__init__()
        given, channels = widths[:2]
        self.down = self._stage(given, channels)
        self.inner, self.up = nn.Identity(), nn.Identity()
        self.has_inner = len(widths) > 2
        if self.has_inner:
            rise = nn.ConvTranspose3d(widths[2], channels, 2, 2)
            self.inner = nn.Sequential(nn.MaxPool3d(2), UNet(widths[1:], False), rise)
            self.up = self._stage(2 * channels, channels)
        self.head = nn.Conv3d(channels, 3, 1) if is_top else nn.Identity()

    @staticmethod
    def _stage(given: int, channels: int) -> nn.Module:
        layers = []
        for each in (given, channels):
            layers += [
                nn.Conv3d(each, channels, 3, padding=1),
                nn.InstanceNorm3d(channels, affine=True),
                nn.LeakyReLU(),
            ]
        return nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        return self.head(self.up(torch.cat([x, self.inner(x)], 1)) if self.has_inner else x)


class DilatedBlock(nn.Module):  # type: ignore[misc]
    def __init__(self, channels: int, taps: int, dilation: int) -> None:
        super().__init__()
        self.first = nn.Conv1d(channels, channels, taps, dilation=dilation, padding=dilation * (taps // 2))
        self.second = nn.Conv1d(channels, channels, taps, padding=taps // 2)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(functional.leaky_relu(self.first(functional.leaky_relu(x, 0.1)), 0.1))


def _vocoder() -> nn.Module:
    """In the style of HiFi-GAN."""
    layers = [nn.Conv1d(80, 256, 7, padding=3)]
    for channels, rate in ((128, 8), (64, 8), (32, 4)):
        layers += [nn.LeakyReLU(0.1), nn.ConvTranspose1d(2 * channels, channels, 2 * rate, rate, rate // 2)]
        layers += [DilatedBlock(channels, 7, dilation) for dilation in (1, 3)]
    return nn.Sequential(*layers, nn.LeakyReLU(0.1), nn.Conv1d(32, 1, 7, padding=3), nn.Tanh())


class DenseBlock(nn.Module):  # type: ignore[misc]
    """Each layer reads the outputs of all those before it."""

    def __init__(self, channels: int = 64, growth: int = 32) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(channels + i * growth, growth, 3, padding=1) for i in range(4))
        self.last = nn.Conv2d(channels + 4 * growth, channels, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        features = [x]
        for layer in self.layers:
            features.append(functional.leaky_relu(layer(torch.cat(features, 1)), 0.2))
        return self.last(torch.cat(features, 1)) * 0.2 + x


class Upscaler(nn.Module):  # type: ignore[misc]
    """ESRGAN with 6 of its 23 groups of dense blocks. It makes a picture four times as wide."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.middle = nn.Conv2d(3, 64, 3, padding=1), nn.Conv2d(64, 64, 3, padding=1)
        self.groups = nn.ModuleList(nn.Sequential(DenseBlock(), DenseBlock(), DenseBlock()) for _ in range(6))
        rises = [[nn.Upsample(scale_factor=2), nn.Conv2d(64, 64, 3, padding=1), nn.LeakyReLU(0.2)] for _ in range(2)]
        head = [nn.Conv2d(64, 64, 3, padding=1), nn.LeakyReLU(0.2), nn.Conv2d(64, 3, 3, padding=1)]
        self.tail = nn.Sequential(*rises[0], *rises[1], *head)

    def forward(self, x: Tensor) -> Tensor:
        x = first = self.first(x)
        for group in self.groups:
            x = group(x) * 0.2 + x
        return self.tail(first + self.middle(x))


def _conv_norm_silu(given: int, channels: int, taps: int = 1, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(given, channels, taps, stride, taps // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(channels), nn.SiLU())


class CrossStage(nn.Module):  # type: ignore[misc]
    """Half of the channels pass through a residual block, and its output is joined to both halves."""

    def __init__(self, given: int, channels: int) -> None:
        super().__init__()
        half = channels // 2
        self.first, self.last = _conv_norm_silu(given, channels), _conv_norm_silu(3 * half, channels)
        self.block = nn.Sequential(_conv_norm_silu(half, half, 3), _conv_norm_silu(half, half, 3))

    def forward(self, x: Tensor) -> Tensor:
        kept, passed = self.first(x).chunk(2, 1)
        return self.last(torch.cat([kept, passed, passed + self.block(passed)], 1))


class Detector(nn.Module):  # type: ignore[misc]
    """In the style of YOLOv8: scores and boxes at three scales, before overlapping boxes are suppressed."""

    def __init__(self) -> None:
        super().__init__()
        stages = [
            nn.Sequential(_conv_norm_silu(width // 2, width, 3, 2), CrossStage(width, width))
            for width in (64, 128, 256, 512)
        ]
        self.stem, self.stages = nn.Sequential(_conv_norm_silu(3, 32, 3, 2), stages[0]), nn.ModuleList(stages[1:])
        self.before_pools, self.after_pools = _conv_norm_silu(512, 256), _conv_norm_silu(1024, 512)
        self.merges = nn.ModuleList(CrossStage(3 * width, width) for width in (256, 128))
        self.heads = nn.ModuleList(
            nn.Sequential(_conv_norm_silu(width, 128, 3), nn.Conv2d(128, 144, 1)) for width in (512, 256, 128)
        )

    def forward(self, x: Tensor) -> Tensor:
        fine = self.stages[0](self.stem(x))
        medium = self.stages[1](fine)
        coarse = self.stages[2](medium)
        pooled = [self.before_pools(coarse)]
        for _ in range(3):
            pooled.append(functional.max_pool2d(pooled[-1], 5, 1, 2))
        levels = [self.after_pools(torch.cat(pooled, 1))]
        for merge, finer in zip(self.merges, (medium, fine), strict=True):
            levels.append(merge(torch.cat([functional.interpolate(levels[-1], scale_factor=2), finer], 1)))
        return torch.cat([head(level).flatten(2) for head, level in zip(self.heads, levels, strict=True)], 2)


def _tiny() -> nn.Module:
    """Small enough to try the benchmarks on the cpu device."""
    return nn.Sequential(nn.AvgPool2d(32), nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())


MODELS: dict[str, Callable[[], nn.Module]] = {
    "unet": UNet,
    "vocoder": _vocoder,
    "upscaler": Upscaler,
    "detector": Detector,
    "tiny": _tiny,
}
