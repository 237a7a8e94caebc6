"""Storing what finds measure, and reading it back."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import sqlalchemy as sa

from hipfind.kernels.device import Device
from hipfind.perfdb.db import tables
from hipfind.perfdb.db.database import Database
from hipfind.perfdb.results import rows
from hipfind.perfdb.results.adoption import adopt
from hipfind.perfdb.results.history import FinishedSearch, History, StoredTrial
from hipfind.perfdb.results.summary import read_histories, summarise, touch
from hipfind.solvers.find import Baseline
from hipfind.solvers.find.trial import Trial
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.problem import Problem, ProblemError

_HISTORIES_AT_ONCE = 200

TrialCounter = Callable[[sa.Connection, int], None]
"""Is told how many trials a write has added, as against replaced, within that write's transaction."""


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


_CLOCK = sa.select(tables.clock.c.tick, tables.clock.c.reset_tick)
_CODE = tables.code_objects.select().where(tables.code_objects.c.id == sa.bindparam("id"))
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
        known, described = self.devices(), KnownDevice(rows.device_key(device), device.name, device)
        has_former_id = device.chip_id and any(each.key == device.model_id for each in known)
        if (described not in known or has_former_id) and not self.database.read_only:
            with self.database.write() as connection:
                adopt(connection, device)
                rows.ensure_device(connection, device)

    def devices(self) -> list[KnownDevice]:
        with self.database.read() as connection:
            found = connection.execute(tables.devices.select().order_by(tables.devices.c.key))
            return [
                KnownDevice(row.key, row.name, row.description and rows.read_device(row.description)) for row in found
            ]

    def add_trials(
        self, problem: Problem, device: Device, trials: Sequence[Trial], counter: TrialCounter | None = None
    ) -> None:
        """Stores trials that were just measured. One that has an invoker is stored together with it and its code."""
        stored = [
            StoredTrial(
                each,
                device.driver,
                device.compiler,
                time.time(),
                each.invoker.model_dump_json() if each.invoker else None,
            )
            for each in trials
        ]
        with self.database.write() as connection:
            subject = rows.ensure_problem(connection, problem), rows.ensure_device(connection, device)
            for trial in trials:
                if trial.invoker:
                    rows.write_code(connection, {code_id: trial.codes[code_id] for code_id in trial.invoker.code_ids})
            held = sa.select(sa.func.count()).where(rows.about(tables.trials, *subject))
            before = connection.execute(held).scalar_one() if counter else 0
            rows.write_trials(connection, *subject, problem, stored)
            if counter:
                counter(connection, connection.execute(held).scalar_one() - before)
            # Most trials of a long search cannot change the winner, and reading all the others for each is slow.
            listed = touch(connection, *subject, complete=False)
            if listed is None or any(
                each.invoker or rows.canonical_json(each.config) == listed.config for each in trials
            ):
                summarise(connection, problem, device, complete=False)

    def finish(self, problem: Problem, device: Device, searches: Iterable[FinishedSearch]) -> None:
        """Notes that a find has ended."""
        with self.database.write() as connection:
            subject = rows.ensure_problem(connection, problem), rows.ensure_device(connection, device)
            rows.write_searches(connection, *subject, searches)
            summarise(connection, problem, device)

    def add_baseline(self, problem: Problem, device: Device, baseline: Baseline) -> None:
        with self.database.write() as connection:
            subject = rows.ensure_problem(connection, problem), rows.ensure_device(connection, device)
            rows.write_baselines(connection, *subject, [baseline])
            touch(connection, *subject)

    def history(self, problem: Problem, device_key: str) -> History:
        with self.database.read() as connection:
            return read_histories(connection, [problem], device_key)[0]

    def histories(self, problems: Iterable[Problem], device_key: str) -> Iterator[History]:
        """One for each problem, in order. They are read a few hundred at a time."""
        remaining = iter(problems)
        while some := list(islice(remaining, _HISTORIES_AT_ONCE)):
            with self.database.read() as connection:
                found = read_histories(connection, some, device_key)
            yield from found

    def problems(self, device_key: str) -> Iterator[Problem]:
        """Those that have trials on the device, but for any that only a later release can read."""
        for name in self.network_configs(device_key):
            with suppress(ProblemError):
                yield parse_problem(name)

    def network_configs(self, device_key: str) -> list[str]:
        """Of the problems that have trials on the device, sorted."""
        with self.database.read() as connection:
            return sorted(connection.scalars(_RESULTS.where(tables.devices.c.key == device_key)))

    def code(self, code_id: str) -> bytes | None:
        """A kept code object. One that no longer matches its digest is never served."""
        with self.database.read() as connection:
            row = connection.execute(_CODE, {"id": code_id}).first()
        return bytes(row.code) if row and rows.is_sound(row) else None

    def changes(self, since_tick: int | None) -> Changes:
        """The results that any process has written after a tick. With None, only the clock is read."""
        with self.database.read() as connection:
            tick, reset_tick = connection.execute(_CLOCK).one()
            if since_tick is None or since_tick == tick:
                return Changes(tick, reset_tick, [])
            found = connection.execute(_RESULTS.where(tables.results.c.tick > since_tick))
            return Changes(tick, reset_tick, [Change(*row) for row in found])
