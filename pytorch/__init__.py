"""PyTorch on hipfind's kernels. Importing this changes nothing, and does not import PyTorch."""

from __future__ import annotations

import os
import sys
from contextlib import AbstractContextManager, ExitStack

from hipfind.torch.settings import TorchSettings, require_pytorch
from hipfind.torch.tally import Report, ReportRow

__all__ = ["Report", "ReportRow", "disable", "enable", "report"]


def enable(
    url: str | None = None,
    db: str | os.PathLike[str] | None = None,
    mode: str | None = None,
    baseline: bool | None = None,
) -> AbstractContextManager[object]:
    """From now on, convolutions, norms, poolings and large reductions run on hipfind's kernels where those win.

    Answers come from the service at `url`, or else from the perf db or bundle `db`, or else from a perf db in the
    cache folder. `mode` is `hybrid` to measure each problem at its first call, or `fast` never to measure. With
    `baseline=False`, hipfind's winner runs without PyTorch having been measured. An argument that is left out comes
    from HIPFIND_URL, HIPFIND_DB, HIPFIND_MODE or HIPFIND_BASELINE.

    As a context manager, it puts back at the end what held before.
    """
    require_pytorch()
    from hipfind.torch.eager.overrides import switch

    undo = ExitStack()
    undo.callback(switch, switch(TorchSettings.read(url, db, mode, baseline)))
    return undo


def disable() -> None:
    """PyTorch runs its own kernels again. Models that were compiled with hipfind's back end stay as they are."""
    if "torch" in sys.modules:
        from hipfind.torch.eager.overrides import switch

        switch(None)


def report() -> Report:
    """What ran for each problem that this process has met. Print it for a table."""
    return Report()
