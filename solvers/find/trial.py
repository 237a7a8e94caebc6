"""A trial: one config of one solver, measured on one problem and one device."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

TrialKey = tuple[str, tuple[tuple[str, int], ...]]


class Outcome(StrEnum):
    OK = "ok"
    WRONG_RESULT = "wrong_result"
    COMPILE_ERROR = "compile_error"
    FAULT = "fault"
    TIMED_OUT = "timed_out"
    """It was stopped: it hung, or ran many times longer than the best so far."""
    CUT_OFF = "cut_off"
    """It was never started, because it could not win."""


@dataclass(frozen=True, kw_only=True)
class Trial:
    """Plain values only. Of two trials with one key, for one problem and device, the later replaces the earlier."""

    solver: str
    solver_version: int
    source_hash: str
    config: Mapping[str, int]
    outcome: Outcome
    message: str = ""
    time_us: float | None = None
    """The median of the samples. Only an ok trial has one."""
    spread_us: float | None = None
    """The interquartile range of the samples."""
    samples: int = 0
    bound_us: float | None = None
    """For a trial given up as too slow, the time that it was taken not to beat."""
    max_error: float | None = None
    """The largest error among the checked outputs, over the largest magnitude that the reference gives there."""
    workspace_bytes: int = 0
    deterministic: bool = True
    dynamic: bool = False
    compile_s: float = 0.0
    """What compiling its programs takes with an empty cache."""

    @property
    def ok(self) -> bool:
        return self.outcome is Outcome.OK

    @property
    def key(self) -> TrialKey:
        return trial_key(self.solver, self.config)


def trial_key(solver: str, config: Mapping[str, int]) -> TrialKey:
    return solver, tuple(sorted(config.items()))
