"""What calling an invoker on PyTorch tensors costs the host, and whether it works in a graph and on other streams.

python benchmarks/invoker_overhead.py [--device cuda:0] [--url URL]
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from harness.service import private_service
from hipfind.client import Candidate, Client

# They are small, so that the device keeps up and only the host is timed.
PROBLEMS = (
    "convfp16 -n 1 -c 64 -H 14 -W 14 -k 64 -y 3 -x 3 -p 1 -q 1 -F 1",
    "bnormfp16 -n 4 -c 64 -H 14 -W 14 -m 1 --forw 2 -r 1",
)
CALLS, BATCHES = 50, 40


def random_tensors(candidate: Candidate, device: str) -> dict[str, Any]:
    return {
        name: torch.empty_strided(
            slot.lengths, slot.strides, dtype=getattr(torch, slot.dtype.numpy.name), device=device
        ).uniform_(0.5, 1)
        for name, slot in candidate.invoker.tensors.items()
    }


def host_us(call: Callable[[], object]) -> float:
    """The median over batches of calls, each too short to fill the device's queue."""
    times = []
    for _ in range(BATCHES):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        times.append((time.perf_counter() - start) * 1e6 / CALLS)
    return statistics.median(times)


def ways_that_differ(candidate: Candidate, tensors: dict[str, Any]) -> list[str]:
    """Runs the invoker in other ways, each on new inputs, and names those that do not give a plain call's result."""
    call = partial(candidate.invoker, **tensors)
    x, y = tensors["x"], tensors["y"]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()

    def on_side_stream() -> None:
        x_now = x.clone()
        x.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**7)  # a launch on any other stream would overtake this, and read the zeros
            x.copy_(x_now)
            call()
        torch.cuda.synchronize()

    def on_new_thread() -> None:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(call).result()

    ways = {"graph": graph.replay, "side stream": on_side_stream, "new thread": on_new_thread}
    if find_spec("cupy"):
        arrays = {name: import_module("cupy").from_dlpack(tensor) for name, tensor in tensors.items()}
        ways["CuPy"] = partial(candidate.invoker, **arrays)
    differing = []
    for name, run in ways.items():
        x.uniform_(0.5, 1)
        call()
        expected = y.clone()
        y.fill_(torch.nan)
        run()
        if not torch.allclose(y, expected, rtol=1e-2, atol=1e-3):
            differing.append(name)
    print(f"    checked: {', '.join(ways)}; different: {', '.join(differing) or 'none'}")
    return differing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="hip:0" if torch.version.hip else "cuda:0")
    parser.add_argument("--url", help="a running service; without it, a private one is started")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU, and PyTorch built for it")
    torch.cuda.set_device(int(options.device.partition(":")[2] or 0))
    is_right = True
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        private = private_service(options.device, str(folder / "perf.db"), folder / "cache", folder / "log")
        client = stack.enter_context(Client(options.url or stack.enter_context(private)))
        for problem in PROBLEMS:
            found = client.find(problem)
            print(f"{problem} on {found.device}")
            for candidate, answer in zip(found.candidates, found.answer["candidates"], strict=True):
                tensors, launches = random_tensors(candidate, "cuda"), len(answer["invoker"]["launches"])
                call_us = host_us(partial(candidate.invoker, **tensors))
                print(
                    f"  {candidate.solver}: {len(tensors)} tensors, {candidate.workspace_bytes} bytes of workspace,"
                    f" {launches} launches: {call_us:.1f} us per call, {call_us / launches:.1f} us per launch",
                    flush=True,
                )
                is_right &= not ways_that_differ(candidate, tensors)
        x, w = torch.rand(1, 64, 14, 14, device="cuda").half(), torch.rand(64, 64, 3, 3, device="cuda").half()
        print(f"torch.conv2d on the first problem: {host_us(partial(torch.conv2d, x, w, padding=1)):.1f} us per call")
    raise SystemExit(not is_right)


if __name__ == "__main__":
    main()
