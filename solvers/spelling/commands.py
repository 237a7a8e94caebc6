"""Finding MIOpenDriver commands in other text: a log, a script, a launcher's arguments, a JSON string or a CSV cell."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

PROGRAM = "MIOpenDriver"
VARIABLE = re.compile(r"(?<!-)(?<!-\\)\$[{(\w@*]|^%\w+%")
"""A shell's variable or substitution. The flag `-$` is none."""

_PROGRAM = re.compile(PROGRAM + r"""(?:\.exe)?(?:\\*["'])?[:,]?(?:\s+|$|(?=\\*["']))""")
_PROGRAM_IN_VARIABLE = re.compile(r"""\$\{?\w+\}?"?\s+(?=[A-Za-z]\w+\s+-\S+\s)""")
_PATH_OF_NEXT_PROGRAM = re.compile(r"[.~]{0,2}/\S{0,300}$")
_TAG = re.compile(r"\b(LogCmd\w+|\w+_logging_cmd|miopen[A-Z]\w+)[\]:]")
TAG_REACH = 300
"""How far before the program's name a tag may start: room for the tag and a path."""
_COLOUR = re.compile(r"(?:\x1b|\\u001[bB]|\\x1b|\\033)\[[0-9;]*[A-Za-z]")
_LIST_SEPARATOR = re.compile(r"""\\*["'],\s*\\*["']""")
_LIST_START = re.compile(rf"""\\*["']\w+{_LIST_SEPARATOR.pattern}-""")
_WORD = re.compile(
    r"""(?:\s|\\t|\\(?=\s))+(?:
        \\*(?P<quote>["'])(?P<quoted>[^\s"'\\]*)\\*(?P=quote)
        | -\\?(?P<punctuation>[!@\#$%^&_~])(?=\s)
        | (?P<bare>[^\s"'`;|&<>\\\#][^\s"'`;|&<>\\]*)
    )""",
    re.VERBOSE,
)
_CLOSED_BRACKET = re.compile(r"([^()\[\]{}]*)[)\]}]")


class Command(NamedTuple):
    start: int
    """Where the program's name stands in the text."""
    tag: str | None
    """The logger's tag (`LogCmdBNorm`) or the old prefix (`miopenConvolutionBackwardData`). None if it was typed."""
    arguments: str
    """All that follows the program's name, up to the next command. `words_of` tells where it really ends."""

    def __str__(self) -> str:
        """A line that reads the same, without the times, thread ids and progress bars that make each repeat differ."""
        return f"[{self.tag}] {PROGRAM} {self.arguments}" if self.tag else f"{PROGRAM} {self.arguments}"


def commands_in(text: str) -> Iterator[Command]:
    """Every command in a line. Processes that share a log can put several on one."""
    programs = list((_PROGRAM if PROGRAM in text else _PROGRAM_IN_VARIABLE).finditer(text))
    previous = 0
    for index, program in enumerate(programs, 1):
        tags = _TAG.findall(text, max(program.start() - TAG_REACH, previous), program.start())
        if index < len(programs):
            arguments = _PATH_OF_NEXT_PROGRAM.sub("", text[program.end() : programs[index].start()])
        else:
            arguments = text[program.end() :]
        yield Command(program.start(), tags[-1] if tags else None, arguments)
        previous = program.end()


def words_of(arguments: str) -> list[str]:
    """The words of a command, unquoted. They end at a comment, at a shell's operator, or where a wrapper closes."""
    if _LIST_START.match(arguments):  # the arguments of subprocess.run, or of a container
        arguments = _LIST_SEPARATOR.sub(" ", arguments).lstrip("\\\"'")
    text = " " + _COLOUR.sub("", arguments)
    words: list[str] = []
    end = 0
    while match := _WORD.match(text, end):
        word = f"-{match['punctuation']}" if match["punctuation"] else match["bare"] or match["quoted"]
        end = match.end()
        if closed := _CLOSED_BRACKET.match(word):
            return [*words, closed[1]] if closed[1] else words
        words.append(word)
    is_redirection = text.startswith(">", end) and len(words) > 1 and not words[-2].startswith("-")
    return words[:-1] if is_redirection and words[-1] in ("1", "2") else words
