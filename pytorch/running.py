"""What `hipfind run` does inside each process of the job that imports PyTorch."""

from __future__ import annotations

import atexit
import os
import signal
import sys
import threading
from pathlib import Path

STARTUP_FOLDER = Path(__file__).parent / "startup"
_MOST_ROWS = 40
_started_in: list[int] = []


def start() -> None:
    """PyTorch calls this as it finishes loading, and so does startup/sitecustomize.py.

    The first works where a launch script has replaced PYTHONPATH, and the second where PyTorch loads no extensions.
    """
    if not os.environ.get("HIPFIND_RUN") or _started_in:
        return
    _started_in.append(os.getpid())
    try:
        _enable()
    except Exception as error:
        print(f"hipfind is not enabled in {sys.executable}: {error}", file=sys.stderr)


def _enable() -> None:
    from hipfind.torch.settings import TorchSettings, require_pytorch

    require_pytorch()
    import torch

    from hipfind.torch.eager import Switch
    from hipfind.torch.session import session_for

    Switch(settings := TorchSettings.read())
    if torch.backends.cuda.is_built():  # many processes import PyTorch, and few of them use the GPU
        torch.cuda._lazy_call(lambda: session_for(settings).warm_up())
    atexit.register(_finish)
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _finish_and_die)


def _finish_and_die(number: int, _: object) -> None:
    """As a scheduler ends a job. The tuner stores what is left undone when it sees that the job has gone."""
    signal.signal(number, signal.SIG_DFL)
    try:
        _finish()
    finally:
        signal.raise_signal(number)


def _finish() -> None:
    """A forked process leaves the report to its parent."""
    from hipfind.torch import report

    if _started_in != [os.getpid()] or not (done := report()).rows:
        return
    print(done.table(_MOST_ROWS), file=sys.stderr, flush=True)
    if path := os.environ.get("HIPFIND_SAVE_WORKLOAD"):
        with Path(path).open("a", encoding="utf-8") as file:  # every rank adds its own
            file.write(done.workload)
