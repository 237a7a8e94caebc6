"""The files that a user means by some paths, and where each came from."""

from __future__ import annotations

import secrets
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from hipfind.kernels.errors import HipfindError
from hipfind.perfdb.miopen.names import FileName, is_database_name

_RESULTS_MARK = b'"hipfind-results"'


class Source(NamedTuple):
    path: Path
    origin: str | None
    """None for a pipe, whose next content may be another machine's."""


def sources(paths: Sequence[Path], origin: str | None = None) -> list[Source]:
    """A folder stands for the databases in and below it. Each folder is an origin, as each is one machine's."""
    return [source for path in paths for source in _sources(path, origin)]


def shared_upload(paths: Sequence[Path], found: Sequence[Source]) -> str | None:
    """What joins pipes, or files from several folders, that one command names. Namesakes are several machines'."""
    names = [FileName.read(path.name) for path in paths if path.is_file()]
    origins = {source.origin for source in found}
    is_apart = len(paths) > 1 and (None in origins or len(origins) > 1)
    is_one_machine = len(set(names)) == len(names) and not any(path.is_dir() for path in paths)
    return secrets.token_hex(4) if is_apart and is_one_machine else None


def files_for_device(paths: Sequence[Path]) -> list[Path]:
    """Those that --device is meant for: the files whose names tell no device, or all if there are none such."""
    told = {path: FileName.read(path.name).device for path in paths if ".jsonl" not in path.suffixes}
    if nameless := [path for path, device in told.items() if not device]:
        return nameless
    if len(named := sorted(set(filter(None, told.values())))) > 1:
        raise HipfindError(f"--device would mix the files of {', '.join(named)}: name one device's files")
    return list(paths)


def _sources(path: Path, origin: str | None) -> Iterator[Source]:
    if not path.is_dir():
        yield Source(path, origin or (_place(path.parent) if path.is_file() and str(path) != "-" else None))
        return
    files = sorted(filter(_is_database, path.rglob("*")))
    if not files:
        raise HipfindError(f"{path} holds no file that is named like MIOpen's databases, such as gfx942130.HIP.fdb.txt")
    for file in files:
        yield Source(file, "/".join((origin, *file.relative_to(path).parts[:-1])) if origin else _place(file.parent))


def _place(folder: Path) -> str:
    return f"{socket.gethostname()}:{folder.resolve()}"


def _is_database(path: Path) -> bool:
    if path.suffix == ".jsonl" and path.is_file():  # it may as well be a workload
        with path.open("rb") as file:
            return _RESULTS_MARK in file.read(200)
    return is_database_name(path.name) and path.is_file()
