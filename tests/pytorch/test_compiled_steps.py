"""The table of patterns: which steps each spelling gives, and that they compute what PyTorch does."""

from collections import Counter
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch._inductor import metrics  # noqa: E402
from torch.nn import functional  # noqa: E402

from hipfind.client.record import Recorder, record_fused_workload  # noqa: E402
from hipfind.solvers.parse import parse_problem  # noqa: E402
from hipfind.torch.compiled import fusions, ops, rewriting, rivalry  # noqa: E402
from hipfind.torch.compiled.offers import part_of  # noqa: E402
from hipfind.torch.dispatch.route import Route  # noqa: E402
from hipfind.torch.operations.flags import Flags  # noqa: E402
from hipfind.torch.settings import TorchSettings  # noqa: E402
from hipfind.torch.tuning.messages import StoredBaseline  # noqa: E402
from support.compiling import compiled  # noqa: E402
from support.step_spellings import SPELLINGS, Parts  # noqa: E402
from support.tools import thorough  # noqa: E402
from support.torch_models import Decoder, Residual, assert_same, image, ran, rows, step  # noqa: E402

pytestmark = [pytest.mark.usefixtures("unmeasured", "no_compiled_graphs"), pytest.mark.filterwarnings("error:hipfind")]


@pytest.fixture(autouse=True)
def statistics_at_any_size(monkeypatch):
    monkeypatch.setattr(fusions, "LEAST_STATISTICS_BYTES", 0)
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield


@pytest.fixture
def fallback(monkeypatch):
    """Every operation runs PyTorch's operators, and no kernel is compiled."""
    monkeypatch.setattr("hipfind.torch.dispatch.calls.run", lambda _, __, pytorch, arguments: pytorch(*arguments))
    monkeypatch.setattr("hipfind.torch.dispatch.route.Route.table", lambda _: None)
    monkeypatch.setattr(rewriting.FusingPass, "take", lambda _, offers: rewriting.Taken({it.call for it in offers}, ()))


def steps_in(workload):
    products = (it for it in map(parse_problem, workload.splitlines()) if it.operation in ("conv", "linear"))
    names = (
        [*(it.spelling[0] for it in each.loads), ">", *(it.spelling[0] for it in each.stores)] for each in products
    )
    return list(map(" ".join, names))


def channels_last(*lengths):
    return image(*lengths).contiguous(memory_format=torch.channels_last)


def assert_ran(workload, passes=1):
    recorded = Counter(parse_problem(line).network_config for line in workload.splitlines() * passes)
    assert recorded == Counter({row.network_config: row.calls for row in rows() if row.ran != "pytorch" and row.calls})


@torch.no_grad()
def test_each_spelling_gives_its_steps_and_falls_back_to_pytorchs_values(fallback):
    model, x = Parts(SPELLINGS), channels_last(2, 8, 4, 6)
    with torch.inference_mode(), Recorder(fused=True) as recorder:
        model(x)
    expected = [each for steps in SPELLINGS.values() for each in steps]
    assert steps_in(record_fused_workload(model, x)) == steps_in(recorder.workload) == expected
    assert_same(compiled(model)(x), model(x))


@torch.no_grad()
@pytest.mark.parametrize(
    ("count", "dtype", "frozen"),
    [
        (3, torch.float32, False),
        pytest.param(15, torch.bfloat16, False, marks=thorough),
        pytest.param(15, torch.float32, True, marks=thorough),
    ],
)
def test_the_kernels_give_pytorchs_values_from_python_and_natively(count, dtype, frozen):
    model, x = Parts(list(SPELLINGS)[:count]).to(dtype), channels_last(2, 8, 4, 6).to(dtype)
    with torch._inductor.config.patch(freezing=frozen):
        workload, fast = record_fused_workload(model, x), compiled(model)
        for _ in range(3):
            assert_same(fast(x := -x), model(x), 1e-4 if dtype == torch.float32 else 4e-2)
    assert_ran(workload, passes=3)
    assert any("batchnorm" in each for each in steps_in(workload)) != frozen


def test_in_training_a_norm_gets_its_statistics_and_gradients_are_added_in_the_kernel(fallback):
    model, x = nn.Sequential(Residual(), nn.Conv2d(8, 4, 1), Decoder()), image()
    assert_same(step(model, x, compiled), step(model, x))
    steps = Counter(steps_in(record_fused_workload(model, x.requires_grad_())))
    assert (steps["> statistics"], steps["> bias statistics"]) == (1, 2)

    model = Parts([lambda m, x: m.conv(y := m.conv(x)) + y])
    assert steps_in(record_fused_workload(model, image(2, 8, 4, 6))).count("> residual") == 2  # forward and backward


@thorough
def test_a_training_step_runs_those_steps():
    class Skipping(Residual):
        def forward(self, x):
            y = self.stem[0](x)
            return self.body(y) + y

    model, x = Skipping(), image()
    workload = record_fused_workload(model, x.clone().requires_grad_())
    assert_same(step(model, x, compiled), step(model, x))
    assert_ran(workload)
    assert {(it.direction, step.name) for it in ran() if it.operation == "conv" for step in it.stores} == {
        ("forward", "bias"),
        ("forward", "statistics"),
        ("backward_data", "residual"),
    }


@pytest.mark.parametrize(
    ("stores", "solver", "loses"),
    [
        ("statistics", "conv_boxes", False),
        ("statistics", "conv_boxes_then_epilogue", True),
        ("statistics.per=image", "conv_boxes_then_epilogue", False),
        ("max_pool.window=2x2.strides=2x2.pads=0x0", "conv_boxes_then_epilogue", True),
    ],
)
def test_a_step_that_the_winner_leaves_to_another_launch_goes_back_to_its_own_layer(stores, solver, loses):
    """The times are made up, and ours is well below the vendor's."""
    x, w = torch.empty(2, 8, 4, 6), torch.empty(8, 8, 1, 1)
    given = [x, w, [], [], f";{stores}", [1], [0], [1], False, [0], 1, False, False, False, "session"]
    part = part_of(ops.conv_with_statistics, given, torch.device("cuda"))
    route = Route(0, part, Flags.now().terms(TorchSettings.read(baseline=True), part), is_compiled=True)
    size = route.size(part.sizes)
    size.winner = SimpleNamespace(time_us=50, time_at=lambda _: 50, solver=solver)
    size.baseline = StoredBaseline(140, 100, "")
    assert bool(rivalry.loss_us(route, part.sizes)) == loses


def test_a_bias_is_free_for_inductor_only_where_it_has_a_kernel_to_add_it_to():
    """The times are made up: ours is 1 us slower than the vendor's bare convolution."""
    x, w = torch.empty(2, 8, 4, 6), torch.empty(8, 8, 1, 1)
    given = [x, w, [torch.empty(8)], [], ";bias", [1], [0], [1], False, [0], 1, False, False, False, "session"]
    part = part_of(ops.conv, given, torch.device("cuda"))
    route = Route(0, part, Flags.now().terms(TorchSettings.read(baseline=True), part), is_compiled=True)
    size = route.size(part.sizes)
    size.winner = SimpleNamespace(time_us=101, time_at=lambda _: 101, solver="conv_igemm")
    size.baseline = StoredBaseline(140, 100, "")
    assert [rivalry.loss_us(route, part.sizes, feeds_a_layer) for feeds_a_layer in (False, True)] == [1, 0]


@torch.no_grad()
@pytest.mark.parametrize(
    ("loses", "kept"),
    [
        (lambda part: part.loads, ["> batchnorm relu", "> bias", ">"]),
        (lambda part: any(it.name == "batchnorm" for it in part.stores), ["batchnorm relu > bias", "silu >"]),
    ],
    ids=["a layer gives up its load steps", "the vendor's layer hands its steps to the next"],
)
def test_what_loses_is_given_up(loses, kept, fallback, monkeypatch):
    workload = []

    def take(_, offers):
        taken = [offer for offer in offers if not loses(offer.part())]
        workload[:] = [parse_problem(offer.part().to_json()).network_config for offer in taken]
        return rewriting.Taken({offer.call for offer in taken}, ())

    monkeypatch.setattr(rewriting.FusingPass, "take", take)
    model = Parts([lambda m, x: m.wide(m.norm(m.conv(x)).relu()), lambda m, x: m.conv(functional.silu(x))])
    x = image(2, 8, 4, 6)
    assert_same(compiled(model)(x), model(x))
    assert steps_in("\n".join(workload)) == kept


@torch.no_grad()
def test_a_group_norm_adds_a_shift_for_each_image_and_channel(monkeypatch):
    shifted = [
        lambda m, x: functional.silu(m.group(m.conv(x) + m.linear(x[:, :, 0, 0])[:, :, None, None])),
        lambda m, x: m.group(m.gate + x),
    ]
    others = [
        lambda m, x: m.group(x + m.scale),
        lambda m, x: m.group(torch.add(x, m.gate, alpha=2)),
        lambda m, x: m.group(y := x + m.gate) * y,
    ]
    model, x = Parts(shifted + others), image(2, 8, 4, 6)
    fast = compiled(model)
    with monkeypatch.context() as patch:
        patch.setattr("hipfind.torch.dispatch.calls.run", lambda _, __, pytorch, arguments: pytorch(*arguments))
        assert_same(fast(x), model(x))
    assert_same(fast(x), model(x))
    assert sum(row.calls for row in rows() if "shifted" in row.title) == len(shifted)
    with torch.enable_grad():
        assert "shifted" not in record_fused_workload(Parts(shifted), x)


@torch.no_grad()
def test_a_squeeze_and_excitation_leaves_inductor_nothing_to_do(monkeypatch):
    def excited(m, x):
        y = m.conv(x)
        return m.wide(y * m.conv(functional.adaptive_avg_pool2d(y, 1)).sigmoid())

    monkeypatch.setattr(fusions, "LEAST_STATISTICS_BYTES", 0)
    model, x = Parts([excited]).half(), image(2, 8, 4, 6).half()
    model, x = model.to(memory_format=torch.channels_last), x.contiguous(memory_format=torch.channels_last)
    metrics.reset()
    with torch._inductor.config.patch(fx_graph_cache=False):
        assert_same(compiled(model)(x), model(x), 5e-3)
    assert (len(ran()), metrics.generated_kernel_count) == (3, 0)
