"""Locks by name among all who share a perf db, so that they do not all measure the same problem at once."""

from __future__ import annotations

import fcntl
import hashlib
import os
import struct
from contextlib import suppress

import sqlalchemy as sa

from hipfind.perfdb.db.database import Database
from hipfind.perfdb.db.location import StoreError

_RANGE = struct.Struct("hhqqi4x")
"""Linux's `struct flock`: the kind of lock, where its start is counted from, its start, its length and a process."""


class Claims:
    """A claim ends with its process. It only saves work, so where locking fails, every claim succeeds.

    Beside a SQLite perf db, a claim locks one byte of an empty file. On PostgreSQL it is an advisory lock. It serves
    one thread at a time.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._file: int | None = None
        self._connection: sa.Connection | None = None

    def take(self, name: str) -> bool:
        """False if someone else holds it. It does not wait."""
        return self._set(name, hold=True)

    def give_back(self, name: str) -> None:
        self._set(name, hold=False)

    def close(self) -> None:
        """Gives all back."""
        file, connection, self._file, self._connection = self._file, self._connection, None, None
        if file is not None:
            os.close(file)
        if connection is not None:
            connection.invalidate()  # returning it to the pool would keep its locks
            connection.close()

    def _set(self, name: str, hold: bool) -> bool:
        number = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
        try:
            return self._lock_byte(number, hold) if self._database.path else self._lock_advisory(number, hold)
        except (OSError, StoreError, sa.exc.SQLAlchemyError):
            with suppress(OSError, StoreError):
                self.close()
            return True

    def _lock_byte(self, offset: int, hold: bool) -> bool:
        if self._file is None:
            self._file = os.open(f"{self._database.path}-claims", os.O_RDWR | os.O_CREAT, 0o666)
        kind = fcntl.F_WRLCK if hold else fcntl.F_UNLCK
        try:
            fcntl.fcntl(self._file, fcntl.F_OFD_SETLK, _RANGE.pack(kind, os.SEEK_SET, offset, 1, 0))
        except BlockingIOError:
            return False
        return True

    def _lock_advisory(self, number: int, hold: bool) -> bool:
        if self._connection is None:
            self._connection = self._database.engine.connect().execution_options(isolation_level="AUTOCOMMIT")
        function = sa.func.pg_try_advisory_lock if hold else sa.func.pg_advisory_unlock
        return bool(self._connection.scalar(sa.select(function(sa.cast(number, sa.BigInteger)))))
