"""Which problems a family holds, and what it is called."""

import pytest

from hipfind.solvers.families import Family, sizes_of
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.problem import ProblemError
from support.family_cases import conv, of_x, usual_problems


def test_the_key_is_the_network_config_with_open_batch_and_image_lengths():
    family = Family.of(conv((1, 8, 20, 30), (4, 8, 3, 3), "NHWC", bias=True))
    assert family.key == (
        "conv-forward-x:1x8x*x*:NHWC:fp16-w:4x8x3x3:NHWC:fp16-y:1x4x*x*:NHWC:fp16"
        "-pads:0x0-strides:1x1-dilations:1x1-groups:1-bias:1"
    )
    assert family.at((1, 8, 7, 9)) == conv((1, 8, 7, 9), (4, 8, 3, 3), "NHWC", bias=True)


@pytest.mark.parametrize("sizes", [(2, 8, 7, 9), (1, 16, 7, 9), (1, 8, 3, 9), (1, 8, 2, 9), (1, 8, 7)])
def test_sizes_that_change_a_fixed_length_or_shrink_an_open_one_to_one_are_refused(sizes):
    with pytest.raises(ProblemError):
        Family.of(conv((1, 8, 20, 30), (4, 8, 3, 3))).at(sizes)


def test_an_axis_that_a_window_shrinks_to_one_is_fixed():
    family = Family.of(of_x("pooling", (4, 8, 7, 7), window=[7, 7], mode="avg"))
    assert "x:*x8x7x7:" in family.key
    assert family.open_axes == [0]


def test_output_padding_and_padding_modes_tell_families_apart():
    def transposed(length, extra):
        y = {"lengths": [2, 4, 2 * length + 1 + extra, 2 * length + 1], "dtype": "fp16"}
        return conv((2, 8, length, length), (8, 4, 3, 3), transposed=True, strides=[2, 2], y=y)

    def pooled(length, pad_mode):
        return of_x("pooling", (2, 8, length, length), window=[3, 3], strides=[2, 2], pad_mode=pad_mode)

    problems = [transposed(5, 0), transposed(5, 1), pooled(8, "default"), pooled(8, "same")]
    larger = [transposed(9, 0), transposed(9, 1), pooled(14, "default"), pooled(14, "same")]
    assert len({Family.of(each).key for each in problems}) == 4
    for problem, other in zip(problems, larger, strict=True):
        assert Family.of(problem).members(each.network_config for each in larger) == [other]


def test_tensors_with_gaps_have_no_family():
    x = {"lengths": [4, 8], "strides": [16, 1], "dtype": "fp32"}
    assert Family.of(parse_problem({"operation": "reduce", "op": "add", "axes": [1], "x": x})) is None


def test_a_slice_of_channels_has_a_family_for_each_width_of_its_buffer():
    def sliced(batch, room):
        y = {"lengths": [batch, 4, 5, 6], "strides": [30 * room, 1, 6 * room, room], "dtype": "fp16"}
        return conv((batch, 8, 5, 6), (4, 8, 1, 1), "NHWC", y=y)

    family, others = Family.of(sliced(2, 16)), [sliced(3, 4), sliced(3, 16), sliced(3, 24)]
    assert "-y:*x4x*x*:NHWCof16:fp16-" in family.key
    assert family.members(each.network_config for each in others) == [sliced(3, 16)]


def test_each_family_picks_its_own_members_out_of_many():
    problems = list(usual_problems())
    families = [Family.of(problem) for problem in problems]
    larger = [
        family.at([length + 3 * (axis in family.open_axes) for axis, length in enumerate(sizes_of(problem))])
        for family, problem in zip(families, problems, strict=True)
    ]
    texts = [each.network_config for each in problems + larger]
    for family, problem, other in zip(families, problems, larger, strict=True):
        assert Family.of(other) == family
        assert family.members(texts) == [problem, other]
