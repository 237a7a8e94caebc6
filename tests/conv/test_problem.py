"""Convolution problems in every spelling."""

import json
import random

import pytest

from hipfind.solvers.conv.miopen_key import FindKey, keys_of
from hipfind.solvers.operations import driver_command, miopen_key
from hipfind.solvers.parse import parse_problem, parse_problems
from hipfind.solvers.problem import ProblemError
from support.conv_shapes import random_conv
from support.miopen_data import miopen_data

SIZES = "-n 1 -c 8 -H 9 -W 9 -k 4"


def tensor(*lengths, **more):
    return {"lengths": list(lengths), "dtype": "fp32", **more}


def conv(x, w, **more):
    return {"operation": "conv", "x": x, "w": w, **more}


def test_every_spelling_reads_back_as_the_same_problem():
    with_lines = 0
    for seed in range(400):
        problem = random_conv(random.Random(seed))
        for spelling in (problem.network_config, problem.to_json(), json.dumps(problem.to_json())):
            assert parse_problem(spelling) == problem
            assert parse_problem(spelling).network_config == problem.network_config
        if line := driver_command(problem):
            with_lines += 1
            assert parse_problem(line) == problem
            assert parse_problem(miopen_key(problem)).geometry.x == problem.geometry.x
        assert str(FindKey.read(miopen_key(problem))) == miopen_key(problem)
    assert with_lines > 150


@pytest.mark.parametrize(
    ("line", "key"),
    [
        (
            "conv -n 128 -c 1024 -H 14 -W 14 -k 2048 -y 1 -x 1 -u 2 -v 2 -F 2",
            "2048-7-7-1x1-1024-14-14-128-0x0-2x2-1x1-0-NCHW-FP32-B",
        ),
        (
            "conv -_ 3 -n 2 -c 64 -! 1 -H 14 -W 12 -k 32 -@ 1 -p 1 -g 32 -F 4",
            "32-1-14-10-1x3x3-64-1-14-12-2-0x1x0-1x1x1-1x1x1-0-NCDHW-FP32-W_g32",
        ),
        (
            "convfp16 -m trans -n 1 -c 256 -H 9 -W 9 -k 512 -y 2 -x 2 -u 2 -v 2 -F 1",
            "256-9-9-2x2-512-18-18-1-0x0-2x2-1x1-0-NCHW-FP16-B",
        ),
        ("conv -m trans -n 1 -u 2 -v 2 -Y 1 -F 2", "32-66-65-3x3-3-32-32-1-0x0-2x2-1x1-0-NCHW-FP32-F"),
        ("conv -m trans -n 1 -F 4", "3-32-32-3x3-32-34-34-1-0x0-1x1-1x1-0-NCHW-FP32-W"),
        ("convbfp16 -I NHWC -O NHWC -y 1 -x 1 -F 1", "3-32-32-1x1-32-32-32-100-0x0-1x1-1x1-0-NHWC-NHWC-NHWC-BF16-F"),
        ("conv --out_layout nhwc -F 2", "32-30-30-3x3-3-32-32-100-0x0-1x1-1x1-0-NHWC-NCHW-NCHW-FP32-B"),
        ("convint8 -F 1", "3-32-32-3x3-32-30-30-100-0x0-1x1-1x1-0-NCHW-INT8INT8INT32-F"),
        ("convfp16 -U fp8 -R bf8 -F 2", "32-30-30-3x3-3-32-32-100-0x0-1x1-1x1-0-NCHW-FP16-B_cwBF8_coFP8"),
        ("conv -H 10 -W 10 -u 2 -v 1 -p 5 -z same -F 1", "3-10-10-3x3-32-4-10-100-0x1-2x1-1x1-0-NCHW-FP32-F"),
        ("conv -p 1 -q 1 -z valid -F 1", "3-32-32-3x3-32-30-30-100-0x0-1x1-1x1-0-NCHW-FP32-F"),
    ],
)
def test_miopen_keys(line, key):
    assert miopen_key(parse_problem(line)) == key


def test_the_perf_db_key_puts_depth_last():
    flat = FindKey.read("128-1-30070-1x12-128-1-60150-1-0x0-1x2-1x1-0-NCHW-BF16-B_g128")
    assert flat.perf_key == "2x128x1x30070x1x1x12x1x128x1x0x0x0x1x2x0x1x1x0x0x128xNCHWxBF16xB"
    deep = FindKey.read("256-131-34-34-3x3x3-256-129-32-32-1-0x0x0-1x1x1-1x1x1-0-NCDHW-BF16-F")
    assert deep.perf_key == "3x256x34x34x131x3x3x3x256x1x0x0x0x1x1x1x1x1x1x0x1xNCDHWxBF16xF"


@pytest.mark.parametrize(
    ("line", "directions"),
    [
        ("conv -c 8", ["forward", "backward_data", "backward_weights"]),
        ("-c 8 -F 5", ["forward", "backward_weights"]),
        (f"miopenConvolutionBackwardData: ./bin/MIOpenDriver conv {SIZES} -t 1", ["backward_data"]),
        (f"1 MIOpen 3.5: Command [LogCmdConvolution] MIOpenDriver.exe conv {SIZES} -F 4 -S 85", ["backward_weights"]),
    ],
)
def test_a_line_names_its_directions(line, directions):
    assert [problem.direction for problem in parse_problems(line)] == directions


def test_a_logged_transposed_line_gives_output_channels_per_group():
    flags = f"MIOpenDriver conv {SIZES} -g 2 -m trans -F 1"
    assert parse_problem(flags).y.lengths[1] == 4
    assert parse_problem(f"MIOpen(HIP): Command [LogCmdConvolution] {flags}").y.lengths[1] == 8


def test_solvers_see_a_transposed_forward_as_backward_data():
    g = parse_problem("conv -m trans -n 1 -c 4 -H 5 -W 6 -k 6 -g 2 -u 2 -F 1").geometry
    assert (g.direction, g.x_name, g.y_name) == ("backward_data", "y", "x")
    assert (g.x.lengths, g.w.lengths, g.y.lengths) == ((1, 6, 1, 11, 8), (4, 3, 1, 3, 3), (1, 4, 1, 5, 6))


def test_one_dimension_is_a_height_of_one():
    flat = parse_problem(conv(tensor(2, 4, 50), tensor(6, 4, 5), pads=[2], strides=[3]))
    assert flat == parse_problem("conv -n 2 -c 4 -H 1 -W 50 -k 6 -y 1 -x 5 -q 2 -v 3 -F 1")


def test_problems_that_share_an_output_size_have_two_network_configs():
    line = "convbfp16 -n 4 -c 896 -H 118 -W {} -k 896 -y 3 -x 3 -p 1 -q 1 -u 2 -v 2 -g 16 -F 2"
    even, odd = (parse_problem(line.format(width)) for width in (182, 181))
    assert keys_of(even)[0].perf_key == keys_of(odd)[0].perf_key
    assert even.network_config != odd.network_config


def test_strides_decide_the_layout():
    strides = [192, 1, 32, 4]
    assert parse_problem(conv(tensor(2, 4, 6, 8, strides=strides), tensor(3, 4, 1, 1))).layouts == ("NHWC",) * 3
    with pytest.raises(ProblemError, match=r"called NCHW.*NHWC"):
        parse_problem(conv(tensor(2, 4, 6, 8, strides=strides, layout="NCHW"), tensor(3, 4, 1, 1)))


def test_an_axis_of_length_one_decides_nothing():
    one, other = (
        parse_problem(conv(tensor(1, 63, 8, 8), tensor(63, 1, 3, 3, strides=strides), groups=63))
        for strides in ([9, 1, 3, 1], [9, 9, 3, 1])
    )
    assert one.network_config == other.network_config
    assert one.geometry.w.is_channels_first and one.geometry.w.is_channels_last


def test_where_both_layouts_fit_the_stated_one_leads_the_miopen_keys():
    line = "conv -H 1 -W 1 -y 1 -x 1 -F 1"
    plain, last = parse_problem(line), parse_problem(line + " -I NHWC -f NHWC -O NHWC")
    assert plain.network_config == last.network_config
    assert [key.layout for key in keys_of(plain)] == ["NCHW", "NHWC-NHWC-NHWC"]
    assert [key.layout for key in keys_of(last)] == ["NHWC-NHWC-NHWC", "NCHW"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("convint8 -F 1", "int8"),
        ("convfp8 -F 1", "fp8"),
        ("convfp16 -c 8 -Z 1 -L 4 -F 1", "vectorised"),
        ("convfp16 -T bf8 -F 1", "cast"),
    ],
)
def test_what_no_solver_takes_still_parses(line, cause):
    problem = parse_problem(line)
    assert cause in problem.unsupported()
    for spelling in (problem.network_config, problem.to_json(), driver_command(problem)):
        assert cause in parse_problem(spelling).unsupported()


@pytest.mark.parametrize(
    ("spelling", "cause"),
    [
        ("conv -c 5 -g 2", "group count 2"),
        ("conv -H 2 -y 5", "larger than the input"),
        ("conv -u 0", "strides must be"),
        ("conv -p -1", "pads must be"),
        ("conv -n 0", "at least 1"),
        ("conv -n 3x", "whole number"),
        ("conv -n32", "a space must separate"),
        ("conv -n 1 -c", "-c has no value"),
        ("conv -F 8", "forw"),
        ("conv -I NDHWC", "not a layout"),
        ("conv -m trans -Y 1", "below the stride"),
        ("convfp64 -F 1", "unknown base command"),
        ("conv -n 9999999 -c 9999999 -H 9999999", "limit"),
        (conv(tensor(1, 4, 8, 8), tensor(2, 3, 3, 3)), "x has 4 channels"),
        (conv(tensor(1, 3, 8, 8), tensor(2, 3, 3, 3), y=tensor(1, 2, 8, 8)), "1x2x6x6"),
        (conv(tensor(1, 3, 8, 8), tensor(2, 3, 3, 3), y=tensor(1, 2, 6, 6, strides=[0, 0, 6, 1])), "share an address"),
        (conv(tensor(1, 3, 8, 8), tensor(2, 3, 3, 3), padding=[1, 1]), "padding"),
    ],
)
def test_a_bad_problem_is_refused_with_its_cause(spelling, cause):
    with pytest.raises(ProblemError, match=cause):
        parse_problems(spelling)


def test_every_sample_convolution_line_parses():
    lines = {line for file in miopen_data("commands").glob("*/*") for line in file.read_text().splitlines()}
    lines = [line for line in lines if " conv" in line or line.startswith("-")]
    assert len(lines) > 1000
    for problem in (problem for line in lines for problem in parse_problems(line)):
        assert parse_problem(driver_command(problem)) == problem


def test_the_published_pairs_of_command_and_key():
    rows = [line.split("\t") for line in miopen_data("command_key_pairs.tsv").read_text().splitlines()[1:]]
    assert [miopen_key(parse_problem(row[0])) for row in rows] == [row[1] for row in rows] != []
