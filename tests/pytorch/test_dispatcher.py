"""Once a kind of call has been seen, it runs without Python, at new sizes too."""

import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

import hipfind.torch  # noqa: E402
from hipfind.torch.dispatch import calls, tally  # noqa: E402
from support.torch_models import Residual, assert_same, image, step  # noqa: E402

pytestmark = pytest.mark.usefixtures("unmeasured")


@pytest.fixture
def in_python(monkeypatch):
    """The calls that reach Python, but for those that a router has asked to see."""
    seen, follow = [], calls.run

    def run(binding, session, *rest):
        if not any(router.needs_attention for router in session.routers.values()):
            seen.append(binding.name)
        return follow(binding, session, *rest)

    monkeypatch.setattr(calls, "run", run)
    return seen


def counted():
    return sum(row.calls for row in hipfind.torch.report().rows)


@pytest.mark.parametrize(
    ("dtype", "layout", "backend", "tolerance"),
    [
        (torch.float32, torch.contiguous_format, None, 1e-4),
        (torch.float32, torch.contiguous_format, "hipfind", 1e-4),
        (torch.bfloat16, torch.channels_last, None, 0),
    ],
)
def test_a_repeated_training_step_is_right_on_new_data_and_is_counted(dtype, layout, backend, tolerance, in_python):
    model = nn.Sequential(Residual(), nn.GroupNorm(2, 8), nn.SiLU()).to(dtype, memory_format=layout)
    first, second = (image().to(dtype, memory_format=layout) for _ in range(2))
    run = backend and (lambda model: torch.compile(model, backend=backend))
    expected = step(model, second)
    with hipfind.torch.enable():
        through_python = step(model, second, run)
        each_step = counted()
        step(model, first, run)
        in_python.clear()
        repeated = step(model, second, run)
        assert (in_python, counted()) == ([], 3 * each_step)
    assert_same(repeated, expected if tolerance else through_python, tolerance)


@torch.no_grad()
def test_new_sizes_need_no_python_and_share_a_row_and_bounded_memory(in_python):
    model = nn.Sequential(nn.Conv1d(4, 8, 3), nn.InstanceNorm1d(8), nn.ConvTranspose1d(8, 4, 4, 2), nn.GroupNorm(2, 4))
    inputs = [image(1, 4, length) for length in range(40, 340)]
    expected = list(map(model, inputs))
    with hipfind.torch.enable():
        got = list(map(model, inputs[:8]))
        in_python.clear()
        got += map(model, inputs[8:])
    assert_same(got, expected)
    assert in_python == []
    assert [(row.calls, row.sizes, row.ran != "pytorch") for row in hipfind.torch.report().rows] == [
        (300, 300, True)
    ] * 4
    assert max(len(route.sizes) for _, route in tally.routes.values()) < 150


def test_another_scalar_is_the_same_kind_of_call_and_another_setting_is_not(in_python):
    x, vectors = image(), [image(4).abs() for _ in range(4)]
    expected = [nn.functional.batch_norm(x, *vectors, eps=epsilon) for epsilon in (1e-5, 3.0)]
    with hipfind.torch.enable():
        for _ in range(3):
            assert_same([nn.functional.batch_norm(x, *vectors, eps=epsilon) for epsilon in (1e-5, 3.0)], expected)
        assert len(in_python) == 1
        torch.use_deterministic_algorithms(True)
        try:
            nn.functional.batch_norm(x, *vectors)
        finally:
            torch.use_deterministic_algorithms(False)
        assert len(in_python) == 2


def test_one_tensor_for_two_arguments_or_a_misaligned_one_does_not_mislead_it(in_python):
    x, w, shifted = image(4, 4, 3, 3), image(4, 4, 3, 3), image(1 + 4 * 4 * 9)[1:].view(4, 4, 3, 3)
    pairs = [(x, x)] * 3 + [(x, w)] * 2 + [(shifted, w), (w, x)]
    expected = [torch.conv2d(*pair, padding=1) for pair in pairs]
    with hipfind.torch.enable():
        assert_same([torch.conv2d(*pair, padding=1) for pair in pairs], expected)
    assert len(in_python) < counted() == len(pairs)


def test_what_pytorch_runs_needs_no_python_either(in_python):
    layer, x = nn.Conv2d(4, 8, 3).double(), image().double()
    expected = layer(x), torch.max_pool2d(x.float().requires_grad_(), 2, dilation=2)
    with hipfind.torch.enable():
        for _ in range(4):
            assert_same((layer(x), torch.max_pool2d(x.float().requires_grad_(), 2, dilation=2)), expected)
    assert (len(in_python), counted()) == (2, 8)
    assert "Left to PyTorch: max_pool2d_with_indices, 4 calls, since the pooling is dilated" in str(
        hipfind.torch.report()
    )


def run_program(program):
    command = [sys.executable, "-c", f"import torch, hipfind.torch\n{program}"]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout


def test_a_running_job_takes_the_dispatcher_up_when_it_is_built():
    program = """
from hipfind.torch.dispatch import building, native
building.cached = dict
hipfind.torch.enable()
loaded = [bool(native.library)]
for length in range(3, 9):
    assert torch.conv1d(torch.ones(2, 4, length), torch.ones(8, 4, 3)).unique().tolist() == [12]
    hipfind.torch.wait()
print(*loaded, bool(native.library), sum(row.calls for row in hipfind.torch.report().rows))
"""
    assert run_program(program) == "False True 6\n"


def test_without_a_cpp_compiler_the_job_runs_and_the_report_says_so(monkeypatch, tmp_path):
    monkeypatch.setenv("HIPFIND_DEVICE", "cpu")
    monkeypatch.setenv("CXX", "g++ 'unbalanced")
    monkeypatch.setenv("HIPFIND_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("HIPFIND_DB")
    monkeypatch.delenv("HOME", raising=False)
    program = (
        "hipfind.torch.enable(); x = torch.ones(1, 1, 3, 3); y = torch.conv2d(x, x); hipfind.torch.wait();"
        "print(y.item(), hipfind.torch.report())"
    )
    printed = run_program(program)
    assert printed.startswith("9.0")
    assert "no C++ compiler" in printed
