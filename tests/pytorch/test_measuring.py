"""What is measured when, where the answers are kept, and what happens when that fails."""

import os
import socket
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")

import hipfind.torch  # noqa: E402
from hipfind.engine import LocalClient  # noqa: E402
from hipfind.kernels.compiler import Compiler  # noqa: E402
from support.services import served  # noqa: E402
from support.torch_models import assert_same, image  # noqa: E402

W = torch.linspace(-1, 1, 8 * 4 * 9).view(8, 4, 3, 3)
JOB = "import torch; print(float(torch.conv2d(torch.ones(2, 4, 6, 10), torch.ones(8, 4, 3, 3)).max()))"


def measured():
    with LocalClient(device=os.environ["HIPFIND_DEVICE"]) as client:
        return client.network_configs()


def only_row():
    (row,) = hipfind.torch.report().rows
    return row


def test_new_lengths_compile_nothing_and_only_the_one_that_comes_back_is_measured(monkeypatch):
    layer = torch.nn.Conv1d(4, 8, 3)
    with hipfind.torch.enable(baseline=False), torch.no_grad():
        layer(image(1, 4, 40))
        with monkeypatch.context() as patch:
            patch.setattr(Compiler, "submit", lambda *_: pytest.fail("it compiled"))
            for length in range(41, 70):
                layer(image(1, 4, length))
        assert not measured()
        for _ in range(130):
            layer(image(1, 4, 50))
    first, *rest = hipfind.torch.report().rows
    assert (measured(), first.reason) == ([first.network_config], "measured")
    assert {(row.reason, row.time_us) for row in rest} == {("a dynamic kernel, not measured", None)}


def test_the_faster_of_hipfind_and_pytorch_runs_and_a_later_job_needs_no_measuring():
    x = image(2, 4, 30, 40)
    expected = torch.conv2d(x, W)
    for mode in ("hybrid", "fast"):
        with hipfind.torch.enable(mode=mode):
            assert_same(torch.conv2d(x, W), expected)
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


def hipfind_command(*args, **variables):
    command = [sys.executable, "-m", "hipfind.service.cli", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, timeout=300)


def test_an_unchanged_program_runs_and_its_bundle_serves_a_machine_without_a_compiler(tmp_path):
    workload, bundle = tmp_path / "job.jsonl", tmp_path / "job.db"
    first = hipfind_command("run", "--save-workload", workload, "--", sys.executable, "-c", JOB + "; exit(3)")
    assert (first.returncode, first.stdout) == (3, "36.0\n")
    assert "hipfind ran 1 of 1 problems" in first.stderr

    assert hipfind_command("bundle", workload, "-o", bundle, "--device", "cpu").returncode == 0
    bare = {"PATH": "", "HIPFIND_CACHE_DIR": str(tmp_path / "empty")}
    second = hipfind_command("run", "--db", bundle, "--no-baseline", sys.executable, "-c", JOB, **bare)
    assert second.stdout == "36.0\n"
    assert "(measured)" in second.stderr
    assert "through Python" not in second.stderr


def test_run_keeps_the_environments_own_sitecustomize_and_names_a_missing_command(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['SEEN'] = str(os.getpid())")
    program = "import os, sys; print(os.environ.pop('SEEN') == str(os.getpid()), 'torch' in sys.modules)"
    shell = ["sh", "-c", 'unset SEEN; "$0" -c "$1"', sys.executable, program]
    assert hipfind_command("run", *shell, PYTHONPATH=str(tmp_path)).stdout == "True False\n"
    assert "cannot run no-such-program" in hipfind_command("run", "no-such-program").stderr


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
