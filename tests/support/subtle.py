"""A solver for the sums, minima and maxima of rows, whose faults ordinary random data and one launch do not show."""

from enum import IntEnum
from pathlib import Path

from hipfind.kernels.build import BuildParams, Program
from hipfind.kernels.dtypes import DType
from hipfind.solvers.plan import Plan, Step, Workspace, integers, tensor_arg
from hipfind.solvers.solver import Solver

Fault = IntEnum(
    "Fault",
    "NONE HALF_OF_THE_ROW SKIPS_THE_LAST SKIPS_THE_FIRST IGNORES_NAN FINITE_START CLAMPS"
    " EVERY_FOURTH_LAUNCH FIRST_LAUNCH_ONLY IDLE_AFTER_THE_FIRST CHANGING_BITS KEEPS_ITS_RESULT NEEDS_MORE_ALIGNMENT",
    start=0,
)


class Subtle(Solver):
    operation = "reduce"
    dynamic = True
    files = (Path(__file__).with_suffix(".hip"),)

    def __init__(self, fault, deterministic=True):
        self.id, self.fault, self.deterministic = f"subtle_{fault.name.lower()}", fault, deterministic

    def estimate_us(self, problem, device, config):
        return 1.0

    def plan(self, problem, device, config):
        (rows, width), workspace = problem.x.lengths, Workspace()
        numbers = (integers(DType.INT32, each) for each in (width, ("add", "min", "max").index(problem.op), self.fault))
        args = [*map(tensor_arg, "xy"), workspace.take(4 * rows), *numbers]
        step = Step(Program(self.files[0], BuildParams(T=problem.dtype)), "subtle", (rows,), 1, args)
        return Plan([step], workspace.size_bytes, deterministic=self.deterministic)
