"""The steps of a convolution's data gradient, and a max pooling's gradient, in a compiled training step."""

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

import hipfind.torch  # noqa: E402
from hipfind.client.record import record_fused_workload  # noqa: E402
from hipfind.solvers.parse import parse_problem  # noqa: E402
from hipfind.torch.compiled import fusions, ops, rewriting  # noqa: E402
from hipfind.torch.operations.pooling import PoolOptions  # noqa: E402
from hipfind.torch.session import session_for  # noqa: E402
from hipfind.torch.settings import TorchSettings  # noqa: E402
from support.compiling import compiled  # noqa: E402
from support.torch_models import assert_same, image, ran, step  # noqa: E402

pytestmark = [pytest.mark.usefixtures("unmeasured", "no_compiled_graphs"), pytest.mark.filterwarnings("error:hipfind")]
IN_BLOCKS = ["", "norm_sums", "norm_sums", "residual mask norm_sums"]


@pytest.fixture(autouse=True)
def sums_at_any_size(monkeypatch):
    monkeypatch.setattr(fusions, "LEAST_STATISTICS_BYTES", 0)
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield


class Blocks(nn.Module):
    """Two of ResNet's basic blocks."""

    def __init__(self, is_autocast=False):
        super().__init__()
        self.is_autocast = is_autocast
        self.bodies = nn.ModuleList(nn.Sequential(*self.layer(), nn.ReLU(True), *self.layer()) for _ in range(2))

    def layer(self):
        norm = nn.BatchNorm2d(4)
        nn.init.uniform_(norm.weight, 0.5, 1.5), nn.init.uniform_(norm.bias, -0.5, 0.5)
        return nn.Conv2d(4, 4, 3, padding=1, bias=False), norm

    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.is_autocast):
            y = self.bodies[0](x)
            x = (y + x.detach().to(y.dtype)).relu()
            return self.bodies[1](x) + x


def gradient_steps(problems):
    gradients = (it for it in problems if it.direction == "backward_data")
    return sorted(" ".join(each.name for each in it.stores) for it in gradients)


def recorded(model, x):
    return gradient_steps(map(parse_problem, record_fused_workload(model, x.clone().requires_grad_()).splitlines()))


def test_the_kernels_give_pytorchs_gradients():
    model, x = Blocks(), image()
    assert_same(step(model, x, compiled), step(model, x))
    assert set(gradient_steps(ran())) == set(IN_BLOCKS)


def test_under_autocast_only_the_convolutions_inputs_and_outputs_are_saved():
    model, x, saved = Blocks(is_autocast=True), image(), {}
    assert recorded(model, x) == IN_BLOCKS

    def note(tensor):
        saved[tensor.data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        got = step(model, x, compiled)
    assert [it.dtype for it in saved.values() if it.shape == x.shape] == [torch.bfloat16] * 8
    for ours, theirs, exact in zip(got, step(model, x), step(exactly(model), x), strict=True):
        error, usual = ((each.float() - exact.float()).norm() for each in (ours, theirs))
        assert error <= 3 * usual + 0.05 * exact.float().norm()


def exactly(model):
    twin = Blocks()
    twin.load_state_dict(model.state_dict())
    return twin


@pytest.mark.parametrize(
    ("activation", "steps"),
    [(nn.ReLU(), "mask"), (nn.ReLU6(), "mask"), (nn.LeakyReLU(0.2), "mask"), (nn.LeakyReLU(-2), ""), (nn.SiLU(), "")],
)
def test_a_mask_is_taken_where_the_activations_output_tells_its_derivative(activation, steps):
    assert recorded(nn.Sequential(activation, nn.Conv2d(4, 4, 1)), image()) == [steps]


def test_a_layer_gives_up_a_norms_sums_before_its_mask(monkeypatch):
    problems = []

    def take(_, offers):
        taken = [offer for offer in offers if not offer.sums_for]
        problems[:] = [parse_problem(offer.part().to_json()) for offer in taken]
        return rewriting.Taken({offer.call for offer in taken}, ())

    monkeypatch.setattr(rewriting.FusingPass, "take", take)
    monkeypatch.setattr("hipfind.torch.dispatch.calls.run", lambda _, __, pytorch, arguments: pytorch(*arguments))
    monkeypatch.setattr("hipfind.torch.dispatch.route.Route.table", lambda _: None)
    model, x = Blocks(), image()
    assert_same(step(model, x, compiled), step(model, x))
    assert gradient_steps(problems) == ["", "", "", "residual mask"]
    assert [it.direction for it in problems].count("backward") == 4


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.shortcut = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 2, 2), nn.Conv2d(4, 4, 1, 2)

    def forward(self, x):
        x = x.relu()
        return self.second(self.first(x)) + self.shortcut(x)


def test_beside_a_strided_shortcut_the_other_branch_adds_the_gradients():
    model, x = Branches(), image()
    assert_same(step(model, x, compiled), step(model, x))
    assert [(it.strides, gradient_steps([it])) for it in ran() if it.direction == "backward_data" and it.stores] == [
        ((1, 1), ["residual mask"])
    ]


class Pooled(nn.Module):
    def __init__(self, pooling):
        super().__init__()
        self.pooling = pooling

    def forward(self, x):
        y = self.pooling(x.relu())  # its zeros make ties
        return y[0] + y[1] if isinstance(y, tuple) else y


@pytest.mark.parametrize(
    ("pooling", "layout", "lengths"),
    [
        (nn.MaxPool2d(3, 2, 1), torch.channels_last, (2, 4, 7, 10)),
        (nn.MaxPool3d((2, 3, 2), (1, 2, 3), (1, 0, 1), ceil_mode=True), torch.contiguous_format, (2, 2, 3, 6, 5)),
    ],
)
def test_a_max_pooling_saves_one_byte_for_each_result(pooling, layout, lengths):
    model, x, saved = Pooled(pooling), image(*lengths).contiguous(memory_format=layout), []
    with torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it) or it, lambda it: it):
        got = step(model, x, compiled)
    assert sorted(problem.direction for problem in ran()) == ["backward", "forward"]
    assert [it.dtype for it in saved if it.shape == got[0].shape] == [torch.uint8]
    assert_same(got, step(model, x))


@pytest.mark.parametrize("window", [(3, 4), (2, 3, 2), (15, 16)])
def test_pytorch_and_our_kernels_can_each_read_the_others_indices(window):
    lengths, axes = [taps + 3 for taps in window], len(window)
    x, session = image(2, 3, *lengths).relu(), TorchSettings.current().name
    options = PoolOptions(True, window, [2] * axes, [1] * axes, True, False, False)
    session_for(TorchSettings.current())
    y, indices = ops.pool_with_indices(x, *options, session)
    ours = y, indices, ops.pool_backward(y, indices, lengths, *options, session)
    assert len(ran()) == 2, hipfind.torch.report()
    theirs = ops._indexed_pool_pytorch(x, *options) + ops._pool_backward_pytorch(y, indices, lengths, *options)
    assert_same(ours, theirs)


@pytest.mark.parametrize(
    "pooling", [nn.MaxPool2d(2, return_indices=True), nn.MaxPool2d(2, dilation=2), nn.MaxPool2d(16)]
)
def test_other_max_poolings_keep_inductors_backward_pass(pooling):
    assert not record_fused_workload(Pooled(pooling), image(1, 2, 16, 16).requires_grad_())
