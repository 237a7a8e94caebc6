"""The routes behind the dashboard, on SQLite and on PostgreSQL."""

import csv
import random
import re
from contextlib import contextmanager
from pathlib import Path

import pytest

from hipfind.perfdb.browse.importance import importance
from hipfind.service.dashboard import files
from hipfind.solvers.find.trial import Outcome, Trial
from hipfind.solvers.parse import parse_problem
from support.dashboard import (
    COMPILE_LOG,
    GPU,
    RECORDS,
    STALE,
    STREAMING,
    TUNED,
    find_db,
    import_two_devices,
    key,
    made_up_trial,
    store_find,
    store_gpu_results,
)
from support.services import refusal, service


@contextmanager
def filled(db):
    with service(db, device="none", background=False) as http:
        store_gpu_results(http.context.store)
        import_two_devices(http)
        yield http


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with filled(tmp_path_factory.mktemp("routes") / "perf.db") as http:
        yield http


def get(http, path, **params):
    response = http.get(f"/v1/{path}", params=params)
    assert response.status_code == 200, response.text
    return response.json()


def check_lists(http):
    def total(**filters):
        return get(http, "results", limit=2, **filters)["total"]

    assert total() == RECORDS + 3 + 3
    assert total(library="hipfind") == total(device=GPU.id) == 3
    assert total(operation="batchnorm") == total(effort="tune") == total(solver="Winograd") == 1
    assert total(device="gfx90a:104", dtype="fp16", layout="NCHW", direction="forward") == RECORDS / 2
    assert total(device="gfx90a:104", q="FP16 nchw") == RECORDS / 2
    assert total(q="x:11\N{MULTIPLICATION SIGN}16") == total(q=TUNED) == total(q=key(7)) == 1
    assert total(q="%") == total(q="x_11") == total(q="' OR 1=1") == total(layout="NHWC") == 0
    choices = get(http, "results", device="gfx908:120", dtype="fp16")["choices"]
    assert (choices["dtype"], choices["solver"]) == ({"fp16": 1, "fp32": 2}, {"Winograd": 1})

    for sort, field in (("time", "time_us"), ("flops", "flops"), ("workspace", "workspace_bytes")):
        pages = [get(http, "results", sort=sort, order="asc", offset=offset)["results"] for offset in (0, 50, 100)]
        listed = [result for page in pages for result in page]
        assert [result[field] for result in listed] == sorted(result[field] for result in listed)
        assert len({(result["network_config"], result["device"]) for result in listed}) == total()
    assert get(http, "results", sort="rate")["results"][0]["network_config"] == parse_problem(TUNED).network_config
    assert get(http, "results", offset=1000)["total"] == total()
    assert len(http.get("/v1/results.csv", params={"q": "fp16", "device": "gfx90a:104"}).text.splitlines()) == 61


def check_details(http):
    details = get(http, "result", problem=TUNED)
    assert (details["state"], details["device"], len(details["trials"])) == ("stored", GPU.id, 42)
    assert [(it["solver"], it["time_us"]) for it in details["candidates"]] == [
        ("conv_igemm", 100),
        ("conv_naive", 3000),
    ]
    assert details["trials"][-1]["message"] == COMPILE_LOG
    assert {"conv_patch", "conv_direct_weights"} <= {it["solver"] for it in details["rejected"]}
    assert details["ceilings"]["flops"]["rate"] == pytest.approx(parse_problem(TUNED).flops / 100e-6)
    assert details["ceilings"]["bytes"]["rate"] == pytest.approx(parse_problem(STREAMING).moved_bytes / 2e-6)

    stale = get(http, "result", problem=STALE)
    assert (stale["state"], stale["candidates"][0]["invoker"]) == ("stale", None)
    assert get(http, "result", problem=TUNED, device="gfx1100:48")["state"] == "missing"
    imported = get(http, "result", problem=key(5), device="gfx908:120")
    assert (imported["library"], imported["candidates"][0]["time_us"], len(imported["results"])) == ("miopen", 40e3, 2)
    assert imported["origins"][0]["file"] == "gfx90878.HIP.fdb.txt"


def check_misses(http):
    small, large = (f"reduce -D 4,{width} -R 1 -O 0" for width in (100, 250))
    assert get(http, "overview")["misses"] == 0  # looking at results counts as no request
    for problem in (large, small, small, small, TUNED):
        http.post("/v1/find", json={"problem": problem, "device": GPU.id, "mode": "fast"}).raise_for_status()
    overview = get(http, "overview")
    assert (overview["hits"], overview["misses"]) == (1, 4)
    assert [(it["flops"], it["misses"]) for it in get(http, "misses")["misses"]] == [(400, 3), (1000, 1)]
    assert get(http, "misses", library="miopen")["total"] == 0
    wins = {it["device"]: it for it in overview["wins"] if it["operation"] == "conv"}
    assert wins["gfx908:120"]["solvers"] == {"Gemm": 2, "Winograd": 1}
    assert (wins[GPU.id]["problems"], wins[GPU.id]["tuned"]) == (2, 1)


@pytest.mark.parametrize("check", [check_lists, check_details, check_misses])
def test_on_sqlite(api, check):
    check(api)


def test_on_postgresql(postgres_url):
    with filled(postgres_url) as http:
        for check in (check_lists, check_details, check_misses):
            check(http)


def test_a_probe_makes_a_ceiling_firm_and_counts_follow_each_write(tmp_path):
    with filled(tmp_path / "perf.db") as http:
        before = get(http, "results")["total"]
        probe = parse_problem(get(http, "result", problem=TUNED)["ceilings"]["probes"][-1])
        store_find(http.context.store, probe, [made_up_trial(probe, "conv_naive", {}, 1000.0)])
        ceilings = get(http, "result", problem=TUNED)["ceilings"]
        assert (ceilings["flops"]["probed"], ceilings["bytes"]["probed"], len(ceilings["probes"])) == (True, False, 1)
        assert ceilings["flops"]["rate"] == pytest.approx(2 * 16384 * 4096 * 4096 / 1e-3)
        assert get(http, "results")["total"] == before + 1


def test_every_start_of_a_formula_is_disarmed_in_the_csv(tmp_path):
    names = ["=1+1", "+1", "-1", "@SUM(A1)", 'say "a"']
    with service(tmp_path / "perf.db", device="none", background=False) as http:
        text = find_db({key(batch): (name, batch) for batch, name in enumerate(names, 1)})
        http.post("/v1/import", params={"name": "gfx90a68.HIP.fdb.txt"}, content=text).raise_for_status()
        lines = http.get("/v1/results.csv", params={"sort": "time", "order": "asc"}).text.splitlines()
    assert [row["solver"] for row in csv.DictReader(lines)] == ["'=1+1", "'+1", "'-1", "'@SUM(A1)", 'say "a"']


def test_bad_queries_are_refused_with_their_cause(api):
    assert "sort" in refusal(api.get("/v1/results?sort=colour"), 422)
    assert "dtyp" in refusal(api.get("/v1/results?dtyp=fp16"), 422)
    assert "limit" in refusal(api.get("/v1/results?limit=1001"), 422)
    assert "'many'" in refusal(api.get("/v1/result", params={"problem": "conv -n many"}), 422)
    assert "'many'" in get(api, "results", q="conv -n many")["parse_error"]


def test_the_files_forbid_markup_from_strings_and_name_no_other_host(api):
    assert "require-trusted-types-for 'script'" in api.get("/").headers["content-security-policy"]
    assert api.get("/static/js/missing.js").status_code == 404
    texts = [path.read_text() for path in Path(files.__file__).with_name("static").rglob("*.*")]
    assert {url for text in texts for url in re.findall(r"https?://[^\s\"']+", text)} == {"http://www.w3.org/2000/svg"}


def timed(times):
    stamp = {"solver": "s", "solver_version": 1, "source_hash": "", "outcome": Outcome.OK}
    return [Trial(**stamp, config=config, time_us=time_us) for config, time_us in times]


def test_importance_credits_the_cause_and_not_a_parameter_that_moved_with_it():
    dice = random.Random(1)
    tiles = [dice.choice([1, 2, 4]) for _ in range(60)]
    configs = [{"tile": tile, "follower": tile if dice.random() < 0.7 else 8, "fixed": 1} for tile in tiles]
    cause, follower = importance(timed((config, 10 * config["tile"] * dice.uniform(1, 1.05)) for config in configs))
    assert (cause.name, follower.name) == ("tile", "follower")
    assert cause.share > 0.9 and follower.share < 0.05


def test_importance_finds_nothing_in_noise_or_in_a_few_trials():
    dice = random.Random(2)
    trials = timed(({name: dice.randrange(5) for name in "abc"}, dice.uniform(1, 2)) for _ in range(20))
    assert sum(parameter.share for parameter in importance(trials)) < 0.2
    assert importance(trials[:7]) == []
