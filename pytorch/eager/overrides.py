"""Turning eager mode on and off."""

from __future__ import annotations

from hipfind.torch import session
from hipfind.torch.eager import conv, norms, pooling, reductions
from hipfind.torch.replay.kernels import Overrides
from hipfind.torch.settings import TorchSettings

OVERRIDES = conv.OVERRIDES | norms.OVERRIDES | pooling.OVERRIDES | reductions.OVERRIDES
_in_place: list[Overrides] = []


def switch(settings: TorchSettings | None) -> TorchSettings | None:
    """Enables eager mode with these settings, or disables it. Returns what held before."""
    before = session.current().settings if session.is_enabled else None
    while _in_place:
        _in_place.pop().remove()
    session.is_enabled = settings is not None
    if settings is None:
        session.end()
    else:
        _in_place.append(Overrides("aten", OVERRIDES, session.start(settings).dispatch_keys))
    return before
