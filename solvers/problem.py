"""What every operation's problem provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

from hipfind.kernels.dtypes import DType
from hipfind.kernels.errors import HipfindError
from hipfind.kernels.invoker import Access
from hipfind.kernels.tensor import Tensor


class ProblemError(HipfindError, ValueError):
    """A problem cannot be read, or contradicts itself."""


class Operand(NamedTuple):
    tensor: Tensor
    access: Access


class Problem(ABC):
    """One operation in one direction. Subclasses are frozen dataclasses that raise ProblemError when invalid."""

    operation: ClassVar[str]
    """The JSON spelling's `operation`, and how each network config starts."""
    optional_scalars: ClassVar[frozenset[str]] = frozenset()
    """The `scalars` that are fields of the problem too. A plan may build them in, and its invoker then refuses them."""

    direction: str

    @classmethod
    @abstractmethod
    def from_network_config(cls, text: str) -> Self: ...

    @classmethod
    @abstractmethod
    def from_json(cls, value: Mapping[str, Any]) -> Self: ...

    @property
    @abstractmethod
    def network_config(self) -> str:
        """The canonical, lossless string. It starts with the operation and a hyphen, and holds no white space."""

    @abstractmethod
    def to_json(self) -> dict[str, Any]: ...

    @property
    @abstractmethod
    def operands(self) -> Mapping[str, Operand]:
        """The tensors that an invoker takes, by name. The first gives the problem's type and layout."""

    @property
    def scalars(self) -> Mapping[str, float]:
        """The numbers that an invoker takes at run time, with their defaults."""
        return {}

    @property
    @abstractmethod
    def flops(self) -> int:
        """Arithmetic operations by the definition. A multiply-add counts as two."""

    @abstractmethod
    def features(self) -> dict[str, float]:
        """Numbers that describe the problem, sizes as log2, under the same names for every problem of the operation.

        Problems that are near by these tend to share their best configs.
        """

    @property
    def is_fused(self) -> bool:
        """Whether it has load or store steps, such as an activation. A solver must opt in to such problems."""
        return False

    @property
    def bare(self) -> Problem:
        """The problem without its steps. A fused problem starts from this one's best configs."""
        return self

    def unsupported(self) -> str | None:
        """Why no solver can take this valid problem (its type, say), or None."""
        return None

    @property
    def dtype(self) -> DType:
        return next(iter(self.operands.values())).tensor.dtype

    @property
    def moved_bytes(self) -> int:
        """The least memory traffic: each tensor read or written once."""
        return sum(tensor.elements * tensor.dtype.size for tensor, _ in self.operands.values())
