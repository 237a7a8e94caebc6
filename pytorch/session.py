"""Sessions: for one set of settings, a router for each device. One outlives `with enable()`, and goes on tuning."""

from __future__ import annotations

import atexit
import logging
import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from hipfind.kernels.forks import at_fork
from hipfind.kernels.redaction import without_secrets
from hipfind.perfdb.db.peeking import Contents, contents_of, count_of_results
from hipfind.torch.compiled import rivalry
from hipfind.torch.dispatch import hooks, native, tally
from hipfind.torch.dispatch.link import TunerLink
from hipfind.torch.dispatch.router import Router
from hipfind.torch.operations.forms import NoProblemError
from hipfind.torch.settings import TorchSettings

_MOST_SESSIONS = 4
"""Each has processes of its own. One that has been closed starts again when it is next used."""

_log = logging.getLogger("hipfind.torch")
_sessions: dict[TorchSettings, Session] = {}
_settings_by_name: dict[str, TorchSettings] = {}
_inherited: list[Session] = []


class Session:
    def __init__(self, settings: TorchSettings) -> None:
        self.settings, self.number = settings, next(tally.numbers)
        self.routers: dict[torch.device, Router] = {}
        self.known_calls: dict[Hashable, Any] = {}
        self._has_warned, self._compiles = False, 0
        self._spare_link: TunerLink | None = None
        self._contents = Contents.ELSEWHERE if settings.url else contents_of(settings.db)
        if settings.db and self._contents is Contents.MISSING:
            name = without_secrets(settings.db)
            if name.endswith(".bundle"):
                self.warn(f"cannot use the perf db: there is no bundle at {name}")
            else:
                _log.warning("hipfind found no perf db at %s, and creates a new, empty one", name)

    @property
    def stamp(self) -> object:
        """It changes with the file, where that alone decides which layers have kernels."""
        is_final = self._contents is Contents.BUNDLE or (self.settings.mode == "fast" and self.settings.baseline)
        return count_of_results(self.settings.db) if is_final and not self.settings.url else None

    def serves(self, device_type: str) -> bool:
        """Beside a GPU, work on the cpu is left alone."""
        if device_type == "cpu":
            return bool(self.settings.cpu) or not torch.cuda.device_count()
        return device_type == "cuda"

    def warm_up(self) -> None:
        """Starts a tuner now if a first call would wait for it, or if it has the dispatcher to build."""
        is_needed = self._contents in (Contents.RESULTS, Contents.BUNDLE)
        is_needed |= hooks.awaits_dispatcher() and bool(torch.cuda.device_count())
        with tally.changed, suppress(OSError):  # the first call will meet the same error, and warn
            if is_needed and not (self.routers or self._spare_link):
                self._spare_link = self._new_link()

    def router(self, device: torch.device) -> Router:
        with tally.changed:
            if device not in self.routers:
                if torch.utils.data.get_worker_info():
                    raise NoProblemError("it runs in a data loader's worker")
                if not self.serves(device.type):
                    raise NoProblemError("it runs on the cpu, beside a GPU")
                self.routers[device] = Router(
                    self.settings, device, self._contents, self._new_link, self.warn, lambda: self._compiles > 0
                )
            return self.routers[device]

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Meanwhile the job makes no calls, so the tuner has the GPU to itself."""
        self._compiles += 1
        try:
            yield
        finally:
            self._compiles -= 1

    def attend(self) -> None:
        """Any call may be the one that the routers of every session have asked for."""
        routers = [router for each in list(_sessions.values()) for router in list(each.routers.values())]
        for router in routers:
            if router.needs_attention:
                router.attend()
        if native.library:
            with tally.changed:
                native.library.want_python(any(router.needs_attention for router in routers))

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
        if native.library:
            native.library.forget_recipes()
        for router in list(self.routers.values()):
            router.close()
            rivalry.review(self.settings, router.routes.values())
        if self._spare_link:
            self._spare_link.kill()

    def _new_link(self) -> TunerLink:
        bundle = self.settings.db if self._contents is Contents.BUNDLE else None
        spare, self._spare_link = self._spare_link, None
        if spare and not spare.sees_the_same_gpus:
            spare.kill()
            spare = None
        return spare or TunerLink(bundle)


def session_for(settings: TorchSettings) -> Session:
    if session := _sessions.get(settings):
        return session
    with tally.changed:
        _settings_by_name[settings.name] = settings
        session = _sessions.get(settings) or _sessions.setdefault(settings, Session(settings))
        oldest = [each for each in _sessions if each != TorchSettings.enabled][
            : max(len(_sessions) - _MOST_SESSIONS, 0)
        ]
        closing = [_sessions.pop(each) for each in oldest]
    for each in closing:
        each.close()
    return session


def session_named(name: str) -> Session:
    """That of a compiled graph. One that was compiled by another process follows this one's variables."""
    return session_for(_settings_by_name.get(name) or _settings_by_name.setdefault(name, TorchSettings.read()))


def finish_tuning() -> None:
    for session in list(_sessions.values()):
        for router in list(session.routers.values()):
            router.finish_tuning()


@atexit.register
def close_sessions() -> None:
    while _sessions:
        _sessions.popitem()[1].close()


def _start_after_fork() -> None:
    """The parent's sessions are kept untouched, since closing their processes here would harm the parent."""
    _inherited.extend(_sessions.values())
    _sessions.clear()


at_fork(after_in_child=_start_after_fork)
