"""A batchnorm's three spellings, and what its network config tells apart."""

import random

import pytest

from hipfind.kernels.dtypes import DType
from hipfind.solvers.operations import driver_command, miopen_key
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.problem import ProblemError
from support.miopen_data import miopen_data
from support.norm_cases import random_batchnorm

LOGGED = "MIOpen(HIP): Command [LogCmdBNorm] ./bin/MIOpenDriver "
SIZES = "-n 32 -c 3 -H 32 -W 32 -m 0"
X = {"lengths": [4, 5, 6, 7], "dtype": "fp16", "layout": "NHWC"}


def test_every_spelling_reads_back_as_the_same_problem():
    rng, lines = random.Random(0), 0
    for _ in range(600):
        problem = random_batchnorm(rng)
        assert parse_problem(problem.network_config) == parse_problem(problem.to_json()) == problem
        if line := driver_command(problem):
            assert parse_problem(line) == problem
            lines += 1
    assert lines > 30


def test_problems_that_miopen_files_under_one_key_have_different_network_configs():
    changes = ["", "-H 14 -W 56", "-n 9", "-m 0", "-F 1", "-r 0", "-I 1", "-L NHWC", "-D 1", "-F 0 -b 1"]
    problems = [parse_problem(f"bnorm -n 8 -c 4 -H 28 -W 28 -m 1 -F 2 -r 1 {change}") for change in changes]
    assert len({problem.network_config for problem in problems}) == len(changes)
    assert miopen_key(problems[0]) == miopen_key(problems[1]) == miopen_key(problems[2])


@pytest.mark.parametrize(
    ("typed", "same"),
    [
        ("bnorm", "bnorm -n 32 -c 3 -H 32 -W 32 -m 0 -F 1 -b 1 -L nchw"),
        ("bnorm -F 1 -r 1", LOGGED + f"bnorm {SIZES} --forw 1 -b 0 -s 1"),
        ("bnorm -F 1 -s 1", LOGGED + f"bnorm {SIZES} -I 0 --forw 1 -b 0 -s 1 --layout NCHW"),
        ("bnorm -F 2 -r 1", LOGGED + f"bnorm {SIZES} --forw 2 -b 0 -s 1"),
        ("bnorm -b 1 -s 1", LOGGED + f"bnorm {SIZES} --forw 0 -b 1 -r 1"),
        ("bnormfp16", "bnormfp16fp32"),
        ("bnorm -H 1 -W 1", "bnorm -H 1 -W 1 -L NHWC"),
        (
            "bnormfp16 -n 4 -c 5 -H 6 -W 7 -m 1 -b 1 -s 1 -L NHWC",
            {"operation": "batchnorm", "direction": "backward", "x": X},
        ),
    ],
)
def test_two_spellings_of_one_problem_give_one_network_config(typed, same):
    assert parse_problem(typed).network_config == parse_problem(same).network_config


def test_newer_logs_can_have_16_bit_scales():
    operands = parse_problem(LOGGED + f"bnormbfp16fp32 {SIZES} -I 0 --forw 2 -b 0 -r 1 --layout NCHW").operands
    assert (operands["scale"].tensor.dtype, operands["mean"].tensor.dtype) == (DType.BF16, DType.FP32)


@pytest.mark.parametrize(
    ("flags", "key"),
    [
        ("-F 2", "fp160fp321fp640fbf160fmix0mode1HWdims3136C64layoutNCHW"),
        ("-F 1", "variant1gx65536gy1xl1024yl1ldsgcn16rs1rr1fp160fp321fp640fbf160fmix0single1n32c64hw3136layoutNCHW"),
    ],
)
def test_the_miopen_key(flags, key):
    assert miopen_key(parse_problem(f"bnorm -n 32 -c 64 -H 56 -W 56 -m 1 -s 1 -r 1 {flags}")) == key


@pytest.mark.parametrize(
    ("spelling", "cause"),
    [
        ("bnorm -A 2", "only alpha 1"),
        ("bnorm -f 2", "tanh"),
        ("bnorm -m 2", "mode"),
        ("bnorm -c 0", "at least 1"),
        ("bnorm -D 4 -L NHWC", "5 axes"),
        ("bnormint8", "unknown base command"),
        ({"direction": "training", "x": {"lengths": [4], "dtype": "fp32"}}, "2 to 5 axes"),
        ({"direction": "training", "x": X, "y": X | {"lengths": [4, 5, 7, 6]}}, "the lengths of x"),
        ({"direction": "training", "x": X, "y": X | {"layout": None, "strides": [0, 1, 35, 5]}}, "share an address"),
        ({"direction": "training", "x": X, "dy": X}, "the others take x and y"),
        ({"direction": "backward", "x": X, "running": True}, "not running ones"),
    ],
)
def test_a_bad_problem_is_refused_with_its_cause(spelling, cause):
    with pytest.raises(ProblemError, match=cause):
        parse_problem(spelling if isinstance(spelling, str) else {"operation": "batchnorm"} | spelling)


def test_mixed_data_types_parse_and_are_unsupported():
    problem = parse_problem({"operation": "batchnorm", "direction": "training", "x": X, "y": X | {"dtype": "fp32"}})
    assert "fp16 with fp32 is unsupported" in problem.unsupported()


def test_miopens_sample_lines_all_use_their_statistics():
    lines = miopen_data("commands/mituna/batch_norm.txt").read_text().splitlines()
    problems = [parse_problem(line) for line in lines if line.strip()]
    assert {(each.direction, each.saved, each.running) for each in problems} == {
        ("training", True, True),
        ("inference", False, True),
        ("backward", True, False),
    }
