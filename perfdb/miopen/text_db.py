"""Reading MIOpen's text databases, one record a line."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from hipfind.perfdb.miopen.items import (
    FindItem,
    fastest,
    names_an_algorithm,
    read_find_items,
    read_perf_items,
    write_find_items,
    write_perf_items,
)
from hipfind.perfdb.miopen.names import Kind
from hipfind.perfdb.transfer.reading import BadLine, numbered_lines
from hipfind.solvers.conv.miopen_key import PERF_KEY, FindKey
from hipfind.solvers.problem import ProblemError

MAX_LINE_CHARS = 2**16
_LINES_TO_TELL_THE_KIND = 100
_END_OF_KEY = re.compile(r"[0-9][-x][FBW](?:_\w{1,90})?=")
_CELL_BORDER = re.compile('"[,;]|[,;]"')


class FindRecord(NamedTuple):
    key: str
    entries: str
    fields: FindKey
    winner: FindItem | None


class PerfRecord(NamedTuple):
    key: str
    entries: str
    perf_key: str


def read_text_db(path: Path, kind: Kind) -> Iterator[FindRecord | PerfRecord | BadLine]:
    """As in MIOpen, a line's good items count even beside bad ones, and a repeated key keeps its first line."""
    first_lines: dict[str, int] = {}
    for number, line in numbered_lines(path, MAX_LINE_CHARS):
        record, fault = _record(line, kind)
        if record and (first := first_lines.setdefault(record.key, number)) != number:
            record, fault = None, f"its key is already on line {first}"
        if fault:
            yield BadLine(number, fault + ("; the line's other items were kept" if record else ""))
        if record:
            yield record


def kind_of(path: Path) -> Kind:
    """For a file whose name does not tell."""
    lines = islice(numbered_lines(path, MAX_LINE_CHARS), _LINES_TO_TELL_THE_KIND)
    return "find" if any(names_an_algorithm(line) for _, line in lines) else "perf"


def _record(line: str, kind: Kind) -> tuple[FindRecord | PerfRecord | None, str | None]:
    if len(line) >= MAX_LINE_CHARS:
        return None, f"it passes the limit of {MAX_LINE_CHARS} characters"
    key, equals, entries = line.replace("\xa0", " ").strip().strip('"').partition("=")
    if "\0" in key:
        return None, "it holds NUL characters: save the file as UTF-8"
    if not equals or not entries.strip("; "):
        return None, "expected KEY=ITEM;ITEM..."
    if '"' in entries and _CELL_BORDER.search(entries):
        return None, "a spreadsheet has split it into quoted cells: use the file that MIOpen wrote"
    if "=" in entries and _END_OF_KEY.search(entries):
        return None, "several records have run together on it, as after `curl -d`: each needs its own line"
    key = key.rstrip()
    try:
        if kind == "find":
            fields, (items, fault) = FindKey.read(key), read_find_items(entries)
            kept = write_find_items(items) if fault else entries
            return FindRecord(key, kept, fields, fastest(items)) if items else None, fault
        perf_key = key if PERF_KEY.fullmatch(key) else FindKey.read(key).perf_key
    except ProblemError as error:
        return None, str(error)
    params, fault = read_perf_items(entries)
    return PerfRecord(key, write_perf_items(params), perf_key) if params else None, fault
