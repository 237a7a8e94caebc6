"""The norms in PyTorch, which has other operators for each."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from torch import Tensor

from hipfind.solvers.common.baseline import Peer
from hipfind.solvers.norm.batch import baseline as batch
from hipfind.solvers.norm.description import NormProblem
from hipfind.solvers.norm.group import baseline as group
from hipfind.solvers.norm.layer import baseline as layer

_PEERS: dict[str, Callable[..., Peer]] = {
    "batchnorm": batch.peer,
    "groupnorm": group.peer,
    "layernorm": layer.peer,
    "rmsnorm": layer.peer,
}


def peer(problem: NormProblem, tensors: Mapping[str, Tensor]) -> Peer:
    return _PEERS[problem.operation](problem, tensors)
