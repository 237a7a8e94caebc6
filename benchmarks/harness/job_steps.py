"""Whole jobs as users write them, with random weights. Each step ends by reading a result, and so waits for the GPU."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm

from harness import zoo

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Step = Callable[[int], float]
"""Takes the step's number. Where sizes change, no two numbers give the same one."""


@dataclass(frozen=True)
class Job:
    make: Callable[[], Step]
    steps: int
    needs: str = "torch"
    """A package that is imported before the clock starts."""


def _shuffled(count: int) -> list[int]:
    return random.Random(0).sample(range(count), count)


class _VocoderBlock(nn.Module):  # type: ignore[misc]
    def __init__(self, channels: int, taps: int) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(
                nn.InstanceNorm1d(channels),
                nn.LeakyReLU(0.1),
                weight_norm(nn.Conv1d(channels, channels, taps, dilation=rate, padding=rate * (taps // 2))),
                nn.LeakyReLU(0.1),
                weight_norm(nn.Conv1d(channels, channels, taps, padding=taps // 2)),
            )
            for rate in (1, 3, 5)
        )

    def forward(self, x: Tensor) -> Tensor:
        for branch in self.branches:
            x = x + branch(x)
        return x


def speech() -> Step:
    """A vocoder in the style of HiFi-GAN, in fp32, on sentences of 1 to 9 seconds."""
    first, last = weight_norm(nn.Conv1d(80, 512, 7, padding=3)), weight_norm(nn.Conv1d(32, 1, 7, padding=3))
    rises, blocks = nn.ModuleList(), nn.ModuleList()
    for (given, channels), rate in zip(pairwise((512, 256, 128, 64, 32)), (8, 8, 2, 2), strict=True):
        rises.append(weight_norm(nn.ConvTranspose1d(given, channels, 2 * rate, rate, rate // 2)))
        blocks.append(nn.ModuleList(_VocoderBlock(channels, taps) for taps in (3, 7, 11)))
    nn.ModuleList([first, last, rises, blocks]).to(DEVICE).eval()
    lengths = _shuffled(700)

    @torch.inference_mode()
    def step(number: int) -> float:
        x = first(torch.randn(1, 80, 80 + lengths[number % len(lengths)], device=DEVICE))
        for rise, stage in zip(rises, blocks, strict=True):
            x = rise(functional.leaky_relu(x, 0.1))
            x = sum(block(x) for block in stage) / len(stage)
        return float(last(functional.leaky_relu(x)).tanh().abs().max())

    return step


def detection() -> Step:
    """ResNet-50 with a feature pyramid and shared heads, in fp32 at batch 1."""
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

    backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None, norm_layer=nn.BatchNorm2d)
    heads = nn.ModuleList(
        nn.Sequential(*(it for _ in range(4) for it in (nn.Conv2d(256, 256, 3, padding=1), nn.ReLU())), last)
        for last in (nn.Conv2d(256, 80, 3, padding=1), nn.Conv2d(256, 4, 3, padding=1))
    )
    nn.ModuleList([backbone, heads]).to(DEVICE).eval()
    sizes = _shuffled(400 * 600)

    @torch.inference_mode()
    def step(number: int) -> float:
        height, width = divmod(sizes[number], 600)
        levels = backbone(torch.randn(1, 3, 400 + height, 500 + width, device=DEVICE)).values()
        return float(sum(head(level).max() for level in levels for head in heads))

    return step


def pictures() -> Step:
    """diffusers' AutoencoderKL decoder, in bf16 at 1024x1024."""
    with torch.device(DEVICE):
        model = zoo.build("diffusers:image-decoder").bfloat16().eval()

    @torch.inference_mode()
    def step(_: int) -> float:
        return float(model(torch.randn(1, 4, 128, 128, device=DEVICE, dtype=torch.bfloat16)).max())

    return step


def _training(source: str, *lengths: int) -> Step:
    model, x = zoo.build(source).to(DEVICE), torch.randn(lengths, device=DEVICE)
    optimiser = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)

    def step(_: int) -> float:
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(x).float().logsumexp(1).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        return float(loss.detach())

    return step


def classifying(backend: str | None = None) -> Step:
    """ResNet-50 in bf16 and channels last, at batch 64."""
    model = zoo.build("torchvision:resnet50").to(DEVICE, torch.bfloat16, memory_format=torch.channels_last).eval()
    x = torch.randn(64, 3, 224, 224, device=DEVICE, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last)
    # The first step includes torch.compile itself, which is where Inductor does its imports.
    prepared = cache(lambda: torch.compile(model, backend=backend) if backend else model)
    return torch.no_grad()(lambda _: float(prepared()(x).max()))  # type: ignore[no-any-return]


JOBS = {
    "speech": Job(speech, 100),
    "detection": Job(detection, 60, "torchvision"),
    "pictures": Job(pictures, 20, "harness.diffusion"),
    "training": Job(lambda: _training("torchvision:mobilenet_v2", 256, 3, 224, 224), 150, "torchvision"),
    "classifying": Job(classifying, 500, "torchvision"),
    "segmenting": Job(lambda: _training("unet", 2, 4, 96, 96, 96), 100),
    "compiled": Job(lambda: classifying("hipfind"), 1, "torchvision"),
    "inductor": Job(lambda: classifying("inductor"), 1, "torchvision"),
    "tiny": Job(lambda: _training("tiny", 2, 3, 224, 224), 50),
}
