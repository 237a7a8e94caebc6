"""Uploading MIOpen's databases, and finds that answer from them."""

import bz2
import gzip

import pytest

from hipfind.engine.settings import Limits
from hipfind.perfdb.db.database import Database
from hipfind.perfdb.miopen import importing
from support.miopen_files import (
    ALGORITHM,
    DEVICE,
    SYSTEM_FIND,
    SYSTEM_PERF,
    USER_FIND,
    USER_PERF,
    VERSION,
    find_record,
    key,
    line,
    perf_key,
    perf_record,
)

RECORD = find_record(key(), Slow=0.5, Fast=(0.25, 4096), Unmeasured=0.0)


def test_a_find_gives_time_workspace_parameters_and_origin(home):
    report = home.upload(f"{USER_FIND}.bz2", bz2.compress(RECORD.encode()), origin="node1")
    assert (report["devices"], report["miopen_version"], report["records"]) == ([DEVICE], VERSION, 1)
    home.upload(USER_PERF, perf_record(perf_key(), Fast="4,2"), origin="node1")
    answer = home.find()
    assert answer["winner"] == {
        **{"solver": "Fast", "config": "4,2", "time_us": 250, "workspace_bytes": 4096, "algorithm": ALGORITHM},
        **{"miopen_version": VERSION, "origin": f"node1/{USER_FIND}", "config_origin": f"node1/{USER_PERF}"},
    }
    assert [it["solver"] for it in answer["candidates"]] == ["Fast", "Slow"]
    assert [(it["solver"], "no measurement" in it["reason"]) for it in answer["rejected"]] == [("Unmeasured", True)]
    assert home.ranking(workspace_limit_bytes=4095) == [("Slow", 500, None)]
    assert "cannot measure" in home.find(mode="normal", status=422)
    assert "convolutions only" in home.find("pool -F 1", status=422)


def test_a_record_with_no_time_is_a_miss_and_hides_no_measurement(home):
    home.upload(USER_FIND, find_record(key(1), A=0.0) + find_record(key(2), A=0.0))
    home.upload(SYSTEM_FIND, find_record(key(1), B=1))
    assert home.ranking(line(1)) == [("B", 1000, None)]
    answer = home.find(line(2), mode="fast")
    assert answer["source"] != "stored" and "time_us" not in answer["winner"]


def test_options_overrule_the_name(home):
    assert "device option" in home.upload("tuned.txt", RECORD, status=422)
    assert "AMD device" in home.upload("tuned.txt", RECORD, device="sm90:132", status=422)
    report = home.upload("gfx90a68.HIP.fdb.txt", RECORD, device="gfx942130", miopen_version="3.4.0.abc")
    assert (report["devices"], report["miopen_version"]) == ([DEVICE], "3_4_0_abc")
    assert home.find(device="gfx942")["winner"]["miopen_version"] == "3_4_0_abc"


@pytest.mark.parametrize("origin", [{}, {"origin": "node1"}])
def test_importing_twice_changes_nothing(home, origin):
    def dump():
        with home.http.context.database.read() as connection:
            return list(connection.connection.iterdump())

    assert not home.upload(USER_FIND, RECORD + "bad\n", **origin)["unchanged"]
    before = dump()
    again = home.upload(USER_FIND, RECORD + "bad\n", **origin)
    assert (again["unchanged"], again["records"], again["bad_lines"][0]["line"]) == (True, 1, 2)
    assert dump() == before


@pytest.mark.parametrize("order", [1, -1])
def test_a_tuned_config_stays_with_the_time_measured_for_it(home, order):
    uploads = [
        (USER_FIND, find_record(key(), A=1, B=4, C=5), "node1"),
        (USER_PERF, perf_record(perf_key(), A="a1", B="b1"), "node1"),
        (USER_FIND, find_record(key(), A=2, B=3, C=6), "node2"),
        (USER_PERF, perf_record(perf_key(), A="a2", B="b2", C="c2"), "node2"),
    ]
    for name, content, origin in uploads[::order]:
        home.upload(name, content, origin=origin)
    assert home.ranking() == [("A", 1000, "a1"), ("B", 3000, "b2"), ("C", 5000, None)]
    assert home.export()[0][USER_PERF] == {perf_key(): {"A": "a1", "B": "b2"}}


def test_a_user_record_hides_the_systems_but_parameters_go_by_solver(home):
    home.upload(USER_FIND, find_record(key(), A=2, B=3), origin="node1")
    home.upload(USER_PERF, perf_record(perf_key(), A="user"), origin="node1")
    home.upload(SYSTEM_FIND, find_record(key(), C=1) + find_record(key(2), C=1))
    home.upload(SYSTEM_PERF, perf_record(perf_key(), A="system", B="system"))
    assert home.ranking() == [("A", 2000, "user"), ("B", 3000, "system")]
    assert home.ranking(line(2)) == [("C", 1000, None)]


def test_a_later_state_of_a_machines_file_replaces_its_records(home):
    home.upload(USER_FIND, find_record(key(1), A=1) + find_record(key(2), A=1), origin="node1")
    assert "replaced 1 of" in home.upload(USER_FIND, find_record(key(1), A=5), origin="node1")["notes"][0]
    assert (home.ranking(line(1)), home.ranking(line(2))) == ([("A", 5000, None)], [("A", 1000, None)])
    assert [(it["origin"], it["records"]) for it in home.get("/v1/miopen/files")["files"]] == [("node1", 2)]


IRREGULAR = [
    "3-1-1-3x3-4-2-2-128-0x0-1x1-1x1-0-NCHW-FP16-B",
    "128-10-10-3x3-256-5-5-100-0x0-2x2-1x1-0-NCHW-BF16-F",
    "1024-4-14-14-1x1x1-2048-2-7-7-4-0x0-2x2x2-1x1x1-0-NCHW-FP32-F",
    "8-9-9-3x3-8-9-9-1-1x1-1x1-1x1-0-NCHW-INT8-F",
    "8-9-9-3x3-8-9-9-1-1x1-1x1-1x1-0-NHWC-FP32-F",
]


def test_irregular_records_are_kept_found_by_key_and_exported(home):
    home.upload(USER_FIND, "".join(find_record(it, A=time) for time, it in enumerate(IRREGULAR, 1)))
    assert [home.ranking(it)[0][1] for it in IRREGULAR] == [1000, 2000, 3000, 4000, 5000]
    assert home.ranking(f"{line()} -I NHWC -f NHWC -O NHWC")[0][1] == 5000
    assert set(home.export()[0][USER_FIND]) == set(IRREGULAR)


def test_a_refused_upload_names_its_cause_and_stores_nothing(open_home):
    home = open_home(limits=Limits(max_upload_bytes=100_000))
    large = (RECORD + "\n" * 100_000).encode()
    for content, status, cause in [
        (large, 413, "max_upload_bytes"),
        (iter([large]), 413, "max_upload_bytes"),
        (bz2.compress(large), 413, "once decompressed it passes the limit of 100000"),
        (bz2.compress(RECORD.encode())[:-5], 422, "cut short"),
        (gzip.compress(large), 413, "once decompressed"),
        (b"PK\3\4" + RECORD.encode(), 422, "unpack it first"),
        (RECORD.encode("utf-16"), 422, "UTF-8"),
        (b"SQLite format 3\0" + bytes(500), 422, "damaged"),
        (f"MIOpenDriver {line()}", 422, "line 1: expected KEY="),
    ]:
        assert cause in home.upload(USER_FIND, content, status)
    assert home.http.post("/v1/import", params={"name": USER_FIND}, files={"file": RECORD}).status_code == 415
    assert "batchnorm" in home.upload(f"batchnorm_{USER_PERF}", "2x1=A:1", 422)
    assert home.get("/v1/miopen/files")["files"] == []
    assert home.upload(USER_FIND, bz2.compress(large[:100_000]))["records"] == 1


def test_a_tiny_upload_that_expands_without_end_is_refused_long_before_the_limit_on_size(home):
    assert "1000 times its own size" in home.upload(USER_FIND, bz2.compress(b"\n" * 2**22) * 1000, 413)


def test_an_interrupted_import_is_finished_by_repeating_it(home, tmp_path, monkeypatch):
    def breaking(*arguments):
        records = read(*arguments)
        yield from (next(records) for _ in range(3))
        raise KeyboardInterrupt

    read, content = importing.read_text_db, "".join(find_record(key(n), A=n) for n in range(1, 6))
    (tmp_path / "file").write_text(content)
    monkeypatch.setattr(importing, "_BATCH", 2)
    with monkeypatch.context() as patch, Database(tmp_path / "perf.db") as database, pytest.raises(KeyboardInterrupt):
        patch.setattr(importing, "read_text_db", breaking)
        importing.import_file(database, tmp_path / "file", USER_FIND)
    assert len(home.export()[0][USER_FIND]) == 2
    assert [(it["finished"], it["records"]) for it in home.files()] == [(False, 2)]
    assert not home.upload(USER_FIND, content)["unchanged"]
    assert [(it["finished"], it["records"]) for it in home.files()] == [(True, 5)]
    assert len(home.export()[0][USER_FIND]) == 5


def test_it_all_works_on_postgresql(postgres_url, open_home):
    home = open_home(postgres_url)
    home.upload(SYSTEM_FIND, find_record(key(), A=1) + find_record(key(2), A=1))
    home.upload("gfx90a68.HIP.fdb.txt", find_record(key(), A=0.125))
    for upload in ("first", "second"):
        home.upload(USER_FIND, RECORD, upload=upload)
        home.upload(USER_PERF, perf_record(perf_key(), Fast="4,2"), upload=upload)
    assert home.ranking()[0] == ("Fast", 250, "4,2")
    assert home.coverage(f"{line()}\n{line(3)}")["counts"] == {
        "stored": 1,
        "naive": 0,
        "outdated": 0,
        "missing": 1,
        "unsupported": 0,
    }
    assert set(home.export()[0][USER_FIND]) == {key(1), key(2)}
    assert home.get("/v1/diff", old_device=DEVICE, old_version="system", new_version="3.5")["ratio"] == 0.25
    assert home.get("/v1/diff", old_device=DEVICE, new_device="gfx90a")["ratio"] == 0.5
    assert [it["records"] for it in home.files()] == [2, 1, 1, 1]
    home.remove(home.files()[2]["id"])
    assert home.ranking() == [("A", 1000, None)]
