"""hipfind's own results: as JSON Lines, merged, compared and covered."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from hipfind.kernels.device import Device, amd_target
from hipfind.perfdb.db.database import Database
from hipfind.perfdb.results.history import FinishedSearch
from hipfind.perfdb.results.store import Store
from hipfind.solvers.find.trial import Outcome, Trial
from hipfind.solvers.parse import parse_problem
from support.miopen_files import DEVICE, USER_FIND, find_record, key, line
from support.services import service

GPU = Device(amd_target("gfx942"), 304, "invented", 2**37, 2**22, "driver 1", "compiler 1")
STAMP = {"solver": "own_solver", "solver_version": 1, "source_hash": "abc"}


def add(db, batch, time_us, device=GPU):
    """Stores invented trials."""
    trials = [
        Trial(**STAMP, config={"tile": 1}, outcome=Outcome.OK, time_us=time_us, spread_us=1 / 3, max_error=1e-7),
        Trial(**STAMP, config={"tile": 2}, outcome=Outcome.COMPILE_ERROR, message='"é"\n\u2028error'),
    ]
    search = FinishedSearch(
        **STAMP, compiler=device.compiler, effort="tune", limits={"budget_s": 1.5, "expected_calls": 2}
    )
    with Database(db) as database:
        Store(database).add_trials(parse_problem(line(batch)), device, trials)
        Store(database).finish(parse_problem(line(batch)), device, [search])


def stored(db, batch):
    with Database(db) as database:
        record = Store(database).history(parse_problem(line(batch)), GPU.id)
        trials = [each._replace(merged=False) for each in record.trials]
        return trials, [replace(each, merged=False) for each in record.searches], Store(database).devices()


def test_export_and_import_lose_nothing_even_through_windows(cli):
    add("a.db", 1, 10 / 3)
    cli("db", "export", "a.jsonl", "--db", "a.db")
    assert "--force" in cli("db", "export", "a.jsonl", "--db", "a.db", status=1).stderr
    text = Path("a.jsonl").read_text()
    Path("a.jsonl").write_bytes(("\ufeff" + text.replace("\n", "\r\n\r\n")).encode())
    Path("workload.jsonl").write_text(json.dumps({"problem": line()}))
    assert "3 results" in cli("import", ".", "--db", "b.db").stdout
    assert stored("b.db", 1) == stored("a.db", 1) and len(stored("b.db", 1)[0]) == 2
    assert cli("db", "export", "--db", "b.db").stdout == text
    assert "nothing new" in cli("import", "a.jsonl", "--db", "b.db").stdout


def test_merging_keeps_the_later_measurement_in_either_order(cli):
    add("a.db", 1, 10)
    add("a.db", 2, 10)
    add("b.db", 1, 30)
    diff = json.loads(cli("db", "diff", "a.db", "b.db", "--json").stdout)
    assert (diff["library"], diff["slower"], diff["only_old"], diff["ratio"]) == ("hipfind", 1, 1, pytest.approx(3))
    cli("db", "merge", "a.db", "b.db", "--db", "ab.db")
    cli("db", "merge", "b.db", "a.db", "--db", "ba.db")
    for batch, source in ((1, "b.db"), (2, "a.db")):
        assert stored("ab.db", batch) == stored("ba.db", batch) == stored(source, batch)
    assert "no perf db" in cli("db", "merge", "c.db", status=1).stderr and not Path("c.db").exists()


def test_two_compilers_are_two_versions(home, tmp_path):
    add(tmp_path / "perf.db", 1, 10)
    add(tmp_path / "perf.db", 1, 5, replace(GPU, compiler="compiler 2"))
    diff = home.get("/v1/diff", old_device=DEVICE, old_version="compiler 1", new_version="compiler 2")
    assert (diff["faster"], diff["ratio"]) == (1, 0.5)


def test_bad_lines_are_skipped_and_a_newer_format_is_refused(home, open_home, tmp_path):
    add(tmp_path / "perf.db", 1, 10)
    header, device, trial, *_ = home.http.get("/v1/export").text.splitlines()
    changes = [{"time_us": 0}, {"time_us": -1}, {"device": "x"}, {"network_config": "x"}, {"measured_at": 1e12}]
    bad = [trial[:50], *(json.dumps(json.loads(trial) | change) for change in changes)]
    other = open_home(tmp_path / "other.db")
    assert "newer hipfind" in other.upload("r.jsonl", "\n".join([header.replace("1", "2"), device, trial]), 422)
    report = other.upload("r.jsonl", "\n".join([header, device, *bad, trial]))
    assert (report["records"], [it["line"] for it in report["bad_lines"]]) == (1, [3, 4, 5, 6, 7, 8])


def test_the_two_libraries_stay_out_of_each_others_files(home, tmp_path):
    add(tmp_path / "perf.db", 1, 10)
    add(tmp_path / "perf.db", 2, 10)
    home.upload(USER_FIND, find_record(key(1), Theirs=1))
    assert {name: list(items) for name, items in home.export()[0][USER_FIND].items()} == {key(1): ["Theirs"]}
    assert home.ranking() == [("Theirs", 1000, None)]
    assert "Theirs" not in home.http.get("/v1/export").text


def test_a_measured_result_answers_and_covers_after_moving_to_another_perf_db(tmp_path):
    with service(tmp_path / "a.db", background=False) as http:
        measured, lines = http.post("/v1/find", json={"problem": line()}).json(), http.get("/v1/export").content
    with service(tmp_path / "b.db", background=False) as http:
        assert http.post("/v1/import", params={"name": "a.jsonl"}, content=lines).status_code == 200
        answer = http.post("/v1/find", json={"problem": line()}).json()
        assert (answer["source"], answer["candidates"]) == ("stored", measured["candidates"])
        report = http.post("/v1/coverage", json={"workload": f"{line()}\n{line(2)}"}).json()
    assert {it["line"]: it["solver"] for it in report["problems"]} == {1: measured["winner"]["solver"], 2: None}
