"""The baseline: PyTorch's own way of computing a problem, verified and timed like a trial."""

from __future__ import annotations

import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata

from hipfind.kernels.errors import DeviceError, HipfindError
from hipfind.solvers.find.runner import HOUSEKEEPING_TIMEOUT_S, DeadlineError, Runner
from hipfind.solvers.problem import Problem

BASELINE_LIMIT_S = 30.0
"""How long PyTorch may take over a problem, its library's search for an algorithm included, before it is given up."""


@dataclass(frozen=True, kw_only=True)
class Baseline:
    """It has either a time or the reason that there is none."""

    name: str = "pytorch"
    version: str = ""
    """As `torch_version` gives it."""
    library: str = ""
    """The vendor's library behind PyTorch with its version, such as `MIOpen 3.4.0`. Empty on the cpu."""
    time_us: float | None = None
    bare_time_us: float | None = None
    """For a fused problem, PyTorch's time without the element-wise steps."""
    spread_us: float | None = None
    samples: int = 0
    max_error: float | None = None
    reason: str | None = None
    lasting: bool = True
    """False where the reason lies with this machine, which lacks PyTorch or failed. That is not worth storing."""


@cache
def torch_version() -> str | None:
    """The version of the installed PyTorch, or None. It does not import PyTorch."""
    try:
        return metadata.version("torch")
    except metadata.PackageNotFoundError:
        return None


class BaselineRunner:
    """Measures baselines in a child process of their own, which starts when it is first wanted."""

    def __init__(self, selector: str) -> None:
        self._runner = Runner(selector, "hipfind.solvers.find.baseline_child")

    def warm(self) -> None:
        """Starts the child without waiting, since PyTorch takes seconds to load."""

        def start() -> None:
            with suppress(HipfindError):  # `measure` will meet the same error, and report it
                self._runner.revive()

        if torch_version():
            threading.Thread(target=start, name="baseline", daemon=True).start()

    def measure(self, problem: Problem, limit_s: float) -> Baseline:
        if (version := torch_version()) is None:
            return Baseline(reason="PyTorch is not installed on the machine that measures", lasting=False)
        library = ""
        try:
            with self._runner.turn():
                library = self._runner.call("library", timeout_s=HOUSEKEEPING_TIMEOUT_S)
                try:
                    results = self._runner.call("measure", problem, timeout_s=limit_s)
                except DeadlineError:
                    results = {"reason": f"PyTorch stalled, and was given up after {limit_s:g} s"}
        except DeviceError as error:
            return Baseline(version=version, library=library, reason=f"PyTorch failed: {error}", lasting=False)
        return Baseline(version=version, library=library, **results)

    def stop(self) -> None:
        self._runner.stop()

    def close(self) -> None:
        self._runner.close()
