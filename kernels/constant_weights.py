"""An invoker in two parts, for weights that do not change: what is done once, and what is done on every call."""

from __future__ import annotations

from typing import NamedTuple

from hipfind.kernels.dtypes import DType
from hipfind.kernels.invoker import WORKSPACE_ALIGNMENT, Arg, InvokerPlan, Launch, TensorArg, TensorSlot, WorkspaceArg

PREPARED = "prepared"
"""The name of the tensor of bytes that the first part writes and the second reads."""


class SplitInvoker(NamedTuple):
    """Both are ordinary invokers. Each takes only the tensors that it lists."""

    prepare: InvokerPlan
    run: InvokerPlan


def split(invoker: InvokerPlan) -> SplitInvoker | None:
    """The two parts, or None where no launch depends on the weights alone."""
    starts: dict[range, int] = {}
    size = 0
    for part in dict.fromkeys(launch.prepares for launch in invoker.launches if launch.prepares):
        starts[range(part.workspace_offset, part.workspace_offset + part.size_bytes)] = size
        size += -(-part.size_bytes // WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT
    if not starts:
        return None

    def moved(arg: Arg) -> Arg:
        for part, start in starts.items():
            if isinstance(arg, WorkspaceArg) and arg.workspace_offset in part:
                return TensorArg(tensor=PREPARED, offset_bytes=start + arg.workspace_offset - part.start)
        return arg

    def launches(preparing: bool) -> tuple[Launch, ...]:
        chosen = (launch for launch in invoker.launches if bool(launch.prepares) == preparing)
        return tuple(one.model_copy(update={"args": tuple(map(moved, one.args)), "prepares": None}) for one in chosen)

    written = TensorSlot(
        lengths=(size,), strides=(1,), dtype=DType.UINT8, access="out", alignment_bytes=WORKSPACE_ALIGNMENT
    )
    read = written.model_copy(update={"access": "in"})
    first, second = launches(preparing=True), launches(preparing=False)
    named = {arg.tensor for launch in first for arg in launch.args if isinstance(arg, TensorArg)}
    weights = {name: slot for name, slot in invoker.tensors.items() if name in named}
    return SplitInvoker(
        _with(invoker, first, weights | {PREPARED: written}), _with(invoker, second, invoker.tensors | {PREPARED: read})
    )


def _with(invoker: InvokerPlan, launches: tuple[Launch, ...], tensors: dict[str, TensorSlot]) -> InvokerPlan:
    uses_workspace = any(isinstance(arg, WorkspaceArg) for launch in launches for arg in launch.args)
    workspace_bytes = invoker.workspace_bytes if uses_workspace else 0
    return invoker.model_copy(update={"launches": launches, "tensors": tensors, "workspace_bytes": workspace_bytes})
