"""What an operation's reference provides to verification.

A reference is float64 NumPy written from the operation's definition, and shares no index code with the kernels. It
works on *selections*: one sorted array of distinct indices per axis, standing for their cross product. A small output
is selected whole and a large one at a few indices per axis, so one piece of code serves both.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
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
    either_sign: bool = False
    """Negates half of the values. `Uniform(1, 2, either_sign=True)` has nothing near zero."""
    doublings: int = 0
    """Doubles half of the values, half of those again, and so on, this often at most. Any run of values then has a few
    that stand far out, where plain 16-bit values would tie for the largest."""
    whole: bool = False
    """Cuts off the fractions, which makes ties."""
    nan_share: float = 0.0
    infinity_share: float = 0.0
    """The share of values that are infinite, half of them with each sign."""


@dataclass(frozen=True, eq=False)
class Placed:
    """Values for chosen elements of an input, in place of the random ones."""

    indices: NDArray[np.int64]
    """One row for each element, with its index on every axis. No element comes twice."""
    values: Values


@dataclass(frozen=True, eq=False)
class HardData:
    """Inputs on which a subtly wrong kernel fails, and a right one does not. What it leaves out is random as usual."""

    name: str
    """It completes "with ..." in the message for a wrong result."""
    distributions: Mapping[str, Uniform] = field(default_factory=dict)
    placed: Mapping[str, Placed] = field(default_factory=dict)
    scalars: Mapping[str, float] = field(default_factory=dict)
    """Values for the call's numbers, such as epsilon, where it matters which. Verification varies the others."""
    selections: Mapping[str, Selection] = field(default_factory=dict)
    """Where to compare an output, if that is not left to verification."""
    reference: Reference | None = None
    """One that knows these inputs, and so is quicker than the operation's own."""
    needs: str | None = None
    """One of the problem's `optional_scalars`, without which an invoker is spared this data."""

    def scalars_for(self, usual: Mapping[str, float], random: np.random.Generator) -> dict[str, float]:
        """A value for each of a problem's scalars: this data's own, or else one that is far from the usual one."""
        varied = {}
        for name, value in usual.items():
            share = int(random.integers(64, 192)) / 256
            # A share of a small value, such as an epsilon, would not show in the result.
            varied[name] = share if abs(value) < 1 / 8 else float(np.float32(value * share))
        return {name: self.scalars.get(name, value) for name, value in varied.items()}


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
    also_right: Sequence[Values] = ()
    """Other results that are right too, with no tolerance. Sound ways to sum can differ on infinities and NaNs."""


class Reference(ABC):
    def distribution(self, name: str) -> Uniform:
        """How to fill an input."""
        return Uniform()

    def contents(self, name: str) -> NDArray[Any] | None:
        """Chosen values for an input, in place of random ones: in logical order, and broadcast to its lengths."""
        return None

    def hard_data(self, random: np.random.Generator) -> Sequence[HardData]:
        """Further inputs, chosen for the operation's weak points. Each costs every trial one more run."""
        return [HardData("other random values")]

    def follows_outputs(self, name: str) -> bool:
        """Whether this output is a function of others, as their mean is.

        It is then worked out after each run, and `Inputs.take` gives what that run wrote to the others.
        """
        return False

    @abstractmethod
    def cost(self, name: str, counts: tuple[int, ...]) -> int:
        """Roughly the element operations that `expected` needs for a selection with these counts per axis."""

    @abstractmethod
    def expected(self, name: str, selection: Selection, inputs: Inputs) -> Expected:
        """The right values of an output at a selection."""


def spread_indices(length: int, count: int, random: np.random.Generator) -> NDArray[np.int64]:
    """That many indices of an axis, in order: the last, the first, their neighbours, and random ones."""
    if count >= length:
        return np.arange(length, dtype=np.int64)
    edges = [length - 1, 0, length - 2, 1][: 4 if count >= 8 else 2]
    wanted = dict.fromkeys([*edges, *random.choice(length, count, replace=False).tolist()])
    return np.array(sorted(list(wanted)[:count]), np.int64)
