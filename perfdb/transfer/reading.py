"""What importing any kind of file shares: unpacking it, its numbered lines, and the report."""

from __future__ import annotations

import bz2
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from hipfind.kernels.errors import HipfindError

MAX_LISTED = 100
_BAD_LINES_BEFORE_ANY_RECORD = 10_000
_CHUNK_BYTES = 2**20
_MAX_EXPANSION = 1000
"""MIOpen's databases expand about twenty times. Reaching the limit on size would take a small file many seconds."""
_ANY_EXPANSION_BYTES = 2**26
_OTHER_ARCHIVES = {b"\x1f\x8b": "a gzip", b"PK\3\4": "a zip", b"\xfd7zXZ": "an xz"}


class TooLargeError(HipfindError):
    """A file passes a limit once it is decompressed."""


@dataclass(frozen=True)
class BadLine:
    line: int
    """Counting from 1. In a SQLite file, the row's id."""
    reason: str


@dataclass
class ImportReport:
    name: str
    kind: str
    """find or perf for one of MIOpen's databases, results for hipfind's own JSON Lines."""
    origin: str | None = None
    miopen_version: str | None = None
    devices: list[str] = field(default_factory=list)
    records: int = 0
    unchanged: bool = True
    """Whether all of it was there already."""
    skipped: int = 0
    bad_lines: list[BadLine] = field(default_factory=list)
    """The first hundred of those skipped."""

    def skip(self, line: int, reason: str) -> None:
        """Raises once it is clear that the file is of some other kind."""
        self.skipped += 1
        if self.skipped <= MAX_LISTED:
            self.bad_lines.append(BadLine(line, reason))
        if self.skipped == _BAD_LINES_BEFORE_ANY_RECORD:
            self.require_records()

    def require_records(self) -> None:
        if self.skipped and not self.records:
            first = self.bad_lines[0]
            raise HipfindError(f"it holds no record that hipfind can read (line {first.line}: {first.reason})")


def unpacked(path: Path, plain: Path, limit_bytes: int) -> Path:
    """The file, or if bzip2 compressed it its copy at `plain`, so that damage shows before anything is stored."""
    with path.open("rb") as file:
        start = file.read(8)
    for mark, name in _OTHER_ARCHIVES.items():
        if start.startswith(mark):
            raise HipfindError(f"it is {name} file, and only bzip2 is read: unpack it first")
    if not start.startswith(b"BZh"):
        return path
    plausible_bytes = max(path.stat().st_size * _MAX_EXPANSION, _ANY_EXPANSION_BYTES)
    with bz2.open(path) as packed, plain.open("wb") as out:
        while chunk := _read_packed(packed):
            if out.write(chunk) and out.tell() > limit_bytes:
                raise TooLargeError(f"once decompressed it passes the limit of {limit_bytes} bytes (max_upload_bytes)")
            if out.tell() > plausible_bytes:
                raise TooLargeError(f"once decompressed it passes the limit of {_MAX_EXPANSION} times its own size")
    return plain


def _read_packed(packed: bz2.BZ2File) -> bytes:
    try:
        return packed.read(_CHUNK_BYTES)
    except (OSError, EOFError) as error:
        raise HipfindError(f"its bzip2 data is damaged or cut short ({error})") from None


def numbered_lines(path: Path, max_chars: int) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, cut at `max_chars`."""
    with path.open(encoding="utf-8", errors="replace") as file:
        number, starts_line = 0, True
        while piece := file.readline(max_chars):
            number += starts_line
            if starts_line and (line := piece.lstrip("\ufeff")).strip():
                yield number, line
            starts_line = piece.endswith("\n")
