"""What a perf db's file holds, at a glance. It needs only the standard library, so a job can ask without delay."""

from __future__ import annotations

import os
import socket
import sqlite3
from contextlib import closing
from enum import Enum, auto
from pathlib import Path

from hipfind.kernels import folders

BUNDLE_MARK = 0x68666264
"""SQLite's `application_id` of a bundle."""


class Contents(Enum):
    MISSING = auto()
    NOTHING = auto()
    RESULTS = auto()
    BUNDLE = auto()
    ELSEWHERE = auto()
    """It is not a file on this machine."""


def default_places() -> tuple[Path, Path]:
    """Where a job's perf db is if none is named, and where one may still be from the time when it was a cache."""
    # One for each host, since a home folder is often on a network file system, where SQLite's locks are not safe.
    name = f"perf-{socket.gethostname()}.db"
    return folders.data_folder() / name, folders.cache_folder() / name


def is_bundle(path: Path) -> bool:
    """It asks SQLite, since closing the file in any other way would drop this process's locks on it."""
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1&mode=ro", uri=True)) as connection:
            return bool(connection.execute("PRAGMA application_id").fetchone()[0] == BUNDLE_MARK)
    except sqlite3.Error:  # opening it properly will name the cause
        return False


def contents_of(location: str | None) -> Contents:
    """`location` is an absolute path or a URL. Without one, it is a job's default perf db."""
    if location and not Path(location).is_absolute():
        return Contents.ELSEWHERE
    if (path := _existing(location)) is None:
        return Contents.MISSING
    if is_bundle(path):
        return Contents.BUNDLE
    has_rows = (_first_row(path, f"SELECT 1 FROM {table} LIMIT 1") for table in ("trials", "families"))
    return Contents.RESULTS if any(has_rows) else Contents.NOTHING


def count_of_results(location: str | None) -> object:
    """Something that changes when trials or families are added."""
    path = _existing(location)
    return path and [_first_row(path, f"SELECT count(*) FROM {table}") for table in ("trials", "families")]


def summary_of_results(location: str | None, operation: str) -> object:
    """Something that changes when a find of that operation ends. None if there is none, or no such file."""
    path = _existing(location)
    query = "SELECT count(*), sum(time_us) FROM results WHERE effort IS NOT NULL AND operation = ?"
    row = path and _first_row(path, query, operation)
    return None if row == (0, None) else row


def _existing(location: str | None) -> Path | None:
    return next(filter(os.path.exists, [Path(location).absolute()] if location else default_places()), None)


def _first_row(path: Path, query: str, *values: str) -> object:
    mode = "ro&immutable=1" if is_bundle(path) else "rw"  # a reader that may not write leaves the log's files behind
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode={mode}", uri=True, timeout=0.1)) as connection:
            return connection.execute(query, values).fetchone()
    except sqlite3.Error:  # opening it properly will name the cause
        return None
