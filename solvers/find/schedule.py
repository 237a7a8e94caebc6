"""The schedule of one find: which configs are measured, in what order, and when it ends."""

from __future__ import annotations

import math
import time
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from hipfind.solvers.find.evaluator import HOPELESS, Compiles, Evaluator
from hipfind.solvers.find.options import FindOptions, Hint
from hipfind.solvers.find.proposals import Proposal, fitting, openers
from hipfind.solvers.find.ranking import allowed, best_cost_us, compile_share_us, cost_us, defended, rank
from hipfind.solvers.find.search import ConfigSearch
from hipfind.solvers.find.trial import Outcome, Trial, TrialKey
from hipfind.solvers.registry import solver_for
from hipfind.solvers.solver import Config, Solver

TUNE_TRIALS = 48
SEARCH_WIDTH = 6
"""How many configs the search chooses before it has the first one's time. It is the same on every machine, so that
the seed alone decides the order."""
MOST_LOST_COMPILE_S = 300.0
"""A config whose compiles have been killed or have timed out for this long in all counts as not compiling."""
_CPU_PATIENCE_S = 10.0
"""After this long, a plain find on the cpu device tries only the solvers that have had no trial."""
_FINALISTS, _FINALIST_RANGE, _MOST_FINALS = 4, 1.15, 3
_SECOND_ROUND_RANGE = 1.12
"""A solver that was expected to lose gets the rest of its shortlist if it comes this close to the best time."""
_NOTICEABLE_US = 100_000.0
"""A losing run this long holds the device up for others, so it is worth foreseeing."""
_FAILURES = frozenset({Outcome.WRONG_RESULT, Outcome.COMPILE_ERROR, Outcome.FAULT, Outcome.TIMED_OUT})


class Schedule:
    def __init__(
        self,
        evaluator: Evaluator,
        options: FindOptions,
        known: Iterable[Trial],
        hints: Sequence[Hint],
        width: int,
        starts: Sequence[Hint] = (),
        starts_only: bool = False,
    ) -> None:
        """`width` is how many configs are being compiled while one is timed. `Finder.find` describes the rest."""
        self._evaluator, self._options, self._hints, self._width = evaluator, options, hints, width
        self._problem, self._device = evaluator.problem, evaluator.device
        self._starts = {each.key: each for each in fitting(self._problem, self._device, starts, options)}
        self._starts_only = starts_only
        self._trials = {trial.key: trial for trial in known if self._is_accepted(trial)}
        self._incumbent = next((trial.key for trial in rank(self._trials.values(), options)), None)
        self._measured: dict[TrialKey, Trial] = {}
        self._ahead: deque[tuple[Proposal, Compiles]] = deque()
        self._runs: Counter[str] = Counter()
        self._slowdowns: dict[str, float] = {}
        """For each solver that has run, the least ratio of a time to its estimate."""
        self._started = time.monotonic()
        self._trial_limit = options.budget_trials
        if options.effort == "tune" and options.budget_trials is None and options.budget_s is None:
            self._trial_limit = TUNE_TRIALS

    def trials(self) -> Generator[Trial, None, None]:
        try:
            for trial in self._stages():
                paused = time.monotonic()
                yield trial
                self._started += time.monotonic() - paused
        finally:
            self._drop_ahead()
            self._evaluator.release()

    def _stages(self) -> Iterator[Trial]:
        first, second = self._openers()
        yield from self._work_through(iter(first), self._width)
        reach_us = _SECOND_ROUND_RANGE * self._best_us()
        beaten = {t.solver for t in allowed(self._rivals(), self._options) if t.ok or t.bound_us}
        beaten -= {t.solver for t in rank(self._rivals(), self._options) if cost_us(t, self._options) <= reach_us}
        yield from self._work_through((each for each in second if each.solver.id not in beaten), self._width)
        solvers = list({each.solver.id: each.solver for each in first}.values())
        if self._options.effort == "tune":
            yield from self._work_through(self._searched(solvers), SEARCH_WIDTH)
        elif self._options.effort == "exhaustive":
            yield from self._work_through(self._everything(solvers), 2 * self._width)
        self._drop_ahead()
        yield from self._finals()

    def _openers(self) -> tuple[list[Proposal], list[Proposal]]:
        """The starts, and then by estimate: the shortlists, the first hints, and what the machine failed on before.

        When measuring again, the known winners go before the hints. The second list is the second round.
        """
        problem, device, options = self._problem, self._device, self._options
        favourites = list(self._hints)
        if options.remeasure:
            favourites[:0] = (Hint(each.solver, each.config) for each in rank(self._trials.values(), options))
        failed = [Hint(t.solver, t.config) for t in self._trials.values() if t.outcome is Outcome.MACHINE_FAILURE]
        first, second = openers(problem, device, options, list(self._starts.values()), self._starts_only, favourites)
        others = [*first, *fitting(problem, device, failed, options)]
        ordered = self._starts | {each.key: each for each in sorted(others, key=self._least_cost_us)}
        return list(ordered.values()), second

    def _searched(self, solvers: list[Solver[Any]]) -> Iterator[Proposal]:
        def admit(solver_id: str, config: Config) -> Proposal | None:
            chosen = self._proposal(solver_id, config)
            return None if chosen is None or self._is_hopeless(chosen) else chosen

        def choose() -> Proposal | None:
            costs_us = {trial.key: cost_us(trial, self._options) for trial in allowed(self._rivals(), self._options)}
            return search.choose(costs_us, [each.key for each, _ in self._ahead])

        search = ConfigSearch(self._problem, self._device, solvers, self._options.seed, admit)
        yield from iter(choose, None)

    def _everything(self, solvers: list[Solver[Any]]) -> Iterator[Proposal]:
        points = [(solver, config) for solver in solvers for config in solver.configs(self._problem, self._device)]
        points.sort(key=lambda point: point[0].estimate_us(self._problem, self._device, point[1]))
        yield from filter(None, (self._proposal(solver.id, config) for solver, config in points))

    def _proposal(self, solver_id: str, config: Config) -> Proposal | None:
        return next(fitting(self._problem, self._device, [Hint(solver_id, config)], self._options), None)

    def _is_accepted(self, trial: Trial) -> bool:
        solver = solver_for(self._problem, trial.solver)
        return solver is not None and solver.accepts(self._problem, self._device, trial.config)

    def _work_through(self, queue: Iterator[Proposal], width: int) -> Iterator[Trial]:
        """Measures in the queue's order, whichever compile ends first, so that the seed alone decides the order."""
        while not self._spent():
            while len(self._ahead) < self._room(width) and (queued := next(queue, None)):
                if self._is_new(queued):
                    self._ahead.append((queued, [] if self._is_hopeless(queued) else self._evaluator.compile(queued)))
            if not self._ahead:
                return
            yield from self._try(*self._ahead.popleft())

    def _try(self, chosen: Proposal, compiles: Compiles) -> Iterator[Trial]:
        if self._is_hopeless(chosen):
            _cancel(compiles)
            known = self._trials.get(chosen.key)
            if known is None or known.outcome is Outcome.MACHINE_FAILURE:
                yield from self._record(self._unstarted(chosen))
        elif self._is_impatient() and self._runs[chosen.solver.id] and not self._is_owed(chosen):
            _cancel(compiles)
        else:
            solver_id = chosen.solver.id
            self._runs[solver_id] += 1
            trial = self._evaluator.measure(chosen, compiles or self._evaluator.compile(chosen), self._best_us())
            if (took_us := trial.time_us or trial.bound_us) and chosen.estimate_us > 0:
                self._slowdowns[solver_id] = min(self._slowdowns.get(solver_id, math.inf), took_us / chosen.estimate_us)
            yield from self._record(trial)
            yield from self._recheck()

    def _recheck(self) -> Iterator[Trial]:
        """Once a result that passed is shown wrong, so may be all that agreed with it."""
        while self._evaluator.overturned:
            self._evaluator.overturned = False
            for _, again in self._again([trial for trial in self._measured.values() if trial.ok]):
                if again.outcome in _FAILURES:
                    yield from self._record(again)

    def _finals(self) -> Iterator[Trial]:
        """Verifies and times the leaders again, together, until the winner is one that has been through that."""
        raced: set[TrialKey] = set()
        if self._runs:
            self._evaluator.cross_check()
            yield from self._recheck()
        for _ in range(_MOST_FINALS):
            ranked = rank(self._trials.values(), self._options)
            if not self._runs or not ranked or ranked[0].key in raced:
                return
            reach_us = _FINALIST_RANGE * cost_us(ranked[0], self._options)
            leaders = [trial for trial in ranked[:_FINALISTS] if cost_us(trial, self._options) <= reach_us]
            leaders += [trial for trial in ranked if trial.key == self._incumbent and trial not in leaders]
            if len(leaders) == 1 and (leaders[0].samples == 1 or leaders[0].key not in self._measured):
                return
            # What this find has just verified needs only the race, in which every launch is checked too.
            finalists = self._again([trial for trial in leaders if trial.key not in self._measured])
            finalists += self._with_proposals(trial for trial in leaders if trial.key in self._measured)
            results = self._evaluator.race([(each, trial) for each, trial in finalists if trial.ok])
            raced = {trial.key for trial in leaders}
            for trial in self._defend([*results, *(trial for _, trial in finalists if trial.outcome in _FAILURES)]):
                yield from self._record(trial)
            yield from self._recheck()

    def _with_proposals(self, trials: Iterable[Trial]) -> list[tuple[Proposal, Trial]]:
        return [(chosen, trial) for trial in trials if (chosen := self._proposal(trial.solver, trial.config))]

    def _again(self, trials: Sequence[Trial]) -> list[tuple[Proposal, Trial]]:
        """Verifies and times those trials anew, compiling side by side."""
        compiling = [(each, trial, self._evaluator.compile(each)) for each, trial in self._with_proposals(trials)]
        measured = [(each, trial, self._evaluator.measure(each, compiles)) for each, trial, compiles in compiling]
        return [(each, replace(new, compile_s=max(new.compile_s, old.compile_s))) for each, old, new in measured]

    def _defend(self, results: list[Trial]) -> list[Trial]:
        """The former winner comes first, so that no reader of the stored trials sees a rival take its place briefly."""
        rivals = [trial for trial in results if trial.ok and trial.key != self._incumbent]
        held = [defended(t, rivals, self._options) if t.ok else t for t in results if t.key == self._incumbent]
        return held + [trial for trial in results if trial.key != self._incumbent]

    def _record(self, trial: Trial) -> Iterator[Trial]:
        """Yields the trial to store, unless it would put a failure of the machine in place of a result."""
        earlier = self._trials.get(trial.key)
        if earlier and trial.outcome is Outcome.MACHINE_FAILURE:
            if earlier.outcome not in (Outcome.MACHINE_FAILURE, Outcome.CUT_OFF):
                return
            trial = replace(trial, compile_s=trial.compile_s + earlier.compile_s)
            if trial.compile_s >= MOST_LOST_COMPILE_S:
                message = f"{trial.message}; it was given up after {trial.compile_s:.0f} s of attempts"
                trial = replace(trial, outcome=Outcome.COMPILE_ERROR, message=message)
        self._trials[trial.key] = self._measured[trial.key] = trial
        yield trial

    def _rivals(self) -> Iterable[Trial]:
        return (self._measured if self._options.remeasure else self._trials).values()

    def _best_us(self) -> float:
        return best_cost_us(self._rivals(), self._options)

    def _is_new(self, chosen: Proposal) -> bool:
        """Whether to measure it. A known trial is repeated only in these cases.

        The caller asked for that, the machine failed, no config has passed at all, or it was given up against a winner
        that the options now rule out.
        """
        if chosen.key in self._measured or any(chosen.key == each.key for each, _ in self._ahead):
            return False
        known = self._trials.get(chosen.key)
        if known is None or known.outcome is Outcome.MACHINE_FAILURE or self._options.remeasure or not self._incumbent:
            return True
        return known.bound_us is not None and cost_us(known, self._options) < self._best_us()

    def _is_owed(self, chosen: Proposal) -> bool:
        """Whether it is a start, or has a failure of the machine to make up for."""
        known = self._trials.get(chosen.key)
        return chosen.key in self._starts or (known is not None and known.outcome is Outcome.MACHINE_FAILURE)

    def _unstarted(self, chosen: Proposal) -> Trial:
        bound_us, best_us = chosen.estimate_us, self._best_us()
        if bound_us > HOPELESS * best_us:
            message = f"its estimate is {bound_us / best_us:.0f} times the best time"
        elif self._is_foreseen_slow(chosen):
            bound_us = self._foreseen_us(chosen)
            message = f"going by its solver's other trials, it would take {bound_us / best_us:.0f} times the best time"
        else:
            message = f"{self._options.expected_calls} calls cannot repay compiling it"
        return chosen.trial(self._device, Outcome.CUT_OFF, message=message, bound_us=bound_us)

    def _is_hopeless(self, chosen: Proposal) -> bool:
        if chosen.key in self._starts:
            return False
        return self._least_cost_us(chosen, HOPELESS) > self._best_us() or self._is_foreseen_slow(chosen)

    def _is_foreseen_slow(self, chosen: Proposal) -> bool:
        return self._device.is_gpu and self._foreseen_us(chosen) > max(_NOTICEABLE_US, HOPELESS**2 * self._best_us())

    def _foreseen_us(self, chosen: Proposal) -> float:
        return chosen.estimate_us * self._slowdowns.get(chosen.solver.id, 0.0)

    def _least_cost_us(self, chosen: Proposal, doubt: float = 1.0) -> float:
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
