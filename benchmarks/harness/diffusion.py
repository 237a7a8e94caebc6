"""diffusers' own classes, attention included, each as a module that takes one tensor and returns one."""

from __future__ import annotations

from collections.abc import Callable

import torch
from diffusers import AutoencoderKL, AutoencoderKLWan, UNet2DConditionModel
from torch import Tensor, nn


class Decoder(nn.Module):  # type: ignore[misc]
    def __init__(self, autoencoder: nn.Module) -> None:
        super().__init__()
        self.autoencoder = autoencoder

    def forward(self, latents: Tensor) -> Tensor:
        return self.autoencoder.decode(latents, return_dict=False)[0]


class Denoiser(nn.Module):  # type: ignore[misc]
    """Stable Diffusion 1.5's UNet, with a fixed step and a fixed prompt."""

    def __init__(self) -> None:
        super().__init__()
        self.unet = UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
        self.step, self.prompt = nn.Buffer(torch.tensor(500)), nn.Buffer(torch.randn(1, 77, 768))

    def forward(self, latents: Tensor) -> Tensor:
        prompts = self.prompt.expand(len(latents), -1, -1).contiguous()
        return self.unet(latents, self.step, prompts, return_dict=False)[0]


def image_decoder() -> nn.Module:
    """Stable Diffusion's."""
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    return Decoder(AutoencoderKL(**blocks, block_out_channels=(128, 256, 512, 512), layers_per_block=2))


MODELS: dict[str, Callable[[], nn.Module]] = {
    "image-decoder": image_decoder,
    "video-decoder": lambda: Decoder(AutoencoderKLWan()),
    "denoiser": Denoiser,
}
