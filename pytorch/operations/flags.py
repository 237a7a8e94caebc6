"""PyTorch's own settings, and what they mean for a problem and for its find."""

from __future__ import annotations

import os
from typing import NamedTuple, Self

import torch

from hipfind.torch.operations.binding import Part
from hipfind.torch.settings import TorchSettings
from hipfind.torch.tuning.messages import IN_A_JOB, Terms

_native = torch._C


def miopen_wants_channels_first() -> bool:
    return bool(torch.version.hip) and os.environ.get("PYTORCH_MIOPEN_SUGGEST_NHWC") != "1"


def matmul_wants_tf32(is_gpu: bool) -> bool:
    """Unlike a convolution's flag, this one is off until the program sets it. Inductor's cache key covers it."""
    return bool(_native._get_fp32_precision_getter("cuda" if is_gpu else "mkldnn", "matmul") == "tf32")


class Flags(NamedTuple):
    """`append_settings` in dispatcher.cpp must cover them all. The library is cuDNN or MIOpen."""

    deterministic: bool
    library_is_enabled: bool
    library_searches: bool
    mkldnn_is_enabled: bool
    gpu_precision: str
    cpu_precision: str

    @classmethod
    def now(cls) -> Self:
        is_enabled = _native._get_cudnn_enabled()
        return cls(
            _native._get_deterministic_algorithms() or _native._get_cudnn_deterministic(),
            is_enabled,
            _native._get_cudnn_benchmark(),
            _native._get_mkldnn_enabled(),
            _native._get_fp32_precision_getter("cuda", "conv" if is_enabled else "matmul"),
            _native._get_fp32_precision_getter("mkldnn", "conv"),
        )

    def allows_tf32(self, settings: TorchSettings, is_gpu: bool) -> bool:
        """For an fp32 convolution. PyTorch's flag allows it by default, but ROCm's PyTorch never acts on that."""
        if settings.tf32 is not None:
            return settings.tf32 and self.gpu_precision == "tf32"
        return not torch.version.hip and (self.gpu_precision if is_gpu else self.cpu_precision) == "tf32"

    def terms(self, settings: TorchSettings, part: Part) -> Terms:
        states = {"with benchmark on": self.library_searches, "without the library": not self.library_is_enabled}
        library = ", ".join([IN_A_JOB, *(state for state, holds in states.items() if holds)])
        return Terms(settings.baseline, self.deterministic, part.constant_weights, library)
