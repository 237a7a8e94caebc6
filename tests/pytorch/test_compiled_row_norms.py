"""Layer norms and RMS norms in compiled graphs, as PyTorch, diffusers and transformers spell them."""

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402

import hipfind.torch  # noqa: E402
from hipfind.solvers.parse import parse_problem  # noqa: E402
from support.compiling import compiled  # noqa: E402
from support.tools import thorough  # noqa: E402
from support.torch_models import assert_same, ran, step  # noqa: E402

pytestmark = pytest.mark.usefixtures("unmeasured", "no_compiled_graphs")


def llama(x, w):
    wide = x.float()
    return w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 0.1)).to(x.dtype)


def gemma(x, w):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 0.1) * (1 + w.float())).type_as(x)


def diffusers_rms(x, w):
    return (x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 0.1)).to(w.dtype) * w


def wan(x, w):
    return functional.silu(functional.normalize(x, dim=1) * 8**0.5 * w[:, None, None] + 0.0)


def convnext(x, w):
    mean = x.mean(1, keepdim=True)
    variance = (x - mean).pow(2).mean(1, keepdim=True)
    return w[:, None, None] * ((x - mean) / torch.sqrt(variance + 0.1)) + w.flip(0)[:, None, None]


SPELLINGS = {
    llama: ("rmsnorm", (3,), "none", False),
    gemma: ("rmsnorm", (3,), "none", False),
    diffusers_rms: ("rmsnorm", (3,), "none", False),
    wan: ("rmsnorm", (1,), "silu", False),
    convnext: ("layernorm", (1,), "none", False),
    lambda x, w: functional.rms_norm(x, [8], w): ("rmsnorm", (3,), "none", False),
    lambda x, w: functional.normalize(x, dim=-1, eps=3.0) * 2: ("rmsnorm", (3,), "none", False),
    lambda x, w: (functional.layer_norm(x, [5, 8]) + x).relu(): ("layernorm", (2, 3), "relu", True),
    lambda x, w: (x - x.mean(-1, True)) * (x.var(-1, False, True) + 0.1).rsqrt() * w: (
        "layernorm",
        (3,),
        "none",
        False,
    ),
}
NEAR_MISSES = [
    lambda x, w: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 0.1),
    lambda x, w: x * torch.rsqrt((x + 1).pow(2).mean(-1, keepdim=True) + 0.1),
    lambda x, w: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) - 0.001 * w[0]),
    lambda x, w: (x - x.mean(1, True)) * ((x - x.mean(1, True)).pow(2).mean(-1, True) + 0.1).rsqrt() * x,
    lambda x, w: (x - x.mean(-1, True)) * (x.var(-1, True, True) + 0.1).rsqrt(),
    lambda x, w: x * (x.var(-1, False, True) + 0.1).rsqrt(),
    lambda x, w: functional.normalize(x, p=1.0, dim=1),
    # Inductor would fuse these with their neighbours.
    lambda x, w: functional.layer_norm(x + w, [8]),
    lambda x, w: functional.layer_norm(x, [8]) * x,
]


class Calling(nn.Module):
    def __init__(self, functions):
        super().__init__()
        self.functions, self.w = list(functions), nn.Parameter(torch.randn(8))

    def forward(self, x):
        return [function(x, self.w) for function in self.functions]


def described(problems):
    return [(it.operation, it.axes, it.activation, it.residual) for it in problems if hasattr(it, "axes")]


def leave_all_to_pytorch(monkeypatch):
    """As before anything is tuned."""
    monkeypatch.setattr("hipfind.torch.dispatch.calls.run", lambda _, __, pytorch, arguments: pytorch(*arguments))


def recorded(model, x):
    from hipfind.client.record import record_fused_workload

    return [parse_problem(line) for line in record_fused_workload(model, x).splitlines()]


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_spelling_is_one_problem_and_no_near_miss_is(dtype):
    x = torch.randn(2, 8, 5, 8).to(dtype)
    assert described(recorded(Calling(SPELLINGS).to(dtype), x)) == list(SPELLINGS.values())
    assert recorded(Calling(NEAR_MISSES).to(dtype), x) == []


@torch.no_grad()
@pytest.mark.parametrize(
    ("dtype", "tolerance", "dynamic"),
    [(torch.float32, 1e-5, False), pytest.param(torch.bfloat16, 3e-2, True, marks=thorough)],
)
def test_each_spelling_gives_pytorchs_values(dtype, tolerance, dynamic, monkeypatch):
    """Some rows are so short that `normalize` divides by its epsilon, or by little more."""
    model, x = Calling(SPELLINGS).to(dtype), torch.randn(2, 8, 5, 8)
    x[0, :, :2] *= 4e-13
    x = x.to(dtype)
    if dynamic:
        torch._dynamo.mark_dynamic(x, 0)
    fast = compiled(model)
    with monkeypatch.context() as patch:
        leave_all_to_pytorch(patch)
        assert_same(fast(x), model(x), tolerance)
    assert not ran()
    assert_same(fast(x), model(x), tolerance)
    assert set(described(ran())) == set(SPELLINGS.values())


@pytest.mark.parametrize("runs_ours", [True, False], ids=["our kernels", "PyTorch's"])
def test_training_fuses_both_directions(runs_ours, monkeypatch):
    layers = [nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 8), nn.RMSNorm(8), nn.Linear(8, 8)]
    model, x = nn.Sequential(*layers), torch.randn(2, 5, 8)
    for parameter in model.parameters():
        nn.init.uniform_(parameter, -1, 1)
    expected = step(model, x)
    if not runs_ours:
        leave_all_to_pytorch(monkeypatch)
    # On the cpu an RMS norm is taken apart until eager mode gives it a kernel, and tracing remembers that.
    with hipfind.torch.enable():
        torch.ops.aten._fused_rms_norm.default._dispatch_cache.clear()
        assert_same(step(model, x, compiled), expected)
    fused = {
        (name, way, it) for name, it in (("layernorm", "gelu"), ("rmsnorm", "none")) for way in ("forward", "backward")
    }
    assert {(it.operation, it.direction, it.activation) for it in ran()} == (fused if runs_ours else set())


@torch.no_grad()
def test_between_convolutions_it_works_channels_last():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.norm = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1), nn.LayerNorm(8)

        def forward(self, x):
            y = self.second(wan(self.first(x), self.norm.weight))
            return self.norm(y.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

    model, x = Block().bfloat16(), torch.randn(2, 8, 5, 6).bfloat16()
    assert_same(compiled(model)(x), model(x), 3e-2)
    layouts = {it.operation: it.x.layout for it in ran()}
    assert layouts == {"conv": "NHWC", "rmsnorm": "NHWC", "layernorm": "NCHW"}


@torch.no_grad()
def test_a_large_norm_over_short_rows_is_ours_although_inductor_could_fuse_its_neighbours(monkeypatch):
    def between_others(x, _):
        return functional.layer_norm(x + 1, x.shape[-1:]).roll(1, 0)

    model, x = Calling([between_others]), torch.randn(5, 12)
    assert not recorded(model, x)
    monkeypatch.setattr("hipfind.torch.compiled.row_norms.LEAST_SHORT_ROWS_BYTES", 0)
    assert not recorded(model, torch.randn(5, 16)) + recorded(model, torch.randn(5, 192))
    assert_same(compiled(model, dynamic=False)(x), model(x))
    assert described(ran()) == [("layernorm", (1,), "none", False)]
