"""Instance norms as group norms, in the graph that Dynamo gives or as they are called.

PyTorch computes one as a batchnorm of a view that joins the batch to the channels. With channels last that view is a
copy, and it parts the norm from its activation.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Proxy, map_arg
from torch.fx.proxy import GraphAppendingTracer
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hipfind.torch.compiled.layouts import hint

_PARAMETERS = ("input", "running_mean", "running_var", "weight", "bias", "use_input_stats", "momentum", "eps")


def is_group_norm(call: Mapping[str, Any], like: torch.Tensor) -> bool:
    """`call` has the arguments by name, and `like` has the shape of the input."""
    has_running = any(call.get(name) is not None for name in ("running_mean", "running_var"))
    if has_running or call.get("use_input_stats", True) is not True or like.dim() < 3:
        return False
    return isinstance(like.shape[1], int) and all(map(hint, like.shape))


def _group_norm(call: Mapping[str, Any], like: torch.Tensor, needs_gradient: bool) -> Any:
    """`call` has tensors, or proxies that add nodes to a graph. `like` has the shape and the type of the result.

    A group norm saves its statistics in the type of its input, and 16 bits are too few for a gradient. So that one is
    written in fp32. Our kernels leave the casts out, since their statistics are always fp32.
    """
    x, weight, bias = call["input"].contiguous(), call.get("weight"), call.get("bias")
    if needs_gradient and like.element_size() == 2:
        x, weight, bias = (None if each is None else each.float() for each in (x, weight, bias))
    return torch.group_norm(x, like.shape[1], weight, bias, call.get("eps", 1e-5)).to(like.dtype)


def as_group_norms(module: GraphModule) -> None:
    graph = module.graph
    proxy_of = partial(Proxy, tracer=GraphAppendingTracer(graph))
    norms = graph.find_nodes(op="call_function", target=functional.instance_norm)
    for node in norms:
        call, y = dict(zip(_PARAMETERS, node.args, strict=False)) | dict(node.kwargs), node.meta.get("example_value")
        if y is None or not is_group_norm(call, y):
            continue
        with graph.inserting_before(node):
            normed = _group_norm(map_arg(call, proxy_of), y, y.requires_grad)
        node.replace_all_uses_with(normed.node, propagate_meta=True)
        graph.erase_node(node)
    if norms:
        module.recompile()


class GroupNormMode(TorchFunctionMode):  # type: ignore[misc]
    """Does the same to the calls inside a block, for a recorder that has no such graph."""

    def __torch_function__(self, function: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if function is functional.instance_norm:
            call = dict(zip(_PARAMETERS, args, strict=False)) | (kwargs or {})
            x, weight, bias = call["input"], call.get("weight"), call.get("bias")
            given = [each for each in (x, weight, bias) if each is not None]
            needs_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in given)
            # Outside a graph, a GPU's group norm takes only one type.
            is_one_type = all(each.dtype == x.dtype for each in given) or (needs_gradient and x.element_size() == 2)
            if is_one_type and is_group_norm(call, x):
                return _group_norm(call, x, needs_gradient)
        return function(*args, **(kwargs or {}))
