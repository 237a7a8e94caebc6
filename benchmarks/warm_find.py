"""Times a dynamic_hybrid find of a new shape over HTTP, after the same layer at another batch size warmed the cache."""

from __future__ import annotations

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from harness.cases import batched_lines, with_larger_batch
from harness.service import private_service
from hipfind.client import Client


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", type=Path, default=Path(__file__).with_name("suite.txt"))
    parser.add_argument("--device", default="auto")
    parser.add_argument("--every", type=int, default=1, help="take only every so many of the suite's lines")
    parser.add_argument("--cache", type=Path, help="a compile cache to start from")
    arguments = parser.parse_args()
    lines = batched_lines(arguments.suite)[:: arguments.every]
    walls_s = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cache = arguments.cache or folder / "cache"
        with (
            private_service(arguments.device, str(folder / "perf.db"), cache, folder / "log") as url,
            Client(url) as client,
        ):
            find = partial(client.find, mode="dynamic_hybrid")
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(find, lines))
            print("find_s  source    compiled  problem", flush=True)
            for line in lines:
                new_shape = with_larger_batch(line, 1)
                cached, started = len(list(cache.rglob("*"))), time.perf_counter()
                found = find(new_shape)
                walls_s.append(time.perf_counter() - started)
                compiled = len(list(cache.rglob("*"))) - cached
                print(f"{walls_s[-1]:6.3f}  {found.source:8}  {compiled:8}  {found.network_config}", flush=True)
    print(f"median {median(walls_s):.3f} s, longest {max(walls_s):.3f} s, on {found.device}")


if __name__ == "__main__":
    main()
