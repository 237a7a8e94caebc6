"""Each step's float64 reference against its PyTorch form."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from hipfind.kernels.dtypes import DType
from hipfind.solvers.operations import operation_of, reference_for
from hipfind.solvers.steps import ALL_STEPS
from support.conv_shapes import random_conv
from support.linear_cases import random_linear
from support.step_cases import with_gradient_steps, with_random_steps

torch = pytest.importorskip("torch", reason="PyTorch is not installed")


def assert_agrees_with_pytorch(problem, rng):
    from hipfind.solvers.find.baseline_child import random_tensors

    tensors = {name: each.double() for name, each in random_tensors(problem, torch.device("cpu")).items()}
    peer = operation_of(problem).baseline(problem, tensors)
    results = {name: each.reshape(tensors[name].shape) for name, each in peer.run(**peer.inputs).items()}
    assert results.keys() == {name for name, (_, access) in problem.operands.items() if access == "out"}
    arrays = {name: each.numpy() for name, each in (tensors | results).items()}
    inputs = SimpleNamespace(scalars=problem.scalars, take=lambda name, selection: arrays[name][np.ix_(*selection)])
    for name in results:
        selection = tuple(np.array(sorted(rng.sample(range(n), rng.randint(1, n)))) for n in arrays[name].shape)
        expected = reference_for(problem).expected(name, selection, inputs)
        assert expected.values == pytest.approx(inputs.take(name, selection), abs=1e-5), problem.network_config
        assert np.max(expected.tolerance) < 2e-3, problem.network_config


def test_a_convolution_with_any_steps_is_pytorchs():
    rng, seen = random.Random(0), set()
    for with_steps in [with_random_steps] * 80 + [with_gradient_steps] * 30:
        problem = with_steps(rng, random_conv(rng, DType.FP32))
        assert_agrees_with_pytorch(problem, rng)
        seen |= problem.step_kinds
    assert seen == ALL_STEPS


def test_a_linear_layer_with_any_steps_is_pytorchs():
    rng = random.Random(0)
    layers = (random_linear(rng).bare for _ in range(90))
    for layer in (each for each in layers if each.dtype == DType.FP32):
        assert_agrees_with_pytorch(with_random_steps(rng, layer), rng)
