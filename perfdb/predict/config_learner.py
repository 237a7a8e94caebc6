"""Training a `ConfigModel` on the trials that the perf db holds for one device and operation."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from hipfind.kernels.device import Device
from hipfind.perfdb.db.database import Database
from hipfind.perfdb.predict.config_model import ConfigModel, RatedConfig, feature_rows, offer, problem_features
from hipfind.perfdb.predict.ledger import Ledger
from hipfind.perfdb.predict.models import DataState, Subject
from hipfind.perfdb.predict.pace import Checkpoint
from hipfind.perfdb.predict.trees import fit_trees, has_lightgbm
from hipfind.perfdb.results.store import Store
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.problem import Problem, ProblemError
from hipfind.solvers.registry import solver_for
from hipfind.solvers.solver import Config

_MOST_TRIALS, _TRIALS_PER_PROBLEM = 40_000, 80
"""The latest problems are learnt, and the fastest trials of each. So training takes seconds however large the db is."""
_LEAST_TRIALS_FOR_TREES = 100
_PROPOSALS_PER_SOLVER = 3
_TREES = {"objective": "huber", "alpha": 0.2, "learning_rate": 0.15, "num_leaves": 20, "min_data_in_leaf": 10}


class _Lesson(NamedTuple):
    problem: Problem
    offers: list[RatedConfig]
    """Fastest first."""
    times_us: list[float]


class ConfigLearner:
    """Stale trials teach too: an upgrade seldom changes which configs are good."""

    def __init__(self) -> None:
        self.fits_trees = has_lightgbm()
        """Without them, a model proposes the best configs of similar problems, and the solvers' estimates rank them."""
        self.name = "configs-2" if self.fits_trees else "configs-2-without-trees"
        self.ledger = Ledger()

    def subjects(self, connection: sa.Connection) -> dict[Subject, DataState]:
        self.ledger.catch_up(connection)
        return self.ledger.states

    def train(self, database: Database, subject: Subject, checkpoint: Checkpoint) -> dict[str, Any]:
        store = Store(database)
        device = next(known.device for known in store.devices() if known.key == subject.device_key)
        lessons = list(self._lessons(store, subject, device, checkpoint)) if device else []
        return _learn(lessons, device if self.fits_trees else None)

    def load(self, stored: Any) -> ConfigModel:
        return ConfigModel(stored)

    def _lessons(self, store: Store, subject: Subject, device: Device, checkpoint: Checkpoint) -> Iterator[_Lesson]:
        room = _MOST_TRIALS
        for network_config in self.ledger.latest(subject):
            checkpoint()
            with suppress(ProblemError):  # stored by a release that reads more
                lesson = _lesson(store, parse_problem(network_config), subject.device_key, device)
                if lesson.offers:
                    yield lesson
                if (room := room - len(lesson.offers)) <= 0:
                    return


def _learn(lessons: list[_Lesson], device: Device | None) -> dict[str, Any]:
    """Without a device, no trees are fitted."""
    features = [problem_features(lesson.problem) for lesson in lessons]
    offers = [each for lesson in lessons for each in lesson.offers]
    names = {
        "features": sorted({name for each in features for name in each}),
        "solvers": sorted({each.solver.id for each in offers}),
        "parameters": sorted({name for each in offers for name in each.config}),
    }
    return {
        "names": names,
        "points": [[float(each.get(name, 0.0)) for name in names["features"]] for each in features],
        "best": [_best_configs(lesson) for lesson in lessons],
        "trees": _fit(lessons, device, names) if device and len(offers) >= _LEAST_TRIALS_FOR_TREES else None,
    }


def _lesson(store: Store, problem: Problem, device_key: str, device: Device) -> _Lesson:
    stored = sorted(store.history(problem, device_key).trials, key=lambda each: each.measured_at)
    timed = [trial for trial in {each.trial.key: each.trial for each in stored}.values() if trial.ok and trial.time_us]
    lesson = _Lesson(problem, [], [])
    for trial in sorted(timed, key=lambda trial: trial.time_us or 0.0)[:_TRIALS_PER_PROBLEM]:
        solver = solver_for(problem, trial.solver)
        if solver and trial.time_us and solver.accepts(problem, device, trial.config):
            lesson.offers.append(offer(problem, device, solver, trial.config))
            lesson.times_us.append(trial.time_us)
    return lesson


def _best_configs(lesson: _Lesson) -> dict[str, list[Config]]:
    best: dict[str, list[Config]] = defaultdict(list)
    for each in lesson.offers:
        best[each.solver.id].append(dict(each.config))
    return {solver_id: configs[:_PROPOSALS_PER_SOLVER] for solver_id, configs in best.items()}


def _fit(lessons: list[_Lesson], device: Device, names: dict[str, list[str]]) -> str:
    """Trees for the logarithm of the time over the estimate."""
    rows = np.vstack([feature_rows(lesson.problem, device, lesson.offers, names) for lesson in lessons])
    return fit_trees(rows, np.concatenate([_errors(lesson) for lesson in lessons]), 120, _TREES)


def _errors(lesson: _Lesson) -> NDArray[np.float64]:
    """Less the error of the fastest trials: what slows a problem's configs alike decides nothing."""
    times_us = np.array(lesson.times_us)
    errors: NDArray[np.float64] = np.log(times_us / [each.estimate_us for each in lesson.offers])
    return errors - float(np.average(errors, weights=(times_us[0] / times_us) ** 6))
