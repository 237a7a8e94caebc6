"""What an operation's reference provides to verification.

A reference is float64 NumPy written from the operation's definition, and shares no index code with the kernels. It
works on *selections*: one sorted array of distinct indices per axis, standing for their cross product. A small output
is selected whole and a large one at a few indices per axis, so one piece of code serves both.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]
Selection = tuple[NDArray[np.int64], ...]


@dataclass(frozen=True)
class Uniform:
    """Random input values, made on the device. An integer tensor gets whole numbers from `low` to below `high`."""

    low: float = -1.0
    high: float = 1.0


class Inputs(Protocol):
    """The values that the input tensors held before the kernels ran."""

    scalars: Mapping[str, float]

    def take(self, name: str, selection: Selection) -> Values:
        """The selected elements in logical order, as `tensor[np.ix_(*selection)]` would give them."""


@dataclass(frozen=True)
class Expected:
    values: Values
    tolerance: Values | float
    """The absolute error allowed at each element, on top of one rounding to the output's type. 0 for indices."""


class Reference(ABC):
    def distribution(self, name: str) -> Uniform:
        """How to fill an input."""
        return Uniform()

    def contents(self, name: str) -> NDArray[Any] | None:
        """Chosen values for an input, in place of random ones: in logical order, and broadcast to its lengths."""
        return None

    @abstractmethod
    def cost(self, name: str, counts: tuple[int, ...]) -> int:
        """Roughly the element operations that `expected` needs for a selection with these counts per axis."""

    @abstractmethod
    def expected(self, name: str, selection: Selection, inputs: Inputs) -> Expected:
        """The right values of an output at a selection."""
