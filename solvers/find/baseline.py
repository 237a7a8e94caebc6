"""The baseline: PyTorch's own way of computing a problem, verified and timed like a trial."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from importlib import metadata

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
