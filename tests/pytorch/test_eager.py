"""Unchanged PyTorch code gives the same results on hipfind's kernels."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import hipfind.torch  # noqa: E402
from hipfind.kernels.errors import HipfindError  # noqa: E402
from hipfind.solvers.spelling.workload import read_workload  # noqa: E402
from support.torch_models import Decoder, Residual, assert_same, image, kinds, ran, step  # noqa: E402

pytestmark = pytest.mark.usefixtures("unmeasured")


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_training_step_matches_in_values_and_strides(layout):
    model = nn.Sequential(Residual(), nn.GroupNorm(2, 8), nn.AvgPool2d(2)).to(memory_format=layout)
    x = image().to(memory_format=layout)
    expected = step(model, x)
    with hipfind.torch.enable():
        assert_same(step(model, x), expected)
    assert all(row.ran != "pytorch" for row in hipfind.torch.report().rows)
    assert len(kinds()) == 9


@pytest.mark.parametrize(
    ("layer", "lengths"),
    [
        (lambda: nn.Conv1d(4, 6, 5, dilation=2, padding=3), (2, 4, 17)),
        (lambda: nn.ConvTranspose1d(4, 6, 4, stride=2, output_padding=1), (2, 4, 7)),
        (lambda: nn.Conv3d(4, 6, (1, 2, 3), groups=2), (2, 4, 3, 5, 7)),
        (lambda: nn.InstanceNorm2d(4), (2, 4, 6, 10)),
        (lambda: nn.GroupNorm(2, 4, affine=False), (2, 4, 6, 10)),
        (lambda: nn.BatchNorm1d(4, momentum=None), (9, 4)),
    ],
)
def test_other_layers_match(layer, lengths):
    model, x = layer(), image(*lengths)
    expected = step(model, x)
    with hipfind.torch.enable():
        assert_same(step(model, x), expected)
    assert len(kinds()) >= 2


def test_autocast_inference_mode_and_checkpointing_reach_the_kernels():
    model, x = Decoder(), image()

    def results():
        with torch.autocast(x.device.type, torch.bfloat16), torch.inference_mode():
            narrow = model(x)
        return narrow, step(model, x, lambda model: lambda x: checkpoint(model, x, use_reentrant=False))

    expected = results()
    with hipfind.torch.enable():
        narrow, gradients = results()
    assert_same(narrow, expected[0], 3e-2)
    assert_same(gradients, expected[1])
    assert {problem.dtype for problem in ran() if problem.operation == "conv"} == {"bf16", "fp32"}


def test_double_backward_and_an_expanded_gradient_match():
    model, x = Decoder(), image().requires_grad_()

    def penalty():
        (first,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), model.first.weight)

    expected = penalty()
    with hipfind.torch.enable():
        assert_same(penalty(), expected, 1e-3)


def test_training_follows_pytorchs_losses():
    def losses(model):
        optimiser, seen = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), []
        for _ in range(8):
            optimiser.zero_grad()
            seen.append((model(x) - 1).square().mean())
            seen[-1].backward()
            optimiser.step()
        return torch.stack(seen).detach()

    model, x = Residual(), image()
    expected = losses(copy.deepcopy(model))
    with hipfind.torch.enable():
        assert_same(losses(model), expected, 1e-3)
    assert expected[-1] < expected[0] / 2


def test_only_large_reductions_are_taken():
    large, small = image(64, 2**14), image(8, 8)
    expected = large.mean(1), small.mean(1)
    with hipfind.torch.enable():
        assert_same((large.mean(1), small.mean(1)), expected)
    assert [problem.x.lengths for problem in ran()] == [(64, 2**14)]


@pytest.mark.parametrize(
    ("x", "reason"),
    [(lambda: image().double(), "fp64 is unsupported"), (lambda: image(0, 4, 6, 10), "empty")],
)
def test_pytorch_runs_what_hipfind_cannot_and_the_report_says_why(x, reason):
    x = x()
    layer = nn.Conv2d(4, 8, 3).to(x.dtype)
    expected = layer(x)
    with hipfind.torch.enable():
        assert_same(layer(x), expected)
    (row,) = hipfind.torch.report().rows
    assert (row.ran, row.calls) == ("pytorch", 1)
    assert reason in row.reason


def test_a_misaligned_view_gives_the_right_result():
    layer, x = nn.BatchNorm2d(4).eval(), image(1 + 2 * 4 * 64 * 64)[1:].view(2, 4, 64, 64)
    expected = layer(x)
    with hipfind.torch.enable():
        assert_same([layer(x), layer(x.clone())], [expected, expected])


def test_a_mistake_in_a_call_raises_pytorchs_own_error():
    with hipfind.torch.enable():
        with pytest.raises(RuntimeError, match="expected bias to be 1-dimensional with 8 elements"):
            torch.conv2d(image(), image(8, 4, 3, 3), image(7))
        with pytest.raises(RuntimeError, match="pad should be at most half"):
            torch.max_pool2d(image().requires_grad_(), 3, 1, 2)


def test_leaving_a_block_puts_back_what_held_before():
    layer, x = nn.Conv2d(4, 8, 3), image()
    with hipfind.torch.enable():
        with hipfind.torch.enable(baseline=False):
            layer(x)
        layer(x)
    layer(x)
    assert [row.calls for row in hipfind.torch.report().rows] == [2]


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="a forked process cannot use a GPU")
def test_a_forked_data_loader_can_convolve():
    class Blurred(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return torch.conv2d(torch.full((1, 4, 6, 10), float(index)), torch.ones(8, 4, 3, 3))

    with hipfind.torch.enable():
        expected = Blurred()[1]
        loader = torch.utils.data.DataLoader(Blurred(), None, num_workers=1, multiprocessing_context="fork", timeout=60)
        assert_same(list(loader)[1], expected)


@pytest.mark.parametrize("earlier_calls", [0, 3], ids=["at its first call", "once the dispatcher has it"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_tracers_see_pytorchs_own_operators(earlier_calls):
    from torch.fx.experimental.proxy_tensor import make_fx

    model, x = Residual().eval(), image()

    def graphs():
        scripted = torch.jit.trace(model, x)
        return [node.kind() for node in scripted.inlined_graph.nodes()], make_fx(model)(x).code, scripted(x + 1)

    expected = graphs()
    with hipfind.torch.enable():
        for _ in range(earlier_calls):
            model(x)
        got = graphs()
    assert got[:2] == expected[:2]
    assert_same(got[2], expected[2])


def test_threads_may_each_wrap_their_requests():
    layer, x = nn.Conv2d(4, 8, 3).requires_grad_(False), image()
    expected = layer(x)

    def request(_):
        with hipfind.torch.enable():
            return layer(x)

    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(request, range(200))), [expected] * 200)
    layer(x)
    (row,) = hipfind.torch.report().rows
    assert (row.calls, row.ran != "pytorch") == (200, True)


def test_compare_times_and_checks_both_sides():
    layer, x = nn.Sequential(nn.Conv2d(4, 8, 3), nn.Dropout()), image()
    compared = hipfind.torch.compare(layer, x)
    assert 0 < compared.error < 1e-5
    assert f"{compared.pytorch_time_us / compared.time_us:.2f}x" in str(compared)
    calls = hipfind.torch.report().rows[0].calls
    layer(x)
    assert hipfind.torch.report().rows[0].calls == calls


def test_the_report_is_a_workload(tmp_path):
    with hipfind.torch.enable():
        for _ in range(3):
            nn.Conv2d(4, 8, 3)(image())
    (report := hipfind.torch.report()).save(tmp_path / "job.jsonl")
    (entry,) = read_workload((tmp_path / "job.jsonl").read_text()).entries
    assert (entry.problem.network_config, entry.calls) == (report.rows[0].network_config, 3)
    assert "conv 3x3 +bias 2x4x6x10 to 8 fp32" in str(report)


def test_bad_settings_and_an_old_pytorch_are_named(monkeypatch):
    with pytest.raises(HipfindError, match="hybrid or fast"):
        hipfind.torch.enable(mode="quick")
    monkeypatch.setattr(torch, "__version__", "2.9.1+rocm6.4")
    with pytest.raises(HipfindError, match=r"needs PyTorch 2\.11 or later, and this is 2\.9\.1"):
        hipfind.torch.enable()
