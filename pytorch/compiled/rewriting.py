"""The passes that hipfind adds to Inductor's."""

from __future__ import annotations

import hashlib
import re
from functools import cache
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.pattern_matcher import stable_topological_sort
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from hipfind.kernels.errors import HipfindError
from hipfind.solvers import roofline
from hipfind.torch import session
from hipfind.torch.compiled import layouts, ops
from hipfind.torch.compiled.chains import result, value
from hipfind.torch.compiled.decompositions import Decompositions
from hipfind.torch.compiled.editing import Builder, decompose, editing, evaluate, operation_of
from hipfind.torch.compiled.layout_choice import offers_to_take
from hipfind.torch.compiled.offers import Offer, Offers
from hipfind.torch.route import Route
from hipfind.torch.sites import route_for

_LAUNCH_US = 1.5
"""What one more small kernel adds to a graph's time."""
_CREDENTIALS = re.compile(r"(?<=://)\S*@|password=[^&\s]*")


class _Pass(CustomGraphPass):  # type: ignore[misc]
    """Inductor has one slot for each kind of pass, so this also runs the one that the user had put there."""

    def __init__(self, users: Any, state: str = "") -> None:
        self._users = list(users) if isinstance(users, list | tuple) else [users] if users else []
        self._state = state
        """A digest of what else decides the result. Inductor writes it to files and logs that anyone may read."""

    def __call__(self, graph: Graph) -> None:
        for each in self._users:
            each(graph)

    def uuid(self) -> str | None:
        """None turns Inductor's cache off, as it does itself for a pass that cannot say what it is."""
        theirs = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self._users]
        return repr((_source_hash(), self._state, theirs)) if all(theirs) else None

    def __deepcopy__(self, _: object) -> _Pass:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Inductor pickles its settings for cache keys and for its workers, which never run a pass."""
        return _Pass, (self._users, self._state)


class FusingPass(_Pass):
    """Runs on the graph of the forward and backward passes together, before Inductor's own passes."""

    def __init__(self, decompositions: Decompositions, state: str, users: Any) -> None:
        super().__init__(users, hashlib.sha256(_CREDENTIALS.sub("", state).encode()).hexdigest())
        self._decompositions, self._kept = decompositions.everything, decompositions.held_back

    def __call__(self, graph: Graph) -> None:
        with editing(graph):
            self._rewrite(graph)
        super().__call__(graph)

    def _rewrite(self, graph: Graph) -> None:
        graph.eliminate_dead_code()
        before = layouts.strides_of(graph)
        is_frozen = config.freezing and not any("tangents" in node.name for node in graph.find_nodes(op="placeholder"))
        offers = Offers(graph, session.current().serves, self._decompositions, is_frozen)
        for offer in offers_to_take(graph, offers, _worth_taking):
            for old, new in offer.replacements.items():
                old.replace_all_uses_with(new)
                before[new] = before[old]
        stable_topological_sort(graph)
        graph.eliminate_dead_code()
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.convolution_backward.default):
            _drop_unused_gradients(node)
        decompose(graph, self._decompositions, self._kept, before)
        layouts.propagate(graph, before)
        graph.eliminate_dead_code()
        for node in graph.nodes:
            # Inductor keeps to an operation's strides only if its node lists them.
            if operation_of(node)[0] in ops.CALLS:
                node.meta["eager_input_vals"] = map_arg((node.args, node.kwargs), value)


class ConstantsPass(_Pass):
    """Runs after freezing, when it is known which weights really became constants."""

    def __call__(self, graph: Graph) -> None:
        for node in graph.find_nodes(op="call_function", target=ops.conv):
            if node.args[1].op != "get_attr":
                node.update_arg(len(node.args) - 1, False)
        super().__call__(graph)


def _drop_unused_gradients(backward: Node) -> None:
    """Leaves a convolution's backward node with the gradients that hipfind has not taken over."""
    dy, *_, asked = backward.args
    wanted = [bool(is_asked and result(backward, index)) for index, is_asked in enumerate(asked)]
    if wanted == list(asked):
        return
    if wanted == [False, False, True] and (dbias := result(backward, 2)):
        axes = [0, *range(2, value(dy).dim())]
        dbias.replace_all_uses_with(Builder(backward)(torch.ops.aten.sum.dim_IntList, dy, axes))
        backward.graph.erase_node(dbias)
        backward.graph.erase_node(backward)
    else:
        backward.update_arg(len(backward.args) - 1, wanted)
        evaluate(backward)


def _worth_taking(offers: list[Offer]) -> set[Node]:
    """Finds all the graph's problems in one batch. Where sizes are symbolic, each call decides for itself instead."""
    active, routes, taken = session.current(), {}, set()
    for offer in offers:
        tensors = [each for each in map(value, offer.call.all_input_nodes) if isinstance(each, Tensor)]
        is_static = not has_free_symbols([value(node) for node in offer.call.all_input_nodes])
        if not is_static:
            taken.add(offer.call)
        if (is_static or active.settings.mode == "hybrid") and (route := _route(offer, tensors[0].device)):
            routes[offer.call] = (tensors[0].device, route)
    with unset_fake_temporarily():
        for device in {device for device, _ in routes.values()}:
            active.router(device).settle([route for place, route in routes.values() if place == device])
    for offer in offers:
        if offer.call in routes and offer.call not in taken:
            device, route = routes[offer.call]
            if route.launcher and _beats_inductor(route, offer, device):
                taken.add(offer.call)
            elif route.launcher and not route.row.calls:
                route.row.leave("Inductor is faster, since it fuses the element-wise steps elsewhere")
    return {offer.call for offer in offers if all(each.call in taken for each in (offer, *offer.needs))}


def _route(offer: Offer, device: torch.device) -> Route | None:
    with unset_fake_temporarily():
        try:
            return route_for(offer.described(), device)
        except HipfindError:
            return None


def _beats_inductor(route: Route, offer: Offer, device: torch.device) -> bool:
    """Inductor calls the vendor's convolution, and does the other steps in one pass at most."""
    bare_us = route.measured and route.measured.baseline.get("bare_time_us")
    if not (route.measured and bare_us and offer.call.target is ops.conv):
        return True
    pass_us = roofline.memory_us(session.current().router(device).runtime.device, offer.pass_bytes) + _LAUNCH_US
    return bool(route.measured.time_us < bare_us + (pass_us if offer.pass_bytes else 0))


@cache
def _source_hash() -> str:
    sources = files("hipfind.torch.compiled").iterdir()
    texts = sorted(each.read_bytes() for each in sources if each.name.endswith(".py"))
    return hashlib.sha256(b"".join(texts)).hexdigest()
