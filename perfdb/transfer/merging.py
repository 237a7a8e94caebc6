"""Adding results that were measured elsewhere, without trusting them more than those that were measured here."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import sqlalchemy as sa

from hipfind.kernels.backends import installed_compiler
from hipfind.kernels.compiler import Compiled, Compiler
from hipfind.kernels.device import Device
from hipfind.kernels.errors import HipfindError
from hipfind.perfdb.db import tables
from hipfind.perfdb.db.database import Database, insert, upsert
from hipfind.perfdb.results import rows
from hipfind.perfdb.results.families import FamilyEntry, entry_row
from hipfind.perfdb.results.history import NO_LIMITS, FinishedSearch, StoredTrial
from hipfind.perfdb.results.pending import PendingItem
from hipfind.perfdb.results.store import Store
from hipfind.perfdb.results.summary import summarise
from hipfind.solvers.find import Hint
from hipfind.solvers.find.proposals import fitting
from hipfind.solvers.problem import Problem

_SUBJECT = ("problem_id", "device_id")


class ForeignTrial(NamedTuple):
    stored: StoredTrial
    invoker_digest: str | None


class ForeignSearch(NamedTuple):
    search: FinishedSearch
    finished_at: float


class ForeignResults(NamedTuple):
    problem: Problem
    device: Device
    trials: list[ForeignTrial]
    searches: list[ForeignSearch]


class _Rebuilt(NamedTuple):
    stored: StoredTrial
    codes: dict[str, bytes | Future[Compiled]]


def invoker_digest(invoker_json: str) -> str:
    """It covers the launches and their code ids, and so the kernels' source, parameters and compiler."""
    return hashlib.sha256(invoker_json.encode()).hexdigest()


class Merger:
    """What was measured here is never replaced. Of two merged measurements of one config, the later is kept.

    A merged trial can be served only if this machine's solver plans the very launches that were verified elsewhere,
    and their code can be built here. Its workspace, alignment and determinism are then those of that plan, whatever
    the file says. Any other merged trial only tells a later find where to start.
    """

    def __init__(self, database: Database) -> None:
        self._database, self._store = database, Store(database)
        self._compilers: dict[Device, Compiler] = {}
        self._stack = ExitStack()

    def close(self) -> None:
        self._stack.close()

    def merge(self, parts: Sequence[ForeignResults]) -> bool:
        """Whether anything was new."""
        # All compiles are started before the first is waited for, and all have ended before the perf db is locked.
        rebuilding = [[self._rebuild(part, trial) for trial in part.trials] for part in parts]
        rebuilt = [list(map(_finish, each)) for each in rebuilding]
        if not parts:
            return False
        with self._database.write() as connection:
            return sum(_write(connection, part, trials) for part, trials in zip(parts, rebuilt, strict=True)) > 0

    def merge_family(self, device: Device, entry: FamilyEntry) -> bool:
        """Whether it was new. It is kept apart from the entries that can be launched: see `Families.merged`."""
        with self._database.write() as connection:
            row = entry_row(entry, _device_id(connection, device), merged=True)
            held = connection.execute(
                tables.families.select().filter_by(device_id=row["device_id"], family=entry.family, id=entry.id)
            ).first()
            is_new = held is None or bool(held.merged and held.created_at < entry.created_at)
            if is_new:
                upsert(connection, tables.families, [row])
        return is_new

    def merge_pending(self, device: Device, item: PendingItem) -> bool:
        """Whether it was new."""
        with self._database.write() as connection:
            statement = insert(connection, tables.pending).on_conflict_do_nothing().returning(tables.pending.c.key)
            row = {"device_id": _device_id(connection, device), **item._asdict()}
            return connection.execute(statement, row).first() is not None

    def _rebuild(self, part: ForeignResults, foreign: ForeignTrial) -> _Rebuilt:
        stored = foreign.stored._replace(merged=True)
        trial, device = stored.trial, replace(part.device, compiler=stored.compiler)
        hints = [Hint(trial.solver, trial.config)] if trial.ok and foreign.invoker_digest else []
        for proposal in fitting(part.problem, device, hints, NO_LIMITS):
            planned, invoker = proposal.trial(device, trial.outcome), proposal.plan.invoker(part.problem, device)
            is_same = (planned.solver_version, planned.source_hash) == (trial.solver_version, trial.source_hash)
            if not is_same or invoker_digest(invoker_json := invoker.model_dump_json()) != foreign.invoker_digest:
                break
            codes: dict[str, bytes | Future[Compiled]] = {}
            for code_id, program in proposal.plan.programs(device).items():
                if code := self._store.code(code_id):
                    codes[code_id] = code
                elif installed_compiler(device.target.backend) == device.compiler:
                    codes[code_id] = self._compiler(device).submit(program)
                else:
                    return _Rebuilt(stored, {})
            traits = ("workspace_bytes", "alignment_bytes", "deterministic", "dynamic")
            trial = replace(trial, **{name: getattr(planned, name) for name in traits})
            return _Rebuilt(stored._replace(trial=trial, invoker_json=invoker_json), codes)
        return _Rebuilt(stored, {})

    def _compiler(self, device: Device) -> Compiler:
        if device not in self._compilers:
            self._compilers[device] = self._stack.enter_context(Compiler(device))
        return self._compilers[device]


def _finish(rebuilt: _Rebuilt) -> tuple[StoredTrial, dict[str, bytes]]:
    try:
        codes = {name: code.result().code if isinstance(code, Future) else code for name, code in rebuilt.codes.items()}
    except HipfindError:
        return rebuilt.stored._replace(invoker_json=None), {}
    return rebuilt.stored, codes


def _device_id(connection: sa.Connection, device: Device) -> int:
    """A description from a file never replaces one that is there."""
    key = rows.device_key(device)
    is_described = connection.scalar(sa.select(tables.devices.c.description).filter_by(key=key)) is not None
    return rows.ensure_device(connection, key if is_described else device)


def _write(connection: sa.Connection, part: ForeignResults, trials: list[tuple[StoredTrial, dict[str, bytes]]]) -> bool:
    device_id = _device_id(connection, part.device)
    subject = {"problem_id": rows.ensure_problem(connection, part.problem), "device_id": device_id}

    trial_rows = [subject | rows.trial_row(stored, part.problem) for stored, _ in trials]
    new_trials = _newer(connection, tables.trials, tables.TRIAL_KEY, "measured_at", trial_rows)
    search_rows = [subject | rows.search_row(replace(search, merged=True), at) for search, at in part.searches]
    search_key = tables.searches.primary_key.columns.keys()
    new_searches = _newer(connection, tables.searches, search_key, "finished_at", search_rows)
    if not (new_trials or new_searches):
        return False
    rows.write_code(connection, {name: code for index in new_trials for name, code in trials[index][1].items()})
    upsert(connection, tables.trials, [trial_rows[index] for index in new_trials], tables.TRIAL_KEY)
    upsert(connection, tables.searches, [search_rows[index] for index in new_searches])
    summarise(connection, part.problem, part.device)
    return True


def _newer(
    connection: sa.Connection, table: sa.Table, key: Sequence[str], date: str, offered: list[dict[str, Any]]
) -> list[int]:
    """The indices of the offered rows, all of one problem and device, that beat any other row with their key."""

    def precedence(row: Any) -> tuple[bool, float, bool]:
        return not row["merged"], row[date], bool(row.get("invoker_json"))

    if not offered:
        return []
    held = connection.execute(table.select().filter_by(**{name: offered[0][name] for name in _SUBJECT})).mappings()
    best = {tuple(row[name] for name in key): precedence(row) for row in held}
    newer = {}
    for index, row in enumerate(offered):
        its_key = tuple(row[name] for name in key)
        if its_key not in best or precedence(row) > best[its_key]:
            best[its_key], newer[its_key] = precedence(row), index
    return list(newer.values())
