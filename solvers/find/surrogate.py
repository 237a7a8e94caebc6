"""A Gaussian process over one solver's configs, which says how much each untried one can be expected to gain."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# Prior deviations of a config's score, its speed as a share of the best, by what explains it.
_SOLVER, _ESTIMATE, _SINGLE, _JOINT, _NOISE = 0.3, 0.3, 0.12, 0.15, 0.015
_ESTIMATE_WEIGHT = 0.5
_REACH = 0.35
"""How much of the joint effect is lost when one parameter goes from one end of its range to the other."""


class Surrogate:
    """A score is a multiple of the solver's own estimate, plus an effect of each parameter, plus their interplay."""

    def __init__(self, places: Floats, promise: Floats) -> None:
        """`places` has a row per config, each parameter from 0 to 1. `promise` is the estimate's score, at most 1."""
        self._places, self._promise = places, promise - 1.0
        self._columns: dict[int, Floats] = {}
        self._variance = _SOLVER**2 + (_ESTIMATE * self._promise) ** 2 + _SINGLE**2 + _JOINT**2

    def gains(self, tried: Sequence[int], scores: Floats, pending: Sequence[int]) -> Floats:
        """Each config's expected improvement over a score of 1.

        Pending configs count as measured at their predicted score, so that one batch spreads out.
        """
        prior = 0.9 + _ESTIMATE_WEIGHT * self._promise
        rows = [*tried, *pending]
        if not rows:
            return _improvement(prior - 1.0, np.sqrt(self._variance))
        across = np.stack([self._column(row) for row in rows])
        inverse = np.linalg.inv(np.linalg.cholesky(across[:, rows] + _NOISE**2 * np.eye(len(rows))))
        whitened, known = inverse @ across, len(tried)
        mean = prior + inverse[:known, :known] @ (scores - prior[list(tried)]) @ whitened[:known]
        variance = self._variance - np.einsum("ij,ij->j", whitened, whitened)
        return _improvement(mean - 1.0, np.sqrt(np.maximum(variance, 1e-8)))

    def _column(self, row: int) -> Floats:
        """The covariance of every config's score with this one's."""
        if row not in self._columns:
            gaps = np.abs(self._places - self._places[row])
            # Neighbouring values behave alike, but any change at all can matter.
            distances = 0.35 * (gaps > 0) + 0.65 * gaps
            self._columns[row] = (
                _SOLVER**2
                + _ESTIMATE**2 * self._promise * self._promise[row]
                + _SINGLE**2 * (1.0 - distances.sum(axis=1) / max(distances.shape[1], 1))
                + _JOINT**2 * np.exp(-_REACH * distances.sum(axis=1))
            )
        return self._columns[row]


def _improvement(lead: Floats, deviation: Floats) -> Floats:
    """The mean of max(x, 0) for a normal x, by a logistic curve that is close to it and needs no error function."""
    gains: Floats = deviation / 1.7 * np.logaddexp(0.0, 1.7 * lead / deviation)
    return gains
