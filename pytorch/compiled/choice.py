"""Choosing a graph's offers.

An offer's problem depends on its layout and on the buffers that it shares, and those in turn on which offers are taken.
So the first offers are the boldest: channels last, and in shared buffers. What proves not to pay is then given up.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch.fx import Graph

from hipfind.torch.compiled.concatenations import Concatenations
from hipfind.torch.compiled.layers import GraphLayers
from hipfind.torch.compiled.layout_choice import paying_nodes, wants_channels_last
from hipfind.torch.compiled.offers import Offer, Taken

Take = Callable[[list[Offer]], Taken]


class Choice(NamedTuple):
    offers: list[Offer]
    concatenations: Concatenations


def offers_to_take(graph: Graph, layers: GraphLayers, take: Take) -> Choice:
    wanted = set(layers.traced) if wants_channels_last(layers) else set()
    made = layers.offers(channels_last=wanted)
    taken, concatenations = _with_buffers(layers, made, take)
    if wanted and (paying := paying_nodes(layers.traced, made, taken)) != wanted:
        graph.eliminate_dead_code()
        made = layers.offers(channels_last=paying)
        taken, concatenations = _with_buffers(layers, made, take)
    return Choice([offer for offer in made if offer.call in taken.calls], concatenations)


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
