"""Where hipfind keeps a user's files, and whether anyone else could have written them. They hold native code."""

from __future__ import annotations

import os
import stat
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs

PRIVATE_FOLDER_MODE, PRIVATE_FILE_MODE = 0o700, 0o600


def cache_folder() -> Path:
    """HIPFIND_CACHE_DIR, or else `hipfind` in the user's cache folder. It may not exist yet."""
    if named := os.environ.get("HIPFIND_CACHE_DIR"):
        return resolved(named)
    return _in_home("cache", platformdirs.user_cache_path)


def data_folder() -> Path:
    """`hipfind` in the user's data folder. It may not exist yet."""
    return _in_home("data", platformdirs.user_data_path)


def resolved(path: str | os.PathLike[str]) -> Path:
    """The path in a form that a later change of the working folder does not affect."""
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (Path's raises where there is no home folder)


def make_private_folder(folder: Path) -> None:
    """Creates it and its missing parents for this user alone, whatever the umask. One that exists is left as it is."""
    if not folder.is_dir():
        if folder.parent != folder:
            make_private_folder(folder.parent)
        folder.mkdir(mode=PRIVATE_FOLDER_MODE, exist_ok=True)


def is_ours(status: os.stat_result) -> bool:
    """Whether this user owns the file or folder."""
    return sys.platform == "win32" or status.st_uid == os.geteuid()


def others_can_write(status: os.stat_result) -> bool:
    """Root does not count. Windows has no such modes, and keeps a user's folders private by itself."""
    if sys.platform == "win32":
        return False
    return not (is_ours(status) or status.st_uid == 0) or bool(status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


def _in_home(kind: str, usual_place: Callable[..., Path]) -> Path:
    """A user with no home folder to write in, as in many containers, gets a folder in the temporary one."""
    with suppress(OSError, RuntimeError):
        folder = usual_place("hipfind", appauthor=False)
        if folder.is_absolute() and _is_usable(folder):
            return folder
    user = "" if sys.platform == "win32" else f"-{os.geteuid()}"
    try:
        return Path(tempfile.gettempdir(), f"hipfind-{kind}{user}")
    except FileNotFoundError:  # nothing at all can be written, which whoever writes will report
        return Path(os.sep, f"hipfind-{kind}{user}")


def _is_usable(folder: Path) -> bool:
    nearest = next(each for each in (folder, *folder.parents) if each.exists())
    return nearest.is_dir() and (nearest == folder or os.access(nearest, os.W_OK))
