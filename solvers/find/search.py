"""Choosing the next config to measure, among all solvers, from the trials so far."""

from __future__ import annotations

import random
from collections.abc import Callable, Collection, Iterator, Mapping
from math import prod
from typing import Any

import numpy as np

from hipfind.kernels.device import Device
from hipfind.solvers.find.proposals import Proposal
from hipfind.solvers.find.surrogate import Surrogate
from hipfind.solvers.find.trial import TrialKey, trial_key
from hipfind.solvers.problem import Problem
from hipfind.solvers.solver import Config, Solver

_MOST_POINTS = 20_000
"""A larger space is sampled, and its best configs' neighbours are added to the sample."""
_MOST_MODELLED = 200
_JITTER = 0.05
"""The share by which the seed disturbs expected gains, so that equal ones are not taken in the space's order."""

Admit = Callable[[str, Config], Proposal | None]


class ConfigSearch:
    """Bayesian optimisation with one model per solver. The same seed and times give the same configs."""

    def __init__(
        self, problem: Problem, device: Device, solvers: Collection[Solver[Any]], seed: int, admit: Admit
    ) -> None:
        """`admit` gives a config's proposal, or None if it is not worth measuring. It is asked about few configs."""
        self._fields = [_SolverSpace(problem, device, solver, seed, admit) for solver in solvers]

    def choose(self, costs_us: Mapping[TrialKey, float], pending: Collection[TrialKey]) -> Proposal | None:
        """A proposal that is in neither collection and was not chosen before. A failure costs infinity."""
        best_us = min(filter(None, costs_us.values()), default=np.inf)
        offers = [(*offer, field) for field in self._fields if (offer := field.offer(costs_us, pending, best_us))]
        if not offers:
            return None
        _, chosen, field = max(offers, key=lambda offer: offer[0])
        field.close(chosen.key)
        return chosen


class _SolverSpace:
    """One solver's configs."""

    def __init__(self, problem: Problem, device: Device, solver: Solver[Any], seed: int, admit: Admit) -> None:
        self.solver = solver
        self._admit = admit
        self._closed: set[int] = set()
        self._configs: list[Config] = []
        self._problem, self._device = problem, device
        self._space = {name: list(values) for name, values in solver.space(problem, device).items()}
        self._random = random.Random(f"{seed} {solver.id}")
        self._rows: dict[TrialKey, int] = {}
        self._places: list[list[float]] = []
        self._estimates_us: list[float] = []
        self._jitter: list[float] = []
        self._model: Surrogate | None = None
        self._is_sampled = prod(map(len, self._space.values())) > _MOST_POINTS
        for config in self._sample() if self._is_sampled else solver.configs(problem, device):
            self._add(config)

    def offer(
        self, costs_us: Mapping[TrialKey, float], pending: Collection[TrialKey], best_us: float
    ) -> tuple[float, Proposal] | None:
        """The greatest expected gain, and its proposal."""
        tried = sorted((key for key in costs_us if key[0] == self.solver.id), key=lambda key: (costs_us[key], key))
        waiting = [key for key in pending if key[0] == self.solver.id]
        for key in (*tried, *waiting):
            if key not in self._rows:
                self._add(dict(key[1]))
            self.close(key)
        if self._is_sampled and tried:
            for config in filter(self._fits, self._neighbours(dict(tried[0][1]))):
                self._add(config)
        if len(self._closed) == len(self._rows):
            return None
        if self._model is None:
            estimates_us = np.maximum(self._estimates_us, 1e-9)
            self._model = Surrogate(np.array(self._places), estimates_us.min() / estimates_us)
        if len(tried) > _MOST_MODELLED:  # the best, and an even spread of the rest
            half = _MOST_MODELLED // 2
            tried = tried[:half] + tried[half :: len(tried) // half]
        scores = np.array([best_us / costs_us[key] if 0 < costs_us[key] < np.inf else 0.0 for key in tried])
        gains = self._model.gains([self._rows[key] for key in tried], scores, [self._rows[key] for key in waiting])
        gains *= self._jitter
        gains[list(self._closed)] = -1.0
        while gains[row := int(gains.argmax())] >= 0:
            if chosen := self._admit(self.solver.id, self._configs[row]):
                return float(gains[row]), chosen
            gains[row] = -1.0
            self._closed.add(row)
        return None

    def close(self, key: TrialKey) -> None:
        self._closed.add(self._rows[key])

    def _add(self, config: Config) -> None:
        key = trial_key(self.solver.id, config)
        if key in self._rows:
            return
        self._rows[key] = len(self._rows)
        self._configs.append(config)
        varying = ((name, values) for name, values in self._space.items() if len(values) > 1)
        self._places.append([values.index(config[name]) / (len(values) - 1) for name, values in varying])
        self._estimates_us.append(self.solver.estimate_us(self._problem, self._device, config))
        self._jitter.append(1.0 + _JITTER * self._random.random())
        self._model = None

    def _fits(self, config: Config) -> bool:
        return self.solver.prune(self._problem, self._device, config) is None

    def _sample(self) -> Iterator[Config]:
        draws = (
            {name: self._random.choice(values) for name, values in self._space.items()} for _ in range(_MOST_POINTS)
        )
        return filter(self._fits, draws)

    def _neighbours(self, config: Config) -> Iterator[Config]:
        return ({**config, name: value} for name, values in self._space.items() for value in values)
