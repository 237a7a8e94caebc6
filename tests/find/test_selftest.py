import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from hipfind.service.cli import hipfind
from hipfind.solvers.registry import registered
from support.planted import SMALL, Fault, Planted

REPORT = Path("hipfind-selftest.json")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def selftest(*args):
    return CliRunner().invoke(hipfind, ["selftest", "--device", "cpu", "--no-speed", *args])


def test_it_passes_a_right_solver_times_it_and_writes_a_report(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("HIP_SOME_TOKEN", "a secret")
    result = selftest("--solver", "conv_naive", "--json", "--speed")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["failed"], [row["solver"] for row in report["solvers"]]) == (0, 0, ["conv_naive"])
    assert report["passed"] > 3
    (layer,) = report["speed"]
    assert layer["speedup"] == layer["baseline"]["time_us"] / layer["time_us"]
    assert json.loads(REPORT.read_text()) == report
    assert "a secret" not in REPORT.read_text()


def test_a_device_that_does_not_open_still_leaves_a_report():
    assert selftest("--device", "hip:7").exit_code == 1
    assert json.loads(REPORT.read_text()).keys() == {"machine", "error"}


def test_it_runs_the_examples_that_a_plug_in_brings(monkeypatch):
    monkeypatch.setattr("hipfind.solvers.conv.examples.EXAMPLES", ())
    plug_in = Planted()
    plug_in.examples = (SMALL,)
    with registered(plug_in):
        assert "1 passed, 0 failed" in selftest("--solver", plug_in.id).stdout


def test_it_fails_a_wrong_solver_and_says_where(monkeypatch):
    monkeypatch.setattr("hipfind.solvers.conv.examples.EXAMPLES", (SMALL,))
    with registered(Planted(), Planted(Fault.UNWRITTEN_TAIL)):
        result = selftest("--solver", "planted_none", "--solver", "planted_unwritten_tail")
    assert result.exit_code == 1
    assert "wrong_result: y[1, 3, 4, 6] is nan" in result.stdout
    assert "1 passed, 1 failed" in result.stdout


def test_an_unknown_name_is_refused_with_the_choices():
    result = selftest("--operation", "softmax")
    assert result.exit_code == 1
    assert "there is no operation 'softmax': choose from conv" in result.stderr
