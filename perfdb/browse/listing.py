"""Results, one for each problem, device and library: filtered, sorted and paged."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import starmap
from typing import Any, Literal

import sqlalchemy as sa
from pydantic import BaseModel, ConfigDict

from hipfind.perfdb.browse.census import Cell, census
from hipfind.perfdb.browse.words import TF32, Fusion, WordSearch
from hipfind.perfdb.db.tables import OWN_LIBRARY, devices, problems, results
from hipfind.solvers.steps.problem import Math

FACETS = ("operation", "direction", "device", "dtype", "layout", "solver", "library", "effort")
Sort = Literal["updated", "time", "rate", "flops", "workspace", "solver"]
Order = Literal["asc", "desc"]

_SORTS: dict[Sort, sa.ColumnElement[Any]] = {
    "updated": results.c.tick,
    "time": results.c.time_us,
    "rate": results.c.flops / sa.func.nullif(results.c.time_us, 0.0, type_=sa.Double),
    "flops": results.c.flops,
    "workspace": results.c.workspace_bytes,
    "solver": results.c.solver,
}
_KEY = (results.c.problem_id, results.c.device_id, results.c.library)


class ResultRow(BaseModel):
    """The winner under no limits, as of the last measurement or import."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    network_config: str
    """For an imported record that is no valid problem, MIOpen's key."""
    device: str
    library: str
    operation: str
    direction: str
    dtype: str
    layout: str
    flops: float
    solver: str | None
    """Null, like what follows, where nothing has a valid time."""
    config: str | None
    """As JSON text. Null for an imported result."""
    time_us: float | None
    workspace_bytes: int | None
    effort: str | None
    """The greatest that was completed. Null for an imported result."""
    updated_at: float


_SHOWN = sa.select(
    problems.c.network_config,
    devices.c.key.label("device"),
    *(results.c[name] for name in ResultRow.model_fields if name in results.c),
)


@dataclass(frozen=True)
class Selection:
    facets: Mapping[str, str] = field(default_factory=dict)
    """The value that each of these FACETS must have."""
    words: Sequence[str] = ()
    """From `words.split`. A result must have them all."""
    network_configs: Sequence[str] = ()
    """If there are any, only these problems."""
    fusion: Fusion | None = None
    math: Math | None = None
    own_subjects: Mapping[int, Sequence[int]] | None = None
    """If it is given, only hipfind's own results of these problems' row ids, by their device's row id."""

    def conditions(self, connection: sa.Connection) -> list[sa.ColumnElement[bool]]:
        """For a query on `tables()`."""
        found = [results.c[name] == value for name, value in self.facets.items() if name != "device"]
        if "device" in self.facets:
            device_id = sa.select(devices.c.id).where(devices.c.key == self.facets["device"])
            found.append(results.c.device_id == device_id.scalar_subquery())
        if self.network_configs:
            found.append(problems.c.network_config.in_(self.network_configs))
        if self.own_subjects is not None:
            found += [results.c.library == OWN_LIBRARY, sa.or_(sa.false(), *starmap(_among, self.own_subjects.items()))]
        search = WordSearch(connection)
        if self.fusion:
            found.append(search.fusion(self.fusion))
        if self.math:
            found.append(search.has(TF32) if self.math == "tf32" else ~search.has(TF32))
        return [*found, *search.conditions(self.words)]

    @property
    def scans(self) -> bool:
        """Whether every result's network config must be read."""
        return bool(self.words or self.fusion or self.math)

    def tables(self) -> sa.FromClause:
        return results.join(problems) if self.scans or self.network_configs else results

    def admits(self, cell: Cell, ignoring: str = "") -> bool:
        return all(getattr(cell, name) == value for name, value in self.facets.items() if name != ignoring)


def count(connection: sa.Connection, selection: Selection) -> int:
    if selection.tables() is results and selection.own_subjects is None:
        return sum(cell.problems for cell in census(connection) if selection.admits(cell))
    query = sa.select(sa.func.count()).select_from(selection.tables()).where(*selection.conditions(connection))
    return connection.execute(query).scalar_one()


def choices(connection: sa.Connection, selection: Selection) -> dict[str, dict[str, int]]:
    """For each facet, how many results each of its values has under the other facets."""
    counts: dict[str, Counter[str]] = {name: Counter() for name in FACETS}
    for cell in census(connection):
        for name in FACETS:
            if (value := getattr(cell, name)) and selection.admits(cell, ignoring=name):
                counts[name][value] += cell.problems
    return {name: dict(sorted(values.items())) for name, values in counts.items()}


def page(
    connection: sa.Connection, selection: Selection, sort: Sort, order: Order, limit: int, offset: int
) -> list[ResultRow]:
    # Only keys are sorted, and only the page's rows are joined.
    keys = sa.select(*_KEY).select_from(selection.tables()).where(*selection.conditions(connection))
    ordering = _ordering(sort, order, scan=selection.scans)
    chosen = keys.order_by(*ordering).limit(limit).offset(offset).subquery()
    same = sa.and_(*(column == chosen.c[column.name] for column in _KEY))
    query = _SHOWN.select_from(chosen.join(results, same).join(problems).join(devices))
    return [ResultRow(**row) for row in connection.execute(query.order_by(*_ordering(sort, order))).mappings()]


def everything(connection: sa.Connection, selection: Selection, sort: Sort, order: Order) -> Iterator[Sequence[Any]]:
    """All the selected results in batches of rows, whose attributes are a ResultRow's."""
    query = _SHOWN.select_from(results.join(problems).join(devices)).where(*selection.conditions(connection))
    return connection.execute(query.order_by(*_ordering(sort, order)).execution_options(yield_per=2000)).partitions()


def _among(device_id: int, problem_ids: Sequence[int]) -> sa.ColumnElement[bool]:
    """The numbers are written into the statement, since there may be more than it can have parameters."""
    listed: sa.BindParameter[Any] = sa.bindparam(None, problem_ids, expanding=True, literal_execute=True)
    return (results.c.device_id == device_id) & results.c.problem_id.in_(listed)


def _ordering(sort: Sort, order: Order, scan: bool = False) -> list[sa.ColumnElement[Any]]:
    """The key breaks ties, so that no result is on two pages.

    `scan` hides the index of ticks, through which a search for a rare word would visit every row out of order.
    """
    leader = results.c.tick + 0 if scan and sort == "updated" else _SORTS[sort]
    first, *rest = (column.desc() if order == "desc" else column.asc() for column in (leader, *_KEY))
    return [first if sort in ("updated", "flops") else first.nulls_last(), *rest]
