"""Comparing the winners of two databases, devices or versions."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from math import exp, log
from statistics import fmean
from typing import Literal, NamedTuple

import sqlalchemy as sa

from hipfind.kernels.errors import HipfindError
from hipfind.perfdb.db import tables
from hipfind.perfdb.miopen.facets import problem_row
from hipfind.perfdb.miopen.merging import ImportedFile, ImportedRecords, imported_files
from hipfind.perfdb.miopen.names import MiopenError, device_name
from hipfind.perfdb.miopen.tables import LIBRARY
from hipfind.solvers.conv.miopen_key import FindKey
from hipfind.solvers.find.trial import Outcome
from hipfind.solvers.spelling.values import shown

SYSTEM = "system"
"""Stands for the version of MIOpen files whose names tell none."""
Show = Literal["changed", "slower", "faster", "winner", "all"]


class DiffSide(NamedTuple):
    library: str
    device: str
    version: str | None = None
    """MIOpen's version, or for hipfind's own results the compiler."""


class Wanted(NamedTuple):
    """One side of a comparison, as a user names it."""

    connection: sa.Connection
    device: str | None = None
    """A key, a short name or an architecture. None leaves the choice to what the databases hold."""
    version: str | None = None


class Winner(NamedTuple):
    solver: str
    config: str | None
    time_us: float


class Winners(NamedTuple):
    total: int
    by_problem: dict[str, Winner]
    """At least those that the other side has too."""


@dataclass
class WinnerChange:
    network_config: str
    old_solver: str
    new_solver: str
    old_us: float
    new_us: float
    ratio: float
    """The new time over the old one."""
    config_changed: bool
    """For hipfind's own results only."""


@dataclass
class Diff:
    library: str
    old_device: str
    new_device: str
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
    problems: list[WinnerChange]
    """A page of those, the worst regression first."""


def sides(connection: sa.Connection) -> list[DiffSide]:
    """All that can be compared: each library and device with results, whole and in each of its versions."""
    devices, trials = tables.devices, tables.trials
    found = {
        DiffSide(LIBRARY, it.device, it.version or SYSTEM) for it in imported_files(connection) if it.kind == "find"
    }
    compilers = sa.select(trials.c.device_id, trials.c.compiler).distinct().subquery()
    query = sa.select(devices.c.key, compilers.c.compiler).join_from(
        compilers, devices, devices.c.id == compilers.c.device_id
    )
    found |= {DiffSide(tables.OWN_LIBRARY, key, compiler) for key, compiler in connection.execute(query)}
    return sorted(found | {side._replace(version=None) for side in found}, key=lambda it: (*it[:2], it.version or ""))


def compare(
    old: Wanted,
    new: Wanted,
    library: str | None = None,
    threshold: float = 0.05,
    show: Show = "changed",
    page: slice = slice(None),
) -> Diff:
    """A problem is slower or faster if its time changed by more than `threshold`, as a fraction of the old time."""
    library, old_key, new_key = _choose(old, new, library)
    before, after = _winners(library, old._replace(device=old_key), new._replace(device=new_key))
    pairs = ((problem, a, b) for problem, a in before.by_problem.items() if (b := after.by_problem.get(problem)))
    both = [
        WinnerChange(problem, a.solver, b.solver, a.time_us, b.time_us, b.time_us / a.time_us, a.config != b.config)
        for problem, a, b in pairs
    ]
    both.sort(key=lambda it: (-it.ratio, it.network_config))

    def has_moved(it: WinnerChange) -> bool:
        return round(abs(it.ratio - 1), 12) > threshold  # rounding keeps a change of just the threshold from passing it

    kinds = {
        "slower": [it for it in both if it.ratio > 1 and has_moved(it)],
        "faster": [it for it in reversed(both) if it.ratio < 1 and has_moved(it)],
        "winner": [it for it in both if it.old_solver != it.new_solver],
        "changed": [it for it in both if it.old_solver != it.new_solver or has_moved(it)],
        "all": both,
    }
    return Diff(
        *(library, old_key, new_key),
        *(len(both), before.total - len(both), after.total - len(both)),
        *(len(kinds["slower"]), len(kinds["faster"]), len(kinds["winner"])),
        ratio=exp(fmean(log(it.ratio) for it in both)) if both else None,
        total=len(kinds[show]),
        problems=kinds[show][page],
    )


def _choose(old: Wanted, new: Wanted, library: str | None) -> tuple[str, str, str]:
    """The library and the two devices' keys."""
    for each in [library] if library else [tables.OWN_LIBRARY, LIBRARY]:
        olds, news = _devices(old, each), _devices(new, each)
        if olds and news:
            shared = [key for key in olds if key in news]
            olds, news = (shared if shared and len(keys) > 1 else keys for keys in (olds, news))
            if len(olds) > 1 or len(news) > 1:
                raise HipfindError(f"name one of these devices: {', '.join(sorted({*olds, *news}))}")
            return each, olds[0], news[0]
    held = [sorted({f"{it.device} ({it.library})" for it in sides(side.connection)}) for side in (old, new)]
    names = " and ".join(dict.fromkeys(shown(side.device) for side in (old, new) if side.device))
    known = " on the old side, and ".join(dict.fromkeys(", ".join(its) or "none" for its in held))
    raise HipfindError(
        f"there are no times of {f'the library {library}' if library else 'one library'} to compare"
        f"{names and ' for ' + names}: the devices with times are {known}"
    )


def _devices(side: Wanted, library: str) -> list[str]:
    """The keys of those that it can mean."""
    if library == LIBRARY:
        keys = {file.device for file in imported_files(side.connection) if file.kind == "find"}
    else:
        measured = sa.exists().where(tables.trials.c.device_id == tables.devices.c.id)
        keys = set(side.connection.scalars(sa.select(tables.devices.c.key).where(measured)))
    if not (name := (side.device or "").strip().lower()):
        return sorted(keys)
    if name not in keys and (library == LIBRARY or ":" not in name):
        with suppress(MiopenError):
            name = device_name(name)
    return [name] if name in keys else sorted(key for key in keys if key.startswith(f"{name}:"))


def _winners(library: str, old: Wanted, new: Wanted) -> tuple[Winners, Winners]:
    if library == LIBRARY and (_is_partial(old) or _is_partial(new)):
        return _miopen_winners(_shelf(old), _shelf(new))
    if library == LIBRARY:
        old, new = old._replace(version=None), new._replace(version=None)
    if old.connection is new.connection and not (old.version or new.version):
        return _matched(old, new, library)
    before, after = (_of_compiler(it, it.version) if it.version else _current(it, library) for it in (old, new))
    return before, after


def _is_partial(side: Wanted) -> bool:
    """Whether its version leaves out some of the device's find-dbs."""
    return _shelf(side).files != _shelf(side._replace(version=None)).files


def _no_version(side: Wanted, library: str) -> HipfindError:
    known = [it.version for it in sides(side.connection) if it[:2] == (library, side.device) and it.version]
    return HipfindError(f"{side.device} has no times of the version {shown(side.version)}: it has {', '.join(known)}")


def has_version(file: ImportedFile, version: str) -> bool:
    """A version stands for all that start with it: 3.5 for 3_5_2_9d056e8e328."""
    start = version.replace(".", "_").rstrip("_") + "_"
    return f"{file.version or SYSTEM}_".replace(".", "_").startswith(start)


def _shelf(side: Wanted) -> ImportedRecords:
    files = [file for file in imported_files(side.connection, side.device) if file.kind == "find"]
    if side.version:
        files = [file for file in files if has_version(file, side.version)]
    if not files:
        raise _no_version(side, LIBRARY)
    return ImportedRecords(side.connection, files)


def _miopen_winners(old: ImportedRecords, new: ImportedRecords) -> tuple[Winners, Winners]:
    """A side can have 200,000 records and share few with the other, so only the shared ones are read."""
    small, large = sorted((old, new), key=lambda imported: sum(file.records for file in imported.files.values()))
    best = {large: large.winners(small.find_keys())}
    best[small] = small.winners(list(best[large]))
    names = {key: problem_row(key, FindKey.read(key))["network_config"] for key in best[small]}

    def winners(imported: ImportedRecords) -> Winners:
        timed = {
            name: Winner((it := best[imported][key]).solver, None, it.time_us or 0.0) for key, name in names.items()
        }
        return Winners(imported.count_find_keys(), timed)

    return winners(old), winners(new)


def _timed(results: sa.FromClause, side: Wanted, library: str) -> sa.ColumnElement[bool]:
    device = sa.select(tables.devices.c.id).where(tables.devices.c.key == side.device).scalar_subquery()
    timed = (results.c.device_id == device) & (results.c.library == library) & results.c.solver.is_not(None)
    return timed & results.c.effort.is_(None) if library == LIBRARY else timed  # that lets the census index serve


def _current(side: Wanted, library: str) -> Winners:
    results = tables.results
    query = sa.select(tables.problems.c.network_config, *results.c[Winner._fields]).join_from(results, tables.problems)
    rows = side.connection.execute(query.where(_timed(results, side, library))).all()
    return Winners(len(rows), {problem: Winner(*rest) for problem, *rest in rows})


def _matched(old: Wanted, new: Wanted, library: str) -> tuple[Winners, Winners]:
    """Two devices of one database. It looks each problem of the smaller up in the larger."""
    results, others, run = tables.results, tables.results.alias(), old.connection.execute
    totals = {it: run(sa.select(sa.func.count()).where(_timed(results, it, library))).scalar_one() for it in (old, new)}
    small, large = sorted((old, new), key=totals.__getitem__)
    query = sa.select(tables.problems.c.network_config, *results.c[Winner._fields], *others.c[Winner._fields])
    same = (others.c.problem_id == results.c.problem_id) & _timed(others, large, library)
    query = query.select_from(results.join(tables.problems).outerjoin(others, same))  # an outer join keeps its order
    rows = [row for row in run(query.where(_timed(results, small, library))).all() if row[4]]
    winners = {small: {row[0]: Winner(*row[1:4]) for row in rows}, large: {row[0]: Winner(*row[4:]) for row in rows}}
    return Winners(totals[old], winners[old]), Winners(totals[new], winners[new])


def _of_compiler(side: Wanted, version: str) -> Winners:
    """A version stands for every compiler whose name holds it."""
    trials = tables.trials
    columns = tables.problems.c.network_config, trials.c.solver, trials.c.config, trials.c.time_us
    query = sa.select(*columns).select_from(trials.join(tables.problems).join(tables.devices))
    query = query.where(tables.devices.c.key == side.device, trials.c.outcome == Outcome.OK.value)
    query = query.where(trials.c.compiler.contains(version, autoescape=True)).order_by(trials.c.time_us.desc())
    if not (winners := {problem: Winner(*rest) for problem, *rest in side.connection.execute(query)}):
        raise _no_version(side, tables.OWN_LIBRARY)
    return Winners(len(winners), winners)
