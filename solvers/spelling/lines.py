"""Splitting a workload's text into lines that each spell problems in one form, or are noise."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from typing import IO, Literal, NamedTuple

from hipfind.solvers.operations import BASE_COMMAND_STARTS, OPERATIONS
from hipfind.solvers.parse import MAX_TEXT_CHARS
from hipfind.solvers.spelling import json_lists
from hipfind.solvers.spelling.commands import PROGRAM, TAG_REACH, commands_in
from hipfind.solvers.spelling.counts import Table, split_count

_COMMAND_CHARS = 2048
"""Room for any command. A very long line is read in pieces, which overlap by this much."""
_LAST_HEADER_LINE = 50

_FLAG = r"(?:-[^\s\d-]|--[a-z]\w+)(?!\S)"
_FLAGS = re.compile(rf"(?<!\S){_FLAG}")
_ENDS_IN_FLAG = re.compile(rf"\s{_FLAG}$")
_TYPED_LINE = re.compile(rf"""["'`]?(?:(?:{"|".join(BASE_COMMAND_STARTS)})\w*\s+-|{_FLAG}\s+\S)""")
_KEY = re.compile(rf"(?:{'|'.join(OPERATIONS)})-\S+$|\d+-\d+-\d+-\S+x\S+-[FBW]\S*$")
_JSON = re.compile(r'\{.*"(?:operation|problem)"')
_SHARED_LOG = re.compile(r"#\d+ \d+\.\d+ ")
"""How `docker build` starts each line of output, which is no comment."""
_WRAPPING = "\"'`,;|[]() \t"


class Line(NamedTuple):
    number: int
    text: str
    form: Literal["driver", "key", "json", "noise"]
    repeats: int | str = 1
    """As text, it is a table's cell that has not been checked."""
    note: str | None = None
    lead: str = ""
    """This and `note` are those of a `CountedText`."""


def lines_of(stream: IO[str]) -> Iterator[Line]:
    """Every line that is neither blank nor a comment. One that holds several commands comes once for each."""
    return _rejoined(_lines(stream))


def _lines(stream: IO[str], number: int = 1, with_documents: bool = True) -> Iterator[Line]:
    unfinished, done, table = "", 0, None
    while (piece := stream.readline(MAX_TEXT_CHARS - len(unfinished))) or unfinished:
        whole = (unfinished + piece).lstrip("\ufeff")
        if with_documents and not unfinished and json_lists.OPENING.match(whole):
            document = json_lists.read_document(whole, stream)
            yield from _document_lines(number, document)
            number += document.count("\n")
            continue
        if len(unfinished + piece) == MAX_TEXT_CHARS and piece[-1] not in "\r\n":
            yield from _commands(number, whole, range(done, len(whole) - _COMMAND_CHARS))
            unfinished, done = whole[-_COMMAND_CHARS - TAG_REACH :], TAG_REACH
            continue
        if done:  # the last piece of a very long line
            lines = _commands(number, whole, range(done, len(whole))) or [Line(number, whole[done:].strip(), "noise")]
        else:
            lines = (table and _row_lines(number, whole, table)) or _counted_lines(number, whole)
            if number <= _LAST_HEADER_LINE and lines and lines[0].form == "noise" and (headed := Table.under(whole)):
                table, lines = headed, []
        unfinished, done = "", 0
        yield from lines
        # A progress bar redraws itself after a lone CR, and no editor or grep counts those as lines.
        if piece.endswith("\n") or (lines and lines[0].form != "noise"):
            number += 1


def _document_lines(number: int, document: str) -> Iterator[Line]:
    try:
        items = json_lists.items_of(document)
    except (ValueError, RecursionError):
        # A list with a fault can be read line by line, unless its objects, and so their counts, span several lines.
        if re.search(r'^\s*"(?:problem|operation)"', document, re.MULTILINE) or _JSON.search(document.splitlines()[0]):
            yield Line(number, document, "json")
        else:
            yield from _lines(io.StringIO(document, newline=""), number, with_documents=False)
        return
    for lines_above, text in items:
        yield from _counted_lines(number + lines_above, text)


def _row_lines(number: int, raw: str, table: Table) -> list[Line]:
    """Those of the first cell that spells a problem."""
    cells, count = (not _is_comment(raw) and table.row(raw)) or ([], "")
    found = (_classified(number, cell.strip("`")) for cell in cells)
    return [line._replace(repeats=count) for line in next(filter(None, found), [])]


def _counted_lines(number: int, raw: str) -> list[Line]:
    if _is_comment(raw):
        return []
    if _is_json(raw.strip()):
        return [Line(number, raw.strip(), "json")]
    if "-" not in raw and "{" not in raw and PROGRAM not in raw:  # it spares most of a log's noise all that follows
        return [Line(number, raw.strip(), "noise")]
    text, calls, note, lead = split_count(raw)
    if lead and _is_comment(text):
        return []
    lines = [line._replace(repeats=calls, note=note, lead=lead) for line in _classified(number, text)]
    return lines or [Line(number, raw.strip(), "noise")]


def _is_comment(raw: str) -> bool:
    text = raw.strip()
    return not text or (text.startswith(("#", "//")) and not _SHARED_LOG.match(text))


def _is_json(text: str) -> bool:
    return _JSON.match(text) is not None and (PROGRAM not in text or '"problem"' in text)


def _classified(number: int, text: str) -> list[Line]:
    """Empty for noise."""
    if _is_json(text):
        return [Line(number, text, "json")]
    if (PROGRAM in text or "$" in text) and (commands := _commands(number, text, range(len(text)))):
        return commands
    if _TYPED_LINE.match(typed := text.lstrip("|[( \t")):
        return [Line(number, typed, "driver")]
    if _KEY.match(key := text.strip(_WRAPPING)):
        return [Line(number, key, "key")]
    return []


def _commands(number: int, text: str, starts: range) -> list[Line]:
    """Those that start within a range of the text."""
    return [Line(number, str(it).rstrip(), "driver") for it in commands_in(text) if it.start in starts]


def _rejoined(lines: Iterator[Line]) -> Iterator[Line]:
    """Mends driver lines that were broken in two. Each half would read as a problem, with defaults for the rest."""
    held, last_number = None, 0
    for line in lines:
        adjacent, last_number = line.number == last_number + 1, line.number
        if held and held.form == "driver" and adjacent and _continues(held.text, line.lead + line.text):
            held = held._replace(text=held.text.removesuffix("\\") + " " + line.lead + line.text)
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
