"""The calls that a program makes in eager mode, as a graph like the one that the compile back end would be given."""

from __future__ import annotations

import copy
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import Graph, Node
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from hipfind.torch.compiled.nodes import name_of
from hipfind.torch.compiled.pooling import POOLINGS
from hipfind.torch.compiled.row_norms import OPERATORS

aten = torch.ops.aten


class Fakes:
    """Makes tensors that have another's form and no memory. The meta device stands for the one that would be used."""

    def __init__(self) -> None:
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)

    def __call__(self, tensor: Tensor) -> Tensor | None:
        """None if it is not dense."""
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            return None
        device = torch.device("cuda:0" if torch.cuda.device_count() else "cpu") if tensor.is_meta else tensor.device
        form = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        return FakeTensor(self._mode, form, device)


class CallGraph:
    def __init__(self, fake: Fakes) -> None:
        self._fake = fake
        self._graph = Graph()
        self._nodes = WeakIdKeyDictionary()
        """For each living tensor, the node that last wrote it."""

    def add(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        op, args, kwargs = _as_traced(op, args, kwargs)
        node = self._graph.call_function(op, *tree_map_only(Tensor, self._node, (tuple(args), dict(kwargs))))
        if isinstance(result, Tensor):
            self._bind(result, node)
        elif isinstance(result, tuple | list):
            for index, each in enumerate(result):
                if isinstance(each, Tensor) and not (op is aten.native_batch_norm.default and index > 2):
                    self._bind(each, self._graph.call_function(operator.getitem, (node, index)))

    def finished(self) -> Graph:
        """A copy. Its outputs are the values that no later call read."""
        graph = copy.deepcopy(self._graph)
        unread = [node for node in graph.nodes if node.op == "call_function" and not node.users]
        graph.output([node for node in unread if not _is_by_product(node)])
        return graph

    def _node(self, tensor: Tensor) -> Node:
        if tensor not in self._nodes:
            is_weight = isinstance(tensor, torch.nn.Parameter)
            self._bind(
                tensor, self._graph.create_node("get_attr" if is_weight else "placeholder", f"given{id(tensor)}")
            )
        return self._nodes[tensor]

    def _bind(self, tensor: Tensor, node: Node) -> None:
        self._nodes[tensor] = node
        node.meta["val"] = self._fake(tensor)


def _is_by_product(node: Node) -> bool:
    """A norm's saved statistic, a pooling's indices, or the alias under which autograd saves a tensor."""
    if node.target is operator.getitem:
        makers = ("native_batch_norm", "native_group_norm", *OPERATORS, *POOLINGS)
        return name_of(node.args[0]) in makers and node.args[1] > 0
    return node.target is aten.detach.default and len(node.args[0].users) > 1


def _as_traced(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Sequence[Any], Mapping[str, Any]]:
    """Tracing spells the vendors' batchnorms and a cast in other ways."""
    if op in (aten.cudnn_batch_norm.default, aten.miopen_batch_norm.default):
        return aten.native_batch_norm.default, args, kwargs
    if op in (aten.cudnn_batch_norm_backward.default, aten.miopen_batch_norm_backward.default):
        x, dy, *vectors, epsilon = args[:8]
        return aten.native_batch_norm_backward.default, (dy, x, *vectors, True, epsilon, [True] * 3), kwargs
    if op is aten._to_copy.default and kwargs.get("dtype") and kwargs.get("device") in (None, args[0].device):
        return torch.ops.prims.convert_element_type.default, (args[0], kwargs["dtype"]), {}
    return op, args, kwargs
