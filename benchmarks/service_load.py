"""How fast the service gives stored answers, beside a bare FastAPI route, and how fast the command line starts.

    python benchmarks/service_load.py [--seconds 5] [--rounds 3] [--folder DIR]

It needs wrk. The 1,000 problems are really measured, on the cpu device. The million trials that make the second
database large are copies under other keys, and are never served. The service's event loop has one core, and its
measuring another. wrk has a third where there is one, and otherwise shares the first. The phases take turns, and
each figure is the median of its rounds.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import httpx

PROBLEMS = [
    f"convfp16 -n {n} -c 8 -H {h} -W {w} -k 8 -y 3 -x 3 -p 1 -q 1 -F 1"
    for n, h, w in itertools.product(range(1, 11), range(4, 14), range(4, 14))
]
TERMS = {"mode": "dynamic_hybrid"}
JOB = "\n".join(f"convfp16 -n 1 -c 16 -H {size} -W 20 -k 16 -y 3 -x 3 -F 1" for size in range(16, 216))
TRIALS = 1_000_000
HIPFIND = [sys.executable, "-m", "hipfind.service.cli"]
CORES = sorted(os.sched_getaffinity(0))
LOOP_CORE, WORK_CORE, WRK_CORE = CORES[0], CORES[-1], CORES[1] if len(CORES) > 2 else CORES[0]

BARE = """
import sys, uvicorn
from fastapi import FastAPI
from hipfind.engine.models import FindRequest

app = FastAPI()

@app.get("/healthz")
async def healthz():
    return {}

@app.post("/v1/find")
async def find(body: FindRequest):
    return {"ok": True}

uvicorn.run(app, port=int(sys.argv[-1]), log_level="warning", access_log=False)
"""

WRK_SCRIPT = """
local requests, turn = {}, 0
function init(args)
  for body in io.lines(args[1]) do
    requests[#requests + 1] = wrk.format("POST", "/v1/find", {["Content-Type"] = "application/json"}, body)
  end
end
function request()
  turn = turn % #requests + 1
  return requests[turn]
end
"""


class Server(NamedTuple):
    url: str
    http: httpx.Client


def pinned(core: int, command: list[str]) -> list[str]:
    return ["taskset", "--cpu-list", str(core), *command]


@contextmanager
def running(command: list[str]) -> Iterator[Server]:
    """Runs a server whose last argument is its port. Only its main thread, the event loop, moves to LOOP_CORE."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process = subprocess.Popen(pinned(WORK_CORE, [*command, str(port)]))
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False) as http:
            while process.poll() is None:
                with suppress(httpx.ConnectError):
                    http.get("/healthz").raise_for_status()
                    break
                time.sleep(0.05)
            os.sched_setaffinity(process.pid, {LOOP_CORE})
            yield Server(str(http.base_url), http)
    finally:
        process.terminate()
        process.wait()


def serve(db: Path) -> list[str]:
    return [*HIPFIND, "serve", "--db", str(db), "--device", "cpu", "--log-level", "warning", "--port"]


def batch_ms(server: Server, source: str | None = "stored") -> float:
    start = time.perf_counter()
    response = server.http.post("/v1/find/batch", json={"problems": PROBLEMS, **TERMS}).raise_for_status()
    elapsed_ms = (time.perf_counter() - start) * 1e3
    for result in response.json()["results"]:
        if "winner" not in result or source not in (None, result["source"]):
            raise SystemExit(f"an answer was not {source}: {str(result)[:300]}")
    return elapsed_ms


def requests_per_s(server: Server, folder: Path, seconds: int) -> float:
    command = ["wrk", "-t1", "-c32", f"-d{seconds}s", "--timeout", "60s", "-s", str(folder / "find.lua"), server.url]
    command += ["--", str(folder / "bodies.jsonl")]
    printed = subprocess.run(pinned(WRK_CORE, command), capture_output=True, text=True, check=True).stdout
    rate = re.search(r"Requests/sec:\s+([\d.]+)", printed)
    if not rate or "Non-2xx" in printed or "Socket errors" in printed:
        raise SystemExit(f"some requests failed:\n{printed}")
    return float(rate[1])


def enlarge(small: Path, large: Path) -> None:
    """Copies every problem, with its trials and its result, under other keys until there are TRIALS trials."""
    large.unlink(missing_ok=True)
    subprocess.run([*HIPFIND, "db", "backup", "--db", str(small), str(large)], check=True, stdout=subprocess.DEVNULL)
    with closing(sqlite3.connect(large)) as db, db:
        (trials,), (last,) = (
            db.execute(f"SELECT {q}").fetchone() for q in ("count(*) FROM trials", "max(id) FROM problems")
        )
        for copy, table in itertools.product(range(1, -(-TRIALS // trials)), ("problems", "trials", "results")):
            key = "id" if table == "problems" else "problem_id"
            changed = {"id": "NULL", key: f"{key} + {copy * last}", "updated_at": "0"}
            changed["network_config"] = f"network_config || '-copy:{copy}'"
            columns = ", ".join(changed.get(name, name) for _, name, *_ in db.execute(f"PRAGMA table_info({table})"))
            db.execute(f"INSERT INTO {table} SELECT {columns} FROM {table} WHERE {key} <= {last}")


def trials_measured(server: Server) -> float:
    return sum(map(float, re.findall(r"^hipfind_trials_total\S+ (\S+)$", server.http.get("/metrics").text, re.M)))


@contextmanager
def job_running(server: Server) -> Iterator[None]:
    job = server.http.post("/v1/jobs", json={"workload": JOB}).raise_for_status().json()
    idle = trials_measured(server)
    while (before := trials_measured(server)) == idle:
        time.sleep(0.1)
    yield
    print(f"  the job measured {trials_measured(server) - before:.0f} trials meanwhile", file=sys.stderr)
    server.http.post(f"/v1/jobs/{job['id']}/cancel").raise_for_status()
    while "hipfind_queued_finds 0.0" not in server.http.get("/metrics").text:
        time.sleep(0.1)


def start_up_s(*arguments: str) -> float:
    times = []
    for _ in range(7):
        start = time.perf_counter()
        subprocess.run([*HIPFIND, *arguments], input=PROBLEMS[0], capture_output=True, text=True, check=True)
        times.append(time.perf_counter() - start)
    return median(times)


def run(folder: Path, seconds: int, rounds: int) -> None:
    (folder / "find.lua").write_text(WRK_SCRIPT)
    (folder / "bodies.jsonl").write_text("".join(json.dumps({"problem": each, **TERMS}) + "\n" for each in PROBLEMS))
    small, large = folder / "small.db", folder / "large.db"
    print(f"measuring {len(PROBLEMS)} problems", file=sys.stderr)
    with running(serve(small)) as server:
        batch_ms(server, source=None)
        answer_bytes = len(server.http.post("/v1/find", json={"problem": PROBLEMS[0], **TERMS}).content)
    enlarge(small, large)
    rates, batches, first_batches = defaultdict(list), defaultdict(list), {}
    with running([sys.executable, "-c", BARE]) as bare, running(serve(small)) as usual:
        first_batches["stored"] = batch_ms(usual)
        with running(serve(large)) as full:
            first_batches["a million trials"] = batch_ms(full)
            for server in (bare, usual, full):
                requests_per_s(server, folder, seconds)
            for _ in range(rounds):
                rates["bare FastAPI route"].append(requests_per_s(bare, folder, seconds))
                for name, server in (("stored", usual), ("a million trials", full)):
                    rates[name].append(requests_per_s(server, folder, seconds))
                    batches[name].append(batch_ms(server))
                with job_running(usual):
                    rates["a job running"].append(requests_per_s(usual, folder, seconds))
                    batches["a job running"].append(batch_ms(usual))
    print(f"{len(PROBLEMS)} problems, answers of {answer_bytes} bytes, {len(CORES)} cores")
    print(f"{'':20}{'finds/s':>9}{'of bare':>9}{'of stored':>11}{'batch':>10}{'batch at start':>16}")
    for name, rate in ((name, median(each)) for name, each in rates.items()):
        shares = f"{rate / median(rates['bare FastAPI route']):9.0%}{rate / median(rates['stored']):11.0%}"
        batch = f"{median(batches[name]):7.0f} ms" if name in batches else ""
        first = f"{first_batches[name]:13.0f} ms" if name in first_batches else ""
        print(f"{name:20}{rate:9.0f}{shares}{batch}{first}")
    print(f"hipfind --help {start_up_s('--help'):.2f} s, hipfind parse {start_up_s('parse', '-'):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=int, default=5, help="of each run of wrk")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keeps the measured problems for the next run")
    arguments = parser.parse_args()
    if not shutil.which("wrk"):
        raise SystemExit("this benchmark needs wrk: apt-get install wrk")
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        run(folder, arguments.seconds, arguments.rounds)


if __name__ == "__main__":
    main()
