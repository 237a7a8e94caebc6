"""Counting hits and misses in memory, and adding them to the perf db now and then."""

from __future__ import annotations

import logging
import threading
import time
from dataclasses import dataclass

import sqlalchemy as sa

from hipfind.perfdb.db import tables
from hipfind.perfdb.db.database import Database, insert
from hipfind.perfdb.db.location import StoreError
from hipfind.perfdb.results import rows
from hipfind.solvers.problem import Problem

_SAVE_S = 10.0

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Tally:
    problem: Problem
    hits: int = 0
    misses: int = 0


class Demand:
    """A thread saves the counts every few seconds, and when it is closed.

    They are only statistics: those not yet saved are lost if the process is killed or the write fails.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.Lock()
        self._tallies: dict[tuple[str, str, str], _Tally] = {}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_saving, name="demand", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _keep_saving(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.wait(_SAVE_S)
            try:
                self.flush()
            except Exception as error:
                _log.error(
                    "cannot save the counts of hits and misses: %s", error, exc_info=not isinstance(error, StoreError)
                )

    def count(self, problem: Problem, subject: tuple[str, str, str], hit: bool) -> None:
        """`subject` is the problem's network config, the device's key and the library."""
        with self._lock:
            tally = self._tallies.get(subject) or self._tallies.setdefault(subject, _Tally(problem))
            tally.hits += hit
            tally.misses += not hit

    def flush(self) -> None:
        with self._lock:
            tallies, self._tallies = self._tallies, {}
        if not tallies or self._database.read_only:
            return
        now = time.time()
        with self._database.write() as connection:
            device_ids = {key: rows.ensure_device(connection, key) for key in {key for _, key, _ in tallies}}
            problem_ids = _problem_ids(connection, list({config for config, _, _ in tallies}))
            counts = [
                {
                    "problem_id": problem_ids.get(config) or rows.ensure_problem(connection, tally.problem),
                    "device_id": device_ids[device_key],
                    "library": library,
                    "hits": tally.hits,
                    "misses": tally.misses,
                    "asked_at": now,
                }
                for (config, device_key, library), tally in tallies.items()
            ]
            table = tables.demand
            statement = insert(connection, table)
            sums = {name: table.c[name] + statement.excluded[name] for name in ("hits", "misses")}
            adding = statement.on_conflict_do_update(index_elements=table.primary_key, set_={**sums, "asked_at": now})
            connection.execute(adding, counts)


def _problem_ids(connection: sa.Connection, network_configs: list[str]) -> dict[str, int]:
    table = tables.problems
    ids: dict[str, int] = {}
    for some in rows.in_parts(network_configs):
        wanted = table.c.network_config.in_(some)
        ids |= {
            row.network_config: row.id
            for row in connection.execute(sa.select(table.c.id, table.c.network_config).where(wanted))
        }
    return ids
