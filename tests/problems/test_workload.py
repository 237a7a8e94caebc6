"""Workloads: logs, lists and JSON Lines, as users really keep them."""

import io
import json

import pytest

from hipfind.service.cli.workloads import read_files
from hipfind.solvers.operations import driver_command, miopen_key
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.spelling.workload import MAX_LISTED, TooManyProblemsError, read_workload
from support.miopen_data import miopen_data

A = "conv -n 2 -c 8 -H 9 -W 9 -k 4 -y 3 -x 3 -F 1"
B = "convfp16 -n 4 -c 8 -H 7 -W 7 -k 4 -y 1 -x 1 -F 2"
LOG = f"""Epoch 1 {{'loss': 0.5}}
MIOpen(HIP): Command [LogCmdFindConvolution] ./bin/MIOpenDriver {A} -t 1
MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver {A} -t 1
 10%|#   | 1/10\r 20%|##  | 2/10\r4711 MIOpen(HIP) 12.5: Command [LogCmdConvolution] ./bin/MIOpenDriver {A} -t 1
MIOpen(HIP): Command [LogCmdActivation] ./bin/MIOpenDriver activ -n 2 -m 3

MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver conv -n 2 -c
MIOpen(HIP): Command [LogCmdFindConvolution] ./bin/MIOpenDriver {B} -t 1
"""


def entries(source):
    return [(entry.problem, entry.calls, entry.line) for entry in read_workload(source).entries]


def test_a_log_gives_call_counts_in_which_finds_do_not_count():
    assert entries(LOG) == [(parse_problem(A), 2, 2), (parse_problem(B), 1, 8)]


def test_skipped_lines_are_reported_by_number_and_kind():
    skipped = read_workload(LOG).skipped
    assert [(s.line, s.kind) for s in skipped if s.kind != "noise"] == [(5, "other_operation"), (7, "unreadable")]
    assert {s.line for s in skipped if s.kind == "noise"} == {1, 4}
    assert skipped[-1].reason == "-c has no value"


def test_all_spellings_of_a_problem_add_up():
    problem = parse_problem(A)
    lines = [
        A,
        f'"MIOpenDriver {A}"',
        A.removeprefix("conv "),
        problem.network_config,
        miopen_key(problem),
        json.dumps(problem.to_json()),
        json.dumps(problem.to_json() | {"calls": 10}),
        json.dumps({"problem": driver_command(problem), "calls": 100}),
        f"   1000 ./bin/MIOpenDriver {A}",
        f"# MIOpenDriver {A}",
    ]
    assert entries("\n".join(lines)) == [(problem, 1116, 1)]


def test_a_count_in_json_may_be_a_float_or_text():
    workload = read_workload("\n".join(json.dumps({"problem": A, "calls": calls}) for calls in (12.0, "30", 1.5, True)))
    assert [entry.calls for entry in workload.entries] == [42]
    assert [(each.line, "whole number" in each.reason) for each in workload.skipped] == [(3, True), (4, True)]


SPELLINGS = [A, f"./bin/MIOpenDriver {A}", parse_problem(A).network_config, miopen_key(parse_problem(A))]
LOGGED = f"MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver {A} -t 1"
COUNT, LABEL = "read as its count", "a line number, so the line is one call"


def reading(text):
    workload = read_workload(text)
    assert ([entry.problem for entry in workload.entries], workload.skipped) == ([parse_problem(A)], []), text
    return workload.entries[0].calls, " ".join(workload.notes)


@pytest.mark.parametrize(
    ("form", "calls", "note"),
    [
        *((form, 40, COUNT) for form in ("40\t{}", "  40 {}", "40 {}", "     40 {}", "40,{}", '40;"{}"', "40.0 {}")),
        *((form, 40, COUNT) for form in ("| 40 | `{}` |", "{}\t40", "{},40", '"{}",40', "('{}', 40)", '["{}", 40]')),
        *((form, 40, "") for form in ("40x {}", "40 \xd7 {}", "40 calls: {}", "calls=40 {}", "{} x40", "3. {} x 40")),
        *((form, 40, "") for form in ("{}  # 40 calls", "{} (40 times)", "{}, count: 40")),
        *((form, 40, "") for form in (",command,calls\n0,{},40", 'Count;Time;Line\r\n40;7;"{}"\r\n')),
        *((form, 1, LABEL) for form in ("40: {}", "40:{}", "[40] {}", "40. {}", "40) {}", "    40\t{}", "0 {}")),
        *((form, 40, COUNT) for form in ("{} 40", "{} = 40", "{} (40)")),
        ("(40x) {}", 40, ""),
        ('     20 {{"problem": "{}", "calls": 2}}', 40, COUNT),
        ("1,200 {}", 1200, COUNT),
        ("1.200 {}", 1, LABEL),
        ("rank,command\n40,{}", 1, ""),
    ],
)
def test_a_count_is_read_however_it_is_written_and_a_doubtful_number_is_explained(form, calls, note):
    for spelling in SPELLINGS:
        found, notes = reading(form.format(spelling))
        assert (found, note in notes, bool(notes)) == (calls, True, bool(note)), spelling


@pytest.mark.parametrize(
    "spelling",
    [
        *(f"{SPELLINGS[2]}-stores:{steps}" for steps in ("statistics.variance=0", "relu,statistics.per=image")),
        SPELLINGS[2].replace("forward", "backward_data") + "-stores:norm_sums.relu=1",
        f"{SPELLINGS[2]}-activation:relu",
        "linear-forward-x:10x16:bf16-w:32x16:bf16-y:10x32:bf16",
    ],
)
def test_the_end_of_a_network_config_is_told_from_a_count(spelling):
    assert entries(spelling) == [(parse_problem(spelling), 1, 1)]
    for form in ("40 {}", "{} 40", "{}\t40", "{},40", "{}=40", "{} x40", '"{}",40'):
        assert entries(form.format(spelling)) == [(parse_problem(spelling), 40, 1)], form


def test_a_number_beside_a_logged_line_or_a_flag_is_not_always_a_count():
    assert [reading(f"{lead}{LOGGED}")[0] for lead in ("     40 ", "40\t", "40x ", "40 ", "3: ")] == [40] * 3 + [1] * 2
    assert reading(f"{LOGGED}Epoch: 3") == reading(f"{LOGGED} 3") == reading(f"{A}  # layer: 3") == (1, "")
    assert LABEL in reading(f"4711 {LOGGED}")[1]
    assert reading(f"12:00:01 count=5 {LOGGED}") == reading(A.replace(" ", "\t")) == (1, "")
    assert entries("reduce -D 4,8 -O 0 -R 0,1") == [(parse_problem("reduce -D 4,8 -R 0,1 -O 0"), 1, 1)]
    assert "whole number" in read_workload(f"calls,problem\nmany,{A}").why_empty()


@pytest.mark.parametrize("indent", [None, 0, 2])
def test_a_json_array_is_read_item_by_item(indent):
    items = [A, parse_problem(A).to_json(), {"problem": A, "calls": 10}, {"cmd": f"MIOpenDriver {A}", "count": 100}]
    for value in (
        items,
        {"problems": items},
        {"layers": items},
        {A: 100, f"MIOpenDriver {A}": 12},
        {"problem": A, "calls": 112},
    ):
        assert reading(f"\ufeff# a title\n{json.dumps(value, indent=indent)}\n{A}") == (113, "")
    assert reading(json.dumps([A] * 1000, indent=indent)) == (1000, "")
    assert reading(json.dumps(["./bin/MIOpenDriver", *A.split()], indent=indent)) == (1, "")
    text = json.dumps([A, "conv -n x", B], indent=indent)
    lines = [1, 1, 1] if indent is None else [2, 3, 4]
    assert [entries(text)[0][2], read_workload(text).skipped[0].line, entries(text)[1][2]] == lines
    assert "not valid JSON" in read_workload(json.dumps(items[2:3], indent=indent)[:-4]).why_empty()


def test_what_a_command_sends_in_place_of_a_log_reads_back_the_same():
    assert entries(read_files([io.BytesIO(LOG.encode())]).text) == entries(LOG)


@pytest.mark.parametrize(
    "saved",
    [
        f"\ufeff{A}\r\n{B}\r\n",
        f"{A}\r{B}",
        f"My model\n--------\n\n\t{A}  # stem\n{B.replace(' ', chr(0xA0))} \n",
        f"{A} 2>&1 | tee log\n$ MIOpenDriver {B} -V",
        f"MIOpenDriver {A.replace(' -k', chr(10) + '-k')}\n{B.replace('-k ', '-k' + chr(10))}",
        "MIOpenDriver \\\n" + A.replace(" -", " \\\n  -") + f"\n{B}",
        f"{'#=' * 50_000} MIOpenDriver {A}\n{B}".replace("#", "="),
    ],
    ids=["windows", "old mac", "title and spacing", "shell", "broken in two", "continued", "long progress bar"],
)
def test_a_file_as_users_save_it_reads_like_a_clean_one(saved):
    workload = read_workload(io.BytesIO(saved.encode()))
    assert [(entry.problem, entry.calls) for entry in workload.entries] == [(parse_problem(x), 1) for x in (A, B)]
    assert not workload.skipped_counts["unreadable"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (A.encode("utf-16"), "UTF-8"),
        (b"# nothing\n\n", "blank lines"),
        (b'title\n{"problem": "conv -F 1", "calls": -1}', "line 2: calls"),
        (b'{"operation": "conv", ', "not valid JSON"),
    ],
)
def test_an_empty_workload_says_why(data, cause):
    workload = read_workload(io.BytesIO(data))
    assert not workload.entries and cause in workload.why_empty()


def test_reports_and_problems_are_bounded():
    workload = read_workload("noise\n" * (MAX_LISTED + 5) + "conv -n x\n")
    assert workload.skipped_counts == {"noise": MAX_LISTED + 5, "unreadable": 1}
    assert len(workload.skipped) == MAX_LISTED + 1
    with pytest.raises(TooManyProblemsError, match=r"line 4 .* limit of 3"):
        read_workload("".join(f"conv -n {n} -F 1\n" for n in range(1, 9)), max_problems=3)


def test_every_sample_list_is_read_line_by_line():
    for file in miopen_data("commands").glob("*/*"):
        text = file.read_text()
        workload = read_workload(text)
        assert workload.entries and not workload.skipped, file.name
        one_by_one = {entry.problem for line in text.splitlines() for entry in read_workload(line).entries}
        assert {entry.problem for entry in workload.entries} == one_by_one, file.name
