"""The problems that the compile back end makes of a graph, where it takes every layer that it can."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

from torch._functorch.aot_autograd import aot_module_simplified
from torch.fx import Graph, GraphModule

from hipfind.kernels.errors import HipfindError
from hipfind.solvers.parse import parse_problem
from hipfind.torch.compiled.choice import offers_to_take
from hipfind.torch.compiled.decompositions import Decompositions
from hipfind.torch.compiled.editing import editing
from hipfind.torch.compiled.group_norm_layout import drop_corrections
from hipfind.torch.compiled.instance_norms import as_group_norms
from hipfind.torch.compiled.offers import Offer, OfferContext, Taken, is_frozen, with_their_needs
from hipfind.torch.compiled.preparing import prepare
from hipfind.torch.operations.binding import Json
from hipfind.torch.settings import TorchSettings


class _TracingDoneError(Exception):
    """Stops AOTAutograd once it has the graph, before anything is compiled."""


def problems_of_module(module: GraphModule, inputs: Sequence[Any]) -> list[Json]:
    """For what Dynamo gives a back end: the problems of the forward pass, and of the backward pass if it has one."""
    problems: list[Json] = []

    def read(traced: GraphModule, *_: object, **__: object) -> NoReturn:
        for each in traced.modules():
            if isinstance(each, GraphModule):
                problems.extend(problems_of_graph(each.graph))
        raise _TracingDoneError

    as_group_norms(module)
    with suppress(_TracingDoneError):
        options = {"decompositions": Decompositions(), "keep_inference_input_mutations": True}
        aot_module_simplified(module, inputs, fw_compiler=read, partition_fn=read, **options)
    return problems


def problems_of_graph(graph: Graph) -> list[Json]:
    """For a graph of aten operators on fake tensors, which this changes."""
    with editing(graph):
        graph.eliminate_dead_code()
        drop_corrections(graph)
        context = OfferContext(TorchSettings.current(), lambda _: True, Decompositions().everything, is_frozen(graph))
        prepare(graph, context)
        return [offer.part().to_json() for offer in offers_to_take(graph, context, _all_that_can_run).offers]


def _all_that_can_run(offers: list[Offer]) -> Taken:
    able = set()
    for offer in offers:
        with suppress(HipfindError):
            if not parse_problem(offer.part().to_json()).unsupported():
                able.add(offer.call)
    return Taken(with_their_needs(offers, able), untuned=())
