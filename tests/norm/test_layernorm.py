"""The spellings of layer norm and RMS norm, and their solvers against the reference and against PyTorch."""

from functools import partial

import numpy as np
import pytest

from hipfind.solvers.families import Family
from hipfind.solvers.norm.layer.solvers import SOLVERS
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.problem import ProblemError
from hipfind.solvers.registry import solver_for
from support.family_cases import of_x
from support.norm_cases import MI300X, random_row_norm, run
from support.solver_checks import assert_right, assert_right_on_random, finder
from support.tools import THOROUGH

both_norms = pytest.mark.parametrize("operation", ["layernorm", "rmsnorm"])


def dynamic(problem):
    return solver_for(problem, f"{problem.operation}_direct_dynamic")


@pytest.mark.parametrize("solver", SOLVERS, ids=lambda solver: solver.id)
def test_it_is_right_on_random_problems_and_configs(solver):
    assert_right_on_random(partial(random_row_norm, solver.operation), solver, cases=24 if THOROUGH else 3)


@pytest.mark.parametrize(("count", "lanes"), [(24, 8), (264, 64)], ids=["in registers", "in chunks"])
def test_a_block_sums_the_parameters_gradients_over_several_tiles(count, lanes):
    rows = 3 * finder().device.compute_units * 64 // lanes - 1
    problem = of_x("layernorm", (rows, count + (lanes == 64)), None, "fp32", direction="backward", saved=True)
    assert_right(problem, dynamic(problem), {"threads": 64, "lanes": lanes, "blocks_per_cu": 1})


@both_norms
def test_every_spelling_gives_the_problem_back(operation):
    problem = of_x(operation, (2, 3, 4, 5, 6, 7), None, axes=[-1, 2], direction="backward", residual=True)
    assert (problem.axes, problem.operands["dscale"].tensor.lengths) == ((2, 5), (4, 7))
    assert parse_problem(problem.network_config) == parse_problem(problem.to_json()) == problem
    assert of_x(operation, (2, 8), None).axes == (1,)


@pytest.mark.parametrize("axes", [[], [3], [-4], [2, -1]])
def test_axes_that_x_lacks_are_refused(axes):
    with pytest.raises(ProblemError, match="axes must be one or more different ones, from -3 to 2"):
        of_x("layernorm", (2, 3, 4), None, axes=axes)


def test_a_family_leaves_all_but_the_normalised_axes_open():
    assert Family.of(of_x("layernorm", (2, 12, 96), None)).open_axes == [0, 1]
    assert Family.of(of_x("rmsnorm", (1, 96, 8, 8), axes=[1])).open_axes == [2, 3]


@both_norms
def test_both_directions_match_pytorch_with_its_own_epsilon(operation):
    """The data is so small that epsilon decides the result. A gradient where the ReLU is off is infinite."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    given = {"x": torch.randn(3, 4, 6) / 1000, "residual": torch.randn(3, 4, 6), "scale": torch.randn(4, 6)}
    given |= {"bias": torch.randn(4, 6)} if operation == "layernorm" else {}
    x, residual, *parameters = (each.requires_grad_() for each in given.values())
    norm = torch.nn.functional.layer_norm if operation == "layernorm" else torch.nn.functional.rms_norm
    y = (norm(x, [4, 6], *parameters) + residual).relu()
    y.backward(dy := torch.randn_like(y).masked_fill(y == 0, torch.inf))

    inputs = {name: each.detach().numpy() for name, each in given.items()}
    fields = {"axes": [1, 2], "residual": True, "activation": "relu", "saved": True}
    forward, backward = (
        of_x(operation, x.shape, None, "fp32", direction=it, **fields) for it in ("forward", "backward")
    )
    got = run(forward, dynamic(forward), **inputs)
    np.testing.assert_allclose(got["y"], y.detach(), atol=1e-5)
    saved = {name: each for name, each in got.items() if name.startswith("saved")}
    got = run(backward, dynamic(backward), dy=dy.numpy(), **inputs, **saved)
    for name, leaf in given.items():
        np.testing.assert_allclose(got[f"d{name}"], leaf.grad, atol=1e-5 * leaf.grad.abs().max().item(), err_msg=name)


def test_a_constant_row_gives_exactly_its_bias():
    problem = of_x("layernorm", (3, 100), None, "fp32")
    x = np.array([[1000.1], [0.3], [-77777.7]], np.float32)
    assert (run(problem, dynamic(problem), x=x, bias=0.5)["y"] == 0.5).all()


@pytest.mark.parametrize(
    ("lengths", "layout", "axis"),
    [((64, 197, 768), None, 2), ((8192, 8192), None, 1), ((32, 96, 56, 56), "NHWC", 1), ((1, 384, 60, 104), "NCHW", 1)],
)
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_the_rows_of_usual_layers_are_read_once_and_in_whole_vectors(lengths, layout, axis, direction):
    problem = of_x("layernorm", lengths, layout, "bf16", axes=[axis], direction=direction)
    for solver in SOLVERS[:2]:
        defines = solver.plan(problem, MI300X, solver.shortlist(problem, MI300X)[0]).steps[0].program.params.defines
        assert {"#define CHUNKED 0", "#define VECTOR 8"} <= set(defines.splitlines())
