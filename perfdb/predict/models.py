"""Keeping trained models: in memory, in the perf db, and up to date as the data grows."""

from __future__ import annotations

import json
import logging
import threading
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import sqlalchemy as sa

from hipfind.perfdb.db.database import Database, upsert
from hipfind.perfdb.db.location import StoreError
from hipfind.perfdb.predict.pace import Checkpoint, Pace, TrainingStoppedError
from hipfind.perfdb.predict.tables import models

M = TypeVar("M")
M_co = TypeVar("M_co", covariant=True)

_GROWTH_TO_RETRAIN = 1.05
_AGE_TO_RETRAIN_S = 600.0
"""A smaller change in the data waits this long, so that a trickle of results does not keep a core busy."""
_GROWTH_TO_WAIT = 2.0
"""Past this, a caller waits for the new model: the old one knows too little of the data."""
_POLL_S = 5.0

_log = logging.getLogger(__name__)


class Subject(NamedTuple):
    device_key: str
    topic: str
    """What divides a device's data among models, such as the operation."""


class DataState(NamedTuple):
    size: int
    mark: str
    """It changes whenever the data does."""


class Learner(Protocol[M_co]):
    name: str
    """Change it when the features or the stored form change: models under another name are never loaded."""

    def subjects(self, connection: sa.Connection) -> Mapping[Subject, DataState]:
        """All that there is data on. It is called every few seconds, so it must be quick."""

    def train(self, database: Database, subject: Subject, checkpoint: Checkpoint) -> Any:
        """A model as plain JSON values."""

    def load(self, stored: Any) -> M_co: ...


class _Trained(NamedTuple, Generic[M]):
    model: M
    state: DataState
    trained_at: float

    def is_due(self, state: DataState) -> bool:
        old = time.time() - self.trained_at > _AGE_TO_RETRAIN_S
        return state.mark != self.state.mark and (old or not self.fits(state, _GROWTH_TO_RETRAIN))

    def fits(self, state: DataState, growth: float) -> bool:
        """Not once data was removed, which may have been wrong."""
        return self.state.size <= state.size < self.state.size * growth


class Models(Generic[M]):
    """One learner's models. With `background`, a thread trains them before they are asked for."""

    def __init__(self, database: Database, learner: Learner[M], background: bool) -> None:
        self._database, self._learner = database, learner
        self._held: dict[Subject, _Trained[M]] = {}
        self._turns: dict[Subject, threading.Lock] = defaultdict(threading.Lock)
        self._failed: dict[Subject, DataState] = {}
        self._pace = Pace()
        self._awaited: list[Subject] = []
        self._thread = threading.Thread(target=self._retrain, name="retraining", daemon=True) if background else None
        if self._thread:
            self._thread.start()

    def get(self, subject: Subject, state: DataState) -> M:
        """The model for data that is now in that state. The first caller may have to wait while it is trained."""
        held = self._held.get(subject) or self._awaiting(subject, state, keep_stale=self._thread is not None)
        if held.is_due(state) and (not self._thread or not held.fits(state, _GROWTH_TO_WAIT)):
            held = self._awaiting(subject, state)
        return held.model

    def close(self) -> None:
        self._pace.stopping.set()
        if self._thread:
            self._thread.join()

    def _awaiting(self, subject: Subject, state: DataState, keep_stale: bool = False) -> _Trained[M]:
        self._awaited.append(subject)
        try:
            return self._renewed(subject, state, keep_stale)
        finally:
            self._awaited.remove(subject)

    def _checkpoint(self) -> None:
        if not self._awaited:
            self._pace.give_way()
        self._pace.check()

    def _retrain(self) -> None:
        while not self._pace.stopping.wait(_POLL_S):
            for subject, state in self._due():
                try:
                    self._renewed(subject, state)
                except TrainingStoppedError:
                    return
                except Exception:
                    self._failed[subject] = state
                    _log.exception("training the model for %s, %s failed", *subject)

    def _due(self) -> Iterable[tuple[Subject, DataState]]:
        try:
            with self._database.read() as connection:
                subjects = self._learner.subjects(connection)
        except StoreError:
            return  # whoever else uses the perf db reports it
        for subject, state in subjects.items():
            held = self._held.get(subject)
            if (
                not self._pace.stopping.is_set()
                and self._failed.get(subject) != state
                and (not held or held.is_due(state))
            ):
                yield subject, state

    def _renewed(self, subject: Subject, state: DataState, keep_stale: bool = False) -> _Trained[M]:
        """Another thread or process may have trained it in the meantime."""
        with self._turns[subject]:
            held = self._held.get(subject)
            if not held or held.is_due(state):
                held = self._stored(subject)
            if not held or (held.is_due(state) and not keep_stale):
                held = self._train(subject, state)
            self._held[subject] = held
            return held

    def _stored(self, subject: Subject) -> _Trained[M] | None:
        with self._database.read() as connection:
            row = connection.execute(models.select().filter_by(learner=self._learner.name, **subject._asdict())).first()
        if row is None:
            return None
        try:
            stored = json.loads(zlib.decompress(row.body))
        except zlib.error:
            return None
        return _Trained(self._learner.load(stored), DataState(row.data_size, row.data_mark), row.trained_at)

    def _train(self, subject: Subject, state: DataState) -> _Trained[M]:
        stored, now = self._learner.train(self._database, subject, self._checkpoint), time.time()
        row = {"learner": self._learner.name, **subject._asdict(), "data_size": state.size, "data_mark": state.mark}
        body = zlib.compress(json.dumps(stored).encode(), 3)
        try:
            with self._database.write() as connection:
                upsert(connection, models, [row | {"trained_at": now, "body": body}])
        except StoreError as error:
            _log.warning("a trained model is kept in memory only: %s", error)
        return _Trained(self._learner.load(stored), state, now)
