"""What the hip and cuda runtimes share: timing with device events, without the host's gaps between launches."""

from __future__ import annotations

import time
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

from hipfind.kernels.backends.base import Runtime
from hipfind.kernels.errors import DeviceError

_BALLAST_BYTES = 2**26
_BALLAST_FILLS = (2, 8, 64)
"""The head start of each attempt. One fill keeps a large GPU busy for about 20 us and costs the host about 5."""
_HARMLESS_GAP = 0.01


def compiler_or_none(compiler_version: Callable[[], str]) -> str:
    """A machine without the vendor's compiler can still run stored code, so its devices must open."""
    try:
        return compiler_version()
    except DeviceError:
        return "none"


class GpuRuntime(Runtime):
    """A GPU. No method changes the calling thread's current device, which belongs to the caller's framework."""

    def __init__(self) -> None:
        self._events: list[tuple[Any, Any]] = []

    def time_us(self, work: Callable[[], None], before: Callable[[], None], repeats: int) -> list[float]:
        """A device that outruns the host idles between launches, and the events would count that.

        So fills go first, to keep it busy while the host queues the work. A sample is taken again, with more of them,
        if the device reached the start event before the host had finished. Unlike a gate that the host opens, this
        cannot deadlock with work that waits for the device.
        """
        times: list[float] = []
        for fills in _BALLAST_FILLS:
            samples = self._samples(work, before, repeats - len(times), fills)
            is_last = fills == _BALLAST_FILLS[-1]
            times += [time_us for time_us, gap_us in samples if is_last or gap_us <= _HARMLESS_GAP * time_us]
        return times

    def _samples(
        self, work: Callable[[], None], before: Callable[[], None], count: int, fills: int
    ) -> list[tuple[float, float]]:
        """Each sample's time, and the most of it that the device can have spent waiting for the host."""
        if not count:
            return []
        while len(self._events) < count:
            self._events.append((self._new_event(), self._new_event()))
        events, gaps_us = self._events[:count], []
        for start, stop in events:
            for _ in range(fills):
                self.fill(self._ballast, 0, _BALLAST_BYTES)
            before()
            began = time.perf_counter()
            self._record(start)
            work()
            self._record(stop)
            gaps_us.append((time.perf_counter() - began) * 1e6 if self._is_reached(start) else 0.0)
        self.synchronize()
        return [(self._elapsed_ms(*pair) * 1e3, gap_us) for pair, gap_us in zip(events, gaps_us, strict=True)]

    @cached_property
    def _ballast(self) -> int:
        return self.allocate(_BALLAST_BYTES)

    @abstractmethod
    def _new_event(self) -> Any: ...

    @abstractmethod
    def _record(self, event: Any) -> None: ...

    @abstractmethod
    def _is_reached(self, event: Any) -> bool: ...

    @abstractmethod
    def _elapsed_ms(self, start: Any, stop: Any) -> float: ...
