"""Answers saved as they were sent. They are a cache: trials are the truth, and a write to those drops the answer."""

from __future__ import annotations

import threading
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from hipfind.perfdb.db import tables
from hipfind.perfdb.db.database import Database, upsert
from hipfind.perfdb.results import rows

_RESULTS = tables.results.join(tables.problems).join(tables.devices)
_LOAD = (
    sa.select(tables.problems.c.network_config, *tables.answers.c["fingerprint", "facts", "body"], tables.clock.c.tick)
    .select_from(tables.answers.join(tables.problems).join(tables.devices).join(tables.clock, sa.true()))
    .where(tables.devices.c.key == sa.bindparam("device_key"))
    .where(tables.problems.c.network_config.in_(sa.bindparam("network_configs", expanding=True)))
)


class SavedAnswer(NamedTuple):
    network_config: str
    fingerprint: str
    """Of all that it was made from, apart from the trials."""
    facts: dict[str, Any]
    body: bytes
    tick: int
    """One at which it held."""


class SavedAnswers:
    """Saving waits for the next `flush`, so that a reader never waits for a writer."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.Lock()
        self._unsaved: dict[tuple[str, str], tuple[SavedAnswer, Collection[str]]] = {}

    def load(self, device_key: str, network_configs: Sequence[str]) -> list[SavedAnswer]:
        with self._database.read() as connection:
            return [
                SavedAnswer._make(row)
                for some in rows.in_parts(network_configs)
                for row in connection.execute(_LOAD, {"device_key": device_key, "network_configs": some})
            ]

    def save(self, device_key: str, answer: SavedAnswer, code_ids: Collection[str]) -> None:
        """It is dropped if its trials change first, or if the perf db lacks a code object that it names."""
        with self._lock:
            self._unsaved[answer.network_config, device_key] = answer, code_ids

    def flush(self) -> None:
        with self._lock:
            unsaved, self._unsaved = self._unsaved, {}
        if not unsaved:
            return
        results, code_objects = tables.results, tables.code_objects
        with self._database.write() as connection:
            for (network_config, device_key), (answer, code_ids) in unsaved.items():
                unchanged = (
                    sa.select(results.c.problem_id, results.c.device_id)
                    .select_from(_RESULTS)
                    .where(tables.problems.c.network_config == network_config, tables.devices.c.key == device_key)
                    .where(results.c.library == tables.OWN_LIBRARY, results.c.tick <= answer.tick)
                )
                kept = connection.scalar(sa.select(sa.func.count()).where(code_objects.c.id.in_(code_ids)))
                if kept == len(code_ids) and (subject := connection.execute(unchanged).first()):
                    values = {"fingerprint": answer.fingerprint, "facts": answer.facts, "body": answer.body}
                    upsert(connection, tables.answers, [subject._asdict() | values])
