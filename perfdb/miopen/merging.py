"""What all of a device's imported files say of a key, merged.

As in MIOpen, a user's find record hides the system's, and tuned parameters are taken solver by solver, a user's first.
Among machines, each solver keeps its fastest time, with the parameters that the same machine held.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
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
        *tables.files.c["id", "name", "version", "kind", "is_user", "backend", "records", "imported_at", "modified_at"],
        devices.c.key.label("device"),
        sa.func.coalesce(tables.files.c.machine, tables.files.c.origin).label("origin"),
        (tables.files.c.sha256 != "").label("finished"),
        tables.files.c.machine.is_not(None).label("origin_inferred"),
    )
    .join_from(tables.files, devices)
    .order_by(tables.files.c.id)
)


@dataclass(frozen=True)
class ImportedFile:
    id: int
    device: str
    origin: str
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
    origin_inferred: bool
    """Whether it came without an origin, and was given one by its content."""

    def goes_with(self, other: ImportedFile) -> bool:
        """Whether one installation of MIOpen wrote both. The names of its SQLite files tell no version."""
        versions = {self.version, other.version} - {""}
        return (self.origin, self.is_user) == (other.origin, other.is_user) and len(versions) <= 1


class ImportedTiming(NamedTuple):
    item: FindItem
    file: ImportedFile


class Tuning(NamedTuple):
    params: str
    file: ImportedFile


def imported_files(connection: sa.Connection, device: str | None = None, replaced: bool = False) -> list[ImportedFile]:
    """Oldest first. With `replaced`, it includes those that a later state hides."""
    query = _FILES if device is None else _FILES.where(devices.c.key == device)
    query = query if replaced else query.where(tables.files.c.replaced_by.is_(None))
    return [ImportedFile(**row) for row in connection.execute(query).mappings()]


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


def merged(timings: Sequence[ImportedTiming], version: str | None = None) -> list[ImportedTiming]:
    """One timing for each solver, fastest first, those without a time last. Records of `version` hide all others."""

    def standing(timing: ImportedTiming) -> tuple[bool, ...]:
        return timing.file.backend == "HIP", timing.file.version == version, timing.file.is_user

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
    """The parameters to go with one of a key's timings. Those that another machine's time belongs to never do.

    Files that hold the very same item are copies of one measurement, so the parameters beside any of them will do.
    """
    solver = chosen.item.solver
    timed = [it for it in timings if it.item.solver == solver and it.item.time_us and it.file.is_user]
    copies = [it.file for it in timed if it.item == chosen.item and chosen.file.is_user]
    offered = tunings.get(solver, ())
    own = [tuning for tuning in offered if tuning.file.goes_with(chosen.file)]
    if chosen.file.origin_inferred and len({tuning.params for tuning in own}) > 1:
        return None  # several machines' files could not be told apart
    own = own or [tuning for tuning in offered if any(map(tuning.file.goes_with, copies))]
    free = [tuning for tuning in offered if not any(tuning.file.goes_with(it.file) for it in timed)]
    return preferred(own if own and chosen.file.is_user else own + free, chosen.file.version, own)


def preferred(tunings: Sequence[Tuning], version: str | None, own: Sequence[Tuning] = ()) -> Tuning | None:
    """Among parameters that no time tells apart: a user's, then those of the version, then the newest file's."""

    def standing(tuning: Tuning) -> tuple[Any, ...]:
        file = tuning.file
        age = version_number(file.version), file.modified_at or 0.0
        return file.is_user, tuning in own, file.version == version, age, tuning.params, file.origin

    return max(tunings, key=standing, default=None)
