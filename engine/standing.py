"""Whether what is stored on a problem answers a find, and which solvers must still be measured if it does not."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import Any

from hipfind.kernels.device import Device
from hipfind.perfdb.results.records import Record, Search, limits_of
from hipfind.solvers.find import FindOptions, applicable, rank, unsettled
from hipfind.solvers.find.trial import Trial
from hipfind.solvers.plan import Plan

_SETS = ("applicable", "dynamic", "unsettled")


@dataclass(frozen=True, slots=True)
class Coverage:
    """How far each solver has been measured under one caller's limits. It is small enough to keep in memory."""

    has_winner: bool
    applicable: frozenset[str]
    dynamic: frozenset[str]
    unsettled: frozenset[str]
    searches: tuple[Search, ...]
    most_workspace_bytes: int
    """Of the trials and what the solvers offer."""
    all_deterministic: bool

    def facts(self) -> dict[str, Any]:
        """As plain JSON."""
        return asdict(self) | {name: sorted(getattr(self, name)) for name in _SETS}

    @classmethod
    def read(cls, facts: dict[str, Any]) -> Coverage:
        typed: dict[str, Any] = {name: frozenset(facts[name]) for name in _SETS}
        typed["searches"] = tuple(Search(**search) for search in facts["searches"])
        return cls(**facts | typed)

    def is_unaffected_by(self, options: FindOptions) -> bool:
        """Whether these options neither rule out nor reorder anything."""
        objection = options.objection(
            workspace_bytes=self.most_workspace_bytes, deterministic=self.all_deterministic, dynamic=True
        )
        return objection is None and options.expected_calls is None

    def open_solvers(self, options: FindOptions) -> frozenset[str]:
        wanted = self.dynamic if options.dynamic_only else self.applicable
        if options.remeasure:
            return wanted
        limits = limits_of(options)
        searched = {search.solver for search in self.searches if search.covers(options.effort, limits)}
        return wanted - (searched - self.unsettled)

    def answers(self, options: FindOptions) -> bool:
        return self.has_winner and not options.remeasure and not self.open_solvers(options)


NOTHING = Coverage(False, frozenset(), frozenset(), frozenset(), (), 0, True)
"""For a problem with no trial. It says that there is no answer, and not which solvers apply."""


@dataclass(frozen=True)
class Standing:
    trials: list[Trial]
    """The current ones, whatever the caller's limits."""
    coverage: Coverage

    @classmethod
    def of(cls, record: Record, device: Device, options: FindOptions) -> Standing:
        """A caller who measures dynamic solvers only is still given a static one that is already stored."""
        problem, options = record.problem, replace(options, dynamic_only=False)
        trials = record.current_trials(device)
        listed = applicable(problem, device, options, trials)[0]
        solvers = {each.solver.id: each.solver for each in listed}
        plans: list[Plan | Trial] = [*trials, *(each.plan for each in listed)]
        coverage = Coverage(
            has_winner=bool(rank(trials, options)),
            applicable=frozenset(solvers),
            dynamic=frozenset(name for name, solver in solvers.items() if solver.dynamic),
            unsettled=unsettled(problem, device, options, trials),
            searches=tuple(record.current_searches(device, trials)),
            most_workspace_bytes=max((plan.workspace_bytes for plan in plans), default=0),
            all_deterministic=all(plan.deterministic for plan in plans),
        )
        return cls(trials, coverage)
