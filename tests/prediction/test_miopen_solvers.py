"""Ranking MIOpen's solvers for a problem with no record, from a find-db with made-up times."""

import sys

import pytest

from support.miopen_files import DEVICE, SYSTEM_FIND, find_record, key, line
from support.services import find, refusal, service


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    """Small wins up to batch 200, and Large beyond. Pointwise is the fastest, but takes only 1x1 filters."""
    records = []
    for batch in range(2, 400, 2):
        times_ms = {"Small": batch / 100, "Large": (1 + batch / 200, 4096), "ConvDirectNaiveConvFwd": 50}
        pointwise = key(batch).replace("3x3", "1x1").replace("-1x1-1x1-1x1-0", "-0x0-1x1-1x1-0")
        records += [find_record(key(batch), **times_ms), find_record(pointwise, Pointwise=0.001, **times_ms)]
    with service(tmp_path_factory.mktemp("ranking") / "db", device="none", background=False) as client:
        client.post("/v1/import", params={"name": SYSTEM_FIND}, content="".join(records)).raise_for_status()
        yield client


def ranked(http, problem, **terms):
    answer = find(http, problem, **{"device": DEVICE, "library": "miopen", "mode": "fast"} | terms)
    assert answer["source"] == "predicted"
    assert not any({"time_us", "invoker"} & each.keys() for each in answer["candidates"])
    return [each["solver"] for each in answer["candidates"]]


def test_the_ranking_follows_the_problem_and_leaves_out_a_solver_that_does_not_apply(http):
    assert ranked(http, line(21)) == ["Small", "Large", "ConvDirectNaiveConvFwd"]
    assert ranked(http, line(381)) == ["Large", "Small", "ConvDirectNaiveConvFwd"]
    assert ranked(http, "conv -n 21 -c 8 -H 9 -W 9 -k 8 -y 1 -x 1 -F 1")[0] == "Pointwise"


def test_a_solver_that_has_needed_more_workspace_than_the_limit_is_left_out(http):
    assert ranked(http, line(381), workspace_limit_bytes=100) == ["Small", "ConvDirectNaiveConvFwd"]


def test_a_sibling_borrows_the_model_and_another_family_gets_the_last_resort(http):
    terms = {"library": "miopen", "mode": "fast"}
    borrowed = find(http, line(381), device="gfx90a:104", **terms)
    assert (borrowed["winner"]["solver"], "borrowed for gfx90a:104" in borrowed["note"]) == ("Large", True)
    default = find(http, line(381), device="gfx1100:48", **terms)
    assert (default["source"], default["winner"]["solver"]) == ("default", "ConvDirectNaiveConvFwd")
    body = {"problem": line(381), "device": "gfx1100:48", "library": "miopen"}
    assert "hipfind import" in refusal(http.post("/v1/find", json=body), 422)


def test_without_lightgbm_the_answer_says_what_to_install(http, monkeypatch):
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    with service(http.context.database.path, device="none", background=False) as plain:
        answer = find(plain, line(21), device=DEVICE, library="miopen")
    assert (answer["source"], "[predict]" in answer["note"]) == ("default", True)
