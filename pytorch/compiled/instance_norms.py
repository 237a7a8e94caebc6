"""Instance norms as group norms, in the graph that Dynamo gives.

PyTorch computes one as a batchnorm of a view that joins the batch to the channels. With channels last that view is a
copy, and it parts the norm from its activation.
"""

from __future__ import annotations

import torch
from torch.fx import GraphModule, Node
from torch.nn import functional

_PARAMETERS = ("input", "running_mean", "running_var", "weight", "bias", "use_input_stats", "momentum", "eps")


def as_group_norms(module: GraphModule) -> None:
    """Those that need a gradient stay, since a group norm saves its statistics in the type of its input."""
    graph = module.graph
    norms = graph.find_nodes(op="call_function", target=functional.instance_norm)
    for node in norms:
        call, y = dict(zip(_PARAMETERS, node.args, strict=False)) | dict(node.kwargs), node.meta.get("example_value")
        has_running = any(isinstance(call.get(name), Node) for name in ("running_mean", "running_var"))
        if y is None or y.requires_grad or has_running or call.get("use_input_stats", True) is not True:
            continue
        if y.dim() < 3 or not isinstance(channels := y.shape[1], int) or not channels:
            continue
        with graph.inserting_before(node):
            x = graph.call_method("contiguous", (call["input"],))
            terms = (call.get("weight"), call.get("bias"), call.get("eps", 1e-5))
            normed = graph.call_function(torch.group_norm, (x, channels, *terms))
            node.replace_all_uses_with(graph.call_method("to", (normed, y.dtype)), propagate_meta=True)
        graph.erase_node(node)
    if norms:
        module.recompile()
