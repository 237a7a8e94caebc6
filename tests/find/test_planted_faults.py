"""A wrong, hanging or crashing kernel costs one trial, is recorded as such, and never wins."""

from dataclasses import replace

import pytest

from hipfind.kernels.tensor import Tensor
from hipfind.solvers.find import Finder, FindOptions, rank, rejections
from hipfind.solvers.find.trial import Outcome
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.registry import registered
from support.planted import SAMPLED, SMALL, Fault, Planted
from support.solver_checks import assert_right, finder


def find_among(problem, *solvers):
    """The last trial of each solver, and the ranking."""
    options = FindOptions(solvers=frozenset(solver.id for solver in solvers))
    with registered(*solvers):
        trials = {trial.solver: trial for trial in finder().find(parse_problem(problem), options)}
    return trials, [trial.solver for trial in rank(trials.values(), options)]


@pytest.mark.parametrize("problem", [SMALL, SAMPLED])
def test_the_kernel_is_right_without_a_fault(problem):
    assert 0 < assert_right(problem, Planted()).max_error < 1e-6


@pytest.mark.parametrize(
    ("fault", "problem", "cause"),
    [
        (Fault.SWAPPED_STRIDES, SMALL, "checked are wrong"),
        (Fault.SWAPPED_STRIDES, SAMPLED, "checked are wrong"),
        (Fault.UNWRITTEN_TAIL, SMALL, "y[1, 3, 4, 6] is nan"),
        (Fault.UNWRITTEN_TAIL, SAMPLED, "y[4, 36, 100, 102] is nan"),
        (Fault.UNWRITTEN_MIDDLE, SAMPLED, "never written"),
        (Fault.STALE_WORKSPACE, SMALL, "is nan"),
        (Fault.READ_PAST_THE_END, SMALL, "is nan"),
        (Fault.PAST_THE_END, SMALL, "outside y: 1 elements, the last at offset 280"),
        (Fault.BEFORE_THE_START, SMALL, "outside y: 1 elements, the last at offset -1"),
        (Fault.PAST_THE_WORKSPACE, SMALL, "outside the workspace"),
        (Fault.CHANGED_INPUT, SMALL, "changed the input x: 1 elements, the last at offset 3"),
    ],
)
def test_a_wrong_result_is_named(fault, problem, cause):
    trial = finder().check(parse_problem(problem), Planted(fault))
    assert (trial.outcome, trial.time_us) == (Outcome.WRONG_RESULT, None)
    assert cause in trial.message


def test_a_write_to_a_gap_of_the_output_is_caught():
    packed = parse_problem(SMALL)
    problem = replace(packed, y=Tensor(packed.y.lengths, (150, 35, 7, 1), packed.y.dtype))
    assert_right(problem, Planted())
    assert (
        "outside y: 1 elements, the last at offset 149" in finder().check(problem, Planted(Fault.WRITTEN_GAP)).message
    )


@pytest.mark.parametrize("wrong_one_first", [False, True])
def test_one_wrong_element_outside_the_sample_is_caught_in_either_order(wrong_one_first):
    wrong = Planted(Fault.WRONG_MIDDLE, estimate=0.5 if wrong_one_first else 2.0)
    trials, ranking = find_among(SAMPLED, wrong, Planted())
    assert trials[wrong.id].outcome is Outcome.WRONG_RESULT
    assert ranking == ["planted_none"]


def test_a_crash_between_two_results_does_not_hide_one_wrong_element():
    wrong = Planted(Fault.WRONG_MIDDLE, estimate=3.0)
    trials, ranking = find_among(SAMPLED, Planted(), Planted(Fault.CRASH, estimate=2.0), wrong)
    assert (trials[wrong.id].outcome, ranking) == (Outcome.WRONG_RESULT, ["planted_none"])


def test_a_find_outlives_a_crash_and_a_hang():
    crash, hang = Planted(Fault.CRASH, estimate=0.5), Planted(Fault.ENDLESS_LOOP, estimate=2.0)
    trials, ranking = find_among(SMALL, crash, Planted(), hang, Planted(Fault.SLOW, estimate=3.0))
    assert ranking == ["planted_none", "planted_slow"]
    assert (trials[crash.id].outcome, trials[hang.id].outcome) == (Outcome.FAULT, Outcome.TIMED_OUT)
    with registered(crash):
        reasons = dict(rejections(parse_problem(SMALL), finder().device, FindOptions(), trials.values()))
    assert reasons[crash.id] == "fault: the runner process died (Segmentation fault)"


def test_a_hang_with_nothing_to_compare_it_with_meets_the_limit():
    with Finder("cpu", timeout_s=0.2) as impatient:
        trial = impatient.check(parse_problem(SMALL), Planted(Fault.ENDLESS_LOOP))
    assert (trial.outcome, trial.bound_us) == (Outcome.TIMED_OUT, None)


def test_a_kernel_that_does_not_compile_gives_the_compilers_message(tmp_path):
    broken = Planted()
    broken.files = (tmp_path / "broken.hip",)
    broken.files[0].write_text("HF_KERNEL(planted, 64, float* x) { x[0] = no_such_name; }\n")
    trial = finder().check(parse_problem(SMALL), broken)
    assert trial.outcome is Outcome.COMPILE_ERROR
    assert "broken.hip:1" in trial.message
    assert "no_such_name" in trial.message
