"""Stored answers held in memory as the bytes that are sent, and dropped when any process changes their results."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from dataclasses import dataclass

from hipfind.engine.standing import Coverage
from hipfind.perfdb.results.store import Store
from hipfind.solvers.find import FindOptions
from hipfind.solvers.problem import Problem

MAX_REQUEST_BYTES = 4096
"""A longer request is not remembered as it was spelled. A logged driver line is a tenth of this."""
_MAX_ANSWER_BYTES = 256 * 2**20
_MAX_REQUESTS = 100_000
_MAX_CHANGES = 100_000


@dataclass(slots=True, eq=False)
class Held:
    problem: Problem
    subject: tuple[str, str, str]
    """The network config, the device's key and the library."""
    ranking: FindOptions
    coverage: Coverage
    tick: int
    """When the perf db was read for it."""
    body: bytes | None
    """None once it has been dropped. Another thread may do that at any moment, so read it once."""


class Memory:
    """Reading takes no lock. An answer is found by its subject, or by a request that it has answered before."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._following = threading.Lock()
        self._answers: dict[tuple[str, str], dict[FindOptions, Held]] = {}
        self._requests: dict[Hashable, Held] = {}
        self._changed_at: dict[tuple[str, str], int] = {}
        self.size_bytes = 0
        self.tick = store.changes(None).tick
        self._floor_tick = self.tick  # an answer read before this may have changed unnoticed

    def recall(self, request: Hashable) -> Held | None:
        return self._requests.get(request)

    def remember(self, request: Hashable, held: Held) -> None:
        if len(self._requests) >= _MAX_REQUESTS:
            self._requests = {}
        self._requests[request] = held

    def get(self, network_config: str, device_key: str, ranking: FindOptions) -> Held | None:
        return self._answers.get((network_config, device_key), {}).get(ranking)

    def put(self, held: Held) -> bool:
        """False if its results have changed since they were read, or if an answer as new is held already."""
        key = held.subject[:2]
        with self._lock:
            if held.tick < max(self._floor_tick, self._changed_at.get(key, 0)):
                return False
            while self.size_bytes > _MAX_ANSWER_BYTES:
                self._drop(next(iter(self._answers)))
            answers = self._answers.setdefault(key, {})
            if older := answers.get(held.ranking):
                if older.tick >= held.tick:
                    return False
                self._release(older)
            answers[held.ranking] = held
            self.size_bytes += len(held.body or b"")
            return True

    def clear(self) -> None:
        with self._lock:
            for key in list(self._answers):
                self._drop(key)

    def follow(self) -> None:
        """Drops the answers whose results were written since the last call."""
        with self._following:
            changes = self._store.changes(self.tick)
            if changes.reset_tick > self.tick or changes.tick < self.tick:  # the second: a backup was restored
                self._floor_tick = changes.tick
                self._changed_at = {}
                self.clear()
            with self._lock:
                if len(self._changed_at) > _MAX_CHANGES:
                    self._changed_at, self._floor_tick = {}, self.tick
                for change in changes.results:
                    key = change.network_config, change.device_key
                    self._changed_at[key] = change.tick
                    answers = self._answers.get(key, {})
                    for held in [held for held in answers.values() if held.tick < change.tick]:
                        self._release(answers.pop(held.ranking))
            self.tick = changes.tick

    def _drop(self, key: tuple[str, str]) -> None:
        for held in self._answers.pop(key).values():
            self._release(held)

    def _release(self, held: Held) -> None:
        self.size_bytes -= len(held.body or b"")
        held.body = None
