"""Searching results by words: those of a network config, and those in which the dashboard describes a result."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal

import sqlalchemy as sa

from hipfind.perfdb.browse.census import Cell, census
from hipfind.perfdb.db.tables import OWN_LIBRARY, devices, problems, results
from hipfind.solvers.common.activation import Activation

Condition = sa.ColumnElement[bool]
Fusion = Literal["any", "scale", "bias", "residual"] | Activation
"""An element-wise step. `any` stands for at least one, and `none` for no step at all."""

TF32 = "-math:tf32"
"""The part of a network config that allows TF32."""
_MOST_WORDS = 40
_SIGNS = {"\N{ASTERISK OPERATOR}", "*", "\N{RIGHTWARDS ARROW}", "->", "\N{MIDDLE DOT}"}
_SWITCHED_STEPS = ("scale", "bias", "residual")
_SHORT_DIRECTIONS = {"forward": "fwd", "backward": "bwd"}
_SIZE_FIELDS = {"stride": "strides", "pad": "pads", "dilation": "dilations", "window": "window", "groups": "groups"}


def split(text: str) -> list[str]:
    """In lower case, and without the signs that the dashboard puts into a label."""
    plain = text.lower().replace("\N{MULTIPLICATION SIGN}", "x").replace(",", " ")
    return [word for word in plain.split() if word not in _SIGNS][:_MOST_WORDS]


class WordSearch:
    """Conditions for a query that joins `results` and `problems`."""

    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection
        self._phrases: dict[str, Callable[..., Condition]] = {
            rf"({'|'.join(_SIZE_FIELDS)}) (\d+(?:x\d+)*)": self._sizes,
            r"(scale|bias|running) type (\w+)": lambda name, dtype: self.has(f"-{name}_type:{dtype}"),
            r"(saved|running)(?: statistics)?": lambda name: self.has(f"-{name}:1"),
            r"(\w+) strided (\d+(?:x\d+)*)": lambda name, strides: self.has(f"-{name}:") & self.has(f":{strides}:"),
            rf"({'|'.join(_SWITCHED_STEPS)})": self.fusion,
            "fused": lambda: self.fusion("any"),
            "indices": lambda: self.has("-indices:1") | self.has("-index_type:"),
        }

    def conditions(self, words: Sequence[str]) -> Iterator[Condition]:
        """One for each phrase or other word. `words` come from `split`."""
        cells, rest = census(self._connection), "".join(f"{word} " for word in words)
        while rest:
            for pattern, condition in self._phrases.items():
                if match := re.match(f"{pattern} ", rest):
                    yield condition(*match.groups())
                    rest = rest[match.end() :]
                    break
            else:
                word, _, rest = rest.partition(" ")
                yield self._word(word, cells)

    def has(self, part: str) -> Condition:
        """Whether the network config has that part, in either case."""
        # SQLite's LIKE ignores case by itself, and is twice as fast without a call of lower().
        text = problems.c.network_config
        return (text.contains if self._connection.dialect.name == "sqlite" else text.icontains)(part, autoescape=True)

    def fusion(self, step: Fusion) -> Condition:
        if step in _SWITCHED_STEPS:
            return self.has(f"-{step}:1")
        if step not in ("any", "none"):
            return self._field("activation", step)
        activated = self.has("-activation:") & ~self.has("-activation:none")
        steps = sa.or_(activated, *(self.has(f"-{each}:1") for each in _SWITCHED_STEPS))
        fused = (results.c.library == OWN_LIBRARY) & steps  # it spares the scan MIOpen's records, which are never fused
        return fused if step == "any" else ~fused

    def _word(self, word: str, cells: Sequence[Cell]) -> Condition:
        """An operation or a direction means just that, although a solver for backward data may have Fwd in its name."""
        kinds = {
            "operation": word.__eq__,
            "direction": lambda value: any(word in (part, _SHORT_DIRECTIONS.get(part)) for part in value.split("_")),
        }
        if found := _facets(kinds, cells):
            return sa.or_(*found)
        others = dict.fromkeys(("dtype", "layout", "library", "effort"), word.__eq__)
        found = _facets({"solver": lambda value: word in value, **others}, cells)
        if keys := [key for key in {cell.device for cell in cells} if key.lower().startswith(word)]:
            found.append(results.c.device_id.in_(sa.select(devices.c.id).where(devices.c.key.in_(keys))))
        return sa.or_(*found, self.has(word))

    def _sizes(self, name: str, sizes: str) -> Condition:
        """One number stands for the same size on every axis."""
        repeats = (1,) if "x" in sizes else (1, 2, 3)
        return sa.or_(*(self._field(_SIZE_FIELDS[name], "x".join([sizes] * times)) for times in repeats))

    def _field(self, name: str, value: str) -> Condition:
        field = f"-{name}:{value}"
        return self.has(f"{field}-") | problems.c.network_config.endswith(field, autoescape=True)


def _facets(tests: Mapping[str, Callable[[str], bool]], cells: Sequence[Cell]) -> list[Condition]:
    """The census has every value of each facet, so a test that none of them passes costs the scan nothing."""
    passing = {
        name: [value for value in {getattr(cell, name) for cell in cells} if value and test(value.lower())]
        for name, test in tests.items()
    }
    return [results.c[name].in_(values) for name, values in passing.items() if values]
