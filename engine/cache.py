"""The one cache of answers. It holds stored answers as the JSON that is sent.

An answer is out of date once the perf db's clock shows a later write to its problem, or once the set of devices has
changed. This process's own writes are noticed at once, and those of others within 0.2 s.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from hipfind.perfdb.results.store import Store
from hipfind.solvers.problem import Problem

MAX_KEY_BYTES = 4096
"""A longer request is not remembered as it was spelled. A logged driver line is a tenth of this."""
_MAX_BYTES, _MAX_KEYS = 256 * 2**20, 200_000
_CHECK_S = 0.1


@dataclass(frozen=True, slots=True)
class CachedAnswer:
    problem: Problem
    device_key: str
    tick: int
    """The perf db's clock when its trials were read."""
    json: bytes
    most_workspace_bytes: int
    """Of its candidates."""

    def to_json(self) -> bytes:
        return self.json


class AnswerCache:
    """Several keys may lead to one answer: the problem with its terms, and each way that a request has spelled them.

    `get` takes no lock and never reads the perf db. Call `check` first if `is_due`.
    """

    def __init__(self, store: Store, read_devices: Callable[[bool], object]) -> None:
        """`read_devices` is told whether the perf db has changed, and gives what decides the meaning of a name."""
        self._store, self._read_devices = store, read_devices
        self._lock, self._checking = threading.Lock(), threading.Lock()
        self._answers: dict[Hashable, CachedAnswer] = {}
        self._keys: dict[tuple[str, str], list[Hashable]] = {}
        self._writes = store.database.writes
        self._tick = store.changes(None).tick
        self._devices = read_devices(False)
        self._checked_at = self._offered_at = time.monotonic()
        self.size_bytes = 0

    @property
    def tick(self) -> int:
        """The perf db's clock at the last check."""
        return self._tick

    def get(self, key: Hashable) -> CachedAnswer | None:
        return self._answers.get(key)

    def put(self, key: Hashable, answer: CachedAnswer) -> None:
        """An answer that was read before the last check may have changed unseen, so it is not kept."""
        with self._lock:
            if self.size_bytes > _MAX_BYTES or len(self._answers) >= _MAX_KEYS:
                self._clear()
            keys = self._keys.setdefault((answer.problem.network_config, answer.device_key), [])
            is_known = any(self._answers[each] is answer for each in keys)
            if key not in self._answers and (is_known or answer.tick >= self._tick):
                self.size_bytes += 0 if is_known else len(answer.json)
                self._answers[key] = answer
                keys.append(key)

    def is_due(self) -> bool:
        """Whether the caller must `check`. Of many callers only one is told so, unless that one is slow about it."""
        now = time.monotonic()
        if self._writes != self._store.database.writes or now - self._checked_at > 2 * _CHECK_S:
            return True
        if now - self._offered_at > _CHECK_S:
            self._offered_at = now
            return True
        return False

    def check(self) -> None:
        """Drops the answers that are out of date."""
        asked_at = time.monotonic()
        with self._checking:
            began, writes = time.monotonic(), self._store.database.writes
            if self._checked_at > asked_at:
                return
            changes = self._store.changes(self._tick)
            devices = self._read_devices(changes.tick != self._tick)
            with self._lock:
                was_restored = changes.tick < self._tick
                if changes.reset_tick > self._tick or was_restored or devices != self._devices:
                    self._clear()
                for change in changes.results:
                    self._drop((change.network_config, change.device_key))
                self._tick, self._devices = changes.tick, devices
            self._writes, self._checked_at, self._offered_at = writes, began, began

    def _drop(self, subject: tuple[str, str]) -> None:
        answers = [self._answers.pop(key) for key in self._keys.pop(subject, ())]
        self.size_bytes -= sum({id(answer): len(answer.json) for answer in answers}.values())

    def _clear(self) -> None:
        self._answers, self._keys, self.size_bytes = {}, {}, 0
