"""The ways of running a model that are compared. Each is prepared side by side with others, and timed alone."""

from __future__ import annotations

import copy
import os
import statistics
import time
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

import hipfind.torch
from harness import zoo

Work = Callable[[], list[Tensor]]
Results = dict[str, Any]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_BY_CLOCK = bool(os.environ.get("BY_CLOCK"))
_COMPILED_ONLY = bool(os.environ.get("COMPILED_ONLY"))
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_CHECKED_SAMPLES = 4
_TIMED_S, _ROUNDS = 0.12, 3


class Model:
    """One case's model in fp32, with statistics that suit its input."""

    def __init__(self, name: str) -> None:
        self.case = zoo.case_named(name)
        with torch.device(DEVICE):
            self._module, self._x = zoo.build(self.case.source), torch.randn(self.case.lengths)
        for label, weight in self._module.named_parameters():  # a layer that starts at zero would hide its branch
            if "bias" not in label and weight.abs().max() < 1e-3:
                nn.init.uniform_(weight, -0.2, 0.2)
        if norms := [each for each in self._module.modules() if isinstance(each, nn.BatchNorm2d)]:
            for norm in norms:
                norm.momentum = 1.0
            with torch.no_grad():
                self._module(torch.randn(_CHECKED_SAMPLES, *self.case.lengths[1:], device=DEVICE))
        self._module.train(self.case.training)

    @cached_property
    def _expected(self) -> list[Tensor]:
        """First asked for while hipfind is not enabled."""
        x = self._x if self.case.training else self._x[:_CHECKED_SAMPLES]
        return self._work(self._module, list(self._module.parameters()), x, False)()

    def layouts(self) -> list[bool]:
        return [self.case.channels_last, not self.case.channels_last][: 1 + (self._x.dim() > 3)]

    def work(self, channels_last: bool, wrap: Callable[[nn.Module, Tensor], Any] = lambda module, _: module) -> Work:
        """Inference in bf16, or a forward and a backward pass under autocast."""
        module, x = copy.deepcopy(self._module), self._x
        if channels_last:
            for tensor in (*module.parameters(), x := x.clone()):  # a video model has both 2D and 3D filters
                if layout := _CHANNELS_LAST.get(tensor.dim()):
                    tensor.data = tensor.data.to(memory_format=layout)
        if not self.case.training:
            module, x = module.bfloat16(), x.bfloat16()
        return self._work(wrap(module, x), list(module.parameters()), x, self.case.training)

    def error(self, work: Work) -> float:
        """Against fp32, by norm. In training it is the worse of the output's and the last weight's gradient's."""
        pairs = zip(work(), self._expected, strict=True)
        return max(float((ours[: len(theirs)].float() - theirs).norm() / theirs.norm()) for ours, theirs in pairs)

    def _work(self, run: Any, parameters: list[Tensor], x: Tensor, autocast: bool) -> Work:
        def work() -> list[Tensor]:
            with torch.set_grad_enabled(self.case.training):
                with torch.autocast(DEVICE, torch.bfloat16, autocast, cache_enabled=False):
                    y = run(x)
                if not self.case.training:
                    return [y]
                return [y.detach(), torch.autograd.grad(y.float().square().mean(), parameters)[-2]]

        return work


def prepare(name: str, kind: str) -> Callable[[], Results]:
    """Does all the compiling and measuring, and returns the function that times."""
    model = Model(name)
    if kind == "eager":
        return _eager(model)
    backend, _, which = kind.partition("-")
    torch._dynamo.config.recompile_limit = 256
    freezes = not (model.case.training or _BY_CLOCK)
    work = model.work(
        model.layouts()[bool(which)], lambda module, _: torch.compile(module, backend=backend, dynamic=False)
    )
    with torch._inductor.config.patch(freezing=freezes):
        work()
        hipfind.torch.wait()
        error = model.error(work)

    def timed() -> Results:
        with torch._inductor.config.patch(freezing=freezes):
            work()
            return {"us": _replay_us(work), "error": error, "ran": _ran(work), "kernels": _kernels(work)}

    return timed


def _eager(model: Model) -> Callable[[], Results]:
    peers = {f"eager-{layout}": model.work(layout) for layout in model.layouts()}
    work = next(iter(peers.values()))
    errors = {"pytorch_error": model.error(work)}
    if _COMPILED_ONLY:
        return lambda: errors | {"peers_us": {name: _replay_us(each) for name, each in peers.items()}}
    for layout in () if model.case.training or _BY_CLOCK else model.layouts():  # TorchScript's is frozen
        with suppress(Exception), torch.no_grad():  # TorchScript does not take every model
            scripted = model.work(layout, _scripted)
            for _ in range(3):
                scripted()
            peers[f"script-{layout}"] = scripted
    for each in peers.values():
        each()
    with hipfind.torch.enable():
        work()
        hipfind.torch.wait()

    def timed() -> Results:
        rounds: dict[str, list[float]] = {"pytorch_us": [], "us": []}
        for name in [*rounds] * _ROUNDS:
            with hipfind.torch.enable() if name == "us" else nullcontext():
                work(), work()  # the first call of each kind goes through Python
                rounds[name].append(wall_us(work))
        with hipfind.torch.enable():
            facts = {"error": model.error(work), "ran": _ran(work), "kernels": _kernels(work)}
            # With these, a slow row shows whether the host or the GPU was slow.
            facts |= {"rounds_us": rounds, "replay_us": _replay_us(work)}
        replays = {name: _replay_us(each) for name, each in peers.items()}
        return {name: min(times) for name, times in rounds.items()} | errors | facts | {"peers_us": replays}

    return timed


def _scripted(module: nn.Module, x: Tensor) -> Any:
    return torch.jit.optimize_for_inference(torch.jit.trace(module, x, check_trace=False))


def _rows() -> dict[str, hipfind.torch.ReportRow]:
    return {row.network_config: row for row in hipfind.torch.report().rows}


def wall_us(work: Work) -> float:
    """The median over bursts of five passes, with the host's time and no graph."""
    times, end = [], time.perf_counter() + _TIMED_S
    while len(times) < 2 or time.perf_counter() < end:
        _synchronize()
        start = time.perf_counter()
        for _ in range(5):
            work()
        _synchronize()
        times.append((time.perf_counter() - start) / 5 * 1e6)
    return statistics.median(times)


def _replay_us(work: Work) -> float:
    return wall_us(work if _BY_CLOCK else _captured(work))


def _captured(work: Work) -> Work:
    if DEVICE == "cpu":
        return work
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    _synchronize()
    with torch.cuda.stream(stream):
        work()
    _synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        try:
            work()
        finally:
            graph.capture_end()
    return graph.replay


def _ran(work: Work) -> dict[str, int]:
    """One pass's calls, by what ran them."""
    before = {name: row.calls for name, row in _rows().items()}
    work()
    calls: Counter[str] = Counter()
    for name, row in _rows().items():
        calls[row.ran] += row.calls - before.get(name, 0)
    return dict(+calls)


def _kernels(work: Work) -> list[tuple[str, float]]:
    """With --profile, a replay's kernels in order. Some overlap, so each has the time from the end of the last."""
    if not os.environ.get("PROFILE_KERNELS") or DEVICE == "cpu":
        return []
    replay = _captured(work)
    replay()
    _synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        replay()
        _synchronize()
    events = sorted((each for each in profile.events() if each.device_type.name == "CUDA"), key=_end_us)
    starts = [events[0].time_range.start, *map(_end_us, events[:-1])]
    return [(each.name[:70], round(_end_us(each) - start, 1)) for each, start in zip(events, starts, strict=True)]


def _end_us(event: Any) -> float:
    return float(event.time_range.end)


def _synchronize() -> None:
    if DEVICE != "cpu":
        torch.cuda.synchronize()
