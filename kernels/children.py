"""A child process that answers requests and dies with its parent: the parent's handle, and the child's side.

A child imports this module first, so it imports little.
"""

from __future__ import annotations

import io
import os
import pickle
import queue
import signal
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NoReturn, cast

from hipfind.kernels.errors import STOPPING_SIGNALS

_READY = b"hipfind is ready\n"
"""What the child printed before this line, as a start-up hook might, is not a reply."""
_LENGTH = struct.Struct("<Q")
_WATCH_S = 0.1
_WAIT_SLICE_S = 0.25


class ChildEndedError(Exception):
    """Its message is the cause, such as `Segmentation fault`."""

    def __init__(self, status: int) -> None:
        super().__init__(signal.strsignal(-status) if status < 0 else f"exit status {status}")
        self.was_stopped = -status in STOPPING_SIGNALS
        """Whether something outside ended it, so that its work is not to blame."""


class Child:
    """Runs a module that calls `serve`. It has its own process group, so that Ctrl-C is the parent's to handle."""

    def __init__(self, module: str, environment: Mapping[str, str]) -> None:
        own_group: dict[str, Any] = {"process_group": 0}
        if sys.platform == "win32":
            own_group = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
        self._parent = os.getpid()
        self.process: subprocess.Popen[bytes] = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(self._parent)],
            bufsize=0,  # a buffer's lock would stay held in a process that is forked meanwhile
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            **own_group,
        )
        self._requests = cast(io.FileIO, self.process.stdin)
        self._replies: queue.SimpleQueue[bytearray | None] = queue.SimpleQueue()
        threading.Thread(target=self._read_replies, name="replies", daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return self.process.poll() is None

    def ask(self, request: object, timeout_s: float) -> Any:
        """Raises TimeoutError or ChildEndedError, after which the child is of no more use."""
        self.tell(request)
        if (reply := self._next_reply(timeout_s)) is None:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(1)
            raise ChildEndedError(self.process.returncode or 0)
        return pickle.loads(reply)

    def tell(self, message: object) -> None:
        """Sends without waiting for a reply."""
        with suppress(OSError, ValueError):  # it has ended, as its replies will show
            _send(self._requests, message)

    def messages(self) -> Iterator[Any]:
        """All that it sends, until it ends. This is for a child that does more than answer requests."""
        return map(pickle.loads, iter(self._replies.get, None))

    def kill(self) -> None:
        """Ends it and the programs that it has started. Any thread may call this, and an `ask` under way then fails."""
        if self._parent == os.getpid() and self.process.returncode is None:
            _kill_group(self.process.pid)

    def close(self, timeout_s: float | None = None) -> None:
        """It may still be alive after `timeout_s`, if it is stuck in a driver."""
        self.kill()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout_s)
        self._requests.close()

    def _next_reply(self, timeout_s: float) -> bytearray | None:
        """It counts slices and not the clock, so that time for which this process is suspended does not count."""
        while timeout_s > 0:
            with suppress(queue.Empty):
                return self._replies.get(timeout=min(timeout_s, _WAIT_SLICE_S))
            timeout_s -= _WAIT_SLICE_S
        raise TimeoutError

    def _read_replies(self) -> None:
        """Only a thread can wait for a pipe with a time limit on every system."""
        with suppress(EOFError, OSError), cast(io.FileIO, self.process.stdout) as pipe:
            while (line := pipe.readline()) and not line.endswith(_READY):
                pass
            while True:
                self._replies.put(_receive(pipe))
        self._replies.put(None)


class Parent:
    """The child's side. Making it takes over the standard input and output."""

    def __init__(self, last_words: Callable[[], None] = lambda: None) -> None:
        """`last_words` is called once the parent has died, before this process and its group are killed."""
        threading.Thread(target=_die_with_parent, args=(int(sys.argv[1]), last_words), daemon=True).start()
        if sys.platform != "win32":
            import resource

            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        # What a kernel, a driver or a compiler prints must get neither into the replies nor into a command's JSON.
        self._requests, self._replies = io.FileIO(os.dup(0), "r"), io.FileIO(os.dup(1), "w")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._sending = threading.Lock()
        with suppress(BrokenPipeError):
            self._replies.write(_READY)

    def messages(self) -> Iterator[bytearray]:
        """Pickled, until the parent closes the pipe."""
        with suppress(EOFError):
            while True:
                yield _receive(self._requests)

    def tell(self, message: object) -> None:
        with self._sending, suppress(BrokenPipeError):
            _send(self._replies, message)


def serve(answer: Callable[[bytearray], object]) -> NoReturn:
    """The child's main function. `answer` is given each pickled request, and returns the reply."""
    parent = Parent()
    for request in parent.messages():
        parent.tell(answer(request))
    os._exit(0)  # a vendor's libraries are slow to shut down


def die() -> None:
    """Ends this child and the programs that it has started."""
    _kill_group(os.getpid())


def _die_with_parent(parent: int, last_words: Callable[[], None]) -> None:
    """The pipe's end is no sign to wait for: a process that the parent has forked keeps it open."""
    if sys.platform == "win32":
        import psutil

        with suppress(psutil.NoSuchProcess):
            psutil.Process(parent).wait()
    else:
        while os.getppid() == parent:
            time.sleep(_WATCH_S)
    try:
        last_words()
    finally:
        die()


def _kill_group(leader: int) -> None:
    if sys.platform == "win32":
        import psutil

        with suppress(psutil.Error):
            for process in (*psutil.Process(leader).children(recursive=True), psutil.Process(leader)):
                with suppress(psutil.Error):
                    process.kill()
    else:
        with suppress(ProcessLookupError):
            os.killpg(leader, signal.SIGKILL)


def _send(pipe: io.FileIO, value: object) -> None:
    message = pickle.dumps(value)
    rest = memoryview(_LENGTH.pack(len(message)) + message)
    while rest:
        rest = rest[pipe.write(rest) :]


def _receive(pipe: io.FileIO) -> bytearray:
    return _read(pipe, _LENGTH.unpack(_read(pipe, _LENGTH.size))[0])


def _read(pipe: io.FileIO, size_bytes: int) -> bytearray:
    rest = memoryview(data := bytearray(size_bytes))
    while rest:
        if not (got := pipe.readinto(rest)):
            raise EOFError
        rest = rest[got:]
    return data
