"""`compare`: one function on hipfind's kernels and on PyTorch's own, side by side."""

from __future__ import annotations

import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Self

from hipfind.torch.settings import TorchSettings

_ROUNDS, _ROUND_S = 5, 0.05


@dataclass(frozen=True, repr=False)
class Comparison:
    time_us: float
    """Of one call by the wall clock, with the GPU's work finished."""
    pytorch_time_us: float
    error: float
    """The largest difference in any returned tensor, over that tensor's largest magnitude in PyTorch."""

    @classmethod
    def of(cls, function: Callable[..., Any], args: Sequence[Any]) -> Self:
        from hipfind.torch.session import finish_tuning

        sides = (TorchSettings.current(), None)
        with _running_on(sides[0]):
            _results(function, args)
            finish_tuning()
        results = []
        for settings in sides:
            with _running_on(settings):
                results.append(_results(function, args))
        times_us: tuple[list[float], ...] = ([], [])
        for settings, times in [*zip(sides, times_us, strict=True)] * _ROUNDS:
            with _running_on(settings):
                times.append(_time_us(function, args))
        error = max(map(_error, *results), default=0.0)
        return cls(statistics.median(times_us[0]), statistics.median(times_us[1]), error)

    def __str__(self) -> str:
        return (
            f"         {'us':>12}  speed-up     error\n"
            f"PyTorch  {self.pytorch_time_us:12,.1f}\n"
            f"hipfind  {self.time_us:12,.1f}  {self.pytorch_time_us / self.time_us:7.2f}x  {self.error:8.1e}"
        )

    __repr__ = __str__


@contextmanager
def _running_on(settings: TorchSettings | None) -> Iterator[None]:
    """Without settings it is eager PyTorch, for a compiled function too."""
    import torch

    from hipfind.torch.eager import Switch

    with Switch(settings), ExitStack() as stack:
        if settings is None and "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def _results(function: Callable[..., Any], args: Sequence[Any]) -> list[Any]:
    """Each side draws the same random numbers."""
    import torch
    from torch.utils._pytree import tree_leaves

    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        return [each.detach().clone() for each in tree_leaves(function(*args)) if isinstance(each, torch.Tensor)]


def _time_us(function: Callable[..., Any], args: Sequence[Any]) -> float:
    import torch

    def now_s() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    began_s = now_s()
    function(*args)
    calls = max(1, int(_ROUND_S / (now_s() - began_s)))
    began_s = now_s()
    for _ in range(calls):
        function(*args)
    return (now_s() - began_s) / calls * 1e6


def _error(ours: Any, theirs: Any) -> float:
    """Infinite where the shapes differ, or where only one side has a NaN or an infinity."""
    if ours.shape != theirs.shape:
        return math.inf
    if not theirs.numel():
        return 0.0
    ours, theirs = (each.cdouble() if each.is_complex() else each.double() for each in (ours, theirs))
    is_same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    difference = (ours - theirs).abs().masked_fill(is_same, 0.0).nan_to_num(math.inf, math.inf).max()
    return float(difference / (theirs.abs().nan_to_num(0.0, 0.0).max() or 1.0))
