"""Instance norms as group norms, in the graph that Dynamo gives.

PyTorch computes one as a batchnorm of a view that joins the batch to the channels. With channels last that view is a
copy, and it parts the norm from its activation.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule
from torch.nn import functional

from hipfind.torch.compiled.layouts import hint

_PARAMETERS = ("input", "running_mean", "running_var", "weight", "bias", "use_input_stats", "momentum", "eps")


def is_group_norm(call: Mapping[str, Any], like: torch.Tensor, needs_gradient: bool) -> bool:
    """One that needs a gradient is not, since a group norm saves its statistics in the type of its input.

    `call` has the arguments by name, and `like` has the shape of the input.
    """
    has_running = any(call.get(name) is not None for name in ("running_mean", "running_var"))
    if needs_gradient or has_running or call.get("use_input_stats", True) is not True or like.dim() < 3:
        return False
    return isinstance(like.shape[1], int) and all(map(hint, like.shape))


def as_group_norms(module: GraphModule) -> None:
    graph = module.graph
    norms = graph.find_nodes(op="call_function", target=functional.instance_norm)
    for node in norms:
        call, y = dict(zip(_PARAMETERS, node.args, strict=False)) | dict(node.kwargs), node.meta.get("example_value")
        if y is None or not is_group_norm(call, y, y.requires_grad):
            continue
        with graph.inserting_before(node):
            x = graph.call_method("contiguous", (call["input"],))
            terms = (call.get("weight"), call.get("bias"), call.get("eps", 1e-5))
            normed = graph.call_function(torch.group_norm, (x, y.shape[1], *terms))
            node.replace_all_uses_with(graph.call_method("to", (normed, y.dtype)), propagate_meta=True)
        graph.erase_node(node)
    if norms:
        module.recompile()
