"""The offers for convolutions, their gradients and Linear layers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from hipfind.torch.compiled import chains, ops
from hipfind.torch.compiled.chains import Chain
from hipfind.torch.compiled.editing import Builder
from hipfind.torch.compiled.linears import LinearLayer
from hipfind.torch.compiled.nodes import arguments, result, value
from hipfind.torch.compiled.offers import Offer, OfferContext, arranged
from hipfind.torch.operations.flags import matmul_wants_tf32
from hipfind.torch.operations.linear import LinearOptions

aten = torch.ops.aten


def conv_offers(context: OfferContext, chain: Chain) -> Iterator[Offer]:
    conv, call, build = chain.first, arguments(chain.first), Builder(chain.last, like=chain.first)
    if call["bias"] and value(call["bias"]).dtype != value(conv).dtype:  # PyTorch has an error for that
        return
    channels_last = context.is_channels_last(conv, call["input"], call["weight"])
    inline = partial(build.inline, decompositions=context.decompositions)
    if chain.norm:
        norm = arguments(chain.norm)
        vectors = [norm[name] for name in ("weight", "bias", "running_mean", "running_var")]
        scale, bias = inline(partial(_fold_norm, norm["eps"]), chain.bias, *vectors)
    else:
        scale = chain.scale and inline(_as_vector, chain.scale)
        bias = call["bias"] or (chain.bias and inline(_as_vector, chain.bias))
    x, w, residual = (arranged(build, it, channels_last) for it in (call["input"], call["weight"], chain.residual))
    options = (
        *_conv_options(context, call),
        *chain.activation,
        channels_last,
        context.is_frozen,
        context.settings.name,
    )
    y = build(ops.conv, x, w, scale, bias, residual, *options)
    yield Offer(y, conv, {chain.last: y}, [call["input"], conv])


def conv_backward_offers(context: OfferContext, node: Node) -> Iterator[Offer]:
    """Each gradient is a problem of its own."""
    call, build = arguments(node), Builder(node)
    channels_last = context.is_channels_last(node, call["input"], call["weight"])
    tensors = [arranged(build, call[name], channels_last) for name in ("grad_output", "input", "weight")]
    for index, operation in enumerate((ops.conv_backward_data, ops.conv_backward_weights)):
        if call["output_mask"][index] and (old := result(node, index)):
            ours = build(operation, *tensors, *_conv_options(context, call), channels_last, context.settings.name)
            yield Offer(ours, node, {old: ours}, [call["grad_output"], old if index == 0 else call["input"]])


def linear_offers(context: OfferContext, layer: LinearLayer) -> Iterator[Offer]:
    chain, build = layer.chain, Builder(layer.chain.last, like=layer.chain.first)
    tf32 = value(layer.x).dtype == torch.float32 and matmul_wants_tf32(value(layer.x).is_cuda)
    if tf32 and context.settings.tf32 is False:  # the vendor would use it, and be timed without it
        return
    x, w = arranged(build, layer.x, False), build(aten.permute.default, layer.transposed_w, [1, 0])
    residual = arranged(build, chain.residual, False)
    if residual and layer.shape is not None:
        residual = build(aten.reshape.default, residual, [-1, int(value(w).shape[0])])
    options = LinearOptions(tf32, *chain.activation)
    y = build(ops.linear, x, w, chain.bias, residual, *options, context.settings.name)
    shaped = y if layer.shape is None else build(aten.reshape.default, y, layer.shape)
    yield Offer(y, chain.first, {chain.last: shaped}, saves_a_kernel=layer.saves_a_kernel)


def _conv_options(context: OfferContext, call: Mapping[str, Any]) -> list[Any]:
    return [*(call[name] for name in chains.CONV_OPTIONS), context.allows_tf32(value(call["input"]))]


def _as_vector(term: Tensor) -> Tensor:
    return term.flatten().float()


def _fold_norm(
    epsilon: float,
    conv_bias: Tensor | None,
    weight: Tensor | None,
    shift: Tensor | None,
    mean: Tensor,
    variance: Tensor,
) -> tuple[Tensor, Tensor]:
    """The scale and the bias of a convolution that includes this batchnorm."""
    scale = torch.rsqrt(_as_vector(variance) + epsilon)
    if weight is not None:
        scale = scale * _as_vector(weight)
    offset = -_as_vector(mean) if conv_bias is None else _as_vector(conv_bias) - _as_vector(mean)
    return scale, offset * scale if shift is None else offset * scale + _as_vector(shift)
