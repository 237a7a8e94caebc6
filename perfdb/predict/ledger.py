"""What has been measured on each device, and which configs were wrong, held in memory and kept up with the perf db."""

from __future__ import annotations

import json
import threading
from collections import defaultdict
from typing import NamedTuple

import sqlalchemy as sa

from hipfind.perfdb.db import tables
from hipfind.perfdb.predict.models import DataState, Subject
from hipfind.perfdb.results.rows import same_subject
from hipfind.solvers.find.trial import Outcome, TrialKey, trial_key

_results, _trials = tables.results, tables.trials
_WRITTEN = (
    sa.select(tables.devices.c.key, tables.problems.c.network_config)
    .select_from(_results.join(tables.problems).join(tables.devices))
    .where(_results.c.library == tables.OWN_LIBRARY, _results.c.tick > sa.bindparam("since"))
)
_RESULTS = _WRITTEN.add_columns(*_results.c["operation", "solver", "complete", "tick"])
_WRONG = (
    _WRITTEN.join(_trials, same_subject(_trials, _results))
    .add_columns(*_trials.c["solver", "config", "solver_version", "source_hash"])
    .where(_trials.c.outcome == Outcome.WRONG_RESULT)
)


class WrongResult(NamedTuple):
    device_key: str
    network_config: str
    solver_version: int
    source_hash: str


class Ledger:
    """Threads can share it. A subject's topic is the operation."""

    def __init__(self) -> None:
        self.tick = -1
        self.states: dict[Subject, DataState] = {}
        self.wrong: dict[TrialKey, list[WrongResult]] = {}
        self._measured: dict[Subject, dict[str, int]] = defaultdict(dict)
        self._lock = threading.Lock()

    def has(self, subject: Subject, network_config: str) -> bool:
        """Whether a find of that problem has ended with a winner, however long ago."""
        return network_config in self._measured.get(subject, ())

    def latest(self, subject: Subject) -> list[str]:
        """The network configs of those problems, the last measured first."""
        with self._lock:
            ticks = dict(self._measured.get(subject, {}))
        return sorted(ticks, key=lambda name: (-ticks[name], name))

    def catch_up(self, connection: sa.Connection) -> None:
        with self._lock:
            tick, reset_tick = connection.execute(sa.select(*tables.clock.c["tick", "reset_tick"])).one()
            if tick == self.tick:
                return
            afresh = reset_tick > self.tick or tick < self.tick  # pruned, or restored from a backup
            since = {"since": -1 if afresh else self.tick}
            measured = defaultdict(dict) if afresh else self._measured
            results = connection.execute(_RESULTS, since).all()
            for row in results:
                if row.solver and row.complete:
                    measured[Subject(row.key, row.operation)][row.network_config] = row.tick
            written = {(row.key, row.network_config) for row in results}
            wrong = defaultdict(list)
            for key, known in () if afresh else self.wrong.items():
                wrong[key] = [each for each in known if each[:2] not in written]
            for device_key, network_config, solver, config, *stamp in connection.execute(_WRONG, since):
                wrong[trial_key(solver, json.loads(config))].append(WrongResult(device_key, network_config, *stamp))
            self.states = {
                subject: DataState(len(ticks), f"{len(ticks)} {max(ticks.values())}")
                for subject, ticks in measured.items()
            }
            self._measured, self.wrong, self.tick = measured, dict(wrong), tick
