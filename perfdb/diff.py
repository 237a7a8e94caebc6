"""Comparing the winners of two databases, devices or versions."""

from __future__ import annotations

from dataclasses import dataclass
from math import exp, log
from statistics import fmean
from typing import Literal, NamedTuple

import sqlalchemy as sa

from hipfind.kernels.errors import HipfindError
from hipfind.perfdb import tables
from hipfind.perfdb.miopen.facets import problem_row
from hipfind.perfdb.miopen.merging import Shelf, imported_files, merged
from hipfind.perfdb.miopen.tables import LIBRARY
from hipfind.solvers.conv.miopen_key import FindKey
from hipfind.solvers.spelling import shown
from hipfind.solvers.trial import Outcome

SYSTEM = "system"
"""Stands for the version of MIOpen files whose names tell none."""
Show = Literal["changed", "slower", "faster", "winner", "all"]


class Side(NamedTuple):
    library: str
    device: str
    """A key, or a short name that only one device with results has."""
    version: str | None = None
    """MIOpen's version, or for hipfind's own results the compiler."""


class Winner(NamedTuple):
    solver: str
    config: str | None
    time_us: float


class Winners(NamedTuple):
    total: int
    by_problem: dict[str, Winner]


@dataclass
class Difference:
    network_config: str
    old_solver: str
    new_solver: str
    old_us: float
    new_us: float
    ratio: float
    """The new time over the old one."""
    config_changed: bool


@dataclass
class Diff:
    compared: int
    only_old: int
    only_new: int
    slower: int
    faster: int
    winner_changed: int
    ratio: float | None
    """The geometric mean of new time over old."""
    total: int
    """How many problems are of the kind that was asked for."""
    problems: list[Difference]
    """A page of those, the worst regression first."""


def sides(connection: sa.Connection) -> list[Side]:
    """All that can be compared: each library and device with results, whole and in each of its versions."""
    devices, trials = tables.devices, tables.trials
    found = {Side(LIBRARY, it.device, it.version or SYSTEM) for it in imported_files(connection) if it.kind == "find"}
    compilers = sa.select(trials.c.device_id, trials.c.compiler).distinct().subquery()
    query = sa.select(devices.c.key, compilers.c.compiler).join_from(
        compilers, devices, devices.c.id == compilers.c.device_id
    )
    found |= {Side(tables.OWN_LIBRARY, key, compiler) for key, compiler in connection.execute(query)}
    return sorted(found | {side._replace(version=None) for side in found}, key=lambda it: (*it[:2], it.version or ""))


def compare(
    old_db: sa.Connection,
    old: Side,
    new_db: sa.Connection,
    new: Side,
    threshold: float = 0.05,
    show: Show = "changed",
    page: slice = slice(None),  # noqa: B008
) -> Diff:
    """A problem is slower or faster if its time changed by more than `threshold`, as a fraction."""
    old_id, new_id = _device_id(old_db, old), _device_id(new_db, new)
    if old_db is new_db and old.version is new.version is None:
        # Two devices can have 200,000 problems and share few, so the database does the matching.
        before, after = _current(old_db, old.library, old_id, new_id), _current(new_db, new.library, new_id, old_id)
    else:
        before, after = _winners(old_db, old, old_id), _winners(new_db, new, new_id)
    pairs = ((problem, a, b) for problem, a in before.by_problem.items() if (b := after.by_problem.get(problem)))
    both = [
        Difference(problem, a.solver, b.solver, a.time_us, b.time_us, b.time_us / a.time_us, a.config != b.config)
        for problem, a, b in pairs
    ]
    both.sort(key=lambda it: (-it.ratio, it.network_config))
    limit = 1 + threshold
    kinds = {
        "slower": [it for it in both if it.ratio > limit],
        "faster": [it for it in reversed(both) if it.ratio < 1 / limit],
        "winner": [it for it in both if it.old_solver != it.new_solver],
        "changed": [it for it in both if it.old_solver != it.new_solver or not 1 / limit <= it.ratio <= limit],
        "all": both,
    }
    return Diff(
        *(len(both), before.total - len(both), after.total - len(both)),
        *(len(kinds["slower"]), len(kinds["faster"]), len(kinds["winner"])),
        ratio=exp(fmean(log(it.ratio) for it in both)) if both else None,
        total=len(kinds[show]),
        problems=kinds[show][page],
    )


def _device_id(connection: sa.Connection, side: Side) -> int:
    devices, results = tables.devices, tables.results
    has_results = sa.exists().where(results.c.device_id == devices.c.id, results.c.library == side.library)
    named = (devices.c.key == side.device) | (devices.c.name == side.device)
    found = dict(connection.execute(sa.select(devices.c.key, devices.c.id).where(named, has_results)).all())
    if side.device in found or len(found) == 1:
        return int(found.get(side.device) or found.popitem()[1])
    known = ", ".join(connection.scalars(sa.select(devices.c.key).where(has_results))) or "none"
    raise HipfindError(f"{shown(side.device)} is not one device with results of the library {side.library}: {known}")


def _current(connection: sa.Connection, library: str, device_id: int, shared_with: int | None = None) -> Winners:
    results, problems = tables.results, tables.problems

    def timed(table: sa.FromClause, device: int) -> sa.ColumnElement[bool]:
        return (table.c.device_id == device) & (table.c.library == library) & table.c.time_us.is_not(None)

    total = connection.scalar(sa.select(sa.func.count()).where(timed(results, device_id))) or 0
    columns = problems.c.network_config, results.c.solver, results.c.config, results.c.time_us
    query = sa.select(*columns).join_from(results, problems).where(timed(results, device_id))
    if shared_with is not None:
        other = results.alias()
        query = query.where(results.c.problem_id.in_(sa.select(other.c.problem_id).where(timed(other, shared_with))))
    return Winners(total, {problem: Winner(*rest) for problem, *rest in connection.execute(query).all()})


def _winners(connection: sa.Connection, side: Side, device_id: int) -> Winners:
    if side.version is None:
        return _current(connection, side.library, device_id)
    read = _miopen_winners if side.library == LIBRARY else _own_winners
    if not (winners := read(connection, side.version, device_id)):
        known = ", ".join(sorted({it.version for it in sides(connection) if it.library == side.library and it.version}))
        raise HipfindError(f"{side.device} has no results of the version {shown(side.version)}: there are {known}")
    return Winners(len(winners), winners)


def _miopen_winners(connection: sa.Connection, version: str, device_id: int) -> dict[str, Winner]:
    """A version stands for all that start with it: 3.5 for 3_5_2_9d056e8e328."""
    device = connection.scalar(sa.select(tables.devices.c.key).where(tables.devices.c.id == device_id))
    start = version.replace(".", "_").rstrip("_") + "_"
    files = imported_files(connection, device)
    shelf = Shelf(connection, (it for it in files if f"{it.version or SYSTEM}_".replace(".", "_").startswith(start)))
    best = ((key, merged(timings)[0].item) for key, timings in shelf.timings())
    return {
        problem_row(key, FindKey.read(key))["network_config"]: Winner(item.solver, None, time_us)
        for key, item in best
        if (time_us := item.time_us)
    }


def _own_winners(connection: sa.Connection, version: str, device_id: int) -> dict[str, Winner]:
    """A version stands for every compiler whose name holds it."""
    trials = tables.trials
    columns = tables.problems.c.network_config, trials.c.solver, trials.c.config, trials.c.time_us
    wanted = trials.c.device_id == device_id, trials.c.outcome == Outcome.OK.value
    query = sa.select(*columns).join_from(trials, tables.problems).where(*wanted)
    query = query.where(trials.c.compiler.contains(version, autoescape=True)).order_by(trials.c.time_us.desc())
    return {problem: Winner(*rest) for problem, *rest in connection.execute(query)}
