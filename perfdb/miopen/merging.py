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
from hipfind.perfdb.miopen.names import Kind
from hipfind.perfdb.results.rows import in_parts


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

    def goes_with(self, other: ImportedFile) -> bool:
        """Whether one installation of MIOpen wrote both. The names of its SQLite files tell no version."""
        versions = {self.version, other.version} - {""}
        return (self.origin, self.is_user) == (other.origin, other.is_user) and len(versions) <= 1


class Timing(NamedTuple):
    item: FindItem
    file: ImportedFile


class Tuning(NamedTuple):
    params: str
    file: ImportedFile


def imported_files(connection: sa.Connection, device: str | None = None) -> list[ImportedFile]:
    """Oldest first."""
    names = [name for name in ImportedFile.__annotations__ if name != "device"]
    query = sa.select(devices.c.key.label("device"), *(tables.files.c[name] for name in names)).join_from(
        tables.files, devices
    )
    query = query if device is None else query.where(devices.c.key == device)
    return [ImportedFile(**row) for row in connection.execute(query.order_by(tables.files.c.id)).mappings()]


class ImportedRecords:
    """Reads the records of some files of one device."""

    def __init__(self, connection: sa.Connection, files: Iterable[ImportedFile]) -> None:
        self._connection = connection
        self.files = {file.id: file for file in files}

    def timings(self, keys: Collection[str] | None = None, letter: str = "") -> Iterator[tuple[str, list[Timing]]]:
        """Every file's items for each key that has any: of these keys, of one direction, or of all. In key order."""
        key = tables.find_records.c.miopen_key
        only = [key.endswith(f"-{letter}") | key.contains(f"-{letter}_", autoescape=True)] if letter else []
        for text, found in groupby(self._rows("find", key, keys, *only), lambda row: row.miopen_key):
            yield text, [Timing(it, self.files[row.file_id]) for row in found for it in read_find_items(row.entries)[0]]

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
        timings = [Timing(it, self.files[file_id]) for file_id, text in records for it in read_find_items(text)[0]]
        return fastest(timing.item for timing in merged(timings))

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


def merged(timings: Sequence[Timing], version: str | None = None) -> list[Timing]:
    """One timing for each solver, fastest first, those without a time last. Records of `version` hide all others."""

    def standing(timing: Timing) -> tuple[bool, ...]:
        return timing.file.backend == "HIP", timing.file.version == version, timing.file.is_user

    top = max(map(standing, [timing for timing in timings if timing.item.time_us] or timings), default=None)
    best: dict[str, Timing] = {}
    for timing in sorted(timings, key=lambda timing: (timing.item.time_us or float("inf"), timing.item.solver)):
        if standing(timing) == top:
            best.setdefault(timing.item.solver, timing)
    return list(best.values())


def tuning_for(chosen: Timing, timings: Sequence[Timing], tunings: Mapping[str, Sequence[Tuning]]) -> Tuning | None:
    """The parameters to go with one of a key's timings. Those that another machine's time belongs to never do."""
    solver = chosen.item.solver
    others = [it.file for it in timings if it.item.solver == solver and it.item.time_us and it.file.is_user]
    offered = tunings.get(solver, ())
    own = [tuning for tuning in offered if tuning.file.goes_with(chosen.file)]
    free = [tuning for tuning in offered if not any(map(tuning.file.goes_with, others))]
    return preferred(own if own and chosen.file.is_user else own + free, chosen.file.version, own)


def preferred(tunings: Sequence[Tuning], version: str | None, own: Sequence[Tuning] = ()) -> Tuning | None:
    """Among parameters that no time tells apart: a user's, then those of the version, then the last imported."""
    return max(
        tunings,
        key=lambda it: (it.file.is_user, it in own, it.file.version == version, it.file.imported_at),
        default=None,
    )
