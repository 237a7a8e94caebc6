"""How much of a workload the perf db has winners for, and which gaps matter most."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from statistics import median
from typing import Literal, NamedTuple, get_args

from hipfind.engine.devices import Devices
from hipfind.engine.models import AnswerModel
from hipfind.kernels.device import Device
from hipfind.perfdb.jobs.records import LineNote, SkippedLine
from hipfind.perfdb.miopen.items import is_naive
from hipfind.perfdb.miopen.lookup import keys_to_try
from hipfind.perfdb.miopen.merging import ImportedRecords
from hipfind.perfdb.results.rows import device_key
from hipfind.perfdb.results.store import Store
from hipfind.solvers.operations import driver_command
from hipfind.solvers.problem import Problem
from hipfind.solvers.spelling.workload import SkipKind, Workload

State = Literal["stored", "naive", "outdated", "missing", "unsupported"]


class StoredState(NamedTuple):
    state: State
    solver: str | None = None
    time_us: float | None = None
    reason: str | None = None
    unfinished: bool = False


_LAUNCH_US = 5.0
_LAUNCH_BYTES = 10e6
_FLOPS_PER_BYTE = 100.0
"""On a data-centre GPU, a launch takes about as long as moving so many bytes, and a byte as long as so many flops."""


class Covered(AnswerModel):
    line: int
    network_config: str
    calls: int
    state: State
    """`naive` is stored, with a last-resort solver as the winner."""
    reason: str | None
    """Why it is `outdated`."""
    unfinished: bool
    """Whether its find was interrupted, or is still running, so that the winner is only the best so far."""
    solver: str | None
    time_us: float | None
    share: float
    """Of the workload's calls times cost. A missing problem's cost is estimated from its size."""
    tune_command: str | None
    """For a gap in MIOpen's databases, the line that would tune it."""


class CoverageReport(AnswerModel):
    device: str
    library: str
    note: str | None
    counts: dict[State, int]
    """Distinct problems in each state."""
    shares: dict[State, float]
    problems: list[Covered]
    """The largest share first."""
    skipped_counts: dict[SkipKind, int]
    skipped: list[SkippedLine]
    notes: list[LineNote]


class OutdatedProblem(AnswerModel):
    network_config: str
    reason: str


class OutdatedReport(AnswerModel):
    device: str
    total: int
    """All the problems that have trials on the device."""
    problems: list[OutdatedProblem]


def outdated(store: Store, devices: Devices, device: Device) -> OutdatedReport:
    """The problems on which some solver must be measured again."""
    key = device_key(device)
    histories = store.histories(store.problems(key), key)
    causes = {history.problem.network_config: devices.count(history, device).outdated for history in histories}
    problems = [OutdatedProblem(network_config=name, reason=cause) for name, cause in causes.items() if cause]
    return OutdatedReport(device=devices.label(device), total=len(causes), problems=problems)


def own_findings(store: Store, devices: Devices, device: Device) -> Callable[[Problem], StoredState]:
    def finding(problem: Problem) -> StoredState:
        if problem.unsupported():
            return StoredState("unsupported")
        counted = devices.count(store.history(problem, device_key(device)), device)
        if (leader := counted.leader()) is None:
            return StoredState("missing")
        trial, cause = leader
        if cause:
            return StoredState("outdated", trial.solver, trial.time_us, cause)
        unsearched = {each.solver for each in counted.trials} - {search.solver for search in counted.searches}
        return _finding([(trial.solver, trial.time_us)])._replace(unfinished=bool(unsearched))

    return finding


def miopen_findings(imported: ImportedRecords, workload: Workload) -> Callable[[Problem], StoredState]:
    keys = {entry.problem.network_config: list(map(str, keys_to_try(entry.problem))) for entry in workload.entries}
    winners = imported.winners([key for its in keys.values() for key in its])

    def finding(problem: Problem) -> StoredState:
        if not (its_keys := keys[problem.network_config]):
            return StoredState("unsupported")
        return _finding([(item.solver, item.time_us) for key in its_keys if (item := winners.get(key))])

    return finding


def _finding(ranked: list[tuple[str, float | None]]) -> StoredState:
    if not ranked:
        return StoredState("missing")
    return StoredState("naive" if is_naive(ranked[0][0]) else "stored", *ranked[0])


def report(
    workload: Workload, device: str, library: str, find: Callable[[Problem], StoredState], note: str | None
) -> CoverageReport:
    found = [(entry, *find(entry.problem)) for entry in workload.entries]
    # The stored problems give the scale that turns a size into a cost.
    scales = [
        time_us / _size(entry.problem) for entry, state, _, time_us, _, _ in found if state == "stored" and time_us
    ]
    scale = median(scales or [_LAUNCH_US / _LAUNCH_BYTES])
    costs = [
        0.0 if state == "unsupported" else entry.calls * (time_us or scale * _size(entry.problem))
        for entry, state, _, time_us, _, _ in found
    ]
    state_costs = dict.fromkeys(get_args(State), 0.0)
    for (_, state, *_), cost in zip(found, costs, strict=True):
        state_costs[state] += cost
    total = sum(state_costs.values()) or 1.0  # so a state that has all the cost has a share of exactly 1
    problems = [
        Covered(
            line=entry.line,
            network_config=entry.problem.network_config,
            calls=entry.calls,
            state=state,
            reason=reason,
            unfinished=unfinished,
            solver=solver,
            time_us=time_us,
            share=cost / total,
            tune_command=_tune_command(entry.problem)
            if library == "miopen" and state in ("naive", "missing")
            else None,
        )
        for (entry, state, solver, time_us, reason, unfinished), cost in zip(found, costs, strict=True)
    ]
    counts = Counter(problem.state for problem in problems)
    return CoverageReport(
        device=device,
        library=library,
        note=note,
        counts={state: counts[state] for state in get_args(State)},
        shares={state: cost / total for state, cost in state_costs.items()},
        problems=sorted(problems, key=lambda problem: -problem.share),
        skipped_counts=workload.skipped_counts,
        skipped=[SkippedLine(**skip._asdict()) for skip in workload.skipped],
        notes=[LineNote(**note) for note in workload.listed_notes()],
    )


def _size(problem: Problem) -> float:
    return _LAUNCH_BYTES + max(problem.moved_bytes, problem.flops / _FLOPS_PER_BYTE)


def _tune_command(problem: Problem) -> str | None:
    """Without the variable, MIOpen would take a record that it has, and never look for a better solver."""
    line = driver_command(problem)
    return line and f"MIOPEN_FIND_ENFORCE=SEARCH {line} -V 0"
