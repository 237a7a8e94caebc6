"""The devices that a service can answer for: its own, its workers', and those that only the perf db knows."""

from __future__ import annotations

import re
import time
from functools import lru_cache

from hipfind.engine.jobs.fleet import WorkerFleet
from hipfind.engine.measuring import Measurer
from hipfind.engine.queue import Measurement, Priority
from hipfind.kernels.backends import installed_compiler
from hipfind.kernels.device import Device, amd_target, nvidia_target
from hipfind.kernels.errors import HipfindError
from hipfind.perfdb.results.counting import Counted, count
from hipfind.perfdb.results.history import History
from hipfind.perfdb.results.rows import device_key
from hipfind.perfdb.results.store import KnownDevice, Store
from hipfind.solvers.find import FindOptions
from hipfind.solvers.problem import Problem
from hipfind.solvers.spelling.values import shown

_REFRESH_S = 0.1
_GPU_NAME = re.compile(r"(gfx[0-9a-f]{3,4}|sm[0-9]{2,3}):([1-9][0-9]{0,3})")
_UNKNOWN_MEMORY_BYTES = 2**60


class Devices:
    def __init__(self, store: Store, local: Measurer | None, selector: str) -> None:
        self.local = local
        self.fleet: WorkerFleet | None = None
        self._store = store
        self._selector = selector
        if local:
            store.add_device(local.device)
        self.refresh()

    def refresh(self) -> None:
        self.known, self._refreshed = self._store.devices(), time.monotonic()

    def state(self, perf_db_changed: bool) -> object:
        """All that decides which device a request means, and what an answer calls it."""
        if perf_db_changed:
            self.refresh()
        return [known.key for known in self.known], [device.id for device in self.attached()]

    def count(self, history: History, device: Device) -> Counted:
        """Only a host that can compile for the device tells compilers apart. Any other serves what they verified."""
        can_measure = self.is_local(device) and device.compiler != "none" and not self._store.database.read_only
        return count(history, device, device.compiler if can_measure else None)

    def attached(self) -> list[Device]:
        """Those that can measure now. The first is the default: a GPU before a cpu, and the service's own first."""
        devices = ([self.local.device] if self.local else []) + (self.fleet.devices() if self.fleet else [])
        distinct: dict[str, Device] = {}
        for device in sorted(devices, key=lambda device: not device.is_gpu):
            distinct.setdefault(device.id, device)
        return list(distinct.values())

    def is_local(self, device: Device) -> bool:
        return self.local is not None and self.local.device.id == device.id

    def is_attached(self, device: Device) -> bool:
        return any(each.id == device.id for each in self.attached())

    def is_known(self, device: Device) -> bool:
        key = device_key(device)
        return any(known.key == key for known in self.known)

    def label(self, device: Device) -> str:
        """The short name, with the model appended where two models share it."""
        models = {known.key for known in self.known if known.name == device.name and known.device}
        return device.name if models <= {device_key(device)} else device_key(device)

    def resolve(self, text: str | None) -> Device:
        """The device that a request means. A GPU that was never seen is described from its name, for `fast` mode."""
        text = (text or "auto").strip().lower()
        if self.local and text != "auto" and text in self._local_selectors(self.local.device):
            return self.local.device
        if found := [device for device in self.attached() if _is_named(device, text)]:
            return found[0]
        if not (found := self._known_as(text)) or time.monotonic() > self._refreshed + _REFRESH_S:
            self.refresh()
            found = self._known_as(text)
        if len(found) == 1:
            return found[0]
        if found:
            raise HipfindError(f"name one of these in `device`: {', '.join(map(device_key, found))}")
        if match := _GPU_NAME.fullmatch(text):
            return _imagined(match[1], int(match[2]))
        names = ", ".join(known.key for known in self.known) or "none"
        cause = "the service has no device" if text == "auto" else f"there is no device {shown(text)}"
        raise HipfindError(f"{cause}: name one such as gfx942:304 (the perf db knows {names})")

    def submit(self, device: Device, problem: Problem, options: FindOptions, priority: Priority) -> Measurement:
        """Queues a find on an attached device."""
        if self.local and self.is_local(device):
            return self.local.submit(problem, options, priority)
        assert self.fleet
        return self.fleet.queue.submit(device, problem, options, priority)

    def _known_as(self, text: str) -> list[Device]:
        return [known.device for known in self.known if known.device and _is_named(known.device, text)]

    def _local_selectors(self, device: Device) -> set[str]:
        first = f"{device.target.backend}:0" if self._selector in ("auto", device.target.backend) else self._selector
        return {self._selector, first, device.target.backend}

    def listed(self) -> list[KnownDevice]:
        """Every device, attached ones first."""
        self.refresh()
        attached = {device_key(device): device for device in self.attached()}
        others = [known for known in self.known if known.key not in attached]
        return [KnownDevice(key, device.name, device) for key, device in attached.items()] + others


def _is_named(device: Device, text: str) -> bool:
    return text in ("auto", device.target.arch, device.name, device.id)


@lru_cache(maxsize=256)
def _imagined(arch: str, compute_units: int) -> Device:
    target = amd_target(arch) if arch.startswith("gfx") else nvidia_target(int(arch[2:]))
    return Device(target, compute_units, "", _UNKNOWN_MEMORY_BYTES, 0, "", installed_compiler(target.backend))
