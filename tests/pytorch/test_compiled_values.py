"""The back end's rewrites give PyTorch's values, also where regrouping or a near match would not."""

import copy

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from support.compiling import compiled  # noqa: E402
from support.torch_models import assert_same, image, ran  # noqa: E402

pytestmark = pytest.mark.usefixtures("unmeasured", "no_compiled_graphs")
aten = torch.ops.aten
INF = float("inf")


def channels(*values):
    return torch.tensor(values).view(-1, 1, 1)


@torch.no_grad()
def test_steps_for_each_channel_keep_their_order():
    def layers(x, w, bias, infinite, huge, tiny, mean, variance):
        def conv(bias=None):
            return functional.conv2d(x, w, bias)

        def norm(y):
            return functional.batch_norm(y, mean, variance)

        return [
            conv(bias) * infinite,
            (conv() + bias.view(-1, 1, 1)) * infinite,
            conv() * tiny * huge * huge,
            conv(-huge.flatten()) + huge,
            norm(conv()) * infinite,
            norm(conv() * infinite),
            conv() * infinite + huge,
        ]

    x, w, huge, tiny = image(), image(4, 4, 3, 3), channels(*[1e30] * 4), channels(*[1e-30] * 4)
    args = (x, w, torch.randn(4), channels(INF, 1, 0, -INF), huge, tiny, torch.randn(4), torch.rand(4) + 0.5)
    torch.testing.assert_close(compiled(layers)(*args), layers(*args), rtol=1e-2, atol=1e-4, equal_nan=True)
    assert any(each.scale and each.bias for each in ran())


def with_gradient(activation, gradient):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            y = activation(x)
            context.save_for_backward(x, y)
            return y

        @staticmethod
        def backward(context, dy):
            return gradient(dy, *context.saved_tensors)

    return Custom.apply


def test_a_gradient_is_fused_only_if_it_is_the_activations_own():
    activations = [
        with_gradient(torch.relu, lambda dy, x, y: aten.threshold_backward(dy, y, 0.5)),
        with_gradient(functional.relu6, lambda dy, x, y: aten.hardtanh_backward(dy, x, -1, 1)),
        with_gradient(functional.leaky_relu, lambda dy, x, y: aten.leaky_relu_backward(dy, x, 0.5, False)),
        with_gradient(
            lambda x: functional.leaky_relu(x, -0.5), lambda dy, x, y: aten.leaky_relu_backward(dy, y, -0.5, False)
        ),
        with_gradient(functional.gelu, lambda dy, x, y: aten.gelu_backward(dy, x, approximate="tanh")),
        with_gradient(functional.silu, lambda dy, x, y: aten.silu_backward(dy, y)),
        with_gradient(torch.sigmoid, lambda dy, x, y: aten.sigmoid_backward(dy, x)),
        with_gradient(torch.relu, lambda dy, x, y: aten.threshold_backward(dy[:1], y, 0)),
        with_gradient(torch.relu, lambda dy, x, y: aten.threshold_backward(dy, y, 0)),
    ]

    def layers(xs, scale, bias):
        pairs = zip(xs, activations, strict=True)
        return [activation(functional.batch_norm(x, None, None, scale, bias, True)) for x, activation in pairs]

    xs, scale, bias = [image().requires_grad_() for _ in activations], torch.rand(4) + 1, torch.randn(4)
    dys = [image() for _ in xs]
    got, expected = (torch.autograd.grad(run(xs, scale, bias), xs, dys) for run in (compiled(layers), layers))
    assert_same(got, expected, 2e-5)
    assert {each.activation for each in ran() if each.direction == "backward"} == {"none", "relu"}


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_running_variance_far_below_epsilon_keeps_its_digits(is_checkpointed):
    ours = nn.BatchNorm2d(4, eps=1e-3, momentum=0.5)
    ours.running_var.fill_(1e-10)
    theirs, xs = copy.deepcopy(ours), [(image() * 1e-5).requires_grad_() for _ in range(2)]
    fast = compiled((lambda x: checkpoint(ours, x, use_reentrant=False)) if is_checkpointed else ours)
    got, expected = (torch.autograd.grad(sum(run(x).sin().sum() for x in xs), xs) for run in (fast, theirs))
    assert_same(got, expected)
    torch.testing.assert_close(list(ours.buffers()), list(theirs.buffers()), rtol=1e-4, atol=0)
    assert any(each.direction == "training" for each in ran())
