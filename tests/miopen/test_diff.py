"""Comparing MIOpen's winners."""

import json
from pathlib import Path

import pytest

from hipfind.solvers.parse import parse_problem
from support.miopen_files import DEVICE, SYSTEM_FIND, USER_FIND, find_record, key, line


def records(*times):
    return "".join(find_record(key(batch), **its) for batch, its in enumerate(times, 1) if its)


OLD = records({"A": 1}, {"A": 1}, {"A": 1, "B": 2}, {"A": 1}, {"A": 1}, {}, {})
NEW = records({"A": 4}, {"A": 0.5}, {"A": 2, "B": 1, "C": 0.0}, {"A": 1.04}, {}, {"A": 1}, {"A": 1})
COUNTS = {"compared": 4, "only_old": 1, "only_new": 2, "slower": 1, "faster": 1, "winner_changed": 1}


def check(diff):
    assert {name: diff[name] for name in COUNTS} == COUNTS
    assert diff["ratio"] == pytest.approx((4 * 0.5 * 1.04) ** 0.25)
    assert [(it["network_config"], it["new_solver"], it["ratio"]) for it in diff["problems"]] == [
        (parse_problem(line(batch)).network_config, solver, ratio)
        for batch, solver, ratio in ((1, "A", 4), (3, "B", 1), (2, "A", 0.5))
    ]


def test_two_devices(home):
    home.upload("gfx90a68.HIP.fdb.txt", OLD)
    home.upload(SYSTEM_FIND, NEW)
    sides = {"old_device": "gfx90a68", "new_device": "gfx942"}
    check(home.get("/v1/diff", **sides))
    assert home.get("/v1/diff", **sides, threshold=0.01, show="slower")["total"] == 2
    page = home.get("/v1/diff", **sides, show="all", limit=2, offset=1)
    assert (page["total"], [it["ratio"] for it in page["problems"]]) == (4, [1.04, 1])
    assert "gfx90a:104 (miopen)" in home.get("/v1/diff", 422, **sides, library="hipfind")


def test_the_threshold_is_a_share_of_the_old_time_in_both_directions(home):
    times = (0.4, 0.5, 0.6, 0.95, 1.05, 1.4, 1.5, 1.6)
    home.upload("gfx90a68.HIP.fdb.txt", records(*[{"A": 1}] * len(times)))
    home.upload(SYSTEM_FIND, records(*({"A": time} for time in times)))
    for threshold, each_way in ((0.5, 1), (0.05, 3), (0, 4)):
        diff = home.get("/v1/diff", old_device="gfx90a68", new_device="gfx942", threshold=threshold)
        assert (diff["slower"], diff["faster"], diff["total"]) == (each_way, each_way, 2 * each_way)


def test_two_versions(home):
    home.upload(SYSTEM_FIND, OLD)
    home.upload(USER_FIND, NEW, origin="node1")
    home.upload(USER_FIND, records({"A": 5}), origin="node2")
    assert [it["version"] for it in home.get("/v1/diff/sides")["sides"]] == [None, "3_5_2_abc", "system"]
    check(home.get("/v1/diff", old_device=DEVICE, old_version="system", new_version="3.5"))
    assert "it has 3_5_2_abc, system" in home.get("/v1/diff", 422, old_device=DEVICE, new_version="3.52")


def test_the_command_takes_files_folders_perf_dbs_and_devices(cli):
    Path("new").mkdir()
    Path(SYSTEM_FIND).write_text(OLD)
    Path("new", USER_FIND).write_text(NEW)
    cli("import", SYSTEM_FIND, "--db", "old.db")
    cli("import", ".")
    for sides in ((SYSTEM_FIND, "new"), ("old.db", f"{DEVICE}@3.5.2"), ("gfx942@system", "gfx942@3")):
        check(json.loads(cli("db", "diff", *sides, "--json").stdout))
    result = cli("db", "diff", "old.db", "new", "--check", status=1)
    assert "A -> B" in result.stdout and "1 of 4 problems are slower" in result.stderr
    cli("db", "diff", "old.db", SYSTEM_FIND, "--check")
    assert "neither a file nor a device" in cli("db", "diff", "olf.db", "new", status=2).stderr
