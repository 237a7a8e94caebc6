"""Storing what was found for families of problems. The perf db does not look inside an entry's body."""

from __future__ import annotations

import logging
import time
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from hipfind.kernels.device import Device
from hipfind.perfdb.db import tables
from hipfind.perfdb.db.database import Database, upsert
from hipfind.perfdb.results import rows

_log = logging.getLogger(__name__)


class FamilyEntry(NamedTuple):
    family: str
    id: str
    """Tells the entries of one family and device apart."""
    body: str
    """JSON."""
    code_ids: tuple[str, ...]
    """`Store.code` gives each."""
    created_at: float


class Families:
    """A device is given as itself or by its key. An entry that no longer matches its digest is never given out."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def put(self, device: Device | str, family: str, id: str, body: str, codes: Mapping[str, bytes]) -> None:
        """It takes the place of any entry with that family and id. `codes` holds its code objects by id."""
        entry = FamilyEntry(family, id, body, tuple(sorted(codes)), time.time())
        with self._database.write() as connection:
            rows.write_code(connection, codes)
            upsert(connection, tables.families, [entry_row(entry, rows.ensure_device(connection, device))])

    def remove(self, device: Device | str, family: str, ids: Collection[str]) -> None:
        """Their code stays until the perf db is pruned."""
        table = tables.families
        with self._database.write() as connection:
            named = rows.on_device(table, device), table.c.family == family, table.c.id.in_(ids)
            connection.execute(table.delete().where(*named))

    def all(self, device: Device | str) -> list[FamilyEntry]:
        """Sorted by family and id."""
        return self._read(device, ~tables.families.c.merged)

    def of(self, device: Device | str, family: str) -> list[FamilyEntry]:
        return self._read(device, ~tables.families.c.merged, tables.families.c.family == family)

    def merged(self, device: Device | str) -> list[FamilyEntry]:
        """Those that came from a file. They have no code and must not be launched: they say where to start a find."""
        return self._read(device, tables.families.c.merged)

    def _read(self, device: Device | str, *conditions: sa.ColumnElement[bool]) -> list[FamilyEntry]:
        table = tables.families
        query = table.select().where(rows.on_device(table, device), *conditions)
        with self._database.read() as connection:
            found = connection.execute(query).all()
        entries = []
        for row in found:
            if is_sound(row):
                entries.append(read_entry(row))
            else:
                _log.warning("%s is damaged: an entry of %s does not match its digest", self._database.name, row.family)
        return sorted(entries)


def entry_row(entry: FamilyEntry, device_id: int, merged: bool = False) -> dict[str, Any]:
    code_ids = " ".join(entry.code_ids)
    digest = rows.digest_of(entry.family, entry.id, entry.body, code_ids)
    return entry._asdict() | {"device_id": device_id, "code_ids": code_ids, "digest": digest, "merged": merged}


def read_entry(row: sa.Row[Any]) -> FamilyEntry:
    return FamilyEntry(row.family, row.id, row.body, tuple(row.code_ids.split()), row.created_at)


def is_sound(row: sa.Row[Any]) -> bool:
    return bool(row.digest == rows.digest_of(row.family, row.id, row.body, row.code_ids))


def named_code(connection: sa.Connection) -> set[str]:
    """The ids of the code objects that any family needs."""
    table = tables.families
    lists = connection.scalars(sa.select(table.c.code_ids).where(~table.c.merged))
    return {code_id for code_ids in lists for code_id in code_ids.split()}
