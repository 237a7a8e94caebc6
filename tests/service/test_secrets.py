"""No password or token shows in what a command or a client prints, logs or raises, and copies stay private."""

import logging
import socket
import subprocess

import pytest
from click.testing import CliRunner

from hipfind.client import Client, ServiceError
from hipfind.perfdb.db.backup import back_up
from hipfind.perfdb.db.database import Database
from hipfind.service.cli import hipfind
from support.services import served, service

SECRET = "hunter2"


@pytest.fixture
def closed_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield unused.getsockname()[1]


@pytest.mark.parametrize(
    "arguments",
    [
        "devices --url http://me:hunter2@127.0.0.1:PORT",
        "devices --url hunter2@127.0.0.1:PORT/?token=hunter2",
        "devices --url http://127.0.0.1:PORT --token hunter2\nhunter2",
        "db check --db postgresql://me:hunter2@127.0.0.1:PORT/name",
        "db merge postgresql://127.0.0.1:PORT/name?password=hunter2&sslpassword=hunter2",
        "db diff postgresql:/me:hunter2@127.0.0.1:PORT/name cpu:1",
    ],
)
def test_a_commands_error_holds_no_secret(arguments, closed_port, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)
    done = CliRunner().invoke(hipfind, arguments.replace("PORT", str(closed_port)).split(" "))
    assert "Error: " in done.output
    assert SECRET not in done.output


def test_a_password_that_breaks_its_url_is_not_quoted():
    with pytest.raises(ServiceError, match="URL cannot be used") as refused:
        Client("http://me:hunter2/x@127.0.0.1")
    assert SECRET not in str(refused.value)


def test_the_client_sends_a_urls_password_but_does_not_log_it(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    with served(tmp_path / "perf.db", "--device", "none") as http:
        url = str(http.base_url).replace("://", f"://me:{SECRET}@")
        with Client(url) as client:
            assert client._request("GET", "/healthz").request.headers["Authorization"] == "Basic bWU6aHVudGVyMg=="
    assert "/healthz" in caplog.text
    assert SECRET not in caplog.text


def test_pg_dump_gets_no_secret_on_its_command_line(postgres_url, tmp_path, monkeypatch):
    commands, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda command, **how: commands.append(command) or run(command, **how))
    with Database(f"{postgres_url}?password={SECRET}&sslpassword={SECRET}") as database:
        back_up(database.url, copy := tmp_path / "copy")
    assert ("pg_dump" in str(commands), SECRET in str(commands)) == (True, False)
    assert (list(tmp_path.iterdir()), copy.stat().st_mode & 0o777) == ([copy], 0o600)


def test_an_export_and_the_job_queue_keep_the_perf_dbs_mode(tmp_path, monkeypatch):
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)
    Database(path := tmp_path / "perf.db").close()
    path.chmod(0o600)
    assert CliRunner().invoke(hipfind, ["db", "export", str(tmp_path / "out"), "--db", str(path)]).exit_code == 0
    with service(path, device="none") as http:
        http.context.node.join()
        assert (tmp_path / "perf.db-queue").exists()
        assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}
