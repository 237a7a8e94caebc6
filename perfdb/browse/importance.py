"""Which of a solver's config parameters mattered, judged from its trials on one problem."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel, ConfigDict

from hipfind.solvers.find.trial import Trial

LEAST_TRIALS = 8
_RIDGE = 0.3
"""Shares an effect among parameters that only ever changed together, and damps that of a value tried once."""


class ValueTimes(BaseModel):
    value: int
    trials: int
    best_us: float


class Parameter(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    name: str
    share: float
    """Its share of the variance of the logarithm of time. What the shares leave of 1 is interplay and noise."""
    values: list[ValueTimes]


def importance(trials: Sequence[Trial]) -> list[Parameter]:
    """For one solver's trials, the parameters that varied, weightiest first. Empty where there are too few to tell.

    All parameters are fitted together, as one effect for each value. A search does not vary them independently, so
    comparing one parameter's values alone would credit it with the effects of those that moved with it.
    """
    timed = [(trial.config, trial.time_us) for trial in trials if trial.time_us]
    if len(timed) < LEAST_TRIALS:
        return []
    times_us = np.array([time_us for _, time_us in timed])
    logs = np.log(times_us) - np.log(times_us).mean()
    settings = {name: np.array([config.get(name, 0) for config, _ in timed]) for name in sorted(timed[0][0])}
    levels = {name: values for name, setting in settings.items() if len(values := np.unique(setting)) > 1}
    if not levels or np.ptp(logs) == 0:
        return []

    marks = {name: settings[name][:, None] == values for name, values in levels.items()}
    blocks = [mark - mark.mean(axis=0) for mark in marks.values()]
    design = np.hstack(blocks)
    solver = np.linalg.solve(design.T @ design + _RIDGE * np.eye(design.shape[1]), design.T)
    weights = solver @ logs
    # Each trial is predicted from the others, since a fit with many values to choose would explain noise too.
    leverages = np.einsum("ij,ji->i", design, solver) + 1 / len(logs)
    errors = (logs - design @ weights) / np.maximum(1 - leverages, 1e-6)
    explained = max(1 - float(np.mean(errors**2) / logs.var()), 0.0)
    parts = np.split(weights, np.cumsum([block.shape[1] for block in blocks])[:-1])
    effects = [float(np.var(block @ part)) for block, part in zip(blocks, parts, strict=True)]

    parameters = [
        Parameter(
            name=name,
            share=explained * effect / (sum(effects) or 1.0),
            values=[
                ValueTimes(value=int(value), trials=int(chosen.sum()), best_us=float(times_us[chosen].min()))
                for value, chosen in zip(levels[name], marks[name].T, strict=True)
            ],
        )
        for name, effect in zip(levels, effects, strict=True)
    ]
    return sorted(parameters, key=lambda parameter: -parameter.share)
