"""A trial: one config of one solver, measured on one problem and one device."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from hipfind.kernels.invoker import InvokerPlan
from hipfind.solvers.plan import ACCESS_BYTES

TrialKey = tuple[str, tuple[tuple[str, int], ...]]


class Outcome(StrEnum):
    OK = "ok"
    """It passed every check, and was timed."""
    WRONG_RESULT = "wrong_result"
    COMPILE_ERROR = "compile_error"
    FAULT = "fault"
    TIMED_OUT = "timed_out"
    """It was taken to hang, and was stopped."""
    CUT_OFF = "cut_off"
    """It could not win, so it was not started, or was not measured beyond its first run."""
    MACHINE_FAILURE = "machine_failure"
    """A process was killed, or memory or time ran out. That says nothing of the config, which is tried again."""


@dataclass(frozen=True, kw_only=True)
class Trial:
    """Of two trials with one key, for one problem and device, the later replaces the earlier."""

    solver: str
    solver_version: int
    source_hash: str
    config: Mapping[str, int]
    outcome: Outcome
    message: str = ""
    time_us: float | None = None
    """The median of the samples. Only an ok trial has one."""
    prepared_time_us: float | None = None
    """The median without the launches that only prepare the weights. None where there are no such launches."""
    margin_us: float = 0.0
    """Set on a former winner that a rival beat by less than the noise. Ranking subtracts it, so the winner stays."""
    spread_us: float | None = None
    """The interquartile range of the samples."""
    samples: int = 0
    bound_us: float | None = None
    """For a trial given up as too slow, the time that it was taken not to beat."""
    max_error: float | None = None
    """The largest error among the checked outputs, over the largest magnitude that the reference gives there."""
    workspace_bytes: int = 0
    alignment_bytes: int = ACCESS_BYTES
    """What the addresses of the caller's tensors must be multiples of."""
    deterministic: bool = True
    dynamic: bool = False
    compile_s: float = 0.0
    """What compiling its programs takes with an empty cache. After a machine failure, the time lost on it so far."""
    invoker: InvokerPlan | None = field(default=None, compare=False, repr=False)
    """The launches that were verified. A find sets this and `codes` on every ok trial."""
    codes: Mapping[str, bytes] = field(default_factory=dict, compare=False, repr=False)
    """The code objects that were verified, by id."""

    @property
    def ok(self) -> bool:
        return self.outcome is Outcome.OK

    @property
    def key(self) -> TrialKey:
        return trial_key(self.solver, self.config)


def trial_key(solver: str, config: Mapping[str, int]) -> TrialKey:
    return solver, tuple(sorted(config.items()))
