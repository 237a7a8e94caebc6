"""Which workers are alive, by their heartbeats."""

from __future__ import annotations

import time
from dataclasses import asdict
from typing import NamedTuple

import sqlalchemy as sa

from hipfind.kernels.device import Device
from hipfind.perfdb.db.database import Database, upsert
from hipfind.perfdb.jobs.tables import workers
from hipfind.perfdb.results.rows import read_device

DEAD_AFTER_S = 10.0


class Worker(NamedTuple):
    id: str
    host: str
    device: Device
    started_at: float
    seen_at: float = 0.0


class Roster:
    def __init__(self, database: Database) -> None:
        self._database = database

    def beat(self, worker: Worker, *, leaving: bool = False) -> None:
        """One that is leaving counts as dead at once, so that others take over whatever it still holds."""
        with self._database.write() as connection:
            row = worker._asdict() | {"device": asdict(worker.device), "seen_at": 0.0 if leaving else _now(connection)}
            upsert(connection, workers, [row])

    def read(self) -> tuple[list[Worker], list[str]]:
        """The living, oldest first, and the ids of the dead."""
        with self._database.read() as connection:
            since = _now(connection) - DEAD_AFTER_S
            rows = connection.execute(workers.select().order_by(workers.c.started_at)).all()
        living = [Worker(*row)._replace(device=read_device(row.device)) for row in rows if row.seen_at >= since]
        return living, [row.id for row in rows if row.seen_at < since]

    def forget(self, worker_ids: list[str]) -> None:
        """One that was only slow comes back with its next beat."""
        with self._database.write() as connection:
            connection.execute(workers.delete().where(workers.c.id.in_(worker_ids)))


def _now(connection: sa.Connection) -> float:
    """The database's clock, since the hosts of a fleet need not agree on the time."""
    if connection.dialect.name == "sqlite":
        return time.time()
    return float(connection.exec_driver_sql("SELECT extract(epoch FROM clock_timestamp())").scalar_one())
