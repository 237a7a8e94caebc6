"""The process's one session: its settings, a router for each device, and the forms of call that it has seen."""

from __future__ import annotations

import atexit
import logging
import os
import threading
import warnings
from collections.abc import Hashable
from typing import Any

import torch

from hipfind.torch.replay import library
from hipfind.torch.router import Router
from hipfind.torch.settings import TorchSettings

SITES: dict[Hashable, Any] = {}
"""The current session's call sites, by the form of their call. It is a global because every call looks here."""
_MOST_SITES = 20_000

_log = logging.getLogger("hipfind.torch")
_current: Session | None = None
_inherited: list[Session | None] = []
is_enabled = False
"""Whether the settings came from `enable`. If not, they follow the variables."""


class Session:
    def __init__(self, settings: TorchSettings) -> None:
        self.settings = settings
        self._routers: dict[torch.device, Router] = {}
        self._lock = threading.Lock()
        self._has_warned = False

    def serves(self, device_type: str) -> bool:
        """Beside a GPU, work on the cpu is left alone."""
        if device_type == "cpu":
            return bool(self.settings.cpu) or not torch.cuda.device_count()
        return device_type == "cuda"

    @property
    def dispatch_keys(self) -> list[str]:
        """ROCm's GPUs have CUDA's."""
        return [key for key in ("CPU", "CUDA") if self.serves(key.lower())]

    def router(self, device: torch.device) -> Router:
        with self._lock:
            if device not in self._routers:
                self._routers[device] = Router(self.settings, device, self.warn)
            return self._routers[device]

    def keep(self, form: Hashable, site: object) -> None:
        """A job with endless new shapes must not grow without end. A site that is dropped is soon made again."""
        if len(SITES) >= _MOST_SITES:
            SITES.clear()
            for router in list(self._routers.values()):
                router.forget_unmeasured()
        SITES[form] = site

    def warn(self, trouble: str) -> None:
        """Only the first trouble is a warning. The report has each problem's own."""
        message = f"hipfind {trouble}. The job goes on: hipfind.torch.report() says what runs."
        is_first, self._has_warned = not self._has_warned, True
        _log.debug(message, exc_info=True)
        if is_first:
            try:
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            except RuntimeWarning:  # a job that turns warnings into errors must not fail either
                _log.warning(message)

    def close(self) -> None:
        for router in list(self._routers.values()):
            router.close()


def current() -> Session:
    return _current or start(TorchSettings.read())


def start(settings: TorchSettings) -> Session:
    """Keeps the current session if it has these settings."""
    global _current
    if _current is None or _current.settings != settings:
        end()
        _current = Session(settings)
        library.request(settings.db)
    return _current


@atexit.register
def end() -> None:
    global _current
    ended, _current = _current, None
    SITES.clear()
    if library.loaded:
        library.loaded.forget_scripts()
    if ended:
        ended.close()


def _after_fork() -> None:
    """The parent's session is kept untouched, since closing its files and processes here would harm the parent."""
    global _current
    _inherited.append(_current)
    _current = _current and Session(_current.settings)
    SITES.clear()


os.register_at_fork(after_in_child=_after_fork)
