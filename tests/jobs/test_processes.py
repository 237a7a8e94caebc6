"""Nothing that is done to a process loses work: real services, workers and commands, killed in mid-job."""

import json
import signal
import subprocess

import numpy as np

from hipfind.client import Client
from hipfind.perfdb.db.database import Database
from support.jobs import (
    assert_each_trial_stored_once,
    job_when,
    report_at_end,
    stored_trials,
    submit,
    wait_for_workers,
    worker,
)
from support.paced import PACED, line
from support.services import served, wait_for
from support.tools import thorough


def test_a_job_finishes_after_its_service_is_killed(tmp_path):
    db = tmp_path / "perf.db"
    with served(db, command=PACED) as http:
        job_id = submit(http, range(10, 15))
        wait_for(lambda: len(stored_trials(db)) > 7)
        http.process.kill()
    earlier = stored_trials(db)
    with served(db, command=PACED) as http:
        report = report_at_end(http, job_id)
    assert (report["state"], report["done"]) == ("done", 5)
    assert_each_trial_stored_once(db, report, earlier)


@thorough
def test_two_jobs_for_one_problem_count_each_trial_once_across_a_restart(tmp_path):
    db = tmp_path / "perf.db"
    with served(db, command=PACED) as http:
        job_ids = [submit(http, [10]), submit(http, [10])]
        wait_for(lambda: len(stored_trials(db)) > 2)
        http.process.kill()
    with served(db, command=PACED) as http:
        assert sum(report_at_end(http, job_id)["trials"] for job_id in job_ids) == len(stored_trials(db))


def test_two_workers_on_postgresql_share_a_job_and_one_is_killed_for_good(postgres_url, tmp_path):
    db = postgres_url
    with (
        served(db, "--device", "none", command=PACED, log_path=tmp_path / "log") as http,
        worker(db) as doomed,
        worker(db),
    ):
        wait_for_workers(http, 2)
        job_id = submit(http, range(10, 18))

        def both_are_searching():
            problems = http.get(f"/v1/jobs/{job_id}/report").json()["problems"]
            configs = [network_config for network_config, _ in stored_trials(db).values()]
            return sum(each["state"] == "found" and configs.count(each["network_config"]) > 1 for each in problems) > 1

        wait_for(both_are_searching)
        doomed.kill()
        earlier = stored_trials(db)
        report = report_at_end(http, job_id)
        wait_for_workers(http, 1)
    assert (report["state"], report["done"]) == ("done", 8)
    assert_each_trial_stored_once(db, report, earlier)


@thorough
def test_a_service_without_a_device_routes_finds_and_jobs_to_the_workers_that_have_one(tmp_path):
    db = tmp_path / "perf.db"
    with served(db, "--device", "none", command=PACED) as http, worker(db):
        with worker(db, "--device", "cpu:gfx1100") as other:
            wait_for_workers(http, 2)
            wait_for(lambda: sum(each["attached"] for each in http.get("/v1/devices").json()["devices"]) == 2)
            long_job = submit(http, range(100, 400), device="cpu-gfx1100:1")
            job_when(http, long_job, lambda job: job["trials"])
            with Client(str(http.base_url)) as client:
                found, y = client.find(line(8), device="cpu-gfx1100:1"), np.zeros(4, np.float32)
                found.invoker(x=np.ones((4, 8), np.float32), y=y)
                assert (found.source, found.device, y.tolist()) == ("measured", "cpu-gfx1100:1", [8] * 4)
            assert http.post(f"/v1/jobs/{long_job}/cancel").json()["done"] == 0  # the find did not wait for it
        assert other.returncode == 0

        waiting = submit(http, [9], device="cpu-gfx1100:1")
        assert report_at_end(http, submit(http, [9], device="cpu:1"))["state"] == "done"
        assert http.get(f"/v1/jobs/{waiting}").json()["state"] == "queued"
        with worker(db, "--device", "cpu:gfx1100"):
            assert job_when(http, waiting, lambda job: job["state"] == "done")["device"].startswith("cpu-gfx1100:1")


@thorough
def test_ctrl_c_keeps_what_tune_measured_and_the_same_command_carries_on(tmp_path):
    db, log = tmp_path / "perf.db", tmp_path / "model.log"
    Database(db).close()
    log.write_text("\n".join(["conv -n x", *map(line, range(10, 15)), line(10)]))
    command = [*PACED, "tune", log, "--db", db, "--device", "cpu", "--effort", "exhaustive", "--no-baseline"]
    # A shell's background job ignores SIGINT, and so would its children.
    with subprocess.Popen(["env", "--default-signal=INT", *command], stderr=subprocess.PIPE, text=True) as first:
        wait_for(lambda: len(stored_trials(db)) > 2)
        first.send_signal(signal.SIGINT)
        said = first.communicate(timeout=60)[1]
    assert first.returncode == 128 + signal.SIGINT
    assert "model.log, line 1:" in said and "the same command carries on" in said and "Traceback" not in said
    earlier = stored_trials(db)

    printed = subprocess.check_output(command, text=True)
    assert "5 of 5 problems done" in printed and "whole workload:" in printed
    assert ["2", "2"] in [row.split()[:2] for row in printed.splitlines()]  # the first problem's line and calls
    (job,) = json.loads(subprocess.check_output([*PACED, "jobs", "list", "--db", db, "--json"]))["jobs"]
    assert job["id"] in said and job["state"] == "done"
    assert_each_trial_stored_once(db, job, earlier)
