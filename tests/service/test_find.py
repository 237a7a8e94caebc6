"""What a find answers in each mode, and when it measures."""

import hashlib
import json
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from hipfind.engine.models import Answer
from hipfind.perfdb.db.database import Database
from hipfind.perfdb.results.store import Store
from hipfind.solvers.find.trial import Outcome
from hipfind.solvers.parse import parse_problem
from support.made_up import store_times, trial_of
from support.row_sums import line
from support.services import find, metric, refusal, service, wait_for


def ranking(answer):
    return [each["solver"] for each in answer["candidates"]]


def reasons(answer):
    return {each["solver"]: each["reason"] for each in answer["rejected"]}


def measured_at(http, problem):
    record = http.context.store.history(parse_problem(problem), http.context.measurer.device.id)
    return {stored.trial.solver: stored.measured_at for stored in record.trials}


def test_a_new_problem_is_measured_once_and_every_spelling_then_finds_it_stored(http, new):
    first = find(http, new)
    Answer.model_validate(first)
    assert (first["source"], first["winner"]) == ("measured", first["candidates"][0])
    assert {*ranking(first), *reasons(first)} == {"plain", "roomy", "static"}
    assert {"solver", "config", "time_us", "workspace_bytes", "max_error", "invoker"} <= first["winner"].keys()
    times = [each["time_us"] for each in first["candidates"]]
    assert times == sorted(times)
    [parsed] = http.post("/v1/parse", json={"problem": new}).json()["problems"]
    for spelling in (new, new, parsed["network_config"], parsed["problem"], parsed["driver_command"]):
        assert find(http, spelling) == first | {"source": "stored"}


def test_the_code_that_an_answer_names_comes_with_its_digest(http, new):
    response = http.get(f"/v1/code/{find(http, new)['winner']['invoker']['launches'][0]['code']}")
    assert response.content.startswith(b"\x7fELF")
    digest = b64encode(hashlib.sha256(response.content).digest()).decode()
    assert response.headers["repr-digest"] == f"sha-256=:{digest}:"


@pytest.mark.parametrize("mode", ["hybrid", "fast"])
def test_a_stored_answer_obeys_each_callers_limits(http, known, mode):
    for _ in range(2):  # the second time from memory
        for terms, expected in (
            ({}, ["static", "roomy", "plain"]),
            ({"workspace_limit_bytes": 1024}, ["static", "roomy", "plain"]),
            ({"workspace_limit_bytes": 1023}, ["static", "plain"]),
            ({"deterministic": True}, ["roomy", "plain"]),
            ({"deterministic": True, "workspace_limit_bytes": 0}, ["plain"]),
        ):
            answer = find(http, known, mode=mode, **terms)
            assert (answer["source"], ranking(answer)) == ("stored", expected)
    assert "1024 bytes of workspace, and the limit is 0" in reasons(answer)["roomy"]
    assert "not deterministic" in reasons(answer)["static"]


def test_a_find_under_a_limit_does_not_answer_for_callers_without_it(http, new):
    find(http, new, workspace_limit_bytes=0)
    assert "roomy" not in measured_at(http, new)
    assert find(http, new)["source"] == "measured"
    assert "roomy" in measured_at(http, new)


def test_expected_calls_weighs_compile_time_against_run_time(http, known):
    """The static solver saves 1 us a call, and takes 1 s to compile."""
    assert ranking(find(http, known, expected_calls=1)) == ["roomy", "plain", "static"]
    assert ranking(find(http, known, expected_calls=750_000)) == ["roomy", "static", "plain"]
    assert ranking(find(http, known, expected_calls=2_000_000)) == ["static", "roomy", "plain"]


def test_dynamic_hybrid_measures_no_static_solver_but_serves_a_stored_one(http, new, known):
    assert find(http, new, mode="dynamic_hybrid")["source"] == "measured"
    assert measured_at(http, new).keys() == {"plain", "roomy"}
    assert find(http, new, mode="dynamic_hybrid")["source"] == "stored"
    assert find(http, new)["source"] == "measured"
    assert "static" in measured_at(http, new)
    assert find(http, known, mode="dynamic_hybrid")["winner"]["solver"] == "static"


def test_normal_measures_every_time(http, known):
    for _ in range(2):
        before = measured_at(http, known)
        assert find(http, known, mode="normal")["source"] == "measured"
        assert all(at > before[solver] for solver, at in measured_at(http, known).items())


def test_a_greater_effort_measures_more_and_answers_for_a_lesser_one(http, solvers, known, monkeypatch):
    monkeypatch.setattr(solvers["plain"], "variants", range(6))
    answer = find(http, known, effort="exhaustive", trials=True)
    assert (answer["source"], len(answer["trials"])) == ("measured", 8)
    assert find(http, known, effort="tune")["source"] == "stored"


def test_fast_does_not_wait_for_the_device_and_its_miss_is_stored_later(http, new, held):
    with held():
        answer = find(http, new, mode="fast")
    assert answer["source"] in ("default", "predicted")
    assert not {"time_us", "max_error"} & answer["winner"].keys()
    assert http.get(f"/v1/code/{answer['winner']['invoker']['launches'][0]['code']}").status_code == 200
    wait_for(lambda: find(http, new, mode="fast")["source"] == "stored")
    wait_for(lambda: not metric(http, "queued_finds"))


def test_a_wrong_result_is_listed_and_never_wins(http, solvers, known):
    device = http.context.measurer.device
    wrong = trial_of(solvers["static"], device, None, outcome=Outcome.WRONG_RESULT, message="y[3] is 0")
    http.context.store.add_trials(parse_problem(known), device, [wrong])
    answer = find(http, known)
    assert (ranking(answer), reasons(answer)) == (["roomy", "plain"], {"static": "wrong result: y[3] is 0"})


@pytest.mark.parametrize("change", [{"version": 2}, {"variants": (1,)}, {"source_hash": lambda device: "edited"}])
def test_only_a_changed_solver_is_measured_again(http, solvers, known, monkeypatch, change):
    before = measured_at(http, known)
    for name, value in change.items():
        monkeypatch.setattr(solvers["static"], name, value)
    answer = find(http, known, trials=True)
    [again] = [trial for trial in answer["trials"] if trial["solver"] == "static"]
    assert (answer["source"], again["config"]["variant"]) == ("measured", solvers["static"].variants[0])
    assert again.get("time_us") != 1.0
    assert measured_at(http, known)["static"] > before["static"]
    record = http.context.store.history(parse_problem(known), http.context.measurer.device.id)
    assert len(record.trials) == 4


def test_a_repeated_request_is_validated_as_a_new_one_is(http, known):
    body = json.dumps({"problem": known})
    for _ in range(2):
        assert http.post("/v1/find", content=body).status_code == 200
        assert http.post("/v1/find", content=body, headers={"Content-Type": "text/plain"}).status_code == 415


def test_improving_a_stored_answer_is_neither_a_hit_nor_a_miss(http, known):
    before = http.get("/v1/overview").json()
    find(http, known, mode="normal")
    after = http.get("/v1/overview").json()
    assert (after["hits"], after["misses"]) == (before["hits"], before["misses"])


def test_a_huge_batch_of_tiny_values_is_refused_before_it_is_parsed(http):
    response = http.post("/v1/find/batch", content=b'{"problems":[' + b"{}," * 2_000_000 + b"not JSON")
    assert "max_batch_problems" in refusal(response, 413)
    text = json.dumps({"workload": '{"a", [\\' * 1_500_000})
    assert "max_batch_problems" not in http.post("/v1/coverage", content=text).text


def test_64_identical_finds_share_one_measurement_while_stored_answers_flow(http, new, known, held):
    measurer = http.context.measurer
    with ThreadPoolExecutor(64) as pool:
        with held():
            asked = [pool.submit(find, http, new) for _ in range(64)]
            wait_for(lambda: [each.askers for each in measurer.queue.in_order()] == [64])
            assert find(http, known)["source"] == "stored"
            assert not any(each.done() for each in asked)
        answers = [each.result() for each in asked]
    assert sorted(answer.pop("source") for answer in answers) == ["measured"] + ["stored"] * 63
    assert answers == answers[:1] * 64


def test_an_answer_in_memory_follows_what_another_process_writes(http, known):
    assert find(http, known)["winner"]["solver"] == "static"
    with Database(http.context.settings.db) as other:
        store_times(Store(other), http.context.measurer.device, known, plain=0.5)
    wait_for(lambda: find(http, known)["winner"]["solver"] == "plain")


def test_another_devices_result_is_served_for_that_device_only(http, new):
    gpu = replace(http.context.devices.resolve("gfx942:304"), model="Test card")
    store_times(http.context.store, gpu, new, plain=5.0, roomy=6.0, static=7.0)
    answer = find(http, new, device="gfx942:304")
    assert (answer["source"], answer["device"], answer["winner"]["time_us"]) == ("stored", "gfx942:304", 5.0)
    assert find(http, new)["source"] == "measured"
    elsewhere = http.post("/v1/find", json={"problem": new, "device": "gfx90a:104"})
    assert "neither the service nor a worker has a gfx90a:104" in refusal(elsewhere, 422)


def test_a_batch_keeps_its_order_and_one_failure_stops_nothing(http, new, known):
    body = {"problems": [known, "conv -n 0", new, known], "deterministic": True}
    results = http.post("/v1/find/batch", json=body).json()["results"]
    assert [each.get("source") or each["status"] for each in results] == ["stored", 422, "measured", "stored"]
    assert results[0] == results[3] == find(http, known, deterministic=True)
    assert http.post("/v1/find/batch", json={"problems": []}).json() == {"results": []}


def test_watch_sends_each_trial_and_then_the_answer(http, new):
    events = [each.splitlines() for each in http.post("/v1/find/watch", json={"problem": new}).text.split("\n\n")[:-1]]
    *trials, (name, answer) = [(name, json.loads(data.removeprefix("data: "))) for name, data in events]
    assert {(name, trial["solver"]) for name, trial in trials} == {
        ("event: trial", solver) for solver in ("plain", "roomy", "static")
    }
    assert (name, answer) == ("event: answer", find(http, new) | {"source": "measured"})


def test_a_service_on_postgresql_keeps_its_answers_over_a_restart(postgres_url, solvers):
    with service(postgres_url) as first:
        answer = find(first, line(7))
    with service(postgres_url, device="none") as second:
        assert find(second, line(7)) == answer | {"source": "stored"}
        assert second.get(f"/v1/code/{answer['winner']['invoker']['launches'][0]['code']}").status_code == 200
