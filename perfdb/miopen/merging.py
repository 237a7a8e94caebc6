"""What all of a device's imported files say of a key, merged.

As in MIOpen, a user's find record hides the system's, and tuned parameters are taken solver by solver, a user's first.
Among machines, each solver keeps its fastest time, with the parameters that the same machine held.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

import sqlalchemy as sa

from hipfind.perfdb.db.tables import devices
from hipfind.perfdb.miopen import tables
from hipfind.perfdb.miopen.items import FindItem, fastest, read_find_items, read_perf_items
from hipfind.perfdb.miopen.names import Kind, version_number
from hipfind.perfdb.results.rows import in_parts

_FILES = (
    sa.select(
        *tables.files.c["id", "origin", "name", "version", "kind", "is_user", "backend", "records"],
        *tables.files.c["imported_at", "modified_at", "origin_named", "uploads"],
        devices.c.key.label("device"),
        (tables.files.c.sha256 != "").label("finished"),
    )
    .join_from(tables.files, devices)
    .order_by(tables.files.c.id)
)


@dataclass(frozen=True)
class ImportedFile:
    id: int
    device: str
    origin: str
    """The machine that was named for it, or else the last upload that it came in."""
    name: str
    version: str
    kind: Kind
    is_user: bool
    backend: str
    records: int
    imported_at: float
    modified_at: float | None
    finished: bool
    """False while it is being imported or removed, and after that was interrupted."""
    origin_named: bool
    uploads: tuple[str, ...]
    """Those in which it came together with other files."""

    def goes_with(self, other: ImportedFile) -> bool:
        """Whether both are from one installation of MIOpen, by the sender's word. Its SQLite files tell no version."""
        came_together = self.origin == other.origin or not set(self.uploads).isdisjoint(other.uploads)
        return came_together and self.is_user == other.is_user and len({self.version, other.version} - {""}) <= 1


class ImportedTiming(NamedTuple):
    item: FindItem
    file: ImportedFile


class Tuning(NamedTuple):
    params: str
    file: ImportedFile


def imported_files(connection: sa.Connection, device: str | None = None) -> list[ImportedFile]:
    """Oldest first."""
    files = []
    for row in connection.execute(_FILES if device is None else _FILES.where(devices.c.key == device)):
        origin = row.uploads[-1] if row.uploads and not row.origin_named else row.origin
        files.append(replace(ImportedFile(**row._asdict()), origin=origin, uploads=tuple(row.uploads)))
    return files


class ImportedRecords:
    """Reads the records of some files of one device."""

    def __init__(self, connection: sa.Connection, files: Iterable[ImportedFile]) -> None:
        self._connection = connection
        self.files = {file.id: file for file in files}

    def timings(
        self, keys: Collection[str] | None = None, letter: str = ""
    ) -> Iterator[tuple[str, list[ImportedTiming]]]:
        """Every file's items for each key that has any: of these keys, of one direction, or of all. In key order."""
        key = tables.find_records.c.miopen_key
        only = [key.endswith(f"-{letter}") | key.contains(f"-{letter}_", autoescape=True)] if letter else []
        for text, found in groupby(self._rows("find", key, keys, *only), lambda row: row.miopen_key):
            yield (
                text,
                [
                    ImportedTiming(it, self.files[row.file_id])
                    for row in found
                    for it in read_find_items(row.entries)[0]
                ],
            )

    def winners(self, keys: Sequence[str]) -> dict[str, FindItem]:
        """The fastest merged item of each of these keys that has a time."""
        records = defaultdict(list)
        for part in in_parts(keys):
            for file_id, key, entries in self._rows("find", tables.find_records.c.miopen_key, part):
                records[key].append((file_id, entries))
        return {key: item for key, its in records.items() if (item := self._winner(its))}

    def _winner(self, records: list[tuple[int, str]]) -> FindItem | None:
        if len(records) == 1:
            return fastest(read_find_items(records[0][1])[0])
        timings = [
            ImportedTiming(it, self.files[file_id]) for file_id, text in records for it in read_find_items(text)[0]
        ]
        return fastest(timing.item for timing in merged(timings))

    def held_keys(self, keys: Sequence[str]) -> set[str]:
        """Those of the keys that have a find record, with or without a time."""
        key = tables.find_records.c.miopen_key
        return {
            it for part in in_parts(keys) for it in self._connection.scalars(self._find_keys().where(key.in_(part)))
        }

    def find_keys(self) -> Sequence[str]:
        return self._connection.scalars(self._find_keys()).all()

    def count_find_keys(self) -> int:
        """The largest file's keys are not read, since its count is known."""
        finds = sorted((file for file in self.files.values() if file.kind == "find"), key=lambda file: file.records)
        if not (finds and finds[-1].records):
            return len(self.find_keys())
        table, largest = tables.find_records, tables.find_records.alias()
        held = sa.exists().where(largest.c.file_id == finds[-1].id, largest.c.miopen_key == table.c.miopen_key)
        others = ImportedRecords(self._connection, finds[:-1])._find_keys().where(~held).subquery()
        return finds[-1].records + self._connection.execute(sa.select(sa.func.count()).select_from(others)).scalar_one()

    def _find_keys(self) -> sa.Select[Any]:
        table = tables.find_records
        return sa.select(table.c.miopen_key).distinct().where(table.c.file_id.in_(self.files))

    def tunings(self, perf_keys: Collection[str] | None = None) -> dict[str, dict[str, list[Tuning]]]:
        """Every file's parameters, by perf-db key and solver."""
        return self._tunings(tables.perf_records.c.perf_key, perf_keys)

    def tunings_as_written(self) -> dict[str, dict[str, list[Tuning]]]:
        """The same, but under find-db keys where the files use those."""
        return self._tunings(tables.perf_records.c.miopen_key, None)

    def _tunings(self, key: sa.Column[str], keys: Collection[str] | None) -> dict[str, dict[str, list[Tuning]]]:
        tunings: dict[str, dict[str, list[Tuning]]] = {}
        for row in self._rows("perf", key, keys):
            by_solver = tunings.setdefault(row._mapping[key], defaultdict(list))
            for solver, params in read_perf_items(row.entries)[0].items():
                by_solver[solver].append(Tuning(params, self.files[row.file_id]))
        return tunings

    def _rows(self, kind: Kind, key: sa.Column[str], keys: Collection[str] | None, *only: Any) -> Iterable[Any]:
        table = key.table
        ids = [file.id for file in self.files.values() if file.kind == kind]
        if not ids:
            return ()
        query = table.select().where(table.c.file_id.in_(ids), *only).order_by(key, table.c.file_id)
        if keys is None:
            return self._connection.execute(query.execution_options(yield_per=2000))
        return self._connection.execute(query.where(key.in_(keys))).all()


def merged(timings: Sequence[ImportedTiming]) -> list[ImportedTiming]:
    """One timing for each solver, fastest first, those without a time last."""

    def standing(timing: ImportedTiming) -> tuple[bool, ...]:
        return timing.file.backend == "HIP", timing.file.is_user

    top = max(map(standing, [timing for timing in timings if timing.item.time_us] or timings), default=None)
    best: dict[str, ImportedTiming] = {}
    for timing in sorted(timings, key=_speed):
        if standing(timing) == top:
            best.setdefault(timing.item.solver, timing)
    return list(best.values())


def _speed(timing: ImportedTiming) -> tuple[float, str, int, str, str]:
    """Equal times are ordered by what the files say, and never by which was imported first."""
    item, file = timing
    return item.time_us or float("inf"), item.solver, item.workspace_bytes, file.origin, file.name


def tuning_for(
    chosen: ImportedTiming, timings: Sequence[ImportedTiming], tunings: Mapping[str, Sequence[Tuning]]
) -> Tuning | None:
    """The parameters to go with one of a key's timings: its own machine's, or else the system's.

    As in MIOpen, a user's parameters also go with the system's time, unless they belong to a time of their own.
    """
    solver, version = chosen.item.solver, chosen.file.version
    timed = [it for it in timings if it.item.solver == solver and it.item.time_us and it.file.is_user]
    offered = tunings.get(solver, ())
    system = [tuning for tuning in offered if not tuning.file.is_user]
    if not chosen.file.is_user:
        users = [it for it in offered if it.file.is_user and not any(it.file.goes_with(each.file) for each in timed)]
        return preferred(users or _beside(chosen.file, system) or system, version)
    # Files that hold the very same item are copies of one measurement, so the parameters beside any of them will do.
    for file in (chosen.file, *(it.file for it in timed if it.item == chosen.item)):
        if own := _beside(file, offered):
            return preferred(own, version) if len({it.params for it in own}) == 1 else None
    return preferred(system, version)


def _beside(file: ImportedFile, tunings: Sequence[Tuning]) -> list[Tuning]:
    """Those of the perf-dbs that go with a find-db: of its latest upload and of its very version, if there are such."""

    def closeness(tuning: Tuning) -> tuple[bool, bool]:
        return tuning.file.origin == file.origin, tuning.file.version == file.version

    together = [tuning for tuning in tunings if tuning.file.goes_with(file)]
    closest = max(map(closeness, together), default=None)
    return [tuning for tuning in together if closeness(tuning) == closest]


def preferred(tunings: Sequence[Tuning], version: str | None) -> Tuning | None:
    """Among parameters that no time tells apart: a user's, then those of the version, then the newest file's."""

    def standing(tuning: Tuning) -> tuple[Any, ...]:
        file = tuning.file
        age = version_number(file.version), file.modified_at or 0.0
        return file.is_user, file.version == version, age, tuning.params, file.origin

    return max(tunings, key=standing, default=None)
