"""Driver lines as MIOpen's releases log them, in whatever text they stand, and the keys that go with them."""

import bz2
import gzip
import io
import json
import lzma

import pytest

from hipfind.kernels.errors import HipfindError
from hipfind.solvers.conv.miopen_key import FindKey
from hipfind.solvers.operations import driver_command, miopen_key
from hipfind.solvers.parse import notes_on, parse_problem, parse_problems
from hipfind.solvers.problem import ProblemError
from hipfind.solvers.spelling.workload import read_workload

SHAPE = "-n 2 -c 8 -H 9 -W 9 -k 4 -y 3 -x 3 -p 1 -q 1 -u 1 -v 1 -l 1 -j 1"
CONV = f"conv {SHAPE} -m conv -g 1 -F 1"
TYPED = f"./bin/MIOpenDriver {CONV}"
KEY = "8-9-9-3x3-4-9-9-2-1x1-1x1-1x1-0-NCHW-FP32-F"
WHOLE = {
    "LogCmdConvolution": f"{CONV} -t 1",
    "miopenConvolutionForward": f"conv {SHAPE} -m conv -g 1 -t 1",
    "LogCmdFusion": f"CBAInferfp16 -J 4 {SHAPE} -g 2",
    "LogCmdBNorm": "bnorm -n 2 -c 8 -H 4 -W 4 -m 1 -I 0 --forw 1 -b 0 -r 1 -s 1 --layout NHWC",
    "Pooling_logging_cmd": "pool -M 0 --input 1x8x9x9,648x81x9x1 -y 2 -x 2 -p 0 -q 0 -v 2 -u 2 -m avg -F 1 -t 1",
    "LogCmdRedux": "reducefp16 -A 1 -B 0 -C 1 -D 4,5,6 -I 0 -N 0 -O 3 -R 1",
}


def logged(tag, arguments):
    return f"MIOpen(HIP): Command [{tag}] ./bin/MIOpenDriver {arguments}"


LOGGED = logged("LogCmdConvolution", f"{CONV} -t 1 -M 1")


def calls(text):
    workload = read_workload(text)
    assert not workload.skipped_counts["unreadable"], workload.skipped
    return {entry.problem: entry.calls for entry in workload.entries}


@pytest.mark.parametrize(
    "text",
    [
        f"[rank3]: {LOGGED}",
        f"\x1b[36m(Worker pid=7)\x1b[0m {LOGGED}\x1b[32m [repeated 3x across cluster]\x1b[0m",
        f"{LOGGED}Epoch 2 - loss 0.5 -n 7",
        f"{LOGGED} 10%|##  | 1/10",
        f"#12 3.456 {LOGGED}",
        json.dumps({"log": f"{LOGGED}\n", "stream": "stderr", "operation": "train"}),
        json.dumps({"log": json.dumps({"message": LOGGED})}),
        repr(f"{LOGGED}\n".encode()),
        f'sbatch --wrap "{TYPED}" -n 4 -p gpu',
        f"srun -n 8 bash -c '{TYPED} --in_layout \"NCHW\"; echo done'",
        f"subprocess.run({TYPED.split()}, check=True)",
        f"command: {json.dumps(TYPED.split(), separators=(',', ':'))}",
        f"time=$({TYPED} 2>&1 | grep Elapsed)",
        f"({TYPED})",
        f'layer1,"{TYPED}",0.53',
        f"layer1,{TYPED},0.53",
        f"| stem | `{TYPED}` | slow |",
        f"<code>{TYPED}</code>",
        f"To see it, run {TYPED} on the new node.",
        f"Run {TYPED}.",
        f"$DRIVER {CONV} > log",
        f"{'=' * 15_000} {LOGGED} {'=' * 40_000}",
    ],
    ids=lambda text: text[:12].encode().hex(),
)
def test_a_command_is_found_wherever_it_stands(text):
    assert calls(text) == {parse_problem(CONV): 1}


@pytest.mark.parametrize(("one", "between"), [(LOGGED, ""), (TYPED, ""), (TYPED, "; "), (TYPED, " && ")])
def test_every_command_on_a_line_counts_once(one, between):
    other = one.replace("-n 2", "-n 4")
    assert calls(between.join([one, other] * 300)) == {parse_problem(one): 300, parse_problem(other): 300}


@pytest.mark.parametrize("tag", WHOLE)
def test_a_logged_line_that_is_cut_off_is_never_another_problem(tag):
    words = WHOLE[tag].split()
    whole = parse_problems(logged(tag, WHOLE[tag]))
    for length in range(1, len(words)):
        workload = read_workload(logged(tag, " ".join(words[:length])) + LOGGED)
        problems = [entry.problem for entry in workload.entries]
        assert problems in ([parse_problem(CONV)], list(dict.fromkeys([*whole, parse_problem(CONV)])))
        assert workload.skipped_counts["unreadable"] or whole[0] in problems


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (logged("LogCmdConvolution", "conv -n 2 -c 8 -H 9 -W 9 -k 1"), "cut off: it lacks -F"),
        (f"${{BIN}}/{TYPED} ${{EXTRA}}", "expand it"),
        (f'{TYPED} "$@"', "expand it"),
        ("MIOpenDriver conv -n $N -c 8", "expand it"),
        ("MIOpenDriver $OP -n 2", "expand it"),
        ("MIOpenDriver conv -n 2 c 8", "expected a flag"),
        ("MIOpenDriver conv -n 2 (batch) -c 8", "expected a flag"),
        ("MIOpenDriver conv -n 2 \u2013c 8", "expected a flag"),
        ("MIOpenDriver conv -F 1 -n 1,024", "whole number"),
        ("MIOpenDriver conv --in_chanels 8", "has no flag"),
        ("CBAInfer -J 4 -m 2", "tanh"),
        ("CBAInfer -J 4 -m 7 -A 20", "0 to 6 only"),
        ("CBAInfer -J 1 -M 0", "spatial"),
    ],
)
def test_a_line_that_could_be_misread_is_refused(text, cause):
    with pytest.raises(ProblemError, match=cause):
        parse_problems(text)


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        (CONV, "--use_hip_graph 1 -J 1 -N 1 --init_output_nan 1 --tuning_policy 3 -& 3 '-~' 1 -\\$ 0 -M -1"),
        ("bnorm -m 1 -F 1 -r 1", "--use_hip_graph 1 --ping_pong_buffers 1 -Q 1 --activ_alpha 2 --tuning_policy 1"),
        ("pool -F 1", "--mt 1 -U 1"),
        ("convfp16 -F 1", "-M 0"),
    ],
)
def test_flags_that_do_not_change_the_problem_are_passed_over(line, flags):
    assert parse_problem(f"{line} {flags}") == parse_problem(line)


@pytest.mark.parametrize(
    ("ending", "saved", "running"),
    [("-m 1 --forw 1 -b 0 -s 1 --layout NCHW", True, False), ("-M 1 --forw 1 -b 0 -s 1", False, True)],
)
def test_only_the_loggers_that_write_no_layout_swap_saved_and_running(ending, saved, running):
    problem = parse_problem(logged("LogCmdBNorm", f"bnorm -n 1 -c 8 -H 4 -W 4 {ending}"))
    assert (problem.mode, problem.saved, problem.running) == ("spatial", saved, running)


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        ("CBAInfer -F 4", {"bias": True, "activation": "relu"}),
        ("CBAInfer -J 6", {"bias": True}),
        ("CAInfer -J 5 -m 8 -A 0.2", {"activation": "leaky_relu"}),
        ("CBAInfer -J 0 -M 1 -m 10 -A 0 -B 6", {"scale": True, "bias": True, "activation": "relu6"}),
        ("CBAInfer --fusion_mode 3", {"scale": True, "bias": True}),
    ],
)
def test_a_fused_line_is_a_fused_convolution_with_no_key(line, fields):
    problem = parse_problem(f"{line} {SHAPE}")
    assert problem == parse_problem(parse_problem(CONV).to_json() | fields) == parse_problem(driver_command(problem))
    assert miopen_key(problem) is None


@pytest.mark.parametrize("fields", [{"residual": True}, {"activation": "silu"}, {"scale": True}])
def test_an_epilogue_that_miopen_lacks_has_no_line(fields):
    assert driver_command(parse_problem(parse_problem(CONV).to_json() | fields)) is None


def test_a_batchnorm_takes_an_activation_from_either_driver():
    problem = parse_problem("bnorm -n 2 -c 8 -H 4 -W 4 -m 1 -F 2 -r 1 -f 3")
    assert problem.activation == "relu" and parse_problem(driver_command(problem)) == problem
    assert parse_problem("CBAInfer -J 2 -n 2 -c 8 -H 4 -W 4 -M 1") == problem
    assert parse_problem(logged("LogCmdFusion", "CBAInfer -J 2 -n 2 -c 8 -H 4 -W 4 -m 1 -I 0")) == problem


def test_a_separate_bias_and_an_assumed_activation_are_noted():
    assert parse_problem(f"{CONV} -b 1") == parse_problem(CONV) and notes_on(CONV) == []
    notes = read_workload("\n".join([CONV, f"{CONV} -b 1", logged("LogCmdFusion", WHOLE["LogCmdFusion"])])).notes
    assert [("separate step" in note, "ReLU" in note, line) for note, line in notes.items()] == [
        (True, False, 2),
        (False, True, 3),
    ]


def test_tf32_has_its_own_line_and_keys():
    problem = parse_problem(f"{CONV} -M 0")
    assert problem.math == "tf32" and problem == parse_problem(driver_command(problem))
    assert miopen_key(problem) == f"{KEY}_cxTF32" and parse_problem(f"{KEY}_cxTF32") == problem
    assert FindKey.read(f"{KEY}_cxTF32").perf_key == FindKey.read(KEY).perf_key + "xTF32"


def test_a_key_may_give_strides_and_one_with_an_unknown_ending_names_no_problem():
    assert parse_problem(f"{KEY}_si_1296-81-9-1").x.strides == (1296, 81, 9, 1)
    with pytest.raises(ProblemError, match="_new1"):
        parse_problem(f"{KEY}_new1")


@pytest.mark.parametrize("pads", ["1x1x1", "1x1"])
def test_an_old_3d_key_is_channels_first(pads):
    line = "conv -_ 3 -n 2 -c 4 -! 1 -H 6 -W 6 -k 4 -$ 1 -p 1 -q 1 -g 4 -F 2"
    assert parse_problem(f"4-1-6-6-3x3x3-4-1-6-6-2-{pads}-1x1x1-1x1x1-0-NCHW-FP32-B_g4") == parse_problem(line)


@pytest.mark.parametrize("packer", [bz2, gzip, lzma])
def test_a_compressed_log_is_read(packer):
    packed = packer.compress(f"{LOGGED}\n".encode() * 3)
    assert calls(io.BytesIO(packed)) == {parse_problem(CONV): 3}
    with pytest.raises(HipfindError, match="cut short"):
        read_workload(io.BytesIO(packed[:-6]))
