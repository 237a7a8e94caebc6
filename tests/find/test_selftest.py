import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from hipfind.service.cli import hipfind, model_check
from hipfind.solvers.registry import registered
from hipfind.torch import ReportRow
from support.planted import SMALL, Fault, Planted
from support.tools import thorough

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


def with_the_model(monkeypatch):
    monkeypatch.setattr("hipfind.solvers.conv.examples.EXAMPLES", (SMALL,))
    with registered(Planted()):
        result = selftest("--solver", "planted_none", "--model")
    return result, json.loads(REPORT.read_text())["model"]


@thorough
def test_it_checks_a_model_in_eager_mode_and_compiled_and_leaves_the_users_perf_db_alone(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("HIPFIND_DB", "users.db")
    result, runs = with_the_model(monkeypatch)
    assert (result.exit_code, [run["outcome"] for run in runs]) == (0, ["passed"] * 3)
    assert all(0 < run["error"] < 1e-5 for run in runs)
    _, training, compiled = (" ".join(run["ran"]) for run in runs)
    assert "conv-backward_weights" in training
    assert "stores:batchnorm,silu" in compiled
    assert f"{runs[-1]['pytorch_time_us'] / runs[-1]['time_us']:.2f}x" in result.stdout.splitlines()[-1]
    assert not Path("users.db").exists()


@pytest.mark.parametrize(
    ("fake_pytorch", "status", "cell"),
    [
        ("import os; os.abort()", 1, "failed: its process ended (Aborted)"),
        ("__version__ = '2.4.1'", 0, "skipped: hipfind.torch needs PyTorch 2.11 or later, and this is 2.4.1"),
        (
            "__version__ = '2.99'\ndef set_num_threads(count): raise OSError('a | <b>\\nc')",
            1,
            r"failed: OSError: a \| \<b>",
        ),
    ],
    ids=["crash", "old", "error"],
)
def test_trouble_in_pytorch_is_a_row_of_the_table_to_paste(monkeypatch, tmp_path, fake_pytorch, status, cell):
    (tmp_path / "torch.py").write_text(fake_pytorch)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(model_check, "find_spec", bool)
    monkeypatch.setattr(model_check, "RUNS", model_check.RUNS[:1])
    result, (run,) = with_the_model(monkeypatch)
    *_, machine, _, header, rule, row = result.stdout.splitlines()
    assert (result.exit_code, run["time_us"]) == (status, None)
    assert machine.endswith(f"1 passed, {status} failed")
    assert (header[:10], set(rule)) == ("| what ran", set("|-: "))
    assert row.endswith(f"| {cell} |")


def test_a_model_fails_if_it_is_wrong_or_if_pytorch_stood_in_for_a_layer():
    ours, theirs = ReportRow("conv 3x3", 1, "conv_igemm"), ReportRow("batchnorm", 1, reason="it crashed")
    assert model_check.judge(1e-3, 1e-2, [ours]) == ""
    assert "differs from PyTorch by 2.0e-02" in model_check.judge(2e-2, 1e-2, [ours])
    assert "differs from PyTorch by nan" in model_check.judge(float("nan"), 1e-2, [ours])
    assert model_check.judge(0, 1e-2, [ours, theirs]) == "PyTorch ran batchnorm: it crashed"
    assert model_check.judge(0, 1e-2, []) == "no layer ran on hipfind's kernels"
