"""Linear layers in compiled graphs: which are fused, what they compute, and when the vendor keeps them."""

from collections import Counter
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch._inductor import metrics  # noqa: E402
from torch.nn import functional  # noqa: E402

import hipfind.torch  # noqa: E402
from hipfind.client.record import Recorder, record_fused_workload, record_workload  # noqa: E402
from hipfind.engine import LocalClient  # noqa: E402
from hipfind.perfdb.db.peeking import Contents  # noqa: E402
from hipfind.solvers.parse import parse_problem  # noqa: E402
from hipfind.torch.compiled import linear_choice, rewriting, rivalry  # noqa: E402
from hipfind.torch.dispatch import router, tally  # noqa: E402
from hipfind.torch.dispatch.route import Route  # noqa: E402
from hipfind.torch.operations.flags import Flags  # noqa: E402
from hipfind.torch.operations.fused import FUSED_BINDINGS  # noqa: E402
from hipfind.torch.settings import TorchSettings  # noqa: E402
from hipfind.torch.tuning.messages import StoredBaseline  # noqa: E402
from support.compiling import compiled  # noqa: E402
from support.tools import thorough  # noqa: E402
from support.torch_models import Feedforward, assert_same, only_row, ran, rows, step  # noqa: E402

pytestmark = [pytest.mark.usefixtures("unmeasured", "no_compiled_graphs"), pytest.mark.filterwarnings("error:hipfind")]
linear = functional.linear

FUSED = {
    lambda x, w, b: functional.gelu(linear(x, w, b)): (True, False, "gelu"),
    lambda x, w, b: (x + linear(x, w)).relu(): (False, True, "relu"),
    lambda x, w, b: functional.silu(x @ w + b): (True, False, "silu"),
    lambda x, w, b: functional.layer_norm(linear(x, w, b) / 1.0 + x, [8]): (True, True, "none"),
    lambda x, w, b: linear(x.transpose(0, 1), w, b).sigmoid(): (True, False, "sigmoid"),
    lambda x, w, b: linear(x, w, b).view(10, 2, 4).relu(): (True, False, "relu"),
    lambda x, w, b: linear(x, w).relu() + b: (True, False, "relu"),
}
LEFT_ALONE = [
    linear,
    lambda x, w, b: functional.silu(linear(x, w)) * linear(x, w, b),  # the activation joins the product's kernel
    lambda x, w, b: linear(x, w) + 2 * x,  # the residual would have to be written first
    lambda x, w, b: linear(x, w, b) + x[:1],
    lambda x, w, b: linear(x, w) + x.float(),
    lambda x, w, b: (linear(x, w).view(10, 8, 1) + b).relu(),
    lambda x, w, b: torch.add(x, linear(x, w), alpha=2),
    lambda x, w, b: torch.addmm(b, x[0], w, beta=2).relu(),
    lambda x, w, b: linear(x[:, 0], w, b).relu(),  # the vendor reads such rows in place
    lambda x, w, b: (y := linear(x, w), y.relu()),
    lambda x, w, b: linear(x[:0], w, b).relu(),
]


class Calling(nn.Module):
    def __init__(self, functions):
        super().__init__()
        self.functions, self.w, self.b = list(functions), nn.Parameter(torch.randn(8, 8)), nn.Parameter(torch.randn(8))

    def forward(self, x):
        return [function(x, self.w, self.b) for function in self.functions]


def steps_in(workload):
    problems = map(parse_problem, workload.splitlines())
    return [(it.bias, it.residual, it.activation) for it in problems if it.operation == "linear"]


def recorded(workload):
    return Counter(parse_problem(line).network_config for line in workload.splitlines())


@torch.no_grad()
def test_a_layer_is_offered_only_with_steps_that_the_vendor_leaves_to_another_kernel():
    x = torch.randn(2, 5, 8).bfloat16()
    assert steps_in(record_fused_workload(Calling(FUSED).bfloat16(), x)) == list(FUSED.values())
    assert steps_in(record_fused_workload(Calling(LEFT_ALONE).bfloat16(), x)) == []


@torch.no_grad()
@thorough
@pytest.mark.parametrize("dynamic", [False, True])
def test_each_spelling_gives_pytorchs_values(dynamic):
    model, x = Calling([*FUSED, *LEFT_ALONE]).half(), torch.randn(2, 5, 8).half()
    assert_same(compiled(model, dynamic=dynamic)(x), model(x), 5e-3)
    assert sum(row.calls for row in rows() if row.title.startswith("linear")) == len(FUSED)


@torch.no_grad()
def test_a_block_runs_what_was_recorded_and_falls_back_to_the_same_values(monkeypatch):
    model, x = Feedforward().eval(), torch.randn(2, 5, 8)
    workload, fast = record_fused_workload(model, x), compiled(model)
    with torch.inference_mode(), Recorder(fused=True) as recorder:
        model(x)
    with monkeypatch.context() as patch:
        patch.setattr("hipfind.torch.dispatch.calls.run", lambda _, __, pytorch, arguments: pytorch(*arguments))
        assert_same(fast(x), model(x))
    assert_same(fast(x), model(x))
    assert steps_in(workload) == [(True, False, "gelu"), (True, True, "none")]
    assert recorded(workload) == recorded(recorder.workload) == Counter(it.network_config for it in ran())
    assert record_workload(model, x) == ""


@thorough
@pytest.mark.parametrize(("activation", "fused"), [(nn.ReLU(), {"relu", "none"}), (nn.GELU(), {"none"})])
def test_training_fuses_an_activation_whose_gradient_needs_only_its_result(activation, fused):
    model, x = Feedforward(activation).eval(), torch.randn(2, 5, 8)
    workload = record_fused_workload(model, x.clone().requires_grad_())
    assert_same(step(model, x, compiled), step(model, x))
    assert {it.activation for it in ran()} == fused
    assert recorded(workload) == Counter({row.network_config: row.calls for row in rows()})


@pytest.mark.parametrize(
    ("scale", "ours_us", "saves_a_kernel", "wins"),
    [
        (1, 120, True, True),
        (1, 127, True, False),  # a lead, but within the estimate's doubt
        (1, 120, False, False),
        (1, 100, False, True),
        (0.1, 10, True, True),
        (0.1, 10, False, False),  # the host's time decides
    ],
)
def test_a_win_is_over_the_vendors_product_and_only_the_passes_that_fusing_saves(scale, ours_us, saves_a_kernel, wins):
    """The times are made up: 100 us for the bare product, and 10 us to read or write its result, times `scale`."""
    x, w = torch.empty(10, 8), torch.empty(25, 8)
    given = [x, w, [torch.empty(10, 25)], [], ";residual", False, "session"]
    binding = FUSED_BINDINGS["linear"]
    (part,) = binding.read(given, binding.forms(given), True, False).parts
    route = Route(0, part, Flags.now().terms(TorchSettings.read(baseline=True), part), is_compiled=True)
    route.us_per_byte, size = scale / 100, route.size(part.sizes)
    size.winner = SimpleNamespace(time_us=ours_us, time_at=lambda _: ours_us)
    assert not rivalry.linear_wins(route, part.sizes, saves_a_kernel)
    size.baseline = StoredBaseline(140 * scale, 100 * scale, "")
    assert rivalry.linear_wins(route, part.sizes, saves_a_kernel) == wins


def as_a_new_process():
    hipfind.torch.disable()
    tally.forget()
    torch._dynamo.reset()


@torch.no_grad()
def test_with_nothing_stored_a_layer_is_left_to_inductor_and_costs_the_job_no_tuning(monkeypatch, tmp_path):
    monkeypatch.delenv("HIPFIND_MODE")
    monkeypatch.delenv("HIPFIND_BASELINE")
    monkeypatch.setenv("HIPFIND_DB", str(tmp_path / "perf.db"))
    model, x = nn.Sequential(nn.Linear(8, 16), nn.ReLU()), torch.randn(5, 8)
    assert_same(compiled(model)(x), model(x))
    assert (only_row().calls, only_row().reason) == (0, "not tuned yet")
    assert only_row().network_config in hipfind.torch.report().workload
    assert [want.is_ripe for _, route in tally.routes.values() for want in route.wants()] == [False]


@torch.no_grad()
def test_a_large_layer_is_taken_untuned_if_it_saves_a_kernel(monkeypatch, tmp_path):
    """The GELU has a kernel to itself, although the next layer is on offer. The residual joins the softmax."""
    monkeypatch.delenv("HIPFIND_MODE")
    monkeypatch.delenv("HIPFIND_BASELINE")
    monkeypatch.setenv("HIPFIND_DB", str(tmp_path / "perf.db"))
    monkeypatch.setattr(linear_choice, "LEAST_PROMISING_BYTES", 0)
    model = Calling([lambda x, w, b: (x + linear(functional.gelu(linear(x, w, b)), w, b)).softmax(-1)])
    x = torch.randn(2, 5, 8)
    assert_same(compiled(model)(x), model(x))
    assert {parse_problem(row.network_config).activation: row.calls for row in rows()} == {"gelu": 1, "none": 0}


@thorough
@torch.no_grad()
def test_the_vendor_keeps_a_layer_until_ours_is_known_to_win(monkeypatch, tmp_path):
    """No kernel on the cpu device beats PyTorch's, so the test says which is faster."""
    monkeypatch.delenv("HIPFIND_MODE")
    monkeypatch.delenv("HIPFIND_BASELINE")
    monkeypatch.setenv("HIPFIND_DB", str(tmp_path / "perf.db"))
    monkeypatch.setitem(router._LOOKUP_S, Contents.RESULTS, 120.0)  # a busy machine is slow to start the tuner
    monkeypatch.setattr(Route, "choose", lambda route, sizes: route.candidate(sizes))
    monkeypatch.setattr(rivalry, "inductor_us", lambda route, sizes: route.size(sizes).baseline and 1e9)
    model, x = nn.Sequential(nn.Linear(8, 16), nn.ReLU()), torch.randn(5, 8)
    assert_same(compiled(model)(x), model(x))
    assert (only_row().calls, only_row().reason) == (0, "not tuned yet")

    with LocalClient(tmp_path / "perf.db", "cpu") as client:  # outside any job, and with no baseline
        client.find(only_row().network_config, solvers=["linear_naive"])
    as_a_new_process()
    assert_same(compiled(model)(x), model(x))
    assert only_row().calls == 1, only_row()
    assert only_row().baseline_us > 0

    monkeypatch.setattr(rivalry, "inductor_us", lambda route, sizes: 1.01 * route.size(sizes).winner.time_us)
    as_a_new_process()
    rivalry.next_generation(TorchSettings.current())
    assert_same(compiled(model)(x), model(x))
    assert only_row().calls == 0
    assert "no clear lead" in only_row().reason


@thorough
@torch.no_grad()
def test_tuning_a_layer_outside_a_job_outdates_inductors_cached_graph(tmp_path):
    with hipfind.torch.enable(db=tmp_path / "perf.db"), LocalClient(tmp_path / "perf.db", "cpu") as client:
        settings = TorchSettings.current()
        before = rivalry.generation(settings)
        client.find("conv -n 1 -c 2 -H 3 -W 3 -k 2 -y 1 -x 1 -F 1", solvers=["conv_naive"])
        assert rivalry.generation(settings) == before
        client.find("linear-forward-x:5x8:fp32-w:16x8:fp32-y:5x16:fp32", solvers=["linear_naive"])
        assert rivalry.generation(settings) != before


@torch.no_grad()
@pytest.mark.parametrize(("inputs", "calls"), [(320, 1), (2048, 0)])
def test_a_large_layer_that_waits_for_memory_is_taken_untuned_although_it_saves_no_kernel(inputs, calls, monkeypatch):
    offered = []

    def take(_, offers):
        offered.extend(filter(linear_choice.is_promising, offers))
        return rewriting.Taken((), ())

    monkeypatch.setattr(rewriting.FusingPass, "take", take)
    monkeypatch.setattr(linear_choice, "LEAST_PROMISING_BYTES", 0)
    x, w, residual = (torch.randn(lengths).bfloat16() for lengths in ((2, inputs), (320, inputs), (2, 320)))
    with torch._inductor.config.patch(fx_graph_cache=False):
        compiled(lambda x, w, residual: (linear(x, w) + residual).softmax(-1))(x, w, residual)
    assert len(offered) == calls


class Tokens(nn.Module):
    """The end of a diffusion model's transformer, which makes an image of its tokens."""

    def __init__(self):
        super().__init__()
        self.first, self.linear, self.last = nn.Conv2d(8, 8, 1), nn.Linear(8, 8), nn.Conv2d(8, 8, 1)

    def forward(self, x):
        tokens = self.first(x).permute(0, 2, 3, 1).flatten(1, 2)
        tokens = self.linear(tokens) + tokens
        return self.last(tokens.view(2, 4, 6, 8).permute(0, 3, 1, 2).contiguous())


@torch.no_grad()
def test_a_copy_that_only_changes_the_layout_for_a_convolution_is_left_out(monkeypatch):
    saving, take = [], rewriting.FusingPass.take

    def watched(self, offers):
        saving.extend(offer.saves_a_kernel for offer in offers if offer.is_linear)
        return take(self, offers)

    monkeypatch.setattr(rewriting.FusingPass, "take", watched)
    model, x = Tokens().half(), torch.randn(2, 8, 4, 6).half()
    model, x = model.to(memory_format=torch.channels_last), x.contiguous(memory_format=torch.channels_last)
    metrics.reset()
    with torch._inductor.config.patch(fx_graph_cache=False):
        assert_same(compiled(model)(x), model(x), 5e-3)
    assert (saving, metrics.generated_kernel_count) == ([True], 0)
