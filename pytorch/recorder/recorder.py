"""Recording the problems of whatever PyTorch code runs inside a block."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from hipfind.torch.compiled.instance_norms import GroupNormMode
from hipfind.torch.operations.binding import Json
from hipfind.torch.operations.forms import Form, blank
from hipfind.torch.recorder.call_graph import CallGraph, Fakes
from hipfind.torch.recorder.eager_problems import is_of_interest, problems_of_call
from hipfind.torch.recorder.graph_problems import problems_of_graph

# Under inference_mode these arrive whole, and otherwise as the operators that they are made of.
_COMPOSITES = re.compile(
    r"(conv|conv_transpose|max_pool|avg_pool|adaptive_avg_pool)\dd|adaptive_max_pool1d|_convolution_mode"
    r"|(batch|group|instance|layer|rms)_norm|_batch_norm_impl_index|relu6_?"
    r"|linear|matmul|dropout|pad|to|type_as|contiguous|chunk"
)
_KEEPS_LAYOUT = re.compile(r".*(convolution|pool|batch_norm|group_norm|upsample).*")


def as_workload(problems: Sequence[Json]) -> str:
    """JSON Lines, as `hipfind tune` reads them."""
    return "".join(json.dumps(problem) + "\n" for problem in problems)


def _laid_out(name: str, args: Sequence[Any], result: Any) -> Any:
    """The meta device makes some layers' results channels-first where a real one keeps the layout of their inputs."""
    inputs = [each for each in args if isinstance(each, Tensor) and each.is_meta]
    deciding = inputs[1:] if name == "convolution_backward" else inputs  # its first is the gradient
    if not (_KEEPS_LAYOUT.fullmatch(name) and any(Form.of(each).suggests_channels_last for each in deciding)):
        return result
    return tree_map_only(Tensor, lambda it: blank(it.shape, it.dtype, True) if it.dim() > 3 else it, result)


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    """Records whatever runs inside `with Recorder() as recorder`, on any device, the meta device included.

    The problems are eager mode's. With `fused`, they are those that the compile back end makes of the same calls, taken
    as one graph.
    """

    def __init__(self, fused: bool = False) -> None:
        super().__init__()
        self._fake = Fakes()
        self._graph = CallGraph(self._fake) if fused else None
        self._rewrites = GroupNormMode() if fused else nullcontext()
        self._eager_problems: list[Json] = []
        self.left_out: Counter[str] = Counter()
        """The operators that have no problem, each with the reason, and how often they were called."""

    def __enter__(self) -> Self:
        self._rewrites.__enter__()
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._rewrites.__exit__(*error)

    @property
    def problems(self) -> list[Json]:
        """One for each call, in order."""
        return problems_of_graph(self._graph.finished()) if self._graph else list(self._eager_problems)

    @property
    def workload(self) -> str:
        return as_workload(self.problems)

    def __torch_dispatch__(self, op: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "aten" and _COMPOSITES.fullmatch(op.overloadpacket.__name__):
            with self, torch._C.DisableTorchFunction():  # which would call the whole operator again
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = _laid_out(op.overloadpacket.__name__, args, op(*args, **kwargs))
        if is_of_interest(op):
            self._read(op, args, kwargs)
        if self._graph:
            self._graph.add(op, args, kwargs, result)
        return result

    def _read(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        name = op.overloadpacket.__name__
        if any(isinstance(each, Tensor) and self._fake(each) is None for each in tree_leaves(args)):
            self.left_out[f"{name}: a tensor is not dense"] += 1
            return
        read = problems_of_call(op, *tree_map_only(Tensor, self._fake, (args, kwargs)))
        self._eager_problems += read.problems
        self.left_out.update(f"{name}: {reason}" for reason in read.left_out)
