"""Importing one of MIOpen's database files."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa

from hipfind.perfdb.db.database import Database, tick, write_plain_rows
from hipfind.perfdb.db.tables import devices
from hipfind.perfdb.miopen import sqlite_db, tables
from hipfind.perfdb.miopen.facets import problem_row
from hipfind.perfdb.miopen.items import FindItem
from hipfind.perfdb.miopen.merging import ImportedFile, ImportedRecords, imported_files
from hipfind.perfdb.miopen.names import FileName, MiopenError, device_name, unpacked_name, version_name
from hipfind.perfdb.miopen.summary import summarise
from hipfind.perfdb.miopen.text_db import FindRecord, PerfRecord, kind_of, read_text_db
from hipfind.perfdb.results import rows
from hipfind.perfdb.transfer.reading import BadLine, ImportReport

_BATCH = 4000
"""Records per transaction, so that a find never waits long for its turn to write."""
_EARLIER = "a later state of this file was imported before, and its records stay"
_REPLACED = (
    "it replaced {count} of the records that were imported under this name and the origin {origin}:"
    " if those were another machine's, remove the file, and import each machine's with an origin of its own"
)
_ALONE = (
    "it came alone and with no origin, so its parameters go with no user find-db's times:"
    " import it together with its machine's find-db, or give both one origin"
)

_Reader = Callable[[], Iterable[FindRecord | PerfRecord | BadLine]]


class FileFacts(NamedTuple):
    """What the sender says of a file."""

    origin: str | None = None
    device: str | None = None
    version: str | None = None
    overrule: bool = True
    """Whether `device` and `version` count even where the file tells its own."""
    modified_at: float | None = None
    upload: str | None = None
    """A word that only the files which are sent together with it share."""


UNTOLD = FileFacts()


def import_file(database: Database, path: Path, name: str, given: FileFacts = UNTOLD) -> ImportReport:
    """Imports the uncompressed file at `path`, which was called `name`.

    A file with the named origin and the name of an earlier one is another state of it, and the later state's records
    replace those with their keys. A file with no origin replaces nothing. An interrupted import is finished by
    repeating it.
    """
    if "batchnorm_" in name:
        raise MiopenError("it is a batchnorm perf-db, and only convolution databases are imported")
    told = FileName.read(name)
    is_sqlite = sqlite_db.is_sqlite(path)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    kind = "perf" if is_sqlite else told.kind or kind_of(path)
    machine = f"/{told.prefix}" if told.prefix else ""
    origin = (given.origin or f"upload-{digest[:12]}") + machine
    uploads = (f"upload-{given.upload}{machine}",) if given.upload else ()
    device, version = given.device and device_name(given.device), given.version and version_name(given.version)
    named_device = (device or told.device) if given.overrule else (told.device or device)
    version = (version or told.version) if given.overrule else (told.version or version)
    report = ImportReport(name, kind, origin, version or None)

    readers: dict[str | None, _Reader] = {None: partial(read_text_db, path, kind)}
    if is_sqlite:
        readers = {its: records.copy for its, records in sqlite_db.read_sqlite_db(path).items()}
    for its_device, read in readers.items():
        if not (target := its_device or named_device):
            raise MiopenError("its name tells no device: give one, such as gfx942:304, with the device option")
        if its_device and device and given.overrule and its_device != device:
            continue
        report.devices.append(target)
        incoming = ImportedFile(
            *(0, target, origin, unpacked_name(name), version or "", kind, told.user, told.backend or "HIP"),
            records=0,
            imported_at=time.time(),
            modified_at=given.modified_at,
            finished=False,
            origin_named=bool(given.origin),
            uploads=uploads,
        )
        _Import(database, incoming, digest, read).run(report)
    report.require_records()
    return report


class _Import:
    """One file's records for one device."""

    def __init__(self, database: Database, incoming: ImportedFile, digest: str, read: _Reader) -> None:
        self._database, self._file, self._digest, self._read = database, incoming, digest, read
        self._table = tables.RECORDS[incoming.kind]
        self._incoming, self._has_row = incoming, False

    def run(self, report: ImportReport) -> None:
        wanted = self._compare(report)
        batch: list[Any] = []
        for record in self._read():
            if isinstance(record, BadLine):
                report.skip(record.line, record.reason)
                continue
            report.records += 1
            if wanted is None or record.key in wanted:
                if len(batch) == _BATCH:
                    self._write(batch, finished=False)
                    batch = []
                batch.append(record)
        if batch or self._has_row:
            self._write(batch, finished=True)
        report.unchanged &= not batch
        self._place(report)

    def _compare(self, report: ImportReport) -> set[str] | None:
        """The keys of the records that are to be written, or None for all."""
        file = self._file
        with self._database.read() as connection:
            own_id = connection.scalar(self._own_id())
            kin = [it for it in imported_files(connection, file.device) if _series(it) == _series(file)]
            earlier = next((it for it in kin if it.id == own_id), None)
            twins = [it for it in kin if it.finished and (it is earlier if earlier else _may_be_copies(file, it))]
            digests = dict(connection.execute(sa.select(tables.files.c.id, tables.files.c.sha256)).all())
            if not (earlier or twins):
                return None
            if twin := next((it for it in twins if digests[it.id] == self._digest), None):
                self._file = twin
                return set()
            new = {it.key: _fingerprint(it.entries) for it in self._read() if not isinstance(it, BadLine)}
            if earlier is None:
                alike = (it for it in twins if it.records == len(new) and _stored_contents(connection, it) == new)
                self._file = next(alike, file)
                return None if self._file is file else set()
            old = _stored_contents(connection, earlier)
        changed = {key for key, _ in new.items() - old.items()}
        # Files that were uploaded with the earlier state have nothing to do with the later.
        uploads = () if changed and file.origin_named else earlier.uploads
        self._file, self._has_row = replace(file, id=earlier.id, uploads=uploads), bool(new)
        if earlier.finished and file.modified_at is not None and file.modified_at < (earlier.modified_at or 0.0):
            report.notes += [_EARLIER] if changed else []
            self._file = replace(self._file, modified_at=earlier.modified_at, uploads=earlier.uploads)
            self._digest = digests[earlier.id]
            return changed - old.keys()
        if replaced := changed & old.keys():
            report.notes.append(_REPLACED.format(count=len(replaced), origin=file.origin))
        return changed

    def _own_id(self) -> sa.Select[Any]:
        identity = {name: getattr(self._file, name) for name in ("origin", "name", "version", "kind")}
        return (
            sa.select(tables.files.c.id).filter_by(**identity).join(devices).where(devices.c.key == self._file.device)
        )

    def _write(self, batch: Sequence[Any], finished: bool) -> None:
        is_find = self._file.kind == "find"
        facets = [problem_row(record.key, record.fields) for record in batch if is_find]
        with self._database.write() as connection:
            device_id = rows.ensure_device(connection, self._file.device)
            file_id = self._file_id(connection, device_id)
            stored = [
                {"file_id": file_id, "miopen_key": it.key, "entries": it.entries}
                | ({} if is_find else {"perf_key": it.perf_key})
                for it in batch
            ]
            write_plain_rows(connection, self._table, stored)
            if facets:
                summarise(connection, device_id, facets, self._winners(connection, batch))
            state = {
                "sha256": self._digest if finished else "",
                "records": sa.select(sa.func.count()).where(self._table.c.file_id == file_id).scalar_subquery(),
                "modified_at": self._file.modified_at,
                "uploads": self._file.uploads,
            }
            state |= {"imported_at": time.time()} if batch else {}
            connection.execute(tables.files.update().filter_by(id=file_id).values(state))

    def _file_id(self, connection: sa.Connection, device_id: int) -> int:
        file, files = self._file, tables.files
        file_id = connection.scalar(self._own_id())
        if self._has_row and file_id != file.id:
            raise MiopenError("it was removed while it was being imported")
        if file_id is None:
            # The clock never goes back, so the id of a removed file is never given to another.
            file_id = max(tick(connection), (connection.scalar(sa.select(sa.func.max(files.c.id))) or 0) + 1)
            facts = {name: value for name, value in vars(file).items() if name in files.c}
            facts |= {"id": file_id, "device_id": device_id, "sha256": ""}
            connection.execute(files.insert(), facts)
        self._file, self._has_row = replace(file, id=file_id), True
        return int(file_id)

    def _winners(self, connection: sa.Connection, batch: Sequence[FindRecord]) -> list[FindItem | None]:
        """Each record's fastest item, once it is merged with what other files say."""
        files = [file for file in imported_files(connection, self._file.device) if file.kind == "find"]
        if len(files) == 1:
            return [record.winner for record in batch]
        winners = ImportedRecords(connection, files).winners([record.key for record in batch])
        return [winners.get(record.key) for record in batch]

    def _place(self, report: ImportReport) -> None:
        """A file that was stored before learns what it has come with now, and its origin if it had none."""
        incoming, row = self._incoming, tables.files.c.id == self._file.id
        is_renamed = incoming.origin_named and not self._file.origin_named
        if incoming.uploads or is_renamed:
            with self._database.write() as connection:
                known = connection.scalar(sa.select(tables.files.c.uploads).where(row)) or []
                facts: dict[str, Any] = {"uploads": list(dict.fromkeys([*known, *incoming.uploads]))}
                if is_renamed:
                    facts |= {
                        name: getattr(incoming, name) for name in ("origin", "origin_named", "name", "modified_at")
                    }
                connection.execute(tables.files.update().where(row).values(facts))
        with self._database.read() as connection:
            placed = next((it for it in imported_files(connection, incoming.device) if it.id == self._file.id), None)
        if placed:
            report.origin = placed.origin
            if placed.kind == "perf" and placed.is_user and not (placed.origin_named or placed.uploads):
                report.notes += [] if _ALONE in report.notes else [_ALONE]


def _series(file: ImportedFile) -> tuple[object, ...]:
    """What all copies and states of one file share."""
    return file.kind, file.is_user, file.version, file.backend, FileName.read(file.name).prefix


def _may_be_copies(file: ImportedFile, other: ImportedFile) -> bool:
    """Two named machines each keep their own file, even if they have tuned alike."""
    return file.origin == other.origin or not (file.origin_named and other.origin_named)


def _fingerprint(entries: str) -> int:
    """It holds within one process. Neither spaces nor the order of the items mean anything to MIOpen."""
    return hash(frozenset(filter(None, entries.replace(" ", "").split(";"))))


def _stored_contents(connection: sa.Connection, file: ImportedFile) -> dict[str, int]:
    table = tables.RECORDS[file.kind]
    query = sa.select(table.c.miopen_key, table.c.entries).where(table.c.file_id == file.id)
    return {key: _fingerprint(entries) for key, entries in connection.execute(query.execution_options(yield_per=2000))}
