"""Submitting and following jobs, starting workers, and reading what they stored."""

import subprocess
from contextlib import contextmanager

from hipfind.perfdb.db.database import Database
from hipfind.perfdb.db.tables import problems, trials
from support.paced import CONFIGS, PACED, line
from support.services import wait_for


def submit(http, widths=(), **fields):
    """It asks for no baseline unless told to, since that would start PyTorch in every worker."""
    usual = {"workload": "\n".join(map(line, widths)), "effort": "exhaustive", "baseline": False}
    response = http.post("/v1/jobs", json=usual | fields)
    assert response.status_code == 202, response.text
    return response.json()["id"]


def job_when(http, job_id, condition):
    return wait_for(lambda: condition(job := http.get(f"/v1/jobs/{job_id}").json()) and job)


def report_at_end(http, job_id):
    job_when(http, job_id, lambda job: job["state"] not in ("queued", "running"))
    return http.get(f"/v1/jobs/{job_id}/report").json()


def stored_trials(db):
    """The id of each trial's row, and what it is a trial of."""
    with Database(db) as database, database.read() as connection:
        rows = connection.execute(trials.join(problems).select())
        return {row.id: (row.network_config, row.config) for row in rows}


def assert_each_trial_stored_once(db, job, earlier):
    """`earlier` is what was stored at an interruption, which must have come in mid-job."""
    stored = stored_trials(db)
    assert 0 < len(earlier) < len(stored) == len(set(stored.values())) == job["total"] * CONFIGS == job["trials"]
    assert earlier.items() <= stored.items()


@contextmanager
def worker(db, *flags):
    process = subprocess.Popen([*PACED, "worker", "--db", db, "--device", "cpu", *flags])
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()


def wait_for_workers(http, count):
    wait_for(lambda: len(http.get("/v1/workers").json()["workers"]) == count)
