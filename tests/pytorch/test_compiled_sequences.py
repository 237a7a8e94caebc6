"""A compiled graph's layers run in few calls from Python. A sequence is native from its second call on."""

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.multiprocessing.reductions import StorageWeakRef  # noqa: E402

from hipfind.torch.compiled import joining, sequences  # noqa: E402
from hipfind.torch.dispatch import calls  # noqa: E402
from support.compiling import compiled  # noqa: E402
from support.torch_models import assert_same, image, rows, step  # noqa: E402

pytestmark = pytest.mark.usefixtures("unmeasured", "no_compiled_graphs")


@pytest.fixture(autouse=True)
def joined(monkeypatch):
    """The names of the operators in each sequence that is made."""
    made = []

    def as_text(described, outputs):
        made.append([call.operator.partition("::")[2] for call in described])
        return sequences.as_text(described, outputs)

    monkeypatch.setattr(joining, "as_text", as_text)
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield made


def layer(given, channels, epsilon=1e-5):
    norm = nn.BatchNorm2d(channels, epsilon)
    for vector in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(vector, 0.5, 1.5)
    return nn.Sequential(nn.Conv2d(given, channels, 3, padding=1, bias=False), norm, nn.LeakyReLU(0.25))


def stack():
    return nn.Sequential(layer(4, 8), layer(8, 8), layer(8, 4), layer(4, 8, 0.5), layer(8, 8), layer(8, 3)).eval()


@torch.no_grad()
def test_layers_run_without_python_and_see_new_weights(joined, monkeypatch):
    model, x = stack(), image()
    fast = compiled(model, dynamic=True)
    assert_same([fast(x), fast(x)], [model(x)] * 2)
    assert joined == [["conv"] * 6]

    monkeypatch.setattr(sequences, "_read", None)
    model.load_state_dict(stack().state_dict())
    other = image(3, 4, 7, 9)
    assert_same([fast(x), fast(other)], [model(x), model(other)])
    assert sum(row.calls for row in rows()) == 4 * 6


@torch.no_grad()
def test_views_between_layers_are_inside_their_sequence(joined):
    class Block(nn.Sequential):
        def forward(self, x):
            y = self[0](x)
            return y, self[1](y.permute(0, 1, 3, 2).reshape(2, 8, 2, 3).unsqueeze(2))

    model, x = Block(nn.Conv2d(4, 8, 3, padding=1), nn.Conv3d(8, 4, 1)), image(2, 4, 1, 6)
    fast = compiled(model)
    assert_same([fast(x), fast(x)], [model(x)] * 2)
    assert joined == [["conv", "permute", "reshape", "unsqueeze", "conv"]]


class Branching(nn.Module):
    """Its caller and one of Inductor's own kernels read results from the middle of a sequence."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(4, 8, 3, padding=1), nn.GroupNorm(2, 8)
        self.others = nn.ModuleList(nn.Conv2d(8, 8, 3, padding=1) for _ in range(3))

    def forward(self, x):
        early = self.first(x)
        middle = self.others[0](self.norm(early).relu())
        return torch.cat([early, self.others[2](self.others[1](middle.cos())), middle], 1)


@pytest.mark.parametrize("most_held_bytes", [joining.MOST_HELD_BYTES, 0])
def test_training_is_right_and_a_backward_sequence_holds_few_activations(most_held_bytes, joined, monkeypatch):
    monkeypatch.setattr(joining, "MOST_HELD_BYTES", most_held_bytes)
    model, x = Branching(), image()
    for _ in range(3):
        assert_same(step(model, x, compiled), step(model, x))
    assert ["conv", "norm", "conv"] in joined
    assert any("conv_backward_data" in names for names in joined) == bool(most_held_bytes)


@torch.no_grad()
def test_a_result_is_freed_once_its_last_reader_has_run(monkeypatch):
    results, alive, plain = [], [], calls.run

    def run(*arguments):
        alive.append(sum(not each.expired() for each in results))
        results.append(StorageWeakRef((y := plain(*arguments)).untyped_storage()))
        return y

    monkeypatch.setattr(calls, "run", run)
    monkeypatch.setattr(calls, "_leave_recipe", lambda *_: None)
    fast = compiled(nn.Sequential(*(nn.Conv2d(4, 4, 3, padding=1) for _ in range(4))))
    for _ in range(3):
        fast(image())
    assert alive == [0, 1, 1, 1] * 3
