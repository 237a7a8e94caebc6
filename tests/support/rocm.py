"""Building every solver for AMD's targets, with ROCm but without a GPU."""

import re
from importlib.util import find_spec

from amdcode import building
from hipfind.solvers.find import FindOptions, Proposal
from hipfind.solvers.find.proposals import propose
from hipfind.solvers.parse import parse_problems
from hipfind.solvers.registry import all_solvers, examples
from support.tools import require

NHWC = "--in_layout NHWC --fil_layout NHWC --out_layout NHWC"
# Layers of real models: a default config is at its largest, and nearest to spilling, on problems of this size.
LAYERS = (
    f"convfp16 -n 64 -c 128 -H 28 -W 28 -k 128 -y 3 -x 3 -p 1 -q 1 {NHWC}",
    "convbfp16 -n 64 -c 128 -H 56 -W 56 -k 128 -y 3 -x 3 -p 1 -q 1",
    f"convfp16 -n 64 -c 96 -H 56 -W 56 -k 96 -y 3 -x 3 -p 1 -q 1 -g 96 {NHWC}",
    "convfp16 -n 64 -c 96 -H 56 -W 56 -k 96 -y 7 -x 7 -p 3 -q 3 -g 96",
    "convfp16 -n 64 -c 128 -H 56 -W 56 -k 128 -y 3 -x 3 -p 1 -q 1 -g 32",
    "bnormfp16 -n 64 -c 256 -H 28 -W 28 -m 1 --forw 1 -s 1 -r 1 --layout NHWC",
    "bnormfp16 -n 64 -c 256 -H 14 -W 14 -m 1 --forw 0 -b 1 -s 1",
    "groupnormbfp16 -n 2 -c 320 -D 0 -H 64 -W 64 -g 32",
    '{"operation": "layernorm", "direction": "backward", "saved": true, "x": {"lengths": [999, 768], "dtype": "bf16"}}',
    '{"operation": "rmsnorm", "axes": [1], "activation": "silu", "x": {"lengths": [1, 96, 480, 832], "dtype": "bf16"}}',
    "poolfp16 --input 64x64x112x112,NHWC -y 3 -x 3 -p 1 -q 1 -v 2 -u 2 -m max -F 1",
    "poolfp16 --input 64x64x112x112,NCHW -y 3 -x 3 -p 1 -q 1 -v 2 -u 2 -m max -F 2",
    "reduce -D 2048,8192 -R 1 -O 3 -I 1",
    "reducefp16 -D 8192,2048 -R 0 -O 0",
)
# These need TMA, or matrix cores that have TF32 and lack fp32. No AMD GPU has either.
NVIDIA_SOLVERS = [solver for solver in all_solvers() if re.search("_boxes|3xtf32", solver.id)]
# A Linear layer's solvers build the convolutions' kernels.
AMD_SOLVERS = [solver for solver in all_solvers() if solver not in NVIDIA_SOLVERS and solver.operation != "linear"]


def required(find, *args):
    """What a function of the AMD tools finds. Where it finds nothing, the test skips with its reason."""
    try:
        return find(*args)
    except building.MissingToolError as error:
        return require(None, str(error))


def rocm_folder():
    require(find_spec("hip"), "needs the hip-python package, which exists for x86-64 Linux only")
    return required(building.rocm_folder)


def amd_device(arch, clang=False):
    rocm_folder()
    required(building.llvm_tool, "llvm-objdump")
    return building.described_device(arch, clang)


def build(program, device):
    return required(building.build, program, device)


def applicable_problems(solver, device):
    for spelling in (*LAYERS, *examples(solver.operation)):
        for problem in parse_problems(spelling):
            if problem.operation == solver.operation and solver.why_inapplicable(problem, device) is None:
                yield problem


def default_candidate(solver, device):
    """The first layer or example that the solver takes, with its default config."""
    for problem in applicable_problems(solver, device):
        for config in solver.shortlist(problem, device)[:1]:
            if isinstance(chosen := propose(problem, device, solver, config, FindOptions()), Proposal):
                return problem, chosen
    raise AssertionError(f"{solver.id} takes no layer and no example on {device.target.arch}")
