"""Whatever the input, a parser gives problems that read back the same, or a ProblemError."""

import json
import re

from hypothesis import given, settings
from hypothesis import strategies as st

from hipfind.solvers.operations import driver_command, miopen_key
from hipfind.solvers.parse import parse_problems
from hipfind.solvers.problem import ProblemError
from hipfind.solvers.spelling.workload import read_workload

LINES = """convfp16 -n 2 -c 8 -H 9 -W 7 -k 4 -p 1 -u 2 -g 2 -I NHWC -f NHWC -O NHWC
conv -_ 3 -n 1 -c 4 -! 5 -H 6 -W 7 -k 6 -m trans -u 2 -Y 1 -l 2
convint8 -c 8 -Z 1 -L 4 -U fp8 -F 1
bnormfp16 -n 4 -c 6 -H 5 -W 3 -m 1 -F 1 -s 1 -r 1 -L NHWC
bnorm -n 4 -c 6 -D 2 -H 5 -W 3 -F 0 -b 1
pool --input 2x5x7x9,NHWC -y 3 -x 3 -p 1 -q 1 -m max
reduce -D 6,3,28,8 -R 0,2 -O 3 -I 1"""
PROBLEMS = [problem for line in LINES.splitlines() for problem in parse_problems(line)]
TEXTS = [text for p in PROBLEMS for text in (p.network_config, driver_command(p), miopen_key(p)) if text]
WORDS = sorted({word for text in TEXTS for word in re.split(r"[ x:,]", text)})
NUMBERS = st.sampled_from([-1, 0, 1, 2, 3, 7, 2**31, 2**48, 2**64, 10**400])
VALUES = st.recursive(
    NUMBERS | st.floats() | st.booleans() | st.none() | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=7) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=2),
    max_leaves=7,
)
seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)


@st.composite
def damaged_texts(draw):
    parts = re.split(r"([ x:,-])", draw(st.sampled_from(TEXTS)))
    for _ in range(draw(st.integers(1, 3))):
        parts[draw(st.integers(0, len(parts) - 1))] = str(draw(NUMBERS | st.sampled_from(WORDS) | st.text(max_size=3)))
    return "".join(parts)


@st.composite
def damaged_objects(draw):
    parent = value = draw(st.sampled_from(PROBLEMS)).to_json()
    while True:
        key = draw(st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent))))
        if not (isinstance(parent[key], dict | list) and parent[key] and draw(st.booleans())):
            parent[key] = draw(NUMBERS | VALUES)
            return value
        parent = parent[key]


def check(spelling):
    try:
        problems = parse_problems(spelling)
    except ProblemError as error:
        assert 0 < len(str(error)) < 1000
        return
    for problem in problems:
        for again in (problem.network_config, json.dumps(problem.to_json())):
            assert parse_problems(again) == [problem]
        assert driver_command(problem) is None or problem in parse_problems(driver_command(problem))
        assert miopen_key(problem) != "" and problem.flops >= 0 and problem.features()


@seeded
@given(damaged_texts() | st.text())
def test_damaged_text(text):
    check(text)


@seeded
@given(damaged_objects())
def test_damaged_json(value):
    check(value)


@settings(seeded, max_examples=100)
@given(st.lists(damaged_texts() | damaged_objects().map(json.dumps) | st.text(), max_size=4))
def test_no_line_of_a_workload_stops_the_rest(lines):
    entries = read_workload("\n".join([*lines, "", PROBLEMS[0].network_config])).entries
    assert PROBLEMS[0] in [entry.problem for entry in entries]
