"""What importing any kind of file shares: unpacking it, its numbered lines, and the report."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from hipfind.kernels.errors import HipfindError
from hipfind.solvers.spelling.compressed import decompressed, is_compressed

MAX_LISTED = 100
_BAD_LINES_BEFORE_ANY_RECORD = 10_000
_MARK_BYTES = 8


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
    notes: list[str] = field(default_factory=list)
    """What to know about how it was filed, such as that it replaced an earlier state."""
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
    """The file, or if it is compressed its copy at `plain`, so that damage shows before anything is stored."""
    with path.open("rb") as file:
        if not is_compressed(file.read(_MARK_BYTES)):
            return path
        file.seek(0)
        with plain.open("wb") as out:
            shutil.copyfileobj(decompressed(file, limit_bytes), out)
    return plain


def numbered_lines(path: Path, max_chars: int) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, cut at `max_chars`."""
    with path.open(encoding="utf-8", errors="replace") as file:
        number, starts_line = 0, True
        while piece := file.readline(max_chars):
            number += starts_line
            if starts_line and (line := piece.lstrip("\ufeff")).strip():
                yield number, line
            starts_line = piece.endswith("\n")
