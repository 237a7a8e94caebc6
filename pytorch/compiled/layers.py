"""The layers of a traced graph that hipfind could run, and the offers for all of them."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from torch.fx import Graph, Node

from hipfind.torch.compiled import chains, linears, row_norms
from hipfind.torch.compiled.nodes import name_of
from hipfind.torch.compiled.norm_offers import norm_backward_offers, norm_offers
from hipfind.torch.compiled.offers import Offer, OfferContext
from hipfind.torch.compiled.pooling import POOLINGS, pooling_offers
from hipfind.torch.compiled.product_offers import conv_backward_offers, conv_offers, linear_offers
from hipfind.torch.compiled.row_norm_offers import row_norm_backward_offers, row_norm_offers
from hipfind.torch.compiled.storing import source_of


class GraphLayers:
    def __init__(self, graph: Graph, context: OfferContext) -> None:
        self.context = context
        self.traced: list[Node] = list(graph.nodes)
        """The graph's nodes before any offer was made."""
        taken: set[Node] = set()
        found = chains.find_chains(graph, taken)
        self._chains = {chain.first: chain for chain in found}
        self._by_backward = {chain.backward: chain for chain in found}
        self._linears = {each.chain.first: each for each in linears.find_linears(graph, taken)}
        found += [each.chain for each in self._linears.values()]
        self._row_norms = {each.chain.first: each for each in row_norms.find_row_norms(graph, found, taken)}

    @property
    def convolutions(self) -> list[Node]:
        """The forward ones that get an offer."""
        return [node for node in self.traced if name_of(node) == "convolution" and self.context.takes(node)]

    def offers(self, channels_last: Collection[Node]) -> list[Offer]:
        context = replace(self.context, channels_last=channels_last)
        made: dict[Node | None, list[Offer]] = {}
        for node in reversed(self.traced):  # a norm's offer depends on that of its backward node
            made[node] = list(self._offers_for(node, context, made))
        offers = [offer for node in self.traced for offer in made[node]]
        # Where the vendor keeps a Linear layer, Inductor adds the layer's steps to the norm that follows.
        linear_of = {end: offer for offer in offers if offer.is_linear for end in offer.replacements}
        for layer, norm in self._row_norms.items():
            if made[layer] and (linear := linear_of.get(source_of(norm.x))):
                made[layer][0].needs = [*made[layer][0].needs, linear]
        return offers

    def _offers_for(self, node: Node, context: OfferContext, later: dict[Node | None, list[Offer]]) -> Iterator[Offer]:
        name, chain = name_of(node), self._chains.get(node)
        if name == "convolution_backward" and context.takes(node):
            yield from conv_backward_offers(context, node)
        elif name in chains.NORM_BACKWARDS and context.takes(node):
            yield from norm_backward_offers(context, node, self._by_backward.get(node))
        elif name in chains.ROW_NORM_BACKWARDS and (norm := self._row_norms.get(row_norms.forward_of(node))):
            yield from row_norm_backward_offers(context, node, norm)
        elif norm := self._row_norms.get(node):
            yield from row_norm_offers(context, norm, later.get(norm.chain.backward, []))
        elif (linear := self._linears.get(node)) and context.takes(node, linear.x):
            yield from linear_offers(context, linear)
        elif name in POOLINGS and context.takes(node, node.args[0]):
            yield from pooling_offers(context, node)
        elif chain and name == "convolution" and context.takes(node):
            yield from conv_offers(context, chain)
        elif chain and name != "convolution" and chains.is_training(node) and context.takes(node):
            yield from norm_offers(context, chain, later.get(chain.backward, []))
