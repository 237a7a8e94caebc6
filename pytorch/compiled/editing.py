"""Adding nodes to a graph that is already traced, each with the fake value that Inductor expects it to have."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from hipfind.torch.compiled.nodes import CAST, value

_INHERITED = ("stack_trace", "nn_module_stack", "seq_nr", "partitioner_tag", "recompute", "ac_graph_id", "custom")


@contextmanager
def editing(graph: Graph) -> Iterator[None]:
    """Inside, operators run on the graph's fake tensors as they did while it was traced."""
    tensors = [value(node) for node in graph.nodes if isinstance(value(node), torch.Tensor)]
    fake_mode = detect_fake_mode(tensors[:1]) or nullcontext()
    with fake_mode, enable_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
        yield


class Builder:
    """New nodes go before the anchor. They belong to the pass, forward or backward, and to the checkpoint of `like`."""

    def __init__(self, anchor: Node, like: Node | None = None) -> None:
        self._anchor, self._meta = anchor, (like or anchor).meta

    def __call__(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        with self._anchor.graph.inserting_before(self._anchor):
            node = self._anchor.graph.call_function(target, args, kwargs)
        node.meta.update({key: self._meta[key] for key in _INHERITED if key in self._meta})
        evaluate(node)
        return node

    def without_mutation(self, operation: Any, *args: Any) -> Node:
        """For an operation that writes to some of its arguments: their new values follow its own results.

        The passes need a graph without mutations. After them, Inductor lets the operation write in place again.
        """
        names = [parameter.name for parameter in operation._schema.arguments]
        return self(auto_functionalized, operation, **dict(zip(names, args, strict=True)))

    def item(self, node: Node, index: int) -> Node:
        return self(operator.getitem, node, index)

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if value(node).dtype == dtype else self(CAST, node, dtype)

    def inline(self, function: Callable[..., Any], *nodes: Node | None, decompositions: Mapping[Any, Any]) -> Any:
        """Adds the operators that `function` calls on these nodes' values, and returns its result as nodes."""
        given = [node for node in nodes if node is not None]

        def traced(*values: Any) -> Any:
            remaining = iter(values)
            return function(*(None if node is None else next(remaining) for node in nodes))

        # Aliases, since the tracer tells its inputs apart by identity.
        inputs = [each.detach() if isinstance(each, torch.Tensor) else each for each in map(value, given)]
        graph = make_fx(traced, decompositions)(*inputs).graph
        graph.eliminate_dead_code()
        copies = dict(zip(graph.find_nodes(op="placeholder"), given, strict=True))
        for node in graph.nodes:
            if node.op == "call_function":
                args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
                copies[node] = self(node.target, *args, **kwargs)
        return map_arg(graph.output_node().args[0], copies.__getitem__)


def operation_of(node: Node) -> tuple[Any, Sequence[Any]]:
    """What the node calls, and the arguments in their order. It sees through `Builder.without_mutation`."""
    if node.target is auto_functionalized:
        return node.args[0], [node.kwargs.get(parameter.name) for parameter in node.args[0]._schema.arguments]
    return node.target, node.args


def evaluate(node: Node) -> None:
    args, kwargs = map_arg((node.args, node.kwargs), value)
    node.meta["val"] = node.target(*args, **kwargs)
    node.meta.pop("tensor_meta", None)
    node.meta.pop("eager_input_vals", None)


def decompose(
    graph: Graph, decompositions: Mapping[Any, Any], targets: Collection[Any], before: dict[Node, Any]
) -> None:
    """Replaces the nodes with these targets by what Inductor would have been given.

    A node that takes another's place also gets its entry in `before`, the values of the traced graph.
    """
    for node in list(graph.nodes):
        if node.op != "call_function" or node.target not in targets:
            continue
        inputs = node.all_input_nodes

        def call(*values: Any, node: Node = node, inputs: list[Node] = inputs) -> Any:
            args, kwargs = map_arg((node.args, node.kwargs), dict(zip(inputs, values, strict=True)).__getitem__)
            return node.target(*args, **kwargs)

        new = Builder(node).inline(call, *inputs, decompositions=decompositions)
        olds = [node] if isinstance(new, Node) else list(node.users)
        for old in olds:
            successor = new if old is node else new[old.args[1]]
            if successor is not None:
                old.replace_all_uses_with(successor)
                before.setdefault(successor, before.get(old, value(old)))
            graph.erase_node(old)
        if node not in olds:
            graph.erase_node(node)
