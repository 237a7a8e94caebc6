"""The commands, with a private service and with --url."""

import json
import socket
import subprocess
import sys

import pytest
from click.testing import CliRunner

from hipfind.service.cli import hipfind as command_line
from support.row_sums import ROW_SUMS, line
from support.services import HIPFIND, find, served

TOKEN = "a-writer-token"
CONV = "conv -n 1 -c 8 -H 9 -W 9 -k 8 -y 3 -x 3 -p 1 -q 1 -F 1"


@pytest.fixture
def hipfind(tmp_path, monkeypatch, solvers):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hipfind.service.cli.api.start_logging", lambda *_: None)  # it would outlast the test
    monkeypatch.setattr("hipfind.service.logs.start_logging", lambda *_: None)

    def run(*arguments, status=0, **options):
        result = CliRunner().invoke(command_line, arguments, catch_exceptions=False, **options)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HIPFIND_WRITE_TOKENS", f"another-token, {TOKEN}")
        patch.setenv("HIPFIND_MAX_BATCH_PROBLEMS", "1")
        with served(tmp_path_factory.mktemp("cli") / "db", command=ROW_SUMS) as http:
            patch.undo()
            http.headers["Authorization"] = f"Bearer {TOKEN}"
            yield http


def test_find_ranks_and_then_remembers_and_the_db_commands_look_after_it(hipfind):
    table = hipfind("find", *line(5).split(), "--device", "cpu", "--deterministic").stdout
    assert "measured now (cpu times say nothing about a GPU)" in table
    rows = [each.split() for each in table.splitlines()]
    assert ["#", "solver", "time", "vs", "best", "workspace", "error", "config"] in rows
    assert ["static", "it", "is", "not", "deterministic"] in rows
    assert "backed up" in hipfind("db", "backup", "copy.db").stdout
    assert "already exists" in hipfind("db", "backup", "copy.db", status=1).stderr
    env = {"HIPFIND_DB": "copy.db", "HIPFIND_DEVICE": "none"}
    assert json.loads(hipfind("find", line(5), "--deterministic", "--json", env=env).stdout)["source"] == "stored"
    assert "already has format" in hipfind("db", "upgrade").stdout
    assert "would remove 2 trials" in hipfind("db", "prune", "--older-than-days", "0", "--dry-run").stdout
    assert json.loads(hipfind("db", "check", "--json").stdout)["counts"]["trials"] == 2
    hipfind("db", "prune", "--older-than-days", "0")
    assert json.loads(hipfind("db", "check", "--json").stdout)["counts"]["trials"] == 0


def test_with_a_url_json_is_what_the_api_answers_and_no_file_is_made(hipfind, server, tmp_path):
    env = {"HIPFIND_URL": str(server.base_url), "HIPFIND_TOKEN": TOKEN, "no_proxy": "127.0.0.1"}
    answer = json.loads(hipfind("find", line(5), "--json", env=env).stdout)
    assert answer == find(server, line(5), baseline="baseline" in answer) | {"source": "measured"}
    for name, cell in (("devices", "default"), ("solvers", "conv_naive")):
        assert json.loads(hipfind(name, "--json", env=env).stdout) == server.get(f"/v1/{name}").json()
        assert cell in hipfind(name, env=env).stdout.split()
    assert "needs a token" in hipfind("devices", env=env | {"HIPFIND_TOKEN": None}, status=1).stderr
    assert list(tmp_path.iterdir()) == []


def test_serve_takes_its_limits_from_variables_and_logs_no_token(server):
    assert server.post("/v1/find/batch", json={"problems": [line(5)] * 2}).status_code == 413
    assert TOKEN not in json.dumps(server.log())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_parse_reads_a_log_and_reports_bad_lines_by_number(hipfind, tmp_path, encoding):
    text = f"My layers\r\n\r\n./bin/MIOpenDriver {CONV}\r\nMIOpenDriver conv -n 0\r\n{CONV}\r\n"
    result = hipfind("parse", "-", input=text.encode(encoding))
    assert result.stdout == hipfind("parse", "-", input=CONV).stdout
    assert result.stderr.startswith("line 4: ")
    [problem] = json.loads(hipfind("parse", "-", "--json", input=text.encode(encoding)).stdout)["problems"]
    assert (problem["network_config"], problem["calls"]) == (result.stdout.strip(), 2)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["find", "conv --flavour 3"], 1, "--flavour"),
        (["find", CONV, "--device", "tpu"], 1, "'tpu' is not a device"),
        (["find", CONV, "--device", "none", "--expected-calls", "0"], 1, "expected_calls"),
        (["find", CONV, "--db", "."], 1, "is a folder"),
        (["find", CONV, "--db", "a", "--url", "b"], 2, "exclude each other"),
        (["parse", "absent.txt"], 2, "No such file"),
        (["parse", "-"], 1, "holds no problem"),
        (["db", "check"], 1, "there is no perf db"),
        (["db", "check", "--db", "mysql://host/name"], 1, "SQLite or PostgreSQL"),
    ],
)
def test_a_mistake_is_named(hipfind, arguments, status, cause):
    assert cause in hipfind(*arguments, status=status).stderr


def test_a_service_that_is_not_there(hipfind):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{unheard.getsockname()[1]}"
        stderr = hipfind("devices", "--url", url, env={"no_proxy": "127.0.0.1"}, status=1).stderr
    assert f"no answer from a hipfind service at http://{url}" in stderr


def test_serve_says_when_its_port_is_taken_and_makes_no_file(server, tmp_path):
    command = [*HIPFIND, "serve", "--port", str(server.base_url.port)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, list(tmp_path.iterdir())) == (1, [])
    assert done.stderr.startswith("Error: cannot listen on 127.0.0.1 port")


@pytest.mark.parametrize("arguments", [["--help"], ["parse", "-"]])
def test_quick_commands_import_nothing_slow(arguments):
    command = [sys.executable, "-X", "importtime", *HIPFIND[1:], *arguments]
    done = subprocess.run(command, input=CONV, capture_output=True, text=True, check=True)
    imported = {each.split()[-1] for each in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"numpy", "sqlalchemy", "fastapi", "httpx", "dbos", "lightgbm"}
