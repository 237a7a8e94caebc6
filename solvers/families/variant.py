"""A variant: one config's invoker for a family, verified at several sizes."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from enum import IntEnum
from functools import cached_property

from pydantic import TypeAdapter, ValidationError

from hipfind.kernels.device import Device
from hipfind.kernels.errors import HipfindError
from hipfind.solvers.families.family import Sizes
from hipfind.solvers.families.invoker import FamilyInvoker
from hipfind.solvers.registry import all_solvers
from hipfind.solvers.solver import Config

REACH = 4
"""A variant is the winner for sizes with up to this many times more, or fewer, elements than where it won."""


class NoVariantError(HipfindError):
    """Says why a problem's family has no variant for it."""

    def __init__(self, message: str, passing: bool = False) -> None:
        super().__init__(message)
        self.passing = passing
        """Whether the machine was at fault, as when memory ran out, so that another try may succeed."""


class Age(IntEnum):
    """How a stored variant differs from what its solver would build today."""

    CURRENT = 0
    OTHER_COMPILER = 1
    OTHER_SOURCE = 2
    OTHER_VERSION = 3
    NO_SOLVER = 4


@dataclass(frozen=True)
class Variant:
    id: str
    solver: str
    config: Config
    invoker_json: str = field(repr=False)
    sizes: Sizes
    """Where it won."""
    time_us: float | None
    """At those sizes."""
    deterministic: bool
    pytorch_time_us: float | None = None
    fixed: bool = False
    """Whether it was chosen without timing. It then fits only sizes for which that choice would be the same."""
    solver_version: int = 0
    source_hash: str = ""
    compiler: str = ""

    @classmethod
    def from_json(cls, text: str) -> Variant | None:
        """None for what this release cannot read, such as a later one's entry in a shared perf db."""
        try:
            return _READER.validate_json(text)
        except ValidationError:
            return None

    def to_json(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":"))

    def age(self, device: Device) -> Age:
        solver = next((each for each in all_solvers() if each.id == self.solver), None)
        if solver is None:
            return Age.NO_SOLVER
        if solver.version != self.solver_version:
            return Age.OTHER_VERSION
        if solver.source_hash(device) != self.source_hash:
            return Age.OTHER_SOURCE
        return Age.CURRENT if self.compiler == device.compiler else Age.OTHER_COMPILER

    @cached_property
    def invoker(self) -> FamilyInvoker:
        return FamilyInvoker(self.invoker_json)

    @property
    def code_ids(self) -> list[str]:
        return self.invoker.code_ids

    def fits(self, sizes: Sequence[int]) -> bool:
        return self.invoker.fits(sizes)

    def distance(self, sizes: Sequence[int]) -> float:
        """By what factor these sizes have more or fewer elements than those at which it won."""
        ratio = math.prod(sizes) / math.prod(self.sizes)
        return max(ratio, 1 / ratio)


_READER = TypeAdapter(Variant)


def winner(variants: Iterable[Variant], sizes: Sequence[int], fixed: bool = False) -> Variant | None:
    """The variant that makes another find at these sizes needless, if there is one."""
    fitting = (each for each in variants if each.fixed == fixed and (fixed or each.distance(sizes) <= REACH))
    return next((each for each in sorted(fitting, key=lambda each: each.distance(sizes)) if each.fits(sizes)), None)
