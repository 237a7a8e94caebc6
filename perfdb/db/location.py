"""Where a perf db is: a SQLite file's path, or the URL of a SQLite or PostgreSQL database."""

from __future__ import annotations

from pathlib import Path

import sqlalchemy as sa

from hipfind.kernels.errors import HipfindError


class StoreError(HipfindError):
    """The perf db cannot be opened, read or written."""


class BundleError(StoreError):
    """A write to a bundle, which is read-only."""


def database_url(location: str | Path) -> sa.URL:
    text = str(location)
    if "://" in text:
        try:
            url = sa.make_url(text)
        except (sa.exc.ArgumentError, ValueError):
            raise StoreError("the perf db's URL cannot be read: write postgresql://USER@HOST/NAME, or a path") from None
        if url.get_backend_name() in ("postgresql", "postgres"):
            return url.set(drivername="postgresql+psycopg")
        if url.get_backend_name() != "sqlite":
            raise StoreError(f"a perf db is on SQLite or PostgreSQL, not {url.get_backend_name()}")
        text = url.database or ""
    if text in ("", ":memory:"):
        raise StoreError("a SQLite perf db must be a file: name one with --db")
    return sa.URL.create("sqlite", database=str(Path(text).expanduser().absolute()))


def sqlite_path(url: sa.URL) -> Path | None:
    return Path(url.database) if url.drivername == "sqlite" and url.database else None


def shown_url(url: sa.URL) -> str:
    """For messages: it holds no password."""
    return str(sqlite_path(url) or url.set(drivername="postgresql").difference_update_query(["password"]))
