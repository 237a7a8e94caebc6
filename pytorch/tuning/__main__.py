"""The tuner's process. It starts to listen before it loads the engine, which takes about a second."""

from __future__ import annotations

import atexit
import gc
import logging
import os
import pickle
import queue
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import psutil

from hipfind.kernels import children
from hipfind.kernels.backends import backend, installed_compiler
from hipfind.kernels.errors import HipfindError
from hipfind.torch.dispatch import building
from hipfind.torch.tuning import messages

if TYPE_CHECKING:
    from hipfind.torch.tuning.slices import Slices

_LAST_WORDS_S = 10.0
_NICENESS = 10


class _Process:
    def __init__(self) -> None:
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._finished = threading.Event()
        self._slices: Slices | None = None
        self._job = children.Parent(self._finish)
        threading.Thread(target=self._listen, daemon=True).start()

    def run(self) -> None:
        """Lookups can be slow, so they are answered here and not by the thread that listens."""
        starting_driver = _start_driver()
        from hipfind.torch.tuning.slices import Slices
        from hipfind.torch.tuning.tuner import Tuner

        self._slices = Slices(self._job.tell)
        self._load_solvers()
        starting_driver.join()
        if isinstance(start := self._inbox.get(), messages.Start):
            sys.path[:] = start.import_path
            os.environ.update(start.environment)
            if start.settings.db:  # the job has said so itself
                logging.getLogger("hipfind.engine.engine").addFilter(lambda record: "created" not in record.msg)
            tuner = Tuner(start, self._job.tell, self._slices)
            while not isinstance(message := self._inbox.get(), messages.Finish):
                tuner.handle(message)
            tuner.remember_undone()
        atexit._run_exitfuncs()  # they remove temporary folders
        self._finished.set()
        children.die()

    def _load_solvers(self) -> None:
        """Until the job has made a call. Plug-ins are left for later, since the job may yet change its import path."""
        from hipfind.solvers.operations import OPERATIONS

        for operation in OPERATIONS.values():
            if self._inbox.empty():
                _ = operation.solvers

    def _listen(self) -> None:
        for message in map(pickle.loads, self._job.messages()):
            if isinstance(message, messages.BuildDispatcher):
                threading.Thread(target=self._build_dispatcher, args=message, daemon=True).start()
                continue
            if self._slices and isinstance(message, messages.Paused | messages.JobState):
                self._slices.hear(message)
            self._inbox.put(message)
        self._finish()

    def _build_dispatcher(self, bundle: str | None) -> None:
        try:
            self._job.tell(messages.Dispatcher(building.fetch_or_build(bundle)))
        except Exception as error:
            self._job.tell(messages.Dispatcher(None, str(error).strip().partition("\n")[0]))

    def _finish(self) -> None:
        self._inbox.put(messages.Finish())
        self._finished.wait(_LAST_WORDS_S)


def _start_driver() -> threading.Thread:
    """A GPU's driver is as slow to start as the engine is to import, so the two overlap. It takes no GPU memory yet."""
    name = os.environ[messages.BACKEND_VARIABLE]
    ours = backend(name)

    def start() -> None:
        with suppress(HipfindError):  # opening the device will meet the same error, and tell the job
            if name != "cpu" and ours.device_count():
                installed_compiler(name)

    (thread := threading.Thread(target=start, daemon=True)).start()
    return thread


if __name__ == "__main__":
    if sys.platform == "win32":
        psutil.Process().nice(psutil.BELOW_NORMAL_PRIORITY_CLASS)
    else:
        psutil.Process().nice(max(_NICENESS, os.nice(0)))
    if log := os.environ.get("HIPFIND_TUNER_LOG"):
        logging.basicConfig(filename=log, level=logging.INFO, format="%(relativeCreated)8d %(name)s %(message)s")
        logging.getLogger(__package__).setLevel(logging.DEBUG)
    gc.set_threshold(50_000)  # a job may be waiting for the imports, and collections take a tenth of their time
    _Process().run()
