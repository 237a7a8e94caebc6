"""The parts of one running service, opened and closed together."""

from __future__ import annotations

import threading
from contextlib import ExitStack, closing
from functools import partial
from typing import Self

from hipfind.engine.answers import Answers
from hipfind.engine.code import CodeObjects
from hipfind.engine.devices import Devices
from hipfind.engine.finds import Finds
from hipfind.engine.guesses import Guesses
from hipfind.engine.jobs.fleet import WorkerFleet
from hipfind.engine.jobs.node import Node
from hipfind.engine.measuring import Measurer
from hipfind.engine.miopen_answers import MiopenAnswers
from hipfind.engine.settings import NO_DEVICE, Settings
from hipfind.engine.stored import NO_LIMITS, StoredAnswers
from hipfind.engine.upkeep import Upkeep
from hipfind.kernels.cache import CodeCache
from hipfind.perfdb.db.database import Database
from hipfind.perfdb.results.demand import Demand
from hipfind.perfdb.results.store import Store
from hipfind.service.http.metrics import Metrics
from hipfind.solvers.find import Finder


class Context:
    """It needs no HTTP server. Closing it ends every thread and child process that it started."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.stopping = threading.Event()
        """Set when the service stops taking requests. A route that streams without end must then finish."""
        with ExitStack() as stack:
            self._open(stack)
            self._stack = stack.pop_all()

    def _open(self, stack: ExitStack) -> None:
        settings = self.settings
        self.metrics = Metrics()
        self.database = stack.enter_context(Database(settings.db))
        self.store = Store(self.database)
        self.demand = Demand(self.database)
        cache = CodeCache(settings.cache_dir, settings.cache_bytes)
        self.measurer = None
        if settings.device != NO_DEVICE:
            finder = Finder(settings.device, cache, settings.compile_jobs)
            measurer = Measurer(self.store, finder, settings.limits.max_queued_finds, self.metrics.trials)
            self.measurer = stack.enter_context(closing(measurer))
            self.metrics.gauge("queued_finds", "Finds that wait for the device or run on it", lambda: measurer.queued)
        self.devices = Devices(self.store, self.measurer, settings.device)
        self.node = stack.enter_context(closing(Node(self.store, self.measurer, serves_all=settings.background)))
        self.devices.fleet = stack.enter_context(closing(WorkerFleet(self.node, settings.limits.max_queued_finds)))
        self.code = CodeObjects(self.store, cache, self.devices)
        self.answers = Answers(self.devices, self.code)
        self.stored = StoredAnswers(self.store, self.devices, self.answers)
        if self.measurer:
            self.measurer.after_find = partial(self.stored.make, device=self.measurer.device, ranking=NO_LIMITS)
        self.guesses = Guesses(self.store, self.devices, self.answers, self.stored.memory, settings.background)
        stack.enter_context(closing(self.guesses))
        self.finds = Finds(self.stored, self.guesses, self.devices, self.answers, self.demand, self.metrics)
        self.miopen = MiopenAnswers(self.database, self.devices, self.demand, settings.background)
        self.finds.libraries["miopen"] = stack.enter_context(closing(self.miopen))
        self.metrics.gauge("held_answer_bytes", "Stored answers held in memory", lambda: self.stored.memory.size_bytes)
        stack.enter_context(closing(Upkeep(self.devices, self.stored, self.demand)))

    def close(self) -> None:
        self.stopping.set()
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
