"""Removing what is of no more use from a perf db, while services go on using it."""

from __future__ import annotations

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import sqlalchemy as sa

from hipfind.kernels.device import Device
from hipfind.perfdb.db import tables
from hipfind.perfdb.db.database import Database
from hipfind.perfdb.db.maintenance import damaged_code, damaged_trials
from hipfind.perfdb.db.schema import metadata
from hipfind.perfdb.results import families, rows
from hipfind.perfdb.results.counting import Counted, count
from hipfind.perfdb.results.history import StoredTrial
from hipfind.perfdb.results.store import Store
from hipfind.perfdb.results.summary import summarise
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.problem import Problem, ProblemError
from hipfind.solvers.registry import solver_for

_SECONDS_PER_DAY = 86400
_STAMP = ("solver", "solver_version", "source_hash", "compiler")


@dataclass
class Pruned:
    trials: int = 0
    code_objects: int = 0
    unknown_trials: int = 0
    """Kept, because this installation lacks their solver or cannot read their problem."""
    misses: int = 0
    """Problems that were asked for long ago, and have no result."""
    variants: int = 0
    """Of families."""


def prune(database: Database, older_than_days: float | None = None, dry_run: bool = False) -> Pruned:
    """Removes obsolete trials (see `counting`), and code objects that are damaged or unused.

    With `older_than_days`, it also removes the problems that were neither measured nor asked for in that time.
    """
    store, pruned = Store(database), Pruned()
    oldest = 0.0 if older_than_days is None else time.time() - older_than_days * _SECONDS_PER_DAY
    if not dry_run:
        _drop_damaged_launches(database)
    devices = {known.key: known.device for known in store.devices()}
    with database.read() as connection:
        started_tick = connection.execute(sa.select(tables.clock.c.tick)).scalar_one()
        old_variants = families.obsolete(connection, devices)
        unused_code = set(connection.scalars(sa.select(tables.code_objects.c.id)))
        unused_code -= families.named_code(connection, without=old_variants)
        damaged = set(damaged_code(connection))
        subjects = connection.execute(_subjects()).all()
    for subject in subjects:
        try:
            problem, device = parse_problem(subject.network_config), devices.get(subject.key)
        except ProblemError:
            device = None
        if device is None:
            pruned.unknown_trials += subject.trials
            with database.read() as connection:
                unused_code -= _named_code(connection, rows.about(tables.trials, subject.problem_id, subject.device_id))
            continue
        history = store.history(problem, subject.key)
        counted = count(history, device, compiler=None)
        if max(subject.updated_at, subject.asked_at or 0.0) < oldest:
            doomed = history.trials
        else:
            doomed = counted.obsolete
            pruned.unknown_trials += sum(not solver_for(problem, stored.trial.solver) for stored in history.trials)
        doomed_ids = set(map(id, doomed))
        for stored in history.trials:
            if stored.invoker_json and id(stored) not in doomed_ids:
                unused_code -= rows.code_ids(stored.invoker_json)
        pruned.trials += len(doomed)
        if doomed and not dry_run:
            with database.write() as connection:
                _remove_trials(connection, subject.problem_id, subject.device_id, problem, doomed)
                _tidy(connection, subject.problem_id, subject.device_id, counted, device, subject.complete)
    pruned.code_objects, pruned.variants = len(unused_code | damaged), len(old_variants)
    if dry_run:
        with database.read() as connection:
            pruned.misses = connection.execute(sa.select(sa.func.count()).where(*_old_misses(oldest))).scalar_one()
        return pruned
    with database.write() as connection:
        for row in old_variants:
            connection.execute(
                tables.families.delete().filter_by(device_id=row.device_id, family=row.family, id=row.id)
            )
        _remove_code(connection, unused_code, damaged, started_tick)
        pruned.misses = connection.execute(tables.demand.delete().where(*_old_misses(oldest))).rowcount
        _remove_unused_problems(connection)
    return pruned


def _drop_damaged_launches(database: Database) -> None:
    """Their problems and families will be measured again."""
    trials, table = tables.trials, tables.families
    with database.read() as connection:
        bad_trials = damaged_trials(connection)
        bad_entries = [row for row in connection.execute(table.select()) if not families.is_sound(row)]
    if not (bad_trials or bad_entries):
        return
    with database.write() as connection:
        for row in bad_trials:
            connection.execute(trials.update().filter_by(id=row.id).values(invoker_json=None, digest=None))
        for row in bad_entries:
            connection.execute(table.delete().filter_by(device_id=row.device_id, created_at=row.created_at))
        rows.reset_answers(connection)


def _subjects() -> sa.Executable:
    results, demand, trials = tables.results, tables.demand, tables.trials
    trial_count = sa.select(sa.func.count()).where(rows.same_subject(trials, results)).scalar_subquery()
    asked = sa.select(sa.func.max(demand.c.asked_at)).where(rows.same_subject(demand, results)).scalar_subquery()
    return (
        sa.select(results, tables.problems.c.network_config, tables.devices.c.key)
        .add_columns(trial_count.label("trials"), asked.label("asked_at"))
        .select_from(results.join(tables.problems).join(tables.devices))
        .where(results.c.library == tables.OWN_LIBRARY)
    )


def _remove_trials(
    connection: sa.Connection, problem_id: int, device_id: int, problem: Problem, doomed: Iterable[StoredTrial]
) -> None:
    """A trial that has been measured again in the meantime stays."""
    mine = tables.trials.delete().where(rows.about(tables.trials, problem_id, device_id))
    for stored in doomed:
        row = rows.trial_row(stored, problem)
        connection.execute(mine.filter_by(**{name: row[name] for name in (*_STAMP, "config", "measured_at")}))


def _tidy(
    connection: sa.Connection, problem_id: int, device_id: int, counted: Counted, device: Device, complete: bool
) -> None:
    """Removes the searches that have no trial left, and with the last trial all the rest."""
    trials, searches, results = tables.trials, tables.searches, tables.results
    its_trials = sa.exists().where(
        rows.about(trials, problem_id, device_id), *(trials.c[name] == searches.c[name] for name in _STAMP)
    )
    connection.execute(searches.delete().where(rows.about(searches, problem_id, device_id), ~its_trials))
    if connection.scalar(sa.select(sa.exists().where(rows.about(trials, problem_id, device_id)))):
        summarise(connection, counted.history.problem, device, complete)
        return
    own = results.c.library == tables.OWN_LIBRARY
    connection.execute(results.delete().where(rows.about(results, problem_id, device_id), own))
    connection.execute(tables.baselines.delete().where(rows.about(tables.baselines, problem_id, device_id)))
    rows.reset_answers(connection)


def _named_code(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> set[str]:
    invokers = sa.select(tables.trials.c.invoker_json).where(tables.trials.c.invoker_json.is_not(None), *conditions)
    named = set()
    for invoker_json in connection.scalars(invokers):
        with suppress(ValueError, KeyError):  # a dry run leaves damaged launches in place
            named |= rows.code_ids(invoker_json)
    return named


def _remove_code(connection: sa.Connection, unused: set[str], damaged: set[str], started_tick: int) -> None:
    trials, results, table = tables.trials, tables.results, tables.code_objects
    unused = unused - _named_code(connection, rows.same_subject(trials, results), results.c.tick > started_tick)
    unused -= families.named_code(connection)
    for some in rows.in_parts(sorted(unused | damaged)):
        connection.execute(table.delete().where(table.c.id.in_(some)))
    for code_id in damaged:  # what named it will be measured again
        naming = trials.update().where(trials.c.invoker_json.contains(code_id))
        connection.execute(naming.values(invoker_json=None, digest=None))
        connection.execute(tables.families.delete().where(tables.families.c.code_ids.contains(code_id)))
    if damaged:
        rows.reset_answers(connection)


def _old_misses(oldest: float) -> tuple[sa.ColumnElement[bool], ...]:
    demand, results = tables.demand, tables.results
    has_result = sa.exists().where(rows.same_subject(results, demand), results.c.library == demand.c.library)
    return demand.c.asked_at < oldest, ~has_result


def _remove_unused_problems(connection: sa.Connection) -> None:
    problems = tables.problems
    columns = [
        key.parent for table in metadata.tables.values() for key in table.foreign_keys if key.references(problems)
    ]
    connection.execute(problems.delete().where(*(~sa.exists().where(column == problems.c.id) for column in columns)))
