"""A process's part in the fleet: it queues the tasks that are due, works on its device, and recovers dead workers."""

from __future__ import annotations

import logging
import secrets
import socket
import threading
import time
from collections import Counter
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from hipfind.engine.errors import UnavailableError
from hipfind.engine.jobs.work import Work
from hipfind.engine.measuring import Measurer
from hipfind.kernels.errors import HipfindError
from hipfind.perfdb.db.location import StoreError
from hipfind.perfdb.jobs.progress import Progress, Turn
from hipfind.perfdb.jobs.roster import Roster, Worker
from hipfind.perfdb.jobs.store import JobStore
from hipfind.perfdb.results.rows import device_key
from hipfind.perfdb.results.store import Store

if TYPE_CHECKING:
    from hipfind.engine.jobs.queues import QueueLane, Queues

MAX_PRIORITY = 1_000_000
_BEAT_S = 1.0
_RESEND_S = 2.0
_FORGET_S = 60.0
_SPARE_TURNS = 2
"""Queued beyond one for each worker. So few are queued that cancelling or overtaking a large job costs nothing."""

_log = logging.getLogger(__name__)


def queue_name(lane: str, key: str) -> str:
    """The lanes are `finds`, which someone waits for, `batch`, for other finds, and `jobs`."""
    return f"{lane}/{key}"


class Node:
    """It joins the fleet only once there is a job or another worker, so a plain service never loads the queues.

    With `serves_all` false, it queues only the tasks of the jobs that it was told to `serve`.
    """

    def __init__(self, store: Store, measurer: Measurer | None, serves_all: bool) -> None:
        self.jobs = JobStore(store.database)
        self.roster = Roster(store.database)
        self.fault: str | None = None
        """Why jobs cannot go on, while that is so."""
        self._store = store
        self._progress = Progress(store.database)
        self._measurer = measurer
        self._serves_all = serves_all
        self._served: set[str] = set()
        self._id = secrets.token_hex(6)
        self._worker = measurer and Worker(self._id, socket.gethostname(), measurer.device, time.time())
        self._queues: Queues | None = None
        self._joining = threading.Lock()
        self._sent_at: dict[Turn, float] = {}
        self._beat_at = self._forgot_at = 0.0
        self._stopping, self._wake = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="jobs", daemon=True)
        if serves_all:
            self._thread.start()

    def join(self) -> Queues:
        """Opens the queues, if they are not yet open, and from then on takes work for its device."""
        with self._joining:
            if self._stopping.is_set():
                raise UnavailableError("the service is stopping")
            if self._queues and self._queues.is_lost():
                _log.warning("the job queue's file is gone, so a new one is made. No results are lost")
                self._queues.close()
                self._queues = None
            if self._queues is None:
                from hipfind.engine.jobs.queues import Queues

                # The first beat comes before the first message, or nobody would know to recover that message.
                self._beat()
                self._queues = Queues(self._store.database.url, self._id, self._lanes())
                if not self._thread.is_alive():
                    self._thread.start()
            return self._queues

    def serve(self, job_id: str) -> None:
        """Tells it that a job has become active."""
        if not self._serves_all:
            self._served.add(job_id)
        self._wake.set()

    def serve_all(self) -> None:
        """Joins the fleet now, as a worker does."""
        self._serves_all = True
        self.join()

    def close(self) -> None:
        with self._joining:
            self._stopping.set()
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join()
        if self._queues:
            self._queues.close()
            if self._worker:
                with suppress(StoreError):  # then the others wait for its heartbeat to lapse
                    self.roster.beat(self._worker, leaving=True)

    def _lanes(self) -> dict[str, QueueLane]:
        from hipfind.engine.jobs.queues import QueueLane

        if self._measurer is None:
            return {}
        work, key = Work(self._store, self._measurer, self._stopping), device_key(self._measurer.device)

        def take_turn(message: dict[str, Any]) -> dict[str, Any]:
            work.take_turn(Turn(**message))
            self._wake.set()
            return {}

        # Finds are taken several at once, so that the measurer can let a short one overtake a long one.
        lanes = {
            "finds": QueueLane(work.find, 4, 0.05),
            "batch": QueueLane(work.find, 2, 0.2),
            "jobs": QueueLane(take_turn, 1, 0.05),
        }
        return {queue_name(name, key): lane for name, lane in lanes.items()}

    def _run(self) -> None:
        while not self._stopping.is_set():
            self._wake.clear()
            try:
                self._sweep()
                self.fault = None
            except Exception as error:
                if str(error) != self.fault and not self._stopping.is_set():
                    _log.error("jobs cannot go on for now: %s", error, exc_info=not isinstance(error, HipfindError))
                self.fault = str(error)
            self._wake.wait(_BEAT_S)

    def _beat(self) -> None:
        if self._worker and time.monotonic() - self._beat_at >= _BEAT_S:
            self.roster.beat(self._worker)
            self._beat_at = time.monotonic()

    def _sweep(self) -> None:
        if self._queues:
            self._beat()
        active = [job for job in self.jobs.active() if self._serves_all or job.id in self._served]
        living, dead = self.roster.read()
        if not (active or living or self._queues):
            return
        queues = self.join()
        if dead:
            queues.recover(dead)
            self.roster.forget(dead)

        now = time.monotonic()
        self._sent_at = {turn: at for turn, at in self._sent_at.items() if now - at < _RESEND_S}
        room = Counter(device_key(worker.device) for worker in living)
        room.update(dict.fromkeys(room, _SPARE_TURNS))
        for job in active:
            # A turn that is still queued or running is not queued again. One that was lost or interrupted is.
            for turn in self._progress.due(job.id, room[job.device]) if room[job.device] else ():
                room[job.device] -= 1
                if turn not in self._sent_at:
                    key, rank = "/".join(map(str, turn)), 1 + MAX_PRIORITY - job.priority
                    queues.send(queue_name("jobs", job.device), turn._asdict(), key, rank)
                    self._sent_at[turn] = now

        if now - self._forgot_at > _FORGET_S:
            self._forgot_at = now
            queues.forget_old()
