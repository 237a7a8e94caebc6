"""MIOpenDriver lines, as logged or as typed, and the flag tables through which each operation reads and writes them.

The driver reads `-n 3x` as 3 and `-n abc` as 0. Here both are refused: a misread value would tune the wrong problem.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from hipfind.solvers.problem import ProblemError
from hipfind.solvers.spelling.commands import PROGRAM, VARIABLE, commands_in, words_of
from hipfind.solvers.spelling.values import read_integer, shown

T = TypeVar("T")

_HARNESS_FLAGS = (
    "-i --iter -V --verify -t --time -w --wall -~ --gpubuffer_check -& --tuning_policy -J -Q --use_hip_graph"
)
"""How the driver runs and checks a problem. An operation's own flags take these letters over."""
_DAMAGED_FLAG = re.compile(r"[-\u2010-\u2015\u2212]+\w.*|[A-Za-z]|[0-9][0-9x,]*")
"""A flag that has lost its hyphen or been given a dash, or a value that has lost its flag."""
_MAX_VALUE_CHARS = 100


@dataclass(frozen=True)
class DriverLine:
    base: str
    """The base command, such as `convfp16`. Bare flags stand for `conv`."""
    words: tuple[str, ...]
    """The flags and their values, and perhaps some of the text that follows them."""
    tag: str | None = None
    """The logger's tag (`LogCmdBNorm`) or the old prefix (`miopenConvolutionBackwardData`). None on a typed line."""
    names_program: bool = False
    """Only then may the command stand in other text."""

    @classmethod
    def read(cls, text: str) -> DriverLine:
        """The first command in the text."""
        return cls.read_all(text)[0]

    @classmethod
    def read_all(cls, text: str) -> list[DriverLine]:
        """Every command in the text. Text that does not name the program is taken as the arguments of one."""
        lines = [cls._split(command.arguments, command.tag, True) for command in commands_in(text)]
        return lines or [cls._split(text.lstrip().lstrip("\"'`"), None, False)]

    @classmethod
    def _split(cls, arguments: str, tag: str | None, names_program: bool) -> DriverLine:
        words = words_of(arguments)
        if not words:
            raise ProblemError("the line holds no base command and no flags")
        _refuse_variable(words[0])
        base = "conv" if words[0].startswith("-") else words.pop(0)
        return cls(base, tuple(words), tag, names_program)

    @property
    def is_find(self) -> bool:
        """Whether it was logged by a find, and so stands for no call."""
        return self.tag is not None and "Find" in self.tag

    def variant(self, bases: Mapping[str, T]) -> T:
        """What an operation's table of base commands holds for this line: its type, usually."""
        if self.base not in bases:
            raise ProblemError(f"unknown base command {shown(self.base)}: expected one of {', '.join(bases)}")
        return bases[self.base]


@dataclass(frozen=True)
class Flag:
    short: str
    """The letter without its hyphen, or "" for none. Where releases differ it lists each, the one to write first."""
    default: Any
    read: Callable[[str], Any] = read_integer
    """Turns the text into a value, or raises ValueError saying what was expected."""


class FlagTable:
    """One operation's flags, by long name.

    `ignored` lists, as typed, the flags that are no part of the problem. `logged` lists those that MIOpen's logger
    always writes, by which a line that was cut off is known. `-F|-t` stands for either of two.
    """

    def __init__(self, ignored: str = "", logged: str = "", **flags: Flag) -> None:
        self._flags = flags
        self._defaults = {name: flag.default for name, flag in flags.items()}
        self._names: dict[str, str | None] = dict.fromkeys(f"{_HARNESS_FLAGS} {ignored}".split())
        self._names |= {f"-{letter}": name for name, flag in flags.items() for letter in flag.short}
        self._names |= {f"--{name}": name for name in flags}
        self._logged = [either.split("|") for either in logged.split()]

    def read(self, line: DriverLine) -> dict[str, Any]:
        """Every flag's value, by long name."""
        return self._defaults | self.given(line)

    def given(self, line: DriverLine) -> dict[str, Any]:
        """The values that the line itself sets. The last repeat wins, as in the driver."""
        pairs = self._pairs(line)
        if line.tag:
            self._require_whole({self._names[word] or word for word, _ in pairs})
        values = {}
        for number, (word, text) in enumerate(pairs, 1):
            if name := self._names[word]:
                try:
                    values[name] = self._flags[name].read(text)
                except ValueError as error:
                    _refuse_variable(text)
                    shorter = _value_before_text(self._flags[name], text, line) if number == len(pairs) else []
                    if not shorter:
                        raise ProblemError(f"{word} ({name}): {error}") from None
                    values[name] = shorter[0]
        return values

    def _pairs(self, line: DriverLine) -> list[tuple[str, str]]:
        """Each flag with the text of its value, up to where other text starts."""
        pairs: list[tuple[str, str]] = []
        for index in range(0, len(line.words), 2):
            word, *rest = line.words[index:]
            if word not in self._names:
                if pairs and self._starts_other_text(word, rest, line):
                    break
                _refuse_variable(word)
                raise ProblemError(self._unknown(word, line.base))
            if (rest and rest[0] in self._names) or (not rest and self._names[word]):
                raise ProblemError(f"{word} has no value")
            pairs.append((word, rest[0] if rest else ""))
        return pairs

    def _starts_other_text(self, word: str, rest: Sequence[str], line: DriverLine) -> bool:
        """A logger makes no typing mistakes. After a typed command, only words that cannot be part of it are text."""
        if line.tag:
            return not re.fullmatch(r"--?[A-Za-z]\w*", word)
        is_mistake = VARIABLE.search(word) or _DAMAGED_FLAG.fullmatch(word) or f"--{word}" in self._names
        return line.names_program and not is_mistake and self._names.keys().isdisjoint(rest)

    def _require_whole(self, given: Collection[str]) -> None:
        lacking = [words[0] for words in self._logged if all((self._names[it] or it) not in given for it in words)]
        if lacking:
            raise ProblemError(cut_off(lacking))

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
                letter = self._flags[name].short[:1]
                words += [f"-{letter}" if letter.isalpha() else f"--{name}", str(value)]
        return " ".join(words)


def cut_off(lacking: Sequence[str]) -> str:
    return f"the logged line is cut off: it lacks {', '.join(lacking)}, which MIOpen's logger always writes"


def _refuse_variable(word: str) -> None:
    if VARIABLE.search(word):
        raise ProblemError(
            f"{shown(word)} is a shell variable, which may change the problem: expand it first, for example by putting"
            " echo before the command and running the script, or remove it"
        )


def _value_before_text(flag: Flag, text: str, line: DriverLine) -> list[Any]:
    """The last value of a command that other text follows with no space between, or an empty list.

    In a log that may be any text. Elsewhere it starts with punctuation, and `1,024` is not taken for 1.
    """
    if not line.names_program:
        return []
    ends = list(range(min(len(text), _MAX_VALUE_CHARS) - 1, 0, -1))
    if not line.tag:
        ends = [end for end in ends if text[end] in ",.:" and not (flag.read is read_integer and text[end + 1 :])]
    for end in ends:
        with suppress(ValueError):
            return [flag.read(text[:end])]
    return []
