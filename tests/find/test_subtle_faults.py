"""Kernels that are right on ordinary random data, or on one launch, and must still never win."""

import pytest

from hipfind.solvers.find import FindOptions, rank
from hipfind.solvers.find.trial import Outcome
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.registry import registered
from support.solver_checks import assert_right, finder
from support.subtle import Fault, Subtle

SUM = "reduce -D 16,300 -R 1 -O 0"
MAXIMUM = "reducebfp16 -D 16,8192 -R 1 -O 3 -N 1"
MINIMUM = "reduce -D 16,300 -R 1 -O 2 -N 1"


@pytest.mark.parametrize("problem", [SUM, MAXIMUM, MINIMUM])
def test_the_kernel_is_right_without_a_fault(problem):
    assert assert_right(problem, Subtle(Fault.NONE)).max_error < 1e-6


@pytest.mark.parametrize(
    ("fault", "problem", "cause"),
    [
        (Fault.HALF_OF_THE_ROW, MAXIMUM, "a wide range"),
        (Fault.SKIPS_THE_LAST, MAXIMUM, "a lone extreme"),
        (Fault.SKIPS_THE_FIRST, MAXIMUM, "a lone extreme"),
        (Fault.IGNORES_NAN, MINIMUM, "NaNs"),
        (Fault.FINITE_START, "reduce -D 64,20 -R 1 -O 3 -N 1", "infinities"),
        (Fault.CLAMPS, SUM, "a wide range"),
        (Fault.KEEPS_ITS_RESULT, SUM, "a wide range"),
        (Fault.NEEDS_MORE_ALIGNMENT, SUM, "a wide range"),
        (Fault.EVERY_FOURTH_LAUNCH, SUM, "y"),
        (Fault.FIRST_LAUNCH_ONLY, SUM, "y"),
        (Fault.IDLE_AFTER_THE_FIRST, SUM, "y"),
        (Fault.CHANGING_BITS, SUM, "claims to be deterministic"),
    ],
)
def test_it_is_caught_with_no_rival_to_compare_it_with(fault, problem, cause):
    solver = Subtle(fault)
    options = FindOptions(solvers=frozenset({solver.id}))
    with registered(solver):
        *_, trial = finder().find(parse_problem(problem), options)
    assert (trial.outcome, rank([trial], options)) == (Outcome.WRONG_RESULT, [])
    assert cause in trial.message


def test_bits_may_change_where_a_kernel_says_so():
    assert not assert_right(SUM, Subtle(Fault.CHANGING_BITS, deterministic=False)).deterministic
