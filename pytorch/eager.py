"""Eager mode: turning it on and off. It holds for all threads, and the latest `enable` that has not ended decides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

from hipfind.torch.compiled import adoption
from hipfind.torch.dispatch import calls, hooks, standing_aside, tally
from hipfind.torch.operations import EAGER_BINDINGS
from hipfind.torch.operations.binding import Binding
from hipfind.torch.session import close_sessions, session_for
from hipfind.torch.settings import TorchSettings

_switches: list[Switch] = []
_hooked: set[str | None] = set()


class Switch:
    """Making one turns eager mode on with these settings, or off with None. Leaving it as a context takes that back."""

    _latest: TorchSettings | None = None

    def __init__(self, settings: TorchSettings | None) -> None:
        self.settings = settings
        if settings and settings != Switch._latest:
            Switch._latest = settings
            standing_aside.come_back()
        if settings and settings.cpu not in _hooked:
            keys = [key for key in ("CPU", "CUDA") if session_for(settings).serves(key.lower())]
            hooks.install(EAGER_BINDINGS, keys, _run)
            adoption.install()
            _hooked.add(settings.cpu)
        with tally.changed:
            _switches.append(self)
            _follow_the_latest()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with tally.changed:
            if self in _switches:
                _switches.remove(self)
            _follow_the_latest()


def turn_off() -> None:
    """Takes back every `enable`, and ends the processes that tune."""
    with tally.changed:
        _switches.clear()
        Switch._latest = None
        _follow_the_latest()
    close_sessions()


def _follow_the_latest() -> None:
    TorchSettings.enabled = settings = _switches[-1].settings if _switches else None
    hooks.set_eager_session(session_for(settings).number if settings else 0)


def _run(binding: Binding, pytorch: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    # TorchScript's tracer records what PyTorch's own kernel calls, and would not see a launch of ours.
    if (settings := TorchSettings.enabled) is None or torch._C._is_tracing():
        return pytorch(*arguments)
    return calls.run(binding, session_for(settings), pytorch, arguments)
