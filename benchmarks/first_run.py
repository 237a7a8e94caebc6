"""What a job pays before it is at full speed in eager mode. Each part runs in a process of its own.

    cold      ResNet-50 inference, from an empty perf db and compile cache
    warm      the same again
    bundle    the same from a bundle, with an empty compile cache and with compiling made to fail
    lengths   a vocoder on 200 different lengths
    losses    a short training run of ResNet-50 on one batch, beside PyTorch's, on kernels that are not measured

A time runs from `enable()` to the end of the first pass in which every problem has been measured,
or to when the replayer is built, if that is later.
"""

from __future__ import annotations

import argparse
import copy
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch

import hipfind.torch
from harness import zoo
from harness.model_runs import DEVICE, Model, wall_us, warm_up
from hipfind.kernels.compiler import Compiler
from hipfind.torch.replay import library

PARTS = ("cold", "warm", "bundle", "lengths", "losses")


def to_full_speed(name: str, db: Path) -> str:
    model = Model(name)
    work = model.work(model.case.channels_last)
    work()
    theirs_us, start = wall_us(work), time.monotonic()
    with hipfind.torch.enable(db=db):
        warm_up(work)
        library.request(wait=True)
        work()
        took_s, ours_us = time.monotonic() - start, wall_us(work)
    rows = hipfind.torch.report().rows
    measured = f"{sum(row.time_us is not None for row in rows)} of {len(rows)} problems measured"
    return f"{took_s:.1f} s, then {theirs_us / ours_us:.2f}x eager PyTorch; {measured}"


def from_bundle(name: str, folder: Path) -> str:
    with mock.patch.object(Compiler, "submit", side_effect=AssertionError("it compiled")):
        return to_full_speed(name, folder / "bundle.db")


def lengths(folder: Path, count: int) -> str:
    model = zoo.build("vocoder").to(DEVICE, torch.bfloat16)
    layers = sum(hasattr(module, "groups") for module in model.modules())

    def host_ms(length: int) -> float:
        x = torch.randn(1, 80, length, device=DEVICE, dtype=torch.bfloat16)
        start = time.perf_counter()
        y = model(x)
        took_ms = (time.perf_counter() - start) * 1e3 / layers
        y.cpu()
        return took_ms

    with torch.no_grad():
        theirs = statistics.median(map(host_ms, range(100, 100 + count // 10)))
        with hipfind.torch.enable(db=folder / "perf.db"):
            host_ms(count)
            with mock.patch.object(Compiler, "submit", autospec=True, side_effect=Compiler.submit) as compiles:
                ours = list(map(host_ms, range(count + 1, 2 * count)))
    rows = hipfind.torch.report().rows
    return (
        f"{compiles.call_count} compiles after the first, {sum(row.time_us is not None for row in rows)} measured,"
        f" {sum(row.ran != 'pytorch' for row in rows)} of {len(rows)} problems on hipfind; host ms per layer: median"
        f" {statistics.median(ours):.2f}, most {max(ours):.2f}, PyTorch's median {theirs:.2f}"
    )


def losses(name: str, folder: Path) -> str:
    start = zoo.build(zoo.case_named(name).source).to(DEVICE, memory_format=torch.channels_last)
    x = torch.randn(32, 3, 128, 128, device=DEVICE).contiguous(memory_format=torch.channels_last)

    def curve() -> list[float]:
        model, seen = copy.deepcopy(start), []
        optimiser = torch.optim.SGD(model.parameters(), 0.002, momentum=0.9)
        for _ in range(24):
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(model(x).flatten(1), torch.arange(len(x), device=DEVICE))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            seen.append(round(loss.item(), 2))
        return seen[::4] + seen[-1:]

    theirs = curve()
    with hipfind.torch.enable(db=folder / "perf.db", mode="fast", baseline=False):
        return f"{curve()}, and PyTorch's {theirs}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", type=lambda text: text.split(","), default=PARTS)
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--folder", type=Path, help="for the perf db and the cache (default: an empty one)")
    parser.add_argument("--here", help=argparse.SUPPRESS)
    options = parser.parse_args()
    name, folder = options.model, options.folder
    if options.here:
        parts: dict[str, Callable[[], str]] = {
            "bundle": lambda: from_bundle(name, folder),
            "lengths": lambda: lengths(folder, 200),
            "losses": lambda: losses(name, folder),
        }
        print(f"{options.here}: {parts.get(options.here, lambda: to_full_speed(name, folder / 'perf.db'))()}")
        if options.here == "cold":
            hipfind.torch.report().save(folder / "workload.jsonl")
        return
    with tempfile.TemporaryDirectory() as scratch:
        (folder := folder or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for part in options.parts:
            if part == "bundle":
                files = (folder / "workload.jsonl", "--db", folder / "perf.db", "-o", folder / "bundle.db")
                subprocess.run(
                    [sys.executable, "-m", "hipfind.service.cli", "bundle", *files],
                    check=True,
                    env=os.environ | {"HIPFIND_CACHE_DIR": str(folder / "cache")},
                )
            cache = {"HIPFIND_CACHE_DIR": str(Path(scratch, "empty") if part == "bundle" else folder / "cache")}
            cache |= {"CXX": "none"} if part == "bundle" else {}
            command = [sys.executable, __file__, "--here", part, "--model", name, "--folder", folder]
            subprocess.run(command, check=True, env=os.environ | cache)


if __name__ == "__main__":
    main()
