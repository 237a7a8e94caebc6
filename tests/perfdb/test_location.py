"""Where a perf db is: the default one, mistyped names, secrets in URLs, and the modes of its copies."""

import os
import socket
import sqlite3
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from hipfind import migrations
from hipfind.engine import LocalClient
from hipfind.kernels.redaction import without_secrets
from hipfind.perfdb.db.database import Database
from hipfind.perfdb.db.location import StoreError, default_perf_db
from hipfind.perfdb.results.pending import Pending, PendingItem

NAME = f"perf-{socket.gethostname()}.db"


@pytest.fixture
def former(tmp_path, monkeypatch):
    """A default perf db in the cache folder, whose only row is in the write-ahead log of a killed process."""
    monkeypatch.setenv("HIPFIND_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    Database(path := tmp_path / "cache" / NAME).close()
    path.chmod(0o640)
    script = "import os, sqlite3, sys; db = sqlite3.connect(sys.argv[1]); db.executescript(sys.argv[2]); os._exit(0)"
    subprocess.run([sys.executable, "-c", script, path, "UPDATE clock SET tick = 7"], check=True)
    return path


def tick(path):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute("SELECT tick FROM clock").fetchone()[0]


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_ranks_that_start_together_move_the_default_perf_db_whole(former, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        [path] = set(pool.map(lambda _: default_perf_db(), range(4)))
    assert (path, tick(path)) == (tmp_path / "data" / "hipfind" / NAME, 7)
    assert (mode(path), mode(path.parent), list(former.parent.iterdir())) == (0o640, 0o700, [])


def test_a_default_perf_db_that_is_in_use_is_copied_and_stays(former):
    with Database(former) as in_use:
        assert tick(default_perf_db()) == 7
        Pending(in_use).add("cpu:1", [PendingItem("a", "{}", 1.0)])
    assert tick(former) == 8


def test_a_default_perf_db_that_others_could_write_is_not_taken_over(former):
    former.chmod(0o664)
    assert not default_perf_db().exists()
    assert tick(former) == 7


@pytest.mark.parametrize("home", [None, os.devnull])
def test_without_a_home_folder_the_cache_and_the_perf_db_are_private_and_temporary(tmp_path, home):
    script = """
import os, pwd
pwd.getpwuid = {}.__getitem__
os.umask(0)
from hipfind.kernels.cache import CodeCache
from hipfind.perfdb.db.location import default_perf_db
CodeCache().put("0" * 64, b"code")
assert CodeCache().get("0" * 64) and default_perf_db().parent.is_dir()
"""
    variables = {"TMPDIR": str(tmp_path)} | ({"HOME": home} if home else {})
    subprocess.run([sys.executable, "-c", script], env=variables, cwd=tmp_path, check=True)
    made = {path.name: mode(path) for path in tmp_path.iterdir()}
    assert made == {f"hipfind-{kind}-{os.geteuid()}": 0o700 for kind in ("cache", "data")}


def test_a_new_perf_db_is_announced_once_and_a_missing_bundle_is_refused(tmp_path, caplog):
    for _ in range(2):
        LocalClient(tmp_path / "model.bundel", "none").close()
    assert caplog.messages == [f"created a new, empty perf db: {tmp_path / 'model.bundel'}"]
    with pytest.raises(StoreError, match="there is no bundle at"):
        LocalClient(tmp_path / "modle.bundle", "none")
    assert not (tmp_path / "modle.bundle").exists()


@pytest.mark.parametrize(
    ("location", "shown"),
    [
        ("postgresql://me:hunter2@host:5432/name", "postgresql://me@host:5432/name"),
        ("postgres://me:hun@ter/2?#@host/name", "postgres://me@host/name"),
        ("postgresql://host/name?password=hunter@2&sslmode=require", "postgresql://host/name?sslmode=require"),
        ("postgresql://host/name?user=me&sslpassword=hunter2", "postgresql://host/name?user=me"),
        ("postgresql:/me:hunter2@host/name", "postgresql:/me@host/name"),
        ("host=db password=hunter2", "host=db"),
        ("https://hunter2@host/?access_token=hunter2", "https://host/"),
        ("me:hunter2@host:8642", "host:8642"),
        ("http://host:8642", "http://host:8642"),
        ("/runs/lr=1:a@b/perf.db", "/runs/lr=1:a@b/perf.db"),
        ("me@work.db", "me@work.db"),
    ],
)
def test_a_location_is_shown_without_its_secrets(location, shown):
    assert without_secrets(location) == shown


@pytest.mark.parametrize(
    "location", ["postgresql:/me:hunter2@host/name", "host=db password=hunter2", "postgresql://me:a@hunter2@host/name"]
)
def test_a_mistyped_url_is_neither_quoted_nor_made_a_file(location, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StoreError, match="cannot be read") as refused:
        Database(location)
    assert ("hunter2" in str(refused.value), list(tmp_path.iterdir())) == (False, [])


def test_an_upgrade_is_tried_again_within_the_second_and_its_backups_keep_the_mode(tmp_path, monkeypatch):
    Database(path := tmp_path / "perf.db").close()
    path.chmod(0o600)
    monkeypatch.setattr(time, "strftime", lambda *_: "now")
    monkeypatch.setattr(migrations, "REVISIONS", (*migrations.REVISIONS, "next"))
    monkeypatch.setattr(migrations, "upgrade", lambda connection: 1 / 0)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            Database(path)
    assert list(map(mode, tmp_path.glob("*.backup"))) == [0o600, 0o600]
