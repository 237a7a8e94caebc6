"""Jobs over HTTP, on one service with SQLite."""

import json

import pytest

from hipfind.solvers.find import torch_version
from hipfind.solvers.parse import parse_problem
from support.jobs import job_when, report_at_end, stored_trials, submit
from support.paced import CONFIGS, PACED, line
from support.services import served, service
from support.tools import require

UNSUPPORTED = "convint8 -n 1 -c 8 -H 9 -W 9 -k 8 -y 3 -x 3 -F 1"


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    limits = ("--max-queued-jobs", "2", "--max-job-problems", "60")
    with served(db := tmp_path_factory.mktemp("jobs") / "perf.db", *limits, command=PACED) as http:
        http.db = db
        yield http


def test_a_log_is_tuned_and_reported_and_bad_lines_stop_nothing(http):
    log = ["\ufeffepoch 1", f"MIOpen(HIP): Command [Reduce] ./bin/MIOpenDriver {line(11)}", "conv -n x", UNSUPPORTED]
    job_id = submit(http, workload="\r\n".join([*log, line(12), line(11), line(11)]), name="<b>run</b>", effort="tune")
    with http.stream("GET", f"/v1/jobs/{job_id}/events") as stream:
        events = [json.loads(text[5:]) for text in stream.iter_lines() if text.startswith("data:")]
    progress = [event["progress"] for event in events]
    assert progress == sorted(progress) and progress[0] < progress[-1] == 1

    report = report_at_end(http, job_id)
    assert [report[name] for name in ("name", "state", "total", "done", "failed")] == ["<b>run</b>", "done", 3, 2, 1]
    assert [(skip["line"], skip["kind"]) for skip in report["skipped"]] == [(1, "noise"), (3, "unreadable")]
    assert [(each["line"], "int8" in each["reason"]) for each in report["failures"]] == [(4, True)]
    tuned = {each["line"]: each for each in report["problems"] if each["state"] == "done"}
    assert (tuned[2]["calls"], tuned[5]["calls"], tuned[2]["before_config"]) == (3, 1, {"pace": 0})
    for when in ("before_us", "after_us"):
        assert report[when] == pytest.approx(3 * tuned[2][when] + tuned[5][when])
    answer = http.post("/v1/find", json={"problem": line(11), "effort": "tune"}).json()
    assert (answer["source"], answer["winner"]["time_us"]) == ("stored", tuned[2]["after_us"])

    again = report_at_end(http, submit(http, [11, 12], effort="tune"))
    assert (again["done"], again["trials"], again["before_us"]) == (2, 0, again["after_us"])


def test_a_report_gives_the_gain_over_pytorch(http):
    require(torch_version(), "needs PyTorch")
    report = report_at_end(http, submit(http, [13, 13], effort="find", baseline=True))
    [problem] = report["problems"]
    assert report["baseline_us"] == pytest.approx(2 * problem["baseline_us"])
    assert report["baseline_speedup"] == pytest.approx(problem["baseline_us"] / problem["after_us"], rel=0.01)


def test_cancel_stops_the_work_and_resume_finishes_it(http):
    job_id = submit(http, range(20, 26))
    job_when(http, job_id, lambda job: job["trials"])
    assert http.post(f"/v1/jobs/{job_id}/cancel").json()["state"] == "cancelled"
    report_at_end(http, submit(http, [19]))  # the device has moved on
    stopped = http.get(f"/v1/jobs/{job_id}").json()
    assert (stopped["state"], stopped["done"] < 6) == ("cancelled", True)
    widths = {parse_problem(line(width)).network_config for width in range(20, 26)}
    assert stopped["trials"] == sum(name in widths for name, _ in stored_trials(http.db).values())
    assert job_id in [job["id"] for job in http.get("/v1/jobs", params={"state": "cancelled"}).json()["jobs"]]

    assert http.post(f"/v1/jobs/{job_id}/resume").json()["state"] == "queued"
    report = report_at_end(http, job_id)
    assert (report["state"], report["done"]) == ("done", 6)
    assert report["trials"] == 6 * CONFIGS
    assert http.post(f"/v1/jobs/{job_id}/cancel").json()["state"] == "done"


def test_each_stored_trial_is_counted_by_one_job_only(http):
    http.post("/v1/find", json={"problem": line(50)}).raise_for_status()
    before = len(stored_trials(http.db))
    reports = [report_at_end(http, job_id) for job_id in [submit(http, [50]), submit(http, [50])]]
    assert sum(report["trials"] for report in reports) == len(stored_trials(http.db)) - before > 0


def test_a_higher_priority_and_an_interactive_find_go_first_and_the_queue_has_a_limit(http):
    low = submit(http, range(100, 160))
    job_when(http, low, lambda job: job["trials"])
    high = submit(http, [30, 31], priority=5)
    refused = http.post("/v1/jobs", json={"workload": line(32)})
    assert (refused.status_code, "Retry-After" in refused.headers) == (429, True)
    assert http.post("/v1/find", json={"problem": line(33)}).json()["source"] == "measured"
    assert report_at_end(http, high)["done"] == 2
    assert http.post(f"/v1/jobs/{low}/cancel").json()["done"] == 0


def test_a_job_fails_only_if_every_problem_does_and_retry_runs_them_again(http):
    job_id = submit(http, workload=UNSUPPORTED)
    first = report_at_end(http, job_id)
    assert first["state"] == http.post(f"/v1/jobs/{job_id}/resume").json()["state"] == "failed"
    assert http.post(f"/v1/jobs/{job_id}/retry").json()["ended_at"] != first["ended_at"]
    assert report_at_end(http, job_id)["failed"] == 1


def test_a_spent_budget_still_leaves_every_problem_a_stored_answer(http):
    report = report_at_end(http, submit(http, [40, 41], budget_s=0.001))
    assert (report["state"], report["done"], report["trials"] < 2 * CONFIGS) == ("done", 2, True)
    assert http.post("/v1/find", json={"problem": line(41)}).json()["source"] == "stored"


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"workload": "nothing here"}, 422, "line 1: it names no problem"),
        ({"workload": "\n".join(map(line, range(2, 70)))}, 413, "max_job_problems"),
        ({"device": "gfx942:304"}, 422, "no worker has ever had a gfx942:304"),
        ({"budget_s": 0}, 422, "budget_s"),
    ],
)
def test_a_refusal_names_its_cause(http, fields, status, cause):
    response = http.post("/v1/jobs", json={"workload": line(9), **fields})
    assert (response.status_code, cause in response.json()["detail"]) == (status, True)


@pytest.mark.parametrize("path", ["/v1/jobs/abc123", "/v1/jobs/%00/events", "/v1/jobs/x/report"])
def test_an_unknown_job_is_not_found(http, path):
    assert http.get(path).status_code == 404


def test_jobs_go_on_after_the_queue_file_is_deleted(http):
    assert report_at_end(http, submit(http, [91], effort="find"))["state"] == "done"
    (queue := http.db.with_name("perf.db-queue")).unlink()
    assert report_at_end(http, submit(http, [92], effort="find"))["state"] == "done"
    assert queue.exists() and http.get("/healthz").status_code == 200


def test_a_damaged_queue_file_is_named_and_no_job_is_made(tmp_path):
    (tmp_path / "perf.db-queue").write_text("not a database" * 100)
    with service(tmp_path / "perf.db") as http:
        response = http.post("/v1/jobs", json={"workload": line(9)})
        assert (response.status_code, "perf.db-queue" in response.json()["detail"]) == (503, True)
        assert http.get("/v1/jobs").json() == {"jobs": []}
