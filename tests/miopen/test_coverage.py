"""Coverage of a workload by MIOpen's databases."""

import json

import pytest

from hipfind.solvers.operations import miopen_key
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.spelling.workload import read_workload
from support.miopen_files import DEVICE, USER_FIND, find_record, key, line

RECORDS = (
    find_record(key(1), Good=1)
    + find_record(key(2), Good=0.0, ConvDirectNaiveConvFwd=30)
    + find_record(key(3), Good=0.0)
)
LINES = [*[line(1)] * 5, line(2), *[line(3)] * 2, "pool -F 1", "conv -n x"]
WORKLOAD = "".join(f"MIOpenDriver {it}\n" for it in LINES)


def test_problems_are_ordered_by_calls_times_cost_and_gaps_come_with_their_lines(home):
    home.upload(USER_FIND, RECORDS)
    report = home.coverage(WORKLOAD)
    problems = report["problems"]
    assert [(it["line"], it["calls"], it["state"], it["time_us"]) for it in problems] == [
        (6, 1, "naive", 30_000),
        (1, 5, "stored", 1000),
        (7, 2, "missing", None),
        (9, 1, "unsupported", None),
    ]
    assert [it["share"] for it in problems] == pytest.approx([30 / 37, 5 / 37, 2 / 37, 0], rel=0.01)
    tuning = "\n".join(it["tune_command"] for it in problems if it["tune_command"])
    assert [miopen_key(entry.problem) for entry in read_workload(tuning).entries] == [key(2), key(3)]
    assert [skip["line"] for skip in report["skipped"]] == [10] and report["note"] is None


def test_the_wrong_library_or_device_is_pointed_out(home):
    home.upload(USER_FIND, RECORDS)
    assert "library miopen" in home.coverage(WORKLOAD, library="hipfind")["note"]
    assert f"only for: {DEVICE}" in home.coverage(WORKLOAD, device="gfx90a:104")["note"]
    assert "no problem" in home.coverage("# nothing", status=422)


def test_files_as_users_save_them_are_covered_and_parsed_like_a_clean_one(cli, tmp_path):
    def result(text):
        (tmp_path / "model.log").write_bytes(text.encode())
        report = json.loads(cli("coverage", "model.log", "--library", "miopen", "--device", DEVICE, "--json").stdout)
        return [(it["network_config"], it["calls"], it["state"]) for it in report["problems"]], cli(
            "parse", "model.log"
        )

    cli("import", "-", "--device", DEVICE, stdin=RECORDS)
    covered, parsed = result(WORKLOAD)
    assert covered[0] == (parse_problem(line(2)).network_config, 1, "naive") and "line 10" in parsed.stderr
    for saved in (
        "\ufeff" + WORKLOAD.replace("\n", "\r\n"),
        "My model\n\n" + WORKLOAD.replace(" -", " \t-").replace("\n", " \n\n"),
        WORKLOAD.replace("MIOpenDriver", "\x1b[32m 5%|#\r\x1b[0mMIOpen(HIP): Command [LogCmd] ./bin/MIOpenDriver"),
    ):
        again, parsed_again = result(saved)
        assert (again, parsed_again.stdout) == (covered, parsed.stdout)


def test_a_stated_layout_counts_even_where_both_layouts_are_one_problem(cli):
    nchw = "conv -n 1 -c 8 -H 1 -W 1 -k 8 -y 1 -x 1 -F 1"
    nhwc = f"{nchw} -I NHWC -f NHWC -O NHWC"
    cli("import", "-", "--device", DEVICE, stdin=find_record(miopen_key(parse_problem(nchw)), A=1))
    assert cli("coverage", "-", "--device", DEVICE, "--commands", stdin=nchw).stdout == ""
    assert "-I NHWC" in cli("coverage", "-", "--device", DEVICE, "--commands", stdin=nhwc).stdout
    cli("import", "-", "--device", DEVICE, stdin=find_record(miopen_key(parse_problem(nhwc)), B=2))
    found = cli("find", nhwc, "--device", DEVICE, "--library", "miopen", "--json")
    assert json.loads(found.stdout)["winner"]["solver"] == "B"
