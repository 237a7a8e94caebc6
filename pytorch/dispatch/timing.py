"""Timing PyTorch on the job's own calls, with its settings and layouts, and without waiting for the device."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

_SWEEP_BYTES, _SWEEPS = 2**27, 6
_POLL_S = 0.0002


@dataclass
class Sample:
    host_us: float
    events: tuple[Any, Any] | None

    @property
    def is_ready(self) -> bool:
        return self.events is None or bool(self.events[1].query())

    @property
    def device_us(self) -> float:
        return self.events[0].elapsed_time(self.events[1]) * 1e3 if self.events else self.host_us


def timed(work: Callable[[], Any], device: torch.device) -> tuple[Any, Sample]:
    """As a find does, it first empties the caches. That also keeps the device busy while the host queues the work."""
    events = None
    if device.type == "cuda":
        with suppress(torch.OutOfMemoryError):
            ballast = torch.empty(_SWEEP_BYTES // 4, dtype=torch.float32, device=device)
            for _ in range(_SWEEPS):
                ballast.max()
            del ballast
        events = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        stream = torch.cuda.current_stream(device)
        events[0].record(stream)
    began_s = time.perf_counter()
    result = work()
    host_us = (time.perf_counter() - began_s) * 1e6
    if events:
        events[1].record(stream)
    return result, Sample(host_us, events)


def finish_queued_work(device: torch.device, timeout_s: float) -> bool:
    """False if it does not end in time. It may never: a queued receive can depend on what this thread sends next."""
    if device.type == "cpu":
        return True
    event, deadline_s = torch.cuda.Event(), time.monotonic() + timeout_s
    event.record(torch.cuda.current_stream(device))
    while not event.query():
        if time.monotonic() > deadline_s:
            return False
        time.sleep(_POLL_S)
    return True


def free_bytes(device: torch.device) -> int:
    return int(torch.cuda.mem_get_info(device)[0]) if device.type == "cuda" else 2**62
