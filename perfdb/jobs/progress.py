"""How a job's tasks advance, and how its budget is shared.

Every problem first gets a plain find. Then the searches run, the most hopeful first. A task may be started twice,
after a worker was taken for dead, so each write here holds only while the task is still in the state it started in.
"""

from __future__ import annotations

import time
from typing import Any, NamedTuple

import sqlalchemy as sa

from hipfind.perfdb.db.database import Database
from hipfind.perfdb.jobs.records import ACTIVE, JobTerms, Task
from hipfind.perfdb.jobs.store import TERMS
from hipfind.perfdb.jobs.tables import jobs, tasks

_LEAST_SEARCH_S = 1.0
"""A shorter search would end before its first compiles had."""
_DEFAULT_BUDGET_S, _DEFAULT_S_PER_PROBLEM = 180.0, 3.5
"""A tuning job that names no budget may take the larger of the two, so that a whole model takes minutes."""


class Turn(NamedTuple):
    """A task in one of its two stages."""

    job_id: str
    position: int
    state: str


class Progress:
    def __init__(self, database: Database) -> None:
        self._database = database

    def due(self, job_id: str, count: int) -> dict[Turn, str]:
        """The job's next turns, those under way included, each with its network config."""
        with self._database.read() as connection:
            for state, order in (("waiting", tasks.c.position.asc()), ("found", tasks.c.hope_us.desc())):
                query = sa.select(*tasks.c["position", "network_config"]).where(_in_state(job_id, state))
                if rows := connection.execute(query.order_by(order).limit(count)).all():
                    return {Turn(job_id, position, state): network_config for position, network_config in rows}
        return {}

    def is_wanted(self, turn: Turn) -> bool:
        with self._database.read() as connection:
            return bool(connection.scalar(sa.select(_active(turn.job_id).exists() & sa.exists().where(_is(turn)))))

    def start(self, turn: Turn) -> tuple[JobTerms, Task] | None:
        """None if the turn is over or its job has ended. Under a budget, a search's task comes with its limit."""
        with self._database.write() as connection:
            row = connection.execute(_active(turn.job_id)).mappings().first()
            if row is None:
                return None
            job = JobTerms(**row)
            connection.execute(jobs.update().where(jobs.c.id == job.id).values(state="running"))
            if turn.state == "found" and (budget_s := _budget_s(connection, job)):
                _allot(connection, turn, budget_s)
            row = connection.execute(tasks.select().where(_is(turn))).mappings().first()
            return (job, Task(**row)) if row else None

    def note(self, turn: Turn, **values: Any) -> None:
        """Sets columns of the task, and ends the job if that was its last."""
        with self._database.write() as connection:
            connection.execute(tasks.update().where(_is(turn)).values(values))
            if "state" in values:
                _end_if_complete(connection, turn.job_id)


def count_trials(turn: Turn, connection: sa.Connection, added: int) -> None:
    """Runs in the transaction that stores them, so the count is right wherever a worker stops."""
    task = tasks.update().filter_by(job_id=turn.job_id, position=turn.position)
    connection.execute(task.values(trials=tasks.c.trials + added))


def _active(job_id: str) -> sa.Select[Any]:
    return TERMS.where(jobs.c.id == job_id, jobs.c.state.in_(ACTIVE))


def _in_state(job_id: str, *states: str) -> sa.ColumnElement[bool]:
    return (tasks.c.job_id == job_id) & tasks.c.state.in_(states)


def _is(turn: Turn) -> sa.ColumnElement[bool]:
    return _in_state(turn.job_id, turn.state) & (tasks.c.position == turn.position)


def _budget_s(connection: sa.Connection, job: JobTerms) -> float | None:
    if job.budget_s is not None or job.effort != "tune":
        return job.budget_s
    problems = connection.execute(sa.select(sa.func.count()).where(tasks.c.job_id == job.id)).scalar_one()
    return max(_DEFAULT_BUDGET_S, _DEFAULT_S_PER_PROBLEM * problems)


def _allot(connection: sa.Connection, turn: Turn, budget_s: float) -> None:
    """Gives a search its share of what is left, so what earlier ones did not use is not lost."""
    unallotted = _in_state(turn.job_id, "found") & tasks.c.limit_s.is_(None)
    hope_us = connection.scalar(sa.select(tasks.c.hope_us).where(_is(turn), unallotted))
    if hope_us is None:
        return
    promised = sa.func.sum(sa.func.coalesce(tasks.c.limit_s, tasks.c.spent_s))
    left_s = budget_s - connection.execute(sa.select(promised).where(tasks.c.job_id == turn.job_id)).scalar_one()
    if left_s < _LEAST_SEARCH_S / 2:
        connection.execute(tasks.update().where(unallotted).values(state="done"))
        _end_if_complete(connection, turn.job_id)
        return
    all_hope_us = connection.execute(sa.select(sa.func.sum(tasks.c.hope_us)).where(unallotted)).scalar_one()
    share_s = max(left_s * hope_us / all_hope_us, min(left_s, _LEAST_SEARCH_S))
    connection.execute(tasks.update().where(_is(turn)).values(limit_s=tasks.c.spent_s + share_s))


def _end_if_complete(connection: sa.Connection, job_id: str) -> None:
    """It ends a cancelled job too, whose last task was finishing just then: there would be nothing to resume."""
    state = sa.case((sa.exists().where(_in_state(job_id, "done")), "done"), else_="failed")
    complete = jobs.update().where(jobs.c.id == job_id, ~sa.exists().where(_in_state(job_id, "waiting", "found")))
    connection.execute(complete.values(state=state, ended_at=time.time()))
