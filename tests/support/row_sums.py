"""Three reduction solvers that share one small kernel, and differ in what a caller's limits look at.

Run this file as the command of a hipfind that has no other reduction solvers, and only the naive convolution.
With --all-convolutions as the first argument, it keeps the others.
"""

import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import hipfind.solvers.conv.solvers
import hipfind.solvers.reduce.solvers
from hipfind.kernels.build import BuildParams, Program
from hipfind.kernels.dtypes import DType
from hipfind.service.cli import main
from hipfind.solvers import registry
from hipfind.solvers.conv.naive import ConvNaive
from hipfind.solvers.plan import Plan, Step, integers, tensor_arg
from hipfind.solvers.solver import Solver

ROW_SUMS = [sys.executable, "-P", __file__]
HOLD_FILE = "hold"
"""While the working folder has this file, no measurement ends."""
ENDLESS = "reduce -D 4000,2 -R 1 -O 0"
"""Its kernels take hours."""
_FILE = Path(__file__).with_name("paced.hip")


def line(width):
    return f"reduce -D 4,{width} -R 1 -O 0"


class RowSum(Solver):
    operation = "reduce"
    files = (_FILE,)

    def __init__(self, id, dynamic=True, workspace_bytes=0, deterministic=True):
        self.id, self.dynamic = id, dynamic
        self.traits = {"workspace_bytes": workspace_bytes, "deterministic": deterministic}
        self.variants = (0,)

    def space(self, problem, device):
        return {"variant": self.variants}

    def estimate_us(self, problem, device, config):
        return 1.0

    def plan(self, problem, device, config):
        while threading.current_thread().name == "measurer" and Path(HOLD_FILE).exists():
            time.sleep(0.01)
        rows, width = problem.x.lengths
        numbers = (integers(DType.INT32, value) for value in (width, 2**30 if rows == 4000 else 0))
        step = Step(Program(_FILE, BuildParams()), "paced", (rows,), 1, [*map(tensor_arg, "xy"), *numbers])
        return Plan([step], **self.traits)


@contextmanager
def row_sums():
    """Makes them this process's only reduction solvers, and gives them by id."""
    solvers = (
        RowSum("plain"),
        RowSum("roomy", workspace_bytes=1024),
        RowSum("static", dynamic=False, deterministic=False),
    )
    with mock.patch.object(hipfind.solvers.reduce.solvers, "SOLVERS", solvers):
        registry._solvers.cache_clear()
        try:
            yield {solver.id: solver for solver in solvers}
        finally:
            registry._solvers.cache_clear()


if __name__ == "__main__":
    if sys.argv[1] == "--all-convolutions":
        del sys.argv[1]
    else:
        hipfind.solvers.conv.solvers.SOLVERS = (ConvNaive(),)
    with row_sums():
        main()
