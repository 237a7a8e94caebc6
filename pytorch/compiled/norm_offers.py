"""The offers for batchnorms in training and group norms, forward and backward."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._functorch import config as autograd_config
from torch.fx import Node

from hipfind.torch.compiled import chains, ops
from hipfind.torch.compiled.chains import Activation, Chain
from hipfind.torch.compiled.editing import Builder
from hipfind.torch.compiled.nodes import CAST, arguments, is_alike, narrowed, origin, result, unwidened, value
from hipfind.torch.compiled.offers import Offer, OfferContext, arranged

aten = torch.ops.aten


def norm_offers(context: OfferContext, chain: Chain, backwards: list[Offer]) -> Iterator[Offer]:
    norm, call, build = chain.first, arguments(chain.first), Builder(chain.last, like=chain.first)
    x, end = origin(call["input"]), chain.last
    if x.target is CAST:  # as under autocast, where Inductor would fuse the casts into its own norm
        if not (narrow := _in_16_bits(x, chain)):
            return
        x, end = narrow
    running = [call[name] for name in ("running_mean", "running_var") if call.get(name)]
    if not _has_norm_shape(value(x), call) or (chain.backward and not backwards) or len(running) == 1:
        return
    channels_last = context.is_channels_last(norm, x)
    vectors = _vectors(build, x, call["weight"], call["bias"])
    if chain.shifting:
        shift = build(aten.squeeze.dims, chain.shifting.shift, list(range(2, value(x).dim())))
        tensors = (arranged(build, chain.shifting.x, channels_last), arranged(build, shift, False), *vectors)
    else:
        tensors = (arranged(build, x, channels_last), *vectors, arranged(build, chain.residual, channels_last))
    args = (
        *tensors,
        call.get("group", 0),
        float(call["eps"]),
        *chain.activation,
        channels_last,
        context.settings.name,
    )
    if running:
        ours, updated = _tracking_norm(context, build, norm, running, args)
    else:
        ours, updated = build(ops.shifted_norm if chain.shifting else ops.norm, *args), []
    replacements = {end: build.item(ours, 0)}
    for index, new in enumerate([build.item(ours, 1), build.item(ours, 2), *updated], 1):
        if old := result(norm, index):
            replacements[old] = build.cast(new, value(old).dtype)
    yield Offer(ours, norm, replacements, needs=backwards)


def _tracking_norm(
    context: OfferContext, build: Builder, norm: Node, running: list[Node], args: tuple[Any, ...]
) -> tuple[Node, list[Node]]:
    """The call, and the new running statistics. The kernel makes those, since the saved inverse deviation has lost
    the digits of a variance that is far below epsilon."""
    momentum = float(arguments(norm)["momentum"])
    if "recompute" not in norm.meta and autograd_config.activation_memory_budget == 1:
        ours = build.without_mutation(ops.tracking_norm, *running, momentum, *args)
        return ours, [build.item(ours, 3), build.item(ours, 4)]
    # The backward pass may run this norm again. It must not need the running statistics, which change meanwhile.
    scratch = [_filled(build, args[0], fill, torch.float32) for fill in (0, 1)]
    ours = build.without_mutation(ops.tracking_norm, *scratch, 1.0, *args)
    average = partial(build.inline, partial(_moving_average, momentum), decompositions=context.decompositions)
    return ours, [average(old, build.item(ours, index)) for index, old in enumerate(running, 3)]


def norm_backward_offers(context: OfferContext, node: Node, chain: Chain | None) -> Iterator[Offer]:
    call, build = arguments(node), Builder(node)
    x, saved = origin(call["input"]), chains.saved_statistics(node)
    if not (call.get("train", True) and call["output_mask"][0] and all(saved) and _has_norm_shape(value(x), call)):
        return
    dy, dx = origin(call["grad_out"]), result(node, 0)
    if x.target is CAST:
        if "group" not in call or not (narrow := _backward_in_16_bits(x, dy, dx)):
            return
        x, dy, dx = narrow
    if chain and chain.gradient:
        dy, forward, activation = chain.gradient.args[0], arguments(chain.first), chain.activation
        scale, bias = _vectors(build, x, call["weight"], forward["bias"])
    else:
        forward, activation = call, Activation()
        scale, bias = _vectors(build, x, call["weight"], None)[0], None
    channels_last = context.is_channels_last(node, x)
    data = [arranged(build, each, channels_last) for each in (dy, x)]
    statistics = [build.cast(each, torch.float32) for each in saved]
    options = (
        call.get("group", 0),
        float(forward.get("eps", 0.0)),
        *activation,
        channels_last,
        context.settings.name,
    )
    ours = build(ops.norm_backward, *data, scale, bias, *statistics, *options)
    olds = [(0, dx), *((index, result(node, index)) for index in (1, 2) if call["output_mask"][index])]
    news = {old: build.cast(build.item(ours, index), value(old).dtype) for index, old in olds if old}
    yield Offer(ours, node, news)


def _in_16_bits(cast: Node, chain: Chain) -> tuple[Node, Node] | None:
    """The input and the end of a chain that only works in fp32 on a 16-bit tensor, and is cast back."""
    if not (x := unwidened(cast)) or chain.residual:
        return None
    if value(chain.last).dtype == value(x).dtype:  # that happened before its activation
        return x, chain.last
    end = None if chain.backward else narrowed(chain.last, like=x)
    return end and (x, end)


def _backward_in_16_bits(x: Node, dy: Node, dx: Node | None) -> tuple[Node, Node, Node] | None:
    """The same three tensors, if in fp32 they are all only copies of 16-bit ones."""
    narrow_x, narrow_dy = unwidened(x), unwidened(dy)
    if not (narrow_x and narrow_dy and is_alike(narrow_dy, narrow_x)):
        return None
    narrow_dx = narrowed(dx, like=narrow_x)
    return narrow_dx and (narrow_x, narrow_dy, narrow_dx)


def _has_norm_shape(x: Tensor, call: Mapping[str, Any]) -> bool:
    return bool((3 if "group" in call else 2) <= x.dim() <= 5)


def _vectors(build: Builder, x: Node, scale: Node | None, bias: Node | None) -> list[Node]:
    """A norm without weights has a scale of 1 and a bias of 0."""
    given = scale or bias
    dtype = value(given).dtype if given else torch.float32
    return [scale or _filled(build, x, 1, dtype), bias or _filled(build, x, 0, dtype)]


def _filled(build: Builder, x: Node, fill: int, dtype: torch.dtype) -> Node:
    """A vector with an element for each channel of x."""
    channels = value(x).shape[1]
    length = channels if isinstance(channels, int) else build(aten.sym_size.int, x, 1)
    return build(aten.full.default, [length], fill, dtype=dtype, device=value(x).device)


def _moving_average(momentum: float, old: Tensor, new: Tensor) -> Tensor:
    return old.float() * (1 - momentum) + new.view(old.shape) * momentum
