"""The reduction solvers: on random shapes, on special values, and on sizes too large to run."""

import random
from functools import partial

import numpy as np
import pytest

from hipfind.kernels.device import CPU_FORMS
from hipfind.kernels.dtypes import DType
from hipfind.solvers.common import summing
from hipfind.solvers.find import FindOptions, shortlist
from hipfind.solvers.operations import reference_for
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.reduce import solvers
from hipfind.solvers.reduce.solvers import SOLVERS
from support.norm_cases import MI300X, applicable, random_reduce, run
from support.solver_checks import assert_right, assert_right_on_random

BY_ID = {solver.id: solver for solver in SOLVERS}
DYNAMIC = [solver for solver in SOLVERS if solver.dynamic]
NAN, INF = np.nan, np.inf


@pytest.mark.parametrize("solver", DYNAMIC, ids=lambda solver: solver.id)
@pytest.mark.parametrize(
    ("form", "fixed"),
    [
        (CPU_FORMS[0], {"dtype": DType.FP16, "op": "max", "indices": True}),
        (CPU_FORMS[1], {"dtype": DType.FP32, "op": "norm2"}),
        (CPU_FORMS[2], {"dtype": DType.FP64, "op": "mul"}),
        (CPU_FORMS[3], {"dtype": DType.BF16, "op": "amax", "indices": False, "propagate_nan": True}),
    ],
    ids=CPU_FORMS,
)
def test_dynamic_solvers_match_the_reference(solver, form, fixed):
    assert_right_on_random(partial(random_reduce, **fixed), solver, 12, forms=[form])


@pytest.mark.parametrize("solver", [solver for solver in SOLVERS if not solver.dynamic], ids=lambda solver: solver.id)
def test_static_solvers_match_the_reference(solver):
    assert_right_on_random(random_reduce, solver, 8)


@pytest.mark.parametrize("axes", ["0", "1", "0,1"])
@pytest.mark.parametrize(
    ("op", "function"),
    [
        (0, np.sum),
        (1, np.prod),
        (2, np.min),
        (3, np.max),
        (4, lambda x, axis: np.abs(x).max(axis)),
        (5, np.mean),
        (6, lambda x, axis: np.abs(x).sum(axis)),
        (7, lambda x, axis: np.sqrt(np.square(x).sum(axis))),
    ],
)
def test_each_operation_means_what_numpy_means(op, function, axes):
    problem = parse_problem(f"reduce -D 6,12 -R {axes} -O {op} -A 3 -B -2")
    x = np.random.default_rng(op).uniform(-2, 2, (6, 12)).astype(np.float32)
    y = run(problem, BY_ID["reduce_blockwise_dynamic"], x=x, y=0.25)["y"]
    np.testing.assert_allclose(y.ravel(), 3 * function(x.astype(float), problem.axes) - 0.5, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("propagate", "values", "indices"),
    [(0, [5, -INF, NAN, 2, -INF], [17, 0, 0, 90, 1]), (1, [5, -INF, NAN, NAN, NAN], [17, 0, 0, 33, 0])],
)
def test_ties_go_to_the_first_and_nans_follow_the_option(propagate, values, indices, transposed):
    x = np.zeros((5, 301))
    x[0, [17, 18, 130, 300]] = 5
    x[1], x[2], x[4] = -INF, NAN, -INF
    x[3, [33, 200]], x[3, 90], x[4, 0] = NAN, 2, NAN
    problem = parse_problem(f"reducefp16 -D {'301,5 -R 0' if transposed else '5,301 -R 1'} -O 3 -I 1 -N {propagate}")
    for solver in applicable(DYNAMIC, problem):
        found = run(problem, solver, x=x.T if transposed else x)
        np.testing.assert_array_equal(found["y"].ravel(), values, err_msg=solver.id)
        assert found["indices"].ravel().tolist() == indices, solver.id


def test_the_mean_of_many_large_halves_does_not_overflow():
    problem = parse_problem("reducefp16 -D 100000 -R 0 -O 5")
    x = np.random.default_rng(0).uniform(99, 101, 100_000)
    for solver in DYNAMIC:
        assert run(problem, solver, x=x)["y"].item() == 100, solver.id


def test_the_old_output_is_not_read_when_beta_is_zero():
    found = run(parse_problem("reduce -D 3,4 -R 1"), BY_ID["reduce_threadwise_dynamic"], y=NAN, alpha=2.0)
    assert found["y"].ravel().tolist() == [8, 8, 8]


@pytest.mark.parametrize("line", ["reduce -D 3,7,11,5 -R 1,2,3 -O 7", "reducefp16 -D 9,3,70 -R 0,2 -O 3 -I 1"])
def test_the_reference_agrees_with_itself_in_pieces(line, monkeypatch):
    problem = parse_problem(line)
    x = np.random.default_rng(0).integers(-9, 9, problem.x.lengths).astype(float)

    class Inputs:
        scalars = problem.scalars

        def take(self, name, selection):
            return x[np.ix_(*selection)]

    def expected():
        selection = tuple(map(np.arange, problem.y.lengths))
        return reference_for(problem).expected([*problem.operands][-1], selection, Inputs()).values

    whole = expected()
    monkeypatch.setattr(summing, "SLAB_ELEMENTS", 20)
    np.testing.assert_array_equal(expected(), whole)


def test_a_tensor_past_32_bits_gets_64_bit_indices_and_a_solver_without_workspace():
    problem = parse_problem("reduce -D 1,1,46342,46342 -R 2,3 -O 3")
    candidates, _ = shortlist(problem, MI300X, FindOptions())
    assert "multiblock" in candidates[0].solver.id
    assert all("#define INDEX hf::i64\n" in each.plan.steps[0].program.params.defines for each in candidates)
    assert shortlist(problem, MI300X, FindOptions(workspace_limit_bytes=0, dynamic_only=True))[0]


def test_more_results_than_one_dimension_of_a_grid_holds_can_be_launched():
    problem = parse_problem("reducefp16 -D 5000000000,2 -R 1")
    solver = BY_ID["reduce_threadwise_dynamic"]
    plan = solver.plan(problem, MI300X, solver.shortlist(problem, MI300X)[0])
    assert plan.fault(MI300X) is None
    assert np.prod(plan.steps[0].grid) * plan.steps[0].threads >= 5_000_000_000


def test_the_kernels_for_huge_tensors_are_right_on_small_ones(monkeypatch):
    monkeypatch.setattr(solvers, "index_type", lambda *counts: DType.INT64)
    monkeypatch.setattr("hipfind.solvers.common.shape._MOST_BLOCKS_ALONG_X", 3)
    for solver in DYNAMIC:
        assert_right_on_random(
            partial(random_reduce, dtype=DType.FP32, op="min", indices=True), solver, 8, CPU_FORMS[:1]
        )
    assert_right("reduce -D 9,67,33 -R 0,2 -O 3", BY_ID["reduce_multiblock_static"])


def test_any_shape_and_strides_use_the_same_dynamic_program_and_need_no_workspace():
    rng, programs = random.Random(0), set()
    for _ in range(200):
        problem = random_reduce(rng, dtype=DType.FP16, op="mean")
        candidates, _ = shortlist(problem, MI300X, FindOptions(dynamic_only=True))
        assert any(each.plan.workspace_bytes == 0 for each in candidates)
        programs |= {step.program for each in candidates for step in each.plan.steps}
    assert len(programs) == 1


@pytest.mark.parametrize("shape", ["4099,2051 -R 0", "4099,2051 -R 1", "128,64,57,57 -R 0,2,3", "256,2048,7,7 -R 2,3"])
def test_odd_sizes_are_read_in_whole_vectors(shape):
    candidates, _ = shortlist(parse_problem(f"reducefp16 -D {shape}"), MI300X, FindOptions(dynamic_only=True))
    assert any(each.plan.alignment_bytes == 16 for each in candidates)
