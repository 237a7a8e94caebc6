"""Storing what was found for families of problems. An entry's body is a `Variant`."""

from __future__ import annotations

import logging
import time
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from hipfind.kernels.device import Device
from hipfind.perfdb.db import tables
from hipfind.perfdb.db.database import Database, upsert
from hipfind.perfdb.results import rows
from hipfind.solvers.families.variant import Age, Variant

# Built once, since a tuned job reads the entries of each layer's family while its first step waits.
_OF_DEVICE = (
    tables.families.select()
    .join(tables.devices)
    .where(tables.devices.c.key == sa.bindparam("device_key"), tables.families.c.merged == sa.bindparam("merged"))
)
_OF_FAMILY = _OF_DEVICE.where(tables.families.c.family == sa.bindparam("family"))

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
        return self._read(device, family=None, merged=False)

    def of(self, device: Device | str, family: str) -> list[FamilyEntry]:
        return self._read(device, family, merged=False)

    def merged(self, device: Device | str, family: str | None = None) -> list[FamilyEntry]:
        """Those that came from a file. They have no code and must not be launched: they say where to start a find."""
        return self._read(device, family, merged=True)

    def _read(self, device: Device | str, family: str | None, merged: bool) -> list[FamilyEntry]:
        wanted = {"device_key": rows.device_key(device), "family": family, "merged": merged}
        with self._database.read() as connection:
            found = connection.execute(_OF_DEVICE if family is None else _OF_FAMILY, wanted).all()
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


def variants_in(entries: Iterable[FamilyEntry]) -> list[Variant]:
    return [variant for entry in entries if (variant := Variant.from_json(entry.body))]


def is_sound(row: sa.Row[Any]) -> bool:
    return bool(row.digest == rows.digest_of(row.family, row.id, row.body, row.code_ids))


def named_code(connection: sa.Connection, without: Collection[sa.Row[Any]] = ()) -> set[str]:
    """The ids of the code objects that any family needs, once those rows are gone."""
    table, gone = tables.families, {(row.device_id, row.family, row.id) for row in without}
    query = sa.select(table.c.device_id, table.c.family, table.c.id, table.c.code_ids).where(~table.c.merged)
    return {code_id for row in connection.execute(query) if row[:3] not in gone for code_id in row.code_ids.split()}


def obsolete(connection: sa.Connection, devices: Mapping[str, Device | None]) -> list[sa.Row[Any]]:
    """The rows of variants whose solver has another version now, so that they are never served. `devices` is by key."""
    table = tables.families
    found = connection.execute(sa.select(table, tables.devices.c.key).join(tables.devices))
    variants = ((row, Variant.from_json(row.body), devices.get(row.key)) for row in found)
    return [row for row, variant, device in variants if variant and device and variant.age(device) is Age.OTHER_VERSION]
