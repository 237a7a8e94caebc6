"""Times every config of some solvers' spaces on a GPU, for replay.py. The same command carries on where it stopped."""

from __future__ import annotations

import argparse
import signal
import sys
import time
from pathlib import Path

from recording import TIMINGS, Recording, read, write

from hipfind.kernels.device import Device
from hipfind.solvers.find import Finder, FindOptions, Proposal
from hipfind.solvers.find.proposals import propose
from hipfind.solvers.find.selftest import Check
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.registry import solver_for

_NHWC = "--in_layout NHWC --fil_layout NHWC --out_layout NHWC -F 1"
# The dynamic solvers come first: their problems share their compiles.
SPACES = {
    "batchnorm_split_dynamic": (
        "bnormfp16 -n 128 -c 512 -H 28 -W 28 -m 1 --forw 1 -s 1 -r 1 --layout NHWC",
        "bnormfp16 -n 32 -c 1024 -H 14 -W 14 -m 1 --forw 1 -s 1 -r 1 --layout NHWC",
    ),
    "reduce_multiblock_dynamic": (
        "reduce -D 100,60,16,240 -R 0,2 -O 0",
        "reduce -D 16384,768 -R 0 -O 0",
        "reduce -D 8,4096,320 -R 1 -O 0",
    ),
    "conv_igemm_dynamic": (
        f"convfp16 -n 32 -c 256 -H 14 -W 14 -k 256 -y 3 -x 3 -p 1 -q 1 {_NHWC}",
        f"convfp16 -n 32 -c 1024 -H 14 -W 14 -k 256 -y 1 -x 1 {_NHWC}",
        f"convfp16 -n 16 -c 256 -H 28 -W 28 -k 256 -y 3 -x 3 -p 1 -q 1 -u 2 -v 2 {_NHWC}",
        f"convfp16 -n 1 -c 512 -H 64 -W 64 -k 512 -y 3 -x 3 -p 1 -q 1 {_NHWC}",
    ),
    "conv_igemm": (
        f"convfp16 -n 64 -c 512 -H 14 -W 14 -k 512 -y 3 -x 3 -p 1 -q 1 -u 2 -v 2 {_NHWC}",
        f"convfp16 -n 128 -c 512 -H 14 -W 14 -k 1280 -y 1 -x 1 {_NHWC}",
    ),
    "conv_patch": ("convfp16 -n 16 -c 128 -H 56 -W 56 -k 128 -y 3 -x 3 -p 1 -q 1 -F 1",),
    "pool_tiled": ("poolfp16 --input 32x64x112x112,NHWC -y 3 -x 3 -p 1 -q 1 -v 2 -u 2 -m max -F 1",),
    "conv_direct": ("convfp16 -n 32 -c 256 -H 28 -W 28 -k 256 -y 3 -x 3 -p 1 -q 1 -g 256 -F 1",),
}


def enumerate_space(solver_id: str, spelling: str, device: Device) -> tuple[Recording, list[Check]]:
    problem = parse_problem(spelling)
    solver = solver_for(problem, solver_id)
    if solver is None:
        raise SystemExit(f"there is no solver {solver_id}")
    offers = (propose(problem, device, solver, config, FindOptions()) for config in solver.configs(problem, device))
    proposals = [offer for offer in offers if isinstance(offer, Proposal)]
    configs = [each.config for each in proposals]
    space = {name: list(values) for name, values in solver.space(problem, device).items()}
    recording = Recording(
        network_config=problem.network_config,
        solver=solver_id,
        device=device.id,
        compiler=device.compiler,
        source_hash=solver.source_hash(device),
        space=space,
        shortlist=[configs.index(config) for config in solver.shortlist(problem, device)],
        points=[[config[name] for name in space] for config in configs],
        estimates_us=[round(each.estimate_us, 2) for each in proposals],
    )
    return recording, [Check(problem, each) for each in proposals]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--to", type=Path, default=TIMINGS)
    parser.add_argument("--seconds", type=float, default=600, help="stop after about this long")
    parser.add_argument("--solver", action="append", choices=SPACES, help="only this one; may be repeated")
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.seconds
    saved = {(each.network_config, each.solver): each for each in (read(arguments.to) if arguments.to.exists() else ())}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with Finder(arguments.device) as finder:
        spaces = [
            enumerate_space(solver_id, spelling, finder.device)
            for solver_id in arguments.solver or SPACES
            for spelling in SPACES[solver_id]
        ]
        for recording, checks in spaces:
            old = saved.get((recording.network_config, recording.solver))
            if old and old.is_of_same_code(recording):
                recording.times_us = old.times_us
            del checks[: len(recording.times_us)]
            if finder.device.is_gpu:  # on the cpu device, compiling ahead would disturb the timings
                for check in checks:
                    finder.compile_ahead(check.proposal.plan)
        for recording, checks in spaces:
            started = time.monotonic()
            saved[recording.network_config, recording.solver] = recording
            try:
                for check in checks:
                    trial = finder.check(check.problem, check.proposal.solver, check.proposal.config)
                    recording.times_us.append(trial.time_us and round(trial.time_us, 2))
                    if not trial.ok:
                        print(f"  {trial.config}: {trial.outcome}: {trial.message[:200]}")
                    if time.monotonic() > deadline:
                        return
            finally:
                write(arguments.to, list(saved.values()))
                progress = f"{len(recording.times_us)} of {len(recording.points)} in {time.monotonic() - started:.1f} s"
                print(f"{recording.solver} {recording.network_config}: {progress}", flush=True)


if __name__ == "__main__":
    main()
