"""Times a dynamic find of a new shape, once a find of the same layer at another batch size has warmed the cache."""

from __future__ import annotations

import argparse
import re
import time
from pathlib import Path
from statistics import median

from hipfind.solvers.find import Finder, FindOptions
from hipfind.solvers.parse import parse_problem

_BATCH = re.compile(r"( -n | --input |(?:reduce\w*) -D )(\d+)")
_DYNAMIC = FindOptions(dynamic_only=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", type=Path, default=Path(__file__).parent.parent / "suite.txt")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--every", type=int, default=1, help="take only every so many of the suite's lines")
    arguments = parser.parse_args()
    lines = [line for line in arguments.suite.read_text().splitlines() if _BATCH.search(line)][:: arguments.every]
    walls_s = []
    with Finder(arguments.device) as finder:
        for line in lines:
            finder.prefetch(parse_problem(line), _DYNAMIC)
        for line in lines:
            list(finder.find(parse_problem(line), _DYNAMIC))
        print("find_s  first_trial_s  trials  compiled  problem")
        for line in lines:
            problem = parse_problem(_BATCH.sub(lambda match: f"{match[1]}{int(match[2]) + 1}", line, count=1))
            cached, started = len(list(finder.compiler.cache.folder.iterdir())), time.perf_counter()
            ends_s = [time.perf_counter() - started for _ in finder.find(problem, _DYNAMIC)]
            walls_s.append(time.perf_counter() - started)
            compiled = len(list(finder.compiler.cache.folder.iterdir())) - cached
            print(f"{walls_s[-1]:6.3f}  {ends_s[0]:13.3f}  {len(ends_s):6}  {compiled:8}  {problem.network_config}")
    print(f"median {median(walls_s):.3f} s, longest {max(walls_s):.3f} s, on {finder.device.id}")


if __name__ == "__main__":
    main()
