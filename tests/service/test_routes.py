"""The small routes, and how bad requests are refused."""

import json

import pytest

from support.services import find, metric, refusal

CONV = "conv -n 1 -c 8 -H 9 -W 9 -k 8 -y 3 -x 3 -p 1 -q 1"


def test_parse_gives_every_spelling_of_each_direction(http):
    problems = http.post("/v1/parse", json={"problem": f"./bin/MIOpenDriver {CONV}"}).json()["problems"]
    assert [each["miopen_key"][-1] for each in problems] == ["F", "B", "W"]
    for each in problems:
        for name in ("network_config", "problem", "driver_command"):
            assert http.post("/v1/parse", json={"problem": each[name]}).json() == {"problems": [each], "notes": []}


def test_the_lists_of_devices_and_solvers(http):
    [device] = http.get("/v1/devices").json()["devices"]
    assert (device["backend"], device["attached"], device["default"]) == ("cpu", True, True)
    solvers = {each["id"]: each for each in http.get("/v1/solvers").json()["solvers"]}
    assert (solvers["conv_naive"]["dynamic"], solvers["conv_igemm"]["dynamic"]) == (True, False)
    assert solvers["conv_naive"]["summary"].startswith("Takes every")


def test_metrics_count_answers_trials_and_requests(http, new):
    names = ('answers_total{source="measured"}', 'answers_total{source="stored"}', "trials_total")
    names += ('request_seconds_count{method="POST",route="/v1/find",status="200"}',)
    before = [metric(http, name) for name in names]
    for _ in range(3):
        find(http, new)
    measured, stored, trials, requests = (metric(http, name) - was for name, was in zip(names, before, strict=True))
    assert (measured, stored, requests) == (1, 2, 3)
    assert trials >= 3


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "problem: Field required"),
        ({"problem": ""}, "empty"),
        ({"problem": CONV}, "-F"),
        ({"problem": f"{CONV} -F 1 --flavour 3"}, "--flavour"),
        ({"problem": f"{CONV} -F 1", "workspace_limit": 0}, "workspace_limit: Extra inputs"),
        ({"problem": f"{CONV} -F 1", "workspace_limit_bytes": -1}, "workspace_limit_bytes"),
        ({"problem": f"{CONV} -F 1", "mode": "quick"}, "'hybrid'"),
        ({"problem": f"{CONV} -F 1", "device": "tpu"}, "there is no device 'tpu'"),
        ({"problem": "convint8 -n 1 -c 4 -H 5 -W 5 -k 4 -F 1"}, "int8"),
        ({"problem": "conv -n 256 -c 512 -H 56 -W 56 -k 512 -F 1"}, "has|work limit"),
    ],
)
def test_a_refusal_names_its_cause(http, body, cause):
    detail = refusal(http.post("/v1/find", json=body), 422)
    assert any(each in detail for each in cause.split("|")), detail


@pytest.mark.parametrize(
    ("content", "media_type", "status", "cause"),
    [
        (b"{'problem': 1}", "application/json", 400, "not valid JSON"),
        (b'{"problem": "\xff"}', "application/json", 400, "not valid JSON"),
        (b'{"problem": "x", "budget_s": NaN}', "application/json", 400, "not valid JSON"),
        (b"[]", "application/json", 422, "body"),
        (b"", "application/json", 422, "body"),
        (CONV.encode(), "text/plain", 415, "must be JSON"),
    ],
)
def test_a_body_that_cannot_be_read(http, content, media_type, status, cause):
    assert cause in refusal(http.post("/v1/find", content=content, headers={"Content-Type": media_type}), status)


def test_a_body_as_curl_or_an_editor_sends_it(http, known):
    saved = json.dumps({"problem": known}, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    response = http.post("/v1/find", content=saved, headers={"Content-Type": "application/x-www-form-urlencoded"})
    assert response.json() == find(http, known)


@pytest.mark.parametrize(
    ("path", "status"),
    [("/v1/nothing", 404), ("/v1/find", 405), (f"/v1/code/{'0' * 64}", 404), ("/v1/code/..%2Fperf.db", 404)],
)
def test_what_is_not_there(http, path, status):
    assert refusal(http.get(path), status).startswith("there is no")
