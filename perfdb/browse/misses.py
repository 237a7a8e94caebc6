"""What callers asked for: how often it was stored, and which of their misses have not been tuned since."""

from __future__ import annotations

import sqlalchemy as sa
from pydantic import BaseModel, ConfigDict, Field

from hipfind.perfdb.db.tables import OWN_LIBRARY, demand, devices, problems, results
from hipfind.perfdb.jobs.records import ACTIVE
from hipfind.perfdb.jobs.tables import jobs, tasks


class Miss(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    network_config: str
    device: str
    library: str
    hits: int
    misses: int
    flops: float
    solver: str | None
    time_us: float | None
    """What a plain find has measured since. Null where the problem is still missing."""
    asked_at: float
    has_failed: bool = Field(False, exclude=True)
    """Whether a find has run to its end, and no solver had a right result."""
    job_id: str | None = None
    """A queued or running job that will tune it."""
    obstacle: str | None = None
    """Why tuning it would fail."""


_SAME = sa.and_(*(column == results.c[column.name] for column in demand.primary_key))
_UNTUNED = results.c.time_us.is_(None) | (
    (demand.c.library == OWN_LIBRARY) & (sa.func.coalesce(results.c.effort, "find") == "find")
)
_MISSES = (
    sa.select(
        devices.c.key.label("device"),
        *problems.c["network_config", "flops"],
        *demand.c["library", "hits", "misses", "asked_at"],
        *results.c["solver", "time_us"],
        sa.func.coalesce(results.c.complete & results.c.time_us.is_(None), False).label("has_failed"),
    )
    .select_from(demand.join(problems).join(devices).outerjoin(results, _SAME))
    .where(demand.c.misses > 0, _UNTUNED)
)
_COST = (demand.c.hits + demand.c.misses) * sa.func.coalesce(results.c.time_us, problems.c.flops)


def hits_and_misses(connection: sa.Connection) -> tuple[int, int]:
    hits, misses = connection.execute(sa.select(sa.func.sum(demand.c.hits), sa.func.sum(demand.c.misses))).one()
    return int(hits or 0), int(misses or 0)


def costly_misses(
    connection: sa.Connection, device: str | None, library: str | None, limit: int, offset: int
) -> tuple[int, list[Miss]]:
    """How many there are, and a page: the missing by requests times FLOPs, then the rest by requests times time."""
    wanted = ((devices.c.key, device), (demand.c.library, library))
    query = _MISSES.where(*(column == value for column, value in wanted if value))
    total = connection.execute(sa.select(sa.func.count()).select_from(query.subquery())).scalar_one()
    ordered = query.order_by(results.c.time_us.is_not(None), _COST.desc(), *demand.primary_key)
    page = [Miss(**row) for row in connection.execute(ordered.limit(limit).offset(offset)).mappings()]
    tuning = tuning_jobs(connection, [miss.network_config for miss in page])
    for miss in page:
        miss.job_id = tuning.get((miss.network_config, miss.device)) if miss.library == OWN_LIBRARY else None
    return total, page


def tuning_jobs(connection: sa.Connection, network_configs: list[str]) -> dict[tuple[str, str], str]:
    """By network config and device."""
    searching = sa.select(jobs.c.id).where(jobs.c.state.in_(ACTIVE), jobs.c.effort != "find")
    query = sa.select(tasks.c.network_config, jobs.c.device, jobs.c.id).join_from(tasks, jobs)
    query = query.where(tasks.c.job_id.in_(searching), tasks.c.state.in_(("waiting", "found")))
    found = connection.execute(query.where(tasks.c.network_config.in_(network_configs)))
    return {(name, device): job_id for name, device, job_id in found}
