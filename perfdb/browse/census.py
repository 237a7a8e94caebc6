"""How many results there are of each kind. A few hundred such cells give every count that a list or overview shows."""

from __future__ import annotations

from typing import NamedTuple
from weakref import WeakKeyDictionary

import sqlalchemy as sa

from hipfind.perfdb.db.tables import CENSUS_COLUMNS, clock, devices, results


class Cell(NamedTuple):
    effort: str | None
    device: str
    library: str
    operation: str
    direction: str
    dtype: str
    layout: str
    solver: str | None
    problems: int


_COLUMNS = [results.c[name] for name in CENSUS_COLUMNS]
_COUNTS = sa.select(*_COLUMNS, sa.func.count()).group_by(*_COLUMNS)
_STATE = sa.select(sa.select(sa.func.max(results.c.tick)).scalar_subquery(), clock.c.reset_tick)
_latest: WeakKeyDictionary[sa.Engine, tuple[object, list[Cell]]] = WeakKeyDictionary()


def census(connection: sa.Connection) -> list[Cell]:
    """It is counted again only after a result was written or removed."""
    state = tuple(connection.execute(_STATE).one())
    counted_at, cells = _latest.get(connection.engine, (None, []))
    if counted_at != state:
        keys = {row.id: row.key for row in connection.execute(devices.select())}
        cells = [Cell(effort, keys[device_id], *rest) for effort, device_id, *rest in connection.execute(_COUNTS)]
        _latest[connection.engine] = state, cells
    return cells
