"""A padding or an upsampling that the compile back end folds into its convolution."""

import math

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402

from hipfind.client.record import Recorder, record_fused_workload  # noqa: E402
from hipfind.solvers.parse import parse_problem  # noqa: E402
from support.compiling import compiled  # noqa: E402
from support.tools import thorough  # noqa: E402
from support.torch_models import assert_same, ran  # noqa: E402

pytestmark = [pytest.mark.usefixtures("unmeasured", "no_compiled_graphs"), pytest.mark.filterwarnings("error:hipfind")]
conv2d, pad, interpolate = functional.conv2d, functional.pad, functional.interpolate
X = (2, 16, 32, 33)


def doubled(x, **options):
    return interpolate(x, scale_factor=2.0, **options)


FOLDED = {
    lambda x, w: conv2d(doubled(x), w, w[0, :, 0, 0].clone(), padding=1).relu(): (True, (1, 1)),
    lambda x, w: conv2d(interpolate(x.float(), (64, 66), mode="nearest-exact").type_as(x), w, padding=1): (
        True,
        (1, 1),
    ),
    lambda x, w: conv2d(pad(doubled(x), [1] * 4), w): (True, (1, 1)),
    lambda x, w: conv2d(pad(x, [2, 2]), w, padding=1, stride=2): (False, (1, 3)),
}
NEAR_MISSES = [
    lambda x, w: conv2d(doubled(x), w),
    lambda x, w: conv2d(doubled(x), w, padding=1, stride=2),
    lambda x, w: conv2d(doubled(x, mode="bilinear"), w, padding=1),
    lambda x, w: conv2d(interpolate(x, scale_factor=2.01), w, padding=1),
    lambda x, w: conv2d(interpolate(x, (64, 99)), w, padding=1),
    lambda x, w: conv2d(doubled(x[:, :, :8]), w, padding=1),  # summing the weights would not be repaid
    lambda x, w: conv2d(y := doubled(x), w, padding=1) + y,
    lambda x, w: conv2d(pad(x, [-1, -1]), w),
    lambda x, w: conv2d(pad(x, [1] * 4, value=1.0), w),
    lambda x, w: conv2d(pad(x, [1] * 4, mode="reflect"), w),
    lambda x, w: conv2d(pad(x[:, 2:, 1:], [0, 0, 0, 0, 1, 1]), w),
]


class Calling(nn.Module):
    def __init__(self, functions):
        super().__init__()
        self.functions, self.w = list(functions), nn.Parameter(torch.randn(16, 16, 3, 3))

    def forward(self, x):
        return [function(x, self.w) for function in self.functions]


def folded(workload):
    return [(it.transposed, it.pads) for it in map(parse_problem, workload.splitlines()) if it.x.lengths == X]


@torch.no_grad()
@pytest.mark.parametrize("traces", [False, pytest.param(True, marks=thorough)])
def test_each_spelling_is_folded_and_no_near_miss_is(traces):
    def workload(functions):
        model, x = Calling(functions).half(), torch.randn(X).half()
        if traces:
            return record_fused_workload(model, x)
        model, x = model.to("meta"), x.to("meta")
        with torch.inference_mode(), Recorder(fused=True) as recorder:
            model(x)
        return recorder.workload

    assert folded(workload(FOLDED)) == list(FOLDED.values())
    assert folded(workload(NEAR_MISSES)) == []


@torch.no_grad()
@pytest.mark.parametrize(
    ("count", "dtype", "layout", "tolerance"),
    [
        (1, torch.float32, torch.contiguous_format, 1e-5),
        pytest.param(4, torch.bfloat16, torch.channels_last, 1e-2, marks=thorough),
        pytest.param(4, torch.float16, torch.contiguous_format, 2e-3, marks=thorough),
    ],
)
def test_values_and_strides_stay_and_a_nan_reaches_the_same_outputs(count, dtype, layout, tolerance):
    model, x = Calling(list(FOLDED)[:count]).to(dtype), torch.randn(X).to(dtype, memory_format=layout)
    fast = compiled(model)
    assert_same(fast(x), model(x), tolerance)
    assert {it.x.lengths for it in ran()} == {X}
    x[0, 3, 0, 0] = x[1, 0, 7, 32] = x[1, 5, 20, 11] = math.nan
    for got, expected in zip(fast(x), model(x), strict=True):
        assert torch.equal(got.isnan(), expected.isnan())


@torch.no_grad()
def test_the_taps_that_see_only_a_causal_padding_are_dropped_but_their_nans_are_not():
    model = nn.Sequential(nn.ConstantPad3d((1, 1, 1, 1, 2, 0), 0.0), nn.Conv3d(2, 4, 3))
    x, fast = torch.randn(1, 2, 1, 48, 48), compiled(model)
    assert_same(fast(x), model(x))
    assert [(it.x.lengths, it.w.lengths[2], it.pads) for it in ran()] == [(x.shape, 1, (0, 1, 1))]
    model[1].weight[2, 1, 0, 1, 1] = math.inf
    assert torch.equal(fast(x).isnan(), model(x).isnan())


@thorough
@torch.no_grad()
def test_an_infinity_reaches_the_same_outputs_at_any_size():
    model = Calling(list(FOLDED)[2:])
    fast = compiled(model, dynamic=True)
    for x in (torch.randn(X), torch.randn(3, 16, 5, 7)):
        assert_same(fast(x), model(x))
        x[0, 3, 0, 0], x[1, 5, 2, 4] = math.inf, -math.inf
        for got, expected in zip(fast(x), model(x), strict=True):
            assert torch.equal(got.isfinite(), expected.isfinite())
    assert any(it.transposed for it in ran())
