"""Predicting which of hipfind's own solvers wins a problem, and with which config.

Each solver proposes its favourites, and the nearest measured problems their best configs. Each is scored by its
solver's estimate on the exact problem, corrected by trees that have learnt where that estimate errs on this device.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, islice, zip_longest
from math import log, log1p, log2
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hipfind.kernels.device import Device
from hipfind.perfdb.predict.trees import Trees
from hipfind.solvers import roofline
from hipfind.solvers.find import FindOptions, Hint
from hipfind.solvers.find.ranking import compile_share_us
from hipfind.solvers.problem import Problem
from hipfind.solvers.registry import solvers_for
from hipfind.solvers.solver import Config, Solver, Space

Trust = Callable[[Solver[Any], Config], bool]
"""Whether a config may be offered."""

# Checking and estimating configs takes most of an answer's time, so only the leading solvers get many.
_FIRST_CONFIGS, _CONTENDERS, _MORE_CONFIGS = 2, 2, 4
_MOST_PROPOSALS = 20
_FAVOURITE_EDGE = 0.96
"""A favourite was made for this very problem, so another's config must promise to be clearly faster."""
_NEAR = 5

_log = logging.getLogger(__name__)


class RatedConfig(NamedTuple):
    solver: Solver[Any]
    config: Config
    estimate_us: float
    is_favourite: bool = False


def problem_features(problem: Problem) -> dict[str, float]:
    return problem.features() | {"moved_bytes": log2(problem.moved_bytes)}


def feature_rows(
    problem: Problem, device: Device, offers: Sequence[RatedConfig], names: Mapping[str, Sequence[str]]
) -> NDArray[np.float64]:
    """What the trees are given. `names` lists the problem's features, the solvers and the parameters that they know."""
    features = problem_features(problem)
    shared = [features.get(name, 0.0) for name in names["features"]]
    floor_us = roofline.LAUNCH_US + roofline.memory_us(device, problem.moved_bytes)
    rows = [
        [
            *shared,
            *(solver.id == name for name in names["solvers"]),
            *(config.get(name, -1) for name in names["parameters"]),
            *(solver.dynamic, log(estimate_us), log(estimate_us / floor_us)),
        ]
        for solver, config, estimate_us, _ in offers
    ]
    return np.array(rows, dtype=np.float64)


def offer(problem: Problem, device: Device, solver: Solver[Any], config: Config) -> RatedConfig:
    return RatedConfig(solver, config, max(solver.estimate_us(problem, device, config), 1e-3))


class ConfigModel:
    """For one device and operation."""

    def __init__(self, stored: Mapping[str, Any]) -> None:
        self.problems = len(stored["points"])
        self._names: dict[str, list[str]] = stored["names"]
        self._points = np.array(stored["points"], dtype=np.float64).reshape(self.problems, len(self._names["features"]))
        self._scales = 1 / np.maximum(self._points.std(axis=0), 0.25) if self.problems else 1.0
        self._trees = Trees(stored["trees"]) if stored["trees"] else None
        self._best: dict[str, dict[int, list[Config]]] = defaultdict(dict)
        for place, best in enumerate(stored["best"]):
            for solver_id, configs in best.items():
                self._best[solver_id][place] = configs

    def rank(
        self, problem: Problem, device: Device, options: FindOptions, is_trusted: Trust
    ) -> tuple[list[Hint], dict[str, str]]:
        """Configs that suit the problem, fastest first, and the solvers that do not apply, each with its reason."""
        features = problem_features(problem)
        point = np.array([features.get(name, 0.0) for name in self._names["features"]])
        nearest = np.argsort(np.abs((self._points - point) * self._scales).sum(axis=1), kind="stable").tolist()
        reasons: dict[str, str] = {}
        more = {it: self._offers(problem, device, it, nearest, is_trusted, reasons) for it in solvers_for(problem)}
        firsts = [each for offers in more.values() for each in islice(offers, _FIRST_CONFIGS)]
        scored = self._scored(problem, device, options, firsts)
        contenders = list(dict.fromkeys(each.solver for _, each in scored))[:_CONTENDERS]
        rest = [each for solver in contenders for each in islice(more[solver], _MORE_CONFIGS)]
        scored = sorted(scored + self._scored(problem, device, options, rest), key=lambda pair: pair[0])
        return [Hint(each.solver.id, each.config) for _, each in scored], reasons

    def _scored(
        self, problem: Problem, device: Device, options: FindOptions, offers: list[RatedConfig]
    ) -> list[tuple[float, RatedConfig]]:
        """Each with its expected cost, lowest first."""
        costs_us = np.array([each.estimate_us for each in offers])
        if self._trees and offers:
            costs_us *= np.exp(self._trees.predict(feature_rows(problem, device, offers, self._names)))
            costs_us *= [_FAVOURITE_EDGE if each.is_favourite else 1.0 for each in offers]
        costs_us += [compile_share_us(each.solver.dynamic, 0.0, options) for each in offers]
        return sorted(zip(costs_us.tolist(), offers, strict=True), key=lambda pair: pair[0])

    def _offers(
        self,
        problem: Problem,
        device: Device,
        solver: Solver[Any],
        nearest: list[int],
        is_trusted: Trust,
        reasons: dict[str, str],
    ) -> Iterator[RatedConfig]:
        """Its favourites, then what near problems propose. `reasons` gains why a solver does not apply."""
        try:
            if reason := solver.why_inapplicable(problem, device):
                reasons[solver.id] = reason
                return
            favourites = [config for config in solver.favourites(problem, device) if is_trusted(solver, config)]
            yield from (offer(problem, device, solver, config)._replace(is_favourite=True) for config in favourites)
            space, proposed = solver.space(problem, device), bool(favourites)
            proposals = islice(self._proposals(solver.id, nearest), _MOST_PROPOSALS)
            for config in _distinct(_snapped(config, space) for config in proposals):
                is_new = config not in favourites and is_trusted(solver, config)
                if is_new and solver.prune(problem, device, config) is None:
                    proposed = True
                    yield offer(problem, device, solver, config)
            for config in () if proposed else solver.shortlist(problem, device):
                if is_trusted(solver, config):
                    yield offer(problem, device, solver, config)
        except Exception as error:  # one solver's bug must not cost the answer
            _log.exception("%s failed on %s", solver.id, problem.network_config)
            reasons[solver.id] = f"the solver failed with {error!r}"

    def _proposals(self, solver_id: str, nearest: list[int]) -> Iterator[Config]:
        """The winners of the few nearest problems, then their runners-up, then the same for the next few."""
        best = self._best.get(solver_id, {})
        lists = (best[place] for place in nearest if place in best)
        while near := list(islice(lists, _NEAR)):
            yield from (config for config in chain(*zip_longest(*near)) if config is not None)


def _snapped(config: Config, space: Space) -> Config:
    """The nearest point of another problem's space."""

    def nearest(wanted: int, values: Sequence[int]) -> int:
        return wanted if wanted in values else min(values, key=lambda it: abs(log1p(abs(it)) - log1p(abs(wanted))))

    return {name: nearest(config.get(name, values[0]), values) for name, values in space.items()}


def _distinct(configs: Iterator[Config]) -> Iterator[Config]:
    seen = set()
    for config in configs:
        if (values := tuple(config.values())) not in seen:
            seen.add(values)
            yield config
