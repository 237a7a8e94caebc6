"""What is measured when, where the answers are kept, and what happens when that fails."""

import os
import signal
import socket
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")

import hipfind.torch  # noqa: E402
from hipfind.engine import LocalClient  # noqa: E402
from support.services import served  # noqa: E402
from support.torch_models import assert_same, hipfind_command, image, only_row, rows, until  # noqa: E402

W = torch.linspace(-1, 1, 8 * 4 * 9).view(8, 4, 3, 3)
JOB = "import torch; print(float(torch.conv2d(torch.ones(2, 4, 6, 10), torch.ones(8, 4, 3, 3)).max()))"


def measured():
    with LocalClient(device=os.environ["HIPFIND_DEVICE"]) as client:
        return client.network_configs()


def test_new_lengths_share_a_family_and_only_the_one_that_comes_back_is_measured():
    layer = torch.nn.Conv1d(4, 8, 3)
    with hipfind.torch.enable(baseline=False), torch.no_grad():
        for length in range(40, 70):
            layer(image(1, 4, length))
        assert not measured()
        until(lambda: layer(image(1, 4, 50)) is None or any(row.reason == "measured" for row in rows()))
    steady, family = sorted(rows(), key=lambda row: row.sizes)
    assert measured() == [steady.network_config]
    assert (family.reason, family.sizes) == ("verified for its family", 29)


def test_the_faster_of_hipfind_and_pytorch_runs_and_a_later_job_needs_no_measuring():
    x = image(2, 4, 30, 40)
    expected = torch.conv2d(x, W)
    for mode in ("hybrid", "fast"):
        with hipfind.torch.enable(mode=mode):
            assert_same(torch.conv2d(x, W), expected)
        hipfind.torch.disable()
        row = only_row()
        assert (row.ran == "pytorch") == (row.baseline_us <= row.time_us)
        assert row.reason in ("measured", "PyTorch is faster")


def test_a_service_measures_for_the_job(tmp_path):
    with served(tmp_path / "served.db") as http:
        url = str(http.base_url)
        with hipfind.torch.enable(url=url, mode="hybrid", baseline=False):
            assert torch.conv2d(torch.ones(2, 4, 6, 10), torch.ones(8, 4, 3, 3)).max() == 36
    assert only_row().reason == "measured"
    assert not (tmp_path / "perf.db").exists()


@pytest.mark.parametrize("trouble", ["dead service", "unwritable perf db"])
def test_trouble_gives_one_warning_and_the_job_goes_on(trouble, tmp_path):
    inputs = [image(2, 4, 6, width) for width in (7, 8, 9)]
    expected = [torch.conv2d(x, W) for x in inputs]
    (tmp_path / "file").touch()
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{unused.getsockname()[1]}"
        source = {"url": url} if trouble == "dead service" else {"db": tmp_path / "file" / "perf.db"}
        with pytest.warns(RuntimeWarning, match="goes on") as caught, hipfind.torch.enable(mode="hybrid", **source):
            assert_same([torch.conv2d(x, W) for x in inputs], expected)
    assert len(caught) == 1
    assert all("could not be measured" in row.reason for row in hipfind.torch.report().rows)


def test_an_unchanged_program_runs_and_its_bundle_serves_a_machine_without_a_compiler(tmp_path):
    workload, bundle = tmp_path / "job.jsonl", tmp_path / "job.db"
    first = hipfind_command("run", "--save-workload", workload, "--", sys.executable, "-c", JOB + "; exit(3)")
    assert (first.returncode, first.stdout) == (3, "36.0\n")
    assert "hipfind ran 0 of 1 problems" in first.stderr

    assert hipfind_command("bundle", workload, "-o", bundle, "--device", "cpu").returncode == 0
    bare = {"PATH": "", "HIPFIND_CACHE_DIR": str(tmp_path / "empty")}
    both = f"{JOB}; {JOB.replace('6, 10', '7, 13')}"
    second = hipfind_command("run", "--db", bundle, "--no-baseline", sys.executable, "-c", both, **bare)
    assert second.stdout == "36.0\n" * 2
    assert "(measured)" in second.stderr
    assert "(verified for its family)" in second.stderr
    assert "through Python" not in second.stderr

    other = JOB.replace("8, 4, 3, 3", "8, 4, 1, 1")
    strict = hipfind_command("run", "--db", bundle, "--strict", sys.executable, "-c", f"{both}; {other}", **bare)
    assert (strict.returncode, strict.stdout) == (1, "36.0\n" * 2)
    assert "job.db has no answer for conv 1x1 2x4x6x10 to 8 fp32" in strict.stderr


def test_run_keeps_the_environments_own_sitecustomize_and_names_a_missing_command(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['SEEN'] = str(os.getpid())")
    program = "import os, sys; print(os.environ.pop('SEEN') == str(os.getpid()), 'torch' in sys.modules)"
    shell = ["sh", "-c", 'unset SEEN; "$0" -c "$1"', sys.executable, program]
    assert hipfind_command("run", *shell, PYTHONPATH=str(tmp_path)).stdout == "True False\n"
    assert "cannot run no-such-program" in hipfind_command("run", "no-such-program").stderr


def test_what_a_short_job_left_undone_is_finished_by_a_command():
    assert hipfind_command("run", sys.executable, "-c", JOB).stdout == "36.0\n"
    assert not measured()
    assert "tuned 2 pending" in hipfind_command("tune", "--pending").stdout
    assert len(measured()) == 1
    assert hipfind_command("tune", "--pending").stdout == "nothing is pending\n"


def test_run_survives_a_launch_script_that_sets_the_path_and_saves_on_sigterm(tmp_path):
    program = f"{JOB}; import os, signal, time; os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)"
    shell = ["sh", "-c", 'PYTHONPATH=/nowhere RANK=3 exec "$0" -c "$1"', sys.executable, program]
    ended = hipfind_command("run", "--save-workload", tmp_path / "job.jsonl", *shell)
    assert ended.returncode == -signal.SIGTERM
    assert "hipfind (rank 3) ran 0 of 1 problems" in ended.stderr
    assert "conv-forward" in (tmp_path / "job.jsonl").read_text()


def test_a_relative_path_is_resolved_at_once_and_a_missing_file_is_named(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    with (
        pytest.warns(RuntimeWarning, match="no bundle at .*mistyped.bundle"),
        hipfind.torch.enable(db="mistyped.bundle"),
    ):
        torch.conv2d(image(), W)
    with hipfind.torch.enable(db="new.db", baseline=False):
        monkeypatch.chdir(tmp_path.parent)
        torch.conv2d(image(), W)
    assert f"no perf db at {tmp_path / 'new.db'}" in caplog.text
    assert [path.name for path in tmp_path.iterdir() if path.suffix in (".db", ".bundle")] == ["new.db"]


RANK = """
import sys, torch, torch.distributed as distributed
distributed.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=int(sys.argv[2]), world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Conv2d(4, 8, 3, bias=False))
model(torch.full((2, 4, 6, 10), 1.0 + int(sys.argv[2]))).sum().backward()
print(model.module.weight.grad.unique().tolist())
distributed.destroy_process_group()
"""


def test_two_ranks_share_a_perf_db(tmp_path):
    command = [sys.executable, "-m", "hipfind.service.cli", "run", "--mode", "hybrid", "--no-baseline", sys.executable]
    options = {"stdout": subprocess.PIPE, "text": True, "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}}
    ranks = [subprocess.Popen([*command, "-c", RANK, tmp_path / "meeting", rank], **options) for rank in "01"]
    assert [rank.communicate(timeout=300)[0] for rank in ranks] == [f"[{2 * 4 * 8 * 1.5}]\n"] * 2
    assert len(measured()) == 2
