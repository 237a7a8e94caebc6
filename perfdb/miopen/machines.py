"""Sorting the files that came without an origin into machines, and into earlier and later states.

It is worked out anew from all such files of a device whenever one comes or goes, so that neither the order of uploads
nor their grouping matters. An earlier state of a find-db is deleted. That of a user's perf-db is only hidden, since two
machines often tune alike: a find-db that comes later may show that it was another machine's after all.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import NamedTuple

import sqlalchemy as sa

from hipfind.perfdb.db.database import Database
from hipfind.perfdb.miopen import tables
from hipfind.perfdb.miopen.merging import ImportedFile, imported_files
from hipfind.perfdb.miopen.names import FileName
from hipfind.perfdb.miopen.pairing import FilePair, age, connected, pair_files
from hipfind.perfdb.miopen.removing import delete_file, replaced_files
from hipfind.perfdb.miopen.states import grew_into, stored_contents
from hipfind.perfdb.results import rows
from hipfind.solvers.conv.miopen_key import FindKey


class Placement(NamedTuple):
    machine: str
    replaced_by: int | None


def series(file: ImportedFile) -> tuple[object, ...]:
    """What all states of one file share."""
    return file.kind, file.is_user, file.version, file.backend, FileName.read(file.name).prefix


def is_user_perf_db(file: ImportedFile) -> bool:
    return file.kind == "perf" and file.is_user


def sort_into_machines(database: Database, device: str) -> dict[int, Placement]:
    """Gives the placements that have changed, by file id. It writes nothing if there are none."""
    with database.read() as connection:
        changes = _changes(connection, device)
    if changes:
        with database.write() as connection:
            changes = _changes(connection, device)  # another import may have ended since
            for file_id, placement in changes.items():
                connection.execute(tables.files.update().filter_by(id=file_id).values(placement._asdict()))
            rows.reset_answers(connection)
    with database.read() as connection:
        replaced = [file for file in replaced_files(connection) if file.device == device and not is_user_perf_db(file)]
    for file in replaced:
        delete_file(database, file)
    return changes


def remove_import(database: Database, file: ImportedFile) -> None:
    """Removes a file, with the earlier states that it hides.

    A perf-db that loses its find-db keeps the origin that it has, or it could pass for a state of another machine's.
    """
    with database.read() as connection:
        perf_dbs = [it for it in imported_files(connection, file.device) if it.origin_inferred and is_user_perf_db(it)]
        partners = [it for it in perf_dbs if it.goes_with(file) and file.kind == "find" and len(perf_dbs) > 1]
        earlier = [it for each in (file, *partners) for it in replaced_files(connection, by=each.id)]
    for each in earlier:
        delete_file(database, each)
    if partners:
        with database.write() as connection:
            named = tables.files.c.id.in_([it.id for it in partners])
            connection.execute(tables.files.update().where(named).values(machine=None))
    delete_file(database, file)
    sort_into_machines(database, file.device)


def _changes(connection: sa.Connection, device: str) -> dict[int, Placement]:
    files = [file for file in imported_files(connection, device, replaced=True) if file.finished]
    if not (unnamed := [file for file in files if file.origin_inferred]):
        return {}
    stored = {row.id: row for row in connection.execute(tables.files.select().where(tables.files.c.machine != ""))}
    by_prefix = defaultdict(list)
    for file in files:
        by_prefix[FileName.read(file.name).prefix].append(file)
    placements = {}
    for prefix in {FileName.read(file.name).prefix for file in unnamed}:
        later, pairs = _Sorter(connection, by_prefix[prefix]).run()
        groups = {file: group for group in connected(pairs) for file in group}
        for file in set(unnamed) & set(by_prefix[prefix]):
            namers = [it for it in groups.get(file, ()) if it.kind == "find"] or [file]
            machine = min(stored[it.id].origin for it in namers)
            placements[file.id] = Placement(machine, later[file].id if file in later else None)
    return {key: it for key, it in placements.items() if it != (stored[key].machine, stored[key].replaced_by)}


class _Sorter:
    """Takes one device's files whose names have the same prefix. Those with an origin are never replaced or paired."""

    def __init__(self, connection: sa.Connection, files: Iterable[ImportedFile]) -> None:
        self._connection = connection
        self._contents = cache(partial(stored_contents, connection))
        self._files = sorted(files, key=lambda it: (it.records, not it.origin_inferred, age(it)), reverse=True)
        """A later state comes before an earlier one."""

    def run(self) -> tuple[dict[ImportedFile, ImportedFile], list[FilePair]]:
        """The later state of each file that has one, and the pairs among the rest."""
        later = self._later_states([file for file in self._files if not is_user_perf_db(file)])
        users = [file for file in self._files if file.is_user and file.origin_inferred and file not in later]
        has_both = len({file.kind for file in users}) > 1
        pairs = pair_files({file: self._perf_keys(file) for file in users}) if has_both else []

        perf_dbs, paired = list(filter(is_user_perf_db, self._files)), {perf for _, perf in pairs}
        later |= self._later_states(perf_dbs, spared=paired)
        free = [file for file in perf_dbs if file.origin_inferred and file not in paired and file not in later]
        for file in (it for it in perf_dbs if it in paired):
            ahead = perf_dbs[: perf_dbs.index(file)]
            if successor := self._successor(file, [it for it in ahead if it in free]):
                free.remove(successor)
                later = {old: successor if new == file else new for old, new in later.items()} | {file: successor}
        return later, [(find, later.get(perf, perf)) for find, perf in pairs]

    def _later_states(
        self, files: Sequence[ImportedFile], spared: Iterable[ImportedFile] = ()
    ) -> dict[ImportedFile, ImportedFile]:
        later: dict[ImportedFile, ImportedFile] = {}
        kept: list[ImportedFile] = []
        for file in files:
            if file.origin_inferred and file not in spared and (successor := self._successor(file, kept)):
                later[file] = successor
            else:
                kept.append(file)
        return later

    def _successor(self, file: ImportedFile, candidates: Iterable[ImportedFile]) -> ImportedFile | None:
        """A file with an origin may be another machine's, so it counts only if it has every record unchanged."""
        for other in (it for it in candidates if series(it) == series(file)):
            old, new = self._contents(file), self._contents(other)
            if grew_into(old, new) if other.origin_inferred else old.items() <= new.items():
                return other
        return None

    def _perf_keys(self, file: ImportedFile) -> set[str]:
        if file.kind == "find":
            return {FindKey.read(key).perf_key for key in self._contents(file)}
        return set(self._connection.scalars(sa.select(tables.perf_records.c.perf_key).filter_by(file_id=file.id)))
