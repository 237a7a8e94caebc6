"""hipfind import and hipfind export, on a perf db and through a service."""

import json
import subprocess
import sys
from pathlib import Path

from support.miopen_files import (
    DEVICE,
    SYSTEM_FIND,
    USER_FIND,
    USER_PERF,
    find_record,
    key,
    line,
    perf_key,
    perf_record,
    records_in,
)
from support.services import served
from support.tools import thorough


def write_nodes():
    for node, time_ms in (("node 1", 2), ("nœud2", 1), ("node3", 3)):
        Path("nodes", node).mkdir(parents=True)
        Path("nodes", node, USER_FIND).write_text(find_record(key(), A=time_ms))
        Path("nodes", node, USER_PERF).write_text(perf_record(perf_key(), A=f"for {time_ms}"))
        for other in (f"{USER_FIND}.time", f"batchnorm_{USER_PERF}", "gfx942130.ukdb"):
            Path("nodes", node, other).write_text("1")


def test_a_cluster_tunes_once_and_shares_through_a_service(cli, tmp_path):
    write_nodes()
    with served(tmp_path / "served.db") as http:
        url = "--url", http.base_url
        reports = json.loads(cli("import", "nodes", "--origin", "lab", "--json", *url).stdout)["files"]
        assert [it["origin"] for it in reports[::2]] == ["lab/node 1", "lab/node3", "lab/nœud2"]
        cli("export", "--device", DEVICE, "--to", "out/miopen", *url)
        assert "1 stored" in cli("coverage", "-", "--library", "miopen", *url, stdin=line()).stdout
        assert "1 compared" in cli("db", "diff", DEVICE, f"{DEVICE}@3", *url).stdout
    assert sorted(path.name for path in Path("out/miopen").iterdir()) == [USER_PERF, USER_FIND]
    assert records_in(Path("out/miopen", USER_PERF)) == {perf_key(): {"A": "for 1"}}
    assert not Path("hipfind.db").exists()


def test_each_folder_is_an_origin_however_it_is_named(cli):
    write_nodes()
    assert "nothing new" not in cli("import", "nodes").stdout
    assert "nothing new" in cli("import", Path("nodes/node3/../nœud2", USER_FIND).absolute()).stdout
    winner = json.loads(cli("find", line(), "--library", "miopen", "--device", DEVICE, "--json").stdout)["winner"]
    assert winner["config"] == "for 1" and winner["origin"].endswith(f"nœud2/{USER_FIND}")


def test_files_from_several_folders_belong_together_if_one_command_names_them_as_one_set(cli):
    def config():
        return json.loads(cli("find", line(), "--library", "miopen", "--device", DEVICE, "--json").stdout)[
            "winner"
        ].get("config")

    write_nodes()
    find_db, perf_db = Path("nodes/nœud2", USER_FIND), Path("nodes/nœud2", USER_PERF).rename(USER_PERF)
    cli("import", find_db, *Path("nodes/node3").glob("gfx*.txt"))
    assert config() is None
    cli("import", find_db, perf_db)
    assert config() == "for 1"


def test_a_bad_line_is_a_warning_and_a_bad_file_stops_no_other(cli):
    Path("gfx90a68.HIP.fdb.txt").write_text("<html>\n")
    Path(SYSTEM_FIND).write_text("\x1b[2J=title\n" + find_record(key(), A=1))
    result = cli("import", ".", status=1)
    assert f"{SYSTEM_FIND}: 1 find-db record for {DEVICE}; 1 bad line" in result.stdout
    assert "gfx90a68.HIP.fdb.txt: it holds no record" in result.stderr and "\x1b" not in result.stderr
    assert f"{SYSTEM_FIND}, line 1:" in cli("import", SYSTEM_FIND).stderr
    assert "would mix" in cli("import", ".", "--device", DEVICE, status=1).stderr
    Path("empty").mkdir()
    assert "holds no file" in cli("import", "empty", status=1).stderr


def test_a_device_that_is_given_for_a_nameless_file_refiles_no_other(cli):
    for name in ("tuned.txt", "gfx90a68.HIP.fdb.txt"):
        Path(name).write_text(find_record(key(), A=1))
    reports = json.loads(cli("import", "tuned.txt", "gfx90a68.HIP.fdb.txt", "--device", DEVICE, "--json").stdout)
    assert [it["devices"] for it in reports["files"]] == [[DEVICE], ["gfx90a:104"]]


def test_imports_are_listed_and_removed(cli):
    def listed():
        return json.loads(cli("imports", "list", "--json").stdout)["files"]

    assert "no perf db" in cli("imports", "list", status=1).stderr
    write_nodes()
    cli("import", "nodes", "--origin", "lab")
    assert "lab/nœud2" in cli("imports", "list").stdout
    first = listed()[0]["id"]
    assert "nothing was removed" in cli("imports", "remove", first, 999, status=1).stderr
    assert "nothing was removed" in cli("imports", "remove", "--origin", "la", status=1).stderr
    cli("imports", "remove", status=2)
    assert cli("imports", "remove", first, "--origin", "lab/nœud2").stdout.count("removed") == 3
    assert [it["origin"] for it in listed()] == ["lab/node 1", "lab/node3", "lab/node3"]


def test_an_export_replaces_no_other_records_unasked(cli):
    export = "export", "--device", DEVICE, "--to", "out"
    assert "no perf db" in cli(*export, status=1).stderr and not list(Path().iterdir())
    Path(USER_FIND).write_text(find_record(key(), A=1))
    cli("import", USER_FIND)
    cli(*export)
    assert json.loads(cli(*export, "--json").stdout)["files"] == {USER_FIND: 1}
    Path("out", USER_FIND).write_text(tuned := find_record(key(2), A=1))
    assert "import it" in cli(*export, status=1).stderr and Path("out", USER_FIND).read_text() == tuned
    cli("import", "out")
    cli(*export, "--force")
    assert list(records_in(Path("out", USER_FIND))) == [key(1), key(2)]
    assert "cannot use" in cli(*export[:-1], f"{USER_FIND}/below", status=1).stderr


@thorough
def test_the_benchmark_runs(tmp_path):
    (tmp_path / SYSTEM_FIND).write_text(find_record(key(), A=2, B=1))
    command = [sys.executable, Path(__file__).parents[2] / "benchmarks" / "miopen_import.py", SYSTEM_FIND]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300, check=True)
    assert "1 records" in done.stdout and "\n0 items differ" in done.stdout
