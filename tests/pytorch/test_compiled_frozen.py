"""The rewrites that need constant weights: merged shortcuts, merged Linear layers, and smaller upsamplings."""

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch._inductor import aoti_load_package  # noqa: E402
from torch.nn import functional  # noqa: E402

import hipfind.torch  # noqa: E402
from hipfind.client.record import record_fused_workload  # noqa: E402
from hipfind.solvers.parse import parse_problem  # noqa: E402
from hipfind.torch.compiled import rewriting, shortcuts  # noqa: E402
from hipfind.torch.compiled.nodes import name_of, value  # noqa: E402
from support.compiling import compiled  # noqa: E402
from support.tools import thorough  # noqa: E402
from support.torch_models import assert_same, image, ran  # noqa: E402

pytestmark = [pytest.mark.usefixtures("unmeasured", "no_compiled_graphs"), pytest.mark.filterwarnings("error:hipfind")]


@pytest.fixture(autouse=True)
def freezing(monkeypatch):
    monkeypatch.setattr(shortcuts, "LEAST_SHORTCUT_BYTES", 0)
    with torch._inductor.config.patch({"freezing": True, "fx_graph_cache": False}), torch.no_grad():
        yield


class Block(nn.Module):
    """The end of a bottleneck. `join` takes the block, its branch before the last convolution, and its input."""

    def __init__(self, stride=1, join=lambda m, y, x: m.norm(m.last(y)) + m.bare(m.shortcut(x)), width=16):
        super().__init__()
        self.join, self.middle = join, nn.Conv2d(4, 8, 3, stride, 1)
        self.last, self.shortcut = nn.Conv2d(8, width, 1), nn.Conv2d(4, width, 1, stride, bias=False)
        self.norm, self.bare = nn.BatchNorm2d(width, 0.1), nn.BatchNorm2d(width, affine=False)
        for vector in (*self.norm.parameters(), *list(self.norm.buffers())[:2], *list(self.bare.buffers())[:2]):
            nn.init.uniform_(vector, 0.5, 1.5)
        self.eval()

    def forward(self, x):
        return self.join(self, self.middle(x).relu(), x).relu()


def weights_of(problems):
    return sorted(each.w.lengths for each in problems)


def recorded(model, x):
    return weights_of(map(parse_problem, record_fused_workload(model, x).splitlines()))


@pytest.mark.parametrize(
    ("block", "layout"),
    [
        ({"stride": 2}, torch.channels_last),
        ({"join": lambda m, y, x: m.shortcut(x) + m.last(y)}, torch.contiguous_format),
    ],
)
def test_a_projection_and_its_branchs_last_layer_are_one_product(block, layout):
    model, x = Block(**block).to(memory_format=layout), image(2, 4, 7, 10).contiguous(memory_format=layout)
    workload = recorded(model, x)
    assert_same(compiled(model)(x), model(x))
    assert weights_of(ran()) == workload == [(8, 4, 3, 3), (16, 12, 1, 1)]
    assert recorded(model.to("meta"), x.to("meta")) == workload


@pytest.mark.parametrize(
    "block",
    [
        {"width": 8},  # the concatenation could cost more than it saves
        {"join": lambda m, y, x: m.last(y).relu() + m.shortcut(x)},
        {"join": lambda m, y, x: torch.add(m.last(y), m.shortcut(x), alpha=2)},
        {"join": lambda m, y, x: (m.last(y) + (z := m.shortcut(x))) * z},
        {"join": lambda m, y, x: m.last(y) + m.shortcut(x[:1])},
        {"join": lambda m, y, x: m.last(y) + torch.conv2d(x, m.shortcut.weight * x.amax())},
    ],
)
def test_a_near_miss_stays_two_products(block):
    assert len(recorded(Block(**block), image())) == 3


def test_without_freezing_nothing_is_merged():
    with torch._inductor.config.patch(freezing=False):
        assert len(recorded(Block(), image())) == 3


def test_constant_weights_repay_the_folding_of_a_smaller_upsampling():
    model, x = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(16, 16, 3, padding=1)), image(1, 16, 16, 16)
    assert recorded(model, x) == [(16, 16, 4, 4)]
    assert recorded(model, x[:, :, :8]) == [(16, 16, 3, 3)]


class Conditioned(nn.Module):
    """Four layers read the activated embedding. Of the others, one reads another activation, and one is an output."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, width) for width in (8, 4, 8, 16, 20, 24))

    def forward(self, embedding):
        slopes = (0.1, 0.1, 0.1, 0.1, 0.2, 0.1)
        *shifts, last = (it(functional.leaky_relu(embedding, at)) for it, at in zip(self.layers, slopes, strict=True))
        return [shift.view(-1).sin() for shift in shifts], last


def test_linear_layers_that_read_the_same_few_rows_are_one_product(monkeypatch):
    widths, prepare = [], rewriting.prepare

    def watched(graph, context):
        prepare(graph, context)
        widths.extend(value(node).shape[1] for node in graph.nodes if name_of(node) == "addmm")

    monkeypatch.setattr(rewriting, "prepare", watched)
    model, x = Conditioned(), image(3, 8)
    assert_same(compiled(model)(x), model(x))
    assert sorted(widths) == [20, 24, 8 + 4 + 8 + 16]


@thorough
def test_an_export_stores_the_merged_weights(tmp_path):
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.conditioned = Block(2), Conditioned()

        def forward(self, x, embedding):
            return self.block(x), self.conditioned(embedding)

    model, given = Both(), (image(), image(3, 8))
    torch.set_default_device(None)  # PyTorch's exporter has tensors of its own on the cpu
    with torch._inductor.config.patch(freezing=False):
        path = hipfind.torch.export(torch.export.export(model, given), tmp_path / "model.pt2")
    assert_same(aoti_load_package(path)(*given), model(*given))
    assert (16, 12, 1, 1) in weights_of(parse_problem(row.network_config) for row in hipfind.torch.report().rows)
