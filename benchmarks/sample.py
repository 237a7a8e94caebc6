"""Draws a seeded random sample of the distinct convolutions in any driver-line files, as a file for suite.py.

    python benchmarks/sample.py logs/*.txt --seed 7 > sample.txt
    python benchmarks/suite.py sample.txt --effort find
    python benchmarks/suite.py sample.txt --effort find --no-tma   # on Hopper: only the kernels that AMD has too

Half of the sample is made channels last, and the other half stays as it was logged.
"""

from __future__ import annotations

import argparse
import random
from pathlib import Path

from harness.cases import read_cases
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.conv.solvers import with_channels_last


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    try:
        problems = [case.problem for file in options.files for case in read_cases(file, all_nhwc=False)]
    except (OSError, ValueError) as error:
        parser.error(str(error))
    usable = {
        each.network_config: each for each in problems if isinstance(each, ConvProblem) and not each.unsupported()
    }
    if not 0 < options.count <= len(usable):
        parser.error(f"--count must be from 1 to {len(usable)}, the distinct convolutions in these files")
    drawn = [usable[name] for name in random.Random(options.seed).sample(sorted(usable), options.count)]
    for family, half in (("sample-nhwc", map(with_channels_last, drawn[::2])), ("sample-as-logged", drawn[1::2])):
        print(f"# family: {family}", *(problem.network_config for problem in half), sep="\n")


if __name__ == "__main__":
    main()
