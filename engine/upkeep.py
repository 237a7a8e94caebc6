"""What a service does between requests: it follows other processes' writes, and saves its answers and counts."""

from __future__ import annotations

import itertools
import logging
import threading
from collections.abc import Callable

from hipfind.engine.devices import Devices
from hipfind.engine.stored import StoredAnswers
from hipfind.kernels.errors import HipfindError
from hipfind.perfdb.results.demand import Demand

_TURN_S = 0.1
"""How long a result that another process has replaced can still be served."""
_TURNS_PER_SAVE = 10
_TURNS_PER_COUNT = 100
_PAUSE_AFTER_FAILURE_S = 2.0

_log = logging.getLogger(__name__)


class Upkeep:
    """Closing it saves what is still unsaved."""

    def __init__(self, devices: Devices, stored: StoredAnswers, demand: Demand) -> None:
        self._devices = devices
        self._stored = stored
        self._demand = demand
        self._stop = threading.Event()
        self._tick = stored.memory.tick
        self._device_state = self._read_device_state()
        self._thread = threading.Thread(target=self._run, name="upkeep", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()

    def _run(self) -> None:
        for turn in itertools.count(1):
            last = self._stop.wait(_TURN_S)
            if last or turn % _TURNS_PER_SAVE == 0:
                self._attempt(self._stored.saved.flush)
            if last or turn % _TURNS_PER_COUNT == 0:
                self._attempt(self._demand.flush)
            if last:
                return
            self._attempt(self._follow)

    def _attempt(self, chore: Callable[[], None]) -> None:
        try:
            chore()
        except Exception as error:
            _log.error("%s", error, exc_info=not isinstance(error, HipfindError))
            self._stop.wait(_PAUSE_AFTER_FAILURE_S)

    def _follow(self) -> None:
        memory = self._stored.memory
        memory.follow()
        if memory.tick != self._tick:
            self._tick = memory.tick
            self._devices.refresh()
        if (state := self._read_device_state()) != self._device_state:
            self._device_state = state
            memory.clear()

    def _read_device_state(self) -> object:
        """What decides which device a request means, and what an answer calls it."""
        return [known.key for known in self._devices.known], [device.id for device in self._devices.attached()]
