"""Passing finds to workers, for the devices that a service does not have itself."""

from __future__ import annotations

import hashlib
import json
import logging
import threading
import time
from typing import Any
from weakref import WeakKeyDictionary

from hipfind.engine.errors import StatusError, UnavailableError
from hipfind.engine.jobs.node import Node, queue_name
from hipfind.engine.jobs.work import BASELINE, OPTIONS
from hipfind.engine.queue import FindQueue, Measurement, Priority
from hipfind.kernels.device import Device
from hipfind.perfdb.results.rows import device_key

_ROSTER_S = 0.5
_POLL_S = 0.05
_POLLED = 500
"""Only the finds at the head of the queue can have ended."""

_log = logging.getLogger(__name__)


class WorkerFleet:
    """The workers write their trials to the perf db, so only the news that a find has ended comes back this way."""

    def __init__(self, node: Node, max_queued: int) -> None:
        self.queue = FindQueue(max_queued)
        self._node = node
        self._devices: tuple[float, list[Device]] = (-_ROSTER_S, [])
        self._tickets: WeakKeyDictionary[Measurement, tuple[object, Priority, str]] = WeakKeyDictionary()
        """For each find that has been sent: on which queues, at which priority, and its ticket."""
        self._thread = threading.Thread(target=self._run, name="fleet", daemon=True)
        self._thread.start()

    def devices(self) -> list[Device]:
        """Those of the workers that are alive."""
        read_at, devices = self._devices
        if time.monotonic() - read_at >= _ROSTER_S:
            devices = [worker.device for worker in self._node.roster.read()[0]]
            self._devices = time.monotonic(), devices
        return devices

    def close(self) -> None:
        """The workers finish what was sent to them."""
        self.queue.close()
        self._thread.join()

    def _run(self) -> None:
        while (finds := self.queue.in_order()) and not self.queue.is_closed:
            try:
                self._follow(finds[:_POLLED])
            except Exception as error:
                _log.error("cannot pass finds to the workers: %s", error)
                for measurement in finds[:_POLLED]:
                    if not measurement.done.done():
                        self.queue.end(measurement, UnavailableError(f"cannot pass the find to a worker: {error}"))
            time.sleep(_POLL_S)
        for measurement in finds:
            self.queue.end(measurement, UnavailableError("the service is stopping; the workers go on with the find"))

    def _follow(self, finds: list[Measurement]) -> None:
        queues = self._node.join()
        for measurement in finds:
            if self._tickets.get(measurement, ())[:2] != (queues, priority := measurement.priority):
                self._tickets[measurement] = queues, priority, queues.send(*_letter(measurement))
        replies = queues.replies([self._tickets[measurement][2] for measurement in finds])
        attached = {device.id for device in self.devices()}
        for measurement in finds:
            match replies.get(self._tickets[measurement][2], "none yet"):
                case {"trials": int(trials), **rest}:
                    measurement.baseline = BASELINE.validate_python(rest.get("baseline"))
                    self.queue.end(measurement, trials)
                case {"error": {"status": int(status), "detail": str(detail)}}:
                    self.queue.end(measurement, StatusError(status, detail))
                case None:
                    self.queue.end(measurement, UnavailableError("a worker failed on this find: its log has the cause"))
                case _ if measurement.device.id not in attached:
                    gone = f"the last worker with a {measurement.device.name} has stopped"
                    self.queue.end(measurement, UnavailableError(gone))
                case {}:  # its worker stopped
                    del self._tickets[measurement]


def _letter(measurement: Measurement) -> tuple[str, dict[str, Any], str, int]:
    """Its key makes one measurement of the same find from several services."""
    message = {
        "problem": measurement.problem.network_config,
        "options": OPTIONS.dump_python(measurement.options, mode="json", exclude_defaults=True),
        "priority": int(measurement.priority),
    }
    lane = "finds" if measurement.priority is Priority.INTERACTIVE else "batch"
    key = hashlib.sha256(json.dumps(message).encode()).hexdigest()
    return queue_name(lane, device_key(measurement.device)), message, key, 1 + measurement.priority
