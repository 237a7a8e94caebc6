"""How many samples a timing gets, and what is stored of them."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Any

from hipfind.solvers.find.trial import Trial

PILOT_SAMPLES, RACE_REPEATS = 3, 3
CONTENDER = 1.3
"""A config whose first samples are within this factor of the best time gets more."""
_TRIAL_US, _MOST_SAMPLES = 10_000.0, 11
_RACE_US, _MOST_ROUNDS = 100_000.0, 9
_SLOW_ROUND_US = {True: 10e6, False: 3e6}
"""By whether the device is a GPU: the longest round of a race that is still run."""


def more_samples(time_us: float, taken: int) -> int:
    """How many further samples a contender gets."""
    return max(min(int(_TRIAL_US / max(time_us, 1.0)), _MOST_SAMPLES) - taken, 0)


def race_rounds(finalists: Sequence[Trial], is_gpu: bool) -> int:
    """The rounds of a race. Slow finalists get some too, since each launch may show a fault that comes and goes."""
    round_us = RACE_REPEATS * sum(trial.time_us or 0.0 for trial in finalists)
    if not finalists or round_us > _SLOW_ROUND_US[is_gpu]:
        return 0
    return min(max(int(_RACE_US / max(round_us, 1.0)), 3 if round_us <= _RACE_US else 1), _MOST_ROUNDS)


def summary(samples_us: Sequence[float]) -> dict[str, Any]:
    """The `time_us`, `spread_us` and `samples` of a trial or a baseline."""
    low, _, high = statistics.quantiles(samples_us, method="inclusive") if len(samples_us) > 1 else (0.0, 0.0, 0.0)
    return {"time_us": statistics.median(samples_us), "spread_us": high - low, "samples": len(samples_us)}
