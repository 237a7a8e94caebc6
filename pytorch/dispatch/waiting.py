"""What a call waits for. By default that is nothing, unless our find would be quicker than the vendor's library."""

from __future__ import annotations

import time
from collections import deque

import torch

from hipfind.torch.dispatch.launching import is_capturing
from hipfind.torch.dispatch.route import Patience, Route
from hipfind.torch.operations.binding import Sizes
from hipfind.torch.settings import TorchSettings
from hipfind.torch.tuning.messages import Want

_FIRST_FIND_S = 1.0
"""What a family's find is taken to last, until some have."""


class WaitingRules:
    """For one device. The router's lock guards it."""

    def __init__(self, settings: TorchSettings, device: torch.device, may_find: bool) -> None:
        self._settings, self._device, self._may_find = settings, device, may_find
        self._first_calls_s: deque[float] = deque(maxlen=2)
        self._find_s, self._vendor_is_slow = _FIRST_FIND_S, False

    def note_find(self, took_s: float) -> None:
        self._find_s = min(_FIRST_FIND_S, (self._find_s + took_s) / 2)

    def note_first_call(self, took_s: float) -> bool:
        """Of one of the vendor's convolutions. Returns whether that has just proved the vendor slower than a find."""
        self._first_calls_s.append(took_s)
        was_slow = self._vendor_is_slow
        # A library's very first call also loads it, so one slow call says nothing.
        self._vendor_is_slow |= len(self._first_calls_s) == 2 and min(self._first_calls_s) > self._find_s
        return self._vendor_is_slow and not was_slow

    def is_slow(self, route: Route) -> bool:
        return self._vendor_is_slow and route.part.operation == "conv"

    def patience(self, route: Route) -> Patience:
        terms, is_off = route.terms, route.part.operation == "conv" and not torch._C._get_cudnn_enabled()
        if self._settings.strict:
            return Patience.A_LOOKUP
        if self._settings.mode == "hybrid" and self._may_find and not terms.deterministic:
            return Patience.A_WINNER
        if not terms.compares or (self._may_find and (is_off or (self.is_slow(route) and not terms.deterministic))):
            return Patience.A_VARIANT
        if route.is_compiled and self._may_find and not terms.deterministic:
            return Patience.A_WINNER_IN_A_CAPTURE
        return Patience.NOTHING

    def find_to_wait_for(self, route: Route, sizes: Sizes) -> Want | None:
        if route.patience is Patience.NOTHING or route.refusal or time.monotonic() < route.retry_s:
            return None
        if route.patience is Patience.A_WINNER_IN_A_CAPTURE:
            needs_winner = is_capturing(self._device)  # the graph would replay today's choice for good
        else:
            needs_winner = route.patience is Patience.A_WINNER and not is_capturing(self._device)
        if needs_winner:
            return None if route.is_tuned(sizes) else with_baseline(route, route.want(sizes))
        needs_variant = route.patience is Patience.A_VARIANT or not route.terms.compares
        return Want(route.number, sizes, is_family=True) if needs_variant and not route.candidate(sizes) else None


def with_baseline(route: Route, want: Want) -> Want:
    """The job cannot time PyTorch while it waits, so the tuner does."""
    is_missing = not want.is_family and route.terms.compares and not route.size(want.sizes).baseline
    return want._replace(needs_baseline=is_missing)
