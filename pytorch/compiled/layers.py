"""The layers of a traced graph that hipfind could run, and the offers for all of them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from torch.fx import Graph, Node

from hipfind.solvers.steps import NormSums
from hipfind.torch.compiled import chains, linears, row_norms
from hipfind.torch.compiled.fusions import FusedLayer, add_conv_stores, add_loads, add_statistics, with_own_bias
from hipfind.torch.compiled.gradient_steps import gradient_fusion
from hipfind.torch.compiled.layouts import example
from hipfind.torch.compiled.nodes import arguments, name_of, result, value
from hipfind.torch.compiled.norm_offers import norm_backward_offers, norm_offers
from hipfind.torch.compiled.offers import Offer, OfferContext
from hipfind.torch.compiled.parts import is_plain_cat
from hipfind.torch.compiled.pooling import POOLINGS, backward_of, pooled_result, pooling_offers
from hipfind.torch.compiled.product_offers import conv_backward_offers, conv_offer, linear_offers
from hipfind.torch.compiled.row_norm_offers import row_norm_backward_offers, row_norm_offers
from hipfind.torch.compiled.storing import needs_memory, source_of
from hipfind.torch.operations.forms import Form


class GraphLayers:
    """For a graph that holds no offers yet."""

    def __init__(self, graph: Graph, context: OfferContext) -> None:
        self.traced: list[Node] = list(graph.nodes)
        self.convolutions: dict[Node, FusedLayer] = {}
        self._context = context
        self._taken: set[Node] = set()
        """The nodes that are some layer's steps."""
        self._norms: dict[Node, chains.Chain] = {}
        self._giving: dict[Node, Node] = {}
        """For each norm or mean whose statistics a convolution gives, that convolution. The same for backward nodes."""
        self._poolings: dict[Node, Node] = {}
        self._gradients: dict[Node, FusedLayer] = {}
        """For a convolution's backward node, the steps of its dx."""
        for node in self.traced:
            self._find(node)
        self._linears = {it.fusion.layer: it for it in linears.find_linears(graph, context, self._taken)}
        fusions = [*self.convolutions.values(), *(each.fusion for each in self._linears.values())]
        self._ends = {fusion.last for fusion in fusions} | set(self._poolings.values())
        """The results of our layers."""
        self._ends |= {chain.last for norm, chain in self._norms.items() if norm not in self._giving}
        self._row_norms = {it.chain.first: it for it in row_norms.find_row_norms(graph, self._ends, self._taken)}
        self._ends |= {each.chain.last for each in self._row_norms.values()}
        for conv, fusion in self.convolutions.items():
            if conv not in context.plain:
                add_loads(fusion, self._ends, self._giving, partial(self._is_stored_for, conv))

    def offers(self) -> list[Offer]:
        affines: dict[Node, tuple[Node, Node]] = {}
        made = {conv: [conv_offer(self._context, fusion, affines)] for conv, fusion in self.convolutions.items()}
        by_backward = {chain.backward: chain for chain in self._norms.values()}
        for node in reversed(self.traced):  # a norm's offer depends on that of its backward node
            if node not in made:
                made[node] = list(self._offers_for(node, by_backward.get(node), made))
        for conv, fusion in self.convolutions.items():
            norms = (link.end.args[0] for link in fusion.loads if link.end in affines)
            made[conv][0].needs = [made[self._giving[norm]][0] for norm in norms]
        # Where the vendor keeps a Linear layer, Inductor adds the layer's steps to the norm that follows.
        linear_of = {end: offer for layer in self._linears for offer in made[layer] for end in offer.replacements}
        for layer, norm in self._row_norms.items():
            if made[layer] and (linear := linear_of.get(source_of(norm.x))):
                made[layer][0].needs = [*made[layer][0].needs, linear]
        return [offer for node in self.traced for offer in made[node]]

    def _find(self, node: Node) -> None:
        context = self._context
        if name_of(node) == "convolution" and context.takes(node):
            call = arguments(node)
            if call["bias"] and value(call["bias"]).dtype != value(node).dtype:  # PyTorch has an error for that
                return
            fusion = with_own_bias(node, call["input"], call["bias"], context.has_only_short_steps)
            self.convolutions[node] = fusion
            if node not in context.given_up:
                fusion.has_only_short_steps |= node in context.plain
                add_conv_stores(fusion, self._taken)
                add_statistics(fusion)
                self._giving |= {fusion.statistics.end: node} if fusion.statistics else {}
        elif name_of(node) == "convolution_backward" and node not in context.plain and context.takes(node):
            if gradient := gradient_fusion(node, self._taken, self._norms.values(), context.plain):
                self._gradients[node] = gradient
                self._giving |= {sums.end: node} if (sums := gradient.link(NormSums)) else {}
        elif name_of(node) in POOLINGS and node not in self._taken and context.takes(node, node.args[0]):
            y = result(node, 0) if backward_of(node) else pooled_result(node)
            self._poolings |= {node: y} if y else {}
        elif chain := chains.training_norm_chain(node, self._taken):
            self._norms[node] = chain
            if not (context.has_only_short_steps or node in self._giving):
                chains.take_shift(chain, self._taken)

    def _is_stored_for(self, conv: Node, x: Node) -> bool:
        """Whether x is in memory whatever reads it, and in the layout of that convolution."""
        if x in self._ends or is_plain_cat(x):  # these follow the graph's layout
            return True
        source, call, form = source_of(x), arguments(conv), Form.of(example(value(x)))
        channels_last = self._context.is_channels_last(conv, call["input"], call["weight"])
        is_stored = source in self._ends or needs_memory(source)
        return is_stored and (form.is_channels_last if channels_last else form.is_contiguous)

    def _offers_for(
        self, node: Node, of_backward: chains.Chain | None, later: dict[Node, list[Offer]]
    ) -> Iterator[Offer]:
        name, context = name_of(node), self._context
        if name == "convolution_backward" and context.takes(node):
            yield from conv_backward_offers(context, node, self._gradients.get(node))
        elif name in chains.NORM_BACKWARDS and node not in self._giving and context.takes(node):
            yield from norm_backward_offers(context, node, of_backward)
        elif name in chains.ROW_NORM_BACKWARDS and (norm := self._row_norms.get(row_norms.forward_of(node))):
            yield from row_norm_backward_offers(context, node, norm)
        elif norm := self._row_norms.get(node):
            yield from row_norm_offers(context, norm, later.get(norm.chain.backward, []))
        elif linear := self._linears.get(node):
            yield from linear_offers(context, linear)
        elif y := self._poolings.get(node):
            yield from pooling_offers(context, node, y)
        elif (chain := self._norms.get(node)) and node not in self._giving and context.takes(node):
            # The first offer of a convolution's backward node is that for dx.
            backwards = later.get(self._giving.get(chain.backward, chain.backward), [])[:1]
            yield from norm_offers(context, chain, backwards)
