"""Jobs and tasks as values. The API answers with these."""

from __future__ import annotations

from typing import Literal

from pydantic import ConfigDict, Field

from hipfind.perfdb.documented import DocumentedModel
from hipfind.solvers.find import Effort

JobState = Literal["queued", "running", "done", "failed", "cancelled"]
TaskState = Literal["waiting", "found", "done", "failed"]
ACTIVE: tuple[JobState, ...] = ("queued", "running")


class _JobModel(DocumentedModel):
    model_config = ConfigDict(frozen=True)


class JobTerms(_JobModel):
    id: str
    name: str
    state: JobState
    """A job that ends is `failed` only if all its problems failed."""
    device: str
    effort: Effort
    budget_s: float | None
    priority: int
    baseline: bool
    created_at: float
    ended_at: float | None


class Job(JobTerms):
    total: int
    """Distinct problems."""
    done: int
    failed: int
    progress: float
    """From 0 to 1. It also counts the problems that have been found but not yet searched."""
    trials: int
    """Those that it added to the perf db. A config that is timed again, or that two jobs wait for, counts once."""
    spent_s: float
    """Time spent measuring, summed over the workers."""
    before_us: float | None
    """Calls times time, summed over the problems that have been measured."""
    after_us: float | None
    baseline_us: float | None
    """PyTorch's calls times time, summed over the problems for which it has a time."""
    baseline_speedup: float | None
    """That sum over the winners' sum for the same problems."""


class SkippedLine(_JobModel):
    line: int
    kind: str
    """unreadable, other_operation or noise."""
    reason: str
    text: str


class LineNote(_JobModel):
    """How a line was read that could have meant something else. It holds for later lines of its kind too."""

    line: int
    note: str


class Failure(_JobModel):
    line: int
    network_config: str
    reason: str


class JobDetails(Job):
    skipped_counts: dict[str, int]
    skipped: list[SkippedLine]
    """The first 1,000 of each kind."""
    notes: list[LineNote]
    failures: list[Failure]
    """The first 1,000."""


class Task(_JobModel):
    """One problem of a job."""

    line: int
    network_config: str
    calls: int
    state: TaskState
    """It waits for a plain find, is `found` and waits for its search, or has ended."""
    trials: int
    spent_s: float
    before_solver: str | None
    """What the caller would have had without the job: the stored winner, or else the default config."""
    before_config: dict[str, int] | None
    before_us: float | None
    solver: str | None
    after_us: float | None
    baseline_us: float | None
    """PyTorch's time."""
    error: str | None
    limit_s: float | None = Field(None, exclude=True)


class JobReport(JobDetails):
    problems: list[Task]
    """Those that take the most time first."""
