"""Workloads: the problems in any text, with their call counts.

The text may be an MIOpen log with all its noise, a list of driver lines or network configs, a table or JSON. It is
read as a stream, and memory grows only with the number of distinct problems.
"""

from __future__ import annotations

import io
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import IO, Any, Literal, NamedTuple

from hipfind.solvers.operations import OtherOperationError
from hipfind.solvers.parse import notes_on, parse_problems
from hipfind.solvers.problem import Problem, ProblemError
from hipfind.solvers.spelling.compressed import decompressed
from hipfind.solvers.spelling.counts import COUNT_NAMES, read_count
from hipfind.solvers.spelling.driver_line import DriverLine
from hipfind.solvers.spelling.lines import lines_of
from hipfind.solvers.spelling.values import MAX_ELEMENTS, shown

MAX_PROBLEMS = 50_000
MAX_LISTED = 1000
"""Skipped lines of each kind that are listed. The rest are only counted."""

SkipKind = Literal["unreadable", "other_operation", "noise"]


class TooManyProblemsError(ProblemError):
    """A workload holds more distinct problems than the limit."""


@dataclass
class Entry:
    problem: Problem
    calls: int
    line: int
    """Where the problem first appears, counting from 1."""


class Skipped(NamedTuple):
    line: int
    kind: SkipKind
    """Only `unreadable` is a fault: `noise` is text that does not look like a problem at all."""
    reason: str
    text: str
    """The start of the line."""


@dataclass
class Workload:
    entries: list[Entry] = field(default_factory=list)
    """The distinct problems, in order of appearance."""
    skipped: list[Skipped] = field(default_factory=list)
    skipped_counts: Counter[SkipKind] = field(default_factory=Counter)
    notes: dict[str, int] = field(default_factory=dict)
    """What a user should know about how lines were read, each with the first line that it concerns."""

    def listed_notes(self) -> list[dict[str, Any]]:
        return [{"line": line, "note": note} for note, line in self.notes.items()]

    def why_empty(self) -> str:
        """What to tell the user of a workload without entries."""
        faults = sorted(self.skipped, key=lambda skip: skip.kind == "noise")
        cause = f"line {faults[0].line}: {faults[0].reason}" if faults else "it has only blank lines and comments"
        return f"the workload holds no problem that hipfind can read ({cause})"

    def _skip(self, line: int, kind: SkipKind, reason: str, text: str) -> None:
        self.skipped_counts[kind] += 1
        if self.skipped_counts[kind] <= MAX_LISTED:
            self.skipped.append(Skipped(line, kind, reason, text[:200]))


class _ParsedLine(NamedTuple):
    problems: list[Problem]
    calls: int = 1
    line: int | None = None
    notes: Sequence[str] = ()


def read_workload(
    source: str | IO[bytes], max_problems: int = MAX_PROBLEMS, limit_bytes: int | None = None
) -> Workload:
    """Reads text, or a binary file of UTF-8, plain or compressed, which is left open.

    No line makes it raise, but too many problems do, and so does compressed data that is damaged or that expands past
    `limit_bytes`.
    """
    if isinstance(source, str):
        return _read(io.StringIO(source, newline=""), max_problems)
    with io.TextIOWrapper(decompressed(source, limit_bytes), encoding="utf-8", errors="replace", newline="") as stream:
        return _read(stream, max_problems)


def _read(stream: IO[str], max_problems: int) -> Workload:
    workload = Workload()
    entries: dict[str, Entry] = {}
    read_once = lru_cache(maxsize=4096)(_read_line)  # a log repeats a few hundred lines, over and over
    for line in lines_of(stream):
        if line.form == "noise":
            reason = "it holds NUL characters: save the file as UTF-8" if "\0" in line.text else "it names no problem"
            workload._skip(line.number, "noise", reason, line.text)
            continue
        reading = read_once(line.text, line.form, line.repeats)
        if isinstance(reading, ProblemError):
            other = isinstance(reading, OtherOperationError)
            workload._skip(line.number, "other_operation" if other else "unreadable", str(reading), line.text)
            continue
        for note in filter(None, (*reading.notes, line.note)):
            workload.notes.setdefault(note, line.number)
        for problem in reading.problems:
            key = problem.network_config
            if key not in entries:
                if len(entries) == max_problems:
                    raise TooManyProblemsError(
                        f"at line {line.number} the workload passes the limit of {max_problems} distinct problems"
                    )
                entries[key] = Entry(problem, 0, reading.line or line.number)
            entries[key].calls += reading.calls
    for entry in entries.values():
        entry.calls = min(max(entry.calls, 1), MAX_ELEMENTS)  # one that was only ever logged by a find still counts
    workload.entries = list(entries.values())
    return workload


def _read_line(text: str, form: str, repeats: int | str) -> _ParsedLine | ProblemError:
    try:
        calls = _count("its count", repeats)
        if form == "json":
            return _read_json(text, calls)
        problems = parse_problems(text)
        is_find = form == "driver" and DriverLine.read(text).is_find
        return _ParsedLine(problems, calls=0 if is_find else calls, notes=notes_on(text))
    except ProblemError as error:
        return type(error)(str(error))  # without the traceback, which would keep every frame alive


def _read_json(text: str, repeats: int) -> _ParsedLine:
    """A problem's JSON spelling, or `{"problem": any spelling}`. Either may have `calls`."""
    try:
        row = json.loads(text.removesuffix(","))
    except (ValueError, RecursionError) as error:
        raise ProblemError(f"it is not valid JSON: {error}") from None
    if not isinstance(row, dict):
        raise ProblemError("a comma follows the end of the JSON")
    counts = [_count(name, row.pop(name)) for name in COUNT_NAMES if name in row]
    calls, line = repeats * next(iter(counts), 1), row.pop("line", None)
    spelling = row.get("problem", row)
    problems = parse_problems(spelling)
    return _ParsedLine(problems, calls, None if line is None else _count("line", line), notes_on(spelling))


def _count(name: str, value: object) -> int:
    if (count := read_count(value)) is None or count > MAX_ELEMENTS:
        raise ProblemError(f"{name} must be a whole number from 1 to 2^48, not {shown(value)}")
    return count
