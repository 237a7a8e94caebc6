"""The code objects that invokers name. One that was never measured is compiled when a client first asks for it."""

from __future__ import annotations

import threading
from collections import OrderedDict

from hipfind.engine.devices import Devices
from hipfind.engine.errors import NotFoundError
from hipfind.kernels.backends import installed_compiler
from hipfind.kernels.build import Program
from hipfind.kernels.cache import CodeCache
from hipfind.kernels.compiler import Compiler
from hipfind.kernels.device import Device
from hipfind.perfdb.results.store import Store
from hipfind.solvers.plan import Plan

_MAX_OFFERED = 100_000


class CodeObjects:
    def __init__(self, store: Store, cache: CodeCache, devices: Devices) -> None:
        self._store = store
        self._cache = cache
        self._devices = devices
        self._lock = threading.Lock()
        self._one_foreign_compile = threading.Lock()
        self._offered: OrderedDict[str, tuple[Program, Device]] = OrderedDict()

    def offer(self, plan: Plan, device: Device) -> None:
        """Notes the programs of a predicted plan, whose invoker is about to be sent."""
        programs = plan.programs(device)
        with self._lock:
            for code_id, program in programs.items():
                self._offered[code_id] = program, device
                self._offered.move_to_end(code_id)
            while len(self._offered) > _MAX_OFFERED:
                self._offered.popitem(last=False)

    def get(self, code_id: str) -> bytes:
        """Prefers the very bytes that were verified. It may wait for a compile."""
        if (code := self._store.code(code_id) or self._cache.get(code_id)) is not None:
            return code
        if (offered := self._offered.get(code_id)) is None:
            raise NotFoundError(f"there is no code object {code_id}: find the problem again for a current invoker")
        program, device = offered
        if (local := self._devices.local) and local.device == device and device.compiler != "none":
            return local.finder.compiler.submit(program).result().code
        if device.compiler == "none" or installed_compiler(device.target.backend) != device.compiler:
            raise NotFoundError(
                f"the code object {code_id} has not been compiled, and this machine lacks the compiler for"
                f" {device.name}: find the problem in hybrid mode, on a service or worker that has the device",
            )
        with self._one_foreign_compile, Compiler(device, self._cache, jobs=1) as compiler:
            return compiler.submit(program).result().code
