"""Searching results by what their rows in the dashboard show, which `describe.js` makes of a network config.

A row leaves out what is usual, such as strides of 1, so no word may match that. Only a word with a colon is taken for a
piece of the network config itself.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal

import sqlalchemy as sa

from hipfind.kernels.dtypes import DType
from hipfind.perfdb.browse.census import Cell, census
from hipfind.perfdb.db.tables import OWN_LIBRARY, devices, problems, results
from hipfind.solvers.common.activation import Activation

Condition = sa.ColumnElement[bool]
_Step = Literal[
    "scale",
    "bias",
    "residual",
    "batchnorm",
    "factor",
    "gate",
    "pad",
    "glu",
    "max_pool",
    "statistics",
    "mask",
    "norm_sums",
]
Fusion = Literal["any"] | _Step | Activation
"""A load step or a store step. `any` stands for at least one, and `none` for no step at all."""

TF32 = "-math:tf32"
"""The part of a network config that allows TF32."""
_MOST_WORDS = 40
_ARROW = "\N{RIGHTWARDS ARROW}"
_SIGNS = {"\N{ASTERISK OPERATOR}", "*", "\N{MIDDLE DOT}"}
_SWITCHED_STEPS = ("scale", "bias", "residual")
_STEP_SWITCH = re.compile(r"\bwith(?P<off>out)? (?P<name>relu|variance|ceil mode)\b")
_SHORT_DIRECTIONS = {"forward": "fwd", "backward": "bwd"}
_SIZE_FIELDS = {"stride": "strides", "pad": "pads", "dilation": "dilations", "window": "window", "groups": "groups"}
_SIZES = r"\d+(?:x\d+)*"
_TYPE = "|".join(dtype.value for dtype in DType)
_LAYOUT = "[nchwd]{3,5}"
_USUAL_VALUE = (
    r"(?:strides|dilations|groups):1(?:x1)*|\w+:0(?:x0)*|activation:none|mode:spatial|math:exact"
    r"|(?:scale_type|compute):fp32"
)
_UNSAID_NAMES = "mode|op|activation|math|index_type|index_mode"
"""A row gives only the values of these fields."""


def split(text: str) -> list[str]:
    """In lower case, and without the signs that the dashboard puts into a label."""
    plain = text.lower().replace("\N{MULTIPLICATION SIGN}", "x").replace(",", " ").replace("->", _ARROW)
    plain = re.sub(r"\bdynamic[\s-]+only\b", "dynamic_only", plain)
    plain = _STEP_SWITCH.sub(lambda it: f"{it['name'].replace(' ', '_')}={0 if it['off'] else 1}", plain)
    return [word for word in plain.split() if word not in _SIGNS][:_MOST_WORDS]


class WordSearch:
    """Conditions for a query that joins `results` and `problems`."""

    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection
        self._phrases: dict[str, Callable[..., Condition]] = {
            r"(loads|stores) \(([^()]+)\)": self._among,
            rf"({'|'.join(_SIZE_FIELDS)}) ({_SIZES})": self._sizes,
            rf"{_ARROW} ({_SIZES})": lambda sizes: self._matches(rf"-y:(?:\d+x)*{sizes}(?!\d)"),
            rf"(\w+) (type|cast) ({_TYPE})": lambda name, role, dtype: self.has(f"-{name}_{role}:{dtype}"),
            rf"(compute|alpha|beta) ({_TYPE}|[-+.e\d]+)": self._field,
            rf"(axes) ({_SIZES})": self._field,
            r"(saved|running)(?: statistics)?": lambda name: self.has(f"-{name}:1"),
            rf"(d?[xwy])(?: (?:strided )?({_LAYOUT}|(?<=strided ){_SIZES}))?(?: ({_TYPE}))?": self._tensor,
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
        if step not in ("any", "none"):
            own = self.has(f"-{step}:1") if step in _SWITCHED_STEPS else self._field("activation", step)
            return own | (self.has(step) & self._matches(rf"-(?:loads|stores):(?:[^-]*,)?{step}(?![a-z_0-9])"))
        activated = self.has("-activation:") & ~self.has("-activation:none")
        fields = ("-loads:", "-stores:", *(f"-{each}:1" for each in _SWITCHED_STEPS))
        steps = sa.or_(activated, *map(self.has, fields))
        fused = (results.c.library == OWN_LIBRARY) & steps  # it spares the scan MIOpen's records, which are never fused
        return fused if step == "any" else ~fused

    def _among(self, lists: str, words: str) -> Condition:
        """Whether each word is part of the spelling of one of those lists of steps."""
        parts = (self.has(word) & self._matches(rf"-(?:{lists}):[^-]*{re.escape(word)}") for word in words.split())
        return sa.and_(sa.true(), *parts)

    def _word(self, word: str, cells: Sequence[Cell]) -> Condition:
        """An operation or a direction means just that, although a solver for backward data may have Fwd in its name."""
        kinds = {
            "operation": word.__eq__,
            "direction": lambda value: any(word in (part, _SHORT_DIRECTIONS.get(part)) for part in value.split("_")),
        }
        if found := _facets(kinds, cells):
            return sa.or_(*found)
        if re.fullmatch(f"{_TYPE}|{_LAYOUT}", word):  # that of the problem, and not of its sums or its 1x1 weights
            found = _facets(dict.fromkeys(("dtype", "layout"), word.__eq__), cells)
            return sa.or_(*found, self._field("index_type", word))
        others = dict.fromkeys(("dtype", "layout", "library", "effort"), word.__eq__)
        found = _facets({**dict.fromkeys(("solver", "operation"), lambda value: word in value), **others}, cells)
        if re.fullmatch(_SIZES, word):
            found = [self._lengths(word)]
        elif ":" in word or "-" in word:
            found.append(self.has(word))
        else:
            found += [self._option(word), self._among("loads|stores", word)]
        if keys := [key for key in {cell.device for cell in cells} if key.lower().startswith(word)]:
            found.append(results.c.device_id.in_(sa.select(devices.c.id).where(devices.c.key.in_(keys))))
        return sa.or_(*found)

    def _lengths(self, sizes: str) -> Condition:
        """Whole numbers that follow one another in a shape or a window. Most rows give no shape for the output."""
        text = problems.c.network_config
        # The output's shape follows those of the inputs. The first test spares most rows the other four.
        whole = (text.like(f"%{before}{sizes}{after}%y:%") for before in "x:" for after in ":x")
        of_inputs = text.like(f"%{sizes}%y:%") & sa.or_(*whole)
        run = rf"(?:\d+x)*{sizes}(?!\d)"
        of_own = self._matches(rf"-window:{run}|^reduce-.*-y:{run}|-y:{run}.*-(?:transposed|adaptive):")
        is_uneven = len(set(sizes.split("x"))) > 1  # otherwise a row gives a stride or a pad as one number
        of_options = [self.has(f"s:{sizes}-"), text.endswith(f"s:{sizes}")] if is_uneven else []
        of_a_key = text < "a"  # an imported key that is no valid problem starts with a digit, and is shown whole
        return self.has(sizes) & sa.or_(of_inputs, (results.c.library == OWN_LIBRARY) & of_own, *of_options, of_a_key)

    def _option(self, word: str) -> Condition:
        """Part of the value or of the name of a field, unless the field has its usual value."""
        part = re.escape(word)
        in_value, in_name = rf"[a-z_]+:(?:[a-z]\w*)?{part}", rf"(?!(?:{_UNSAID_NAMES}):)[a-z_]*{part}[a-z_]*:"
        return self.has(word) & self._matches(rf"-(?!(?:{_USUAL_VALUE})(?:-|$))(?:{in_value}|{in_name})")

    def _tensor(self, name: str, order: str | None, dtype: str | None) -> Condition:
        """As a row describes one whose layout, strides or type is not that of x."""
        return self._matches(rf"-{name}:{_SIZES}" + (f":{order}" if order else r"(?::\w+)?") + f":{dtype or ''}")

    def _matches(self, pattern: str) -> Condition:
        """Slower than `has`, so it is best put after a condition that few rows pass."""
        return sa.func.lower(problems.c.network_config).regexp_match(pattern)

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
