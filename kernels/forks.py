"""Hooks round a fork, on the systems that have one."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable


def at_fork(**hooks: Callable[[], object]) -> None:
    """Takes the arguments of `os.register_at_fork`."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)
