"""What is left of a norm or a mean once the convolution before it gives the statistics, and of a batchnorm's
backward pass once the convolution after it gives the sums.

That is element-wise work, which Inductor does, or else the next layer as a load step.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.fx import Node

from hipfind.solvers.steps import NormSums
from hipfind.torch.compiled.editing import Builder
from hipfind.torch.compiled.nodes import arguments, name_of, result, value
from hipfind.torch.compiled.patterns import Link

aten = torch.ops.aten


class Remainder(NamedTuple):
    replacements: dict[Node, Node]
    affines: dict[Node, tuple[Node, Node]]
    """For a group norm's result, the scale and the bias that make it of a single image."""


def remainder_of(reader: Node, y: Node, mean: Node, variance: Node, decompositions: Mapping[Any, Any]) -> Remainder:
    """The statistics are those of each channel, and for a group norm or a mean of each image too."""
    build, call = Builder(reader), arguments(reader)
    inline = partial(build.inline, decompositions=decompositions)
    if name_of(reader) == "mean":
        means = mean
        for axis in range(2, value(reader).dim()):
            means = build(aten.unsqueeze.default, means, axis)
        return Remainder({reader: means}, {})
    given, affine = (y, mean, variance, call["weight"], call["bias"]), None
    if name_of(reader) == "native_group_norm":
        news, affine = inline(partial(_group_norm, call["group"], call["eps"]), *given)
    else:
        running = call.get("running_mean"), call.get("running_var")
        news = inline(partial(_batch_norm, call["momentum"], call["eps"]), *given, *running)
    olds = [result(reader, index) for index in range(len(news))]
    replacements = {old: build.cast(new, value(old).dtype) for old, new in zip(olds, news, strict=True) if old}
    return Remainder(replacements, {olds[0]: affine} if olds[0] and affine else {})


def backward_remainder(sums: Link, results: Sequence[Node], decompositions: Mapping[Any, Any]) -> dict[Node, Node]:
    """The replacements for a batchnorm's gradients. `results` are the convolution's: dx and the two sums."""
    build, call = Builder(sums.end), arguments(sums.end)
    saved = (sums.tensors["norm_input"], call["save_mean"], call["save_invstd"], call["weight"])
    function = partial(_batch_norm_backward, cast(NormSums, sums.step))
    news = build.inline(function, *results, *saved, sums.tensors.get("norm_bias"), decompositions=decompositions)
    olds = [result(sums.end, index) if is_wanted else None for index, is_wanted in enumerate(call["output_mask"])]
    return {old: build.cast(new, value(old).dtype) for old, new in zip(olds, news, strict=True) if old}


def _batch_norm_backward(
    step: NormSums, dy: Tensor, total: Tensor, centred_total: Tensor, x: Tensor, *vectors: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """dx, dscale and dbias."""
    image, share = (..., *[None] * (x.dim() - 2)), x.shape[1] / x.numel()
    widened: list[Any] = [None if each is None else each.float()[image] for each in vectors]
    mean, inverse, weight, bias = widened
    given = {"saved_mean": mean, "saved_inv_variance": inverse, "norm_scale": weight, "norm_bias": bias}
    gradient, centred = step.pytorch_terms(dy, given | {"norm_input": x})
    dx = gradient - centred * (centred_total[image] * share * inverse * inverse) - total[image] * share
    return dx * (inverse if weight is None else inverse * weight), centred_total * vectors[1].float(), total


def _normalised(x: Tensor, centre: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    image = (..., *[None] * (x.dim() - 2))
    y = (x.float() - centre[image]) * scale[image]
    return y if bias is None else y + bias.float()[image]


def _group_norm(groups: int, epsilon: float, x: Tensor, mean: Tensor, variance: Tensor, *parameters: Any) -> Any:
    """The operator's results, and then the scale and the bias of the first image."""
    weight, bias = parameters
    means, variances = (each.unflatten(1, (groups, -1)) for each in (mean, variance))
    group_mean = means.mean(2, keepdim=True)
    inverse = torch.rsqrt((variances + (means - group_mean).square()).mean(2, keepdim=True) + epsilon)
    centre, scale = (each.expand(means.shape).flatten(1) for each in (group_mean, inverse))
    scale = scale if weight is None else scale * weight.float()
    shift = -centre * scale if bias is None else bias.float() - centre * scale
    return (_normalised(x, centre, scale, bias), group_mean.squeeze(2), inverse.squeeze(2)), (scale[0], shift[0])


def _batch_norm(momentum: float, epsilon: float, x: Tensor, mean: Tensor, variance: Tensor, *parameters: Any) -> Any:
    """y, the saved statistics, and the new running ones if there are any."""
    weight, bias, *running = parameters
    inverse, count = torch.rsqrt(variance + epsilon), x.numel() // x.shape[1]
    y = _normalised(x, mean, inverse if weight is None else inverse * weight.float(), bias)
    pairs = zip(running, (mean, variance * (count / (count - 1))), strict=True)
    return y, mean, inverse, *(old.float() * (1 - momentum) + new * momentum for old, new in pairs if old is not None)
