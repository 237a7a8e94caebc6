"""The offers for convolutions, their gradients and Linear layers."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from hipfind.solvers.steps.reshaping import CombiningStep
from hipfind.torch.compiled import chains, ops
from hipfind.torch.compiled.editing import Builder
from hipfind.torch.compiled.fusions import FusedLayer
from hipfind.torch.compiled.given_statistics import remainder_of
from hipfind.torch.compiled.layouts import inverse_of
from hipfind.torch.compiled.linears import LinearLayer
from hipfind.torch.compiled.nodes import (
    arguments,
    is_alike,
    is_elementwise,
    name_of,
    only_user,
    other_operand,
    readers,
    result,
    value,
)
from hipfind.torch.compiled.offers import Offer, OfferContext, arranged
from hipfind.torch.compiled.step_arguments import step_arguments
from hipfind.torch.compiled.storing import needs_memory, source_of
from hipfind.torch.operations.flags import matmul_wants_tf32

aten = torch.ops.aten
_LAYER_BACKWARDS = {"convolution_backward", *chains.NORM_BACKWARDS}


def conv_offer(context: OfferContext, fusion: FusedLayer, affines: dict[Node, tuple[Node, Node]]) -> Offer:
    """`affines` has those of the earlier layers' norms, and gets this one's."""
    conv, call, build = fusion.layer, arguments(fusion.layer), Builder(fusion.last, like=fusion.layer)
    channels_last = context.is_channels_last(conv, call["input"], call["weight"])
    as_image = partial(arranged, build, channels_last=channels_last)
    steps = step_arguments(build, fusion, as_image, context.is_frozen, affines)
    options = (*_conv_options(context, call), channels_last, context.is_frozen, context.settings.name)
    operation = ops.conv_with_statistics if fusion.statistics else ops.conv
    ours = build(operation, as_image(fusion.x), as_image(call["weight"]), *steps, *options)
    offer = Offer(ours, conv, {fusion.last: ours}, [call["input"], conv])
    offer.has_extras = bool(fusion.loads or fusion.statistics or fusion.link(CombiningStep))
    if fusion.statistics:
        y, mean, variance = (build.item(ours, index) for index in range(3))
        remainder = remainder_of(fusion.statistics.end, y, mean, variance, context.decompositions)
        offer.replacements = {fusion.last: y} | remainder.replacements
        affines |= remainder.affines
    return offer


def conv_backward_offers(context: OfferContext, node: Node, total: Node | None) -> Iterator[Offer]:
    """Each gradient is a problem of its own. `total` is a sum of gradients, of which dx is one."""
    call = arguments(node)
    channels_last = context.is_channels_last(node, call["input"], call["weight"])
    options = (*_conv_options(context, call), channels_last, context.settings.name)

    def offer(operation: Any, old: Node, image: Node, *more: Node | None) -> Offer:
        build = Builder(node if old.target is operator.getitem else old, like=node)
        given = (call["grad_output"], call["input"], call["weight"], *more)
        ours = build(operation, *(arranged(build, each, channels_last) for each in given), *options)
        return Offer(ours, node, {old: ours}, [call["grad_output"], image], has_extras=any(more))

    if call["output_mask"][0] and (dx := result(node, 0)):
        yield offer(ops.conv_backward_data, total or dx, dx, total and other_operand(total, dx))
    if call["output_mask"][1] and (dw := result(node, 1)):
        yield offer(ops.conv_backward_weights, dw, call["input"])


def sum_of_gradients(backward: Node, taken: set[Node]) -> Node | None:
    """The sum of a convolution's dx and another tensor, if that would be a kernel of its own.

    After an activation it is not: Inductor adds the gradients in the kernel that multiplies them by the derivative.
    """
    dx = result(backward, 0)
    if (
        not (dx and (total := only_user(dx, taken)))
        or name_of(total) != "add"
        or not is_alike(other := other_operand(total, dx), dx)
    ):
        return None
    source = source_of(other)
    is_stored = needs_memory(source) or source.target is operator.getitem or len(list(readers(source))) > 1
    if not is_stored or any(is_elementwise(it.target) and name_of(it) != "add" for it in readers(total)):
        return None
    if any(name_of(it).endswith("backward") and name_of(it) not in _LAYER_BACKWARDS for it in readers(total)):
        return None
    taken.add(total)
    return total


def linear_offers(context: OfferContext, layer: LinearLayer) -> Iterator[Offer]:
    fusion, build = layer.fusion, Builder(layer.fusion.last, like=layer.fusion.layer)
    tf32 = value(fusion.x).dtype == torch.float32 and matmul_wants_tf32(value(fusion.x).is_cuda)
    if tf32 and context.settings.tf32 is False:  # the vendor would use it, and be timed without it
        return
    x, w = arranged(build, fusion.x, False), build(aten.permute.default, layer.transposed_w, [1, 0])

    def as_matrix(residual: Node) -> Any:
        rows = build(aten.permute.default, residual, inverse_of(layer.order)) if layer.order else residual
        packed = arranged(build, rows, False)
        return packed if layer.shape is None else build(aten.reshape.default, packed, [-1, int(value(w).shape[0])])

    steps = step_arguments(build, fusion, as_matrix, context.is_frozen, {})
    y = ours = build(ops.linear, x, w, *steps, tf32, context.settings.name)
    y = y if layer.shape is None else build(aten.reshape.default, y, layer.shape)
    y = build(aten.permute.default, y, layer.order) if layer.order else y
    yield Offer(ours, fusion.layer, {fusion.last: y}, saves_a_kernel=layer.saves_a_kernel)


def _conv_options(context: OfferContext, call: Mapping[str, Any]) -> list[Any]:
    return [*(call[name] for name in chains.CONV_OPTIONS), context.allows_tf32(value(call["input"]))]
