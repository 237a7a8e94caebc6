"""Linear layers: their spellings, their reference, and the convolutions that stand for them."""

import random
from dataclasses import replace

import numpy as np
import pytest

from hipfind.kernels.tensor import Tensor
from hipfind.solvers.families import Family, at_other_batch
from hipfind.solvers.find.trial import Outcome
from hipfind.solvers.operations import reference_for
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.problem import ProblemError
from hipfind.solvers.registry import solver_for
from hipfind.solvers.solver import Solver
from support.family_cases import tensor
from support.linear_cases import random_linear
from support.solver_checks import assert_right, assert_right_on_random, finder
from support.tools import THOROUGH


def linear(x, w, **fields):
    return parse_problem({"operation": "linear", "x": tensor(x), "w": tensor(w), **fields})


SMALL = linear((2, 3, 8), (5, 8), bias=True, activation="relu")
NAIVE = solver_for(SMALL, "linear_naive")


def test_both_spellings_parse_back():
    assert SMALL.network_config == "linear-forward-x:2x3x8:fp16-w:5x8:fp16-y:2x3x5:fp16-bias:1-activation:relu"
    rng = random.Random(0)
    for problem in (random_linear(rng) for _ in range(100)):
        assert parse_problem(problem.network_config) == parse_problem(problem.to_json()) == problem


def test_tensors_have_the_names_of_a_convolutions():
    assert list(SMALL.operands) == ["x", "w", "y", "bias"]
    for direction, written in (("backward_data", "dx"), ("backward_weights", "dw")):
        operands = linear((2, 3, 8), (5, 8), direction=direction).operands
        assert [name for name, each in operands.items() if each.access == "out"] == [written]
        assert operands["dy"].tensor.lengths == (2, 3, 5)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"w": tensor((5, 7))}, "8 features, but w"),
        ({"w": tensor((5, 8, 1))}, "w must have 2 axes"),
        ({"y": tensor((6, 5))}, "y must have the lengths 2x3x5"),
        ({"y": tensor((2, 3, 5)) | {"strides": [5, 5, 1]}}, "share an address"),
        ({"direction": "backward_data"}, "belong to forward"),
        ({"math": "tf32"}, "for fp32"),
        ({"pads": [0]}, "pads"),
    ],
)
def test_a_contradiction_is_refused_with_its_cause(fields, cause):
    with pytest.raises(ProblemError, match=cause):
        parse_problem(SMALL.to_json() | fields)


def test_what_no_kernel_can_take_is_valid_but_unsupported():
    assert "fp64 is unsupported" in parse_problem(SMALL.network_config.replace("fp16", "fp64")).unsupported()
    packed = linear((2, 2, 2, 2, 2, 8), (5, 8))
    assert packed.unsupported() is None
    assert "cannot be merged" in replace(packed, x=replace(packed.x, strides=(8, 16, 32, 64, 128, 1))).unsupported()


def test_its_family_leaves_the_leading_axes_open():
    family = Family.of(SMALL)
    assert family.key == "linear-forward-x:*x*x8:fp16-w:5x8:fp16-y:*x*x5:fp16-bias:1-activation:relu"
    assert family.at((7, 90, 8)) == linear((7, 90, 8), (5, 8), bias=True, activation="relu")
    assert at_other_batch(SMALL).x.lengths == (1, 3, 8)
    assert at_other_batch(linear((8,), (5, 8))) is None


class Arrays:
    def __init__(self, problem, generator):
        self.scalars = problem.scalars
        self.arrays = {name: generator.normal(size=it.tensor.lengths) for name, it in problem.operands.items()}

    def take(self, name, selection):
        return self.arrays[name][np.ix_(*selection)]


def test_the_reference_is_pytorchs_function_and_its_gradients():
    torch = pytest.importorskip("torch")
    from hipfind.solvers.common.baseline import activate

    rng, generator = random.Random(1), np.random.default_rng(1)
    for problem in (random_linear(rng) for _ in range(60)):
        inputs = Arrays(problem, generator)
        given = {name.removeprefix("d"): torch.tensor(it, requires_grad=True) for name, it in inputs.arrays.items()}
        y = torch.nn.functional.linear(given["x"], given["w"]) * given.get("scale", 1) + given.get("bias", 0)
        y = activate(problem.activation, y + given.get("residual", 0), problem.scalars.get("slope", 0))
        y.backward(given["y"])
        [name] = (name for name, operand in problem.operands.items() if operand.access == "out")
        right = (y.detach() if name == "y" else given[name[1:]].grad).numpy()
        selection = tuple(np.unique(generator.integers(length, size=3)) for length in right.shape)
        expected = reference_for(problem).expected(name, selection, inputs)
        np.testing.assert_allclose(expected.values, right[np.ix_(*selection)], atol=1e-9)


@pytest.mark.parametrize(
    ("solver", "cases", "forms"),
    [
        ("linear_naive", 40 if THOROUGH else 8, ["gfx942"]),
        ("linear_igemm", 12 if THOROUGH else 2, ["gfx1100", "gfx942"]),
        *([("linear_igemm_dynamic", 8, ["gfx1201", "sm90"])] * THOROUGH),
        *([("linear_boxes", 6, ["sm90"])] * THOROUGH),
    ],
)
def test_it_is_right_with_any_leading_axes_and_strides(solver, cases, forms):
    assert_right_on_random(random_linear, solver_for(SMALL, solver), cases, forms)


class Mistaken(Solver):
    """It computes a problem that differs in these fields."""

    id, operation, files, takes_fused = "mistaken", "linear", NAIVE.files, True

    def __init__(self, changes):
        self.changes = changes

    def estimate_us(self, problem, device, config):
        return 1.0

    def plan(self, problem, device, config):
        other = replace(problem, **self.changes)
        return NAIVE.plan(other, device, NAIVE.shortlist(other, device)[0])


@pytest.mark.parametrize(
    "changes",
    [
        {"x": Tensor((2, 3, 8), (8, 16, 1), SMALL.dtype)},
        {"w": Tensor((5, 8), (1, 5), SMALL.dtype)},
        {"activation": "relu6"},
    ],
    ids=["rows in another order", "transposed weights", "a similar activation"],
)
def test_a_planted_mistake_is_caught(changes):
    assert_right(SMALL, Mistaken({}))
    assert finder().check(SMALL, Mistaken(changes)).outcome == Outcome.WRONG_RESULT
