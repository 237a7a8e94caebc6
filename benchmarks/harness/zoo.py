"""The models of the whole-model benchmarks, with random weights. Most come from torchvision, timm and diffusers."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import nn

from harness import networks


@dataclass(frozen=True)
class ModelCase:
    source: str
    """torchvision:NAME, timm:NAME, diffusers:NAME, or one of networks.py."""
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
    "upscaler": ModelCase("upscaler", (1, 3, 256, 256), channels_last=False),
    "detector": ModelCase("detector", (8, 3, 640, 640), channels_last=False),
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
    return networks.MODELS[source]()
