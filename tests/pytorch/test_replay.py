"""Once a call is settled, it runs without Python."""

import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

import hipfind.torch  # noqa: E402
from hipfind.torch.tally import ROWS  # noqa: E402
from support.torch_models import Residual, assert_same, image, step  # noqa: E402


@pytest.fixture(autouse=True)
def settled_at_once(unmeasured, monkeypatch):
    monkeypatch.setattr("hipfind.torch.route._CALLS_AT_ANY_AGE", 1)


def calls_in_python():
    return sum(row.calls for row in ROWS.values())


def calls():
    return sum(row.calls for row in hipfind.torch.report().rows)


@pytest.mark.parametrize(
    ("dtype", "layout", "backend", "tolerance"),
    [
        (torch.float32, torch.contiguous_format, None, 1e-4),
        (torch.float32, torch.contiguous_format, "hipfind", 1e-4),
        (torch.bfloat16, torch.channels_last, None, 0),
    ],
)
def test_a_replayed_training_step_is_right_on_new_data_and_is_counted(dtype, layout, backend, tolerance):
    model = nn.Sequential(Residual(), nn.GroupNorm(2, 8), nn.SiLU()).to(dtype, memory_format=layout)
    first, second = (image().to(dtype, memory_format=layout) for _ in range(2))
    run = backend and (lambda model: torch.compile(model, backend=backend))
    expected = step(model, second)
    with hipfind.torch.enable():
        in_python = step(model, second, run)
        each_step = calls()
        step(model, first, run)
        before = calls_in_python()
        replayed = step(model, second, run)
        assert (calls_in_python(), calls()) == (before, 3 * each_step)
    assert_same(replayed, expected if tolerance else in_python, tolerance)


def test_another_scalar_or_setting_is_another_call():
    x, vectors = image(), [image(4).abs() for _ in range(4)]
    expected = [nn.functional.batch_norm(x, *vectors, eps=epsilon) for epsilon in (1e-5, 3.0)]
    with hipfind.torch.enable():
        for _ in range(3):
            assert_same([nn.functional.batch_norm(x, *vectors, eps=epsilon) for epsilon in (1e-5, 3.0)], expected)
        before = calls_in_python()
        torch.use_deterministic_algorithms(True)
        try:
            nn.functional.batch_norm(x, *vectors)
        finally:
            torch.use_deterministic_algorithms(False)
        assert calls_in_python() == before + 1


def test_one_tensor_for_two_arguments_or_a_misaligned_one_does_not_mislead_it():
    x, w, shifted = image(4, 4, 3, 3), image(4, 4, 3, 3), image(1 + 4 * 4 * 9)[1:].view(4, 4, 3, 3)
    pairs = [(x, x)] * 3 + [(x, w)] * 2 + [(shifted, w), (w, x)]
    expected = [torch.conv2d(*pair, padding=1) for pair in pairs]
    with hipfind.torch.enable():
        assert_same([torch.conv2d(*pair, padding=1) for pair in pairs], expected)
    assert calls_in_python() < calls() == len(pairs)


def test_what_pytorch_runs_is_replayed_too():
    layer, x = nn.Conv2d(4, 8, 3).double(), image().double()
    expected = layer(x)
    with hipfind.torch.enable():
        assert_same([layer(x) for _ in range(4)], [expected] * 4)
    assert (calls_in_python(), calls()) == (1, 4)


def test_a_running_job_takes_the_replayer_up_when_it_is_built(monkeypatch):
    from hipfind.torch.replay import library

    layer, x, built = nn.Conv2d(4, 8, 3), image(), library.loaded
    expected = layer(x)
    monkeypatch.setattr(library, "loaded", None)
    with hipfind.torch.enable():
        results = [layer(x) for _ in range(3)]
        library.loaded = built
        results += [layer(x) for _ in range(4)]
    assert_same(results, [expected] * 7)
    assert (calls_in_python(), calls()) == (5, 7)


def test_without_a_cpp_compiler_the_job_runs_and_the_report_says_so(monkeypatch, tmp_path):
    monkeypatch.setenv("HIPFIND_DEVICE", "cpu")
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("HIPFIND_CACHE_DIR", str(tmp_path))
    program = (
        "import torch, hipfind.torch; hipfind.torch.enable(); x = torch.ones(1, 1, 3, 3).double();"
        "print(torch.conv2d(x, x).item(), hipfind.torch.report())"
    )
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert printed.startswith("9.0")
    assert "no C++ compiler" in printed
