"""Creating, reading and steering jobs."""

from __future__ import annotations

import hashlib
import json
import secrets
import time
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from hipfind.perfdb.db.database import Database
from hipfind.perfdb.jobs.records import ACTIVE, Job, JobDetails, JobState, JobTerms, Task
from hipfind.perfdb.jobs.tables import jobs, tasks
from hipfind.solvers.find import Effort
from hipfind.solvers.spelling.workload import Workload

TERMS = sa.select(*jobs.c[tuple(JobTerms.model_fields)])
_LISTED_FAILURES = 1000
_FIND_SHARE = 0.25
"""About how much of a problem's tuning its first find is."""


def _count(state: str) -> sa.Label[int]:
    return sa.func.count().filter(tasks.c.state == state).label(state)


_TOTALS = sa.select(
    tasks.c.job_id,
    sa.func.count().label("total"),
    *map(_count, ("found", "done", "failed")),
    *(sa.func.sum(tasks.c[name]).label(name) for name in ("trials", "spent_s")),
    *(sa.func.sum(tasks.c.calls * tasks.c[name]).label(name) for name in ("before_us", "after_us", "baseline_us")),
    (
        sa.func.sum(tasks.c.calls * tasks.c.baseline_us)
        / sa.func.sum(tasks.c.calls * tasks.c.after_us).filter(tasks.c.baseline_us.is_not(None))
    ).label("baseline_speedup"),
).group_by(tasks.c.job_id)


def fingerprint(workload: Workload, device_key: str, effort: Effort, budget_s: float | None) -> str:
    problems = sorted((entry.problem.network_config, entry.calls) for entry in workload.entries)
    return hashlib.sha256(json.dumps([problems, device_key, effort, budget_s]).encode()).hexdigest()


class JobStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def create(
        self,
        workload: Workload,
        *,
        name: str,
        device_key: str,
        effort: Effort,
        budget_s: float | None,
        priority: int,
        baseline: bool = False,
    ) -> str:
        job_id = secrets.token_hex(6)
        job = {
            "id": job_id,
            "name": name,
            "state": "queued",
            "device": device_key,
            "effort": effort,
            "budget_s": budget_s,
            "priority": priority,
            "baseline": baseline,
            "fingerprint": fingerprint(workload, device_key, effort, budget_s),
            "skipped": [skip._asdict() for skip in workload.skipped],
            "skipped_counts": dict(workload.skipped_counts),
            "notes": workload.listed_notes(),
            "created_at": time.time(),
        }
        rows = [
            {
                "position": position,
                "network_config": each.problem.network_config,
                "line": each.line,
                "calls": each.calls,
            }
            for position, each in enumerate(workload.entries)
        ]
        with self._database.write() as connection:
            connection.execute(jobs.insert(), job)
            fresh = tasks.insert().values(job_id=job_id, state="waiting", hope_us=0.0, spent_s=0.0, trials=0)
            connection.execute(fresh, rows)
        return job_id

    def unfinished_twin(self, same_fingerprint: str) -> str | None:
        """The id of the latest job that asks for the same work, unless it has run to its end."""
        query = TERMS.where(jobs.c.fingerprint == same_fingerprint).order_by(jobs.c.created_at.desc())
        with self._database.read() as connection:
            latest = connection.execute(query).first()
        return latest.id if latest and latest.state in (*ACTIVE, "cancelled") else None

    def active(self) -> list[JobTerms]:
        """In the order in which they are served."""
        query = TERMS.where(jobs.c.state.in_(ACTIVE)).order_by(jobs.c.priority.desc(), jobs.c.created_at)
        with self._database.read() as connection:
            return [JobTerms(**row) for row in connection.execute(query).mappings()]

    def get(self, job_id: str) -> Job | None:
        with self._database.read() as connection:
            return next(iter(_with_totals(connection, TERMS.where(jobs.c.id == job_id))), None)

    def newest(self, states: Sequence[JobState], limit: int, offset: int) -> list[Job]:
        query = TERMS.where(jobs.c.state.in_(states)) if states else TERMS
        with self._database.read() as connection:
            return _with_totals(connection, query.order_by(jobs.c.created_at.desc()).limit(limit).offset(offset))

    def details(self, job: Job) -> JobDetails:
        failed = sa.select(*tasks.c["line", "network_config"], tasks.c.error.label("reason"))
        failed = failed.where(tasks.c.job_id == job.id, tasks.c.state == "failed").order_by(tasks.c.position)
        with self._database.read() as connection:
            reading = connection.execute(
                sa.select(*jobs.c["skipped", "skipped_counts", "notes"]).filter_by(id=job.id)
            ).one()
            failures = [dict(row) for row in connection.execute(failed.limit(_LISTED_FAILURES)).mappings()]
        return JobDetails.model_validate(dict(job) | reading._asdict() | {"failures": failures})

    def tasks(self, job_id: str, limit: int | None, offset: int) -> list[Task]:
        order = (tasks.c.calls * tasks.c.after_us).desc().nulls_last(), tasks.c.position
        query = tasks.select().where(tasks.c.job_id == job_id).order_by(*order).limit(limit).offset(offset)
        with self._database.read() as connection:
            return [Task(**row) for row in connection.execute(query).mappings()]

    def cancel(self, job_id: str) -> None:
        with self._database.write() as connection:
            active = jobs.update().where(jobs.c.id == job_id, jobs.c.state.in_(ACTIVE))
            connection.execute(active.values(state="cancelled", ended_at=time.time()))

    def reopen(self, job_id: str, *, retry: bool = False, **changes: Any) -> None:
        """Queues the job again if it has work left. With `retry`, its failed problems are such work."""
        with self._database.write() as connection:
            if retry:
                failed = tasks.update().where(tasks.c.job_id == job_id, tasks.c.state == "failed")
                connection.execute(failed.values(state="waiting", error=None, hope_us=0.0))
            left = sa.exists().where(tasks.c.job_id == job_id, tasks.c.state.in_(("waiting", "found")))
            state = sa.case((jobs.c.state.in_(ACTIVE), jobs.c.state), else_="queued")
            reopened = jobs.update().where(jobs.c.id == job_id, left)
            connection.execute(reopened.values(state=state, ended_at=None, **changes))


def _with_totals(connection: sa.Connection, query: sa.Select[Any]) -> list[Job]:
    found = {row["id"]: row for row in connection.execute(query).mappings()}
    totals = {row["job_id"]: row for row in connection.execute(_TOTALS.where(tasks.c.job_id.in_(found))).mappings()}

    def progress(row: sa.RowMapping) -> float:
        return float((row["done"] + row["failed"] + _FIND_SHARE * row["found"]) / row["total"])

    return [Job(**terms, **totals[job_id], progress=progress(totals[job_id])) for job_id, terms in found.items()]
