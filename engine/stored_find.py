"""One find on a perf db: where it starts from, and what is stored as it goes."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace

from hipfind.engine.remaining import is_answered, open_solvers
from hipfind.kernels.device import Device
from hipfind.perfdb.results.counting import count
from hipfind.perfdb.results.history import FinishedSearch, best_of_each_solver, limits_met, limits_of
from hipfind.perfdb.results.keeping import worth_keeping
from hipfind.perfdb.results.neighbours import Neighbours
from hipfind.perfdb.results.rows import device_key
from hipfind.perfdb.results.store import Store, TrialCounter
from hipfind.solvers.find import Finder, FindOptions, Hint
from hipfind.solvers.find.proposals import fitting
from hipfind.solvers.find.trial import Trial, TrialKey
from hipfind.solvers.problem import Problem
from hipfind.solvers.registry import solvers_for


class StoredFind:
    """After an upgrade it measures the former best configs first. If those came from a search that went as far as
    this one would, it measures only them, and that search counts as done again.
    """

    def __init__(self, store: Store, device: Device, problem: Problem, options: FindOptions) -> None:
        self._store, self._device, self._problem, self._asked = store, device, problem, options
        history = store.history(problem, device_key(device))
        self.needs_trials = not is_answered(count(history, device, device.compiler), device, options)
        has_baseline = any(each.holds_here(options.deterministic) for each in history.baselines)
        self.needs_baseline = options.baseline and (options.remeasure or not has_baseline)
        self._counted = counted = count(history, device, device.compiler, measuring=True)
        self._open = open_solvers(counted, device, options) if self.needs_trials else frozenset()
        self._starts = _hints(stored.trial for stored, _ in counted.former_best)
        limits = limits_of(options)
        renewable = {search.solver for search in counted.former_searches if search.covers(options.effort, limits)}
        self._is_refresh = bool(self._starts) and self._open <= renewable and not options.remeasure
        if self._is_refresh:
            self._starts += _hints(best_of_each_solver(counted.trials))  # known, so their solvers are left in peace
        self._options = replace(
            options, effort="find" if self._is_refresh else options.effort, baseline=self.needs_baseline
        )

    def hints(self, neighbours: Neighbours) -> list[Hint]:
        """The configs that won on the bare problem and on similar ones."""
        if self._is_refresh or not self.needs_trials:
            return []
        return [hint for hint in (*self._bare_hints(), *neighbours.hints(self._problem)) if hint.solver in self._open]

    def prefetch(self, finder: Finder, hints: Sequence[Hint] = ()) -> None:
        if self.needs_trials:
            finder.prefetch(self._problem, self._options, self._starts, self._is_refresh, hints)

    def run(
        self, finder: Finder, hints: Sequence[Hint], counters: Sequence[TrialCounter] = ()
    ) -> Generator[Trial, None, None]:
        """Yields each trial once it is stored, and counted by the first of the `counters` that there are by then."""
        problem, known = self._problem, {trial.key: trial for trial in self._counted.trials}
        with_code = {stored.trial.key for stored in self._counted.servable}
        finding = finder.find(problem, self._options, list(known.values()), hints, self._starts, self._is_refresh)
        with closing(finding) as trials:
            for trial in trials:
                known[trial.key] = trial
                with_code.discard(trial.key)
                # A trial that another one had outdone needs its code after all if that one turns out wrong.
                kept = [each for each in worth_keeping(known.values()) if each.invoker and each.key not in with_code]
                with_code.update(each.key for each in kept)
                bare = [] if trial.key in with_code else [replace(trial, invoker=None, codes={})]
                self._store.add_trials(problem, self._device, [*bare, *kept], next(iter(counters), None))
                yield trial
        self._store.finish(problem, self._device, self._finished_searches(known))

    def _bare_hints(self) -> list[Hint]:
        """A fused problem tends to have the best configs of its bare problem."""
        if not self._problem.is_fused:
            return []
        return self._store.history(self._problem.bare, device_key(self._device)).hints()

    def _finished_searches(self, known: dict[TrialKey, Trial]) -> list[FinishedSearch]:
        device, options = self._device, self._options
        offered = fitting(self._problem, device, self._starts, FindOptions())
        behind = {each.solver.id for each in offered if each.key not in known}
        done = [(name, options.effort, limits) for name in self._open for limits in limits_met(options, known.values())]
        done += [
            (search.solver, search.effort, dict(search.limits))
            for search in self._counted.former_searches
            if search.solver in self._open - behind
        ]
        if self._is_refresh:
            done += [(name, self._asked.effort, limits_of(self._asked)) for name in self._open]
        solvers = {solver.id: solver for solver in solvers_for(self._problem)}
        return [
            FinishedSearch(
                name, solvers[name].version, solvers[name].source_hash(device), device.compiler, effort, limits
            )
            for name, effort, limits in done
        ]


def _hints(trials: Iterable[Trial]) -> list[Hint]:
    return [Hint(trial.solver, trial.config) for trial in trials]
