"""Learning an order among rivals from contests in which only some of them took part.

Each rival has trees of its own, and all grow together, a round at a time, on a loss over the pairs that met. A pair
counts for as much as choosing the slower of the two would cost, so the trees spend their splits on what decides a win.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hipfind.perfdb.predict.pace import Checkpoint
from hipfind.perfdb.predict.trees import GrowingTrees, Trees, fit_trees, hush

Values = NDArray[np.float64]

_SCALE = 0.4
"""The difference in log time that one unit of score stands for."""
_MOST_COST = 3.0
_MOST_PLACES_APART = 5
_LEAST_CURVATURE = 0.02
_ANCHOR = 0.1
_MANY_CONTESTS = 15_000
"""With fewer, the trees take small steps, and a plain fit of each rival's margin is added to steady them. With more, a
fit of its time is added: a pair's cost is capped, so pairs alone can miss that a rival is 100 times slower."""
_MARGIN_TREES = {"objective": "huber", "alpha": 0.75, "learning_rate": 0.1, "num_leaves": 24}
_TIME_TREES = {"learning_rate": 0.15, "num_leaves": 48}


class Standing:
    """One rival's score, as `fit_contests` stored it. Lower is faster."""

    def __init__(self, stored: Mapping[str, Any]) -> None:
        self._base: float = stored["base"]
        self._trees = [Trees(text) for text in stored["trees"]]

    def scores(self, features: NDArray[np.float32]) -> Values:
        return np.asarray(self._base + sum(trees.predict(features) for trees in self._trees))


def fit_contests(
    features: NDArray[np.float32],
    contests: NDArray[np.intp],
    rivals: NDArray[np.intp],
    times: Values,
    checkpoint: Checkpoint,
) -> dict[int, dict[str, Any]]:
    """Each rival's `Standing`, as plain JSON values.

    `features` has a row for each contest. The other arrays have one entry for each time measured: in order of
    contest, and within one fastest first.
    """
    loss, few = _Loss(contests, np.log(times)), len(features) < _MANY_CONTESTS
    rounds, rate = (150, 0.06) if few else (250, 0.2)
    entries = {int(rival): np.flatnonzero(rivals == rival) for rival in np.unique(rivals)}
    bases = {rival: float(np.median(loss.anchors[own])) for rival, own in entries.items()}
    trees = {rival: GrowingTrees(features[contests[own]], learning_rate=rate) for rival, own in entries.items()}
    scores = np.array([bases[rival] for rival in rivals])

    def grow(rival: int) -> None:
        own = entries[rival]
        scores[own] = bases[rival] + trees[rival].grow(slopes[own], curvatures[own])

    def finish(rival: int) -> dict[str, Any]:
        checkpoint()
        own = entries[rival]
        targets, settings = (loss.margins[own], _MARGIN_TREES) if few else (np.log(times[own]), _TIME_TREES)
        second_opinion = fit_trees(features[contests[own]], targets, 200, settings)
        return {"base": bases[rival], "trees": [trees[rival].text(), second_opinion]}

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4), initializer=hush) as pool:
        for _ in range(rounds):
            checkpoint()
            slopes, curvatures = loss.derivatives(scores)
            list(pool.map(grow, trees))
        return dict(zip(trees, pool.map(finish, trees), strict=True))


class _Loss:
    def __init__(self, contests: NDArray[np.intp], log_times: Values) -> None:
        first = np.searchsorted(contests, contests)
        second = np.minimum(first + 1, np.searchsorted(contests, contests, side="right") - 1)
        self.margins: Values = (log_times - (log_times[first] + log_times[second]) / 2) / _SCALE
        """Against the middle of the best two, so that what slows all rivals alike drops out."""
        self.anchors: Values = np.arcsinh(self.margins)
        gaps = range(1, _MOST_PLACES_APART + 1)
        starts = [np.flatnonzero(contests[gap:] == contests[:-gap]) for gap in gaps]
        self._faster = np.concatenate(starts)
        self._slower = np.concatenate([start + gap for start, gap in zip(starts, gaps, strict=True)])
        leads = log_times[self._slower] - log_times[self._faster]
        behind = log_times[self._faster] - log_times[first][self._faster]
        self._weights = np.exp(-behind) * np.minimum(np.hypot(np.expm1(leads), _SCALE), _MOST_COST)
        self._targets = _sigmoid(leads / _SCALE)

    def derivatives(self, scores: Values) -> tuple[Values, Values]:
        """The first and second, by each score."""
        chances = _sigmoid(scores[self._slower] - scores[self._faster])
        pulls = self._weights * (chances - self._targets)
        bends = self._weights * (chances * (1 - chances) + _LEAST_CURVATURE)

        def total(places: NDArray[np.intp], values: Values) -> Values:
            return np.bincount(places, values, len(scores)).astype(np.float64)

        # Pairs say nothing of rivals that never met. A weak pull towards each margin keeps those comparable.
        slopes = _ANCHOR * np.clip(scores - self.anchors, -1, 1)
        slopes += total(self._slower, pulls) - total(self._faster, pulls)
        return slopes, _ANCHOR + total(self._slower, bends) + total(self._faster, bends)


def _sigmoid(values: Values) -> Values:
    return np.asarray((1 + np.tanh(values / 2)) / 2)
