"""The engine: a perf db, perhaps a device, and all that answers finds and runs jobs on them."""

from __future__ import annotations

import logging
import threading
from contextlib import ExitStack, closing
from functools import partial
from typing import Self

from hipfind.engine.cache import AnswerCache
from hipfind.engine.code import CodeObjects
from hipfind.engine.devices import Devices
from hipfind.engine.families import FamilyFinds
from hipfind.engine.finds import Finds
from hipfind.engine.jobs.fleet import WorkerFleet
from hipfind.engine.jobs.node import Node
from hipfind.engine.measuring import Measurer
from hipfind.engine.miopen_answers import MiopenAnswers
from hipfind.engine.predictions import Predictions
from hipfind.engine.settings import NO_DEVICE, Settings
from hipfind.kernels.cache import CodeCache
from hipfind.kernels.device import Device
from hipfind.perfdb.db.database import Database
from hipfind.perfdb.results.demand import Demand
from hipfind.perfdb.results.rows import device_key
from hipfind.perfdb.results.store import Store
from hipfind.solvers.find import Finder
from hipfind.solvers.find.sharing import Sharing

_log = logging.getLogger(__name__)


class Engine:
    """Closing it ends every thread and child process that it started."""

    def __init__(self, settings: Settings, device: Device | None = None, sharing: Sharing | None = None) -> None:
        """A caller that has opened the device describes it, and then no child process starts until one is needed."""
        self.settings = settings
        self.stopping = threading.Event()
        """Set when it stops taking requests. Whatever streams without end must then finish."""
        with ExitStack() as stack:
            self._open(stack, device, sharing)
            self._stack = stack.pop_all()

    def _open(self, stack: ExitStack, device: Device | None, sharing: Sharing | None) -> None:
        settings, max_queued = self.settings, self.settings.limits.max_queued_finds
        self.database = stack.enter_context(Database(settings.db))
        if self.database.is_new:
            _log.warning("created a new, empty perf db: %s", self.database.name)
        self.store = Store(self.database)
        self.demand = stack.enter_context(closing(Demand(self.database)))
        code_cache = CodeCache(settings.cache_dir, settings.cache_bytes)
        open_finder = partial(Finder, settings.device, code_cache, settings.compile_jobs, sharing=sharing)
        self.measurer = None
        if device:
            self.measurer = stack.enter_context(closing(Measurer(self.store, device, open_finder, max_queued)))
        elif settings.device != NO_DEVICE:
            finder = stack.enter_context(open_finder())
            self.measurer = stack.enter_context(
                closing(Measurer(self.store, finder.device, lambda: finder, max_queued))
            )
        self.devices = Devices(self.store, self.measurer, settings.device)
        self.node = stack.enter_context(closing(Node(self.store, self.measurer, serves_all=settings.background)))
        self.devices.fleet = stack.enter_context(closing(WorkerFleet(self.node, max_queued)))
        self.code = CodeObjects(self.store, code_cache, self.devices)
        self.families = FamilyFinds(self.store, self.measurer)
        self.cache = AnswerCache(self.store, self.devices.state)
        self.predictions = Predictions(self.store, self.devices, self.code, self.cache, settings.background)
        stack.enter_context(closing(self.predictions))
        self.finds = Finds(self.store, self.cache, self.predictions, self.devices, self.demand)
        self.miopen = MiopenAnswers(self.database, self.devices, self.demand, settings.background)
        self.finds.libraries["miopen"] = stack.enter_context(closing(self.miopen))

    def network_configs(self, device: str | None) -> list[str]:
        """Of the problems that have been measured on a device."""
        return self.store.network_configs(device_key(self.devices.resolve(device)))

    def close(self) -> None:
        self.stopping.set()
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
