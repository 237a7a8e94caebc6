"""Concatenations whose parts are written into one buffer, and the poolings that run between such layers."""

import math
from collections import Counter
from functools import partial

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch._inductor import metrics  # noqa: E402
from torch.nn import functional  # noqa: E402

import hipfind.torch  # noqa: E402
from hipfind.client.record import record_fused_workload  # noqa: E402
from hipfind.solvers.parse import parse_problem  # noqa: E402
from hipfind.torch.compiled import joining, sequences  # noqa: E402
from hipfind.torch.dispatch import tally  # noqa: E402
from support.compiling import compiled  # noqa: E402
from support.tools import thorough  # noqa: E402
from support.torch_models import CrossStage, Inception, assert_same, halves, image, ran, rows  # noqa: E402

pytestmark = [pytest.mark.usefixtures("unmeasured", "no_compiled_graphs"), pytest.mark.filterwarnings("error:hipfind")]


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture
def joined(monkeypatch):
    """The operators in the sequences that are made."""
    made = Counter()

    def as_text(described, outputs):
        made.update(call.operator.partition("::")[2] for call in described)
        return sequences.as_text(described, outputs)

    monkeypatch.setattr(joining, "as_text", as_text)
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield made


class Calling(nn.Module):
    def __init__(self, function, *channels):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(nn.Conv2d(each, 8, 3, padding=1) for each in channels)

    def forward(self, x):
        return self.function(x, *self.layers)


def check(model, x, tolerance=1e-4, **options):
    """The later calls are native. What ran is what the recorder gives."""
    workload, fast = record_fused_workload(model, x), compiled(model, **options)
    for _ in range(3):
        assert_same(fast(x := x + 1), model(x), tolerance)
    recorded = Counter(parse_problem(line).network_config for line in workload.splitlines() * 3)
    assert recorded == Counter({row.network_config: row.calls for row in rows() if row.ran != "pytorch" and row.calls})


def test_the_branches_of_a_block_write_in_place_and_inductor_has_nothing_to_do(joined):
    metrics.reset()
    check(Inception(), image(1, 8, 5, 6))
    assert (joined["conv_into"], joined["pool_into"], metrics.generated_kernel_count) == (2, 1, 0)


def dense_block(x, *layers):
    features = [x.cos()]
    for layer in layers:
        features.append(layer(torch.cat(features, 1)))
    return torch.cat(features, 1)


def nested_dense_block(x, *layers):
    for layer in layers:
        x = torch.cat([x, layer(x)], 1)
    return x


@pytest.mark.parametrize("block", [dense_block, pytest.param(nested_dense_block, marks=thorough)])
def test_growing_concatenations_share_a_buffer(block, joined):
    metrics.reset()
    check(Calling(block, 8, 16, 24), image(1, 8, 5, 6))
    assert (joined["conv_into"], joined["cat"]) == (3, 0)
    assert metrics.generated_kernel_count <= 2  # for the first part alone


@pytest.mark.parametrize("model", [Inception, pytest.param(partial(Calling, dense_block, 8, 16, 24), marks=thorough)])
def test_a_batch_is_right_channels_last(model, joined):
    check(model().bfloat16(), image(2, 8, 5, 6).bfloat16(), 3e-2)
    assert {it.x.layout for it in ran()} == {"NHWC"}
    assert joined["conv_into"] + joined["pool_into"] == 3


@pytest.mark.parametrize(
    "cut",
    [
        halves,
        pytest.param(lambda y: y.split([8, 8], -3), marks=thorough),
        pytest.param(lambda y: (y[:, :8], y[:, -8:]), marks=thorough),
    ],
)
def test_pieces_of_a_part_are_read_and_added_where_they_lie(cut, joined):
    model = CrossStage(cut).bfloat16().to(memory_format=torch.channels_last)
    metrics.reset()
    check(model, image(2, 8, 5, 6).bfloat16().to(memory_format=torch.channels_last), 3e-2)
    assert (joined["conv_into"], joined["conv"], metrics.generated_kernel_count) == (3, 1, 0)


@pytest.mark.parametrize(
    ("cut", "ending"),
    [
        (lambda y: halves(y)[::-1], lambda joined, parts: joined),
        (halves, lambda joined, parts: (joined, parts[2])),
        *(
            pytest.param(*each, marks=thorough)
            for each in [
                (halves, lambda joined, parts: (joined, parts[1])),
                (halves, lambda joined, parts: (joined + parts[1], parts[3].sin())),
                (lambda y: (y[:, :8], y[:, 4:12]), lambda joined, parts: joined),
                (lambda y: (y[:, ::2], y[:, 1::2]), lambda joined, parts: joined),
                (lambda y: (y[:, :4], y[:, 4:8], y[:, 8:]), lambda joined, parts: joined),
            ]
        ),
    ],
)
def test_pieces_that_are_out_of_order_or_have_other_readers_are_right(cut, ending):
    check(CrossStage(cut, ending).bfloat16(), image(2, 8, 5, 6).bfloat16(), 3e-2)


@thorough
def test_measured_layers_are_found_with_their_slices_and_are_stored(monkeypatch, tmp_path):
    monkeypatch.setenv("HIPFIND_MODE", "hybrid")
    monkeypatch.setenv("HIPFIND_DB", str(tmp_path / "perf.db"))
    model = Calling(lambda x, first, second: torch.cat([first(x), second(x)], 1), 8, 8).bfloat16()
    for _ in range(2):
        check(model, image(2, 8, 5, 6).bfloat16(), 3e-2)
        assert [(row.reason, row.calls) for row in rows()] == [("measured", 6)]
        hipfind.torch.disable(), tally.forget(), torch._dynamo.reset()
        monkeypatch.setenv("HIPFIND_MODE", "fast")


def entangled(x, first, second, third):
    """Its parts have other readers, come twice, are outputs, and are changed after they have been joined."""
    a, b = first(x), second(x).relu()
    prefix, whole, twin = torch.cat([a, b], 1), torch.cat([a, b, x, a], 1), torch.cat([a, b, x, a], 1)
    c = third(prefix)
    frames = torch.cat([c, a.sin()], 0)
    b += 1
    return prefix, whole, twin, b, c[:, 2:4], frames, a.clone(), whole.flatten()[::3] * 2


def test_no_output_shares_memory_with_another_and_a_cached_graph_is_right():
    model, x = Calling(entangled, 8, 8, 16), image(1, 8, 5, 6)
    check(model, x)
    torch._dynamo.reset()
    hits = torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"]
    outputs = compiled(model)(x)
    assert torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"] == hits + 1
    assert_same(outputs, model(x))
    assert len({each.untyped_storage().data_ptr() for each in outputs}) == len(outputs)
    assert [each.storage_offset() for each in outputs] == [each.storage_offset() for each in model(x)]


def test_a_layer_that_falls_back_writes_its_slice_too(monkeypatch):
    monkeypatch.setattr("hipfind.torch.dispatch.route.Route.choose", lambda *_: None)
    monkeypatch.setattr("hipfind.torch.dispatch.route.Route.table", lambda _: None)
    model, x = Inception(), image(1, 8, 5, 6)
    assert_same(compiled(model)(x), model(x))
    assert not ran()


@thorough
def test_a_sequence_that_writes_is_parted_where_it_has_too_many_results(joined):
    def function(x, layer):
        return torch.cat([layer(x), layer(x).relu()], 1), *(layer(x) for _ in range(sequences.MOST_RESULTS + 2))

    check(Calling(function, 8), image(1, 8, 5, 6))
    assert joined["conv_into"] == 2


POOLINGS = {
    lambda y: functional.max_pool2d(y, 3, 2, ceil_mode=True): "max",
    lambda y: functional.max_pool2d(y, (2, 3), (1, 2), 1): "max",
    lambda y: functional.avg_pool2d(y, 2): "avg_in",
    lambda y: functional.max_pool2d(y, 2).sin(): None,  # Inductor makes one kernel of both
    lambda y: functional.max_pool2d(y, 2, dilation=2): None,
    lambda y: functional.max_pool2d(y, 2, return_indices=True): None,
}


@pytest.mark.filterwarnings("ignore:the workload leaves out")
def test_a_pooling_is_ours_where_it_would_be_a_kernel_of_its_own():
    model, x = Calling(lambda x: [pooling(x) for pooling in POOLINGS]), image(2, 8, 6, 8)
    check(model, x)
    assert sorted(each.mode for each in ran()) == sorted(filter(None, POOLINGS.values()))
    x[0, 1, 2, 3], x[1, 0, :3, :3], x[1, 2, 5, 7] = math.nan, -math.inf, math.inf
    torch.testing.assert_close(compiled(model)(x)[:3], model(x)[:3], equal_nan=True)
