"""A training step's many small casts and updates are handed to Inductor in a few foreach operators."""

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from hipfind.torch.compiled import grouping  # noqa: E402
from support.compiling import compiled  # noqa: E402
from support.torch_models import assert_same, image, step  # noqa: E402

pytestmark = pytest.mark.usefixtures("unmeasured", "no_compiled_graphs")


@pytest.fixture(autouse=True)
def group_sizes(monkeypatch):
    sizes, compute_together = [], grouping._compute_together
    monkeypatch.setattr(
        grouping, "_compute_together", lambda group: (sizes.append(len(group)), compute_together(group))
    )
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield sizes


class Mixed(nn.Sequential):
    def forward(self, x):
        with torch.autocast(x.device.type, torch.float16):
            return super().forward(x).float()


def test_casts_and_running_statistics_are_grouped(group_sizes):
    layers = (layer for _ in range(4) for layer in (nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)))
    model, x = (
        Mixed(*layers).to(memory_format=torch.channels_last),
        image().contiguous(memory_format=torch.channels_last),
    )
    assert_same(step(model, x, compiled), step(model, x), tolerance=0.01)
    casts, forward_results, gradients = group_sizes
    assert casts == 5
    assert forward_results >= 4
    assert gradients >= 4


class Rotating(nn.Module):
    """Each buffer's new value is made of its neighbour's old one, and a convolution reads a cast of each."""

    def __init__(self):
        super().__init__()
        for number in range(4):
            self.register_buffer(f"filter{number}", torch.randn(4, 4, 1, 1))

    def forward(self, x):
        filters = list(self.buffers())
        y = sum(nn.functional.conv2d(x, each.bfloat16()) for each in filters)
        news = [each * 0.5 for each in (*filters[1:], filters[0])]
        for old, new in zip(filters, news, strict=True):
            old.copy_(new)
        return y


def test_updates_that_read_each_other_see_the_old_values(group_sizes):
    model, x = Rotating(), image().bfloat16()
    twin = Rotating()
    twin.load_state_dict(model.state_dict())
    with torch.no_grad():
        assert_same([compiled(model)(x), *model.buffers()], [twin(x), *twin.buffers()], tolerance=0.02)
    assert group_sizes == [4]
