"""Locks by name among all who share a perf db, so that they do not all measure the same problem at once."""

from __future__ import annotations

import hashlib
import threading
from contextlib import suppress
from pathlib import Path

import sqlalchemy as sa

from hipfind.kernels import locks
from hipfind.perfdb.db.database import Database
from hipfind.perfdb.db.location import StoreError

_DATABASE_ERRORS = (StoreError, sa.exc.SQLAlchemyError)


def open_claims(database: Database) -> FileClaims | PostgresClaims:
    """A claim ends when its process dies or is suspended. It only saves work, so where locking fails, it succeeds.

    `take` does not wait, and gives False if someone else holds the claim. The result serves one thread at a time.
    """
    return FileClaims(database.path) if database.path else PostgresClaims(database)


class FileClaims:
    """Each claim is an empty file beside a SQLite perf db, for as long as it is held."""

    def __init__(self, perf_db: Path) -> None:
        self._perf_db = perf_db
        self._held: dict[str, locks.HeldLock] = {}

    def take(self, name: str) -> bool:
        with suppress(OSError):
            if name not in self._held:
                if not (lock := locks.try_lock(Path(f"{self._perf_db}-claim-{_number(name):x}"))):
                    return False
                self._held[name] = lock
        return True

    def give_back(self, name: str) -> None:
        if lock := self._held.pop(name, None):
            with suppress(OSError):
                lock.release()
                lock.path.unlink()

    def close(self) -> None:
        for name in list(self._held):
            self.give_back(name)


class PostgresClaims:
    """Each claim is an advisory lock. The session stays in a transaction, so the server ends it if it falls silent."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._using = threading.Lock()
        self._connection: sa.Connection | None = None
        self._held: set[str] = set()

    def take(self, name: str) -> bool:
        if name not in self._held:
            self._held.add(name)  # before it is taken, since a session that holds nothing is closed
            if self._select(sa.func.pg_try_advisory_lock(_key(name))) is False:
                self._held.discard(name)
        return name in self._held

    def give_back(self, name: str) -> None:
        self._held.discard(name)
        if self._connection:
            self._select(sa.func.pg_advisory_unlock(_key(name)))

    def close(self) -> None:
        self._held.clear()
        with self._using:
            self._disconnect()

    def _select(self, value: sa.ColumnElement[bool]) -> bool | None:
        """None if the server cannot be reached."""
        with self._using:
            try:
                if self._connection is None:
                    self._connection = self._database.engine.connect()
                    limit_ms = int(1000 * locks.SILENCE_LIMIT_S)
                    self._connection.exec_driver_sql(f"SET LOCAL idle_in_transaction_session_timeout = {limit_ms}")
                    locks.heartbeats.start(self._beat)
                return bool(self._connection.scalar(sa.select(value)))
            except _DATABASE_ERRORS:
                self._disconnect()
                return None

    def _beat(self) -> None:
        with self._using:
            try:
                if self._connection and self._held:
                    self._connection.scalar(sa.select(sa.true()))
                else:
                    self._disconnect()
            except _DATABASE_ERRORS:
                self._disconnect()

    def _disconnect(self) -> None:
        locks.heartbeats.stop(self._beat)
        connection, self._connection = self._connection, None
        if connection is not None:
            with suppress(*_DATABASE_ERRORS):
                connection.invalidate()  # returning it to the pool would keep its locks
                connection.close()


def _number(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])


def _key(name: str) -> sa.ColumnElement[int]:
    return sa.cast(_number(name), sa.BigInteger)
