"""Finding results by words, keys and filters, and the ceilings that they set."""

import csv

import pytest

from hipfind.perfdb.browse.ceilings import traffic_bytes
from hipfind.solvers.operations import miopen_key
from hipfind.solvers.parse import parse_problem
from support.dashboard import GPU, STALE, TUNED, find_db, key, list_result, made_up_trial, store_gpu_results
from support.look_alikes import LOOK_ALIKES
from support.made_up import with_code
from support.services import refusal, service

POOLING = "pool -n 8 -c 64 -H 64 -W 64 -y 2 -x 2 -u 2 -v 2 -m avg -F 1"


def results(http, **params):
    response = http.get("/v1/results", params={"limit": 1000, **params})
    assert response.status_code == 200, response.text
    return response.json()


def check_search(http):
    for problem in LOOK_ALIKES:
        list_result(http.context.store, problem.network_config)

    def check(condition, **params):
        wanted = {problem.network_config for problem in LOOK_ALIKES if condition(problem)}
        assert {it["network_config"] for it in results(http, **params)["results"]} == wanted != set(), params

    for operation in ("conv", "linear", "pooling", "batchnorm", "groupnorm", "layernorm", "rmsnorm", "reduce"):
        check(lambda it, operation=operation: it.operation == operation, q=operation)
        assert results(http, q=operation)["problems"] == []
    check(lambda it: (it.operation, it.direction) == ("conv", "forward"), q="conv fwd")
    check(lambda it: it.direction == "backward_weights", q="BWD weights")
    check(lambda it: getattr(it, "strides", None) == (2, 2), q="stride 2")
    check(lambda it: getattr(it, "saved", False), q="saved statistics")
    check(lambda it: "indices" in it.operands, q="indices")
    check(lambda it: it.operation == "conv" and it.w.lengths[2:] == (1, 1), q="conv 1x1")
    check(lambda it: it.operation == "pooling" or (it.operation == "conv" and it.w.lengths[2:] == (3, 3)), q="3x3")
    check(lambda it: getattr(it, "transposed", False) and it.y.lengths[2] == 10, q="10x10")
    check(lambda it: getattr(it, "strides", None) == (2, 1), q="conv 2x1")
    check(lambda it: it.operation == "linear" and it.x.rank == 2, q="linear 64x8")
    check(lambda it: it.dtype == "fp32", q="FP32")
    check(lambda it: it.operation == "conv" and it.y.dtype != it.x.dtype, q="fp32 y fp16")
    check(lambda it: any(stride > 1 for stride in getattr(it, "strides", ())), q="stride")
    check(lambda it: any(getattr(it, "pads", ())) or getattr(it, "mode", "") == "avg_padded", q="pad")
    check(lambda it: getattr(it, "adaptive", False), q="adaptive")
    check(lambda it: getattr(it, "groups", 1) > 1, q="groups")
    for unshown in ("none", "spatial", "nhwc", "0x0", "1x17", "7x17"):
        assert results(http, q=unshown)["total"] == 0, unshown
    check(lambda it: it.is_fused, q="fused")
    check(lambda it: it.is_fused, fusion="any")
    check(lambda it: not it.is_fused, fusion="none")
    check(lambda it: getattr(it, "residual", False), fusion="residual")
    check(lambda it: getattr(it, "activation", None) == "relu", fusion="relu")
    check(lambda it: "mean" in it.operands, fusion="statistics")
    check(lambda it: "mean" in it.operands, q="statistics conv")
    check(lambda it: "x_norm_mean" in it.operands, q="loads (batchnorm, hardswish)")
    check(lambda it: it.network_config.endswith("per=image"), q="stores (statistics per image)")
    check(lambda it: getattr(it, "math", None) == "tf32", math="tf32")
    check(lambda it: it.operation == "pooling", q="pooling outdated gfx942:304")
    check(lambda it: True, caveat="outdated")
    assert results(http, caveat="unfinished")["total"] == 0
    for name in set(map(miopen_key, LOOK_ALIKES)) - {None}:
        check(lambda it, name=name: miopen_key(it) == name, q=name)


def test_words_keys_and_filters_on_sqlite(tmp_path):
    with service(tmp_path / "perf.db", device="none", background=False) as http:
        check_search(http)
        assert "fusion" in refusal(http.get("/v1/results?fusion=tanh"), 422)


def test_words_keys_and_filters_on_postgresql(postgres_url):
    with service(postgres_url, device="none", background=False) as http:
        check_search(http)


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with service(tmp_path_factory.mktemp("search") / "perf.db", device="none", background=False) as http:
        store_gpu_results(http.context.store)
        yield http


def details(http, problem, **params):
    return http.get("/v1/result", params={"problem": problem, **params}).raise_for_status().json()


def test_lists_and_the_csv_say_what_is_outdated_or_unfinished(api):
    expected = {parse_problem(STALE).network_config: "outdated", parse_problem(TUNED).network_config: "unfinished"}
    in_csv = csv.DictReader(api.get("/v1/results.csv").text.splitlines())
    for listed in (results(api)["results"], in_csv):
        assert expected.items() <= {it["network_config"]: it["caveat"] for it in listed}.items()


def test_an_interrupted_find_is_unfinished_wherever_its_winner_shows(api):
    problem = parse_problem("conv -n 2 -c 8 -H 9 -W 9 -k 8 -y 3 -x 3 -F 1")
    api.context.store.add_trials(problem, GPU, [with_code(problem, GPU, made_up_trial(problem, "conv_naive", {}, 9.0))])
    name = problem.network_config
    assert details(api, name)["caveat"] == results(api, q=name)["results"][0]["caveat"] == "unfinished"
    report = api.post("/v1/coverage", json={"workload": f"{name}\n{TUNED}", "device": GPU.id}).json()
    assert {it["line"]: it["unfinished"] for it in report["problems"]} == {1: True, 2: False}


def test_no_result_passes_its_ceilings(api):
    pooling = list_result(api.context.store, POOLING, time_us=1.0)
    tf32 = list_result(api.context.store, parse_problem(STALE).network_config + "-math:tf32", time_us=0.5)
    for spelling in (POOLING, tf32.network_config, STALE, TUNED):
        found = details(api, spelling)
        seconds = found["candidates"][0]["time_us"] / 1e6
        for side, work in (("flops", found["flops"]), ("bytes", found["traffic_bytes"])):
            assert work / seconds <= found["ceilings"][side]["rate"] * (1 + 1e-9)
    exact, rounded = (details(api, spelling)["ceilings"] for spelling in (STALE, tf32.network_config))
    assert exact["bytes"]["network_config"] == exact["flops"]["network_config"] == pooling.network_config
    assert rounded["flops"]["network_config"] == tf32.network_config
    assert rounded["probes"][-1] == exact["probes"][-1] + "-math:tf32"


@pytest.mark.parametrize(
    ("spelling", "elements"),
    [
        ("conv -n 1 -c 2 -H 8 -W 8 -k 2 -y 1 -x 1 -u 4 -v 4 -F 1", 8 + 4 + 8),
        ("conv -n 1 -c 2 -H 8 -W 8 -k 2 -y 1 -x 1 -u 4 -v 4 -F 2", 128 + 4 + 8),  # all of dx is written
        ("pool -n 1 -c 2 -H 8 -W 8 -y 2 -x 2 -u 4 -v 4 -m avg -F 1", 32 + 8),
        ("pool -n 1 -c 2 -H 8 -W 8 -y 3 -x 3 -u 1 -v 1 -m avg -F 1", 128 + 72),
    ],
)
def test_traffic_leaves_out_what_strided_windows_skip(spelling, elements):
    assert traffic_bytes(parse_problem(spelling)) == 4 * elements


def test_a_direction_is_not_looked_for_in_the_names_of_solvers(api):
    backward = key(2).removesuffix("F") + "B"
    text = find_db({key(2): ("Gemm", 1), backward: ("ConvOclDirectFwd", 1)})
    api.post("/v1/import", params={"name": "gfx90878.HIP.fdb.txt"}, content=text).raise_for_status()
    for words, direction in (("gfx908 fwd", "forward"), ("ocldirectfwd", "backward_data")):
        assert [it["direction"] for it in results(api, q=words)["results"]] == [direction]


def test_a_result_can_be_narrowed_to_one_version(api):
    for version, ms in (("3.4.0", 1), ("3.5.0", 2)):
        name = {"name": "gfx90a68.HIP.fdb.txt", "miopen_version": version}
        api.post("/v1/import", params=name, content=find_db({key(1): ("Gemm", ms)})).raise_for_status()
    times = [details(api, key(1), version=version)["candidates"][0]["time_us"] for version in ("", "3.4", "3.5")]
    assert times == [1000, 1000, 2000]
    assert details(api, TUNED, version=GPU.compiler)["candidates"][0]["time_us"] == 100
    assert details(api, TUNED, version="another compiler")["state"] == "missing"
