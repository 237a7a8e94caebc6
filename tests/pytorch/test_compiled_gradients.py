"""The steps of a convolution's data gradient in a compiled training step."""

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from hipfind.client.record import record_fused_workload  # noqa: E402
from hipfind.solvers.parse import parse_problem  # noqa: E402
from hipfind.torch.compiled import fusions, rewriting  # noqa: E402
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
