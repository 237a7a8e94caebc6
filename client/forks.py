"""Objects that a forked process must renew: it shares its parent's sockets, and inherits locks that stay held."""

from __future__ import annotations

from typing import Protocol
from weakref import WeakSet

from hipfind.kernels.forks import at_fork


class Renewable(Protocol):
    def _renew(self) -> None:
        """Replaces locks and forgets connections. It runs in the child, before the child's own code."""


_living: WeakSet[Renewable] = WeakSet()


def renew_in_children(owner: Renewable) -> None:
    _living.add(owner)


def _renew_all() -> None:
    for owner in list(_living):
        owner._renew()


at_fork(after_in_child=_renew_all)
