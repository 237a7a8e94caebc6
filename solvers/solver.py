"""What a solver provides."""

from __future__ import annotations

import hashlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

from hipfind.kernels.build import source_hash
from hipfind.kernels.device import Device
from hipfind.solvers.plan import Plan
from hipfind.solvers.problem import Problem
from hipfind.solvers.steps import StepKinds
from hipfind.solvers.steps.problem import FusedProblem

Config = Mapping[str, int]
Space = Mapping[str, Sequence[int]]
"""Each parameter's values, in order, so that neighbouring values behave alike."""

P = TypeVar("P", bound=Problem)


def points(space: Space) -> Iterator[Config]:
    return (dict(zip(space, values, strict=True)) for values in itertools.product(*space.values()))


class Solver(ABC, Generic[P]):
    """A stateless family of kernels. Every method but `reject` may assume that the solver applies."""

    id: str
    """The stored name. It never changes."""
    version: int = 1
    """Raise it when the same config comes to mean another plan. Edits to `files` are noticed without it."""
    operation: ClassVar[str]
    dynamic: bool = False
    """Whether shapes are run-time arguments, so that a new shape compiles nothing."""
    last_resort: bool = False
    """Whether it is so slow at most sizes that a family of problems gets it only where no other solver applies."""
    files: Sequence[Path]
    """The kernel files that its plans use."""
    takes_fused: bool = False
    """Whether it computes a scale, a bias, a residual and an activation. Without this it is handed no fused problem."""
    steps: StepKinds = frozenset()
    """The further load and store steps that it computes, if it `takes_fused`."""
    only_fused: bool = False
    """Whether a bare problem is none of its business, so that it is not even listed as rejected."""
    examples: Sequence[str] = ()
    """Small problems that it applies to, in any spelling, for `hipfind selftest`."""

    def computes(self, problem: P) -> bool:
        """Whether it computes all of the problem's steps. Override it if that depends on more than their kinds."""
        if not problem.is_fused:
            return True
        is_usual = not isinstance(problem, FusedProblem) or problem.has_short_steps or problem.step_kinds <= self.steps
        return self.takes_fused and is_usual

    def why_inapplicable(self, problem: P, device: Device) -> str | None:
        """What callers ask: `reject`, after the check that a fused problem goes only to a solver that takes it."""
        if self.computes(problem):
            return self.reject(problem, device)
        if not (self.takes_fused and isinstance(problem, FusedProblem)):
            return "it does not take fused problems"
        steps = [(name, step) for name, each in problem.step_lists.items() for step in each]
        lacking = [step for name, step in steps if (name, type(step)) not in self.steps] or [step for _, step in steps]
        return f"it does not compute these steps here: {', '.join(step.title for step in lacking)}"

    def reject(self, problem: P, device: Device) -> str | None:
        """Why the solver does not apply, or None."""
        return None

    def stands_by(self, version: int, problem: P, device: Device) -> bool:
        """Whether the results of that version still count here. Override it if a new one mends only some problems."""
        return version == self.version

    def space(self, problem: P, device: Device) -> Space:
        return {}

    def prune(self, problem: P, device: Device, config: Config) -> str | None:
        """Why a point of the space cannot work here (LDS, registers, divisibility), or None. It must be cheap."""
        return None

    @abstractmethod
    def estimate_us(self, problem: P, device: Device, config: Config) -> float:
        """A cheap, optimistic guess of the time on a GPU like this one (see `roofline`). It is never shown as a time.

        Find runs low estimates first, and does not start a candidate whose estimate is far above the best time.
        """

    @abstractmethod
    def plan(self, problem: P, device: Device, config: Config) -> Plan: ...

    def shortlist(self, problem: P, device: Device) -> list[Config]:
        """The few configs that a plain find measures. The first is the default."""
        ranked = sorted(self.configs(problem, device), key=lambda config: self.estimate_us(problem, device, config))
        return ranked[:4]

    def favourites(self, problem: P, device: Device) -> list[Config]:
        """A few good configs for a prediction to weigh. Override it if the shortlist takes over a millisecond."""
        return self.shortlist(problem, device)[:2]

    def configs(self, problem: P, device: Device) -> Iterator[Config]:
        """Every point of the space that is not pruned."""
        return self._configs_in(problem, device, self.space(problem, device))

    def _configs_in(self, problem: P, device: Device, space: Space) -> Iterator[Config]:
        return (config for config in points(space) if self.prune(problem, device, config) is None)

    def _best_in_each(self, problem: P, device: Device, parts: Iterable[Space]) -> list[Config]:
        """The lowest estimate in each of those parts of the space that has a config."""
        lists = filter(None, (list(self._configs_in(problem, device, part)) for part in parts))
        return [min(configs, key=lambda config: self.estimate_us(problem, device, config)) for configs in lists]

    def accepts(self, problem: P, device: Device, config: Config) -> bool:
        """Whether a config from elsewhere (the perf db, another problem) is one of this problem's."""
        if self.why_inapplicable(problem, device) is not None:
            return False
        space = self.space(problem, device)
        inside = config.keys() == space.keys() and all(config[name] in values for name, values in space.items())
        return inside and self.prune(problem, device, config) is None

    def can_run(self, problem: P, device: Device, config: Config) -> bool:
        """Whether the plan would be right, for a config that a dynamic solver accepted at other sizes.

        A family's invoker holds only where this does. Override it if `accepts` also refuses what is merely slow.
        """
        return self.accepts(problem, device, config)

    def source_hash(self, device: Device) -> str:
        hashes = "".join(source_hash(file, device.target) for file in self.files)
        return hashlib.sha256(hashes.encode()).hexdigest()[:16]
