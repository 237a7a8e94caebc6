"""The back end's choice of layouts, beside a vendor that takes channels last and beside one that copies it."""

from collections import Counter

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch._inductor import metrics  # noqa: E402

import hipfind.torch  # noqa: E402
from hipfind.solvers.parse import parse_problem  # noqa: E402
from hipfind.torch.compiled import rewriting  # noqa: E402
from support.compiling import closed_port, compiled  # noqa: E402
from support.rocm_torch import rocm_torch  # noqa: E402
from support.torch_models import Residual, assert_same, image, kinds, ran, step  # noqa: E402

pytestmark = pytest.mark.usefixtures("unmeasured", "no_compiled_graphs")


@pytest.fixture(autouse=True)
def no_cached_graphs():
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield


@pytest.fixture
def miopen():
    with rocm_torch() as stand_in:
        yield stand_in


def convolutions(count):
    return nn.Sequential(*(nn.Conv2d(8, 8, 3, padding=1, bias=False) for _ in range(count))).bfloat16()


def run(model, x, compile_model):
    """The result, and how many kernels Inductor wrote. These models need them only for copies."""
    metrics.reset()
    return step(model, x, compile_model), metrics.generated_kernel_count


def decline(monkeypatch, places):
    """The vendor wins the graph's convolutions at these places."""
    choose = rewriting.offers_to_take

    def with_losses(graph, offers, take):
        return choose(graph, offers, lambda made: take([it for at, it in enumerate(made) if at not in places]))

    monkeypatch.setattr(rewriting, "offers_to_take", with_losses)


@pytest.mark.filterwarnings("ignore:hipfind cannot use the service")
def test_layers_that_miopen_runs_for_lack_of_a_kernel_get_no_copies(miopen, monkeypatch):
    monkeypatch.setenv("HIPFIND_URL", f"http://127.0.0.1:{closed_port()}")
    monkeypatch.delenv("HIPFIND_MODE")
    monkeypatch.delenv("HIPFIND_BASELINE")
    model, x = convolutions(3), image(2, 8, 6, 10).bfloat16()
    expected, inductors_kernels = run(model, x, torch.compile)
    miopen.convolutions = 0
    got, kernels = run(model, x, compiled)
    assert_same(got, expected, 3e-2)
    assert (kernels, miopen.layout_copies) == (inductors_kernels, 0)
    assert miopen.convolutions == 9  # each gradient is a call of its own


@pytest.mark.parametrize(
    ("suggest_nhwc", "declined", "layouts"),
    [
        ("0", {1, 3}, {"NCHW": 3}),
        ("0", {3}, {"NHWC": 3, "NCHW": 1}),
        ("1", {1, 3}, {"NHWC": 3}),
    ],
)
@torch.no_grad()
def test_channels_last_is_kept_where_it_repays_the_copies(miopen, monkeypatch, suggest_nhwc, declined, layouts):
    monkeypatch.setenv("PYTORCH_MIOPEN_SUGGEST_NHWC", suggest_nhwc)
    decline(monkeypatch, declined)
    model, x = convolutions(5), image(2, 8, 6, 10).bfloat16()
    assert_same(compiled(model)(x), model(x), 3e-2)
    assert calls_by_layout() == layouts
    assert miopen.layout_copies == 0


@torch.no_grad()
def test_beside_a_vendor_that_takes_channels_last_the_whole_graph_keeps_it(monkeypatch):
    decline(monkeypatch, {1, 3})
    model, x = convolutions(5), image(2, 8, 6, 10).bfloat16()
    assert_same(compiled(model)(x), model(x), 3e-2)
    assert calls_by_layout() == {"NHWC": 3}


def test_the_vendor_is_left_with_one_gradient_of_a_layer(miopen, monkeypatch):
    decline(monkeypatch, {3})
    model, x = convolutions(2), image(2, 8, 6, 10).bfloat16()
    got = step(model, x, compiled)
    assert (miopen.convolutions, miopen.layout_copies) == (1, 0)
    assert_same(got, step(model, x), 3e-2)
    assert sum(calls_by_layout().values()) == 5


def test_miopens_batchnorms_are_fused_like_pytorchs_own(miopen):
    model, x = Residual(), image()
    expected = step(model, x)
    assert miopen.batch_norms == 4
    assert_same(step(model, x, compiled), expected)
    assert {("batchnorm", "training"), ("batchnorm", "backward")} <= kinds()
    assert {each.activation for each in ran() if each.direction == "training"} == {"relu"}


def calls_by_layout():
    calls = Counter()
    for row in hipfind.torch.report().rows:
        if row.ran != "pytorch":
            calls[parse_problem(row.network_config).x.layout] += row.calls
    return +calls
