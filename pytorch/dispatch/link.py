"""The job's end of its tuner. Sending never blocks, whatever has become of that process."""

from __future__ import annotations

import os
import queue
import re
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

import torch

from hipfind.kernels.backends import rocm
from hipfind.kernels.children import Child
from hipfind.torch.dispatch import hooks
from hipfind.torch.settings import TorchSettings
from hipfind.torch.tuning import messages

_LAST_WORDS_S = 0.8
"""A tuner that takes longer to store what is left undone finishes that by itself."""
_MOST_QUEUED = 500
_DRIVER_VARIABLE = re.compile(r"\w+_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|GPU_DEVICE_ORDINAL|HSA_\w+|HIPFIND_ROCM_LIB")
"""A GPU's driver reads these once, as it starts."""


class TunerLink:
    """Making one starts the process, which then has time to load while the job sets itself up."""

    def __init__(self, bundle: str | None) -> None:
        """`bundle` may hold the dispatcher, which the tuner otherwise builds."""
        self._driver_variables = _driver_variables()
        self._child = Child("hipfind.torch.tuning", _environment())
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        threading.Thread(target=self._send_all, name="hipfind-send", daemon=True).start()
        if hooks.awaits_dispatcher():
            self.send(messages.BuildDispatcher(bundle))

    @property
    def sees_the_same_gpus(self) -> bool:
        """False if the job has chosen its GPUs since this tuner started their driver."""
        return self._driver_variables == _driver_variables()

    def start(self, settings: TorchSettings, selector: str, hear: Callable[[object], None]) -> None:
        """`hear` gets each of the tuner's messages in a thread of its own, and None when it has ended."""

        def listen() -> None:
            for message in self._child.messages():
                hear(message)
            self._outbox.put(None)
            self._child.close()
            hear(None)

        self.send(messages.Start(settings, selector, sys.path, _environment()))
        threading.Thread(target=listen, name="hipfind-listen", daemon=True).start()

    def send(self, message: object) -> None:
        if not isinstance(message, messages.JobState) or self._outbox.qsize() < _MOST_QUEUED:
            self._outbox.put(message)

    def finish(self) -> None:
        self.send(messages.Finish())
        self._outbox.put(None)
        with suppress(subprocess.TimeoutExpired):
            self._child.process.wait(_LAST_WORDS_S)

    def kill(self) -> None:
        """For a tuner that has nothing to store."""
        self._outbox.put(None)
        self._child.close()

    def _send_all(self) -> None:
        for message in iter(self._outbox.get, None):
            self._child.tell(message)


def _environment() -> dict[str, str]:
    own = {"HIPFIND_RUN": "", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    own[messages.BACKEND_VARIABLE] = "hip" if torch.version.hip else "cuda" if torch.version.cuda else "cpu"
    return os.environ | own | rocm.child_environment()


def _driver_variables() -> dict[str, str]:
    return {name: text for name, text in _environment().items() if _DRIVER_VARIABLE.fullmatch(name)}
