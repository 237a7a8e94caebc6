"""The rewrites that come before any offer. They give PyTorch's own operators, and pay whoever then runs the layers."""

from __future__ import annotations

from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph

from hipfind.torch.compiled.constants import constant_nodes
from hipfind.torch.compiled.conv_inputs import fold_conv_inputs
from hipfind.torch.compiled.offers import OfferContext
from hipfind.torch.compiled.shortcuts import merge_shortcuts
from hipfind.torch.compiled.sibling_linears import merge_sibling_linears


def prepare(graph: Graph, context: OfferContext) -> None:
    constants = constant_nodes(graph) if context.is_frozen else set()
    fold_conv_inputs(graph, constants, context.decompositions)
    if constants:
        merge_shortcuts(graph, constants, context)
        merge_sibling_linears(graph, constants)
        stable_topological_sort(graph)
        graph.eliminate_dead_code()
