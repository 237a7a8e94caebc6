"""All that the perf db holds on one problem, device and library. Reading it measures nothing."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import asdict
from typing import Any, Literal

from pydantic import Field

from hipfind.engine.engine import Engine
from hipfind.engine.models import AnswerModel, BaselineEntry, CandidateEntry, FindTerms, Rejected
from hipfind.engine.parsing import spellings
from hipfind.engine.stored import StoredResults
from hipfind.kernels.device import Device
from hipfind.perfdb.browse import listing
from hipfind.perfdb.browse.ceilings import Ceilings, ceilings, traffic_bytes
from hipfind.perfdb.browse.importance import Parameter, importance
from hipfind.perfdb.browse.listing import Result, Selection
from hipfind.perfdb.db.tables import OWN_LIBRARY
from hipfind.perfdb.miopen.lookup import keys_to_try, look_up, records_of
from hipfind.perfdb.results.history import StoredTrial, best_of_each_solver
from hipfind.perfdb.results.rows import device_key
from hipfind.solvers.conv.miopen_key import FIND_KEY, FindKey
from hipfind.solvers.find import FindOptions, rejections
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
    """Each tensor read or written once."""
    device: str | None = None
    """Null if none was named and the service has none."""
    library: str = OWN_LIBRARY
    state: Literal["stored", "stale", "missing"] = "missing"
    """`stale` is what coverage calls outdated: the best trial was measured with other kernels or another compiler."""
    note: str | None = None
    """Why it is stale, or that its find is unfinished."""
    baseline: BaselineEntry | None = None
    candidates: list[CandidateEntry] = Field(default_factory=list)
    rejected: list[Rejected] = Field(default_factory=list)
    trials: list[TrialDetails] = Field(default_factory=list)
    """In the order in which they were first measured."""
    importance: dict[str, list[Parameter]] = Field(default_factory=dict)
    """By solver, for those with enough trials."""
    ceilings: Ceilings | None = None
    origins: list[Origin] = Field(default_factory=list)
    results: list[Result] = Field(default_factory=list)
    """The problem's results on every device and in every library."""


def result_details(service: Engine, spelling: str, device: str | None, library: str | None) -> ResultDetails:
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
        details.results = listing.page(connection, selection, "updated", "desc", _MOST_DEVICES, 0)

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
        found = look_up(records_of(connection, device), keys)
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
    counted = service.devices.count(history := service.store.history(problem, key), device)
    results = StoredResults(counted, device, FindTerms(), is_local=False, is_final=False)
    trials, leader = counted.trials, counted.leader()
    reasons = rejections(problem, device, _NO_LIMITS, trials)
    details.rejected = [Rejected(solver=solver, reason=reason) for solver, reason in reasons]
    details.baseline = BaselineEntry.of(results.baseline) if results.baseline else None
    if leader and leader[1]:
        details.state, details.note, trials = (
            "stale",
            f"it is outdated, because {leader[1]}",
            _latest_version(history.trials),
        )
        details.candidates = [CandidateEntry.model_validate(asdict(trial)) for trial in best_of_each_solver(trials)]
    elif results.ranked:
        answer = results.answer(key)
        details.state, details.note, details.candidates = "stored", answer.note, answer.candidates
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
    if details.candidates:
        with service.database.read() as connection:
            details.ceilings = ceilings(connection, key, problem.dtype.value)


def _latest_version(stored: list[StoredTrial]) -> list[Trial]:
    """Each solver's trials of the version that was measured last."""

    def stamp(each: StoredTrial) -> tuple[object, ...]:
        return each.trial.solver_version, each.trial.source_hash, each.compiler

    latest = {each.trial.solver: stamp(each) for each in sorted(stored, key=lambda each: each.measured_at)}
    return [each.trial for each in stored if stamp(each) == latest[each.trial.solver]]
