"""Copying a perf db while it is in use."""

from __future__ import annotations

import os
import shutil
import sqlite3
import subprocess
import tempfile
from pathlib import Path

import sqlalchemy as sa

from hipfind.kernels.folders import PRIVATE_FILE_MODE
from hipfind.perfdb.db.files import copy
from hipfind.perfdb.db.location import StoreError, shown_url, sqlite_path


def back_up(url: sa.URL, target: Path) -> None:
    """Writes a consistent copy: a SQLite file, or an archive for pg_restore. It appears whole or not at all.

    The file has the perf db's mode, and the archive is private.
    """
    if target.exists():
        raise StoreError(f"{target} already exists: a backup never replaces a file")
    try:
        with tempfile.TemporaryDirectory(prefix=".hipfind-", dir=target.parent) as folder:
            part = Path(folder) / "backup"
            if path := sqlite_path(url):
                copy(path, part)
            else:
                _dump(url, part)
                part.chmod(PRIVATE_FILE_MODE)
            part.rename(target)
    except (OSError, sqlite3.Error) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise StoreError(f"cannot back up {shown_url(url)} to {target}: {cause}") from None


def _dump(url: sa.URL, target: Path) -> None:
    if not shutil.which("pg_dump"):
        raise StoreError("backing up a PostgreSQL perf db needs pg_dump: install PostgreSQL's client programs")
    # Other users can read a command line, but neither an environment nor the target's folder.
    environment = os.environ | ({"PGPASSWORD": str(url.password)} if url.password else {})
    source = shown_url(url)
    if secrets := {name: value for name, value in url.query.items() if name not in sa.make_url(source).query}:
        lines = ["[hipfind]", *(f"{name}={value}" for name, value in secrets.items())]
        (service_file := target.with_name("service")).write_text("\n".join(lines) + "\n")
        environment |= {"PGSERVICEFILE": str(service_file), "PGSERVICE": "hipfind"}
    command = ["pg_dump", "--format=custom", "--no-password", f"--file={target}", f"--dbname={source}"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise StoreError(f"pg_dump failed: {done.stderr.strip()}")
