"""Between values and rows, and the writes that everything which adds results shares. All run in `Database.write`."""

from __future__ import annotations

import hashlib
import json
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any

import sqlalchemy as sa

from hipfind.kernels.device import Device, Matrix, Target
from hipfind.kernels.tensor import AXIS_LETTERS
from hipfind.perfdb.db import tables
from hipfind.perfdb.db.database import insert, tick, upsert
from hipfind.perfdb.results.records import EFFORTS, Search, StoredTrial
from hipfind.solvers.find.trial import Outcome, Trial
from hipfind.solvers.problem import Problem

FACETS = ("operation", "direction", "dtype", "layout", "flops")
MAX_MESSAGE_CHARS = 8000
_KEYS_PER_QUERY = 500
_UNSTORED = ("invoker", "codes", "alignment_bytes", "prepared_time_us", "margin_us")
_TRIAL_FIELDS = [field.name for field in fields(Trial) if field.name not in _UNSTORED]


def canonical_json(value: Mapping[str, Any]) -> str:
    return json.dumps(dict(value), sort_keys=True, separators=(",", ":"))


def in_parts(keys: Sequence[str]) -> Iterator[Sequence[str]]:
    """Parts that are short enough for one SQL `IN`."""
    return (keys[start : start + _KEYS_PER_QUERY] for start in range(0, len(keys), _KEYS_PER_QUERY))


def about(table: sa.Table, problem_id: int, device_id: int) -> sa.ColumnElement[bool]:
    return (table.c.problem_id == problem_id) & (table.c.device_id == device_id)


def same_subject(table: sa.Table, other: sa.Table) -> sa.ColumnElement[bool]:
    return (table.c.problem_id == other.c.problem_id) & (table.c.device_id == other.c.device_id)


def device_key(device: Device) -> str:
    """The device's id, which is its short name where the model is not known."""
    return device.id.rstrip(":")


def read_device(description: Mapping[str, Any]) -> Device:
    target = Target(**{**description["target"], "matrix": Matrix(description["target"]["matrix"])})
    return Device(**{**description, "target": target})


def ensure_device(connection: sa.Connection, device: Device | str) -> int:
    """The row id of a device, or of one known by its key only. A Device's description is brought up to date."""
    table = tables.devices
    key = device if isinstance(device, str) else device_key(device)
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
    return {
        "network_config": problem.network_config,
        "operation": problem.operation,
        "direction": problem.direction,
        "dtype": problem.dtype.value,
        "layout": first.layout if first.rank in AXIS_LETTERS else "",
        "flops": float(problem.flops),
    }


def ensure_problem(connection: sa.Connection, problem: Problem) -> int:
    table = tables.problems
    found = connection.scalar(sa.select(table.c.id).where(table.c.network_config == problem.network_config))
    return int(found or connection.execute(table.insert().returning(table.c.id), problem_row(problem)).scalar_one())


def read_trial(row: Mapping[Any, Any]) -> StoredTrial:
    values = {name: row[name] for name in _TRIAL_FIELDS}
    values |= {"config": json.loads(row["config"]), "outcome": Outcome(row["outcome"])}
    return StoredTrial(Trial(**values), row["driver"], row["compiler"], row["measured_at"])


def write_trials(connection: sa.Connection, problem_id: int, device_id: int, trials: Iterable[StoredTrial]) -> None:
    """Each takes the place of an earlier measurement with its key, so repeating a write does no harm."""
    rows = [{"problem_id": problem_id, "device_id": device_id, **_trial_row(stored)} for stored in trials]
    if rows:
        statement = insert(connection, tables.trials)
        replacing = statement.on_conflict_do_update(
            index_elements=tables.TRIAL_KEY,
            set_={name: statement.excluded[name] for name in rows[0] if name not in tables.TRIAL_KEY},
            where=statement.excluded.measured_at >= tables.trials.c.measured_at,
        )
        connection.execute(replacing, rows)


def _trial_row(stored: StoredTrial) -> dict[str, Any]:
    trial = stored.trial
    return {name: getattr(trial, name) for name in _TRIAL_FIELDS} | {
        "config": canonical_json(trial.config),
        "outcome": trial.outcome.value,
        "message": trial.message[:MAX_MESSAGE_CHARS].replace("\0", ""),  # PostgreSQL's text cannot hold a NUL
        # JSON has no infinity or NaN, and a wrong result's message gives the values.
        "max_error": trial.max_error if math.isfinite(trial.max_error or 0.0) else None,
        "driver": stored.driver,
        "compiler": stored.compiler,
        "measured_at": stored.measured_at,
    }


def read_search(row: Mapping[Any, Any]) -> Search:
    stamp = (row["solver"], row["solver_version"], row["source_hash"], row["compiler"])
    return Search(*stamp, effort=row["effort"], limits=json.loads(row["limits"]))


def write_searches(connection: sa.Connection, problem_id: int, device_id: int, searches: Iterable[Search]) -> None:
    shared = {"problem_id": problem_id, "device_id": device_id, "finished_at": time.time()}
    rows = [asdict(search) | shared | {"limits": canonical_json(search.limits)} for search in searches]
    upsert(connection, tables.searches, rows)


def summarise(connection: sa.Connection, problem_id: int, device_id: int, complete: bool = True) -> None:
    """Rewrites the row in `results`, which also tells running services. Call it after changing trials or searches."""
    trials, searches, problems = tables.trials, tables.searches, tables.problems
    shown = ("solver", "config", "time_us", "workspace_bytes")
    stamp = ("solver_version", "source_hash", "compiler")
    query = sa.select(*trials.c[*stamp, *shown, "outcome"]).where(about(trials, problem_id, device_id))
    rows = connection.execute(query.order_by(trials.c.measured_at)).all()
    latest = {row.solver: row[:3] for row in rows}  # a solver's latest trial shows which of its others are stale
    valid = (row for row in rows if row.outcome == Outcome.OK and row[:3] == latest[row.solver])
    winner = min(valid, key=lambda row: row.time_us, default=None)
    searched = sa.select(*searches.c[*stamp, "solver", "effort"]).where(about(searches, problem_id, device_id))
    efforts = [row.effort for row in connection.execute(searched) if row[:3] == latest.get(row.solver)]
    facets = connection.execute(sa.select(*problems.c[FACETS]).where(problems.c.id == problem_id)).one()
    summary = {
        "problem_id": problem_id,
        "device_id": device_id,
        "library": tables.OWN_LIBRARY,
        **facets._asdict(),
        **{name: getattr(winner, name, None) for name in shown},
        "effort": max(efforts, key=EFFORTS.index, default=None),
        "complete": complete,
        "updated_at": time.time(),
        "tick": tick(connection),
    }
    upsert(connection, tables.results, [summary])
    connection.execute(tables.answers.delete().where(about(tables.answers, problem_id, device_id)))


def is_sound(code_object: sa.Row[Any]) -> bool:
    return bool(hashlib.sha256(code_object.code).hexdigest() == code_object.sha256)


def reset_answers(connection: sa.Connection) -> None:
    """Drops every saved answer, and those in running services' memory, after a change that `results` does not show."""
    connection.execute(tables.answers.delete())
    connection.execute(tables.clock.update().values(reset_tick=tick(connection)))
