"""Turning values into rows and back. The functions that write must run inside `Database.write`."""

from __future__ import annotations

import hashlib
import json
import logging
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any

import sqlalchemy as sa
from pydantic_core import from_json, to_jsonable_python

from hipfind.kernels.device import Device, Matrix, Target
from hipfind.kernels.tensor import AXIS_LETTERS
from hipfind.perfdb.db import tables
from hipfind.perfdb.db.database import tick, upsert
from hipfind.perfdb.results.history import FinishedSearch, StoredTrial
from hipfind.solvers.find import Baseline
from hipfind.solvers.find.trial import Outcome, Trial
from hipfind.solvers.problem import Problem

FACETS = ("operation", "direction", "dtype", "layout", "flops")
MAX_MESSAGE_CHARS = 8000
_KEYS_PER_QUERY = 500
TRIAL_FIELDS = tuple(field.name for field in fields(Trial) if field.name in tables.trials.c)
TRIAL_COLUMNS = tables.trials.c[*TRIAL_FIELDS, *StoredTrial._fields[1:], "digest"]
SEARCH_COLUMNS = tables.searches.c[tuple(field.name for field in fields(FinishedSearch))]

_log = logging.getLogger(__name__)


def digest_of(*texts: object) -> str:
    """Damage can turn a stored text into a value of any type, so it takes any."""
    return hashlib.sha256("\0".join(map(str, texts)).encode()).hexdigest()


def canonical_json(value: Mapping[str, Any]) -> str:
    return json.dumps(dict(value), sort_keys=True, separators=(",", ":"))


def in_parts(keys: Sequence[str]) -> Iterator[Sequence[str]]:
    """Parts that are short enough for one SQL `IN`."""
    return (keys[start : start + _KEYS_PER_QUERY] for start in range(0, len(keys), _KEYS_PER_QUERY))


def about(table: sa.Table, problem_id: int, device_id: int) -> sa.ColumnElement[bool]:
    return (table.c.problem_id == problem_id) & (table.c.device_id == device_id)


def same_subject(table: sa.Table, other: sa.Table) -> sa.ColumnElement[bool]:
    return (table.c.problem_id == other.c.problem_id) & (table.c.device_id == other.c.device_id)


def on_device(table: sa.Table, device: Device | str) -> sa.ColumnElement[bool]:
    key = device_key(device)
    return table.c.device_id == sa.select(tables.devices.c.id).where(tables.devices.c.key == key).scalar_subquery()


def device_key(device: Device | str) -> str:
    """The device's id, which is its short name where the model is not known. A string is a key already."""
    return device if isinstance(device, str) else device.id.rstrip(":")


def read_device(description: Mapping[str, Any]) -> Device:
    target = Target(**{**description["target"], "matrix": Matrix(description["target"]["matrix"])})
    return Device(**{**description, "target": target})


def ensure_device(connection: sa.Connection, device: Device | str) -> int:
    """The row id of a device, or of one known by its key only. A Device's description is brought up to date."""
    table = tables.devices
    key = device_key(device)
    description = None if isinstance(device, str) else asdict(device)
    row = connection.execute(sa.select(table.c.id, table.c.description).where(table.c.key == key)).first()
    if row is None:
        values = {"key": key, "name": ":".join(key.split(":")[:2]), "description": description}
        return int(connection.execute(table.insert().returning(table.c.id), values).scalar_one())
    if description not in (None, row.description):
        connection.execute(table.update().where(table.c.id == row.id), {"description": description})
    return int(row.id)


def problem_row(problem: Problem) -> dict[str, Any]:
    first = next(iter(problem.operands.values())).tensor
    has_layout = first.rank in AXIS_LETTERS and problem.operation != "linear"  # whose channels always come last
    return {
        "network_config": problem.network_config,
        "operation": problem.operation,
        "direction": problem.direction,
        "dtype": problem.dtype.value,
        "layout": first.layout if has_layout else "",
        "flops": float(problem.flops),
    }


def ensure_problem(connection: sa.Connection, problem: Problem) -> int:
    table = tables.problems
    found = connection.scalar(sa.select(table.c.id).where(table.c.network_config == problem.network_config))
    return int(found or connection.execute(table.insert().returning(table.c.id), problem_row(problem)).scalar_one())


def read_trial(row: Sequence[Any], network_config: str) -> StoredTrial:
    """`row` has TRIAL_COLUMNS. A damaged invoker is left out, so the trial is not served and is measured again."""
    values = dict(zip(TRIAL_FIELDS, row, strict=False))
    values["config"], values["outcome"] = from_json(values["config"]), Outcome(values["outcome"])
    stored = StoredTrial(Trial(**values), *row[len(TRIAL_FIELDS) : -1])
    if row[-1] == trial_digest(network_config, stored.invoker_json):
        return stored
    _log.warning("the stored launches of %s are damaged, and are not used: run `hipfind db check`", network_config)
    return stored._replace(invoker_json=None)


def trial_digest(network_config: str, invoker_json: str | None) -> str | None:
    """It covers the problem too, so that launches which turn up under another problem count as damaged."""
    return None if invoker_json is None else digest_of(network_config, invoker_json)


def trial_row(stored: StoredTrial, problem: Problem) -> dict[str, Any]:
    trial = stored.trial
    row = {name: getattr(trial, name) for name in TRIAL_FIELDS} | {
        "config": canonical_json(trial.config),
        "outcome": trial.outcome.value,
        "message": trial.message[:MAX_MESSAGE_CHARS].replace("\0", ""),  # PostgreSQL's text cannot hold a NUL
        # JSON has no infinity or NaN, and a wrong result's message gives the values.
        "max_error": trial.max_error if math.isfinite(trial.max_error or 0.0) else None,
        "digest": trial_digest(problem.network_config, stored.invoker_json),
    }
    return row | {name: getattr(stored, name) for name in StoredTrial._fields[1:]}


def write_trials(
    connection: sa.Connection, problem_id: int, device_id: int, problem: Problem, trials: Iterable[StoredTrial]
) -> None:
    """Each takes the place of any trial with its key, so repeating a write does no harm."""
    rows = [{"problem_id": problem_id, "device_id": device_id, **trial_row(stored, problem)} for stored in trials]
    upsert(connection, tables.trials, rows, tables.TRIAL_KEY)


def read_search(row: Sequence[Any]) -> FinishedSearch:
    """`row` has SEARCH_COLUMNS."""
    solver, solver_version, source_hash, compiler, effort, limits, merged = row
    return FinishedSearch(solver, solver_version, source_hash, compiler, effort, from_json(limits), merged)


def search_row(search: FinishedSearch, finished_at: float) -> dict[str, Any]:
    return asdict(search) | {"limits": canonical_json(search.limits), "finished_at": finished_at}


def write_searches(
    connection: sa.Connection, problem_id: int, device_id: int, searches: Iterable[FinishedSearch]
) -> None:
    subject, now = {"problem_id": problem_id, "device_id": device_id}, time.time()
    distinct = {(each.solver, each.effort, canonical_json(each.limits), each.compiler): each for each in searches}
    upsert(connection, tables.searches, [subject | search_row(search, now) for search in distinct.values()])


def read_baseline(facts: Mapping[str, Any]) -> Baseline:
    return Baseline(**{field.name: facts[field.name] for field in fields(Baseline) if field.name in facts})


def write_baselines(connection: sa.Connection, problem_id: int, device_id: int, baselines: Iterable[Baseline]) -> None:
    subject = {"problem_id": problem_id, "device_id": device_id, "measured_at": time.time()}
    rows = [
        subject
        | {"version": f"{each.version} {each.settings}".strip(), "facts": to_jsonable_python(each, inf_nan_mode="null")}
        for each in baselines
    ]
    upsert(connection, tables.baselines, rows)


def write_code(connection: sa.Connection, codes: Mapping[str, bytes]) -> None:
    """A code object that the perf db already holds is left as it is, unless it is damaged."""
    table = tables.code_objects
    for some in in_parts(list(codes)):
        held = {row.id for row in connection.execute(table.select().where(table.c.id.in_(some))) if is_sound(row)}
        new = {code_id: codes[code_id] for code_id in some if code_id not in held}
        rows = [{"id": id_, "code": code, "sha256": hashlib.sha256(code).hexdigest()} for id_, code in new.items()]
        upsert(connection, table, rows)


def code_ids(invoker_json: str) -> set[str]:
    return {launch["code"] for launch in from_json(invoker_json)["launches"]}


def is_sound(code_object: sa.Row[Any]) -> bool:
    return isinstance(code_object.code, bytes) and hashlib.sha256(code_object.code).hexdigest() == code_object.sha256


def reset_answers(connection: sa.Connection) -> None:
    """Makes running engines drop every answer that they hold, after a change that `results` does not show."""
    connection.execute(tables.clock.update().values(reset_tick=tick(connection)))
