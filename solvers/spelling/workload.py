"""Workloads: the problems in any text, with their call counts.

The text may be an MIOpen log with all its noise, a list of driver lines or network configs, or JSON Lines. It is read
as a stream, and memory grows only with the number of distinct problems.
"""

from __future__ import annotations

import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import IO, Literal, NamedTuple

from hipfind.solvers.operations import BASE_COMMAND_STARTS, OPERATIONS, OtherOperationError
from hipfind.solvers.parse import MAX_TEXT_CHARS, notes_on, parse_problems
from hipfind.solvers.problem import Problem, ProblemError
from hipfind.solvers.spelling.commands import PROGRAM, TAG_REACH, commands_in
from hipfind.solvers.spelling.compressed import decompressed
from hipfind.solvers.spelling.driver_line import DriverLine
from hipfind.solvers.spelling.values import MAX_ELEMENTS, shown

MAX_PROBLEMS = 50_000
MAX_LISTED = 1000
"""Skipped lines of each kind that are listed. The rest are only counted."""

_COMMAND_CHARS = 2048
"""Room for any command. A very long line is read in pieces, which overlap by this much."""

SkipKind = Literal["unreadable", "other_operation", "noise"]

_FLAG = r"(?:-[^\s\d-]|--[a-z]\w+)(?!\S)"
_FLAGS = re.compile(rf"(?<!\S){_FLAG}")
_ENDS_IN_FLAG = re.compile(rf"\s{_FLAG}$")
_TYPED_LINE = re.compile(rf"""["'`]?(?:(?:{"|".join(BASE_COMMAND_STARTS)})\w*\s+-|{_FLAG}\s+\S)""")
_KEY = re.compile(rf"(?:{'|'.join(OPERATIONS)})-\S+$|\d+-\d+-\d+-\S+x\S+-[FBW]\S*$")
_JSON = re.compile(r'(?:\[\s*)?\{.*"(?:operation|problem)"')
_SHARED_LOG = re.compile(r"#\d+ \d+\.\d+ ")
"""How `docker build` starts each line of output, which is no comment."""
_WHOLE = re.compile(r"([0-9]{1,15})(?:\.0)?")
_UNIQ_COUNT = re.compile(r"(?= [ \d]{5}\d \S) +(\d+) ")
"""What `uniq -c` puts before a line. A thread id in that place is never indented."""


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

    def why_empty(self) -> str:
        """What to tell the user of a workload without entries."""
        faults = sorted(self.skipped, key=lambda skip: skip.kind == "noise")
        cause = f"line {faults[0].line}: {faults[0].reason}" if faults else "it has only blank lines and comments"
        return f"the workload holds no problem that hipfind can read ({cause})"

    def _skip(self, line: int, kind: SkipKind, reason: str, text: str) -> None:
        self.skipped_counts[kind] += 1
        if self.skipped_counts[kind] <= MAX_LISTED:
            self.skipped.append(Skipped(line, kind, reason, text[:200]))


class _Line(NamedTuple):
    number: int
    text: str
    form: Literal["driver", "key", "json", "noise"]
    repeats: int = 1


class _WorkloadReader(NamedTuple):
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
    for line in _rejoined(_lines(stream)):
        if line.form == "noise":
            reason = "it holds NUL characters: save the file as UTF-8" if "\0" in line.text else "it names no problem"
            workload._skip(line.number, "noise", reason, line.text)
            continue
        reading = read_once(line.text, line.form)
        if isinstance(reading, ProblemError):
            other = isinstance(reading, OtherOperationError)
            workload._skip(line.number, "other_operation" if other else "unreadable", str(reading), line.text)
            continue
        for note in reading.notes:
            workload.notes.setdefault(note, line.number)
        for problem in reading.problems:
            key = problem.network_config
            if key not in entries:
                if len(entries) == max_problems:
                    raise TooManyProblemsError(
                        f"at line {line.number} the workload passes the limit of {max_problems} distinct problems"
                    )
                entries[key] = Entry(problem, 0, reading.line or line.number)
            entries[key].calls += reading.calls * line.repeats
    for entry in entries.values():
        entry.calls = min(max(entry.calls, 1), MAX_ELEMENTS)  # one that was only ever logged by a find still counts
    workload.entries = list(entries.values())
    return workload


def _read_line(text: str, form: str) -> _WorkloadReader | ProblemError:
    try:
        if form == "json":
            return _read_json(text)
        problems = parse_problems(text)
        is_find = form == "driver" and DriverLine.read(text).is_find
        return _WorkloadReader(problems, calls=0 if is_find else 1, notes=notes_on(text))
    except ProblemError as error:
        return type(error)(str(error))  # without the traceback, which would keep every frame alive


def _read_json(text: str) -> _WorkloadReader:
    """A problem's JSON spelling, or `{"problem": any spelling}`. Either may have `calls`."""
    try:
        row = json.loads(text.removesuffix(","))
    except (ValueError, RecursionError) as error:
        raise ProblemError(f"the line is not valid JSON: {error}") from None
    if isinstance(row, list):
        raise ProblemError("the line is a JSON array: put each problem on a line of its own")
    calls, line = _count("calls", row.pop("calls", 1)), row.pop("line", None)
    spelling = row.get("problem", row)
    problems = parse_problems(spelling)
    return _WorkloadReader(problems, calls, None if line is None else _count("line", line), notes_on(spelling))


def _count(name: str, value: object) -> int:
    """Data frames write whole numbers as 12.0, and shell scripts as "12"."""
    if not (match := _WHOLE.fullmatch(str(value))) or not 1 <= int(match[1]) <= MAX_ELEMENTS:
        raise ProblemError(f"{name} must be a whole number from 1 to 2^48, not {shown(value)}")
    return int(match[1])


def _lines(stream: IO[str]) -> Iterator[_Line]:
    """Every line that is neither blank nor a comment. One that holds several commands comes once for each."""
    number, unfinished, done = 1, "", 0
    while (piece := stream.readline(MAX_TEXT_CHARS - len(unfinished))) or unfinished:
        whole = unfinished + piece
        if len(whole) == MAX_TEXT_CHARS and whole[-1] not in "\r\n":
            yield from _commands(number, whole, range(done, MAX_TEXT_CHARS - _COMMAND_CHARS))
            unfinished, done = whole[-_COMMAND_CHARS - TAG_REACH :], TAG_REACH
            continue
        lines = _classified(number, whole.lstrip("\ufeff"), done)
        unfinished, done = "", 0
        yield from lines
        # A progress bar redraws itself after a lone CR, and no editor or grep counts those as lines.
        if piece.endswith("\n") or (lines and lines[0].form != "noise"):
            number += 1


def _commands(number: int, text: str, starts: range, repeats: int = 1) -> list[_Line]:
    """Those that start within a range of the text."""
    return [_Line(number, str(it).rstrip(), "driver", repeats) for it in commands_in(text) if it.start in starts]


def _classified(number: int, raw: str, done: int) -> list[_Line]:
    """`done` counts the characters that were read with the previous piece of a very long line."""
    if done:
        return _commands(number, raw, range(done, len(raw))) or [_Line(number, raw[done:].strip(), "noise")]
    count = _UNIQ_COUNT.match(raw)
    text, repeats = (raw[count.end() :].strip(), int(count[1])) if count else (raw.strip(), 1)
    if not text or (text.startswith(("#", "//")) and not _SHARED_LOG.match(text)):
        return []
    if _JSON.match(text) and (PROGRAM not in text or '"problem"' in text):
        return [_Line(number, text, "json", repeats)]
    if (PROGRAM in text or "$" in text) and (commands := _commands(number, text, range(len(text)), repeats)):
        return commands
    if _TYPED_LINE.match(text):
        return [_Line(number, text, "driver", repeats)]
    if _KEY.match(key := text.strip("\"',")):
        return [_Line(number, key, "key", repeats)]
    return [_Line(number, text, "noise")]


def _rejoined(lines: Iterator[_Line]) -> Iterator[_Line]:
    """Mends driver lines that were broken in two. Each half would read as a problem, with defaults for the rest."""
    held, last_number = None, 0
    for line in lines:
        adjacent, last_number = line.number == last_number + 1, line.number
        if held and held.form == "driver" and adjacent and _continues(held.text, line.text):
            held = held._replace(text=held.text.removesuffix("\\") + " " + line.text)
            continue
        if held:
            yield held
        held = line
    if held:
        yield held


def _continues(first: str, second: str) -> bool:
    """Bare flags are a problem of their own only if they set again something that the line before has set."""
    if PROGRAM in second or len(first) > MAX_TEXT_CHARS:
        return False
    if first.endswith("\\"):
        return True
    lacks_value = _ENDS_IN_FLAG.search(first[-40:]) and (len(words := second.split()) == 1 or _FLAGS.match(words[1]))
    if not (lacks_value or _FLAGS.match(second)):
        return False
    return set(_FLAGS.findall(first)).isdisjoint(_FLAGS.findall(second))
