"""The offers for layer norms and RMS norms, forward and backward."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from hipfind.torch.compiled import ops
from hipfind.torch.compiled.chains import Activation
from hipfind.torch.compiled.editing import Builder
from hipfind.torch.compiled.layouts import example
from hipfind.torch.compiled.nodes import arguments, origin, result, value
from hipfind.torch.compiled.offers import Offer, OfferContext, arranged
from hipfind.torch.compiled.row_norms import RowNorm
from hipfind.torch.operations.forms import Form
from hipfind.torch.operations.row_norms import MOST_AXES, RowNormOptions

aten = torch.ops.aten


def row_norm_offers(context: OfferContext, norm: RowNorm, backwards: list[Offer]) -> Iterator[Offer]:
    chain, channels_last = norm.chain, _row_norm_layout(context, norm)
    if channels_last is None or (chain.backward and not backwards):
        return
    build = Builder(chain.last, like=chain.first)
    x, residual = (arranged(build, each, channels_last) for each in (norm.x, chain.residual))
    options = _row_options(context, norm, chain.activation, channels_last)
    ours = build(ops.row_norm, x, *_row_parameters(build, norm), residual, *options)
    replacements = {chain.last: build.item(ours, 0)}
    for theirs, index in enumerate((1, 2) if norm.centres else (2,), 1):
        if old := result(chain.first, theirs):
            replacements[old] = build.cast(build.item(ours, index), value(old).dtype)
    yield Offer(ours, chain.first, replacements, needs=backwards)


def row_norm_backward_offers(context: OfferContext, node: Node, norm: RowNorm) -> Iterator[Offer]:
    call, build, chain = arguments(node), Builder(node), norm.chain
    is_its_own = origin(call["input"]) is norm.x and origin(call["weight"]) is origin(norm.scale)
    if not (is_its_own and call["output_mask"][0] and context.takes(node)) or _row_norm_layout(context, norm) is None:
        return
    dy, activation = call["grad_out"], Activation()
    if chain.backward is node and chain.gradient:
        dy, activation = chain.gradient.args[0], chain.activation
    data = [arranged(build, origin(each), False) for each in (dy, norm.x)]
    saved = [call.get(name) and build.cast(call[name], torch.float32) for name in ("mean", "rstd")]
    options = _row_options(context, norm, activation, False)
    ours = build(ops.row_norm_backward, *data, *_row_parameters(build, norm), *saved, *options)
    olds = [(index, result(node, index)) for index, is_wanted in enumerate(call["output_mask"]) if is_wanted]
    yield Offer(ours, node, {old: build.cast(build.item(ours, at), value(old).dtype) for at, old in olds if old})


def _row_norm_layout(context: OfferContext, norm: RowNorm) -> bool | None:
    """Whether it works channels last. None where Inductor keeps it, since x would have to be copied first."""
    layer, x = norm.chain.first, value(norm.x)
    if not context.takes(layer, norm.x) or x.dim() > MOST_AXES:
        return None
    channels_last, form = norm.axes == [1] and context.is_channels_last(layer, norm.x), Form.of(example(x))
    is_arranged = layer in context.channels_last or (form.is_channels_last if channels_last else form.is_contiguous)
    return channels_last if is_arranged else None


def _row_parameters(build: Builder, norm: RowNorm) -> list[Node | None]:
    """The scale and, if it centres, the bias. They are views where the model's own will do."""
    types = {value(each).dtype for each in (norm.scale, norm.bias) if each}
    factor = 1.0 if math.isclose(norm.factor, 1.0) else norm.factor
    dtype = types.pop() if len(types) == 1 and factor == 1 else torch.float32

    def parameter(given: Node | None, times: float, otherwise: float) -> Node:
        if given is None:
            return build(aten.full.default, norm.lengths, otherwise, dtype=dtype, device=value(norm.x).device)
        shaped = build(aten.reshape.default, build.cast(given, dtype), norm.lengths)
        return shaped if times == 1 else build(aten.mul.Tensor, shaped, times)

    return [parameter(norm.scale, factor, factor), parameter(norm.bias, 1, 0) if norm.centres else None]


def _row_options(context: OfferContext, norm: RowNorm, activation: Activation, channels_last: bool) -> tuple[Any, ...]:
    options = RowNormOptions(norm.axes, norm.clamped, norm.epsilon, *activation, channels_last)
    return *options, context.settings.name
