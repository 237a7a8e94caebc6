"""A reduction's three spellings, and what its network config tells apart."""

import random

import pytest

from hipfind.solvers.operations import driver_command, miopen_key
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.problem import ProblemError
from support.norm_cases import random_reduce

X = {"lengths": [4, 5, 6], "dtype": "fp16"}


def test_every_spelling_reads_back_as_the_same_problem():
    rng, lines = random.Random(0), 0
    for _ in range(600):
        problem = random_reduce(rng)
        assert parse_problem(problem.network_config) == parse_problem(problem.to_json()) == problem
        if line := driver_command(problem):
            assert parse_problem(line) == problem
            lines += 1
    assert lines > 10


def test_problems_that_miopen_files_under_one_key_have_different_network_configs():
    changes = ["", "-R 1", "-R 0,1", "-O 2", "-I 1", "-N 1", "-C 6", "-C 0", "-A 2", "-B 0.5", "-D 8,8,9"]
    problems = [parse_problem(f"reducefp16 -D 8,8,8 -R 0 -O 3 {change}") for change in changes]
    assert len({problem.network_config for problem in problems}) == len(changes)
    assert miopen_key(problems[0]) == miopen_key(problems[1])


@pytest.mark.parametrize(
    ("typed", "same"),
    [
        ("reduce", "reduce -D 100,60,16,240 -R 2,0 -O 0 -C 1"),
        ("reduce -D 4,1,6 -R 2", "MIOpen(HIP): Command [LogCmdRedux] ./bin/MIOpenDriver reducefp -D 4,1,6 -R 1,2"),
        ("reduce -O 5", "reduce -O 5 -I 1 -N 1"),
        ("reduce -O 3 -I 1", "reduce -O 3 -I 1 -A 2 -B 3"),
        ("reducefp64 -C 6", "reducefp64 -C 1"),
        ("reducefp16 -D 4,5,6 -R 1 -O 7", {"operation": "reduce", "op": "norm2", "x": X, "axes": [1]}),
    ],
)
def test_two_spellings_of_one_problem_give_one_network_config(typed, same):
    assert parse_problem(typed).network_config == parse_problem(same).network_config


def test_the_miopen_key():
    assert miopen_key(parse_problem("reduce -D 64,3,280,81 -R 0")) == "111_TUN_256_8_2_2_0_O_00I4_RED1_BSIZE_256"


@pytest.mark.parametrize(
    ("spelling", "cause"),
    [
        ("reduce -D 4,5 -R 2", "from 0 to 1"),
        ("reduce -D 4,5 -R 1,1", "different numbers"),
        ("reduce -D 4,0 -R 1", "at least 1"),
        ("reduce -O 8", "ReduceOp"),
        ("reduce -A nan", "finite"),
        ("reduce-forward-op:median-x:4x5:fp32-y:4x1:fp32-compute:fp32", "one of add, mul"),
        ("reduce-forward-op:add-x:4x5:fp32-y:4x5:fp32-compute:fp32", "at least one axis"),
        ("reduce-forward-op:add-x:4x5:fp32-y:2x1:fp32-compute:fp32", "y must have the lengths"),
        ("reduce-forward-op:add-x:4x5:fp32-y:4x1:0x1:fp32-compute:fp32", "share an address"),
        ({"operation": "reduce", "op": "add", "x": X}, "needs axes"),
        ({"operation": "reduce", "op": "add", "x": X, "axes": [0], "y": X}, "those axes give"),
        ({"operation": "reduce", "op": "add", "x": X, "axes": [0], "indices": True}, "only min, max and amax"),
    ],
)
def test_a_bad_problem_is_refused_with_its_cause(spelling, cause):
    with pytest.raises(ProblemError, match=cause):
        parse_problem(spelling)


@pytest.mark.parametrize(
    ("line", "cause"), [("reduceint8", "int8 is unsupported"), ("reduce -D 46342,46342 -R 0,1 -O 3 -I 1", "32 bits")]
)
def test_what_no_solver_takes_still_parses_and_says_why(line, cause):
    assert cause in parse_problem(line).unsupported()
