"""What `hipfind run` does inside each process of the job that imports PyTorch."""

from __future__ import annotations

import atexit
import os
import sys
from pathlib import Path

from hipfind.torch import enable, report

STARTUP_FOLDER = Path(__file__).parent / "startup"
_MOST_ROWS = 40


def start() -> None:
    enable()
    atexit.register(_finish, os.getpid())


def _finish(pid: int) -> None:
    """A forked process inherits its parent's rows, and leaves them to the parent."""
    if pid != os.getpid() or not (done := report()).rows:
        return
    print(done.table(_MOST_ROWS), file=sys.stderr)
    if path := os.environ.get("HIPFIND_SAVE_WORKLOAD"):
        with Path(path).open("a", encoding="utf-8") as file:  # every rank adds its own
            file.write(done.workload)
