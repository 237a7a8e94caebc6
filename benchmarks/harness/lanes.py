"""The processes that use the GPU beside the service, and the lock that lets only one of them do so at a time."""

from __future__ import annotations

import fcntl
import importlib
import multiprocessing
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any

Task = tuple["Future[Any]", str, tuple[Any, ...]]


class TaskError(Exception):
    """A task raised an error, or its process died."""


@dataclass(frozen=True)
class Setup:
    selector: str
    lock_file: Path
    repeats: int

    @property
    def device(self) -> str:
        """PyTorch's name for it, which is cuda on ROCm too."""
        kind, _, index = self.selector.partition(":")
        return "cpu" if kind == "cpu" else f"cuda:{index or 0}"

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Sole use of the device. A waiter wakes at once, and a process that dies gives up its turn."""
        with self.lock_file.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield


class Lane:
    """Processes that run the methods of `measure.Bench`. One that dies, or whose device has faulted, is replaced."""

    def __init__(self, setup: Setup, processes: int = 1) -> None:
        self._setup, self._closed = setup, False
        self._tasks: SimpleQueue[Task] = SimpleQueue()
        self._processes: list[multiprocessing.process.BaseProcess] = []
        for _ in range(processes):
            threading.Thread(target=self._serve, args=(self._start(),), daemon=True).start()

    def submit(self, method: str, *args: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._tasks.put((future, method, args))
        return future

    def close(self) -> None:
        self._closed = True
        for process in self._processes:
            process.kill()

    def _start(self) -> Connection:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_work, args=(self._setup, theirs), daemon=True)
        process.start()
        theirs.close()
        self._processes.append(process)
        return ours

    def _serve(self, pipe: Connection) -> None:
        while True:
            future, *task = self._tasks.get()
            if not future.set_running_or_notify_cancel():
                continue
            try:
                pipe.send(task)
                result, error, usable = pipe.recv()
            except (EOFError, OSError):
                result, error, usable = None, "the measuring process died", False
            if error:
                future.set_exception(TaskError(error))
            else:
                future.set_result(result)
            if not usable and not self._closed:
                pipe = self._start()


def _work(setup: Setup, pipe: Connection) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the lane's processes are the parallelism
    bench = importlib.import_module("harness.measure").Bench(setup)
    usable = True
    while usable:
        method, args = pipe.recv()
        try:
            result, error = getattr(bench, method)(*args), None
        except Exception as failure:
            result, error = None, f"{type(failure).__name__}: {failure}"[:2000]
        usable = bench.tidy()
        pipe.send((result, error, usable))
