"""Jobs: submitting a workload, following and steering its tuning, and the workers that do it."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Query, Response
from pydantic import Field

from hipfind.engine.engine import Engine
from hipfind.engine.errors import BusyError
from hipfind.engine.jobs.node import MAX_PRIORITY
from hipfind.engine.models import AnswerModel, RequestModel
from hipfind.kernels.errors import HipfindError
from hipfind.perfdb.jobs.records import ACTIVE, Job, JobDetails, JobReport, JobState
from hipfind.perfdb.jobs.store import fingerprint
from hipfind.perfdb.results.rows import device_key
from hipfind.service.http.errors import ApiError
from hipfind.service.http.routing import EventStream, Service, api_router, event
from hipfind.solvers.find import Effort
from hipfind.solvers.spelling.values import shown
from hipfind.solvers.spelling.workload import TooManyProblemsError, read_workload

router = api_router("jobs")

_WATCH_S = 0.25
_KEEP_ALIVE_S = 15.0
Offset = Annotated[int, Query(ge=0, le=2**31)]


class JobRequest(RequestModel):
    workload: Annotated[str, Field(examples=["conv -n 1 -c 8 -H 9 -W 9 -k 8 -y 3 -x 3 -p 1 -q 1 -F 1"])]
    """Any text that holds problems: an MIOpen log, driver lines, network configs or JSON Lines."""
    name: Annotated[str, Field(max_length=200, pattern=r"^[^\x00]*$")] = ""
    device: Annotated[str, Field(max_length=200)] | None = None
    effort: Effort = "tune"
    budget_s: Annotated[float, Field(strict=True, gt=0, le=2**53)] | None = None
    """Seconds of measuring, summed over the workers. Every problem gets a plain find even if that takes longer.

    Without it, effort `tune` has 3.5 s a problem and at least 180 s, and ends each search after 48 trials.
    """
    priority: Annotated[int, Field(strict=True, ge=-MAX_PRIORITY, le=MAX_PRIORITY)] = 0
    """Higher goes first."""
    baseline: Annotated[bool, Field(strict=True)] = True
    """Also times PyTorch's own operations, on workers that have PyTorch."""
    carry_on: Annotated[bool, Field(strict=True)] = False
    """If the last job with these problems, device, effort and budget did not finish, resumes that one instead."""


class JobList(AnswerModel):
    jobs: list[Job]


class WorkerInfo(AnswerModel):
    id: str
    host: str
    device: str
    started_at: float
    seen_at: float


class WorkerList(AnswerModel):
    workers: list[WorkerInfo]


@router.post("/jobs", status_code=202)
def submit_job(request: JobRequest, service: Service, response: Response) -> JobDetails:
    """Queues a workload for tuning. A job for a device whose workers are all away waits for one."""
    service.database.require_writable()
    device, jobs = service.devices.resolve(request.device), service.node.jobs
    if not (service.devices.is_attached(device) or device.model):
        raise HipfindError(f"no worker has ever had a {device.name}: start `hipfind worker` on a machine that has one")
    if not request.carry_on:
        _check_room(service)
    try:
        workload = read_workload(request.workload, service.settings.limits.max_job_problems)
    except TooManyProblemsError as error:
        raise ApiError(413, f"{error} (max_job_problems)") from None
    if not workload.entries:
        raise HipfindError(workload.why_empty())

    service.node.join()
    key, effort, budget_s = device_key(device), request.effort, request.budget_s
    job_id = jobs.unfinished_twin(fingerprint(workload, key, effort, budget_s)) if request.carry_on else None
    if job_id:
        _reopen(service, job_id, priority=request.priority)
    else:
        _check_room(service)
        job_id = jobs.create(
            workload,
            name=request.name,
            device_key=key,
            effort=effort,
            budget_s=budget_s,
            priority=request.priority,
            baseline=request.baseline,
        )
        service.node.serve(job_id)
    response.headers["Location"] = f"/v1/jobs/{job_id}"
    return jobs.details(_job(service, job_id))


@router.get("/jobs")
def list_jobs(
    service: Service,
    state: Annotated[list[JobState] | None, Query()] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    offset: Offset = 0,
) -> JobList:
    """Newest first."""
    return JobList(jobs=service.node.jobs.newest(state or (), limit, offset))


@router.get("/jobs/{job_id}")
def get_job(job_id: str, service: Service) -> JobDetails:
    """A job's progress, with the lines that could not be read and the problems that failed."""
    return service.node.jobs.details(_job(service, job_id))


@router.get("/jobs/{job_id}/report")
def job_report(
    job_id: str, service: Service, limit: Annotated[int | None, Query(ge=1, le=2**31)] = None, offset: Offset = 0
) -> JobReport:
    """The job, with each problem's time before and after."""
    jobs = service.node.jobs
    return JobReport(**dict(jobs.details(_job(service, job_id))), problems=jobs.tasks(job_id, limit, offset))


@router.get("/jobs/{job_id}/events", response_class=EventStream, responses=EventStream.DESCRIBED)
def watch_job(job_id: str, service: Service) -> EventStream:
    """Server-sent `job` events: the job as it is now and after each change, until it ends."""

    async def changes(job: Job) -> AsyncIterator[bytes]:
        sent, sent_at = None, 0.0
        while True:
            if job != sent or time.monotonic() - sent_at > _KEEP_ALIVE_S:
                yield event("job", job.model_dump_json().encode())
                sent, sent_at = job, time.monotonic()
            if job.state not in ACTIVE or service.stopping.is_set():
                return
            await asyncio.sleep(_WATCH_S)
            job = await asyncio.to_thread(_job, service, job_id)

    return EventStream(changes(_job(service, job_id)))


@router.post("/jobs/{job_id}/cancel")
def cancel_job(job_id: str, service: Service) -> Job:
    """Stops the job after the trials under way, and keeps what it measured. A job that has ended is left as it is."""
    service.node.jobs.cancel(_job(service, job_id).id)
    return _job(service, job_id)


@router.post("/jobs/{job_id}/resume")
def resume_job(job_id: str, service: Service) -> Job:
    """Carries on with a cancelled job."""
    return _reopen(service, job_id)


@router.post("/jobs/{job_id}/retry")
def retry_job(job_id: str, service: Service) -> Job:
    """Queues the job's failed problems again, and resumes it."""
    return _reopen(service, job_id, retry=True)


@router.get("/workers")
def list_workers(service: Service) -> WorkerList:
    """The workers that are alive. A service with a device is one of them once it has had a job or met another."""
    living, _ = service.node.roster.read()
    rows = (worker._asdict() | {"device": device_key(worker.device)} for worker in living)
    return WorkerList(workers=list(map(WorkerInfo.model_validate, rows)))


def _job(service: Engine, job_id: str) -> Job:
    if job := re.fullmatch(r"[0-9a-f]+", job_id) and service.node.jobs.get(job_id):
        return job
    raise ApiError(404, f"there is no job {shown(job_id)}")


def _check_room(service: Engine) -> None:
    limit = service.settings.limits.max_queued_jobs
    if len(service.node.jobs.active()) >= limit:
        raise BusyError(f"the limit of {limit} jobs that have not ended is reached (max_queued_jobs)")


def _reopen(service: Engine, job_id: str, retry: bool = False, priority: int | None = None) -> Job:
    job = _job(service, job_id)
    if job.state not in ACTIVE:
        _check_room(service)
    service.node.join()
    service.node.jobs.reopen(job_id, retry=retry, priority=job.priority if priority is None else priority)
    service.node.serve(job_id)
    return _job(service, job_id)
