"""Measuring on this process's device: one thread takes the finds in order of priority, a trial at a time."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from weakref import WeakKeyDictionary

from hipfind.engine.queue import FindQueue, Measurement, Priority, stopping
from hipfind.engine.stored_find import StoredFind
from hipfind.kernels.device import Device
from hipfind.kernels.errors import HipfindError
from hipfind.perfdb.db.claims import open_claims
from hipfind.perfdb.results.neighbours import Neighbours
from hipfind.perfdb.results.rows import device_key
from hipfind.perfdb.results.store import Store, TrialCounter
from hipfind.solvers.find import Finder, FindOptions, Hint
from hipfind.solvers.find.trial import Outcome
from hipfind.solvers.problem import Problem

_PREFETCHED = 4
"""So many finds at the head of the queue have their first configs compiling, which keeps every core busy."""
_CLAIM_POLL_S = 0.05

_log = logging.getLogger(__name__)


class Measurer:
    """It opens its finder when that is first needed, and closes it."""

    def __init__(self, store: Store, device: Device, open_finder: Callable[[], Finder], max_queued: int) -> None:
        self.device = device
        self.queue = FindQueue(max_queued)
        self.outcomes: Counter[str] = Counter(dict.fromkeys(Outcome, 0))
        """Of the trials that it has measured."""
        self._store, self._open_finder = store, open_finder
        self._finder: Finder | None = None
        self._opening = threading.Lock()
        self._neighbours = Neighbours(store, device_key(device))
        self._claims = open_claims(store.database)
        self._steps: dict[Measurement, Generator[bool, None, None]] = {}
        self._prefetched: WeakKeyDictionary[Measurement, list[Hint]] = WeakKeyDictionary()
        """With the hints that are being compiled. Newer ones would make the device wait for the compiler."""
        self._thread = threading.Thread(target=self._work, name="measurer", daemon=True)
        self._thread.start()

    @property
    def finder(self) -> Finder:
        with self._opening:
            if self._finder is None:
                if self.queue.is_closed:
                    raise stopping()
                self._finder = self._open_finder()
            return self._finder

    def submit(
        self, problem: Problem, options: FindOptions, priority: Priority, *counters: TrialCounter
    ) -> Measurement:
        return self.queue.submit(self.device, problem, options, priority, *counters)

    def release(self) -> None:
        """Ends the processes that hold memory on the device. The next find starts them again."""
        if self._finder:
            self._finder.release()

    def close(self) -> None:
        """Ends every find, and the trial that is running. Their futures raise."""
        self.queue.close()
        with self._opening:
            if self._finder:
                self._finder.close()
        self._thread.join()

    def _work(self) -> None:
        while (finds := self.queue.in_order(self._drop)) and not self.queue.is_closed:
            # On the cpu device, compiling ahead would disturb the timings.
            for ahead in finds[:_PREFETCHED] if self.device.is_gpu and len(finds) > 1 else ():
                self._prefetch(ahead)
            if not any(map(self._advance, finds)):
                time.sleep(_CLAIM_POLL_S)
        for measurement in finds:
            self._drop(measurement)
            self.queue.end(measurement, stopping())
        self._claims.close()

    def _prefetch(self, measurement: Measurement) -> None:
        if measurement not in self._prefetched and measurement not in self._steps:
            self._prefetched[measurement] = []
            with suppress(Exception):  # the find itself will meet the same error, and report it
                find = StoredFind(self._store, self.device, measurement.problem, measurement.options)
                hints = self._prefetched[measurement] = find.hints(self._neighbours)
                find.prefetch(self.finder, hints)

    def _advance(self, measurement: Measurement) -> bool:
        """False if it must wait for another process, which is measuring the same problem."""
        steps = self._steps.get(measurement) or self._steps.setdefault(measurement, self._measure(measurement))
        outcome: int | Exception
        try:
            return next(steps)
        except StopIteration:
            outcome = len(measurement.trials)
        except Exception as error:
            outcome = stopping() if self.queue.is_closed else error
            if measurement.priority is Priority.BACKGROUND and not self.queue.is_closed:
                _log.warning("cannot measure %s: %s", measurement.problem.network_config, error)
        self._drop(measurement)
        self.queue.end(measurement, outcome)
        return True

    def _drop(self, measurement: Measurement) -> None:
        if steps := self._steps.pop(measurement, None):
            try:
                steps.close()
            except Exception as error:
                _log.error("a find did not close cleanly: %s", error, exc_info=not isinstance(error, HipfindError))

    def _measure(self, measurement: Measurement) -> Generator[bool, None, None]:
        problem, options, device = measurement.problem, measurement.options, self.device
        claim = f"{device.id} {options.effort} {problem.network_config}"
        while not self._claims.take(claim):
            yield False
        try:
            find = StoredFind(self._store, device, problem, options)
            if find.needs_trials:
                hints = self._prefetched.get(measurement) or find.hints(self._neighbours)
                with closing(find.run(self.finder, hints, measurement.counters)) as trials:
                    for trial in trials:
                        self.outcomes[trial.outcome] += 1
                        measurement.trials.append(trial)
                        yield True
                facts = {"network_config": problem.network_config, "effort": options.effort}
                _log.info("measured", extra=facts | {"trials": len(measurement.trials)})
            if find.needs_baseline:
                measurement.baseline = self.finder.baseline(problem, deterministic=options.deterministic)
                if measurement.baseline.lasting:
                    self._store.add_baseline(problem, device, measurement.baseline)
        finally:
            self._claims.give_back(claim)
