"""The workload of one pass of a model."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from hipfind.torch.operations.binding import Json
from hipfind.torch.recorder.graph_problems import problems_of_module
from hipfind.torch.recorder.recorder import Recorder, as_workload


class LeftOutWarning(UserWarning):
    """A recorded workload lacks some of the model's layers."""


def record_workload(model: Any, *args: Any, **kwargs: Any) -> str:
    """The problems that eager mode runs for `model(*args, **kwargs)` and, if any output needs gradients, for its
    backward pass.

    The model's gradients and buffers, such as running statistics, are left as they were. A LeftOutWarning
    lists the layers that are no problem of hipfind's.
    """
    with _recording(model, Recorder()) as recorder:
        _run(recorder, model, args, kwargs)
    return recorder.workload


def record_fused_workload(model: Any, *args: Any, **kwargs: Any) -> str:
    """As `record_workload`, for the problems that `torch.compile(model, backend="hipfind")` runs."""
    # Traced on the meta device, the layers would lose their layouts.
    is_meta = any(each.is_meta for each in _tensors((args, kwargs, list(model.parameters()))))
    with _recording(model, Recorder(fused=is_meta)) as recorder:
        if not is_meta:
            return as_workload(_trace(recorder, model, args, kwargs))
        _run(recorder, model, args, kwargs)
    return recorder.workload


@contextmanager
def _recording(model: Any, recorder: Recorder) -> Iterator[Recorder]:
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        yield recorder
    finally:
        with torch.no_grad():
            for buffer, saved in buffers:
                buffer.copy_(saved)
    if left_out := recorder.left_out:
        listed = "; ".join(f"{what} (calls: {calls})" for what, calls in left_out.items())
        warnings.warn(f"the workload leaves out {listed}", LeftOutWarning, stacklevel=4)


def _run(recorder: Recorder, model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    with recorder:
        outputs = [each for each in _tensors(model(*args, **kwargs)) if each.requires_grad]
        inputs = [each for each in _tensors((args, kwargs, list(model.parameters()))) if each.requires_grad]
        if outputs and inputs:
            torch.autograd.grad(outputs, inputs, [torch.ones_like(out) for out in outputs], allow_unused=True)


def _trace(recorder: Recorder, model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Json]:
    """Dynamo parts the model into the graphs that the back end would get. They run uncompiled, under the recorder."""
    problems: list[Json] = []
    functions: list[CodeType] = []

    def backend(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        functions.append(TracingContext.get_traced_code()[0])
        unchanged = GraphModule(module, copy.deepcopy(module.graph))
        of_one_call = problems_of_module(module, inputs)

        def call(*tensors: Any) -> Any:
            problems.extend(of_one_call)
            with recorder:
                return unchanged(*tensors)

        return call

    try:
        torch.compile(model, backend=backend, dynamic=False)(*args, **kwargs)
    finally:
        for function in functions:  # or each recording would count towards Dynamo's limit on recompiles
            torch._dynamo.reset_code(function)
    return problems


def _tensors(nest: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]
