"""The convolution reference gives the definition's values, and its tolerance tells right kernels from wrong ones."""

import random

import numpy as np
import pytest

from hipfind.solvers.operations import reference_for
from hipfind.solvers.parse import parse_problem
from support.conv_shapes import random_conv


class Arrays:
    def __init__(self, problem, seed=0):
        rng = np.random.default_rng(seed)
        self.scalars = {}
        self.values = {
            name: rng.uniform(-1, 1, tensor.lengths).astype(tensor.dtype.numpy).astype(np.float64)
            for name, (tensor, access) in problem.operands.items()
            if access == "in"
        }

    def take(self, name, selection):
        assert all(np.all(np.diff(indices) > 0) for indices in selection)
        return self.values[name][np.ix_(*selection)]


def output_of(problem):
    return next((name, tensor) for name, (tensor, access) in problem.operands.items() if access == "out")


def whole(problem, inputs):
    name, tensor = output_of(problem)
    return reference_for(problem).expected(name, tuple(map(np.arange, tensor.lengths)), inputs)


def test_it_agrees_with_pytorch():
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    for seed in range(150):
        problem = random_conv(random.Random(seed))
        inputs = Arrays(problem, seed)
        x, w = (
            torch.tensor(inputs.values.get(name, np.zeros(tensor.lengths)), requires_grad=True)
            for name, tensor in (("x", problem.x), ("w", problem.w))
        )
        p = problem
        y = torch.convolution(x, w, None, p.strides, p.pads, p.dilations, p.transposed, p.output_pads, p.groups)
        if problem.direction != "forward":
            y.backward(torch.tensor(inputs.values["dy"]))
        right = {"forward": y, "backward_data": x.grad, "backward_weights": w.grad}[problem.direction]
        np.testing.assert_allclose(whole(problem, inputs).values, right.detach(), atol=1e-11, err_msg=p.network_config)


def test_a_worked_example():
    problem = parse_problem("conv -n 1 -c 1 -H 1 -W 5 -k 1 -y 1 -x 2 -q 1 -v 2 -j 2 -F 1")
    inputs = Arrays(problem)
    inputs.values = {"x": np.array([[[[1.0, 2, 3, 4, 5]]]]), "w": np.array([[[[10.0, 1]]]])}
    assert whole(problem, inputs).values.ravel().tolist() == [2, 24, 40]


def test_a_selection_gives_that_part_of_the_whole_output():
    for seed in range(150):
        rng = random.Random(seed)
        problem = random_conv(rng)
        inputs, (name, tensor) = Arrays(problem, seed), output_of(problem)
        selection = tuple(np.array(sorted(rng.sample(range(n), rng.randint(1, min(n, 3))))) for n in tensor.lengths)
        part = reference_for(problem).expected(name, selection, inputs)
        np.testing.assert_allclose(part.values, whole(problem, inputs).values[np.ix_(*selection)], atol=1e-11)


def products(base, terms):
    """A 1x1 convolution's expected output, and its inputs shaped so that x * w holds each output's terms."""
    problem = parse_problem(f"{base} -n 8 -c {terms} -H 1 -W 1 -k 8 -y 1 -x 1 -F 1")
    inputs = Arrays(problem)
    x, w = (inputs.values[name].reshape(8, terms) for name in "xw")
    return whole(problem, inputs), x[:, None], w[None]


def passes(expected, got, rounding=2.0**-24):
    error = np.abs(got.reshape(expected.values.shape) - expected.values)
    return bool(np.all(error <= expected.tolerance + rounding * np.abs(expected.values)))


@pytest.mark.parametrize("terms", [1, 9, 4608, 50_000])
def test_fp32_allows_the_worst_order_of_addition_but_not_tf32(terms):
    expected, x, w = products("conv", terms)
    assert passes(expected, np.cumsum((x * w).astype(np.float32), axis=-1, dtype=np.float32)[..., -1])
    ten_bit_mantissas = (values.astype(np.float16).astype(np.float64) for values in (x, w))
    assert not passes(expected, np.multiply(*ten_bit_mantissas).sum(axis=-1))


@pytest.mark.parametrize(("base", "rounding"), [("conv", 2.0**-24), ("convfp16", 2.0**-11), ("convbfp16", 2.0**-8)])
def test_one_missing_term_of_many_is_caught(base, rounding):
    expected, x, w = products(base, 27_648)
    assert passes(expected, (x * w).sum(axis=-1), rounding)
    assert not passes(expected, (x * w)[..., 1:].sum(axis=-1), rounding)
