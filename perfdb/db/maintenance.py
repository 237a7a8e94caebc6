"""Checking a perf db, and removing what can no longer answer a find."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

import sqlalchemy as sa

from hipfind.perfdb.db import tables
from hipfind.perfdb.db.database import Database
from hipfind.perfdb.results import rows
from hipfind.perfdb.results.records import StoredTrial, servable_code_ids
from hipfind.perfdb.results.store import Store
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.problem import ProblemError
from hipfind.solvers.registry import solver_for

_FAULTS_LISTED = 20
_SECONDS_PER_DAY = 86400


@dataclass
class Checked:
    format: str | None
    faults: list[str] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)
    """Rows by table. Left empty where the file itself is damaged."""


@dataclass
class Pruned:
    trials: int = 0
    code_objects: int = 0
    unknown_trials: int = 0
    """Kept, because this installation lacks their solver or cannot read their problem."""


def check(database: Database) -> Checked:
    """Reads everything and changes nothing."""
    checked = Checked(database.format_found)
    with database.read() as connection:
        if database.path:
            report = connection.exec_driver_sql(f"PRAGMA integrity_check({_FAULTS_LISTED})").scalars()
            checked.faults += [line for line in report if line != "ok"]
            if checked.faults:
                return checked
            orphans = connection.exec_driver_sql("PRAGMA foreign_key_check").fetchmany(_FAULTS_LISTED)
            checked.faults += [f"a row of {row[0]} names a missing row of {row[2]}" for row in orphans]
        for name in sa.inspect(connection).get_table_names():
            if name not in ("alembic_version", tables.clock.name):
                count = connection.execute(sa.select(sa.func.count()).select_from(sa.table(name))).scalar_one()
                checked.counts[name] = count
        if tables.code_objects.name in checked.counts:
            damaged = _damaged_code(connection)[:_FAULTS_LISTED]
            checked.faults += [f"the code object {each} does not match its digest; prune drops it" for each in damaged]
    return checked


def prune(database: Database, older_than_days: float | None = None, dry_run: bool = False) -> Pruned:
    """Removes stale trials, and the code objects that are damaged or that no answer can name.

    With `older_than_days`, it also removes all trials of problems that were neither measured nor asked for in that
    time. A service can go on using the database meanwhile.
    """
    store, pruned, started = Store(database), Pruned(), time.time()
    devices = {known.key: known.device for known in store.devices()}
    with database.read() as connection:
        stored_code = set(connection.scalars(sa.select(tables.code_objects.c.id)))
        damaged_code = set(_damaged_code(connection))
        subjects = connection.execute(_subjects()).all()
    used_code: set[str] = set()
    for subject in subjects:
        try:
            record = store.record(parse_problem(subject.network_config), subject.key)
        except ProblemError:
            pruned.unknown_trials += subject.trials
            continue
        device = devices.get(subject.key)
        last_used = max(subject.updated_at, subject.asked_at or 0.0)
        if older_than_days is not None and last_used < started - older_than_days * _SECONDS_PER_DAY:
            doomed = list(record.trials)
        elif device is None:
            pruned.unknown_trials += len(record.trials)
            continue
        else:
            device = record.as_measured(device)
            current = record.current_trials(device)
            used_code |= servable_code_ids(record.problem, device, current)
            known = [stored for stored in record.trials if solver_for(record.problem, stored.trial.solver)]
            pruned.unknown_trials += len(record.trials) - len(known)
            kept = set(map(id, current))
            doomed = [stored for stored in known if id(stored.trial) not in kept]
        pruned.trials += len(doomed)
        if doomed and not dry_run:
            with database.write() as connection:
                _remove(connection, subject.problem_id, subject.device_id, doomed, subject.complete)
    # There is no telling which code belongs to a solver that is not installed here.
    doomed_code = damaged_code | (set() if pruned.unknown_trials else stored_code - used_code)
    pruned.code_objects = len(doomed_code)
    if not dry_run:
        _remove_code(database, doomed_code)
    return pruned


def _subjects() -> sa.Executable:
    results, demand, trials = tables.results, tables.demand, tables.trials
    count = sa.select(sa.func.count()).where(rows.same_subject(trials, results)).scalar_subquery()
    asked = sa.select(sa.func.max(demand.c.asked_at)).where(rows.same_subject(demand, results)).scalar_subquery()
    return (
        sa.select(results, tables.problems.c.network_config, tables.devices.c.key)
        .add_columns(count.label("trials"), asked.label("asked_at"))
        .select_from(results.join(tables.problems).join(tables.devices))
        .where(results.c.library == tables.OWN_LIBRARY)
    )


def _remove(
    connection: sa.Connection, problem_id: int, device_id: int, doomed: list[StoredTrial], complete: bool
) -> None:
    """A trial that has been measured again in the meantime stays."""
    trials, searches, results = tables.trials, tables.searches, tables.results
    mine = rows.about(trials, problem_id, device_id)
    for trial, _, compiler, measured_at in doomed:
        identity = {
            "solver": trial.solver,
            "solver_version": trial.solver_version,
            "source_hash": trial.source_hash,
            "compiler": compiler,
        }
        exact = {**identity, "config": rows.canonical_json(trial.config), "measured_at": measured_at}
        connection.execute(trials.delete().where(mine).filter_by(**exact))
        connection.execute(searches.delete().where(rows.about(searches, problem_id, device_id)).filter_by(**identity))
    if connection.scalar(sa.select(sa.exists().where(mine))):
        rows.summarise(connection, problem_id, device_id, complete)
    else:
        connection.execute(searches.delete().where(rows.about(searches, problem_id, device_id)))
        own = results.c.library == tables.OWN_LIBRARY
        connection.execute(results.delete().where(rows.about(results, problem_id, device_id), own))
        rows.reset_answers(connection)


def _remove_code(database: Database, code_ids: set[str]) -> None:
    if code_ids:
        table = tables.code_objects
        with database.write() as connection:
            deleting = table.delete().where(table.c.id == sa.bindparam("doomed"))
            connection.execute(deleting, [{"doomed": code_id} for code_id in code_ids])
            rows.reset_answers(connection)


def compact(database: Database) -> None:
    """Gives the room of removed rows back to the file system. PostgreSQL reuses it by itself."""
    if database.path:
        with database.engine.connect() as connection:
            connection.exec_driver_sql("VACUUM")


def _damaged_code(connection: sa.Connection) -> list[str]:
    objects = connection.execute(tables.code_objects.select().execution_options(yield_per=100))
    return [row.id for row in objects if not rows.is_sound(row)]
