"""PyTorch on hipfind's kernels. Importing this changes nothing, and does not import PyTorch."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from hipfind.torch.comparing import Comparison
from hipfind.torch.reports import Report, ReportRow
from hipfind.torch.settings import TorchSettings, require_pytorch

__all__ = ["Comparison", "Report", "ReportRow", "compare", "disable", "enable", "export", "report", "wait"]


def enable(
    url: str | None = None,
    db: str | os.PathLike[str] | None = None,
    mode: str | None = None,
    baseline: bool | None = None,
    tf32: bool | None = None,
) -> AbstractContextManager[object]:
    """From now on, convolutions, norms, poolings and large reductions run on hipfind's kernels where those win.

    Answers come from the service at `url`, or else from the perf db or bundle `db`, or else from this user's perf db.
    Tuning happens beside the job, unless `mode` is `hybrid` to measure each problem at its first call, or `fast` never
    to measure. With `baseline=False`, PyTorch is neither measured nor used for what hipfind can run. `tf32=True` lets
    fp32 convolutions use TF32 on ROCm. An argument that is left out comes from HIPFIND_URL, HIPFIND_DB and so on.

    As a context manager, it puts back at the end what held before.
    """
    require_pytorch()
    from hipfind.torch.eager import Switch
    from hipfind.torch.session import session_for

    settings = TorchSettings.read(url, db, mode, baseline, tf32)
    switch = Switch(settings)
    session_for(settings).warm_up()
    return switch


def disable() -> None:
    """PyTorch runs its own kernels again, and tuning ends. Models that were compiled by hipfind stay as they are."""
    if "hipfind.torch.session" in sys.modules:
        from hipfind.torch.eager import turn_off

        turn_off()


def wait() -> None:
    """Tunes all that this process has met, and returns when that is done."""
    if "hipfind.torch.session" in sys.modules:
        from hipfind.torch.session import finish_tuning

        finish_tuning()


def compare(function: Callable[..., Any], *args: Any) -> Comparison:
    """Tunes `function(*args)`, and then times and checks it beside plain PyTorch. Print the result for a table."""
    require_pytorch()
    return Comparison.of(function, args)


def export(program: Any, path: str | os.PathLike[str]) -> str:
    """Tunes an ExportedProgram, and writes it as an AOTInductor package that holds hipfind's kernels. Returns the path.

    The package loads without hipfind. The settings are those of `enable`, or else of the variables.
    """
    require_pytorch()
    from hipfind.torch.exporting.packaging import write_package

    write_package(program, Path(path))
    return os.fspath(path)


def report() -> Report:
    """What ran for each layer that this process has met, and the time saved and spent. Print it for a table."""
    return Report()
