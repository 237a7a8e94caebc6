"""The replayer's id in the compile cache and in bundles. Working it out does not import PyTorch."""

from __future__ import annotations

import hashlib
import os
from importlib.util import find_spec
from pathlib import Path

from hipfind.kernels.cache import CodeCache

SOURCE = Path(__file__).with_name("replay.cpp")


def replayer_id() -> str | None:
    """It names the source, the build of PyTorch and the processor. None without PyTorch."""
    if not ((torch := find_spec("torch")) and torch.origin):
        return None
    facts = SOURCE.read_bytes() + Path(torch.origin).with_name("version.py").read_bytes() + os.uname().machine.encode()
    return hashlib.sha256(facts).hexdigest()


def built_replayer() -> dict[str, bytes]:
    """By its id, if a job on this machine has built it."""
    code_id = replayer_id()
    return {code_id: code} if code_id and (code := CodeCache().get(code_id)) else {}
