"""Batchnorm, as PyTorch's own kernels, cuDNN and MIOpen spell it, and group norm."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from hipfind.client import problems
from hipfind.client.problems import NoProblemError, blank, suggests_channels_last
from hipfind.torch.launching import allocator, is_capturing
from hipfind.torch.replay.recording import cast
from hipfind.torch.sites import Described, run

Results = tuple[Tensor | None, ...] | None


def batch_norm(
    maker: str,
    _: object,
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    epsilon: float,
) -> Results:
    if x.dim() < 2:
        return None
    like = scale if scale is not None else bias if bias is not None else mean if mean is not None else x
    tensors = {"x": x, "scale": _or_filled(scale, 1, x, like), "bias": _or_filled(bias, 0, x, like)}
    if training:
        tensors["running_mean"], tensors["running_variance"] = mean, variance
    else:
        tensors["mean"], tensors["variance"] = mean, variance
    if not run(describe_batch_norm, (maker, training), {"epsilon": epsilon, "average_factor": momentum}, tensors):
        return None
    dtype = torch.promote_types(x.dtype, torch.float32) if x.is_cuda else like.dtype
    if training:
        results = tensors["y"], cast(tensors["saved_mean"], dtype), cast(tensors["saved_inv_variance"], dtype)
    else:
        allocate = allocator(x.device)
        results = tensors["y"], allocate((0,), (1,), dtype), allocate((0,), (1,), dtype)
    return (*results, x.new_empty(0, dtype=torch.uint8)) if maker == "cudnn" else results


def describe_batch_norm(maker: str, training: bool, *, x: Tensor, scale: Tensor, **rest: Tensor | None) -> Described:
    running, variance = (rest[f"{'running_' * training}{name}"] for name in ("mean", "variance"))
    if (running is None) != (variance is None) or (running is None and not training):
        raise NoProblemError("a running statistic is missing")
    if training and x.numel() <= x.shape[1]:
        raise NoProblemError("there is at most one value for each channel")
    if maker == "native" and x.is_cuda:
        y = torch.empty_like(x, device="meta")
    else:
        is_plain = maker == "native" and x.is_contiguous()
        y = blank(x.shape, x.dtype, not is_plain and suggests_channels_last(x))
    direction = "training" if training else "inference"
    problem = problems.norm("batchnorm", direction, {"x": x, "y": y}, scale, **problems.running_fields(running))
    return Described(problem, {"y": y} | (saved_statistics(x, 0) if training else {}))


def native_batch_norm_backward(
    _: object,
    dy: Tensor,
    x: Tensor,
    scale: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    mean: Tensor | None,
    inverse: Tensor | None,
    training: bool,
    epsilon: float,
    wanted: Sequence[bool],
) -> Results:
    if not training or not wanted[0] or mean is None or inverse is None or x.dim() < 2:
        return None
    return _backward(dy, x, scale, mean, inverse, 0, wanted)


def library_batch_norm_backward(_: object, x: Tensor, dy: Tensor, scale: Tensor, *rest: Any) -> Results:
    """cuDNN's and MIOpen's. The former also takes a reserve, which only cuDNN's own forward pass fills."""
    _, _, mean, inverse, _, *reserve = rest
    if mean is None or inverse is None:
        return None
    gradients = _backward(dy, x, scale, mean, inverse, 0, (True, True, True))
    if gradients is None and reserve and not reserve[0].numel() and suggests_channels_last(x):
        reduced = torch.batch_norm_backward_reduce(dy, x, mean, inverse, scale, True, True, True)
        count = mean.new_full((1,), x.numel() // x.shape[1], dtype=torch.int32)
        return torch.batch_norm_backward_elemt(dy, x, mean, inverse, scale, *reduced[:2], count), *reduced[2:]
    return gradients


def group_norm(_: object, x: Tensor, scale: Tensor | None, bias: Tensor | None, *rest: Any) -> Results:
    *sizes, groups, epsilon = rest
    if not _has_sizes(x, *sizes):
        return None
    like = scale if scale is not None else bias if bias is not None else x
    tensors = {"x": x, "scale": _or_filled(scale, 1, x, like), "bias": _or_filled(bias, 0, x, like)}
    if not run(describe_group_norm, (groups,), {"epsilon": epsilon}, tensors):
        return None
    return tensors["y"], cast(tensors["saved_mean"], like.dtype), cast(tensors["saved_inv_variance"], like.dtype)


def describe_group_norm(groups: int, *, x: Tensor, scale: Tensor, bias: Tensor) -> Described:
    y = blank(x.shape, x.dtype, suggests_channels_last(x) and not (x.is_cuda and x.is_contiguous()))
    problem = problems.norm("groupnorm", "forward", {"x": x, "y": y}, scale, groups=groups, saved=True)
    return Described(problem, {"y": y} | saved_statistics(x, groups))


def group_norm_backward(
    _: object, dy: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, scale: Tensor | None, *rest: Any
) -> Results:
    *sizes, groups, wanted = rest
    if not wanted[0] or groups < 1 or not _has_sizes(x, *sizes):
        return None
    return _backward(dy, x, scale, mean, inverse, groups, wanted)


def _backward(
    dy: Tensor, x: Tensor, scale: Tensor | None, mean: Tensor, inverse: Tensor, groups: int, wanted: Sequence[bool]
) -> Results:
    dtype = torch.promote_types(x.dtype, torch.float32)
    tensors = {
        "x": x,
        "dy": dy,
        "scale": _or_filled(scale, 1, x, x if x.is_cuda and groups else mean),
        "saved_mean": cast(mean, dtype),
        "saved_inv_variance": cast(inverse, dtype),
    }
    if not run(describe_norm_backward, (groups, "none", None), None, tensors):
        return None
    return tuple(tensors[name] if wanted[index] else None for index, name in enumerate(("dx", "dscale", "dbias")))


def describe_norm_backward(
    groups: int, activation: str, channels_last: bool | None, *, x: Tensor, scale: Tensor, **_: Tensor
) -> Described:
    """With no groups it is a batchnorm. A dy in another layout than dx is copied, as PyTorch would."""
    dx = blank(x.shape, x.dtype, suggests_channels_last(x) if channels_last is None else channels_last)
    vector = blank(scale.shape, scale.dtype)
    fields = {"saved": True, "activation": activation} | ({"groups": groups} if groups else {})
    data = {"x": x, "dy": dx, "dx": dx}
    problem = problems.norm("groupnorm" if groups else "batchnorm", "backward", data, scale, **fields)
    return Described(problem, {"dx": dx, "dscale": vector, "dbias": vector})


def saved_statistics(x: Tensor, groups: int) -> dict[str, Tensor]:
    lengths = (x.shape[0], groups) if groups else (x.shape[1],)
    each = blank(lengths, torch.promote_types(x.dtype, torch.float32))
    return {"saved_mean": each, "saved_inv_variance": each}


def _has_sizes(x: Tensor, samples: int, channels: int, positions: int) -> bool:
    return bool(x.shape[:2] == (samples, channels) and x.numel() == samples * channels * positions)


def _or_filled(given: Tensor | None, value: int, x: Tensor, like: Tensor) -> Tensor:
    """A norm without weights has a scale of 1 and a bias of 0."""
    if given is not None:
        return given
    if is_capturing(x.device):  # a graph may outlive what the cache holds
        return like.new_full(x.shape[1:2], value)
    return _filled(x.shape[1], value, like.dtype, x.device)


@lru_cache(maxsize=1024)
def _filled(channels: int, value: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The copy from the host waits until it is done, so any stream may read the result."""
    return torch.full((channels,), value, dtype=dtype, device="cpu").to(device)


OVERRIDES: dict[str, Callable[..., Any]] = {
    **{f"{maker}_batch_norm": partial(batch_norm, maker) for maker in ("native", "cudnn", "miopen")},
    "native_batch_norm_backward": native_batch_norm_backward,
    "cudnn_batch_norm_backward": library_batch_norm_backward,
    "miopen_batch_norm_backward": library_batch_norm_backward,
    "native_group_norm": group_norm,
    "native_group_norm_backward": group_norm_backward,
}
