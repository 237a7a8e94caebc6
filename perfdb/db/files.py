"""Copying and moving the file of a SQLite perf db that others may be using, and the modes of files made from it."""

from __future__ import annotations

import logging
import os
import sqlite3
import stat
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from hipfind.kernels.folders import is_ours, others_can_write

_MOVE_WAIT_S = 60.0
_SQLITE_SUFFIXES = ("", "-wal", "-shm")
_SIDE_SUFFIXES = ("-claims", "-queue", "-queue-wal", "-queue-shm")

_log = logging.getLogger(__name__)


def copy(path: Path, target: Path) -> None:
    """A consistent copy that holds what is still in the write-ahead log, and has the perf db's mode."""
    with closing(_connect(path)) as source, closing(sqlite3.connect(target)) as copied:
        source.backup(copied)
    keep_mode(path, target)


def keep_mode(perf_db: Path, made: Path) -> None:
    """Gives a file the perf db's mode and group, and lets its owner write. Under another group, that gets nothing."""
    status = perf_db.stat()
    mode = stat.S_IMODE(status.st_mode) & 0o666 | stat.S_IWUSR
    if made.stat().st_gid != status.st_gid:
        try:
            os.chown(made, -1, status.st_gid)
        except OSError:
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3  # no more than everyone gets
    made.chmod(mode)


def create_beside(perf_db: Path, suffix: str) -> Path:
    """An empty file with the perf db's mode, unless there is one already."""
    path = Path(f"{perf_db}{suffix}")
    with suppress(FileExistsError):
        path.touch(mode=0o600, exist_ok=False)
        keep_mode(perf_db, path)
    return path


def move(path: Path, target: Path) -> Path:
    """Moves a perf db, if there is one, and gives the path to use from now on. Processes may do so all at once."""
    if not os.path.isfile(path):  # noqa: PTH113 (Path's raises for a folder that cannot be read)
        return target
    from filelock import FileLock

    try:
        with FileLock(f"{target}-moving", timeout=_MOVE_WAIT_S):
            if not target.exists():
                _move(path, target)
    except (OSError, sqlite3.OperationalError) as error:
        _log.warning("the perf db %s cannot be moved to %s yet: %s", path, target, error)
        return target if target.exists() else path
    except sqlite3.DatabaseError as error:
        _log.warning("the perf db %s is damaged, and was left where it is: %s", path, error)
    return target


def _move(path: Path, target: Path) -> None:
    files = [Path(f"{path}{suffix}") for suffix in _SQLITE_SUFFIXES]
    if any(others_can_write(status) or not is_ours(status) for status in map(Path.stat, filter(Path.exists, files))):
        _log.warning("the perf db %s is no longer used, since another user could have put code into it", path)
        return
    with tempfile.TemporaryDirectory(prefix=".hipfind-", dir=target.parent) as folder:
        copy(path, Path(folder, "copy"))
        Path(folder, "copy").replace(target)
    _log.warning("moved the perf db %s to %s", path, target)
    # SQLite refuses this while another process has the file open. That one then keeps its file.
    with suppress(OSError, sqlite3.Error):
        with closing(_connect(path, timeout_s=0)) as connection:
            connection.execute("PRAGMA journal_mode = DELETE")
        for suffix in (*_SQLITE_SUFFIXES, *_SIDE_SUFFIXES):
            Path(f"{path}{suffix}").unlink(missing_ok=True)


def _connect(path: Path, timeout_s: float = 5.0) -> sqlite3.Connection:
    """It never creates the file."""
    return sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True, timeout=timeout_s)
