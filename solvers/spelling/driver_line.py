"""MIOpenDriver lines, as logged or as typed, and the flag tables through which each operation reads and writes them.

The driver reads `-n 3x` as 3 and `-n abc` as 0. Here both are refused: a misread value would tune the wrong problem.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from hipfind.solvers.problem import ProblemError
from hipfind.solvers.spelling.values import read_integer, shown

T = TypeVar("T")

PROGRAM = "MIOpenDriver"
_PROGRAM = re.compile(PROGRAM + r"""(?:\.exe)?["']?:?(?:\s+|$)""")
_TAG = re.compile(r"\b(LogCmd\w+|\w+_logging_cmd|miopen[A-Z]\w+)[\]:]")
_TAG_REACH = 300
"""How far before the program's name a tag may start: room for the tag and a path."""
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_COMMENT_OR_SHELL = re.compile(r"#|\d?>|[|&;]")
_HARNESS_FLAGS = "-i --iter -V --verify -t --time -w --wall --gpubuffer_check"


@dataclass(frozen=True)
class DriverLine:
    base: str
    """The base command, such as `convfp16`. Bare flags stand for `conv`."""
    words: tuple[str, ...]
    """The flags and their values."""
    tag: str | None = None
    """The logger's tag (`LogCmdBNorm`) or the old prefix (`miopenConvolutionBackwardData`). None on a typed line."""

    @classmethod
    def read(cls, text: str) -> DriverLine:
        """Splits a line. Whatever precedes the program's name is noise, apart from the tag."""
        *noise, command = _PROGRAM.split(_COLOUR.sub("", text), maxsplit=1)
        tags = _TAG.findall(noise[0]) if noise else []
        words = [word.strip("\"'`") for word in command.split() if word != "\\"]
        if not words:
            raise ProblemError("the line holds no base command and no flags")
        base = "conv" if words[0].startswith("-") else words.pop(0)
        return cls(base, tuple(words), tags[-1] if tags else None)

    @property
    def is_find(self) -> bool:
        """Whether it was logged by a find, and so stands for no call."""
        return self.tag is not None and "Find" in self.tag

    def variant(self, bases: Mapping[str, T]) -> T:
        """What an operation's table of base commands holds for this line: its type, usually."""
        if self.base not in bases:
            raise ProblemError(f"unknown base command {shown(self.base)}: expected one of {', '.join(bases)}")
        return bases[self.base]


def without_log_prefix(text: str) -> str:
    """A line that reads the same, without the times, thread ids and progress bars that make each repeat differ."""
    start = _PROGRAM.search(text)
    if start is None:
        return text
    tags = _TAG.findall(text, max(start.start() - _TAG_REACH, 0), start.start())
    return f"[{tags[-1]}] {text[start.start() :]}" if tags else text[start.start() :]


@dataclass(frozen=True)
class Flag:
    short: str
    """The letter without its hyphen, or "" for none."""
    default: Any
    read: Callable[[str], Any] = read_integer
    """Turns the text into a value, or raises ValueError saying what was expected."""


class FlagTable:
    """One operation's flags, by long name. `ignored` lists, as typed, those that are no part of the problem."""

    def __init__(self, ignored: str = "", **flags: Flag) -> None:
        self._flags = flags
        self._defaults = {name: flag.default for name, flag in flags.items()}
        self._names: dict[str, str | None] = dict.fromkeys(f"{_HARNESS_FLAGS} {ignored}".split())
        self._names |= {f"-{flag.short}": name for name, flag in flags.items() if flag.short}
        self._names |= {f"--{name}": name for name in flags}

    def read(self, line: DriverLine) -> dict[str, Any]:
        """Every flag's value, by long name."""
        return self._defaults | self.given(line)

    def given(self, line: DriverLine) -> dict[str, Any]:
        """The values that the line itself sets. The last repeat wins, as in the driver."""
        values = {}
        words = iter(line.words)
        for word in words:
            if word not in self._names:
                if _COMMENT_OR_SHELL.match(word):
                    break
                raise ProblemError(self._unknown(word, line.base))
            name, text = self._names[word], next(words, None)
            if text in self._names or (text is None and name):
                raise ProblemError(f"{word} has no value")
            if name and text is not None:
                try:
                    values[name] = self._flags[name].read(text)
                except ValueError as error:
                    raise ProblemError(f"{word} ({name}): {error}") from None
        return values

    def _unknown(self, word: str, base: str) -> str:
        if not word.startswith("-"):
            return f"expected a flag but found {shown(word)}"
        if word.partition("=")[0] in self._names or word[:2] in self._names:
            return f"unknown flag {shown(word)}: a space must separate a flag from its value"
        return f"{base} has no flag {shown(word)}"

    def write(self, base: str, **values: object) -> str:
        """A line that sets these flags in this order, leaving out None. Punctuation flags get their long names."""
        words = [PROGRAM, base]
        for name, value in values.items():
            if value is not None:
                short = self._flags[name].short
                words += [f"-{short}" if short.isalpha() else f"--{name}", str(value)]
        return " ".join(words)
