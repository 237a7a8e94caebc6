"""A hipfind whose only reduction solver compiles once and has a small, known space. Run this file as the command."""

import sys
from pathlib import Path

import hipfind.solvers.reduce.solvers
from hipfind.kernels.build import BuildParams, Program
from hipfind.kernels.dtypes import DType
from hipfind.service.cli import main
from hipfind.solvers.plan import Plan, Step, integers, tensor_arg
from hipfind.solvers.solver import Solver

PACED = [sys.executable, "-P", __file__]
CONFIGS = 8
_FILE = Path(__file__).with_suffix(".hip")


def line(width, rows=4):
    return f"reduce -D {rows},{width} -R 1 -O 0"


class Paced(Solver):
    """Its default config takes about twice as long as its best."""

    id = "paced"
    operation = "reduce"
    dynamic = True
    files = (_FILE,)

    def space(self, problem, device):
        return {"pace": range(CONFIGS)}

    def estimate_us(self, problem, device, config):
        return 1.0

    def shortlist(self, problem, device):
        return [{"pace": 0}]

    def plan(self, problem, device, config):
        rows, width = problem.x.lengths
        numbers = (integers(DType.INT32, value) for value in (width, 40_000 * (2 * CONFIGS - 2 - config["pace"])))
        return Plan([Step(Program(_FILE, BuildParams()), "paced", (rows,), 1, [*map(tensor_arg, "xy"), *numbers])])


if __name__ == "__main__":
    hipfind.solvers.reduce.solvers.SOLVERS = (Paced(),)
    main()
