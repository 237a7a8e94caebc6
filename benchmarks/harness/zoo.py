"""The models of the whole-model benchmarks, with random weights. Most come from torchvision, timm and diffusers."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True)
class ModelCase:
    source: str
    """torchvision:NAME, timm:NAME, diffusers:NAME, or one of this file's."""
    lengths: tuple[int, ...] = (64, 3, 224, 224)
    channels_last: bool = True
    training: bool = False


HEADLINE = {
    "resnet50": ModelCase("torchvision:resnet50"),
    "resnet50-batch1": ModelCase("torchvision:resnet50", (1, 3, 224, 224)),
    "efficientnet_b0": ModelCase("torchvision:efficientnet_b0"),
    "googlenet": ModelCase("torchvision:googlenet"),
    "densenet121": ModelCase("torchvision:densenet121"),
    "convnext_tiny": ModelCase("torchvision:convnext_tiny"),
    "swin_t": ModelCase("torchvision:swin_t"),
    "image-decoder": ModelCase("diffusers:image-decoder", (1, 4, 128, 128), channels_last=False),
    "video-decoder": ModelCase("diffusers:video-decoder", (1, 16, 2, 60, 104), channels_last=False),
    "denoiser": ModelCase("diffusers:denoiser", (2, 4, 64, 64)),
    "resnet50-training": ModelCase("torchvision:resnet50", training=True),
}
_TORCHVISION = (
    "resnet18 resnet34 resnet101 wide_resnet50_2 resnext50_32x4d vgg16 vgg11_bn alexnet squeezenet1_1 mobilenet_v2"
    " shufflenet_v2_x1_0 regnet_x_800mf convnext_small vit_b_32"
)
_TIMM = "seresnet50 repvgg_a0 poolformer_s12 mobilenetv1_100 darknet17 convmixer_768_32"
OTHERS = {
    **{name: ModelCase(f"torchvision:{name}") for name in _TORCHVISION.split()},
    **{name: ModelCase(f"timm:{name}") for name in _TIMM.split()},
    "unet-3d": ModelCase("unet", (1, 4, 96, 96, 96), channels_last=False),
    "vocoder": ModelCase("vocoder", (4, 80, 400), channels_last=False),
}


def case_named(name: str) -> ModelCase:
    """Any other model is named as its source, such as timm:regnety_016."""
    return (HEADLINE | OTHERS).get(name) or ModelCase(name)


def build(source: str) -> nn.Module:
    torch.manual_seed(0)
    library, _, name = source.partition(":")
    if library == "torchvision":
        import torchvision

        options = {"aux_logits": False, "init_weights": True} if name == "googlenet" else {}
        return torchvision.models.get_model(name, **options)
    if library == "diffusers":
        from harness import diffusion

        return diffusion.MODELS[name]()
    if library == "timm":
        import timm

        return timm.create_model(name)
    return {"unet": UNet, "vocoder": _vocoder, "tiny": _tiny}[source]()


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


def _tiny() -> nn.Module:
    """Small enough to try the benchmarks on the cpu device."""
    return nn.Sequential(nn.AvgPool2d(32), nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
