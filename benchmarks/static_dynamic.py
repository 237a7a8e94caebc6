"""What a new shape costs: dynamic solvers against static ones, in time to the first answer and in run time.

    python benchmarks/static_dynamic.py

It starts a private service with an empty db and compile cache, and warms it with one small shape per operation. Then
it finds new shapes of every layout in dynamic_hybrid mode and counts what that compiled. The first few are found
again with every solver. The exit status is 1 if a dynamic find compiled anything.
"""

from __future__ import annotations

import argparse
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean, median

from harness.service import private_service
from hipfind.client import Client


def reduction(rng: random.Random, batch: int) -> str:
    lengths = [batch, rng.randrange(16, 200), *(rng.choice((7, 14, 28, 35, 56, 57, 64)) for _ in range(2))]
    axes = rng.choice(("0", "1", "3", "2,3", "0,2", "0,2,3", "1,2,3", "0,1,2"))
    return f"reducefp16 -D {','.join(map(str, lengths))} -R {axes} -O 5"


def batchnorm(rng: random.Random, batch: int) -> str:
    channels, size = rng.choice((24, 35, 64, 96, 128, 160, 256)), rng.choice((7, 14, 28, 35, 56, 57))
    layout = rng.choice(("NCHW", "NHWC"))
    return f"bnormfp16 -n {batch} -c {channels} -H {size} -W {size} -m 1 -F 1 -s 1 -r 1 -L {layout}"


def timed_find(client: Client, line: str, mode: str, kind: str) -> tuple[float, float]:
    """The seconds until the answer, and the microseconds of its fastest solver of that kind."""
    start = time.perf_counter()
    found = client.find(line, mode=mode)
    wall_s = time.perf_counter() - start
    return wall_s, min(each.time_us for each in found.candidates if each.time_us and each.solver.endswith(kind))


def compare(client: Client, cache: Path, make: Callable[[random.Random, int], str], options: argparse.Namespace) -> int:
    """Prints one operation's table, and returns how many code objects its new shapes added to the cache."""
    rng = random.Random(0)
    cold_s, _ = timed_find(client, make(rng, 1), "dynamic_hybrid", "dynamic")
    lines = [make(rng, options.batch + number) for number in range(options.shapes)]

    def programs() -> set[Path]:
        return {path for path in cache.rglob("*") if path.is_file()}

    before = programs()
    dynamic = [timed_find(client, line, "dynamic_hybrid", "dynamic") for line in lines]
    compiled = len(programs() - before)
    static = [timed_find(client, line, "normal", "static") for line in lines[: options.static_shapes]]

    print(f"\n{make.__name__}: first shape {cold_s:.2f} s; {len(lines)} new shapes compiled {compiled} programs")
    print(f"static solvers compiled {len(programs() - before) - compiled} for {len(static)} of them")
    print(f"{'dynamic s':>10} {'all s':>7} {'dynamic us':>11} {'static us':>10}")
    ratios = []
    for line, (dynamic_s, dynamic_us), (static_s, static_us) in zip(lines, dynamic, static, strict=False):
        print(f"{dynamic_s:10.2f} {static_s:7.2f} {dynamic_us:11.1f} {static_us:10.1f}  {line}")
        ratios.append(dynamic_us / static_us)
    waits = [median(wall_s for wall_s, _ in results) for results in (dynamic, static)]
    print(f"median time to the answer: dynamic {waits[0]:.2f} s, with static solvers {waits[1]:.2f} s")
    print(f"dynamic run time over static: {geometric_mean(ratios):.2f}x, at worst {max(ratios):.2f}x", flush=True)
    return compiled


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="auto", help="auto, cpu, hip:N or cuda:N")
    parser.add_argument("--shapes", type=int, default=20, help="new shapes per operation")
    parser.add_argument("--static-shapes", type=int, default=6, help="how many of them static solvers get too")
    parser.add_argument("--batch", type=int, default=96, help="the first length of the first shape; 2 suits the cpu")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        service = private_service(options.device, str(scratch / "perf.db"), scratch / "cache", scratch / "log")
        with service as url, Client(url) as client:
            compiled = [compare(client, scratch / "cache", make, options) for make in (reduction, batchnorm)]
    return int(any(compiled))


if __name__ == "__main__":
    sys.exit(main())
