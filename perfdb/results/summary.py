"""Reading a problem's history, and keeping its row in `results` in step with it."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from hipfind.kernels.device import Device
from hipfind.perfdb.db import tables
from hipfind.perfdb.db.database import tick, upsert
from hipfind.perfdb.results import rows
from hipfind.perfdb.results.counting import count
from hipfind.perfdb.results.history import EFFORTS, History, best_of_each_solver
from hipfind.solvers.problem import Problem

_PROBLEM_IDS = (
    sa.select(tables.problems.c.id, tables.problems.c.network_config, tables.devices.c.id)
    .where(
        tables.problems.c.network_config.in_(sa.bindparam("network_configs", expanding=True)),
        tables.devices.c.key == sa.bindparam("device_key"),
    )
    .select_from(tables.problems.join(tables.devices, sa.true()))
)
_TICK = sa.select(tables.clock.c.tick)


def _of_problems(table: sa.Table, *columns: Any) -> sa.Select[*tuple[Any, ...]]:
    wanted = table.c.problem_id.in_(sa.bindparam("problem_ids", expanding=True))
    return sa.select(table.c.problem_id, *columns).where(wanted, table.c.device_id == sa.bindparam("device_id"))


_TRIALS = _of_problems(tables.trials, *rows.TRIAL_COLUMNS).order_by(tables.trials.c.id)
_SEARCHES = _of_problems(tables.searches, *rows.SEARCH_COLUMNS)
_BASELINES = _of_problems(tables.baselines, tables.baselines.c.facts).order_by(tables.baselines.c.measured_at.desc())


def read_histories(connection: sa.Connection, problems: Sequence[Problem], device_key: str) -> list[History]:
    """One for each problem, in order. Many take hardly more queries than one."""
    now = connection.execute(_TICK).scalar_one()
    names = [problem.network_config for problem in problems]
    histories = {name: History(problem, now) for name, problem in zip(names, problems, strict=True)}
    for some in rows.in_parts(list(histories)):
        found = connection.execute(_PROBLEM_IDS, {"network_configs": some, "device_key": device_key}).all()
        if not found:
            continue
        by_id = {problem_id: histories[name] for problem_id, name, _ in found}
        subjects = {"problem_ids": list(by_id), "device_id": found[0][2]}
        for problem_id, *row in connection.execute(_TRIALS, subjects):
            history = by_id[problem_id]
            history.trials.append(rows.read_trial(row, history.problem.network_config))
        for problem_id, *row in connection.execute(_SEARCHES, subjects):
            by_id[problem_id].searches.append(rows.read_search(row))
        for problem_id, facts in connection.execute(_BASELINES, subjects):
            by_id[problem_id].baselines.append(rows.read_baseline(facts))
    return [histories[name] for name in names]


def summarise(connection: sa.Connection, problem: Problem, device: Device, complete: bool = True) -> None:
    """Rewrites the row in `results`, which also tells running engines. Call it after changing trials or searches."""
    key = rows.device_key(device)
    [history] = read_histories(connection, [problem], key)
    counted = count(history, device, compiler=None)
    # The host that writes may lack the solvers that others have, and their results must still be listed.
    leader = counted.leader()
    others = [] if counted.current else best_of_each_solver(stored.trial for stored in history.trials)
    winner = leader[0] if leader else next(iter(others), None)
    searches = counted.searches or counted.former_searches or history.searches
    facets = rows.problem_row(problem)
    summary = {
        "problem_id": rows.ensure_problem(connection, problem),
        "device_id": rows.ensure_device(connection, key),
        "library": tables.OWN_LIBRARY,
        **{name: facets[name] for name in rows.FACETS},
        **{name: getattr(winner, name, None) for name in ("solver", "time_us", "workspace_bytes")},
        "config": rows.canonical_json(winner.config) if winner else None,
        "effort": max((search.effort for search in searches), key=EFFORTS.index, default=None),
        "complete": complete,
        "updated_at": time.time(),
        "tick": tick(connection),
    }
    upsert(connection, tables.results, [summary])


def touch(connection: sa.Connection, problem_id: int, device_id: int, **values: Any) -> sa.Row[Any] | None:
    """Tells running engines of a change that leaves the winner as it is. Returns the row, if there is one."""
    results = tables.results
    mine = results.update().where(rows.about(results, problem_id, device_id), results.c.library == tables.OWN_LIBRARY)
    changed = mine.values(tick=tick(connection), updated_at=time.time(), **values)
    return connection.execute(changed.returning(results)).first()
