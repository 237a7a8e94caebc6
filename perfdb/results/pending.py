"""The tuning that jobs left undone, kept for their next run or for `hipfind tune --pending`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import sqlalchemy as sa

from hipfind.kernels.device import Device
from hipfind.perfdb.db import tables
from hipfind.perfdb.db.database import Database, upsert
from hipfind.perfdb.results import rows


class PendingItem(NamedTuple):
    key: str
    body: str
    """JSON, which the perf db does not look inside."""
    weight: float
    """The greater it is, the sooner the item should be tuned."""


class Pending:
    """A device is given as itself or by its key."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, device: Device | str, items: Iterable[PendingItem]) -> None:
        """Each takes the place of any earlier item with its key."""
        if latest := {item.key: item for item in items}:
            with self._database.write() as connection:
                subject = {"device_id": rows.ensure_device(connection, device)}
                upsert(connection, tables.pending, [subject | item._asdict() for item in latest.values()])

    def all(self, device: Device | str) -> list[PendingItem]:
        """The greatest weight first."""
        table = tables.pending
        query = sa.select(table.c.key, table.c.body, table.c.weight).where(rows.on_device(table, device))
        with self._database.read() as connection:
            return [PendingItem(*row) for row in connection.execute(query.order_by(table.c.weight.desc(), table.c.key))]

    def remove(self, device: Device | str, keys: Iterable[str]) -> None:
        table = tables.pending
        if doomed := list(keys):
            with self._database.write() as connection:
                for some in rows.in_parts(doomed):
                    connection.execute(table.delete().where(rows.on_device(table, device), table.c.key.in_(some)))
