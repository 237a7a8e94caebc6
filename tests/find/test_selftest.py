import json

from click.testing import CliRunner

from hipfind.service.cli import hipfind
from hipfind.solvers.registry import registered
from support.planted import SMALL, Fault, Planted


def selftest(*args):
    return CliRunner().invoke(hipfind, ["selftest", "--device", "cpu", *args])


def test_it_passes_a_right_solver():
    result = selftest("--solver", "conv_naive", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["failed"], [row["solver"] for row in report["solvers"]]) == (0, 0, ["conv_naive"])
    assert report["passed"] > 3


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
