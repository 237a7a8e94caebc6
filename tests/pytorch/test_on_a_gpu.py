"""What only a GPU has: streams and graphs."""

import pytest

torch = pytest.importorskip("torch")

import hipfind.torch  # noqa: E402
from hipfind.torch.dispatch import native  # noqa: E402
from support.torch_models import Decoder, Residual, assert_same, image, ran  # noqa: E402

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU, and TEST_TORCH_DEVICE=cuda")


@torch.no_grad()
@pytest.mark.usefixtures("unmeasured")
@pytest.mark.parametrize("earlier_calls", [0, 3], ids=["in Python", "in the dispatcher"])
def test_a_side_stream_orders_the_kernels(earlier_calls):
    model, given, x, stream = Decoder().cuda(), image().cuda(), image().cuda(), torch.cuda.Stream()
    expected = model(given)
    with hipfind.torch.enable():
        model(x[:, :, 1:].contiguous())  # finding the families waits for the stream
        if not earlier_calls:
            native.library.forget_recipes()
        for _ in range(earlier_calls):
            model(x)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)
            y = model(x.copy_(given))
        stream.synchronize()
    assert_same(y, expected)
    assert ran()


@torch.no_grad()
def test_a_new_shape_can_be_captured_and_is_not_measured_meanwhile():
    model, given, x, graph = Residual().cuda().eval(), image().cuda(), image().cuda(), torch.cuda.CUDAGraph()
    expected = model(given)
    with hipfind.torch.enable(mode="hybrid", baseline=False), torch.cuda.graph(graph):
        y = model(x)
    x.copy_(given)
    graph.replay()
    assert_same(y, expected)
    assert {row.reason for row in hipfind.torch.report().rows} == {"verified for its family"}


@torch.no_grad()
@pytest.mark.parametrize("freezing", [False, True])
def test_reduce_overhead_replays_measured_kernels(freezing):
    model = torch.nn.Sequential(Residual(), torch.nn.Conv2d(8, 64, 3), torch.nn.Conv2d(64, 64, 1)).cuda().half().eval()
    torch._dynamo.reset()
    with hipfind.torch.enable(baseline=False), torch._inductor.config.patch(freezing=freezing):
        fast = torch.compile(model, backend="hipfind", mode="reduce-overhead", fullgraph=True)
        pairs = [(x, fast(x).clone()) for x in (image().cuda().half() for _ in range(5))]
    assert all(row.reason == "measured" and row.calls < 5 for row in hipfind.torch.report().rows)
    for x, y in pairs:
        assert_same(y, model(x), 1e-2)
