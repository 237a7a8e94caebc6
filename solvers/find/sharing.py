"""How finds share a device with a job that is running on it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext


class Sharing:
    """This one is for a device that the finds have to themselves."""

    def before_turn(self, give_back_memory: Callable[[], None]) -> None:
        """May hold a find back between two trials, when it has no lock."""

    def request(self, method: str) -> AbstractContextManager[object]:
        """Surrounds each request to the runner. Only `sample` times kernels, and `use` hardly needs the device."""
        return nullcontext()
