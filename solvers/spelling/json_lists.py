"""JSON that is not one problem to a line: an array, an indented object, or what `hipfind parse --json` prints."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from hipfind.solvers.spelling.commands import PROGRAM

OPENING = re.compile(r"""\s*(?:\[\s*(?:[\[{"]|$)|\{\s*(?:$|"\w+"\s*:\s*\[\s*[{"]|"[^"-]*-[^"]*"\s*:\s*\d))""")
"""The start of such a document. The last form maps each command to its count."""
_MOST_CHARS = 2**26
_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?')
_INNER_LINE = re.compile(r"""\s*(?:[\[\]{}",\d-]|true|false|null|$)""")
_GAP = re.compile(r"[\s,]*")


def read_document(start: str, stream: IO[str]) -> str:
    """Reads on to the line that closes the brackets, or that cannot be JSON."""
    line = start if start.endswith(("\n", "\r")) else start + stream.readline(_MOST_CHARS)
    lines, depth, size = [], 0, 0
    while line:
        lines.append(line)
        marks, size = _STRING.sub("", line), size + len(line)
        depth += sum(map(marks.count, "[{")) - sum(map(marks.count, "]}"))
        line = (
            stream.readline(_MOST_CHARS - size) if depth > 0 and size < _MOST_CHARS and _INNER_LINE.match(line) else ""
        )
    return "".join(lines)


def items_of(document: str) -> list[tuple[int, str]]:
    """Each item as a line of text, with the count of lines above it. Raises ValueError or RecursionError."""
    value = json.loads(document)
    items, opening = value, r"\["
    if isinstance(value, dict) and value.keys().isdisjoint(("problem", "operation")):  # its first list, if it has one
        name, items = next((field for field in value.items() if isinstance(field[1], list)), ("", None))
        opening = rf'"{re.escape(name)}"\s*:\s*\['
    if isinstance(items, list) and not _is_one_command(items) and (array := re.search(opening, document)):
        with suppress(ValueError):  # an inner list of the same name came first
            return list(zip(_lines_above(document, array.end(), len(items)), map(_as_line, items), strict=True))
    if isinstance(value, dict) and all(isinstance(count, int) for count in value.values()):
        return [(0, json.dumps({"problem": key, "calls": count})) for key, count in value.items() if "-" in key]
    return [(0, _as_line(value))]


def _is_one_command(items: list[object]) -> bool:
    """The arguments of a process, or a command with its count."""
    return any(isinstance(item, int) or (isinstance(item, str) and item.endswith(PROGRAM)) for item in items)


def _lines_above(document: str, position: int, items: int) -> Iterator[int]:
    decoder, lines, counted_to = json.JSONDecoder(), 0, 0
    for _ in range(items):
        start = gap.end() if (gap := _GAP.match(document, position)) else position
        lines, counted_to = lines + document.count("\n", counted_to, start), start
        position = decoder.raw_decode(document, start)[1]
        yield lines


def _as_line(item: object) -> str:
    return " ".join(item.splitlines()) if isinstance(item, str) else json.dumps(item)
