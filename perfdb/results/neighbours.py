"""A head start for a find: the best configs of the nearest problems that have been tuned on the same device."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from typing import NamedTuple

import sqlalchemy as sa

from hipfind.perfdb.db import tables
from hipfind.perfdb.results import rows
from hipfind.perfdb.results.store import Store
from hipfind.solvers.find import Hint
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.problem import Problem, ProblemError

_NEIGHBOURS = 3
_OTHER_FORM_DISTANCE = 4.0
"""Another layout or element size counts for as much as one size that is 16 times larger."""


class _Point(NamedTuple):
    problem: Problem
    features: list[float]
    form: tuple[str, int]

    @classmethod
    def of(cls, problem: Problem) -> _Point:
        features = [value for _, value in sorted(problem.features().items())]
        return cls(problem, features, (rows.problem_row(problem)["layout"], problem.dtype.size))

    def distance(self, other: _Point) -> float:
        mismatches = sum(mine != theirs for mine, theirs in zip(self.form, other.form, strict=True))
        return math.dist(self.features, other.features) + _OTHER_FORM_DISTANCE * mismatches


class Neighbours:
    """An index that catches up with the perf db at each call. It serves one thread at a time."""

    def __init__(self, store: Store, device_key: str) -> None:
        self._store = store
        self._device_key = device_key
        self._tick = -1
        self._points: dict[tuple[str, str], dict[str, _Point]] = defaultdict(dict)

    def hints(self, problem: Problem) -> list[Hint]:
        """Each solver's best config on each near problem: the nearest problem first, and its winner first."""
        self._catch_up()
        here, itself = _Point.of(problem), problem.network_config
        others = (point for key, point in self._points[problem.operation, problem.direction].items() if key != itself)
        nearest = heapq.nsmallest(_NEIGHBOURS, others, key=here.distance)
        return [hint for point in nearest for hint in self._store.history(point.problem, self._device_key).hints()]

    def _catch_up(self) -> None:
        results = tables.results
        query = (
            sa.select(tables.problems.c.network_config, results.c.tick)
            .select_from(results.join(tables.problems).join(tables.devices))
            .where(results.c.tick > self._tick, results.c.effort != "find", tables.devices.c.key == self._device_key)
        )
        with self._store.database.read() as connection:
            tuned = connection.execute(query).all()
        for network_config, tick in tuned:
            self._tick = max(self._tick, tick)
            try:
                problem = parse_problem(network_config)
            except ProblemError:  # stored by a release with more operations
                continue
            self._points[problem.operation, problem.direction][network_config] = _Point.of(problem)
