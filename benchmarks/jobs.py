"""Times whole jobs by the user's clock, beside plain PyTorch. Each run is alone in a new process, with nothing set.

    python benchmarks/jobs.py                         # all the parts, in about 15 minutes
    python benchmarks/jobs.py cold:speech long:speech:60 tuned:speech

    cold      the job with an empty perf db and an empty compile cache
    long      the same, left running for two minutes, or for so many seconds
    tuned     the job again, after one of those and `hipfind tune --pending`
    compile   the first call of a compiled ResNet-50, with empty caches and then in a second process

A job's time runs from before `enable()` to the end of its process, and includes making the model. Its memory is the
most that the whole GPU held, which needs nvidia-ml-py.
"""

from __future__ import annotations

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

_JOBS = ("speech", "detection", "pictures", "training", "classifying", "segmenting")
_PARTS = (
    *(f"cold:{job}" for job in _JOBS),
    *("long:speech", "long:training"),
    *(f"tuned:{job}" for job in _JOBS),
    "compile:resnet50",
)
_UNSEEN_FROM = 350
"""The number of a tuned job's first step. Where sizes change, nothing is stored for any one of them."""


@dataclass
class Run:
    whole_s: float
    steps_s: list[float]
    peak_gb: float

    @property
    def late_ms(self) -> float:
        """The median step of the second half."""
        return statistics.median(self.steps_s[len(self.steps_s) // 2 :]) * 1e3


def run_here(name: str, side: str, first: int, seconds: float, result: Path) -> None:
    from harness.job_steps import JOBS

    job, steps_s = JOBS[name], list[float]()
    importlib.import_module(job.needs)
    began = time.time()
    if side == "hipfind":
        import hipfind.torch

        hipfind.torch.enable()
    step = job.make()
    while time.time() - began < seconds if seconds else len(steps_s) < job.steps:
        before = time.perf_counter()
        step(first + len(steps_s))
        steps_s.append(time.perf_counter() - before)
    result.write_text(json.dumps({"began": began, "steps_s": steps_s}))
    if side == "hipfind":
        result.with_suffix(".report").write_text(str(hipfind.torch.report()))


@cache
def _gpu() -> object:
    if not Path("/dev/nvidiactl").exists():
        return None
    import pynvml

    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByIndex(0)


def _used_gb() -> float:
    return float(sys.modules["pynvml"].nvmlDeviceGetMemoryInfo(_gpu()).used) / 1e9 if _gpu() else 0.0


class Runs:
    """A home is a folder with a perf db and caches of its own."""

    def __init__(self, folder: Path, extends_peer: bool) -> None:
        self._folder, self._extends_peer = folder, extends_peer

    def cold(self, name: str) -> str:
        theirs, ours = self._peer(name), self._run(name, "hipfind", f"{name}-cold")
        return (
            f"{ours.whole_s:.1f} s against {theirs.whole_s:.1f}; longest step {max(ours.steps_s):.2f} s against"
            f" {max(theirs.steps_s):.2f}, and after the first {max(ours.steps_s[1:]):.2f} against"
            f" {max(theirs.steps_s[1:]):.2f}; {ours.peak_gb:.1f} GB against {theirs.peak_gb:.1f}"
        )

    def tuned(self, name: str) -> str:
        home, began = f"{name}-long" if (self._folder / f"{name}-long").exists() else f"{name}-cold", time.time()
        command = [sys.executable, "-m", "hipfind.service.cli", "tune", "--pending"]
        subprocess.run(command, env=self._environment(home), check=True, capture_output=True)
        tuning_s = time.time() - began
        theirs, ours = self._peer(name), self._run(name, "hipfind", home, first=_UNSEEN_FROM)
        return (
            f"{ours.whole_s:.1f} s against {theirs.whole_s:.1f}; a step {ours.late_ms:.1f} ms against"
            f" {theirs.late_ms:.1f} ({theirs.late_ms / ours.late_ms:.2f}x); --pending took {tuning_s:.0f} s"
        )

    def long(self, name: str, seconds: str = "120") -> str:
        long_s, note = float(seconds), ""
        if self._extends_peer:
            theirs, note = self._peer(name), " (by its rate in the short job)"
            their_steps = len(theirs.steps_s) + (long_s - sum(theirs.steps_s)) * 1e3 / theirs.late_ms
        else:
            theirs = self._run(name, "pytorch", "pytorch", seconds=long_s)
            their_steps = len(theirs.steps_s)
        ours = self._run(name, "hipfind", f"{name}-long", seconds=long_s)
        return (
            f"{len(ours.steps_s)} steps in {long_s:g} s against {their_steps:.0f}{note}"
            f" ({len(ours.steps_s) / their_steps:.2f}x); a late step {ours.late_ms:.1f} ms against"
            f" {theirs.late_ms:.1f}; longest after the first {max(ours.steps_s[1:]):.2f} s;"
            f" {ours.peak_gb:.1f} GB against {theirs.peak_gb:.1f}"
        )

    def compile(self, _: str) -> str:
        firsts = {
            name: [self._run(name, "pytorch", name).steps_s[0] for _ in range(2)] for name in ("inductor", "compiled")
        }
        (cold, warm), (their_cold, their_warm) = firsts["compiled"], firsts["inductor"]
        return (
            f"{cold:.1f} s against Inductor's {their_cold:.1f}; in a second process {warm:.1f} against {their_warm:.1f}"
        )

    def _peer(self, name: str) -> Run:
        kept = self._folder / "pytorch" / f"{name}.peer"
        if not kept.parent.exists():  # the machine's first process also reads PyTorch from the disk
            self._run("tiny", "pytorch", "pytorch")
        if not kept.exists():
            run = self._run(name, "pytorch", "pytorch")
            kept.write_text(json.dumps(asdict(run)))
        return Run(**json.loads(kept.read_text()))

    def _environment(self, home: str) -> dict[str, str]:
        folder = self._folder / home
        folder.mkdir(parents=True, exist_ok=True)
        places = {"HIPFIND_CACHE_DIR": "cache", "XDG_DATA_HOME": "data", "TORCHINDUCTOR_CACHE_DIR": "inductor"}
        places["HIPFIND_TUNER_LOG"] = "tuner.log"
        return os.environ | {name: str(folder / place) for name, place in places.items()}

    def _run(self, name: str, side: str, home: str, first: int = 0, seconds: float = 0.0) -> Run:
        environment, result = self._environment(home), self._folder / home / f"{name}-{first}-{seconds:.0f}.json"
        command = [sys.executable, __file__, "--here", json.dumps([name, side, first, seconds, str(result)])]
        idle_gb = peak_gb = _used_gb()
        with subprocess.Popen(command, env=environment) as process:
            while process.poll() is None:
                peak_gb = max(peak_gb, _used_gb())
                time.sleep(0.02)
        if process.returncode:
            raise SystemExit(f"the job {name} failed")
        ended, facts = time.time(), json.loads(result.read_text())
        return Run(ended - facts["began"], facts["steps_s"], peak_gb - idle_gb)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=_PARTS, metavar="PART:JOB")
    parser.add_argument("--folder", type=Path, help="keep the perf dbs, step times, reports and logs there")
    parser.add_argument("--extend-peer", action="store_true", help="in place of PyTorch's long run, extend its rate")
    parser.add_argument("--here", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        *given, result = options.here
        run_here(*given, Path(result))  # type: ignore[call-arg,arg-type]
        return
    with tempfile.TemporaryDirectory() as scratch:
        runs = Runs(options.folder or Path(scratch), options.extend_peer)
        for part in options.parts:
            kind, *arguments = part.split(":")
            print(f"{part:22}{getattr(runs, kind)(*arguments)}", flush=True)


if __name__ == "__main__":
    main()
