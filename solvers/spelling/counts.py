"""The count of calls that people and their tools write beside a problem: before it, after it, or in a column."""

from __future__ import annotations

import csv
import re
from functools import lru_cache
from typing import NamedTuple

COUNT_NAMES = ("calls", "count", "counts", "ncalls", "num_calls", "call_count", "occurrences", "frequency", "freq")
"""What a JSON field or a table's column may be called."""
_PROBLEM_NAMES = {"problem", "command", "cmd", "driver_command", "driver_line", "network_config", "miopen_key", "key"}

_NUMBER = r"(?P<count>[1-9]\d{0,2}(?:[,_'\xa0\u202f]\d{3}){1,2}|[1-9]\d{0,8})(?:\.00?)?"
_TIMES = r"[x\N{MULTIPLICATION SIGN}*]"
_UNIT = rf"(?:{_TIMES}|calls?|times)"
_NAME = "|".join(COUNT_NAMES)

_LEADING_NUMBERS = re.compile(
    rf"""[\s|(\["]*{_TIMES}?\d(?:[\d\s.,;:|)\]>"'_]|{_UNIT}| - )*(?<=[\s,;:|)\]>\N{{MULTIPLICATION SIGN}}*])"""
)
_LEADING_COUNT = re.compile(rf"""[\s|(\["]*{_TIMES}?{_NUMBER}"?\s*(?:{_UNIT}\s*[:)\]]?)?(?:[\s,;|]|- )*""")
_NUMBERED_LINE = re.compile(r"(?=[ \d]{6}\t) +\d+\t")
"""What `cat -n` and `nl` put before a line."""
_THREAD_ID = re.compile(r"\d+ ")
"""What MIOpen may put before a logged line. The count of `uniq -c` in that place is indented."""
_NAMED_COUNT = re.compile(rf"""(?<!\w)["']?(?:{_NAME})["']?\s*[:=]\s*"?{_NUMBER}"?(?![\w.])[,;)]?""", re.I)
_TRAILING_COUNT = re.compile(
    rf"""(?:
        \s*[\t;|]\s* | (?<=["'])\s*[,:]\s* | [,:]\s+        # the end of a cell
        | \s*(?:=>?|->)\s* | \s+\(?                         # = 40, (40), or only a space
        | (?<=-[FVt][ ]\d), | (?<=[FBWa-z]),                # a comma after a value that can hold none,
        | (?<=[a-z:=]\d), | (?<=[a-z:=]\d\d), | (?<=:\d\d\d), # as a network config's last one
        | [\s\#(]+ (?: {_TIMES}\s* | (?=[\d,]+\s*{_UNIT}) ) # x40, 40x, (40 calls)
    ) "?{_NUMBER}"? \s*{_UNIT}? [\s,;|)\]]*$""",
    re.VERBOSE,
)
_TRAILING_CHARS = 40
_END_OF_PROBLEM = re.compile(
    r"""(?:\s-\S+\s+(?:\d[\dx,.]*(?:,[A-Z]+)?|[A-Za-z]\w*)|^(?!.*\.[a-z_]+$)\W*\w[\w:.+,=-]+|\})["'`]?$"""
)
"""A flag with its value, a key or a JSON object. A number after anything else is a value, or part of other text.

A network config does not end in the name of a step's option, such as `.relu`.
"""

_READ_AS_COUNT = "the number before the problem was read as its count of calls, not as a rank or a line number"
_READ_AS_LABEL = (
    "the number before the problem was read as a rank, a thread id or a line number, so the line is one call:"
    " a count is written as in `3x conv -n 1 ...`"
)
_READ_AS_LAST_COUNT = "the number after the problem was read as its count of calls"


class CountedText(NamedTuple):
    text: str
    """The line without its count."""
    calls: int = 1
    note: str | None = None
    """How a number was read that could have meant something else."""
    lead: str = ""
    """What was taken off the front. In a command that was broken in two, that is a flag's value after all."""


@lru_cache(maxsize=1024)  # a log repeats its lines
def split_count(line: str) -> CountedText:
    """A count that says what it is, as in `calls=40` or `x40`, goes before a bare number."""
    is_logged = "Command [" in line
    lead = match[0] if (match := _LEADING_NUMBERS.match(line)) else ""
    text = line[len(lead) :].strip()
    if not is_logged and '"problem"' not in text and (named := _NAMED_COUNT.search(text)):
        rest = text[: named.start()].rstrip(" \t,;#(") + text[named.end() :]
        return CountedText(rest.strip(), _value(named), lead=lead)
    last = _TRAILING_COUNT.search(text, max(len(text) - _TRAILING_CHARS, 0))
    is_other_output = is_logged and last and last[0].strip(" ").isdigit()
    if last and not is_other_output and _END_OF_PROBLEM.search(text, 0, last.start()):
        text = text[: last.start()]
    else:
        last = None
    is_label = _NUMBERED_LINE.fullmatch(lead) or (is_logged and _THREAD_ID.fullmatch(lead))
    first = None if is_label else _LEADING_COUNT.fullmatch(lead)
    for count, note in ((first, None), (last, None), (first, _READ_AS_COUNT), (last, _READ_AS_LAST_COUNT)):
        if count and (note or re.search(_UNIT, count[0])):
            return CountedText(text, _value(count), note, lead)
    is_timestamp = is_logged and len(re.findall(r"\d+", lead)) > 1
    return CountedText(text, note=_READ_AS_LABEL if lead and not is_timestamp else None, lead=lead)


def _value(match: re.Match[str]) -> int:
    return int(re.sub(r"\D", "", match["count"]))


class Table(NamedTuple):
    """Rows under a header, as a spreadsheet or a data frame saves them. Only the column of counts holds counts."""

    delimiter: str
    names: list[str]

    @classmethod
    def under(cls, header: str) -> Table | None:
        """None unless the line names a column of counts or of problems, among others."""
        if any(mark in header for mark in "{[=:"):
            return None
        for delimiter in "\t;|,":
            names = [name.strip(" \"'\r\n").lower().replace(" ", "_") for name in header.split(delimiter)]
            if len(names) > 1 and not {*COUNT_NAMES, *_PROBLEM_NAMES}.isdisjoint(names):
                return cls(delimiter, names)
        return None

    def row(self, line: str) -> tuple[list[str], str] | None:
        """The cells, and the text of the count. None for a line that does not fit the header."""
        try:
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=self.delimiter, skipinitialspace=True))]
        except csv.Error:
            return None
        if len(cells) != len(self.names):
            return None
        return cells, next((cell for name, cell in zip(self.names, cells, strict=True) if name in COUNT_NAMES), "1")


def read_count(value: object) -> int | None:
    """A count that stands alone, in a cell or a JSON field. Data frames write 12.0, and spreadsheets 1,200."""
    match = re.fullmatch(rf"{_NUMBER}|([1-9]\d{{9,14}})", str(value))
    if match is None:
        return None
    return _value(match) if match["count"] else int(match[0])
