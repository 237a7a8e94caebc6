"""Which of a problem's stored trials count. Finds, listings, coverage, bundles and pruning all ask `count`.

A trial is *current* if its solver would build the same code today. Otherwise it is *outdated*. An outdated trial is
still of use in two ways: the next measurement starts from its config, and until then its code, which was verified, can
be served with a note.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from hipfind.kernels.device import Device
from hipfind.perfdb.results.history import NO_LIMITS, FinishedSearch, History, StoredTrial
from hipfind.perfdb.results.keeping import asks_no_more, worth_keeping
from hipfind.solvers.find import rank
from hipfind.solvers.find.ranking import cost_us
from hipfind.solvers.find.trial import Outcome, Trial, TrialKey
from hipfind.solvers.registry import solvers_for

_RUNNERS_UP, _RUNNER_UP_RANGE = 3, 1.1
"""So many former leaders within this factor of the best are measured again, since a change may reorder close ones."""


class Cause(StrEnum):
    """Why a trial is outdated. Each value completes the sentence "It is outdated because ..."."""

    VERSION = "its solver's version has changed"
    SOURCE = "its kernel's source has changed"
    COMPILER = "it was built by another compiler"
    CONFIG = "its solver no longer offers its config"
    NO_CODE = "the perf db does not hold its code"
    MERGED = "it was merged from a file, and results that were measured here come first"


class Outdated(NamedTuple):
    stored: StoredTrial
    cause: Cause


@dataclass(frozen=True)
class Counted:
    history: History
    current: list[StoredTrial] = field(default_factory=list)
    """One for each config."""
    searches: list[FinishedSearch] = field(default_factory=list)
    """The current ones."""
    former_best: list[Outdated] = field(default_factory=list)
    """The best outdated trials whose configs have not been measured since, best first."""
    former_searches: list[FinishedSearch] = field(default_factory=list)
    """The outdated searches of solvers whose version is unchanged. Measuring `former_best` again renews them."""
    obsolete: list[StoredTrial] = field(default_factory=list)
    """The trials that are of no more use to this host, nor to one with another compiler."""

    @cached_property
    def trials(self) -> list[Trial]:
        return [stored.trial for stored in self.current]

    @cached_property
    def servable(self) -> list[StoredTrial]:
        """The current trials that can be an answer."""
        return [stored for stored in self.current if stored.invoker_json]

    @cached_property
    def fallbacks(self) -> list[Outdated]:
        """The outdated trials that can be an answer until their solver has been measured again."""
        servable = (Cause.SOURCE, Cause.COMPILER, Cause.CONFIG)
        return [each for each in self.former_best if each.stored.invoker_json and each.cause in servable]

    @cached_property
    def outdated(self) -> Cause | None:
        """Why some solver must be measured again, if one must."""
        searched = {search.solver for search in self.searches}
        causes = (
            why for stored, why in self.former_best if stored.trial.solver not in searched or why is Cause.NO_CODE
        )
        return next(causes, None)

    def leader(self) -> tuple[Trial, Cause | None] | None:
        """What lists show: the best known trial under no limits, and why it is outdated if it is."""
        searched = {search.solver for search in self.searches}
        causes: dict[TrialKey, Cause | None] = {stored.trial.key: None for stored in self.servable}
        trials = [stored.trial for stored in self.servable]
        for stored, cause in self.former_best:
            is_awaited = stored.trial.solver not in searched or cause is Cause.NO_CODE
            if is_awaited and not (self.servable and cause is Cause.MERGED):
                trials.append(stored.trial)
                causes[stored.trial.key] = cause
        return next(((trial, causes[trial.key]) for trial in rank(trials, NO_LIMITS)), None)


def count(history: History, device: Device, compiler: str | None, *, measuring: bool = False) -> Counted:
    """`compiler` is that of the host that would measure. With None, the results of every compiler are current.

    Trials from a merged file count only until the problem is measured here. `measuring` says that it is about to be.
    """
    problem = history.problem
    solvers = {solver.id: solver for solver in solvers_for(problem)}
    # A solver that is not installed here may be installed elsewhere, so its trials are neither used nor obsolete.
    trials = [stored for stored in history.trials if stored.trial.solver in solvers]
    searches = [search for search in history.searches if search.solver in solvers]
    if not trials:
        return Counted(history)
    hashes = {name: solvers[name].source_hash(device) for name in {stored.trial.solver for stored in trials}}

    def change_since(made: Trial | FinishedSearch) -> Cause | None:
        if not solvers[made.solver].stands_by(made.solver_version, problem, device):
            return Cause.VERSION
        return Cause.SOURCE if made.source_hash != hashes.get(made.solver, made.source_hash) else None

    measured_here = [stored for stored in trials if not stored.merged]
    overrules_files = measuring or any(change_since(stored.trial) is None for stored in measured_here)

    def cause_of(made: Trial | FinishedSearch, made_by: StoredTrial | FinishedSearch) -> Cause | None:
        change = change_since(made) or (Cause.COMPILER if compiler not in (None, made_by.compiler) else None)
        if made_by.merged and (overrules_files or (change and measured_here)) and change is not Cause.VERSION:
            return Cause.MERGED
        return change

    fresh: list[StoredTrial] = []
    outdated: list[Outdated] = []
    for stored in trials:
        trial = stored.trial
        cause = cause_of(trial, stored)
        if cause is None and stored.invoker_json and not solvers[trial.solver].accepts(problem, device, trial.config):
            cause = Cause.CONFIG
        if cause is None:
            fresh.append(stored)
        else:
            outdated.append(Outdated(stored, cause))
    current, without_code = _split_by_code(fresh)
    outdated += [Outdated(stored, Cause.NO_CODE) for stored in without_code]

    former_best = _former_best(outdated, current)
    causes = [cause_of(search, search) for search in searches]
    current_searches = [search for search, cause in zip(searches, causes, strict=True) if not cause]
    former_searches = [
        search for search, cause in zip(searches, causes, strict=True) if cause not in (None, Cause.VERSION)
    ]

    searched = {search.solver for search in current_searches}
    needed = {id(stored) for stored, _ in former_best if stored.trial.solver not in searched}
    obsolete = [
        stored
        for stored, cause in outdated
        if id(stored) not in needed and (cause is Cause.CONFIG or change_since(stored.trial))
    ]
    return Counted(history, _one_per_config(current), current_searches, former_best, former_searches, obsolete)


def _split_by_code(fresh: list[StoredTrial]) -> tuple[list[StoredTrial], list[StoredTrial]]:
    """An ok trial needs no code of its own if its solver has code for every caller who could have had it."""
    with_code = [stored.trial for stored in fresh if stored.invoker_json]
    sound: list[StoredTrial] = []
    lacking: list[StoredTrial] = []
    for stored in fresh:
        trial = stored.trial
        is_sound = not trial.ok or any(each.solver == trial.solver and asks_no_more(each, trial) for each in with_code)
        (sound if is_sound else lacking).append(stored)
    return sound, lacking


def _one_per_config(current: Iterable[StoredTrial]) -> list[StoredTrial]:
    """Several compilers may have built one config. Each built its own code, so the best one stands for them."""

    def merit(stored: StoredTrial) -> tuple[bool, bool, float]:
        return (
            not stored.invoker_json,
            stored.trial.outcome is Outcome.MACHINE_FAILURE,
            cost_us(stored.trial, NO_LIMITS),
        )

    best: dict[TrialKey, StoredTrial] = {}
    for stored in current:
        if (rival := best.setdefault(key := stored.trial.key, stored)) is not stored:
            best[key] = min(rival, stored, key=merit)
    return list(best.values())


def _former_best(outdated: list[Outdated], current: list[StoredTrial]) -> list[Outdated]:
    """A config's latest trial speaks for it, and one that was measured here comes before one from a file."""
    ordered = sorted(outdated, key=lambda each: (not each.stored.merged, each.stored.measured_at))
    latest = {each.stored.trial.key: each for each in ordered if _says_something(each.stored.trial)}
    ranked = rank((each.stored.trial for each in latest.values()), NO_LIMITS)
    if not ranked:
        return []
    reach_us = _RUNNER_UP_RANGE * cost_us(ranked[0], NO_LIMITS)
    best = [trial for trial in ranked[:_RUNNERS_UP] if cost_us(trial, NO_LIMITS) <= reach_us]
    best += worth_keeping(ranked) + worth_keeping(trial for trial in ranked if latest[trial.key].stored.invoker_json)
    measured_since = {stored.trial.key for stored in current if stored.trial.outcome is not Outcome.MACHINE_FAILURE}
    wanted = {trial.key for trial in best} - measured_since
    return [latest[trial.key] for trial in ranked if trial.key in wanted]


def _says_something(trial: Trial) -> bool:
    return trial.outcome not in (Outcome.CUT_OFF, Outcome.MACHINE_FAILURE)
