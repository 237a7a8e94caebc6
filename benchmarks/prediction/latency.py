"""Times predicted answers over HTTP: each problem of a file, at a batch size that the perf db has not seen."""

from __future__ import annotations

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path
from statistics import median, quantiles

import httpx

sys.path.append(str(Path(__file__).parents[1]))
from harness.cases import batched_lines, with_larger_batch
from harness.service import private_service


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("db", type=Path, help="a SQLite perf db that no service has open; a copy is used")
    parser.add_argument("device", help="one that it has results for, such as gfx942:304")
    parser.add_argument("--library", default="hipfind")
    parser.add_argument("--problems", type=Path, default=Path(__file__).parents[1] / "suite.txt")
    arguments = parser.parse_args()
    lines = batched_lines(arguments.problems)
    lines = [line for line in lines if arguments.library == "hipfind" or " conv" in f" {line}"]
    terms = {"device": arguments.device, "library": arguments.library, "mode": "fast"}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        db = shutil.copy(arguments.db, folder / "perf.db")
        with (
            private_service("none", str(db), folder / "cache", folder / "log") as url,
            httpx.Client(base_url=url, timeout=None, trust_env=False) as http,
        ):

            def times_ms(more: int) -> list[float]:
                times = []
                for line in lines:
                    problem = with_larger_batch(line, more)
                    started = time.perf_counter()
                    answer = http.post("/v1/find", json={"problem": problem, **terms})
                    if answer.raise_for_status().json()["source"] == "predicted":
                        times.append((time.perf_counter() - started) * 1000)
                return times

            print(f"first round, which waits for the models: {sum(times_ms(1)) / 1000:.1f} s")
            times = [each for more in (3, 5, 7) for each in times_ms(more)]
    print(
        f"{len(times)} predicted answers: median {median(times):.1f} ms, 90% under {quantiles(times, n=10)[-1]:.1f} ms"
    )


if __name__ == "__main__":
    main()
