"""The passes that hipfind adds to Inductor's."""

from __future__ import annotations

import hashlib
from functools import cache
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.pattern_matcher import stable_topological_sort
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, Node, map_arg

from hipfind.client.chains import find_chains, value
from hipfind.kernels.errors import HipfindError
from hipfind.solvers import roofline
from hipfind.torch import session
from hipfind.torch.compiled import layouts, ops
from hipfind.torch.compiled.decompositions import Decompositions
from hipfind.torch.compiled.editing import decompose
from hipfind.torch.compiled.offers import Offer, Offers
from hipfind.torch.route import Route
from hipfind.torch.sites import route_for

_LAUNCH_US = 1.5
"""What one more small kernel adds to a graph's time."""


class _Pass(CustomGraphPass):  # type: ignore[misc]
    """Inductor has one slot for each kind of pass, so this also runs the one that the user had put there."""

    def __init__(self, users: Any, state: str = "") -> None:
        self._users = list(users) if isinstance(users, list | tuple) else [users] if users else []
        self._state = state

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
        super().__init__(users, state)
        self._decompositions, self._kept = decompositions.everything, decompositions.held_back

    def __call__(self, graph: Graph) -> None:
        values = [value(node) for node in graph.nodes]
        if fake_mode := detect_fake_mode([each for each in values if isinstance(each, Tensor)][:1]):
            with fake_mode, enable_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
                self._rewrite(graph)
        super().__call__(graph)

    def _rewrite(self, graph: Graph) -> None:
        graph.eliminate_dead_code()
        before = layouts.strides_of(graph)
        is_frozen = config.freezing and not any("tangents" in node.name for node in graph.find_nodes(op="placeholder"))
        offers = list(Offers(graph, session.current().serves, self._decompositions, is_frozen).all(find_chains(graph)))
        taken = _worth_taking(offers)
        for offer in offers:
            for old, new in (offer.replacements if offer.call in taken else offer.otherwise).items():
                if old is not None:
                    old.replace_all_uses_with(new)
                    before[new] = before[old]
        stable_topological_sort(graph)
        graph.eliminate_dead_code()
        decompose(graph, self._decompositions, self._kept, before)
        layouts.propagate(graph, before)
        graph.eliminate_dead_code()
        for node in graph.nodes:
            if node.target in ops.CALLS:  # Inductor keeps to an operation's strides only if its node lists them
                node.meta["eager_input_vals"] = map_arg((node.args, node.kwargs), value)


class ConstantsPass(_Pass):
    """Runs after freezing, when it is known which weights really became constants."""

    def __call__(self, graph: Graph) -> None:
        for node in graph.find_nodes(op="call_function", target=ops.conv):
            if node.args[1].op != "get_attr":
                node.update_arg(len(node.args) - 1, False)
        super().__call__(graph)


def _worth_taking(offers: list[Offer]) -> set[Node]:
    """Finds all the graph's problems in one batch. Where sizes are symbolic, each call decides for itself instead."""
    active, routes, taken = session.current(), {}, set()
    for offer in offers:
        tensors = [each for each in map(value, offer.call.all_input_nodes) if isinstance(each, Tensor)]
        is_static = all(isinstance(length, int) for tensor in tensors for length in tensor.shape)
        if not is_static:
            taken.add(offer.call)
        if (is_static or active.settings.mode == "hybrid") and (route := _route(offer.call, tensors[0].device)):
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


def _route(call: Node, device: torch.device) -> Route | None:
    with unset_fake_temporarily():
        describe, options, _, tensors = ops.CALLS[call.target](*map_arg(call.args, _example))
        try:
            return route_for(describe(*options, **tensors), device)
        except HipfindError:
            return None


def _example(node: Node) -> Tensor:
    tensor = value(node)
    lengths, strides = ([layouts.hint(size) for size in sizes] for sizes in (tensor.shape, tensor.stride()))
    return torch.empty_strided(lengths, strides, dtype=tensor.dtype, device="meta")


def _beats_inductor(route: Route, offer: Offer, device: torch.device) -> bool:
    """Inductor calls the vendor's convolution, and does the other steps in one pass at most."""
    bare_us = route.measured and route.measured.baseline.get("bare_time_us")
    if not (route.measured and bare_us and offer.call.target is ops.conv):
        return True
    pass_us = roofline.memory_us(session.current().router(device).runtime.device, offer.pass_bytes) + _LAUNCH_US
    return bool(route.measured.time_us < bare_us + (pass_us if offer.pass_bytes else 0))


@cache
def _source_hash() -> str:
    sources = [*files("hipfind.torch.compiled").iterdir(), files("hipfind.client") / "chains.py"]
    texts = sorted(each.read_bytes() for each in sources if each.name.endswith(".py"))
    return hashlib.sha256(b"".join(texts)).hexdigest()
