"""Storing what finds measure, and reading it back."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from hipfind.kernels.device import Device
from hipfind.perfdb.db import tables
from hipfind.perfdb.db.database import Database, upsert
from hipfind.perfdb.results import rows
from hipfind.perfdb.results.records import Record, Search, StoredTrial
from hipfind.solvers.find.trial import Trial
from hipfind.solvers.problem import Problem


class KnownDevice(NamedTuple):
    key: str
    name: str
    device: Device | None
    """None for one that is known from imported files only."""


class Change(NamedTuple):
    network_config: str
    device_key: str
    tick: int


class Changes(NamedTuple):
    tick: int
    reset_tick: int
    results: list[Change]


def _of_subject(table: sa.Table) -> sa.Select[Any]:
    problem = sa.select(tables.problems.c.id).where(tables.problems.c.network_config == sa.bindparam("network_config"))
    device = sa.select(tables.devices.c.id).where(tables.devices.c.key == sa.bindparam("device_key"))
    return table.select().where(
        table.c.problem_id == problem.scalar_subquery(), table.c.device_id == device.scalar_subquery()
    )


_TRIALS = _of_subject(tables.trials).order_by(tables.trials.c.id)
_SEARCHES = _of_subject(tables.searches)
_CLOCK = sa.select(tables.clock.c.tick, tables.clock.c.reset_tick)
_RESULTS = (
    sa.select(tables.problems.c.network_config, tables.devices.c.key, tables.results.c.tick)
    .select_from(tables.results.join(tables.problems).join(tables.devices))
    .where(tables.results.c.library == tables.OWN_LIBRARY)
)


class Store:
    """A write is durable once its method returns, and repeating it does no harm."""

    def __init__(self, database: Database) -> None:
        self.database = database

    def add_device(self, device: Device) -> None:
        if KnownDevice(rows.device_key(device), device.name, device) not in self.devices():
            with self.database.write() as connection:
                rows.ensure_device(connection, device)

    def devices(self) -> list[KnownDevice]:
        with self.database.read() as connection:
            found = connection.execute(tables.devices.select().order_by(tables.devices.c.key))
            return [
                KnownDevice(row.key, row.name, row.description and rows.read_device(row.description)) for row in found
            ]

    def add_trials(self, problem: Problem, device: Device, trials: Iterable[Trial]) -> None:
        """Stores trials that were just measured on the device."""
        stored = [StoredTrial(trial, device.driver, device.compiler, time.time()) for trial in trials]
        with self.database.write() as connection:
            subject = rows.ensure_problem(connection, problem), rows.ensure_device(connection, device)
            rows.write_trials(connection, *subject, stored)
            rows.summarise(connection, *subject, complete=False)

    def finish(self, problem: Problem, device: Device, searches: Sequence[Search], code: Mapping[str, bytes]) -> None:
        """Notes that a find has ended, and keeps the verified code objects that its answers can name."""
        objects = [{"id": id_, "code": data, "sha256": hashlib.sha256(data).hexdigest()} for id_, data in code.items()]
        with self.database.write() as connection:
            subject = rows.ensure_problem(connection, problem), rows.ensure_device(connection, device)
            table = tables.code_objects
            kept = connection.execute(table.select().where(table.c.id.in_(code)))
            held = {row.id for row in kept if rows.is_sound(row)}
            upsert(connection, table, [row for row in objects if row["id"] not in held])
            rows.write_searches(connection, *subject, searches)
            rows.summarise(connection, *subject)

    def record(self, problem: Problem, device_key: str) -> Record:
        subject = {"network_config": problem.network_config, "device_key": device_key}
        with self.database.read() as connection:
            return Record(
                problem,
                connection.execute(_CLOCK).one().tick,
                [rows.read_trial(row) for row in connection.execute(_TRIALS, subject).mappings()],
                [rows.read_search(row) for row in connection.execute(_SEARCHES, subject).mappings()],
            )

    def code(self, code_id: str) -> bytes | None:
        """A kept code object. One that no longer matches its digest is never served."""
        table = tables.code_objects
        with self.database.read() as connection:
            row = connection.execute(table.select().where(table.c.id == code_id)).first()
        return bytes(row.code) if row and rows.is_sound(row) else None

    def changes(self, since_tick: int | None) -> Changes:
        """The results that any process has written after a tick. With None, only the clock is read."""
        with self.database.read() as connection:
            tick, reset_tick = connection.execute(_CLOCK).one()
            if since_tick is None or since_tick == tick:
                return Changes(tick, reset_tick, [])
            found = connection.execute(_RESULTS.where(tables.results.c.tick > since_tick))
            return Changes(tick, reset_tick, [Change(*row) for row in found])
