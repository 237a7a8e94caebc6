"""Where a perf db is: a SQLite file's path, or the URL of a SQLite or PostgreSQL database."""

from __future__ import annotations

import os
import re
from pathlib import Path

import sqlalchemy as sa

from hipfind.kernels import folders
from hipfind.kernels.errors import HipfindError
from hipfind.kernels.redaction import without_secrets
from hipfind.perfdb.db.files import move
from hipfind.perfdb.db.peeking import default_places

_MISTYPED_URL = re.compile(r"^\s*postgres(ql)?(\+\w+)?(:|//)|(^|\s)password\s*=", re.IGNORECASE)
_HOW_TO_WRITE = "write postgresql://USER:PASSWORD@HOST/NAME, with %40 for an @ in the password, or a path"


class StoreError(HipfindError):
    """The perf db cannot be opened, read or written."""


class BundleError(StoreError):
    """A write to a bundle, which is read-only."""


def default_perf_db() -> Path:
    """A job's perf db where none is named. One that is still in the cache folder is moved there first."""
    path, former = default_places()
    try:
        folders.make_private_folder(path.parent)
        if folders.others_can_write(path.parent.stat()):
            raise StoreError(
                f"other users can write to {path.parent}: make it private, or name a perf db in HIPFIND_DB"
            )
    except OSError as error:
        raise StoreError(f"cannot make {path.parent} ({error.strerror}): name a perf db in HIPFIND_DB") from None
    return path if path.exists() else move(former, path)


def resolved_location(location: str | os.PathLike[str]) -> str:
    """A PostgreSQL URL as it is, secrets included, or else an absolute path."""
    return str(sqlite_path(database_url(location)) or os.fspath(location))


def database_url(location: str | os.PathLike[str]) -> sa.URL:
    text = os.fspath(location)
    if "://" in text:
        try:
            url = sa.make_url(text)
        except (sa.exc.ArgumentError, ValueError):
            raise StoreError(f"the perf db's URL cannot be read: {_HOW_TO_WRITE}") from None
        if url.get_backend_name() != "sqlite" and "@" in f"{url.host}{url.database}":  # errors would quote these
            raise StoreError(f"the perf db's URL cannot be read: {_HOW_TO_WRITE}")
        if url.get_backend_name() in ("postgresql", "postgres"):
            if isinstance(password := url.query.get("password"), str):  # libraries hide it only in its usual place
                url = url.difference_update_query(["password"]).set(username=url.username or "", password=password)
            return url.set(drivername="postgresql+psycopg")
        if url.get_backend_name() != "sqlite":
            raise StoreError(f"a perf db is on SQLite or PostgreSQL, not {url.get_backend_name()}")
        text = url.database or ""
    elif _MISTYPED_URL.search(text):  # it would become a file with the password in its name
        raise StoreError(f"the perf db's URL cannot be read: {_HOW_TO_WRITE}")
    if text in ("", ":memory:"):
        raise StoreError("a SQLite perf db must be a file: name one with --db")
    return sa.URL.create("sqlite", database=str(folders.resolved(text)))


def sqlite_path(url: sa.URL) -> Path | None:
    return Path(url.database) if url.drivername == "sqlite" and url.database else None


def shown_url(url: sa.URL) -> str:
    """For messages: it holds no password."""
    plain = sa.URL.create("postgresql", url.username or None, None, url.host, url.port, url.database, url.query)
    return str(sqlite_path(url) or without_secrets(plain.render_as_string()))
