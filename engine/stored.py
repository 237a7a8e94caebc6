"""Answers from stored trials. They hand out the very launches and code that were verified."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from hipfind.engine.answers import answer_of
from hipfind.engine.models import Answer, BaselineEntry, CandidateEntry, FindTerms
from hipfind.engine.remaining import answering, is_dynamic, open_solvers
from hipfind.kernels.device import Device
from hipfind.kernels.invoker import InvokerPlan
from hipfind.perfdb.results.counting import Cause, Counted
from hipfind.perfdb.results.history import StoredTrial, best_of_each_solver
from hipfind.solvers.find import Baseline, FindOptions, Rejection, rejections, torch_version
from hipfind.solvers.registry import solvers_for
from hipfind.solvers.solver import Solver

_FACTS = ("time_us", "prepared_time_us", "spread_us", "max_error", "compile_s", "workspace_bytes", "deterministic")
_ONLY_DYNAMIC = "only dynamic solvers have been measured, so a faster kernel may exist"
_LEFT_OUT = "it compiles for each shape, and mode dynamic_hybrid measures only dynamic solvers"


@dataclass(frozen=True)
class StoredResults:
    """What the perf db has for one find: a problem on a device, under a caller's terms."""

    counted: Counted
    device: Device
    terms: FindTerms
    is_local: bool
    """Whether this process would measure it."""
    is_final: bool
    """Whether nothing can ever be added, as in a bundle."""

    @cached_property
    def ranked(self) -> list[tuple[StoredTrial, Cause | None]]:
        """Each solver's best trial, winner first, with the cause if it is outdated."""
        searched = {search.solver for search in self.counted.searches}
        offered: list[tuple[StoredTrial, Cause | None]]
        offered = [each for each in self.counted.fallbacks if each.stored.trial.solver not in searched]
        offered += [(stored, None) for stored in self.counted.servable]
        by_key = {stored.trial.key: (stored, cause) for stored, cause in offered}
        best = best_of_each_solver((stored.trial for stored, _ in by_key.values()), self.terms.ranking())
        return [by_key[trial.key] for trial in best]

    @cached_property
    def unmeasured(self) -> frozenset[str]:
        """The solvers that a plain find would still measure, apart from those that the mode leaves out."""
        return self._open(self._plain)

    @cached_property
    def is_complete(self) -> bool:
        """Whether measuring would add nothing that the terms ask for."""
        terms = self.terms
        if not self.ranked or terms.mode == "normal" or (terms.baseline and self.baseline is None):
            return False
        is_plain = terms.effort == "find" and terms.mode != "dynamic_hybrid"
        return not (self.unmeasured if is_plain else self._open(terms.measuring()))

    @cached_property
    def baseline(self) -> Baseline | None:
        """That of this process's PyTorch and settings if it would measure it, and otherwise the latest that fits."""
        stored, deterministic = self.counted.history.baselines, self.terms.deterministic
        fitting = [each for each in stored if each.deterministic == deterministic]
        if self.is_final:
            return next(iter(fitting or stored), None)
        if self.is_local and torch_version():
            return next((each for each in fitting if each.holds_here(deterministic)), None)
        if self.is_local and not fitting:
            return Baseline(reason="PyTorch is not installed on the machine that measures")
        return next(iter(fitting), None)

    def answer(self, label: str, baseline: Baseline | None = None) -> Answer:
        """Raises, with each solver's reason, if none has a trial to offer. `baseline` replaces the stored one."""
        problem, trials = self.counted.history.problem, self.counted.trials
        candidates = [_candidate(stored) for stored, _ in self.ranked]
        rejected = rejections(problem, self.device, self._plain, trials)
        rejected += [Rejection(solver.id, _LEFT_OUT) for solver in self._left_out]
        answer = answer_of("stored", problem, label, candidates, rejected)
        answer.note = self.note
        if self.terms.trials:
            answer.trials = trials
        if self.terms.baseline:
            answer.baseline = BaselineEntry.of(baseline or self.baseline)
        return answer

    @property
    def lacks_only_static(self) -> bool:
        """Whether every dynamic solver has had its turn, and no static one has begun."""
        only_dynamic = all(each.dynamic for each in self.counted.trials)
        return only_dynamic and not any(is_dynamic(self.counted, name) for name in self.unmeasured)

    @property
    def note(self) -> str | None:
        """Why the winner, of which there must be one, may not be the best."""
        if cause := self.ranked[0][1]:
            return f"the winner is older code: it was verified, but {cause}"
        if not self.unmeasured:
            problem = self.counted.history.problem
            any_applies = not all(solver.why_inapplicable(problem, self.device) for solver in self._left_out)
            return _ONLY_DYNAMIC if any_applies and not self.is_final else None
        names = ", ".join(sorted(self.unmeasured))
        if self.unmeasured & {stored.trial.solver for stored, _ in self.counted.former_best}:
            return f"some results are outdated, so a faster kernel may exist: {names} must be measured again"
        if self.lacks_only_static:
            return _ONLY_DYNAMIC
        return f"its find is unfinished, so a faster kernel may exist: {names} did not have a whole turn"

    @cached_property
    def _plain(self) -> FindOptions:
        return answering(self.counted, replace(self.terms.measuring(), effort="find", remeasure=False))

    @cached_property
    def _left_out(self) -> list[Solver[Any]]:
        wanted, solvers = self.terms.ranking(), solvers_for(self.counted.history.problem)
        return [each for each in solvers if wanted.takes(each.id) and not self._plain.takes(each.id)]

    def _open(self, options: FindOptions) -> frozenset[str]:
        return frozenset() if self.is_final else open_solvers(self.counted, self.device, options)


def _candidate(stored: StoredTrial) -> CandidateEntry:
    trial = stored.trial
    return CandidateEntry(
        solver=trial.solver,
        config=dict(trial.config),
        invoker=InvokerPlan.model_validate_json(stored.invoker_json or ""),
        **{name: getattr(trial, name) for name in _FACTS},
    )
