"""What a caller can ask of a find."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

Effort = Literal["find", "tune", "exhaustive"]


@dataclass(frozen=True, kw_only=True)
class FindOptions:
    effort: Effort = "find"
    """find measures a few good configs per solver, tune goes on to search, and exhaustive measures every config."""
    workspace_limit_bytes: int | None = None
    deterministic: bool = False
    dynamic_only: bool = False
    alignment_bytes: int | None = None
    """Only kernels that can take tensors whose addresses are multiples of this."""
    constant_weights: bool = False
    """Ranks by the time without the launches that only prepare the weights, which such a caller runs once."""
    baseline: bool = False
    """Whether `Finder.baseline` will be asked too, so that PyTorch can load while the find runs."""
    expected_calls: int | None = None
    """Ranks by compile time plus this many runs, instead of by run time."""
    solvers: frozenset[str] | None = None
    """Only the solvers with these ids."""
    remeasure: bool = False
    """Measures known trials again. The known winner still keeps its place unless it is clearly beaten."""
    budget_s: float | None = None
    """Starts no new trial after this long, once there is a winner. Time spent outside the find does not count."""
    budget_trials: int | None = None
    """The same, in trials run. With neither budget, tune has a default number of trials."""
    seed: int = 0

    def takes(self, solver_id: str) -> bool:
        return self.solvers is None or solver_id in self.solvers

    def objection(
        self, *, workspace_bytes: int, deterministic: bool, dynamic: bool, alignment_bytes: int = 1
    ) -> str | None:
        """Why a plan with these properties is not wanted, or None."""
        if self.dynamic_only and not dynamic:
            return "it compiles for each shape, and only dynamic solvers were asked for"
        if self.workspace_limit_bytes is not None and workspace_bytes > self.workspace_limit_bytes:
            return f"it needs {workspace_bytes} bytes of workspace, and the limit is {self.workspace_limit_bytes}"
        if self.deterministic and not deterministic:
            return "it is not deterministic"
        if self.alignment_bytes is not None and self.alignment_bytes % alignment_bytes:
            return f"it needs tensors aligned to {alignment_bytes} bytes, and these have {self.alignment_bytes}"
        return None


class Hint(NamedTuple):
    """A config that did well elsewhere: on another problem, or before an upgrade. It need not fit this problem."""

    solver: str
    config: Mapping[str, int]
