"""All that the perf db holds on one problem, device and library. Reading it measures nothing."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import asdict, replace
from typing import Any, Literal

from pydantic import Field

from hipfind.engine.engine import Engine
from hipfind.engine.models import AnswerModel, BaselineEntry, CandidateEntry, Rejected
from hipfind.engine.parsing import spellings
from hipfind.kernels.device import Device
from hipfind.perfdb.browse import listing
from hipfind.perfdb.browse.ceilings import Ceilings, ceilings, traffic_bytes
from hipfind.perfdb.browse.importance import Parameter, importance
from hipfind.perfdb.browse.listing import Selection
from hipfind.perfdb.browse.misses import tuning_jobs
from hipfind.perfdb.db.tables import OWN_LIBRARY
from hipfind.perfdb.miopen.lookup import keys_to_try, look_up, records_of
from hipfind.perfdb.miopen.merging import ImportedRecords
from hipfind.perfdb.results.history import StoredTrial, best_of_each_solver
from hipfind.perfdb.results.rows import device_key
from hipfind.perfdb.transfer.diff import has_version
from hipfind.service.dashboard.caveats import (
    BEING_MEASURED,
    CaveatKind,
    NotedResult,
    being_measured,
    caveat_of,
    noted,
    stored_results,
)
from hipfind.solvers.conv.miopen_key import FIND_KEY, FindKey
from hipfind.solvers.find import FindOptions, refusal, rejections
from hipfind.solvers.find.trial import Outcome, Trial
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.problem import Problem, ProblemError

_MOST_DEVICES = 200
_NO_LIMITS = FindOptions()


class TrialDetails(AnswerModel):
    solver: str
    solver_version: int
    source_hash: str
    config: dict[str, int]
    outcome: Outcome
    message: str
    time_us: float | None
    spread_us: float | None
    samples: int
    bound_us: float | None
    max_error: float | None
    workspace_bytes: int
    deterministic: bool
    compile_s: float
    driver: str
    compiler: str
    measured_at: float


class Origin(AnswerModel):
    """The imported file that a solver's time came from."""

    solver: str
    origin: str
    file: str
    version: str
    imported_at: float


class ResultDetails(AnswerModel):
    network_config: str
    problem: dict[str, Any] | None = None
    """Null for an imported record that is no valid problem."""
    driver_command: str | None = None
    miopen_key: str | None = None
    flops: float | None = None
    traffic_bytes: int | None = None
    """Each tensor read or written once, without the elements that a strided window skips."""
    device: str | None = None
    """Null if none was named and the service has none."""
    library: str = OWN_LIBRARY
    state: Literal["stored", "stale", "missing"] = "missing"
    """`stale` is what coverage calls outdated: the best trial was measured with other kernels or another compiler."""
    version: str | None = None
    """The version of MIOpen, or the compiler, to which the times were narrowed. They then come with no invoker."""
    caveat: CaveatKind | None = None
    """Why a faster kernel may exist."""
    note: str | None = None
    """The same as a sentence."""
    measuring: bool = False
    """Whether a find of it is under way, or waits for its turn."""
    obstacle: str | None = None
    """Why the problem cannot be measured on this device at all."""
    baseline: BaselineEntry | None = None
    candidates: list[CandidateEntry] = Field(default_factory=list)
    rejected: list[Rejected] = Field(default_factory=list)
    trials: list[TrialDetails] = Field(default_factory=list)
    """In the order in which they were first measured."""
    importance: dict[str, list[Parameter]] = Field(default_factory=dict)
    """By solver, for those with enough trials."""
    ceilings: Ceilings | None = None
    origins: list[Origin] = Field(default_factory=list)
    results: list[NotedResult] = Field(default_factory=list)
    """The problem's results on every device and in every library."""


def result_details(
    service: Engine, spelling: str, device: str | None, library: str | None, version: str | None = None
) -> ResultDetails:
    """Without a device or a library it takes those of a stored result: hipfind's own, on the default device, first."""
    spelling = spelling.strip()
    try:
        problem = parse_problem(spelling)
        details = ResultDetails(**spellings(problem), flops=problem.flops, traffic_bytes=traffic_bytes(problem))
    except ProblemError:
        if not FIND_KEY.fullmatch(spelling):
            raise
        problem, details = None, ResultDetails(network_config=spelling, miopen_key=spelling, library="miopen")
    with service.database.read() as connection:
        selection = Selection(network_configs=[details.network_config])
        listed = listing.page(connection, selection, "updated", "desc", _MOST_DEVICES, 0)
    details.results, details.version = noted(service, listed), version

    attached = [device_key(each) for each in service.devices.attached()]
    fitting = [
        result
        for result in details.results
        if library in (None, result.library) and f"{result.device}:".startswith(f"{device}:" if device else "")
    ]
    chosen = min(fitting, key=lambda it: (it.library != OWN_LIBRARY, it.device not in attached[:1]), default=None)
    details.library = chosen.library if chosen else library or details.library
    details.device = chosen.device if chosen else device or next(iter(attached), None)
    if details.library != OWN_LIBRARY:
        if chosen:
            _add_imported(service, details, problem, chosen.device)
    elif problem and details.device:
        _add_own(service, details, problem, service.devices.resolve(details.device))
    return details


def _add_imported(service: Engine, details: ResultDetails, problem: Problem | None, device: str) -> None:
    with service.database.read() as connection:
        keys = keys_to_try(problem) if problem else [FindKey.read(details.network_config)]
        files = list(records_of(connection, device).files.values())
        if version := details.version:  # the names of MIOpen's SQLite perf-dbs tell no version
            files = [it for it in files if has_version(it, version) or (it.kind == "perf" and not it.version)]
        found = look_up(ImportedRecords(connection, files), keys)
    for (item, file), tuning in found:
        if item.time_us is None:
            details.rejected.append(Rejected(solver=item.solver, reason="its time is 0, which is no measurement"))
            continue
        details.state = "stored"
        facts: dict[str, Any] = {"time_us": item.time_us, "workspace_bytes": item.workspace_bytes}
        details.candidates.append(CandidateEntry(solver=item.solver, config=tuning and tuning.params, **facts))
        source = {"origin": file.origin, "file": file.name, "version": file.version}
        details.origins.append(Origin(solver=item.solver, imported_at=file.imported_at, **source))


def _add_own(service: Engine, details: ResultDetails, problem: Problem, device: Device) -> None:
    details.device = key = device_key(device)
    # This is asked before the trials are read, so that a find which ends in between cannot pass for a finished one.
    with service.database.read() as connection:
        in_jobs = tuning_jobs(connection, [problem.network_config]) if service.devices.is_attached(device) else {}
    details.measuring = not details.version and (problem.network_config, key) in {*being_measured(service), *in_jobs}
    results = stored_results(service, history := service.store.history(problem, key), device)
    trials, leader = results.counted.trials, results.counted.leader()
    details.obstacle = refusal(problem, device)
    details.baseline = BaselineEntry.of(results.baseline) if results.baseline else None
    if version := details.version:
        trials = [each.trial for each in history.trials if version.lower() in each.compiler.lower()]
        # As in a comparison, a former winner's margin does not count.
        details.candidates = _unserved([replace(trial, margin_us=0.0) for trial in trials])
        details.state = "stored" if details.candidates else "missing"
    elif leader and leader[1]:
        details.state, trials = "stale", _latest_version(history.trials)
        details.candidates = _unserved(trials)
    elif results.ranked:
        details.state, details.candidates = "stored", results.answer(key).candidates
    if not version:
        details.caveat, details.note = BEING_MEASURED if details.measuring else caveat_of(results)
    reasons = rejections(problem, device, _NO_LIMITS, trials if version else results.counted.trials)
    details.rejected = [Rejected(solver=solver, reason=reason) for solver, reason in reasons]
    shown = set(map(id, trials))
    details.trials = [
        TrialDetails(**vars(each.trial), driver=each.driver, compiler=each.compiler, measured_at=each.measured_at)
        for each in history.trials
        if id(each.trial) in shown
    ]
    by_solver = defaultdict(list)
    for trial in trials:
        by_solver[trial.solver].append(trial)
    details.importance = {solver: found for solver, own in by_solver.items() if (found := importance(own))}
    if times_us := [each.time_us for each in details.candidates if each.time_us]:
        with service.database.read() as connection:
            details.ceilings = ceilings(connection, key, problem, min(times_us))


def _unserved(trials: list[Trial]) -> list[CandidateEntry]:
    return [CandidateEntry.model_validate(asdict(trial)) for trial in best_of_each_solver(trials)]


def _latest_version(stored: list[StoredTrial]) -> list[Trial]:
    """Each solver's trials of the version that was measured last."""

    def stamp(each: StoredTrial) -> tuple[object, ...]:
        return each.trial.solver_version, each.trial.source_hash, each.compiler

    latest = {each.trial.solver: stamp(each) for each in sorted(stored, key=lambda each: each.measured_at)}
    return [each.trial for each in stored if stamp(each) == latest[each.trial.solver]]
