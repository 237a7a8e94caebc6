"""Choosing a graph's offers.

An offer's problem depends on its layout, its steps and the buffers that it shares, and those in turn on which offers
are taken. So the first offers are the boldest. What proves not to pay is given up, and the offers are made again.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

from torch.fx import Graph, Node

from hipfind.torch.compiled.concatenations import Concatenations
from hipfind.torch.compiled.layers import GraphLayers
from hipfind.torch.compiled.layout_choice import paying_nodes, wants_channels_last
from hipfind.torch.compiled.nodes import arguments, origin
from hipfind.torch.compiled.offers import Offer, OfferContext, Taken
from hipfind.torch.compiled.parts import is_plain_cat

Take = Callable[[list[Offer]], Taken]


class Choice(NamedTuple):
    offers: list[Offer]
    concatenations: Concatenations


def offers_to_take(graph: Graph, context: OfferContext, take: Take) -> Choice:
    """`take` says which of some offers are worth taking. It is asked again after every change."""
    is_layout_open = wants_channels_last(graph, context)
    context = replace(context, channels_last=set(graph.nodes) if is_layout_open else set())
    while True:
        layers = GraphLayers(graph, context)
        made = layers.offers()
        asked = [offer for offer in made if offer.layer not in context.given_up]
        if copying := _loading_from_copies(layers, Concatenations(layers.traced, asked, unsliced=())):
            context = replace(context, plain={*context.plain, *copying})
        else:
            taken, concatenations = _with_buffers(layers, asked, take)
            lost = [offer for offer in asked if offer.call not in taken.calls]
            if plain := _to_simplify(lost) | _loading_from_copies(layers, concatenations):
                context = replace(context, plain={*context.plain, *plain})
            elif is_layout_open and (paying := paying_nodes(layers.traced, made, taken)) != context.channels_last:
                context, is_layout_open = replace(context, channels_last=paying), False
            elif handing_over := _handing_over(layers, lost, context.given_up):
                context = replace(context, given_up={*context.given_up, *handing_over})
            else:
                return Choice([offer for offer in asked if offer.call in taken.calls], concatenations)
        graph.eliminate_dead_code()


def _to_simplify(lost: Collection[Offer]) -> set[Node]:
    """One that has lost only with an offer that it needs will have other steps anyway, once that one is simpler."""
    simplified = (offer for offer in lost if offer.has_extras and not any(each in lost for each in offer.needs))
    return {offer.sums_for or offer.layer for offer in simplified}


def _loading_from_copies(layers: GraphLayers, concatenations: Concatenations) -> set[Node]:
    """The layers whose load steps read a concatenation that has to be copied. In that copy they cost nothing."""
    loading = (each for each in layers.convolutions.values() if each.loads and is_plain_cat(each.x))
    return {fusion.layer for fusion in loading if not concatenations.holds(fusion.x)}


def _handing_over(layers: GraphLayers, lost: Collection[Offer], given_up: Collection[Node]) -> set[Node]:
    """The convolutions that have lost to the vendor, and whose store steps a layer of ours could take as load steps."""
    theirs = {offer.layer for offer in lost}
    read = {origin(it.x) for conv, it in layers.convolutions.items() if conv not in theirs and conv not in given_up}
    fusions = (fusion for conv, fusion in layers.convolutions.items() if conv in theirs and fusion.stores)
    return {fusion.layer for fusion in fusions if fusion.last in read and not arguments(fusion.layer)["bias"]}


def _with_buffers(layers: GraphLayers, offers: list[Offer], take: Take) -> tuple[Taken, Concatenations]:
    """An offer that is not taken with its slices gets another chance without them."""
    unsliced: set[Offer] = set()
    while True:
        concatenations = Concatenations(layers.traced, offers, unsliced)
        taken = take(offers)
        lost = {offer for offer in offers if offer.is_sliced and offer.call not in taken.calls}
        if not lost:
            return taken, concatenations
        unsliced |= lost
