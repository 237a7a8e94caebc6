"""Every format that was ever released opens whole. The files in `formats` are never changed or made again.

Each holds a job and a find of ROW_SUMS on the cpu device, a prediction, and one imported MIOpen record. From
format 0003 on, each also holds a family entry and a pending item.
"""

import json
import lzma
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from hipfind import migrations
from hipfind.engine import LocalClient
from hipfind.perfdb.db import maintenance
from hipfind.perfdb.db.database import Database
from hipfind.perfdb.db.peeking import BUNDLE_MARK
from hipfind.perfdb.results.families import Families
from hipfind.perfdb.results.pending import Pending
from support.miopen_files import DEVICE, line
from support.services import find, service

KEY = "cpu:1:intel-r-xeon-r-processor-2-00ghz"
ROW_SUMS = "reduce-forward-op:add-x:4x8:fp32-y:4x1:fp32-compute:fp32"


def unpack(revision, folder):
    path = folder / "perf.db"
    path.write_bytes(lzma.decompress((Path(__file__).with_name("formats") / f"{revision}.db.xz").read_bytes()))
    return path


@pytest.mark.parametrize("revision", migrations.REVISIONS)
def test_a_perf_db_of_each_format_opens_whole(revision, tmp_path):
    path = unpack(revision, tmp_path)
    with Database(path) as database:
        checked = maintenance.check(database)
    assert (checked.format, checked.faults) == (revision, [])
    assert {"trials": 15, "searches": 6, "code_objects": 4, "results": 2, "demand": 2}.items() <= checked.counts.items()
    with Database(path) as database:
        assert maintenance.check(database).faults == []
        kept = [entry.body for entry in Families(database).all(KEY)], [item.key for item in Pending(database).all(KEY)]
    assert kept == ((['{"note": "an example"}'], ["an example"]) if revision >= "0003" else ([], []))

    with service(path, device="none", background=False) as http:
        trials = [row for row in map(json.loads, http.get("/v1/export").iter_lines()) if row["type"] == "trial"]
        assert [trial["network_config"] for trial in trials] == [ROW_SUMS] * 15
        [job] = http.get("/v1/jobs").json()["jobs"]
        [problem] = http.get(f"/v1/jobs/{job['id']}/report").json()["problems"]
        assert (job["name"], job["state"]) == ("first job", "done")
        assert problem["after_us"] == min(trial["time_us"] for trial in trials if trial["time_us"])
        winner = find(http, line(), device=DEVICE, library="miopen")["winner"]
        assert (winner["time_us"], winner["config"]) == (12, "16,16,32,32,2,2,8,2,1")
        answer = find(http, ROW_SUMS, device="cpu:1", mode="fast")
        assert (answer["source"], answer["winner"]["solver"]) == ("stored", problem["solver"])
        assert http.get(f"/v1/code/{answer['winner']['invoker']['launches'][0]['code']}").status_code == 200


@pytest.mark.parametrize("revision", migrations.REVISIONS)
def test_a_bundle_of_each_format_runs_and_is_left_as_it_is(revision, tmp_path):
    path = unpack(revision, tmp_path)
    with closing(sqlite3.connect(path)) as db:
        db.executescript(f"PRAGMA journal_mode = DELETE; PRAGMA application_id = {BUNDLE_MARK}")
    path.chmod(0o444)
    before = path.read_bytes()
    x, y = np.arange(32, dtype=np.float32).reshape(4, 8), np.zeros((4, 1), np.float32)
    with LocalClient(path, "none") as client:
        found = client.find(ROW_SUMS, device=KEY, mode="fast")
        found.invoker(x=x, y=y)
    assert (found.source, y.tolist()) == ("stored", x.sum(1, keepdims=True).tolist())
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


def test_threads_can_open_an_older_bundle_at_once(tmp_path):
    path = unpack("0001", tmp_path)
    with closing(sqlite3.connect(path)) as db:
        db.executescript(f"PRAGMA journal_mode = DELETE; PRAGMA application_id = {BUNDLE_MARK}")

    def trials(_):
        with Database(path) as database:
            return maintenance.check(database).counts["trials"]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(trials, range(12))) == [15] * 12


def test_the_first_formats_radeon_uploads_join_their_device_and_their_pair(tmp_path):
    path = unpack("0001", tmp_path)
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE devices SET key = 'gfx1151:40', name = 'gfx1151:40' WHERE key = ?", [DEVICE])
        db.execute("UPDATE miopen_files SET name = replace(name, 'gfx942130', 'gfx115128'), origin = 'upload-mjx0a1b2'")
    with service(path, device="none", background=False) as http:
        assert [it["name"] for it in http.get("/v1/devices").json()["devices"]] == ["cpu:1", "gfx1151:20"]
        assert http.get("/v1/results", params={"library": "miopen", "device": "gfx1151:20"}).json()["total"] == 1
        assert find(http, line(), device="gfx1151:40", library="miopen")["winner"]["config"] == "16,16,32,32,2,2,8,2,1"
        files = http.get("/v1/miopen/files").json()["files"]
        assert [(it["finished"], it["origin_named"]) for it in files] == [(True, False)] * 2


def test_the_second_formats_hidden_imports_keep_their_records(tmp_path):
    path = unpack("0002", tmp_path)
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE miopen_files SET machine = 'upload-0123456789ab'")
        db.execute("UPDATE miopen_files SET replaced_by = 99 WHERE kind = 'perf'")
    with service(path, device="none", background=False) as http:
        assert [it["records"] for it in http.get("/v1/miopen/files").json()["files"]] == [1, 1]
        assert "config" not in find(http, line(), device=DEVICE, library="miopen")["winner"]


def test_a_slow_winner_that_the_second_format_kept_is_no_longer_listed(tmp_path):
    path = unpack("0002", tmp_path)
    with closing(sqlite3.connect(path)) as db, db:
        (fastest_us,), *_, (slow_us,) = db.execute("SELECT time_us FROM trials WHERE outcome = 'ok' ORDER BY time_us")
        db.execute("UPDATE trials SET margin_us = time_us WHERE time_us = ?", [slow_us])
        db.execute("UPDATE results SET time_us = ? WHERE library = 'hipfind'", [slow_us])
    with service(path, device="none", background=False) as http:
        assert (
            http.get("/v1/results", params={"library": "hipfind"}).json()["results"][0]["time_us"]
            == fastest_us
            < slow_us
        )
