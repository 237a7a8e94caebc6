"""The offers for convolutions, their gradients and Linear layers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from hipfind.solvers.steps import NormSums
from hipfind.solvers.steps.reshaping import CombiningStep
from hipfind.torch.compiled import chains, ops
from hipfind.torch.compiled.editing import Builder
from hipfind.torch.compiled.fusions import FusedLayer
from hipfind.torch.compiled.given_statistics import backward_remainder, remainder_of
from hipfind.torch.compiled.layouts import inverse_of
from hipfind.torch.compiled.linears import LinearLayer
from hipfind.torch.compiled.nodes import arguments, result, value
from hipfind.torch.compiled.offers import Offer, OfferContext, arranged
from hipfind.torch.compiled.step_arguments import step_arguments
from hipfind.torch.operations.flags import matmul_wants_tf32

aten = torch.ops.aten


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


def conv_backward_offers(context: OfferContext, node: Node, fusion: FusedLayer | None) -> Iterator[Offer]:
    """Each gradient is a problem of its own. `fusion` has the steps of dx."""
    call = arguments(node)
    channels_last = context.is_channels_last(node, call["input"], call["weight"])
    options = (*_conv_options(context, call), channels_last, context.settings.name)
    given = (call["grad_output"], call["input"], call["weight"])

    if call["output_mask"][0] and (dx := result(node, 0)):
        fusion = fusion or FusedLayer(dx, call["grad_output"], dx)
        build, sums = Builder(fusion.last, like=node), fusion.link(NormSums)
        as_image = partial(arranged, build, channels_last=channels_last)
        steps = step_arguments(build, fusion, as_image, False, {})
        operation = ops.conv_backward_data_with_sums if sums else ops.conv_backward_data
        ours = build(operation, *map(as_image, given), *steps, *options)
        offer = Offer(ours, node, {fusion.last: ours}, [call["grad_output"], dx], has_extras=bool(fusion.stores))
        if sums:
            results = [build.item(ours, index) for index in range(3)]
            offer.replacements = {fusion.last: results[0]} | backward_remainder(sums, results, context.decompositions)
            offer.sums_for = sums.end
        yield offer
    if call["output_mask"][1] and (dw := result(node, 1)):
        build = Builder(node)
        ours = build(ops.conv_backward_weights, *(arranged(build, each, channels_last) for each in given), *options)
        yield Offer(ours, node, {dw: ours}, [call["grad_output"], call["input"]])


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
