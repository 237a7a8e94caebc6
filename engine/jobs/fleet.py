"""Passing finds to workers, for the devices that a service does not have itself."""

from __future__ import annotations

import hashlib
import json
import logging
import threading
import time
from dataclasses import dataclass
from typing import Any

from hipfind.engine.jobs.node import Node, queue_name
from hipfind.engine.jobs.work import OPTIONS
from hipfind.engine.measuring import Measurement, Priority
from hipfind.kernels.device import Device
from hipfind.perfdb.results.rows import device_key
from hipfind.service.http.errors import ApiError, BusyError
from hipfind.solvers.find import FindOptions
from hipfind.solvers.problem import Problem

_ROSTER_S = 0.5
_POLL_S = 0.05
_POLLED = 500
"""Only the finds at the head of the line can have ended."""

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Errand:
    measurement: Measurement
    device: Device
    ticket: str = ""


class WorkerFleet:
    """The workers write their trials to the perf db, so only the news that a find has ended comes back this way."""

    def __init__(self, node: Node, max_queued: int) -> None:
        self._node = node
        self._max_queued = max_queued
        self._devices: tuple[float, list[Device]] = (-_ROSTER_S, [])
        self._changed = threading.Condition()
        self._errands: dict[tuple[str, str, FindOptions, Priority], _Errand] = {}
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="fleet", daemon=True)
        self._thread.start()

    def devices(self) -> list[Device]:
        read_at, devices = self._devices
        if time.monotonic() - read_at >= _ROSTER_S:
            devices = [worker.device for worker in self._node.roster.read()[0]]
            self._devices = time.monotonic(), devices
        return devices

    def submit(self, device: Device, problem: Problem, options: FindOptions, priority: Priority) -> Measurement:
        key = device.id, problem.network_config, options, priority
        with self._changed:
            if self._closed:
                raise ApiError(503, "the service is stopping")
            if errand := self._errands.get(key):
                errand.measurement.askers += 1
                return errand.measurement
            if len(self._errands) >= self._max_queued * (0.5 if priority is Priority.BACKGROUND else 1):
                raise BusyError(f"the workers have their limit of {self._max_queued} queued finds (max_queued_finds)")
            errand = self._errands[key] = _Errand(Measurement(problem, options, priority), device)
            self._changed.notify()
        return errand.measurement

    def close(self) -> None:
        """The workers finish what was sent to them."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        while errands := self._next():
            try:
                self._follow(errands)
            except Exception as error:
                _log.error("cannot pass finds to the workers: %s", error)
                for errand in errands:
                    self._end(errand, ApiError(503, f"cannot pass the find to a worker: {error}"))
            time.sleep(_POLL_S)
        for errand in list(self._errands.values()):
            self._end(errand, ApiError(503, "the service is stopping; the workers go on with the find"))

    def _next(self) -> list[_Errand]:
        with self._changed:
            self._changed.wait_for(lambda: self._errands or self._closed)
            errands = [] if self._closed else list(self._errands.values())
        return sorted(errands, key=lambda errand: errand.measurement.priority)[:_POLLED]

    def _follow(self, errands: list[_Errand]) -> None:
        queues = self._node.join()
        for errand in errands:
            errand.ticket = errand.ticket or queues.send(*_letter(errand))
        replies = queues.replies([errand.ticket for errand in errands])
        attached = {device.id for device in self.devices()}
        for errand in errands:
            match replies.get(errand.ticket, "none yet"):
                case {"trials": int(trials)}:
                    self._end(errand, trials)
                case {"error": {"status": int(status), "detail": str(detail)}}:
                    self._end(errand, ApiError(status, detail))
                case None:
                    self._end(errand, ApiError(503, "a worker failed on this find: its log has the cause"))
                case _ if errand.device.id not in attached:
                    self._end(errand, ApiError(503, f"the last worker with a {errand.device.name} has stopped"))
                case {}:  # its worker stopped
                    errand.ticket = ""

    def _end(self, errand: _Errand, outcome: int | Exception) -> None:
        measurement = errand.measurement
        key = errand.device.id, measurement.problem.network_config, measurement.options, measurement.priority
        if measurement.done.done():
            return
        with self._changed:
            del self._errands[key]
        if isinstance(outcome, Exception):
            measurement.done.set_exception(outcome)
        else:
            measurement.done.set_result(outcome)


def _letter(errand: _Errand) -> tuple[str, dict[str, Any], str, int]:
    """Its key makes one measurement of the same find from several services."""
    measurement = errand.measurement
    message = {
        "problem": measurement.problem.network_config,
        "options": OPTIONS.dump_python(measurement.options, mode="json", exclude_defaults=True),
        "priority": int(measurement.priority),
    }
    queue = queue_name("finds" if measurement.priority is Priority.INTERACTIVE else "batch", device_key(errand.device))
    return queue, message, hashlib.sha256(json.dumps(message).encode()).hexdigest(), 1 + measurement.priority
