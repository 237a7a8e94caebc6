"""The items of a record: what follows the `=` in one of MIOpen's text databases."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from hipfind.solvers.spelling.values import shown

_ALGORITHM = "miopenConvolution(?:Fwd|BwdData|BwdWeights)Algo[A-Za-z]{1,30}"
_SOLVER = r"[^:;,\x00-\x1f\ufffd]{1,200}"
_TEXT = r"[^;\x00-\x1f\ufffd]*"
"""U+FFFD stands for bytes that were not UTF-8, and so could not be written back."""
_COST = r"\s*(-?[0-9]{1,20}(?:\.[0-9]{0,30})?(?:[eE][-+]?[0-9]{1,2})?)\s*,\s*([0-9]{1,18})\s*"
_FIND_ITEM = re.compile(rf"({_SOLVER}):{_COST},\s*({_ALGORITHM})")
_OLD_FIND_ITEM = re.compile(rf"({_ALGORITHM})\s*:({_SOLVER}),{_COST},\s*({_TEXT})")
_PERF_ITEM = re.compile(rf"({_SOLVER}):\s*({_TEXT})")


class FindItem(NamedTuple):
    solver: str
    time_ms: str
    """As written, so that it is written back the same."""
    workspace_bytes: int
    algorithm: str
    cache_fields: str | None = None
    """What ends an item of the old form. It means nothing to hipfind."""

    @property
    def time_us(self) -> float | None:
        """None for a time of 0, which is no measurement."""
        time_us = float(f"{float(self.time_ms) * 1000:.12g}")
        return time_us if time_us > 0 else None

    def text(self, old_form: bool) -> str:
        cost = f"{self.time_ms},{self.workspace_bytes}"
        if old_form:
            return f"{self.algorithm}:{self.solver},{cost},{self.cache_fields or f'{self.algorithm},<unused>'}"
        return f"{self.solver}:{cost},{self.algorithm}"


def read_find_items(text: str) -> tuple[list[FindItem], str | None]:
    """The items that can be read, and a complaint if there are others. A repeated solver keeps its first item."""
    items: dict[str, FindItem] = {}
    fault = None
    for word in _words(text):
        if match := _FIND_ITEM.fullmatch(word):
            solver, time_ms, workspace, algorithm = match.groups()
            items.setdefault(solver := solver.strip(), FindItem(solver, time_ms, int(workspace), algorithm))
        elif match := _OLD_FIND_ITEM.fullmatch(word):
            algorithm, solver, time_ms, workspace, cache_fields = match.groups()
            item = FindItem(solver.strip(), time_ms, int(workspace), algorithm, cache_fields)
            items.setdefault(item.solver, item)
        else:
            fault = f"expected solver:time,workspace,algorithm, not {shown(word)}"
    return list(items.values()), fault


def fastest(items: Iterable[FindItem]) -> FindItem | None:
    """None if no item has a time."""
    timed = [(time_ms, item.solver, item) for item in items if (time_ms := float(item.time_ms)) > 0]
    return min(timed)[2] if timed else None


def write_find_items(items: Iterable[FindItem]) -> str:
    """Each in the form in which it was read."""
    return ";".join(item.text(old_form=item.cache_fields is not None) for item in items)


def read_perf_items(text: str) -> tuple[dict[str, str], str | None]:
    """Each solver's tuned parameters, and a complaint if some item cannot be read."""
    params: dict[str, str] = {}
    fault = None
    for word in _words(text):
        if names_an_algorithm(word):
            fault = "it has a find-db's items, but the file is named as a perf-db"
        elif match := _PERF_ITEM.fullmatch(word):
            params.setdefault(match[1].rstrip(), match[2])
        else:
            fault = f"expected solver:parameters, not {shown(word)}"
    return params, fault


def write_perf_items(params: dict[str, str]) -> str:
    return ";".join(f"{solver}:{text}" for solver, text in params.items())


def names_an_algorithm(text: str) -> bool:
    """Every item of a find-db does, and none of a perf-db."""
    return re.search(_ALGORITHM, text) is not None


def is_naive(solver: str) -> bool:
    """Whether one of MIOpen's solvers, or of hipfind's, is a last resort."""
    return "naive" in solver.lower()


def _words(text: str) -> Iterable[str]:
    return filter(None, map(str.strip, text.split(";")))
