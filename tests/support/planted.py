"""A solver whose kernel goes wrong in a chosen way."""

from enum import IntEnum
from pathlib import Path

from hipfind.kernels.build import BuildParams, Program
from hipfind.kernels.dtypes import DType
from hipfind.solvers.plan import Plan, Step, Workspace, ceil_div, integers, tensor_arg
from hipfind.solvers.solver import Solver

Fault = IntEnum(
    "Fault",
    "NONE SWAPPED_STRIDES UNWRITTEN_TAIL PAST_THE_END BEFORE_THE_START ENDLESS_LOOP CRASH CHANGED_INPUT WRITTEN_GAP"
    " UNWRITTEN_MIDDLE WRONG_MIDDLE STALE_WORKSPACE PAST_THE_WORKSPACE READ_PAST_THE_END SLOW",
    start=0,
)
SMALL = "conv -n 2 -c 3 -H 5 -W 7 -k 4 -y 1 -x 1 -F 1"
SAMPLED = "conv -n 5 -c 3 -H 101 -W 103 -k 37 -y 1 -x 1 -F 1"
"""Its output is thirty times what is compared with the reference."""
_WORKSPACE_FLOATS = 5


class Planted(Solver):
    """It takes forward 1x1 convolutions in NCHW and fp32. `estimate` decides when its turn comes."""

    operation = "conv"
    dynamic = True
    files = (Path(__file__).with_suffix(".hip"),)

    def __init__(self, fault=Fault.NONE, estimate=1.0):
        self.id = f"planted_{fault.name.lower()}"
        self.fault, self.estimate = fault, estimate

    def estimate_us(self, problem, device, config):
        return self.estimate

    def plan(self, problem, device, config):
        (n, c, h, w), k = problem.x.lengths, problem.w.lengths[0]
        workspace = Workspace()
        args = [*map(tensor_arg, "xwy"), workspace.take(4 * _WORKSPACE_FLOATS)]
        args += [integers(DType.INT32, n, c, k, h * w, problem.y.strides[0]), integers(DType.INT32, int(self.fault))]
        program = Program(self.files[0], BuildParams(WORKSPACE_FLOATS=_WORKSPACE_FLOATS))
        return Plan([Step(program, "planted", (ceil_div(n * k * h * w, 64),), 64, args)], workspace.size_bytes)
