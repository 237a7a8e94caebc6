"""Which of a graph's layers work channels last, with the copies round the vendor's layers counted."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor
from torch.fx import Graph, Node

from hipfind.torch.compiled.layouts import vendor_takes_channels_last
from hipfind.torch.compiled.nodes import name_of, value
from hipfind.torch.compiled.offers import Offer, OfferContext, Taken, bytes_of

_GAIN = 0.5
"""What channels last is assumed to save a convolution, as a share of the time to copy its input and its output.

In another layout, the slowest solvers make both of those copies, and the best make neither.
"""


def wants_channels_last(graph: Graph, context: OfferContext) -> bool:
    """The matrix cores do. For a lone convolution, changing there and back costs more than it gains."""
    inputs = [value(node.args[0]) for node in graph.nodes if name_of(node) == "convolution" and context.takes(node)]
    return len(inputs) > 1 and all(x.element_size() == 2 or context.allows_tf32(x) for x in inputs)


def paying_nodes(nodes: list[Node], offers: list[Offer], taken: Taken) -> set[Node]:
    """The nodes of the regions in which our convolutions gain more than the copies for the vendor's cost."""
    convolutions = [offer for offer in offers if offer.images]
    theirs = (offer for offer in convolutions if offer.call not in taken.calls or offer.call in taken.untuned)
    copying = [offer for offer in theirs if not vendor_takes_channels_last(offer.layer)]
    ours = [offer for offer in convolutions if offer.call in taken.calls and offer not in copying]
    if not copying:
        return set(nodes) if ours else set()
    copied = {image for offer in copying for image in offer.images}
    borders = {offer.layer for offer in copying} - {offer.layer for offer in ours}
    paying: set[Node] = set()
    for region in _regions(nodes, borders):
        gaining = [offer for offer in ours if offer.layer in region]
        gain = _GAIN * sum(bytes_of(image) for offer in gaining for image in offer.images)
        if len(gaining) > 1 and gain > sum(map(bytes_of, copied & region)):
            paying |= region
    return paying


def _regions(nodes: list[Node], borders: set[Node]) -> Iterator[set[Node]]:
    """The parts of the graph through which a layout spreads. A border is parted from its inputs."""
    neighbours: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        if node not in borders and node.op != "output":
            for source in filter(_has_layout, node.all_input_nodes):
                neighbours[node].append(source)
                neighbours[source].append(node)
    while neighbours:
        region, waiting = set(), [next(iter(neighbours))]
        while waiting:
            region.add(node := waiting.pop())
            waiting += neighbours.pop(node, [])
        yield region


def _has_layout(node: Node) -> bool:
    results = value(node) if isinstance(value(node), tuple | list) else [value(node)]
    return any(isinstance(each, Tensor) and each.dim() > 2 for each in results)
