"""torch.compile(backend="hipfind")."""

import copy

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

import hipfind.torch  # noqa: E402
from hipfind.solvers.parse import parse_problem  # noqa: E402
from hipfind.torch.compiled import rivalry  # noqa: E402
from hipfind.torch.dispatch import tally  # noqa: E402
from support.compiling import compiled  # noqa: E402
from support.torch_models import Decoder, Residual, assert_same, image, ran, step  # noqa: E402

pytestmark = pytest.mark.usefixtures("unmeasured", "no_compiled_graphs")


def steps_of(operation):
    problems = [each for each in ran() if each.operation == operation]
    return {(each.direction, getattr(each, "residual", False), each.activation) for each in problems}


@torch.no_grad()
def test_inference_fuses_whole_layers_and_sees_new_weights():
    model, x = Residual().eval(), image()
    fast = compiled(model)
    assert_same(fast(x), model(x))
    assert steps_of("conv") == {("forward", False, "relu"), ("forward", True, "relu")}
    assert all("batchnorm" in problem.network_config for problem in ran() if problem.operation == "conv")

    model.load_state_dict(Residual().state_dict())
    assert_same(fast(x), model(x))


def test_training_fuses_the_norms_and_updates_the_running_statistics():
    model, x = nn.Sequential(Residual(), nn.GroupNorm(2, 8), nn.SiLU()), image()
    assert_same(step(model, x, compiled), step(model, x))
    assert steps_of("batchnorm") >= {
        ("training", True, "relu"),
        ("training", False, "relu"),
        ("backward", False, "relu"),
    }
    assert steps_of("groupnorm") == {("forward", False, "silu"), ("backward", False, "silu")}
    assert steps_of("conv") == {
        ("forward", False, "none"),
        ("backward_data", False, "none"),
        ("backward_data", True, "none"),  # it adds the gradient of the shortcut
        ("backward_weights", False, "none"),
    }


def test_under_autocast_the_gradient_of_a_1x1_filter_has_its_parameters_strides():
    """DistributedDataParallel warns of any others."""

    class Mixed(nn.Sequential):
        def forward(self, x):
            with torch.autocast(x.device.type, torch.bfloat16):
                return super().forward(x)

    model, x = Mixed(nn.Conv2d(4, 8, 3), nn.Conv2d(8, 4, 1)), image()
    assert_same(step(model, x, compiled), step(model, x), 5e-2)
    assert {problem.x.layout for problem in ran()} == {"NHWC"}


class Viewing(Decoder):
    """Its outputs and its last steps all depend on the strides."""

    def forward(self, x):
        y = super().forward(x)
        return y, y[:, 2:5], (y * 2).view(2, -1), (y + 1).as_strided((5, 7), (3, 11))


@torch.no_grad()
def test_the_graph_works_channels_last_and_its_caller_cannot_tell():
    model, x = Viewing().bfloat16(), image().bfloat16()
    with torch._inductor.config.patch(freezing=True):
        assert_same(compiled(model)(x), model(x), 3e-2)
    assert {problem.x.layout for problem in ran()} == {"NHWC"}
    assert steps_of("groupnorm") == {("forward", False, "silu")}


@torch.no_grad()
def test_an_instance_norm_takes_in_its_activation_unless_it_has_running_statistics():
    norms = nn.InstanceNorm2d(8, 0.1, affine=True), nn.InstanceNorm2d(8, track_running_stats=True)
    nn.init.uniform_(norms[0].weight), nn.init.uniform_(norms[0].bias)
    model = nn.Sequential(nn.Conv2d(4, 8, 3), norms[0], nn.LeakyReLU(), nn.Conv2d(8, 8, 1), norms[1]).bfloat16().eval()
    x = image(2, 4, 6, 7).bfloat16()
    assert_same(compiled(model)(x), model(x), 3e-2)
    (norm,) = (each for each in ran() if each.operation == "groupnorm")
    assert (norm.groups, norm.activation, norm.x.lengths, norm.x.layout) == (8, "leaky_relu", (2, 8, 4, 5), "NHWC")


@pytest.mark.parametrize(
    ("dtype", "falls_back"), [(torch.float32, False), (torch.bfloat16, False), (torch.bfloat16, True)]
)
def test_an_instance_norm_takes_in_its_activations_gradient_and_keeps_its_statistics_in_fp32(
    dtype, falls_back, monkeypatch
):
    """In bf16, a mean near 40 would be off by up to an eighth of the deviation."""
    if falls_back:
        monkeypatch.setattr("hipfind.torch.dispatch.route.Route.choose", lambda *_: None)
        monkeypatch.setattr("hipfind.torch.dispatch.route.Route.table", lambda _: None)
    model = nn.Sequential(nn.InstanceNorm2d(8, affine=True), nn.SiLU()).to(dtype)
    nn.init.uniform_(model[0].weight, 0.5, 1.5), nn.init.uniform_(model[0].bias)
    x = (image(2, 8, 6, 7) + 40).to(dtype)
    expected = [each.to(dtype) for each in step(copy.deepcopy(model).double(), x.double())]
    assert_same(step(model, x, compiled), expected, 1e-2 if dtype == torch.bfloat16 else 1e-4)
    norms = [parse_problem(row.network_config) for row in hipfind.torch.report().rows]
    assert sorted((norm.direction, norm.groups, norm.activation, norm.x.dtype.size) for norm in norms) == [
        (direction, 8, "silu", dtype.itemsize) for direction in ("backward", "forward")
    ]
    assert len(ran()) == (0 if falls_back else 2)


@torch.no_grad()
def test_at_batch_1_the_problems_that_run_are_those_that_were_found():
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.Upsample(scale_factor=2.0), nn.Conv2d(8, 8, 3)).bfloat16()
    x = image(1, 4, 5, 6).bfloat16()
    assert_same(compiled(model)(x), model(x), 3e-2)
    assert [row.calls for row in hipfind.torch.report().rows] == [1, 1]


@torch.no_grad()
def test_inductor_gives_a_concatenation_the_layout_that_was_found():
    """Left to itself, the Inductor of PyTorch 2.11 makes it channels first."""

    class Joining(nn.Sequential):
        def forward(self, x):
            y = self[0](x)
            return self[1](torch.cat([y, y * 2], 1))

    model, x = Joining(nn.Conv2d(4, 8, 3), nn.Conv2d(16, 8, 3)).bfloat16(), image().bfloat16()
    assert_same(compiled(model, options={"force_pointwise_cat": True})(x), model(x), 3e-2)  # as it does on a GPU
    assert [row.calls for row in hipfind.torch.report().rows] == [1, 1]


@torch.no_grad()
def test_one_graph_serves_every_length():
    model = nn.Sequential(nn.Conv1d(4, 8, 3), nn.LeakyReLU(0.3), nn.ConvTranspose1d(8, 4, 4, 2)).bfloat16()
    fast = compiled(model, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length in (17, 30, 45):
            x = image(2, 4, length).bfloat16()
            assert_same(fast(x), model(x), 3e-2)
    assert [(row.sizes, row.ran != "pytorch") for row in hipfind.torch.report().rows] == [(3, True)] * 2


def test_a_value_that_is_read_twice_is_not_fused_away():
    class Shared(Decoder):
        def forward(self, x):
            y = self.first(x)
            return y.relu() + self.second(y).sigmoid()

    model, x = Shared(), image()
    assert_same(step(model, x, compiled), step(model, x))
    assert {activation for _, _, activation in steps_of("conv")} == {"none", "sigmoid"}


def test_every_operation_gives_the_same_result_when_it_falls_back(monkeypatch):
    model, x = nn.Sequential(Residual(), nn.GroupNorm(2, 8), nn.SiLU()), image()
    monkeypatch.setattr("hipfind.torch.dispatch.route.Route.choose", lambda *_: None)
    monkeypatch.setattr("hipfind.torch.dispatch.route.Route.table", lambda _: None)
    assert_same(step(model, x, compiled), step(model, x))
    with torch.no_grad():
        assert_same(compiled(model.eval()[0])(x), model[0](x))
    assert not ran()


@torch.no_grad()
def test_a_graph_is_tuned_beside_its_compile_and_comes_from_the_cache_next_time(monkeypatch, tmp_path):
    monkeypatch.delenv("HIPFIND_MODE")
    monkeypatch.setenv("HIPFIND_DB", str(tmp_path / "perf.db"))
    model, x = nn.Sequential(nn.Conv2d(4, 8, 3), nn.ReLU()), image()
    assert_same(compiled(model)(x), model(x))
    hipfind.torch.wait()
    assert [row.reason for row in hipfind.torch.report().rows] == ["measured"]

    hipfind.torch.disable()
    torch._dynamo.reset()
    counters = torch._dynamo.utils.counters["aot_autograd"]
    hits = counters["autograd_cache_hit"]
    assert_same(compiled(copy.deepcopy(model))(x), model(x))
    assert counters["autograd_cache_hit"] == hits + 1


@torch.no_grad()
def test_a_norm_that_loses_goes_back_to_inductor_at_the_next_compile(monkeypatch, tmp_path):
    monkeypatch.delenv("HIPFIND_MODE")
    monkeypatch.delenv("HIPFIND_BASELINE")
    monkeypatch.setenv("HIPFIND_DB", str(tmp_path / "perf.db"))
    model, x = nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU()), image(2, 8, 32, 32)
    monkeypatch.setattr(rivalry, "inductor_us", lambda *_: 0.001)
    for calls_of_our_operation in (1, 0):
        assert_same(compiled(model)(x), model(x))
        hipfind.torch.wait()
        assert [row.calls for row in hipfind.torch.report().rows] == [calls_of_our_operation]
        hipfind.torch.disable()
        tally.forget()
        torch._dynamo.reset()


@torch.no_grad()
@pytest.mark.parametrize("options", [{}, {"backend": "hipfind"}], ids=["a library's own compile", "by name"])
def test_a_model_that_is_compiled_inside_a_block_keeps_its_settings_after_it(options, monkeypatch, tmp_path, shared_db):
    monkeypatch.setenv("HIPFIND_DB", str(tmp_path / "other.db"))
    model, x = nn.Sequential(nn.Conv2d(4, 8, 3), nn.ReLU()), image()
    with hipfind.torch.enable(db=shared_db):
        fast = torch.compile(model, **options)
    assert_same(fast(x), model(x))
    assert steps_of("conv") == {("forward", False, "relu")}
    assert not (tmp_path / "other.db").exists()


@torch.no_grad()
def test_what_pytorch_runs_for_a_compiled_layer_is_not_tuned_a_second_time(monkeypatch, tmp_path):
    monkeypatch.delenv("HIPFIND_MODE")
    monkeypatch.delenv("HIPFIND_BASELINE")
    model, x = nn.Sequential(nn.Conv2d(4, 8, 3), nn.ReLU()), image()
    with hipfind.torch.enable(db=tmp_path / "empty.db"):
        fast = compiled(model)
        for _ in range(20):
            fast(x)
    assert [(row.calls, "+relu" in row.title) for row in hipfind.torch.report().rows] == [(20, True)]
