"""Pooling problems: their three spellings, and what is refused."""

import random

import pytest

from hipfind.kernels.dtypes import DType
from hipfind.solvers.operations import driver_command, miopen_key
from hipfind.solvers.parse import parse_problem, parse_problems
from hipfind.solvers.problem import ProblemError
from support.pooling_shapes import random_pooling

X = {"lengths": [2, 3, 10, 10], "dtype": "fp32"}


def test_every_spelling_reads_back_as_the_same_problem():
    rng = random.Random(0)
    for _ in range(300):
        problem = random_pooling(rng, packed=rng.random() < 0.5, large=rng.random() < 0.3)
        assert parse_problem(problem.network_config) == problem
        assert parse_problem(problem.to_json()) == problem
        if line := driver_command(problem):
            assert problem in parse_problems(line)
        else:
            is_ours_alone = problem.mode == "avg_padded" or problem.pad_mode == "ceil"
            assert is_ours_alone or (problem.x.rank, problem.index_mode) == (5, "mask")


def test_the_old_and_new_driver_forms_agree():
    options = " -y 3 -x 2 -p 1 -q 0 -u 1 -v 2 -m max -t 1"
    old = parse_problems("./bin/MIOpenDriver pool -n 8 -c 64 -H 12 -W 14" + options)
    assert old == parse_problems("pool -W 8x64x12x14" + options)
    assert old == parse_problems("pool --input 8x64x12x14,10752x168x14x1" + options)
    assert (old[0].strides, old[0].y.lengths) == ((2, 1), (8, 64, 6, 13))
    assert parse_problems("pool -d 3 -n 1 -c 2 -D 4 -H 5 -W 6") == parse_problems("pool --input 1x2x4x5x6,NCDHW")


@pytest.mark.parametrize(
    ("flags", "operands"),
    [
        ("-F 0", [["x", "y", "indices"], ["dy", "dx", "indices"]]),
        ("-F 1", [["x", "y"]]),
        ("-F 2", [["dy", "dx", "indices"]]),
        ("-m avg", [["x", "y"], ["dy", "dx"]]),
    ],
)
def test_a_line_names_its_directions(flags, operands):
    assert [list(problem.operands) for problem in parse_problems(f"pool --input 1x2x8x8 {flags}")] == operands


@pytest.mark.parametrize(("pad_mode", "size"), [("default", 6), ("same", 5), ("valid", 4)])
def test_padding_modes_set_the_output_size(pad_mode, size):
    problem = parse_problem(f"pool --input 2x3x10x10 -y 4 -x 4 -p 2 -q 2 -u 2 -v 2 -z {pad_mode} -F 1")
    assert problem.y.lengths == (2, 3, size, size)
    options = {"window": [4, 4], "pads": [2, 2], "strides": [2, 2], "pad_mode": pad_mode}
    assert parse_problem({"operation": "pooling", "x": X, **options}) == problem


def test_the_miopen_key_is_as_miopen_writes_it():
    problem = parse_problem("pool --input 8x64x112x112,NCHW -y 3 -x 3 -p 1 -q 1 -u 2 -v 2 -F 1")
    assert miopen_key(problem) == (
        "m1_dt1_ker3x3_str2x2_pad1x1_it0_im0_is0_xd8x64x112x112_xs802816x12544x112x1_yd8x64x56x56_ys200704x3136x56x1"
    )


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--input 1x1x20x20 -y 15 -x 17", "uint8 is too small for a window of 255"),
        ("--input 1x1x16x16 -M 1", "uint8 is too small for a plane of 256"),
        ("--input 1x1x64x32x32 -I miopenIndexUint16", "use uint32"),
        ("--input 1x1x2x127 -y 2 -M 1", None),
    ],
)
def test_an_index_type_must_exceed_the_positions(flags, reason):
    for problem in parse_problems(f"pool {flags}"):
        assert problem.unsupported() is None if reason is None else reason in problem.unsupported()


def test_a_logged_line_gets_the_index_type_that_the_logger_dropped():
    line = "MIOpen(HIP): Command [Pooling_logging_cmd] ./bin/MIOpenDriver pool -M 1 --input 1x1x20x20,400x400x20x1 -F 0"
    assert {problem.index_type for problem in parse_problems(line)} == {DType.UINT16}


@pytest.mark.parametrize(
    ("spelling", "cause"),
    [
        ("pool --input 1x1x4x4 -y 5", "larger than the padded input"),
        ("pool --input 1x1x4x4 -p 3", "nothing but padding"),
        ("pool --input 1x1x4x4 -u 0", "strides must be"),
        ("pool --input 1x4x4", "NxCxHxW"),
        ("pool --input 1x1x4x4,NHCX", "--input"),
        ("pool --input 1x1x4x4 --output 1x1x3x3", "padding modes give"),
        ("pool --input 1x2x4x4 --output 1x2x2x2,1x1x1x1", "overlap"),
        ("pool --input 1x1x4x4 --dinput 1x1x4x5", "--dinput"),
        ("pool -m median", "expected one of max, avg, avg_in"),
        ({"operation": "pooling", "x": X, "window": [3]}, "window must be 2 numbers"),
        ({"operation": "pooling", "x": X, "window": [3, 3], "mode": "avg", "index_type": "uint8"}, "only a max"),
        ({"operation": "pooling", "x": X, "window": [3, 3], "index_type": "fp32"}, "index type must be"),
    ],
)
def test_an_invalid_problem_is_refused_with_its_cause(spelling, cause):
    with pytest.raises(ProblemError, match=cause):
        parse_problems(spelling)
