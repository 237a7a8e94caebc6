"""The passes that hipfind adds to Inductor's."""

from __future__ import annotations

import copy
import hashlib
from functools import cache
from importlib.resources import files
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph, Node, map_arg

from hipfind.torch.compiled import layouts, ops
from hipfind.torch.compiled.buffers import in_buffer, write_in_place
from hipfind.torch.compiled.choice import offers_to_take
from hipfind.torch.compiled.decompositions import Decompositions
from hipfind.torch.compiled.editing import Builder, decompose, editing, evaluate, operation_of
from hipfind.torch.compiled.group_norm_layout import drop_corrections
from hipfind.torch.compiled.grouping import group_small_operators
from hipfind.torch.compiled.joining import is_layer, join_layers
from hipfind.torch.compiled.nodes import result, value
from hipfind.torch.compiled.offers import Offer, OfferContext, Taken, is_frozen
from hipfind.torch.compiled.preparing import prepare
from hipfind.torch.compiled.winning import worth_taking
from hipfind.torch.session import Session


class SharedPass(CustomGraphPass):  # type: ignore[misc]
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

    def __deepcopy__(self, _: object) -> SharedPass:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Inductor pickles its settings for cache keys and for its workers, which never run a pass."""
        return SharedPass, (self._users, self._state)


class FusingPass(SharedPass):
    """Runs on the graph of the forward and backward passes together, before Inductor's own passes."""

    def __init__(self, decompositions: Decompositions, session: Session, state: str, users: Any) -> None:
        super().__init__(users, hashlib.sha256(state.encode()).hexdigest())
        self._session = session
        self._decompositions, self._kept = decompositions.everything, decompositions.held_back

    def __call__(self, graph: Graph) -> None:
        with editing(graph):
            self._rewrite(graph)
        super().__call__(graph)

    def correct_strides(self, graph: Graph) -> bool:
        """Gives the nodes the strides of a run, where the trace has others. Returns whether any may have changed."""
        return False

    def context(self, graph: Graph) -> OfferContext:
        return OfferContext(self._session.settings, self._session.serves, self._decompositions, is_frozen(graph))

    def take(self, offers: list[Offer]) -> Taken:
        return worth_taking(self._session, offers)

    def _rewrite(self, graph: Graph) -> None:
        graph.eliminate_dead_code()
        drop_corrections(graph)
        traced, is_corrected, context = layouts.strides_of(graph), self.correct_strides(graph), self.context(graph)
        prepare(graph, context)
        before = layouts.strides_of(graph) | traced
        chosen = offers_to_take(graph, context, self.take)
        chosen.concatenations.share_buffers(chosen.offers, before)
        for offer in chosen.offers:
            for old, new in offer.replacements.items():
                old.replace_all_uses_with(new)
                before[new] = before[old]
        stable_topological_sort(graph)
        graph.eliminate_dead_code()
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.convolution_backward.default):
            _drop_unused_gradients(node)
        decompose(graph, self._decompositions, self._kept, before)
        layouts.propagate(graph, before, stale=set(graph.nodes) if is_corrected else ())
        graph.eliminate_dead_code()
        for node in graph.nodes:
            # Inductor keeps to an operation's strides only if its node lists them.
            if operation_of(node)[0] in ops.BINDINGS:
                node.meta["eager_input_vals"] = map_arg((node.args, node.kwargs), value)


class ConstantsPass(SharedPass):
    """Runs after freezing, when it is known which weights really became constants."""

    def __call__(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.target in ops.CONVS and node.args[1].op != "get_attr":
                node.update_arg([each.name for each in ops.conv._schema.arguments].index("constant_weights"), False)
        super().__call__(graph)


class HostTimePass(SharedPass):
    """Runs last, on the forward and the backward graph apart, and leaves fewer calls for Python to make.

    It handles its own faults, since a backward graph is compiled at its first call, after the back end has returned.
    """

    def __init__(self, session: Session, users: Any) -> None:
        super().__init__(users)
        self._session = session

    def __call__(self, graph: Graph) -> None:
        super().__call__(graph)
        if not any(is_layer(node) or node.target is in_buffer for node in graph.nodes):
            return
        stable_topological_sort(graph)
        untouched = copy.deepcopy(graph)
        try:
            with editing(graph):
                group_small_operators(graph)
                slices = write_in_place(graph)
                if not config.cpp_wrapper:
                    join_layers(graph, slices)
        except Exception as error:
            graph.owning_module.graph = untouched
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            self._session.warn(f"cannot join a graph's layers, and calls them one by one ({cause})")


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


@cache
def _source_hash() -> str:
    sources = [*files("hipfind.torch.compiled").iterdir(), *files("hipfind.torch.operations").iterdir()]
    texts = sorted(each.read_bytes() for each in sources if each.name.endswith(".py"))
    return hashlib.sha256(b"".join(texts)).hexdigest()
