"""One device's routes: a stored answer if there is one, a dynamic kernel meanwhile, and measuring when that is due."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import count

import torch

from hipfind.client.loading import open_runtime
from hipfind.kernels.backends.base import Runtime
from hipfind.solvers.problem import Problem
from hipfind.torch.dynamic import DynamicKernels
from hipfind.torch.launching import ConstantWeightsLauncher, Kernel, TorchLauncher, is_capturing
from hipfind.torch.route import Route
from hipfind.torch.settings import TorchSettings
from hipfind.torch.sources import AnswerSource, MeasuredKernel, RouteTerms

_FREE_MEASURING_S, _MEASURING_SHARE = 120.0, 0.2
"""Past the first, measuring takes at most this share of the job's time."""
_RETRY_S = 60.0
"""A source that has failed is left alone for this long."""
_IDLE_TIMEOUT_S = 30.0
_MOST_CPU_FLOPS = 10**8
"""The cpu device imitates a GPU, so on anything larger it cannot beat PyTorch and would take long to show it."""


class Router:
    """It raises nothing: after a failure, it warns and PyTorch runs the problem."""

    def __init__(self, settings: TorchSettings, device: torch.device, warn: Callable[[str], None]) -> None:
        self._settings, self._device, self._warn = settings, device, warn
        self._lock = threading.RLock()
        self._routes: dict[tuple[str, RouteTerms], Route] = {}
        self._ticks = count()
        self._opened: AnswerSource | None = None
        self._failure, self._retry_s = "", 0.0
        self._started_s, self._measuring_s = time.monotonic(), 0.0

    def route(self, problem: Problem, terms: RouteTerms) -> Route:
        with self._lock:
            key = (problem.network_config, terms)
            if key not in self._routes:
                self._routes[key] = route = Route(problem, terms)
                if reason := problem.unsupported() or self._hopeless(route):
                    route.leave(reason)
                else:
                    route.attend = self._first_call
            return self._routes[key]

    def settle(self, routes: Sequence[Route]) -> None:
        """Decides now what runs them, by measuring unless the mode forbids that."""
        with self._lock:
            new = [route for route in dict.fromkeys(routes) if route.attend == self._first_call]
            self._look_up(new)
            if self._settings.mode != "fast":
                self._measure([route for route in dict.fromkeys(routes) if self._is_waiting(route)])
            for route in new:
                self._start(route)

    def forget_unmeasured(self) -> None:
        with self._lock:
            self._routes = {key: route for key, route in self._routes.items() if route.measured}

    @property
    def is_working(self) -> bool:
        with self._lock:
            return self._source() is not None

    def close(self) -> None:
        with self._lock:
            source, self._opened, self._retry_s = self._opened, None, float("inf")
            if source:
                source.close()
            if "_dynamic" in vars(self):
                self._dynamic.release()

    @cached_property
    def _selector(self) -> str:
        if self._device.type == "cpu":
            return self._settings.cpu or "cpu"
        return f"{'hip' if torch.version.hip else 'cuda'}:{self._device.index}"

    @cached_property
    def runtime(self) -> Runtime:
        return open_runtime(self._selector)

    @cached_property
    def _dynamic(self) -> DynamicKernels:
        return DynamicKernels(self.runtime.device)

    def _hopeless(self, route: Route) -> str | None:
        is_compared = route.terms.baseline and self._settings.mode != "hybrid"
        if self._device.type == "cpu" and is_compared and route.problem.flops > _MOST_CPU_FLOPS:
            return "the cpu device is for tests, and too slow for a problem of this size"
        return None

    def _is_waiting(self, route: Route) -> bool:
        return route.attend in (self._first_call, self._later_call)

    def _first_call(self, route: Route) -> None:
        with self._lock:
            if route.attend == self._first_call:
                self._look_up([route])
                if self._settings.mode == "hybrid" and self._is_waiting(route):
                    self._measure([route])
                self._start(route)

    def _start(self, route: Route) -> None:
        """Gives a dynamic kernel to a route that has no answer yet."""
        if route.attend != self._first_call:
            return
        route.attend = self._later_call
        route.count(next(self._ticks))
        if route.measured:
            return
        with self._guarded(route):
            only_if_fast = route.terms.baseline and self._device.type != "cpu"
            kernel = self._dynamic.kernel(route.problem, route.terms.deterministic, only_if_fast)
            if isinstance(kernel, str):
                route.leave(kernel)
            else:
                self._use(route, kernel, "a dynamic kernel, not measured")

    def _later_call(self, route: Route) -> None:
        with self._lock:
            route.count(next(self._ticks))
            mode = self._settings.mode
            if not self._is_waiting(route) or not (route.is_due or mode == "hybrid") or is_capturing(self._device):
                return
            waiting = (each for each in self._routes.values() if each.attend == self._later_call and each is not route)
            due = [route, *(each for each in waiting if each.recurs_with(route))]
            allowed_s = _FREE_MEASURING_S + _MEASURING_SHARE * (time.monotonic() - self._started_s)
            if mode == "fast":
                self._look_up(due, refresh=True)
                for each in filter(self._is_waiting, due):
                    each.attend = None
            elif mode == "hybrid" or self._measuring_s < allowed_s:
                self._measure(due)
            for each in due:
                each.count_again()

    def _last_call(self, route: Route, reason: str) -> None:
        """The vendor's library may search for an algorithm when it first sees a shape, which a capture forbids."""
        if not is_capturing(self._device):
            route.leave(reason)
            route.attend = None

    def _look_up(self, routes: Sequence[Route], refresh: bool = False) -> None:
        with self._asking():
            if source := self._source():
                if refresh:
                    source.refresh()
                known = [route for route in routes if route.problem.network_config in source.known]
                for route, answer in _answers(source.stored, known):
                    if not isinstance(answer, str):
                        self._apply(route, answer, answer.is_complete)

    def _measure(self, routes: Sequence[Route]) -> None:
        if not routes or is_capturing(self._device) or not _becomes_idle(self._device):
            return
        began_s = time.monotonic()
        with self._asking():
            if source := self._source():
                try:
                    for route, answer in _answers(source.measure, routes):
                        if isinstance(answer, str):
                            self._warn(f"cannot measure {route.problem.network_config}: {answer}")
                            self._give_up(route, answer)
                        else:
                            self._apply(route, answer, is_final=True)
                finally:
                    source.release()
        for route in filter(self._is_waiting, routes):
            self._give_up(route, self._failure)
        self._measuring_s += time.monotonic() - began_s

    def _apply(self, route: Route, answer: MeasuredKernel, is_final: bool) -> None:
        baseline_us = answer.baseline.get("time_us")
        route.measured, route.row.time_us, route.row.baseline_us = answer, answer.time_us, baseline_us
        if is_final:
            route.attend = None
        if baseline_us is not None and baseline_us <= answer.time_us:
            if is_final:
                self._hand_over(route, "PyTorch is faster")
            else:
                route.leave("PyTorch is faster")
            return
        with self._guarded(route):
            lacking = answer.baseline.get("reason")
            self._use(route, answer.kernel, f"measured; no baseline: {lacking}" if lacking else "measured")

    def _give_up(self, route: Route, cause: str) -> None:
        """Without a comparison, only PyTorch is sure to be no slower than PyTorch."""
        if route.measured or not route.terms.baseline:
            self._start(route)
            route.attend = None
        else:
            self._hand_over(route, f"it could not be measured: {cause}")

    def _hand_over(self, route: Route, reason: str) -> None:
        launcher = route.launcher
        route.leave(reason)
        route.launcher, route.attend = launcher, partial(self._last_call, reason=reason) if launcher else None

    def _use(self, route: Route, kernel: Kernel, reason: str) -> None:
        kind = ConstantWeightsLauncher if route.terms.constant_weights else TorchLauncher
        route.use(kind(kernel.plan, kernel.fetch_code, self.runtime, self._device), kernel.solver, reason)

    def _source(self) -> AnswerSource | None:
        if self._opened is None and time.monotonic() >= self._retry_s:
            with self._asking():
                self._opened = AnswerSource(self._settings, self._selector, self.runtime.device.name)
        return self._opened

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failure, self._retry_s = str(error) or repr(error), time.monotonic() + _RETRY_S
            self._warn(f"cannot use {'the service' if self._settings.url else 'the perf db'}: {self._failure}")
            source, self._opened = self._opened, None
            if source:
                with self._asking():
                    source.close()

    @contextmanager
    def _guarded(self, route: Route) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = (str(error) or repr(error)).splitlines()[0]
            self._warn(f"cannot prepare a kernel for {route.problem.network_config}: {cause}")
            route.leave(f"its kernel could not be prepared: {cause}")


def _answers(
    ask: Callable[[Sequence[str], RouteTerms], list[MeasuredKernel | str]], routes: Sequence[Route]
) -> Iterator[tuple[Route, MeasuredKernel | str]]:
    for terms in dict.fromkeys(route.terms for route in routes):
        alike = [route for route in routes if route.terms == terms]
        yield from zip(alike, ask([route.problem.network_config for route in alike], terms), strict=True)


def _becomes_idle(device: torch.device) -> bool:
    """Waits for the job's own work. That may never end: a queued receive can depend on what this thread sends next."""
    if device.type == "cpu":
        return True
    waiter = threading.Thread(target=torch.cuda.synchronize, args=(device,), name="hipfind-idle", daemon=True)
    waiter.start()
    waiter.join(_IDLE_TIMEOUT_S)
    return not waiter.is_alive()
