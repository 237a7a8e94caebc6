"""The course of one find: which candidates are measured, in what order, and when it ends."""

from __future__ import annotations

import math
import time
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from hipfind.solvers.find.candidates import Candidate, candidate, current, shortlist
from hipfind.solvers.find.measure import HOPELESS, Compiles, Meter
from hipfind.solvers.find.options import FindOptions, Hint
from hipfind.solvers.find.ranking import allowed, best_cost_us, compile_share_us, cost_us, rank
from hipfind.solvers.find.search import Search
from hipfind.solvers.find.trial import Outcome, Trial, TrialKey
from hipfind.solvers.registry import solver_for
from hipfind.solvers.solver import Config, Solver

TUNE_TRIALS = 48
SEARCH_WIDTH = 6
"""How many configs the search chooses before it has the first one's time. It is the same on every machine, so that
a seed decides the course."""
_FIND_HINTS, _SEARCH_HINTS = 3, 5
_CPU_PATIENCE_S = 10.0
"""After this long, a plain find on the cpu device tries only the solvers that have had no trial."""
_FINALISTS, _FINALIST_RANGE, _MOST_FINALS = 4, 1.15, 3
_LEAST_MARGIN, _FEW_SAMPLES_MARGIN = 0.01, 0.10
_FAILURES = frozenset(Outcome) - {Outcome.OK, Outcome.CUT_OFF}


class Course:
    def __init__(
        self, meter: Meter, options: FindOptions, known: Iterable[Trial], hints: Sequence[Hint], width: int
    ) -> None:
        """`width` is how many candidates are being compiled while one is timed."""
        self._meter, self._options, self._hints, self._width = meter, options, hints, width
        self._problem, self._device = meter.problem, meter.device
        self._trials = {trial.key: trial for trial in current(self._problem, self._device, known)}
        self._incumbent = next(iter(rank(self._trials.values(), options)), None)
        self._measured: dict[TrialKey, Trial] = {}
        self._ahead: deque[tuple[Candidate, Compiles]] = deque()
        self._runs: Counter[str] = Counter()
        self._started = time.monotonic()
        self._trial_limit = options.budget_trials
        if options.effort == "tune" and options.budget_trials is None and options.budget_s is None:
            self._trial_limit = TUNE_TRIALS

    def trials(self) -> Generator[Trial, None, None]:
        try:
            for trial in self._course():
                paused = time.monotonic()
                yield trial
                self._started += time.monotonic() - paused
        finally:
            self._drop_ahead()
            self._meter.release()

    def _course(self) -> Iterator[Trial]:
        openers = self._openers()
        yield from self._work_through(iter(openers), self._width)
        solvers = list({each.solver.id: each.solver for each in openers}.values())
        if self._options.effort == "tune":
            yield from self._work_through(self._searched(solvers), SEARCH_WIDTH)
        elif self._options.effort == "exhaustive":
            yield from self._work_through(self._everything(solvers), 2 * self._width)
        self._drop_ahead()
        yield from self._finals()

    def _openers(self) -> list[Candidate]:
        """The shortlists, the first hints and, when measuring again, the known winners."""
        openers = {each.key: each for each in shortlist(self._problem, self._device, self._options)[0]}
        favourites = list(self._hints)
        if self._options.remeasure:
            favourites[:0] = (Hint(each.solver, each.config) for each in rank(self._trials.values(), self._options))
        count = _FIND_HINTS if self._options.effort == "find" else _SEARCH_HINTS
        fitting = filter(None, (self._candidate(*hint) for hint in favourites))
        openers.update((each.key, each) for _, each in zip(range(count), fitting, strict=False))
        return sorted(openers.values(), key=self._least_cost_us)

    def _searched(self, solvers: list[Solver[Any]]) -> Iterator[Candidate]:
        def admit(solver_id: str, config: Config) -> Candidate | None:
            chosen = self._candidate(solver_id, config)
            return None if chosen is None or self._is_hopeless(chosen) else chosen

        def propose() -> Candidate | None:
            costs_us = {trial.key: cost_us(trial, self._options) for trial in allowed(self._rivals(), self._options)}
            return search.propose(costs_us, [each.key for each, _ in self._ahead])

        search = Search(self._problem, self._device, solvers, self._options.seed, admit)
        yield from iter(propose, None)

    def _everything(self, solvers: list[Solver[Any]]) -> Iterator[Candidate]:
        points = [(solver, config) for solver in solvers for config in solver.configs(self._problem, self._device)]
        points.sort(key=lambda point: point[0].estimate_us(self._problem, self._device, point[1]))
        yield from filter(None, (self._candidate(solver.id, config) for solver, config in points))

    def _candidate(self, solver_id: str, config: Config) -> Candidate | None:
        solver = solver_for(self._problem, solver_id)
        if solver is None or (self._options.solvers is not None and solver_id not in self._options.solvers):
            return None
        if not solver.accepts(self._problem, self._device, config):
            return None
        offer = candidate(self._problem, self._device, solver, config, self._options)
        return None if isinstance(offer, str) else offer

    def _work_through(self, queue: Iterator[Candidate], width: int) -> Iterator[Trial]:
        """Measures in the queue's order, whichever compile ends first, so that a seed decides the course."""
        while not self._spent():
            while len(self._ahead) < self._room(width) and (queued := next(queue, None)):
                if self._is_new(queued):
                    self._ahead.append((queued, [] if self._is_hopeless(queued) else self._meter.compile(queued)))
            if not self._ahead:
                return
            yield from self._try(*self._ahead.popleft())

    def _try(self, chosen: Candidate, compiles: Compiles) -> Iterator[Trial]:
        if self._is_hopeless(chosen):
            _cancel(compiles)
            if chosen.key not in self._trials:
                yield self._record(self._unstarted(chosen))
        elif self._is_impatient() and self._runs[chosen.solver.id]:
            _cancel(compiles)
        else:
            self._runs[chosen.solver.id] += 1
            yield self._record(self._meter.measure(chosen, compiles or self._meter.compile(chosen), self._best_us()))
            yield from self._recheck()

    def _recheck(self) -> Iterator[Trial]:
        """Once a result that passed is shown wrong, so may be all that agreed with it."""
        while self._meter.overturned:
            self._meter.overturned = False
            for trial in list(self._measured.values()):
                if trial.ok and (again := self._again(trial)[1]).outcome in _FAILURES:
                    yield self._record(again)

    def _finals(self) -> Iterator[Trial]:
        """Verifies and times the leaders again, together, until the winner is one that has been through that."""
        raced: set[TrialKey] = set()
        for _ in range(_MOST_FINALS):
            ranked = rank(self._trials.values(), self._options)
            if not self._runs or not ranked or ranked[0].key in raced:
                return
            reach_us = _FINALIST_RANGE * cost_us(ranked[0], self._options)
            leaders = [trial for trial in ranked[:_FINALISTS] if cost_us(trial, self._options) <= reach_us]
            incumbent = next((trial for trial in ranked if self._incumbent and trial.key == self._incumbent.key), None)
            if incumbent and incumbent not in leaders:
                leaders.append(incumbent)
            if len(leaders) == 1 and (leaders[0].samples == 1 or leaders[0].key not in self._measured):
                return
            again = [self._again(trial) for trial in leaders]
            results = self._meter.race([(each, trial) for each, trial in again if trial.ok])
            raced = {trial.key for trial in results}
            for trial in (*self._defend(results), *(trial for _, trial in again if trial.outcome in _FAILURES)):
                yield self._record(trial)
            yield from self._recheck()

    def _again(self, trial: Trial) -> tuple[Candidate, Trial]:
        chosen = self._candidate(trial.solver, trial.config)
        assert chosen
        again = self._meter.measure(chosen, self._meter.compile(chosen))
        return chosen, replace(again, compile_s=max(again.compile_s, trial.compile_s))

    def _defend(self, finalists: list[Trial]) -> list[Trial]:
        """Records a challenger that is ahead of the known winner by no more than the noise as level with it."""
        holder = next((trial for trial in finalists if self._incumbent and trial.key == self._incumbent.key), None)
        return [_level(trial, holder, self._options) if holder else trial for trial in finalists]

    def _record(self, trial: Trial) -> Trial:
        self._trials[trial.key] = self._measured[trial.key] = trial
        return trial

    def _rivals(self) -> Iterable[Trial]:
        return (self._measured if self._options.remeasure else self._trials).values()

    def _best_us(self) -> float:
        return best_cost_us(self._rivals(), self._options)

    def _is_new(self, chosen: Candidate) -> bool:
        """A known trial is repeated only on request, or if it was given up against a winner that is now ruled out.

        Or if all that is known are failures: their cause may have been the machine's, and have passed.
        """
        if chosen.key in self._measured or any(chosen.key == each.key for each, _ in self._ahead):
            return False
        known = self._trials.get(chosen.key)
        if known is None or self._options.remeasure or self._incumbent is None:
            return True
        return known.bound_us is not None and cost_us(known, self._options) < self._best_us()

    def _unstarted(self, chosen: Candidate) -> Trial:
        if chosen.estimate_us > HOPELESS * self._best_us():
            message = f"its estimate is {chosen.estimate_us / self._best_us():.0f} times the best time"
        else:
            message = f"{self._options.expected_calls} calls cannot repay compiling it"
        return chosen.trial(self._device, Outcome.CUT_OFF, message=message, bound_us=chosen.estimate_us)

    def _is_hopeless(self, chosen: Candidate) -> bool:
        return self._least_cost_us(chosen, HOPELESS) > self._best_us()

    def _least_cost_us(self, chosen: Candidate, doubt: float = 1.0) -> float:
        return chosen.estimate_us / doubt + compile_share_us(chosen.solver.dynamic, 0.0, self._options)

    def _room(self, width: int) -> int:
        if self._trial_limit is None:
            return width
        return max(min(width, self._trial_limit - self._runs.total()), 1)

    def _elapsed_s(self) -> float:
        return time.monotonic() - self._started

    def _spent(self) -> bool:
        out_of_trials = self._trial_limit is not None and self._runs.total() >= self._trial_limit
        out_of_time = self._options.budget_s is not None and self._elapsed_s() >= self._options.budget_s
        return (out_of_trials or out_of_time) and math.isfinite(self._best_us())

    def _is_impatient(self) -> bool:
        plain = self._options.effort == "find" and not self._device.is_gpu
        return plain and self._elapsed_s() > _CPU_PATIENCE_S and math.isfinite(self._best_us())

    def _drop_ahead(self) -> None:
        while self._ahead:
            _cancel(self._ahead.pop()[1])


def _cancel(compiles: Compiles) -> None:
    for future in compiles:
        future.cancel()


def _level(challenger: Trial, holder: Trial, options: FindOptions) -> Trial:
    assert challenger.time_us is not None and holder.time_us is not None
    share = _LEAST_MARGIN if min(challenger.samples, holder.samples) >= 3 else _FEW_SAMPLES_MARGIN
    noise_us = max(share * holder.time_us, ((challenger.spread_us or 0.0) + (holder.spread_us or 0.0)) / 2)
    lead_us = cost_us(holder, options) - cost_us(challenger, options)
    if challenger is holder or not 0 <= lead_us <= noise_us:
        return challenger
    message = f"its median of {challenger.time_us:.2f} us is within the noise ({noise_us:.2f} us) of the known winner's"
    return replace(challenger, time_us=challenger.time_us + lead_us + holder.time_us * 1e-6, message=message)
