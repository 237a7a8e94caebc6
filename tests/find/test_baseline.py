"""PyTorch's own operation, verified and timed beside the trials."""

import pytest

from hipfind.solvers.operations import OPERATIONS
from hipfind.solvers.parse import parse_problem, parse_problems
from hipfind.solvers.registry import examples
from support.planted import SMALL
from support.solver_checks import finder

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("operation", OPERATIONS)
def test_pytorch_agrees_with_the_reference_wherever_it_has_the_operation(operation):
    problems = [problem for spelling in examples(operation) for problem in parse_problems(spelling)]
    baselines = {problem.network_config: finder().baseline(problem) for problem in problems}
    reasons = {key: each.reason for key, each in baselines.items() if each.time_us is None}
    assert not {key: reason for key, reason in reasons.items() if "does not compute" not in reason}
    assert len(reasons) <= len(problems) // 3, reasons
    assert {each.version for each in baselines.values()} == {torch.__version__}


def test_a_stall_is_given_up_and_the_next_baseline_is_measured():
    stalled = finder().baseline(parse_problem("conv -n 8 -c 64 -H 56 -W 56 -k 64 -F 1"), limit_s=0)
    assert (stalled.time_us, stalled.reason) == (None, "PyTorch stalled, and was given up after 0 s")
    assert not stalled.lasting
    assert finder().baseline(parse_problem(SMALL)).time_us > 0


def test_a_baseline_holds_only_for_the_settings_that_it_was_timed_under(monkeypatch):
    baseline = finder().baseline(parse_problem(SMALL), deterministic=True)
    assert (baseline.holds_here(deterministic=True), baseline.holds_here(deterministic=False)) == (True, False)
    monkeypatch.setenv("PYTORCH_MIOPEN_SUGGEST_NHWC", "1")
    assert not baseline.holds_here(deterministic=True)
