"""Importing one of MIOpen's database files."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Iterable, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from hipfind.perfdb.db.database import Database, insert, tick
from hipfind.perfdb.db.tables import problems, results
from hipfind.perfdb.miopen import sqlite_db, tables
from hipfind.perfdb.miopen.facets import problem_row
from hipfind.perfdb.miopen.items import FindItem
from hipfind.perfdb.miopen.merging import ImportedRecords, imported_files
from hipfind.perfdb.miopen.names import FileName, MiopenError, device_name, version_name
from hipfind.perfdb.miopen.text_db import FindRecord, PerfRecord, kind_of, read_text_db
from hipfind.perfdb.results import rows
from hipfind.perfdb.transfer.reading import BadLine, ImportReport

_BATCH = 4000
"""Records per transaction, so that a find never waits long for its turn to write."""


def import_file(
    database: Database,
    path: Path,
    name: str,
    origin: str | None = None,
    device: str | None = None,
    version: str | None = None,
) -> ImportReport:
    """Imports the uncompressed file at `path`, which was called `name`. `device` and `version` overrule that name.

    A file with the origin and name of an earlier one is its newer state: its records replace those with their keys.
    Without an origin it replaces nothing. An interrupted import is finished by repeating it.
    """
    if "batchnorm_" in name:
        raise MiopenError("it is a batchnorm perf-db, and only convolution databases are imported")
    told = FileName.read(name)
    is_sqlite = sqlite_db.is_sqlite(path)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    kind = "perf" if is_sqlite else told.kind or kind_of(path)
    origin = f"{origin or f'upload-{digest[:12]}'}/{told.prefix.strip('._- ')}".removesuffix("/")
    report = ImportReport(name, kind, origin, version_name(version) if version else told.version)
    identity = {
        "origin": origin,
        "name": name.removesuffix(".bz2"),
        "version": report.miopen_version or "",
        "kind": kind,
    }
    details = {"is_user": told.user, "backend": told.backend or "HIP"}
    named_device = device_name(device) if device else told.device

    parts = sqlite_db.read_sqlite_db(path) if is_sqlite else {None: read_text_db(path, kind)}
    for its_device, content in parts.items():
        if not (target := its_device or named_device):
            raise MiopenError("its name tells no device: give one, such as gfx942:304, with the device option")
        if its_device and device and its_device != named_device:
            continue
        report.devices.append(target)
        _Import(database, target, identity, details, digest).run(content, report)
    report.require_records()
    return report


class _Import:
    """One file's records for one device."""

    def __init__(
        self, database: Database, device: str, identity: dict[str, str], details: dict[str, Any], digest: str
    ) -> None:
        self._database, self._device, self._digest = database, device, digest
        self._identity, self._details = identity, details

    def run(self, content: Iterable[FindRecord | PerfRecord | BadLine], report: ImportReport) -> None:
        with self._database.read() as connection:
            same = (
                it.id for it in imported_files(connection, self._device) if self._identity.items() <= vars(it).items()
            )
            file_id = next(same, None)
            known = connection.scalar(sa.select(tables.files.c.sha256).where(tables.files.c.id == file_id))
        batch: list[Any] = []
        for record in content:
            if isinstance(record, BadLine):
                report.skip(record.line, record.reason)
                continue
            report.records += 1
            if known != self._digest:
                if len(batch) == _BATCH:
                    self._write(batch, finished=False)
                    batch = []
                batch.append(record)
        if batch:
            self._write(batch, finished=True)
            report.unchanged = False

    def _write(self, batch: Sequence[Any], finished: bool) -> None:
        is_find = self._identity["kind"] == "find"
        table = tables.find_records if is_find else tables.perf_records
        facets = [problem_row(record.key, record.fields) for record in batch if is_find]
        with self._database.write() as connection:
            device_id = rows.ensure_device(connection, self._device)
            file_id = self._file_id(connection, device_id)
            stored = [{"file_id": file_id, "miopen_key": record.key, "entries": record.entries} for record in batch]
            if is_find:
                _write_rows(connection, table, stored)
                _summarise(connection, device_id, facets, self._winners(connection, batch))
            else:
                _write_rows(
                    connection, table, [row | {"perf_key": it.perf_key} for row, it in zip(stored, batch, strict=True)]
                )
            if finished:
                records = sa.select(sa.func.count()).where(table.c.file_id == file_id).scalar_subquery()
                done = tables.files.update().values(sha256=self._digest, records=records)
                connection.execute(done.where(tables.files.c.id == file_id))

    def _file_id(self, connection: sa.Connection, device_id: int) -> int:
        state = {"sha256": "", "imported_at": time.time()}
        adding = insert(connection, tables.files).values(
            device_id=device_id, records=0, **self._identity, **self._details, **state
        )
        renewing = adding.on_conflict_do_update(index_elements=["device_id", *self._identity], set_=state)
        return int(connection.execute(renewing.returning(tables.files.c.id)).scalar_one())

    def _winners(self, connection: sa.Connection, batch: Sequence[FindRecord]) -> list[FindItem | None]:
        """Each record's fastest item, once it is merged with what other files say."""
        files = [file for file in imported_files(connection, self._device) if file.kind == "find"]
        if len(files) == 1:
            return [record.winner for record in batch]
        winners = ImportedRecords(connection, files).winners([record.key for record in batch])
        return [winners.get(record.key) for record in batch]


def _summarise(
    connection: sa.Connection, device_id: int, facets: list[dict[str, Any]], winners: list[FindItem | None]
) -> None:
    """Adds the problems, and their rows in `results`."""
    _write_rows(connection, problems, facets, replace=False)
    wanted = problems.c.network_config.in_([row["network_config"] for row in facets])
    ids = dict(connection.execute(sa.select(problems.c.network_config, problems.c.id).where(wanted)).all())
    shared = {"device_id": device_id, "library": tables.LIBRARY, "updated_at": time.time(), "tick": tick(connection)}
    summaries = {}  # by problem, since axes of length 1 can give one problem a key in each layout
    for row, winner in zip(facets, winners, strict=True):
        problem_id = ids[row.pop("network_config")]
        best = {name: getattr(winner, name, None) for name in ("solver", "time_us", "workspace_bytes")}
        summaries[problem_id] = {"problem_id": problem_id, **row, **shared, **best}
    _write_rows(connection, results, list(summaries.values()))


def _write_rows(connection: sa.Connection, table: sa.Table, values: list[dict[str, Any]], replace: bool = True) -> None:
    """An upsert of plain values that goes straight to the driver, since SQLAlchemy's work per row would double it."""
    statement = insert(connection, table)
    if replace:
        renewed = {name: statement.excluded[name] for name in values[0] if not table.c[name].primary_key}
        statement = statement.on_conflict_do_update(index_elements=table.primary_key, set_=renewed)
    else:
        statement = statement.on_conflict_do_nothing()
    compiled = statement.inline().compile(dialect=connection.dialect, column_keys=list(values[0]))
    order = compiled.positiontup
    connection.exec_driver_sql(str(compiled), list(map(itemgetter(*order), values)) if order else values)
