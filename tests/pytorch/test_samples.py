"""PyTorch's own sample inputs for these operations (its OpInfo database), through eager mode."""

from unittest import mock

import pytest

torch = pytest.importorskip("torch")

from torch.utils._pytree import tree_leaves  # noqa: E402

import hipfind.torch  # noqa: E402
from support.torch_models import assert_same, ran  # noqa: E402

LAYERS = [
    *(f"{name}{axes}d" for name in ("conv", "conv_transpose", "max_pool", "avg_pool") for axes in (1, 2, 3)),
    *(f"adaptive_{name}_pool{axes}d" for name in ("max", "avg") for axes in (2, 3)),
    *("batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"),
]
NAMES = [*(f"nn.functional.{name}" for name in LAYERS), "native_batch_norm", "sum", "mean", "amax", "amin"]
MOST_SAMPLES = 40
"""The max poolings have over a thousand each."""


@pytest.fixture(scope="module")
def operations():
    # The import would forbid all later tests of this process to set PyTorch's flags.
    with mock.patch.object(torch.backends, "disable_global_flags"):
        from torch.testing._internal.common_methods_invocations import op_db

    return {operation.name: operation for operation in reversed(op_db)}


def results(operation, sample):
    given = tree_leaves((sample.input, sample.args, sample.kwargs))
    inputs = [each for each in given if isinstance(each, torch.Tensor) and each.requires_grad]
    outputs = tree_leaves(operation(sample.input, *sample.args, **sample.kwargs))
    y = outputs[0]
    dy = torch.linspace(-1, 1, y.numel()).view(y.shape)
    gradients = torch.autograd.grad(y, inputs, dy, allow_unused=True)
    # In inference, PyTorch's own GPU kernel also returns copies of the running statistics.
    is_inference = operation.name == "native_batch_norm" and not sample.args[4]
    return outputs[: 1 if is_inference else None], [each.contiguous() for each in gradients if each is not None]


@pytest.mark.usefixtures("unmeasured")
@pytest.mark.parametrize("name", NAMES)
def test_every_sample_matches_pytorch(name, operations, monkeypatch):
    monkeypatch.setattr("hipfind.torch.operations.reductions.LEAST_ELEMENTS", 0)
    operation = operations[name]

    def all_results():
        """The samples are seeded, and made anew because batchnorm writes to some."""
        samples = list(operation.sample_inputs(torch.empty(0).device, torch.float32, requires_grad=True))
        return [results(operation, sample) for sample in samples[:: len(samples) // MOST_SAMPLES | 1]]

    expected = all_results()
    with hipfind.torch.enable():
        got = all_results()
    for ours, theirs in zip(got, expected, strict=True):
        assert_same(ours, theirs, 1e-3)
    assert ran()
