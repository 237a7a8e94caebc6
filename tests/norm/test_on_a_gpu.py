"""Layer norm and RMS norm on the layers of real models. With `-s` it shows the bandwidth of each trial."""

import os
from pathlib import Path

import pytest

from hipfind.solvers.find import Finder, FindOptions
from hipfind.solvers.find.trial import Outcome
from hipfind.solvers.parse import parse_problem

pytestmark = pytest.mark.skipif(
    os.environ.get("TEST_TORCH_DEVICE", "cpu") == "cpu", reason="needs a GPU, and TEST_TORCH_DEVICE=cuda"
)
SUITE = Path(__file__).parents[2] / "benchmarks" / "suites" / "layernorms.txt"


def test_every_shortlisted_config_is_right():
    problems = [parse_problem(line) for line in SUITE.read_text().splitlines() if line.startswith("{")]
    failures = []
    with Finder("auto") as finder:
        for problem in problems:
            finder.prefetch(problem, FindOptions())
        for problem in problems:
            print(f"\n{problem.network_config}")
            trials = {trial.key: trial for trial in finder.find(problem, FindOptions())}.values()
            for trial in (each for each in trials if each.ok):
                bandwidth = f"{problem.moved_bytes / trial.time_us / 1e3:.0f} GB/s"
                print(f"  {trial.time_us:8.1f} us {bandwidth:>10} {trial.solver} {dict(trial.config)}")
            assert any(each.ok for each in trials), [each.message for each in trials]
            failures += [each.message for each in trials if each.outcome not in (Outcome.OK, Outcome.CUT_OFF)]
    assert failures == []
