"""What runs one problem now, and when a problem that is not measured has come back often enough to be."""

from __future__ import annotations

import time
from collections.abc import Callable

from hipfind.solvers.problem import Problem
from hipfind.torch.launching import TorchLauncher
from hipfind.torch.sources import MeasuredKernel, RouteTerms
from hipfind.torch.tally import row_for

_CALLS, _AGE_S = 32, 1.0
"""One pass of a deep model can call one problem dozens of times, but does so within a moment."""
_CALLS_AT_ANY_AGE = 128


class Route:
    def __init__(self, problem: Problem, terms: RouteTerms) -> None:
        self.problem, self.terms = problem, terms
        self.row = row_for(problem.network_config)
        self.launcher: TorchLauncher | None = None
        """None while PyTorch runs it."""
        self.measured: MeasuredKernel | None = None
        self.attend: Callable[[Route], None] | None = None
        """What must happen before a call, until it is settled what runs."""
        self._calls = self._first_tick = self._last_tick = 0
        self._first_s = 0.0

    def take(self) -> TorchLauncher | None:
        """Counts a call, and says what runs it."""
        self.row.calls += 1
        if attend := self.attend:
            attend(self)
        return self.launcher

    def use(self, launcher: TorchLauncher, solver: str, reason: str) -> None:
        self.launcher, self.row.ran, self.row.reason = launcher, solver, reason

    def leave(self, reason: str) -> None:
        self.launcher = None
        self.row.leave(reason)

    def count(self, tick: int) -> None:
        """`tick` numbers the calls of all problems that wait to be measured."""
        if not self._calls:
            self._first_tick, self._first_s = tick, time.monotonic()
        self._calls += 1
        self._last_tick = tick

    def count_again(self) -> None:
        self._calls = 0

    @property
    def is_due(self) -> bool:
        return self._calls >= _CALLS_AT_ANY_AGE or (self._calls >= _CALLS and time.monotonic() > self._first_s + _AGE_S)

    def recurs_with(self, due: Route) -> bool:
        """Whether it has kept coming back while `due` has, as the other layers of the same model do."""
        span = self._last_tick - max(self._first_tick, due._first_tick)
        return self._calls > 1 and 4 * span >= due._last_tick - due._first_tick
