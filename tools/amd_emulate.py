"""Runs the solvers' AMD machine code in an instruction emulator, and compares it with the float64 references.

It needs a checkout of tinygrad, named in TINYGRAD_TREE. The exit status is 0 only if something ran and every case was
right. A "wrong" may be the emulator's own fault, so trace it before blaming the kernel.
"""

from __future__ import annotations

import argparse
import itertools
import re
import sys
from collections import Counter
from dataclasses import replace

from amdcode.building import described_device
from amdcode.emulator.cases import cases_of, emulate
from amdcode.isa.choices import config_values
from hipfind.kernels.device import AMD_ARCHS
from hipfind.kernels.errors import HipfindError
from hipfind.solvers.registry import all_solvers

_NOTABLE = re.compile(r"mfma|wmma|_dpp|^buffer_load")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("problems", nargs="*", help="small problems in any spelling, in place of the built-in ones")
    parser.add_argument("--arch", default=",".join(AMD_ARCHS), help="one or more, with commas between")
    parser.add_argument("--solver", default="", help="a regular expression for solver ids")
    parser.add_argument("--configs", type=int, default=1, help="how many of each shortlist")
    parser.add_argument("--random", type=int, default=0, help="how many more, drawn from each space")
    parser.add_argument("--having", type=config_values, help="only configs with these values, such as pipeline=2")
    parser.add_argument("--units", type=int, help="compute units; with few, a persistent block takes several tiles")
    parser.add_argument("--most", type=int, help="the most cases for each solver")
    parser.add_argument("--hard", action="store_true", help="also run the hard data, such as infinities")
    parser.add_argument("--clang", action="store_true", help="build with clang 22 and not with hiprtc")
    return parser.parse_args()


def main() -> int:
    given = _arguments()
    solvers = [solver for solver in all_solvers() if re.search(given.solver, solver.id)]
    totals: Counter[str] = Counter()
    for arch in given.arch.split(","):
        device = described_device(arch, given.clang)
        device = replace(device, compute_units=given.units or device.compute_units)
        by_solver = (
            cases_of(solver, device, given.problems, given.configs, given.random, given.having) for solver in solvers
        )
        # Every solver has a turn before any has its next, so that a run that is cut short still covers them all.
        turns = itertools.islice(itertools.zip_longest(*by_solver), given.most)
        for case, result in emulate((case for turn in turns for case in turn if case), device, given.hard):
            totals[result.outcome] += 1
            note = result.message or " ".join(sorted(filter(_NOTABLE.search, result.executed)))
            config = ",".join(f"{name}={value}" for name, value in case.config.items())
            print(result.outcome, arch, case.solver, case.problem.network_config, config, note, sep=" | ", flush=True)
    print(f"{totals['right']} right, {totals['wrong']} wrong, {totals['not emulated']} not emulated")
    return 0 if totals.keys() == {"right"} else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except HipfindError as error:
        sys.exit(str(error))
