"""Times whole models under hipfind, compiled and in eager mode, beside PyTorch's best.

    python benchmarks/models.py                     # the headline models
    python benchmarks/models.py --others            # 24 more
    python benchmarks/models.py timm:regnety_016    # any of torchvision's or timm's

Inference is in bf16, compiled with freezing, and training is under autocast. The compiled column is timed by graph
replay, against the best of eager PyTorch, torch.compile and TorchScript's optimize_for_inference, each in both
layouts. The eager column is timed by the wall clock with no graph, in one layout. A result matches if its error against
fp32 is at most twice that of eager PyTorch in the same type, plus 1%. The exit status is 1 if one fails or differs.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from harness import zoo
from harness.service import private_service

Job = tuple[str, str]
_HEADER = (
    "model                compiled_us   peer_us  speed-up  best peer       enabled_us  eager_us  speed-up  matches"
)


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("models", nargs="*")
    add("--others", action="store_true")
    add("--one-layout", action="store_true", help="compile the peer in the model's usual layout only")
    add("--by-clock", action="store_true", help="time the compiled column too with no freezing and no graph")
    add("--compiled-only", action="store_true", help="leave out the eager column, and TorchScript as a peer")
    add("--db", help="the perf db (default: an empty one)")
    add("--cache", type=Path, help="the compile cache (default: an empty one)")
    add("--processes", type=int, default=max(1, (os.cpu_count() or 1) * 3 // 4))
    add("--services", type=int, default=1, help="on one perf db: one plans its finds while another measures")
    add("--prepare-s", type=float, default=86400, help="give up what is not compiled and measured after this long")
    add("--profile", action="store_true", help="add each pass's kernels to the JSON")
    add("--json", type=Path)
    options = parser.parse_args()
    options.models = options.models or list(zoo.OTHERS if options.others else zoo.HEADLINE)
    return options


def _serve(pipe: Connection, url: str) -> None:
    """A job is asked for twice: first to prepare it, and then to time it."""
    os.environ["HIPFIND_URL"] = url
    import torch

    from harness.model_runs import prepare

    timers: dict[Job, Any] = {}
    while job := pipe.recv():
        try:
            reply = timers.pop(job)() if job in timers else timers.setdefault(job, prepare(*job)) and {}
            torch.cuda.empty_cache()
        except Exception:
            reply = {"failure": traceback.format_exc()[-3000:]}
        pipe.send(reply)


def _reply(pipe: Connection) -> dict[str, Any]:
    try:
        return dict(pipe.recv())
    except (EOFError, OSError):
        return {"failure": "its process died"}


def run(jobs: list[Job], urls: list[str], options: argparse.Namespace) -> dict[str, dict[str, Any]]:
    context, end = multiprocessing.get_context("spawn"), time.monotonic() + options.prepare_s
    workers = {}
    for number in range(min(options.processes, len(jobs))):
        ours, theirs = context.Pipe()
        workers[ours] = context.Process(target=_serve, args=(theirs, urls[number % len(urls)]), daemon=True)
        workers[ours].start()
        theirs.close()
    results: dict[str, dict[str, Any]] = {name: {} for name in options.models}
    idle, waiting, busy, prepared = list(workers), list(jobs), dict[Any, Job](), {}
    while waiting or busy:
        # Near the end no job is started, since one that is cut off takes its process's prepared ones with it.
        while idle and waiting and time.monotonic() < end - options.prepare_s / 5:
            pipe = idle.pop()
            busy[pipe] = waiting.pop(0)
            pipe.send(busy[pipe])
        if not busy or not (ready := wait(list(busy), max(0, end - time.monotonic()))):
            break
        for each in ready:
            name, kind = job = busy.pop(each)
            results[name][kind] = _reply(each)  # type: ignore[arg-type]
            print(f"{name} {kind}: {results[name][kind].get('failure', 'prepared')}", file=sys.stderr, flush=True)
            prepared |= {} if results[name][kind] else {job: each}
            idle += [each] if workers[each].is_alive() else []  # type: ignore[index,list-item]
    for pipe in busy:
        workers[pipe].kill()
    for name, kind in sorted(prepared, key=lambda job: options.models.index(job[0])):
        if (pipe := prepared[name, kind]) not in busy and workers[pipe].is_alive():
            pipe.send((name, kind))
            results[name][kind] = _reply(pipe)
            if options.json:
                options.json.write_text(json.dumps(results))
    for worker in workers.values():
        worker.kill()
    return results


def line(name: str, results: dict[str, dict[str, Any]]) -> tuple[str, bool]:
    ours, eager = results.get("hipfind", {}), results.get("eager", {})
    if "us" not in ours or "peers_us" not in eager or "us" not in results.get("inductor", {}):
        failures = [each["failure"].splitlines()[-1] for each in results.values() if "failure" in each]
        return f"{name:20} FAILED: {'; '.join(failures) or 'it was not prepared in time'}", False
    peers = eager["peers_us"] | {
        kind: each["us"] for kind, each in results.items() if "inductor" in kind and "us" in each
    }
    peer = min(peers, key=peers.__getitem__)
    matches = all(each["error"] <= 2 * eager["pytorch_error"] + 0.01 for each in (ours, eager) if "us" in each)
    compiled = f"{ours['us']:12.0f}{peers[peer]:10.0f}{peers[peer] / ours['us']:10.2f}  {peer.partition('-')[0]:14}"
    enabled = " " * 32
    if "us" in eager:
        enabled = f"{eager['us']:12.0f}{eager['pytorch_us']:10.0f}{eager['pytorch_us'] / eager['us']:10.2f}"
    return f"{name:20}{compiled}{enabled}  {'yes' if matches else 'NO'}", matches


def main() -> int:
    options = read_options()
    os.environ.update(BY_CLOCK="1" * options.by_clock, COMPILED_ONLY="1" * options.compiled_only)
    kinds = ["hipfind", "eager", "inductor", *["inductor-other"] * (not options.one_layout)]
    jobs = [(name, kind) for name in options.models for kind in kinds]
    jobs = [job for job in jobs if job[1] != "inductor-other" or len(zoo.case_named(job[0]).lengths) > 3]
    # Training takes longest to compile. A peer's second layout seldom wins, so it is the first to be given up.
    jobs.sort(key=lambda job: (not zoo.case_named(job[0]).training, job[1] == "inductor-other"))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, ExitStack() as services:
        db, cache = options.db or f"{scratch}/perf.db", options.cache or Path(scratch, "cache")
        logs = (Path(scratch, f"service{number}.log") for number in range(options.services))
        urls = [services.enter_context(private_service("auto", db, cache, log)) for log in logs]
        os.environ.update(HIPFIND_CACHE_DIR=str(cache), TORCHINDUCTOR_COMPILE_THREADS="1")
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{scratch}/inductor", PROFILE_KERNELS="1" * options.profile)
        results = run(jobs, urls, options)
    lines = [line(name, each) for name, each in results.items()]
    print(_HEADER, *(text for text, _ in lines), sep="\n")
    return int(not all(matches for _, matches in lines))


if __name__ == "__main__":
    sys.exit(main())
