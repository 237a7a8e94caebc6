"""What a service does between requests: it follows other processes' writes, saves its counts, and warms its memory."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque

from hipfind.kernels.errors import HipfindError
from hipfind.perfdb.demand import Demand
from hipfind.perfdb.store import Change, Store
from hipfind.service.devices import Devices
from hipfind.service.finds import Finds

_FOLLOW_S = 0.1
"""How long a result that another process has replaced can still be served."""
_SAVE_S = 10.0
_WARM_ANSWERS = 5000

_log = logging.getLogger(__name__)


class Upkeep:
    def __init__(self, store: Store, devices: Devices, finds: Finds, demand: Demand) -> None:
        self._store = store
        self._devices = devices
        self._finds = finds
        self._demand = demand
        self._stop = threading.Event()
        self._tick = finds.memory.tick
        self._device_state = self._read_device_state()
        self._cold: deque[Change] = deque(store.most_wanted(_WARM_ANSWERS), maxlen=_WARM_ANSWERS)
        self._save_at = time.monotonic() + _SAVE_S
        self._thread = threading.Thread(target=self._run, name="upkeep", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stop.wait(_FOLLOW_S / 10 if self._cold else _FOLLOW_S):
            try:
                self._follow()
                self._warm()
                if time.monotonic() >= self._save_at:
                    self._save_at = time.monotonic() + _SAVE_S
                    self._demand.flush()
            except Exception as error:
                _log.error("%s", error, exc_info=not isinstance(error, HipfindError))
                self._stop.wait(1.0)

    def _follow(self) -> None:
        memory = self._finds.memory
        memory.follow()
        if memory.tick != self._tick:
            self._devices.refresh()
            changes = self._store.changes(self._tick)
            self._tick = changes.tick
            self._cold.extend(change for change in changes.results if change.complete)
        if (state := self._read_device_state()) != self._device_state:
            self._device_state = state
            memory.clear()
            self._cold.extend(self._store.most_wanted(_WARM_ANSWERS))

    def _read_device_state(self) -> object:
        """What decides which device a request means, and what an answer calls it."""
        return [known.key for known in self._devices.known], [device.id for device in self._devices.attached()]

    def _warm(self) -> None:
        deadline = time.monotonic() + _FOLLOW_S
        while self._cold and time.monotonic() < deadline:
            change = self._cold.popleft()
            self._finds.warm(change.network_config, change.device_key)
