"""The baseline: PyTorch's own way of computing a problem, verified and timed like a trial."""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib import metadata

from hipfind.kernels.errors import DeviceError, HipfindError
from hipfind.solvers.find.runner import HOUSEKEEPING_TIMEOUT_S, DeadlineError, Runner
from hipfind.solvers.problem import Problem

BASELINE_LIMIT_S = 600.0
"""How long PyTorch may take over a problem. MIOpen's first call searches and compiles, which can take minutes."""
_STALL_REMEMBERED_S = 3600.0
_SETTING_STARTS = ("PYTORCH_MIOPEN_", "MIOPEN_FIND_", "MIOPEN_DEBUG_", "TORCH_CUDNN_")
_DETERMINISTIC = "deterministic"


@dataclass(frozen=True, kw_only=True)
class Baseline:
    """It has either a time or the reason that there is none."""

    name: str = "pytorch"
    version: str = ""
    """As `torch_version` gives it."""
    library: str = ""
    """The vendor's library behind PyTorch with its version, such as `MIOpen 3.4.0`. Empty on the cpu."""
    settings: str = ""
    """What else decided the library's choice of kernel, as `baseline_settings` gives it."""
    time_us: float | None = None
    bare_time_us: float | None = None
    """For a fused problem, PyTorch's time without the element-wise steps."""
    spread_us: float | None = None
    samples: int = 0
    max_error: float | None = None
    reason: str | None = None
    lasting: bool = True
    """False where the reason lies with this machine, which lacks PyTorch or failed. That is not worth storing."""

    @property
    def deterministic(self) -> bool:
        return _DETERMINISTIC in self.settings.split()

    def holds_here(self, deterministic: bool) -> bool:
        """Whether this process would measure it with the same PyTorch and settings."""
        return (self.version, self.settings) == (torch_version(), baseline_settings(deterministic))


def baseline_settings(deterministic: bool) -> str:
    """The caller's demand for determinism, and this process's variables that steer the vendor's library."""
    variables = sorted(f"{name}={value}" for name, value in os.environ.items() if name.startswith(_SETTING_STARTS))
    return " ".join([_DETERMINISTIC, *variables] if deterministic else variables)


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
        self._stalls: dict[tuple[str, bool, float], float] = {}
        """When each was given up. It is not tried again at once, since that would hold every find up as long."""

    def warm(self) -> None:
        """Starts the child without waiting, since PyTorch takes seconds to load."""

        def start() -> None:
            with suppress(HipfindError):  # `measure` will meet the same error, and report it
                self._runner.revive()

        if torch_version():
            threading.Thread(target=start, name="baseline", daemon=True).start()

    def measure(self, problem: Problem, limit_s: float, deterministic: bool) -> Baseline:
        if (version := torch_version()) is None:
            return Baseline(reason="PyTorch is not installed on the machine that measures", lasting=False)
        baseline = partial(Baseline, version=version, settings=baseline_settings(deterministic))
        stalled = baseline(reason=f"PyTorch stalled, and was given up after {limit_s:g} s", lasting=False)
        attempt = problem.network_config, deterministic, limit_s
        if attempt in self._stalls and time.monotonic() - self._stalls[attempt] < _STALL_REMEMBERED_S:
            return stalled
        library = ""
        try:
            with self._runner.turn():
                library = self._runner.call("library", timeout_s=HOUSEKEEPING_TIMEOUT_S)
                results = self._runner.call("measure", problem, deterministic, timeout_s=limit_s)
        except DeadlineError:
            self._stalls[attempt] = time.monotonic()
            return stalled
        except DeviceError as error:
            return baseline(library=library, reason=f"PyTorch failed: {error}", lasting=False)
        return baseline(library=library, **results)

    def stop(self) -> None:
        self._runner.stop()

    def close(self) -> None:
        self._runner.close()
