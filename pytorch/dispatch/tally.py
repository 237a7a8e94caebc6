"""What the whole process shares: its routes by number, the calls that it left alone, and one lock for all of them."""

from __future__ import annotations

import itertools
import threading
import time
from collections import Counter
from typing import Protocol

from hipfind.kernels.forks import at_fork
from hipfind.torch.dispatch import native
from hipfind.torch.dispatch.route import TICK_S, Route


class RouteOwner(Protocol):
    """What is needed here of a router."""

    tuning_s: float

    @property
    def saved_s(self) -> float: ...

    def count(self, route: Route, count: native.Count, tick: int) -> None: ...


numbers = itertools.count(1)
"""For sessions, routes and kinds of call that are left alone."""
changed = threading.Condition()
routers: list[RouteOwner] = []
"""Closed ones too, for the report."""
routes: dict[int, tuple[RouteOwner, Route]] = {}
left_alone: Counter[tuple[str, str]] = Counter()
"""Calls that are no problem of hipfind's, by operator and reason."""
_left_alone_numbers: dict[tuple[str, str], int] = {}
_left_alone_kinds: dict[int, tuple[str, str]] = {}


def left_alone_number(kind: tuple[str, str]) -> int:
    """What the C++ dispatcher counts such calls under."""
    with changed:
        _left_alone_kinds[number := _left_alone_numbers.setdefault(kind, next(numbers))] = kind
        return number


def count(*counts: native.Count) -> None:
    tick = int(time.monotonic() / TICK_S)
    with changed:
        for each in counts:
            if found := routes.get(each.route):
                found[0].count(found[1], each, tick)
            elif kind := _left_alone_kinds.get(each.route):
                left_alone[kind] += each.calls


def collect() -> None:
    """Takes over what the C++ dispatcher has counted."""
    count(*native.take_counts())


def forget() -> None:
    """Empties the report."""
    collect()
    routers.clear()
    routes.clear()
    left_alone.clear()


def _start_after_fork() -> None:
    """The parent's lock may have been held, and its calls are the parent's to report."""
    global changed
    changed = threading.Condition()
    routers.clear()
    routes.clear()
    left_alone.clear()


at_fork(after_in_child=_start_after_fork)
