"""PyTorch 2.14 traces a cpu group norm's result as channels first, although the operator keeps channels last.

Inductor does not notice, since it takes the norm apart. We keep it whole, so its result is traced with a copy into the
true layout. That copy is taken out again before any pass looks at the graph.
"""

from __future__ import annotations

import operator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.fx import Graph

from hipfind.torch.operations.forms import PYTORCH_RELEASE

aten = torch.ops.aten
_is_inside = ContextVar("is_inside", default=False)


def _in_true_layout(x: Tensor, *rest: Any) -> Any:
    if x.device.type != "cpu" or _is_inside.get() or x.is_contiguous():
        return NotImplemented
    token = _is_inside.set(True)
    try:
        y, *statistics = aten.native_group_norm.default(x, *rest)
    finally:
        _is_inside.reset(token)
    return y.contiguous(memory_format=suggest_memory_format(x)), *statistics


CORRECTIONS = {aten.native_group_norm.default: _in_true_layout} if PYTORCH_RELEASE >= (2, 14) else {}


def drop_corrections(graph: Graph) -> None:
    for norm in graph.find_nodes(op="call_function", target=aten.native_group_norm.default) if CORRECTIONS else ():
        x = norm.args[0].meta["val"]
        if x.device.type != "cpu" or (layout := suggest_memory_format(x)) == torch.contiguous_format:
            continue
        for y in [each for each in norm.users if each.target is operator.getitem and each.args[1] == 0]:
            copy, *others = y.users or [y]
            is_only_copied = not others and copy.target is aten.clone.default
            if is_only_copied and copy.kwargs.get("memory_format") == layout:
                y.meta["val"] = copy.meta["val"]
                norm.meta["val"] = (y.meta["val"], *norm.meta["val"][1:])
                copy.replace_all_uses_with(y)
                graph.erase_node(copy)
