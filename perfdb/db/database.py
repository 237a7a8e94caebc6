"""Opening a perf db on SQLite or PostgreSQL, bringing it to this release's format, and its transactions."""

from __future__ import annotations

import logging
import os
import sqlite3
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain, count
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import sqlalchemy as sa
from sqlalchemy.dialects import sqlite
from sqlalchemy.engine import ExceptionContext

from hipfind import migrations
from hipfind.kernels.errors import HipfindError
from hipfind.perfdb.db.backup import back_up
from hipfind.perfdb.db.location import BundleError, StoreError, database_url, shown_url, sqlite_path
from hipfind.perfdb.db.peeking import is_bundle
from hipfind.perfdb.db.schema import metadata
from hipfind.perfdb.db.tables import clock

if TYPE_CHECKING:
    from sqlalchemy.dialects import postgresql

_BUSY_TIMEOUT_S = 60.0
_CHECK_ON_OPEN_BYTES = 64 * 2**20
"""A larger file would take too long to scan at every start. Damage in it is reported by the read that meets it."""
_MIGRATION_LOCK = 0x68697066  # any number will do for PostgreSQL's advisory lock, if all releases use the same

_log = logging.getLogger(__name__)


class Database:
    """An open perf db. Any number of threads and processes can share one. Failures raise StoreError."""

    def __init__(self, location: str | Path, *, create: bool = True, upgrade: bool = True) -> None:
        """`location` is a SQLite file's path or a URL. A database that is refused is left as it was.

        Without `upgrade` nothing is written, and the database may have an earlier format or none. A bundle is always
        opened read-only, and one of an earlier format is upgraded in memory.
        """
        self.url = database_url(location)
        self.path = sqlite_path(self.url)
        self.name = shown_url(self.url)
        self._write_lock = threading.Lock()  # SQLite would make the threads poll for their turn
        self.writes = 0
        """How many transactions this object has committed."""
        self.read_only = self.path is not None and is_bundle(self.path)
        if self.path:
            _check_file(self.path, create, writes=upgrade and not self.read_only)
        self.is_new = False
        """Whether this object created it."""
        self._in_memory: sqlite3.Connection | None = None
        self.engine = self._create_engine()
        try:
            self.format_found = self._inspect()
            if upgrade and not self.read_only:
                self._upgrade()
            elif upgrade and self.path and self.format_found != migrations.REVISIONS[-1]:
                self._upgrade_in_memory(self.path)
        except BaseException:
            self.close()
            raise

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        """A consistent snapshot. It neither waits for a writer nor delays one."""
        with self.engine.connect() as connection:
            if self.path:
                connection.exec_driver_sql("BEGIN")
            else:
                connection.execution_options(isolation_level="REPEATABLE READ")
            yield connection

    @contextmanager
    def write(self) -> Iterator[sa.Connection]:
        """A transaction. Writers take turns on both kinds of database, so keep it short, and never nest it."""
        self.require_writable()
        with self._write_lock:
            with self.engine.begin() as connection:
                if self.path:
                    connection.exec_driver_sql("BEGIN IMMEDIATE")
                else:  # a writer that is suspended must not keep the others waiting without end
                    connection.exec_driver_sql(f"SET LOCAL idle_in_transaction_session_timeout = '{_BUSY_TIMEOUT_S}s'")
                advance = clock.update().values(tick=clock.c.tick + 1).returning(clock.c.tick)
                connection.info["tick"] = connection.execute(advance).scalar_one()
                yield connection
            self.writes += 1

    def require_writable(self) -> None:
        if self.read_only:
            raise BundleError(f"{self.name} is a bundle, which is read-only: name another perf db with --db")

    def close(self) -> None:
        self.engine.dispose()
        if self._in_memory:
            self._in_memory.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _create_engine(self, **options: Any) -> sa.Engine:
        options |= {"pool_size": 8, "max_overflow": 40}
        if self.path:
            options["connect_args"] = {"timeout": _BUSY_TIMEOUT_S, "isolation_level": None}
        else:
            options |= {"pool_pre_ping": True, "connect_args": {"connect_timeout": 10}}
        engine = sa.create_engine(self.url, **options)
        if self.path:
            sa.event.listen(engine, "connect", _configure_sqlite)
        sa.event.listen(engine, "handle_error", self._explain)
        return engine

    def _explain(self, context: ExceptionContext) -> HipfindError | None:
        """Replaces a failure of the database itself, as against a mistake in a statement, by a message for users."""
        error = context.original_exception
        if context.is_pre_ping or type(context.sqlalchemy_exception) not in (
            sa.exc.DatabaseError,
            sa.exc.OperationalError,
            sa.exc.InternalError,  # PostgreSQL has ended a session that fell silent
        ):
            return None
        match getattr(error, "sqlite_errorcode", 0) & 0xFF:
            case sqlite3.SQLITE_CORRUPT | sqlite3.SQLITE_NOTADB:
                return self._damaged(str(error))
            case sqlite3.SQLITE_BUSY:
                return StoreError(
                    f"cannot use the perf db {self.name}: another process, perhaps a suspended one, keeps it locked"
                )
            case sqlite3.SQLITE_FULL | sqlite3.SQLITE_IOERR:
                return StoreError(
                    f"cannot write the perf db {self.name} ({error}): its disk is full or failing."
                    " What was stored before is intact"
                )
        return StoreError(f"cannot use the perf db {self.name}: {' '.join(str(error).split())}")

    def _damaged(self, how: str) -> StoreError:
        return StoreError(
            f"{self.name} is corrupt or is not a perf db ({how}). It was left as it is:"
            " restore a backup, or name another file with --db"
        )

    def _inspect(self) -> str | None:
        """The stored format version, or None for an empty database. It only reads."""
        with self.read() as connection:
            if self.path and self.path.stat().st_size <= _CHECK_ON_OPEN_BYTES:
                report = connection.exec_driver_sql("PRAGMA quick_check(1)").scalar_one()
                if report != "ok":
                    raise self._damaged(" ".join(report.split()))
            return self._format(connection)

    def _format(self, connection: sa.Connection) -> str | None:
        names = sa.inspect(connection).get_table_names()
        if not names:
            return None
        if not {"alembic_version", clock.name} <= set(names):
            raise StoreError(
                f"{self.name} is not a hipfind perf db: it holds other tables ({', '.join(sorted(names)[:4])})."
                " It was left as it is. To read one of MIOpen's databases, use `hipfind import`"
            )
        found = connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()
        if found not in migrations.REVISIONS:
            raise StoreError(
                f"{self.name} has format version {found}, from a newer hipfind: this one reads up to"
                f" {migrations.REVISIONS[-1]}. It was left as it is: upgrade hipfind, or name another database"
            )
        return str(found)

    def _upgrade(self) -> None:
        if self.path:
            self._enter_wal_mode()
        if self.format_found == migrations.REVISIONS[-1]:
            return
        with self.engine.begin() as connection:
            lock = "BEGIN IMMEDIATE" if self.path else f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})"
            connection.exec_driver_sql(lock)
            found = self._format(connection)  # another process may have got there first
            if found is not None and found != migrations.REVISIONS[-1]:
                copy = self._backup_path(found)
                back_up(self.url, copy)
                _log.warning("upgrading %s from format %s; it was first backed up to %s", self.name, found, copy)
                migrations.upgrade(connection)
            elif found is None:
                _create_tables(connection)
        self.is_new = found is None

    def _backup_path(self, format_found: str) -> Path:
        """An upgrade that was killed may have left a backup within this very second."""
        stem = self.path or Path(f"hipfind-{self.url.database}").absolute()
        now = time.strftime("%Y%m%dT%H%M%S")
        times = chain([now], (f"{now}-{number}" for number in count(2)))
        paths = (Path(f"{stem}.format-{format_found}.{each}.backup") for each in times)
        return next(path for path in paths if not path.exists())

    def _upgrade_in_memory(self, path: Path) -> None:
        """From here on, connections go to a copy. It lives as long as one connection to it stays open."""
        uri = f"file:hipfind-{uuid.uuid4().hex}?mode=memory&cache=shared"
        connect = partial(sqlite3.connect, uri, uri=True, isolation_level=None, check_same_thread=False)
        self._in_memory = connect()
        with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1&mode=ro", uri=True)) as bundle:
            bundle.backup(self._in_memory)
        self.engine.dispose()
        self.engine = self._create_engine(creator=connect)
        with self.engine.begin() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            migrations.upgrade(connection)

    def _enter_wal_mode(self) -> None:
        """SQLite does not wait for other connections when it changes the journal mode, so this does."""
        deadline = time.monotonic() + _BUSY_TIMEOUT_S
        with self.engine.connect() as connection:
            while True:
                try:
                    connection.exec_driver_sql("PRAGMA journal_mode = WAL")
                    return
                except StoreError as error:
                    busy = getattr(error.__cause__, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
                    if not busy or time.monotonic() > deadline:
                        raise
                time.sleep(0.02)


def tick(connection: sa.Connection) -> int:
    """The number of the `Database.write` transaction that the connection is in."""
    return int(connection.info["tick"])


def insert(connection: sa.Connection, table: sa.Table) -> sqlite.Insert | postgresql.Insert:
    """An INSERT that has `on_conflict_do_nothing` and `on_conflict_do_update`."""
    if connection.dialect.name == "sqlite":
        return sqlite.insert(table)
    from sqlalchemy.dialects import postgresql  # slow to import

    return postgresql.insert(table)


def upsert(connection: sa.Connection, table: sa.Table, rows: list[dict[str, Any]], key: Sequence[str] = ()) -> None:
    """Inserts rows, each in the place of any with the same `key` columns, by default the primary key."""
    if rows:
        statement, key = insert(connection, table), key or table.primary_key.columns.keys()
        values = {name: statement.excluded[name] for name in rows[0] if name not in key}
        connection.execute(statement.on_conflict_do_update(index_elements=key, set_=values), rows)


def write_plain_rows(
    connection: sa.Connection, table: sa.Table, rows: Sequence[dict[str, Any]], replace: bool = True
) -> None:
    """An upsert of plain values that goes straight to the driver, since SQLAlchemy's work per row would double it."""
    if not rows:
        return
    statement = insert(connection, table)
    if replace:
        renewed = {name: statement.excluded[name] for name in rows[0] if not table.c[name].primary_key}
        statement = statement.on_conflict_do_update(index_elements=table.primary_key, set_=renewed)
    else:
        statement = statement.on_conflict_do_nothing()
    compiled = statement.inline().compile(dialect=connection.dialect, column_keys=list(rows[0]))
    order = compiled.positiontup
    connection.exec_driver_sql(str(compiled), list(map(itemgetter(*order), rows)) if order else list(rows))


def _create_tables(connection: sa.Connection) -> None:
    """What all the migrations would make, in a tenth of the time."""
    metadata.create_all(connection, checkfirst=False)
    connection.execute(clock.insert().values(id=1, tick=0, reset_tick=0))
    connection.exec_driver_sql("CREATE TABLE alembic_version (version_num VARCHAR(32) NOT NULL PRIMARY KEY)")
    connection.execute(sa.text("INSERT INTO alembic_version VALUES (:format)"), {"format": migrations.REVISIONS[-1]})


def _check_file(path: Path, create: bool, writes: bool) -> None:
    try:
        if path.is_dir():
            raise StoreError(f"{path} is a folder: name a file for the perf db, such as {path / 'hipfind.db'}")
        if not path.exists():
            if not create:
                raise StoreError(f"there is no perf db at {path}: name one with --db")
            if path.suffix == ".bundle":
                raise StoreError(f"there is no bundle at {path}: `hipfind bundle` makes one")
            path.parent.mkdir(parents=True, exist_ok=True)
        # The mode bits are consulted too, because root may write anything.
        for part in filter(Path.exists, (path, path.parent) if writes else ()):
            if not (os.access(part, os.W_OK) and part.stat().st_mode & 0o222):
                raise StoreError(f"{part} is read-only, and hipfind must write there: make it writable, or copy it")
    except OSError as error:
        raise StoreError(f"cannot open the perf db {path}: {error.strerror}") from None


def _configure_sqlite(connection: sqlite3.Connection, _: object) -> None:
    # Damage that makes a text invalid is then found by the digests, like any other.
    connection.text_factory = partial(str, encoding="utf-8", errors="replace")
    # With a write-ahead log, NORMAL loses nothing when a process dies, and only the last commits when power fails.
    connection.executescript(
        "PRAGMA foreign_keys = ON; PRAGMA synchronous = NORMAL; PRAGMA cache_size = -16384;"
        " PRAGMA journal_size_limit = 67108864"
    )
