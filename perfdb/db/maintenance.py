"""Checking a perf db for damage, and compacting it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from hipfind.perfdb.db import tables
from hipfind.perfdb.db.database import Database
from hipfind.perfdb.results import families, rows

_FAULTS_LISTED = 20


@dataclass
class Checked:
    format: str | None
    faults: list[str] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)
    """Rows by table. Left empty where the file itself is damaged."""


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
            damaged = damaged_code(connection)[:_FAULTS_LISTED]
            checked.faults += [f"the code object {each} does not match its digest; prune drops it" for each in damaged]
        if tables.families.name in checked.counts:  # earlier formats have no digests of launches
            checked.faults += _launch_faults(connection)[:_FAULTS_LISTED]
    return checked


def compact(database: Database) -> None:
    """Gives the room of removed rows back to the file system. PostgreSQL reuses it by itself."""
    if database.path:
        with database.engine.connect() as connection:
            if connection.exec_driver_sql("PRAGMA freelist_count").scalar_one():
                connection.exec_driver_sql("VACUUM")


def damaged_code(connection: sa.Connection) -> list[str]:
    objects = connection.execute(tables.code_objects.select().execution_options(yield_per=100))
    return [row.id for row in objects if not rows.is_sound(row)]


def damaged_trials(connection: sa.Connection) -> list[sa.Row[Any]]:
    """Those whose launches do not match their digest."""
    return [row for row in _launches(connection) if not _has_sound_launches(row)]


def _launches(connection: sa.Connection) -> sa.Result[*tuple[Any, ...]]:
    trials, problems = tables.trials, tables.problems
    query = sa.select(trials.c.id, trials.c.invoker_json, trials.c.digest, problems.c.network_config).join(problems)
    has_any = trials.c.invoker_json.is_not(None) | trials.c.digest.is_not(None)
    return connection.execute(query.where(has_any).execution_options(yield_per=1000))


def _has_sound_launches(trial: sa.Row[Any]) -> bool:
    return bool(trial.digest == rows.trial_digest(trial.network_config, trial.invoker_json))


def _launch_faults(connection: sa.Connection) -> list[str]:
    faults = []
    held_code = set(connection.scalars(sa.select(tables.code_objects.c.id)))
    for trial in _launches(connection):
        if not _has_sound_launches(trial):
            faults.append(f"the launches of {trial.network_config} do not match their digest; prune drops them")
        elif not rows.code_ids(trial.invoker_json) <= held_code:
            faults.append(f"the launches of {trial.network_config} name a code object that is missing")
    for entry in connection.execute(tables.families.select()):
        if not families.is_sound(entry):
            faults.append(f"an entry of the family {entry.family} does not match its digest; prune drops it")
        elif not entry.merged and not set(entry.code_ids.split()) <= held_code:
            faults.append(f"an entry of the family {entry.family} names a code object that is missing")
    return faults
