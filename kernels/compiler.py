"""Compiling programs in parallel, through the cache, in child processes: a vendor's compiler can crash or hang."""

from __future__ import annotations

import threading
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from hipfind.kernels.build import Program
from hipfind.kernels.cache import CodeCache
from hipfind.kernels.compile_child import CompileChild
from hipfind.kernels.device import Device
from hipfind.kernels.errors import CompileError
from hipfind.kernels.resources import Resources, read_resources

_MAX_DEFAULT_JOBS = 16
_WARM_UP_SOURCE = 'extern "C" __global__ void warm_up() {}'


@dataclass(frozen=True)
class Compiled:
    code_id: str
    code: bytes
    compile_s: float
    """What compiling took, even if that was earlier and the code now came from the cache."""

    @cached_property
    def resources(self) -> dict[str, Resources]:
        """By kernel name. Empty on the cpu."""
        return read_resources(self.code)


class Compiler:
    """Compiles up to `jobs` programs at once, in the order given. Children start when needed and stay for the next."""

    def __init__(
        self, device: Device, cache: CodeCache | None = None, jobs: int | None = None, timeout_s: float = 120.0
    ) -> None:
        self.device = device
        self.cache = cache or CodeCache()
        self.jobs = jobs or min(_usable_cores(), _MAX_DEFAULT_JOBS)
        self._timeout_s = timeout_s
        self._changed = threading.Condition()
        self._queued: dict[str, Program] = {}
        self._waiters: dict[str, list[Future[Compiled]]] = {}
        self._threads: list[threading.Thread] = []
        self._children: dict[int, CompileChild] = {}
        self._closed = False

    def submit(self, program: Program) -> Future[Compiled]:
        """A future that raises CompileError on failure, and is done at once where the cache has the program.

        Requests for one program share a compile, which is dropped if all their futures are cancelled in time.
        """
        code_id = program.code_id(self.device)
        future: Future[Compiled] = Future()
        with self._changed:
            if self._closed:
                raise RuntimeError("the compiler is closed")
            if code_id in self._waiters:
                self._waiters[code_id].append(future)
            elif entry := self.cache.entry(code_id):
                future.set_result(Compiled(code_id, *entry))
            else:
                self._waiters[code_id] = [future]
                self._queued[code_id] = program
                self._grow(len(self._waiters), warm=False)
                self._changed.notify()
        return future

    def warm(self) -> None:
        """Starts every child and loads a GPU's compiler in it, without waiting, so that the first find need not."""
        if self.device.is_gpu:
            with self._changed:
                self._grow(self.jobs, warm=True)

    def close(self) -> None:
        """Ends the children at once. Unfinished futures are cancelled."""
        with self._changed:
            self._closed = True
            unfinished = [future for waiters in self._waiters.values() for future in waiters]
            for child in self._children.values():
                child.kill()
            self._changed.notify_all()
        for future in unfinished:
            future.cancel()
        for thread in self._threads:
            thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _grow(self, wanted: int, warm: bool) -> None:
        for slot in range(len(self._threads), min(wanted, self.jobs)):
            self._threads.append(threading.Thread(target=self._work, args=(slot, warm), name="compiler", daemon=True))
            self._threads[slot].start()

    def _work(self, slot: int, warm: bool) -> None:
        if warm:
            with suppress(CompileError, OSError):
                self._compile(slot, _WARM_UP_SOURCE)
        while task := self._next():
            code_id, program = task
            try:
                compiled = Compiled(code_id, *self._compile(slot, program.source(self.device.target)))
                self.cache.put(code_id, compiled.code, compiled.compile_s)
            except Exception as error:
                for future in self._claim(code_id):
                    future.set_exception(error)
            else:
                for future in self._claim(code_id):
                    future.set_result(compiled)
        if slot in self._children:
            self._children[slot].close()

    def _next(self) -> tuple[str, Program] | None:
        """Waits for a program that someone still wants. None once the compiler is closed."""
        with self._changed:
            while True:
                self._changed.wait_for(lambda: self._queued or self._closed)
                if self._closed:
                    return None
                code_id = next(iter(self._queued))
                program = self._queued.pop(code_id)
                if not all(future.cancelled() for future in self._waiters[code_id]):
                    return code_id, program
                self._claim(code_id)

    def _claim(self, code_id: str) -> list[Future[Compiled]]:
        """The futures that still wait for a program, which can no longer be cancelled."""
        with self._changed:
            return [future for future in self._waiters.pop(code_id) if future.set_running_or_notify_cancel()]

    def _compile(self, slot: int, source: str) -> tuple[bytes, float]:
        child = self._children.get(slot)
        if child is None or not child.is_alive:
            if child:
                child.close()
            child = CompileChild()
            with self._changed:
                self._children[slot] = child
                if self._closed:
                    child.kill()
        return child.compile(source, self.device.target, self._timeout_s)


def _usable_cores() -> int:
    import psutil

    return len(psutil.Process().cpu_affinity())
