"""Recording a PyTorch model's workload: its convolutions, norms, poolings and reductions. It needs PyTorch."""

from __future__ import annotations

import json
import operator
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from hipfind.client.graph_problems import GraphProblems, read_graph
from hipfind.client.problems import Json, allows_tf32, blank, suggests_channels_last

# Under inference_mode these arrive whole, and otherwise as the operators that they are made of.
_COMPOSITES = re.compile(
    r"(conv|conv_transpose|max_pool|avg_pool|adaptive_avg_pool)\dd|_convolution_mode"
    r"|(batch|group|instance)_norm|_batch_norm_impl_index|relu6_?"
)
_KEEPS_LAYOUT = re.compile(r".*(convolution|pool|batch_norm|group_norm|upsample).*")


class LeftOutWarning(UserWarning):
    """A recorded workload lacks some of the model's layers."""


def record_workload(model: Any, *args: Any, **kwargs: Any) -> str:
    """The workload of `model(*args, **kwargs)` and, if any output needs gradients, of its backward pass.

    The model's gradients and buffers, such as running statistics, are left as they were. A LeftOutWarning
    lists the layers that are no problem of hipfind's.
    """
    return _record(Recorder(), model, args, kwargs)


def record_fused_workload(model: Any, *args: Any, **kwargs: Any) -> str:
    """As `record_workload`, with the element-wise steps after a convolution or a norm as part of its problem."""
    return _record(Recorder(fused=True), model, args, kwargs)


def _record(recorder: Recorder, model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        with recorder:
            outputs = _needing_gradients(model(*args, **kwargs))
            inputs = _needing_gradients((args, kwargs, list(model.parameters())))
            if outputs and inputs:
                torch.autograd.grad(outputs, inputs, [torch.ones_like(out) for out in outputs], allow_unused=True)
    finally:
        with torch.no_grad():
            for buffer, saved in buffers:
                buffer.copy_(saved)
    if left_out := recorder.left_out:
        listed = "; ".join(f"{what} (calls: {calls})" for what, calls in left_out.items())
        warnings.warn(f"the workload leaves out {listed}", LeftOutWarning, stacklevel=3)
    return str(recorder.workload)


def _needing_gradients(nest: object) -> list[Any]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]


def _laid_out(name: str, args: Sequence[Any], result: Any) -> Any:
    """The meta device makes some layers' results channels-first where a real one keeps the layout of their inputs."""
    inputs = [each for each in args if isinstance(each, Tensor) and each.is_meta]
    deciding = inputs[1:] if name == "convolution_backward" else inputs  # its first is the gradient
    if not (_KEEPS_LAYOUT.fullmatch(name) and any(map(suggests_channels_last, deciding))):
        return result
    return tree_map_only(Tensor, lambda it: blank(it.shape, it.dtype, True) if it.dim() > 3 else it, result)


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    """Records whatever runs inside `with Recorder() as recorder`, on any device, the meta device included.

    With `fused`, the element-wise steps after a convolution or a norm become part of its problem.
    """

    def __init__(self, fused: bool = False) -> None:
        super().__init__()
        self._fused = fused
        self._graph = Graph()
        self._nodes = WeakIdKeyDictionary()
        """For each living tensor, the node that last wrote it."""
        self._read: GraphProblems | None = None

    @property
    def problems(self) -> list[Json]:
        """One for each call, in order."""
        return self._problems().problems

    @property
    def left_out(self) -> Counter[str]:
        """The operators that have no problem, each with the reason, and how often they were called."""
        return self._problems().left_out

    @property
    def workload(self) -> str:
        """JSON Lines, as `hipfind tune` reads them."""
        return "".join(json.dumps(problem) + "\n" for problem in self.problems)

    def _problems(self) -> GraphProblems:
        self._read = self._read or read_graph(self._graph, self._fused)
        return self._read

    def __torch_dispatch__(self, op: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "aten" and _COMPOSITES.fullmatch(op.overloadpacket.__name__):
            with self:
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = _laid_out(op.overloadpacket.__name__, args, op(*args, **kwargs))
        self._read = None
        node = self._graph.call_function(op, *tree_map_only(Tensor, self._node, (tuple(args), kwargs)))
        node.meta["tf32"] = any(allows_tf32(each.dtype, each.is_cuda) for each in args[:1] if isinstance(each, Tensor))
        if isinstance(result, Tensor):
            self._bind(result, node)
        elif isinstance(result, tuple | list):
            for index, each in enumerate(result):
                if isinstance(each, Tensor):
                    self._bind(each, self._graph.call_function(operator.getitem, (node, index)))
        return result

    def _node(self, tensor: Tensor) -> Node:
        if tensor not in self._nodes:
            self._bind(tensor, self._graph.placeholder("given"))
        return self._nodes[tensor]

    def _bind(self, tensor: Tensor, node: Node) -> None:
        self._nodes[tensor] = node
        if tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized:
            node.meta["val"] = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
